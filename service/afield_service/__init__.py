"""The daemons and the `afield` command."""

import os

# gRPC logs each broken connection, which the daemons report in their own words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# By default OpenBLAS's idle threads spin for 2**28 cycles, also after a cancel. This is 2**22.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")
