"""The wire protocol: messages, their codec, resumable streams and gRPC plumbing."""
