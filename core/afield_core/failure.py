"""An op's failure as data, which takes the place of its result and is raised where that is read."""

import builtins
import functools
import secrets
import traceback
from typing import NamedTuple

from afield_core import errors

_TEXT_LIMIT = 32_000
_CANCELS = ("afield.CancelledError", "afield.DeadlineExceededError")


def random_id() -> int:
    """A positive number that fits a signed 64-bit word."""
    return secrets.randbits(62) + 1


class Failure(NamedTuple):
    """An exception as plain data, with the op, the line and the worker that it came from."""

    id: int
    kind: str
    message: str
    op: str = ""
    site: str = ""
    worker: str = ""
    traceback: str = ""
    skipped_writes: int = 0
    # The ids of later failures that the count includes. They are seen along with this one.
    covers: tuple[int, ...] = ()

    @classmethod
    def of(cls, error: BaseException, op: str = "", site: str = "", worker: str = "") -> "Failure":
        trace = ""
        if error.__traceback__ and not isinstance(error, errors.AfieldError):
            trace = _trace_of(error)
        try:
            text = str(error)
        except Exception:
            text = "(its __str__ raised)"
        message, trace = printable(text[:_TEXT_LIMIT]), printable(trace[-_TEXT_LIMIT:])
        return cls(random_id(), _kind_of(type(error)), message, op, site, worker, trace)

    @property
    def is_cancel(self) -> bool:
        return self.kind in _CANCELS

    @property
    def as_reason(self) -> str:
        """Why a `fail_fast` manager was cancelled, when it was for this failure."""
        return (
            f"an earlier op failed with {self.kind.rpartition('.')[2]}: {self.message} "
            f"({self.op} on {self.worker}, issued at {self.site})"
        )

    def to_exception(self, shown_traceback: str | None = None) -> Exception:
        """`shown_traceback` takes the place of the worker's in the message alone."""
        lines = [self.message]
        if self.op:
            lines.append(f"  op {self.op} on {self.worker}")
        if self.site:
            lines.append(f"  issued at {self.site}")
        if self.skipped_writes == 1:
            lines.append("  1 write was skipped, and changed nothing")
        elif count := self.skipped_writes:
            lines.append(
                f"  {count} writes were skipped (one, and {count - 1} later), and changed nothing"
            )
        if shown := self.traceback if shown_traceback is None else shown_traceback:
            lines.append(f"On the worker:\n{shown.rstrip()}")
        text = _Verbatim("\n".join(lines))
        try:
            error = _class_named(self.kind)(text if self.kind == "builtins.KeyError" else str(text))
        except (LookupError, TypeError):
            error = errors.RemoteError(f"{self.kind}: {text}")
        vars(error).update(
            op=self.op, site=self.site, worker=self.worker, remote_traceback=self.traceback
        )
        return error


class FailureError(Exception):
    """An exception that carries a finished `Failure`, so that its id and details are kept."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _trace_of(error: BaseException) -> str:
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return "".join(traceback.format_exception(error))
    frames = tuple(
        (frame.f_code.co_filename, line, frame.f_code.co_name, None)
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return _formatted(frames) + "".join(traceback.format_exception_only(error))


# Formatting a stack costs far more than a small op, and a loop may fail the same way each time.
@functools.lru_cache(256)
def _formatted(frames: tuple[tuple[str, int, str, None], ...]) -> str:
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(list(frames))])


def printable(text: str) -> str:
    """`text` without the lone surrogates that file names can hold and protobuf cannot."""
    return text.encode(errors="backslashreplace").decode()


def key_error(message: str) -> KeyError:
    """One that shows its message as it is, without quotes and escapes."""
    return KeyError(_Verbatim(message))


class _Verbatim(str):
    """A string whose repr is its own text.

    KeyError shows the repr of its argument, which would fold the message into one line.
    """

    def __repr__(self) -> str:
        return str(self)


@functools.cache
def _carried_classes() -> dict[str, type[Exception]]:
    # Imported here so that the coordinator, which needs no NumPy, starts without it.
    from numpy import exceptions, linalg

    sources = {
        "builtins": vars(builtins),
        "numpy": {**vars(exceptions), "LinAlgError": linalg.LinAlgError},
    }
    return {
        f"{prefix}.{name}": value
        for prefix, names in sources.items()
        for name, value in names.items()
        # Raised at a read, StopIteration would silently end the loop that the read is in.
        if isinstance(value, type)
        and issubclass(value, Exception)
        and not issubclass(value, StopIteration | StopAsyncIteration)
    }


def _class_named(kind: str) -> type[Exception]:
    if kind.startswith("afield."):
        return errors.BY_NAME[kind.removeprefix("afield.")]
    return _carried_classes()[kind]


def _kind_of(error_class: type[BaseException]) -> str:
    if error_class in errors.BY_NAME.values():
        return f"afield.{error_class.__name__}"
    if error_class.__module__.partition(".")[0] in ("afield_core", "numpy"):
        # These raise private subclasses of the classes that they document.
        names = {value: name for name, value in _carried_classes().items()}
        return next(names[base] for base in error_class.__mro__ if base in names)
    return f"{error_class.__module__}.{error_class.__qualname__}"
