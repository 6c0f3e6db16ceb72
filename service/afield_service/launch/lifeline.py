"""Ties a process to its parent by a pipe, which closes however the parent ends."""

import os
import threading
from collections.abc import Callable


def when_stdin_closes(action: Callable[[], object]) -> None:
    def watch() -> None:
        while os.read(0, 4096):
            pass
        action()

    threading.Thread(target=watch, name="afield-lifeline", daemon=True).start()
