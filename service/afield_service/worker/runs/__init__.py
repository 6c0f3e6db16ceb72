"""Scripts that `afield run` has sent, each in a process of its own beside the worker."""
