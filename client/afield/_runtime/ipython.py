"""Makes errors read well in IPython: they name cells, and leave out afield's own frames."""

import linecache
import re
import sys
from types import TracebackType
from typing import Any

from afield_core import ops
from afield_core.failure import Failure

_OWN = ("afield", "afield_core", "afield_proto", "afield_service")
_OPS_OF_USERS_CODE = ("py_function", "resource")
_REMOTE_FRAME = r'(?m)^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*'


def shell() -> Any:
    """IPython's, or None. It never imports IPython."""
    module = sys.modules.get("IPython")
    return module.get_ipython() if module and hasattr(module, "get_ipython") else None


def site_in_cell(file: str, line: int, function: str) -> str | None:
    """The line as IPython's own tracebacks name it, if the file stands for a cell."""
    namer = (running := shell()) and getattr(running.compile, "format_code_name", None)
    if not (label := namer and namer(file)):
        return None
    return f"{' '.join(label)}, line {line}" + ("" if function == "<module>" else f" in {function}")


def exception_of(failure: Failure) -> Exception:
    """In IPython, its message has the worker's traceback only for the user's own code."""
    if not (failure.traceback and shell()):
        return failure.to_exception()
    if failure.op in ops.table() and not failure.op.startswith(_OPS_OF_USERS_CODE):
        return failure.to_exception(shown_traceback="")
    return failure.to_exception(re.sub(_REMOTE_FRAME, _remote_frame, failure.traceback))


def _remote_frame(frame: re.Match[str]) -> str:
    file, line = frame[1], int(frame[2])
    if site := site_in_cell(file, line, frame[3]):
        # The worker has no source for a cell.
        return f"  {site}\n    {linecache.getline(file, line).strip()}\n"
    return "" if re.search(r"/afield(/_|_core/|_service/)", file) else frame[0]


def hide_own_frames() -> None:
    """`__tracebackhide__` will not do: it must be a local of each frame, and spares the last."""
    if (running := shell()) and not running.custom_exceptions:
        running.set_custom_exc((Exception, KeyboardInterrupt), _show)


def _show(running: Any, kind: type, error: BaseException, whole: TracebackType, **_: Any) -> None:
    originals: dict[int, tuple[BaseException, TracebackType | None]] = {}
    each: BaseException | None = error
    while each is not None and id(each) not in originals and running.InteractiveTB.skip_hidden:
        originals[id(each)] = each, each.__traceback__
        BaseException.with_traceback(each, _without_own_frames(each.__traceback__))
        each = each.__cause__ or each.__context__
    # IPython also comes here for a cell that does not parse.
    has_run = whole.tb_frame.f_code.co_name == "run_code"
    try:
        running.showtraceback((kind, error, error.__traceback__), running_compiled_code=has_run)
    finally:
        # For %tb and %debug.
        sys.last_traceback = whole
        for each, original in originals.values():
            BaseException.with_traceback(each, original)


def _without_own_frames(whole: TracebackType | None) -> TracebackType | None:
    """What afield calls of NumPy and of Python's library goes too."""
    kept, is_hidden = [], False
    while whole:
        package = str(whole.tb_frame.f_globals.get("__name__")).partition(".")[0]
        is_called = is_hidden and (package == "numpy" or package in sys.stdlib_module_names)
        if not (is_hidden := package in _OWN or is_called):
            kept.append(whole)
        whole = whole.tb_next
    for step in reversed(kept):
        whole = TracebackType(whole, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return whole
