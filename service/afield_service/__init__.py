"""The daemons and the `afield` command."""

import os

# gRPC logs each broken connection, which the daemons report in their own words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# By default OpenBLAS's idle threads spin for 2**28 cycles, also after a cancel, on the cores that
# the next kernel needs. 2**18 still bridges the gap between two products in a loop.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
