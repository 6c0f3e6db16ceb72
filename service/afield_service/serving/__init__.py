"""What both daemons need to serve gRPC."""
