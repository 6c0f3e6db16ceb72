"""Real daemons into which a test has put a fault."""

import textwrap

_MAIN = """
from afield_service.cli import main

main()
"""


def start_coordinator(daemons, patch, *flags):
    process = _start(daemons, patch, "coordinator", "--listen", "127.0.0.1:0", *flags)
    process.address = process.expect(r"listening on ([^\s\"]+)")[1]
    return process


def start_worker(daemons, patch, coordinator, name, *flags):
    return _start(
        daemons, patch, "worker", "--coordinator", coordinator.address, "--name", name, *flags
    )


def _start(daemons, patch, *arguments):
    return daemons.script(textwrap.dedent(patch) + _MAIN, *arguments)
