"""The worker: it holds tensors and runs their ops."""
