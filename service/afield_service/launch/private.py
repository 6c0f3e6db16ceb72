"""A client's private cluster.

The client writes one line of JSON to our standard input, and reads the address from our standard
output. The cluster ends when that input closes.
"""

import asyncio
import json
import os
import signal
import sys

from afield_service import logs
from afield_service.launch import local
from afield_service.launch.lifeline import when_stdin_closes


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    with local.worker_processes(request["workers"]) as children:
        # These bring in gRPC, which can load while the children start.
        from afield_proto.address import Address
        from afield_proto.rpc import Access
        from afield_service.settings import CoordinatorSettings, SettingsError, WorkerSettings

        when_stdin_closes(lambda: os.kill(os.getpid(), signal.SIGTERM))
        logs.configure("warning")
        access = Access(request["token"])
        cluster = local.serve(
            children,
            CoordinatorSettings(listen=Address("127.0.0.1", 0), access=access),
            WorkerSettings(access=access),
            "warning",
            on_ready=lambda address: print(address, flush=True),
        )
        try:
            asyncio.run(cluster)
        except SettingsError as error:
            sys.exit(f"afield: {error}")


if __name__ == "__main__":
    main()
