"""gRPC: channels, calls, and the threads that carry a stream's frames."""
