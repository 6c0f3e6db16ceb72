"""The daemons and the `afield` command."""

import os

# gRPC logs each broken connection, which the daemons report in their own words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
