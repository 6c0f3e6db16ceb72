"""A client's private cluster.

The client writes one line of JSON to our standard input, and reads another from our standard
output. The cluster ends when that input closes.
"""

import asyncio
import json
import os
import signal
import sys

from afield_service.launch import local
from afield_service.launch.lifeline import when_stdin_closes


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    with local.worker_processes(request["workers"]) as children:
        # These bring in gRPC, which can load while the children start.
        from afield_proto.access import Access
        from afield_proto.address import Address
        from afield_service import data_roots, logs
        from afield_service.settings import (
            CoordinatorSettings,
            SettingsError,
            WorkerSettings,
            from_environment,
        )

        when_stdin_closes(lambda: os.kill(os.getpid(), signal.SIGTERM))
        logs.configure("error")
        access, given = Access(request["token"]), request["flags"]
        # Its workers run their user's own Python, so there is nothing to keep from that user.
        os.environ.setdefault("AFIELD_DATA_ROOT", data_roots.ANYWHERE)
        try:
            cluster = local.serve(
                children,
                from_environment(
                    CoordinatorSettings, given, access=access, listen=Address("127.0.0.1", 0)
                ),
                from_environment(
                    WorkerSettings,
                    given,
                    access=access,
                    allow_code=True,
                    python_path=tuple(request["python_path"]),
                ),
                "error",
                on_ready=lambda address: _answer(address=str(address)),
            )
            asyncio.run(cluster)
        except SettingsError as error:
            _answer(error=str(error))


def _answer(**fields: str) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    main()
