"""The program that runs a user's script as `python SCRIPT` would, and then keeps its arrays.

It is a client of the cluster, and imports afield only if the script has, or has arrays to keep.
"""

import contextlib
import gc
import io
import json
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

# A script that has taken the signal may be writing a checkpoint, and gets this much more time.
_HANDLER_S = 3.0


class _Ending:
    """Keeps the script's arrays, once.

    The main thread does so when the script is over, or afield-last when its other threads are.
    afield-stop does for a script that goes on after a cancel. The second to come waits at `_lock`.
    """

    def __init__(self, script: types.ModuleType, control: int, *, keeps: bool) -> None:
        self._names = vars(script) if keeps else {}
        self._folder, self._control = os.path.dirname(script.__file__ or ""), control
        self._pid, self._lock, self._done = os.getpid(), threading.Lock(), threading.Event()
        self._was_interrupted = self.is_script_over = False

    def on_interrupt(self, *_: object) -> None:
        self._was_interrupted = True
        # It may have come too late for the script, and must not cost its arrays.
        if not self.is_script_over:
            raise KeyboardInterrupt

    def stand_by(self) -> None:
        if not os.read(self._control, 1):
            return
        self._tell_worker()
        has_own_handler = signal.getsignal(signal.SIGINT) not in (self.on_interrupt, signal.SIG_IGN)
        if self._was_interrupted or has_own_handler:
            self._done.wait(_HANDLER_S)
        self._was_interrupted = True
        is_ending = self._lock.locked() or self._done.is_set()
        if not is_ending:
            os.write(2, b"afield: the script did not end after the cancel, and is cut short\n")
        try:
            self._keep()
            if is_ending:
                # Python's own end follows, unless an exit handler hangs.
                time.sleep(_HANDLER_S)
            if "afield" in sys.modules:
                _run_end().close_now()
            for each in gc.get_objects():
                if issubclass(type(each), io.BufferedIOBase | io.TextIOBase):
                    with contextlib.suppress(Exception):
                        each.flush()
        finally:
            os._exit(128 + signal.SIGINT)

    def after_script(self) -> None:
        if os.getpid() != self._pid:
            return
        if not _other_threads():
            self._keep()
            return
        # Some end only once the main thread has, and by then it is too late for some imports.
        if self._names and "numpy" in sys.modules:
            with self._own_modules_aside():
                _run_end()
        threading.Thread(target=self._keep_after_threads, name="afield-last").start()

    def _keep_after_threads(self) -> None:
        while others := _other_threads():
            others[0].join()
        self._keep()

    def _keep(self) -> None:
        with self._lock:
            if self._done.is_set():
                return
            # Python closes the script's files only if nothing else refers to its variables.
            names, self._names = self._names.copy(), {}
            numpy = sys.modules.get("numpy")
            has_arrays = numpy and any(issubclass(type(x), numpy.ndarray) for x in names.values())
            try:
                if has_arrays or "afield" in sys.modules:
                    with self._own_modules_aside():
                        _run_end().finish(names, lambda: self._was_interrupted)
            finally:
                self._done.set()

    def _tell_worker(self) -> None:
        """Without this sign of life, it kills the process."""
        with contextlib.suppress(OSError):
            os.write(self._control, b"\0")

    @contextlib.contextmanager
    def _own_modules_aside(self) -> Iterator[None]:
        """A script that needs no afield may well have a `secrets.py` or a `queue.py` of its own."""
        inside = self._folder + os.sep
        own = {
            name: module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] in sys.stdlib_module_names
            and str(getattr(module, "__file__", "")).startswith(inside)
        }
        path = sys.path.copy()
        sys.path[:] = [entry for entry in path if entry != self._folder]
        for name in own:
            del sys.modules[name]
        try:
            yield
        finally:
            sys.path[:] = path
            sys.modules.update(own)


def _run_end() -> Any:
    from afield._connect import run_end

    return run_end


def _other_threads() -> list[threading.Thread]:
    own = threading.current_thread(), threading.main_thread()
    return [each for each in threading.enumerate() if not each.daemon and each not in own]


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
    sys.last_value = error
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
    ending = _Ending(script, options["control"], keeps=options["keeps"])
    threading.Thread(target=ending.stand_by, name="afield-stop", daemon=True).start()
    status: Any = 0
    try:
        signal.signal(signal.SIGINT, ending.on_interrupt)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        try:
            exec(code, vars(script))
        finally:
            ending.is_script_over = True
    except SystemExit as raised:
        status = raised.code
    except BaseException as raised:
        status = 128 + signal.SIGINT if isinstance(raised, KeyboardInterrupt) else 1
        _report(raised)
    ending.after_script()
    sys.exit(status)


if __name__ == "__main__":
    main()
