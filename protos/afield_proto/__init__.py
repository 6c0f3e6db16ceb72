"""The wire protocol: messages, their codec, resumable streams and what carries them."""

import os

# gRPC's fork handlers restart its threads in a child, where they can abort it. It reads this once.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
