"""The exceptions that afield raises, and its warning of costly habits."""

from typing import Self


class AfieldError(Exception):
    """Base class of afield's own errors."""

    def anew(self) -> Self:
        """A copy to raise: the threads that raise one error must not share a traceback."""
        return type(self)(*self.args)


class CancelledError(AfieldError):
    """The work was cancelled."""


class DeadlineExceededError(CancelledError):
    """The work was cancelled because its manager's timeout passed."""


class WorkerLostError(AfieldError):
    """A worker died or was cut off, and its tensors are gone."""


class ContextLostError(AfieldError):
    """The context was closed or has ended, and its tensors are gone."""


class NameInUseError(AfieldError):
    """Another client, or a run, holds the name of the context that was asked for."""


class ResourceExhaustedError(AfieldError):
    """The request would pass a limit."""


class AuthenticationError(AfieldError):
    """The cluster refused the token."""


class RemoteError(AfieldError):
    """An op failed on a worker with an exception that is not Python's or NumPy's own."""


class ResourceLostError(RemoteError):
    """A resource was deleted, or lost with the process that held it."""


class NoContextError(AfieldError, RuntimeError):
    """An op was issued with no context open."""


class WrongContextError(AfieldError, ValueError):
    """An op mixes tensors or devices of different contexts."""


class GradientError(AfieldError, RuntimeError):
    """A tape cannot give a gradient that would be right."""


class TracingError(AfieldError, RuntimeError):
    """Something was done that `af.function` cannot trace."""


class GatherForbiddenError(AfieldError, RuntimeError):
    """An op was about to bring a spread tensor to one worker inside `forbid_gathers`."""


class DownloadForbiddenError(AfieldError, RuntimeError):
    """A tensor was about to be downloaded implicitly inside `forbid_downloads`."""


class ClusterUnreachableError(AfieldError, ConnectionError):
    """No coordinator or worker answers at an address."""


class ProtocolError(AfieldError):
    """The other side speaks another protocol version, or sent something malformed."""


class PerformanceWarning(RuntimeWarning):
    """A line spends its time on round trips, or moves arrays that it need not move."""


BY_NAME: dict[str, type[AfieldError]] = {
    name: value
    for name, value in globals().items()
    if isinstance(value, type) and issubclass(value, AfieldError)
}
