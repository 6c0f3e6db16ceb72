"""Has a warm cluster started on this host. It imports little, since it also runs over SSH."""

import os
import subprocess

from afield_core.errors import ClusterUnreachableError
from afield_proto.endpoint.tokens import new as new_token

START_TIMEOUT_S = 120.0


def arguments(workers: int, flags: dict[str, str]) -> list[str]:
    return [f"--workers={workers}", *(f"{flag}={value}" for flag, value in flags.items())]


def launch(python: str, given: list[str], timeout_s: float) -> str:
    """Run `afield up --detach` with those arguments. Gives its error, if it prints one."""
    # Like a private cluster, it runs its user's Python, and only on loopback.
    command = ["up", "--detach", "--allow-code", "--listen=127.0.0.1:0"]
    # Whoever has confined its reading would not expect it to write anywhere.
    for flag, variable in (
        ("--data-root", "AFIELD_DATA_ROOT"),
        ("--write-root", "AFIELD_WRITE_ROOT"),
    ):
        if os.environ.get(variable) or any(flag in x for x in given):
            break
        command.append(f"{flag}=*")
    # It gets a token of its own, since others may know the user's, or the variables'.
    own = {"AFIELD_TOKEN": new_token(), "AFIELD_TOKEN_FILE": "", "AFIELD_NO_TLS": ""}
    try:
        done = run_afield(python, [*command, *given], own, timeout_s)
    except subprocess.TimeoutExpired:
        raise ClusterUnreachableError(
            f"the warm cluster did not start within {timeout_s:g} s. Pass a longer timeout."
        ) from None
    return error_in(done)


def run_afield(
    python: str, given: list[str], variables: dict[str, str], timeout_s: float | None
) -> subprocess.CompletedProcess[str]:
    """A command for this host's own cluster, wherever AFIELD_ADDRESS points."""
    return subprocess.run(
        [python, "-P", "-m", "afield_service", *given],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout_s,
        env=os.environ | variables | {"AFIELD_ADDRESS": ""},
    )


def error_in(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().removeprefix("Error: ")
