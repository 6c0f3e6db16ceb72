"""The program that runs a private cluster, which belongs to one client and ends with it.

The client writes one line of JSON to our standard input, and reads another from our standard
output. The cluster ends when that input closes.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import tempfile

from afield_proto.endpoint.address import Address
from afield_service.launch import local_workers


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    workers, given = request["workers"], request["flags"]
    # Ray prints to the standard output.
    answers = os.dup(1)
    os.dup2(2, 1)

    def answer(**fields: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, json.dumps(fields).encode() + b"\n")

    with contextlib.ExitStack() as stack:
        if "--ray" not in given:
            processes = stack.enter_context(local_workers.reserve(workers))
        # These bring in gRPC, which can load while the children start.
        from afield_proto.endpoint.access import Access
        from afield_service.config import data_roots, logs, settings
        from afield_service.launch import cluster

        local_workers.when_stdin_closes(lambda: os.kill(os.getpid(), signal.SIGTERM))
        logs.configure("error")
        access, listen = Access(request["token"], request["tls"]), Address("127.0.0.1", 0)
        # Its workers run their user's own Python, so there is nothing to keep from that user.
        if "AFIELD_DATA_ROOT" not in os.environ:
            os.environ["AFIELD_DATA_ROOT"] = data_roots.ANYWHERE
            os.environ.setdefault("AFIELD_WRITE_ROOT", data_roots.ANYWHERE)
        try:
            worker_settings = settings.from_environment(
                settings.WorkerSettings,
                given,
                access=access,
                allow_code=True,
                python_path=tuple(request["python_path"]),
            )
            group: cluster.WorkerGroup
            if "--ray" in given:
                on_ray = settings.from_environment(settings.RaySettings, given)
                from afield_service.launch import ray_workers

                group = actors = stack.enter_context(ray_workers.reserve(workers, on_ray))
                listen = Address(actors.host, 0) if actors.other_hosts else listen
            else:
                group, listen = processes, _private_socket(stack) or listen
            coordinator_settings = settings.from_environment(
                settings.CoordinatorSettings, given, access=access, listen=listen
            )
            asyncio.run(
                cluster.serve(
                    group,
                    coordinator_settings,
                    worker_settings,
                    "error",
                    on_ready=lambda address: answer(address=str(address)),
                )
            )
        except settings.SettingsError as error:
            answer(error=str(error))


def _private_socket(stack: contextlib.ExitStack) -> Address | None:
    """It spares the cluster a port, and TLS. Not every temporary folder can hold one."""
    try:
        made = tempfile.TemporaryDirectory(prefix="afield-", ignore_cleanup_errors=True)
        folder = stack.enter_context(made)
        address = Address.parse(f"unix:{folder}/s")
        # A worker's has its number too, and a path's length is limited.
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(f"{address.host}-trial")
    except (OSError, ValueError):
        return None
    return address


if __name__ == "__main__":
    main()
