"""`Transport`, what a stream needs of the connection that carries it."""

import abc
from collections.abc import Callable
from typing import TypeAlias

Listener: TypeAlias = Callable[[bytes], None]


class Transport(abc.ABC):
    """One end of a connection, which writes frames and listens for them.

    One thread listens, and any may write or close. It takes one write at a time, so whoever is
    about to write sets `is_busy`, under its StreamDriver's lock.
    """

    # Whether no network lies between its ends.
    is_local = False

    def __init__(self) -> None:
        self.is_busy = False
        self.on_written: Callable[[], object] = tuple

    @abc.abstractmethod
    def write(self, frame: bytes) -> bool:
        """Never waits. True if the frame has left. Otherwise `on_written` is called once it has."""

    @abc.abstractmethod
    def listen(self, listener: Listener) -> None:
        """Returns when the connection has ended. Raises what the listener does."""

    @abc.abstractmethod
    def close(self) -> None:
        """Make `listen` end."""

    def _note_written(self) -> None:
        self.is_busy = False
        self.on_written()
