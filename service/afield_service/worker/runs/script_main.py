"""The program that runs a user's script as `python SCRIPT` would, and then keeps its arrays.

It is a client of the cluster, and imports afield only if the script has, or has arrays to keep.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import types
from typing import Any

# As when such a failure is found while Python exits.
_UNSEEN_FAILURE_STATUS = 120


class _Ending:
    """Ends the script's context, once.

    The main thread does so when the script is over. afield-stop does for one that goes on after a
    cancel. Whichever comes second waits at `_lock`.
    """

    def __init__(self, names: dict[str, Any], control: int, *, keeps: bool) -> None:
        self._names, self._control, self._keeps = names, control, keeps
        self._pid, self._lock, self._is_done = os.getpid(), threading.Lock(), False
        self.was_interrupted = self.is_script_over = False

    def on_interrupt(self, *_: object) -> None:
        self.was_interrupted = True
        # It may have come too late for the script, and must not cost its arrays.
        if not self.is_script_over:
            raise KeyboardInterrupt

    def stand_by(self) -> None:
        if os.read(self._control, 1):
            self.was_interrupted = True
            self.carry_out(None)
            os._exit(128 + signal.SIGINT)

    def carry_out(self, error: BaseException | None) -> bool:
        """False if that has shown a failure."""
        if os.getpid() != self._pid:
            return True
        with self._lock:
            if self._is_done:
                return True
            self._is_done = True
            with contextlib.suppress(OSError):
                os.write(self._control, b"\0")
            numpy, names = sys.modules.get("numpy"), self._names.copy() if self._keeps else {}
            has_arrays = numpy and any(issubclass(type(x), numpy.ndarray) for x in names.values())
            if not (has_arrays or "afield" in sys.modules):
                return True
            from afield._connect import run_end

            return run_end.finish(names, error, lambda: self.was_interrupted)


def _report(error: BaseException) -> None:
    """As Python would, without this module's frames."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename == __file__:
        trace = trace.tb_next
    last = trace
    while last and last.tb_next:
        if last.tb_next.tb_frame.f_code.co_filename == __file__:
            last.tb_next = None
        last = last.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def main() -> None:
    options, path = json.loads(sys.argv[1]), sys.argv[2]
    os.set_inheritable(options["control"], False)
    del sys.argv[:2]
    sys.path.insert(0, os.path.dirname(path))
    script = types.ModuleType("__main__")
    script.__file__ = path
    # This module is `__main__` so far, and must stay alive.
    sys.modules[__spec__.name], sys.modules["__main__"] = sys.modules["__main__"], script
    ending = _Ending(vars(script), options["control"], keeps=options["keeps"])
    threading.Thread(target=ending.stand_by, name="afield-stop", daemon=True).start()
    status: Any = 0
    error: BaseException | None = None
    try:
        signal.signal(signal.SIGINT, ending.on_interrupt)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        try:
            exec(code, vars(script))
        finally:
            ending.is_script_over = True
    except SystemExit as raised:
        status, error = raised.code, raised
    except BaseException as raised:
        status, error = 128 + signal.SIGINT if isinstance(raised, KeyboardInterrupt) else 1, raised
        _report(raised)
    is_clean = ending.carry_out(error)
    sys.exit(status or (0 if is_clean else _UNSEEN_FAILURE_STATUS))


if __name__ == "__main__":
    main()
