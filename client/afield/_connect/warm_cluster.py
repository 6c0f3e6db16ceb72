"""Finds the user's warm cluster, or has one started."""

import os
import subprocess
import sys

from afield_core.errors import ClusterUnreachableError
from afield_core.units import parse_size
from afield_proto import warm, warm_state
from afield_proto.endpoint import tokens


def find_or_start(workers: int, flags: dict[str, str], timeout_s: float) -> warm.ClusterRecord:
    record = warm.find() or _start(workers, flags, timeout_s)
    memory_limit, threads = flags.get("--memory-limit"), flags.get("--threads")
    backend = flags.get("--backend", record.backend).strip().lower()
    if record.workers < workers:
        problem = f"has {record.workers} worker(s), not {workers}"
    elif memory_limit and parse_size(memory_limit) != record.memory_limit_bytes:
        problem = f"was not started with a memory limit of {memory_limit}"
    elif threads and threads != str(record.threads):
        problem = f"was not started with {threads} thread(s)"
    elif backend != record.backend:
        problem = f"runs on {record.backend}, not {backend}"
    else:
        return record
    raise ValueError(
        warm_state.refusal(problem)
        or f"the warm cluster {problem}. End it with `afield down`, and connect again."
    )


def _start(workers: int, flags: dict[str, str], timeout_s: float) -> warm.ClusterRecord:
    # It is read first, since this installation's own cluster may be starting just now.
    refusal = warm_state.foreign_refusal()
    if refusal and not warm.find():
        raise ClusterUnreachableError(refusal)
    # Like a private cluster, it runs its user's Python, and only on loopback.
    command = [sys.executable, "-P", "-m", "afield_service", "up", "--detach", "--allow-code"]
    command += ["--listen=127.0.0.1:0", f"--workers={workers}"]
    command += [] if os.environ.get("AFIELD_DATA_ROOT") else ["--data-root=*"]
    command += [f"{flag}={value}" for flag, value in flags.items()]
    # It gets a token of its own, since others may know the user's, or the variables'.
    env = os.environ | {"AFIELD_TOKEN": tokens.new(), "AFIELD_TOKEN_FILE": "", "AFIELD_NO_TLS": ""}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
            env=env,
        )
    except subprocess.TimeoutExpired:
        raise ClusterUnreachableError(
            f"the warm cluster did not start within {timeout_s:g} s. Pass a longer timeout."
        ) from None
    if record := warm.find():
        return record
    cause = done.stderr.strip().removeprefix("Error: ") or f"see {warm.folder() / 'cluster.log'}"
    raise ClusterUnreachableError(f"the warm cluster did not start: {cause}")
