"""The worker: the process that holds tensors and runs their ops.

`daemon` starts it, `service` takes its calls, and each client's context has a `context`, whose
instructions `execution` runs.
"""
