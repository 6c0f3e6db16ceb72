"""Carries what a user's function prints from its helper process to the client."""

import codecs
import contextlib
import os
from collections.abc import Sequence
from typing import Protocol

_PIPE_BYTES = 2**16


class Printer(Protocol):
    """Where a function's prints go: the stream to its client."""

    @property
    def has_room(self) -> bool: ...
    def write(self, text: str, *, is_error: bool) -> None: ...


class OutputPipes:
    """The reading ends of a helper's standard output and error, if it has those of its own."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        # That of the running call. Between calls, what is read is dropped.
        self.printer: Printer | None = None
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {descriptor: new_decoder("replace") for descriptor in descriptors}
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)

    @property
    def wanted(self) -> list[int]:
        """While the client is behind, the pipes fill up and the function waits in `print`."""
        return list(self._decoders) if self.printer and self.printer.has_room else []

    def forward(self) -> None:
        for index, (descriptor, decoder) in enumerate(self._decoders.items()):
            with contextlib.suppress(BlockingIOError):
                if (text := decoder.decode(os.read(descriptor, _PIPE_BYTES))) and self.printer:
                    self.printer.write(text, is_error=bool(index))

    def close(self) -> None:
        while self._decoders:
            os.close(self._decoders.popitem()[0])
