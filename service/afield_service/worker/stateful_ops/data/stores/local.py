"""Files and folders on the worker's own host, reached through no symbolic link."""

import contextlib
import os
import stat
import weakref
from pathlib import PurePath

from afield_service.worker.processes.conveyor import note_progress
from afield_service.worker.stateful_ops.data.stores.file import File

# Passing through a folder needs no right to list it, where the system can tell the two apart.
_PASSAGE = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Opening a named pipe would otherwise wait for a writer.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class LocalFile(File):
    """An open regular file, which the operating system caches."""

    def __init__(self, path: str) -> None:
        self._descriptor = open_through_no_link(path, _FILE)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(
                f"{path} is a directory, and no Zarr store. For the files in it, give a pattern "
                f"such as {os.path.join(path, '*.parquet')}."
            )
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file")
        super().__init__(path, status.st_size, _version_of(status))

    def _read(self, start: int, count: int) -> bytes:
        note_progress()
        data = os.pread(self._descriptor, count, start)
        # One call gives 2 GiB at most.
        while len(data) < count and (
            more := os.pread(self._descriptor, count - len(data), start + len(data))
        ):
            data += more
        return data

    def read_into(self, start: int, buffer: memoryview) -> int:
        count = os.preadv(self._descriptor, [buffer], start) if start < self.size else 0
        return count + super().read_into(start + count, buffer[count:])

    def has_changed(self) -> bool:
        return _version_of(os.fstat(self._descriptor)) != self.version


def _version_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def names_in(path: str) -> list[str]:
    folder = open_through_no_link(path, FOLDER)
    try:
        return os.listdir(folder)
    finally:
        os.close(folder)


def open_through_no_link(path: str, flags: int, *, makes_folders: bool = False) -> int:
    """The path had no link when it was checked. One that appeared since could lead anywhere."""
    root, *names = PurePath(path).parts
    opened = os.open(root, _PASSAGE if names else flags)
    try:
        for place, name in enumerate(names, 1):
            if makes_folders and not os.access(name, os.F_OK, dir_fd=opened):
                _make_folder(name, opened)
            how = flags if place == len(names) else _PASSAGE
            outer, opened = opened, os.open(name, how, dir_fd=opened)
            os.close(outer)
    except OSError as error:
        os.close(opened)
        raise type(error)(error.errno, error.strerror, path) from None
    return opened


def _make_folder(name: str, outer: int) -> None:
    # Another write may make it at the same time.
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=outer)
