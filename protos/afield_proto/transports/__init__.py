"""What carries calls and streams between processes: gRPC, and Unix sockets on one host."""
