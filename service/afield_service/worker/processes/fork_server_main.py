"""The fork server's main loop: it forks helpers, and kills them, when its worker asks."""

import contextlib
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from afield_core import ops

# user_calls is loaded once here, so that no helper has to.
from afield_service.worker.processes import helper_main, user_calls  # noqa: F401
from afield_service.worker.processes.channel import Channel
from afield_service.worker.processes.memory_guard import OUT_OF_MEMORY, MemoryGuard

_KILLED_FIRST = 1000


def _kill(pid: int) -> int:
    # The helper has not been waited for, so its id is still its own.
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_helper(worker: Channel, descriptors: list[int]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        # Short of memory, Linux then kills a helper before the worker, which holds the tensors.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(str(_KILLED_FIRST))
        worker.close()
        helper_main.serve(*descriptors)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main() -> None:
    worker = Channel(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    ops.table()
    sys.path[:0] = [folder for folder in sys.argv[1:] if folder not in sys.path]
    helpers: set[int] = set()
    guard = MemoryGuard()
    try:
        while True:
            if not select.select([worker], [], [], guard.look(helpers))[0]:
                continue
            doomed, descriptors = worker.receive()
            if doomed is not None:
                code = _kill(doomed) if doomed in helpers else None
                worker.send(OUT_OF_MEMORY if doomed in guard.killed else code)
                helpers.discard(doomed)
                guard.killed.discard(doomed)
                continue
            if not (pid := os.fork()):
                _become_helper(worker, descriptors)
            helpers.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
            worker.send(pid)
    except (EOFError, OSError):
        pass
    finally:
        for pid in helpers:
            _kill(pid)


if __name__ == "__main__":
    main()
