"""Reads a file on the worker's own host, which the operating system caches."""

import os
import stat
from pathlib import PurePath

# Passing through a folder needs no right to list it, where the system can tell the two apart.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
# Opening a named pipe would otherwise wait for a writer.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class LocalFile:
    """An open regular file, reached through no symbolic link."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0, opener=_open_through_no_link)  # noqa: SIM115
        self._opened = os.fstat(self._file.fileno())
        if not stat.S_ISREG(self._opened.st_mode):
            self._file.close()
            raise ValueError(f"{path} is not a regular file")
        self.size = self._opened.st_size

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, start)

    def has_changed(self) -> bool:
        now = os.fstat(self._file.fileno())
        return (now.st_size, now.st_mtime_ns) != (self.size, self._opened.st_mtime_ns)

    def release(self) -> None:
        self._file.close()


def _open_through_no_link(path: str, _: int) -> int:
    """The path had no link when it was checked. One that appeared since could lead anywhere."""
    parts = PurePath(path).parts
    folder = os.open(parts[0], _FOLDER)
    try:
        for name in parts[1:-1]:
            outer, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(outer)
        return os.open(parts[-1], _FILE, dir_fd=folder)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None
    finally:
        os.close(folder)
