"""A draft in a hidden folder beside its target, which one rename then puts in its place.

Each step works from the open parent folder, so no link that appears can lead it elsewhere.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import re
import shutil
import stat
import time
import weakref
from collections.abc import Iterator
from typing import Any

from afield_service.worker.processes.conveyor import note_progress
from afield_service.worker.stateful_ops.data.drafts import contents
from afield_service.worker.stateful_ops.data.drafts.contents import METADATA, Job, Piece
from afield_service.worker.stateful_ops.data.stores.local import FOLDER, open_through_no_link

_DRAFT = re.compile(r"\.afield-[0-9a-f]{32}\.partial")
# In a draft's folder, the file or the array.
_NEW = "new"
# A draft that nothing has touched for so long was left by a client or a cluster that died.
_ABANDONED_S = 24 * 3600
# A single sync of a huge file would look like a hang.
_SYNCED_BYTES = 128 * 2**20
_LIBC = ctypes.CDLL(None, use_errno=True)
# Linux's RENAME_EXCHANGE, and macOS's RENAME_SWAP.
_EXCHANGE = 2


class _Folder:
    """An open folder, and the calls on what is directly in it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def inner(self, name: str, *, makes: bool = False) -> "_Folder":
        if makes:
            os.mkdir(name, dir_fd=self.descriptor)
        return _Folder(os.open(name, FOLDER, dir_fd=self.descriptor))

    def status(self, name: str) -> os.stat_result | None:
        with contextlib.suppress(FileNotFoundError):
            return os.lstat(name, dir_fd=self.descriptor)
        return None

    def open(self, name: str, mode: str) -> Any:
        def opener(path: str, flags: int) -> int:
            return os.open(
                path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=self.descriptor
            )

        return open(name, mode, opener=opener)

    def read(self, name: str, count: int = -1) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self.open(name, "rb") as file:
            return bytes(file.read(count))
        return None

    def save(self, name: str, data: bytes) -> None:
        with self.open(name, "wb") as file:
            file.write(data)
            _sync(file)

    def move(self, name: str, to: "_Folder", new_name: str) -> None:
        os.rename(name, new_name, src_dir_fd=self.descriptor, dst_dir_fd=to.descriptor)

    def swap(self, name: str, to: "_Folder", other: str) -> None:
        call = getattr(_LIBC, "renameat2", None) or _LIBC.renameatx_np
        if call(self.descriptor, os.fsencode(name), to.descriptor, os.fsencode(other), _EXCHANGE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def files(self, name: str) -> Iterator[tuple[str, int]]:
        """The path of each file below, and its open folder."""
        for path, _, names, folder in os.fwalk(name, dir_fd=self.descriptor):
            note_progress()
            yield from ((f"{path}/{each}", folder) for each in names)

    def remove(self, name: str) -> None:
        shutil.rmtree(name, ignore_errors=True, dir_fd=self.descriptor)

    def sync(self) -> None:
        # Some network file systems have no such call for a folder.
        with contextlib.suppress(OSError):
            os.fsync(self.descriptor)


def _sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())
    note_progress()


class _Draft:
    """What drafts of files and of Zarr arrays share."""

    def __init__(self, job: Job) -> None:
        self._job, self._draft_name = job, f".afield-{job.token}.partial"
        self._path, self._name = os.path.split(job.location)

    @functools.cached_property
    def _parent(self) -> _Folder:
        return _Folder(open_through_no_link(self._path, FOLDER))

    @functools.cached_property
    def _draft(self) -> _Folder:
        try:
            return self._parent.inner(self._draft_name)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"cannot write {self._job.label}: this worker does not see the draft that the "
                "first one began. Use a folder or a bucket that the workers share."
            ) from None

    def _begin(self) -> None:
        for name in filter(_DRAFT.fullmatch, os.listdir(self._parent.descriptor)):
            with contextlib.suppress(OSError):
                self._remove_if_abandoned(name)
        self._draft = self._parent.inner(self._draft_name, makes=True)

    def _make_parent(self) -> None:
        self._parent = _Folder(open_through_no_link(self._path, FOLDER, makes_folders=True))

    def _remove_if_abandoned(self, name: str) -> None:
        times = [
            os.lstat(path, dir_fd=self._parent.descriptor).st_mtime
            for path in (name, f"{name}/{_NEW}")
        ]
        if time.time() - max(times) > _ABANDONED_S:
            self._parent.remove(name)

    def _keep_mode(self, old: os.stat_result | None) -> None:
        """Whoever has kept others from the old values would keep them from the new."""
        if old:
            # Its owner has to be able to fill it, and to clear it away.
            own = stat.S_IRWXU if stat.S_ISDIR(old.st_mode) else stat.S_IWUSR | stat.S_IRUSR
            with contextlib.suppress(PermissionError):
                os.chmod(
                    _NEW, stat.S_IMODE(old.st_mode) & 0o2777 | own, dir_fd=self._draft.descriptor
                )

    def discard(self, _: Any) -> None:
        # A worker that has not yet heard of a cancel may add a chunk meanwhile.
        for _ in range(3):
            self._parent.remove(self._draft_name)


class FileDraft(_Draft):
    """A .npy or safetensors file, which has no header until it is whole."""

    def _check(self) -> os.stat_result | None:
        if old := self._parent.status(self._name):
            if not stat.S_ISREG(old.st_mode):
                raise contents.of_other_format(self._job, "is no regular file")
            opening = functools.partial(self._parent.read, self._name, contents.OPENING_BYTES)
            contents.require_replaceable(self._job, lambda: opening() or b"")
            # A rename would not ask.
            if not os.access(self._name, os.W_OK, dir_fd=self._parent.descriptor):
                raise PermissionError(f"cannot write {self._job.label}: it is read-only")
        return old

    def begin(self) -> None:
        self._make_parent()
        old = self._check()
        self._begin()
        self._draft.save(_NEW, b"")
        self._keep_mode(old)

    def put(self, piece: Piece, _: Any) -> None:
        job, unsynced = self._job, 0
        piece.conveyor.open_slots(1)
        with self._draft.open(_NEW, "r+b") as file:
            file.seek(len(contents.header_of(job)) + contents.offset_of(piece, job.spec))
            for part in contents.bytes_of(piece, job.spec):
                if (unsynced := unsynced + file.write(part)) >= _SYNCED_BYTES:
                    _sync(file)
                    unsynced = 0
            _sync(file)

    def commit(self, *_: Any) -> None:
        with self._draft.open(_NEW, "r+b") as file:
            file.write(contents.header_of(self._job))
            _sync(file)
        if self._check() or not self._link():
            self._draft.move(_NEW, self._parent, self._name)
        self._parent.sync()
        self.discard(None)

    def _link(self) -> bool:
        """Unlike a rename, it replaces nothing that has just appeared. Not every disk has links."""
        try:
            os.link(
                _NEW,
                self._name,
                src_dir_fd=self._draft.descriptor,
                dst_dir_fd=self._parent.descriptor,
            )
        except OSError:
            self._check()
            return False
        return True


class ZarrDraft(_Draft):
    """An array, which has no metadata until it is whole. With a name, it goes into a group."""

    def __init__(self, job: Job) -> None:
        from afield_service.worker.stateful_ops.data.drafts import zarr_chunks

        super().__init__(job)
        self._zarr = zarr_chunks

    def _target(self) -> tuple[_Folder, str, os.stat_result | None]:
        """The folder and the name that the draft will take, and what it will replace there."""
        job, folder, name = self._job, self._parent, self._name
        if job.name and (old := folder.status(name)) and stat.S_ISDIR(old.st_mode):
            store = folder.inner(name)
            if contents.group_in(store.read(METADATA)):
                folder, name = store, job.name
            elif store.status(".zgroup"):
                raise contents.older_group(job)
        if not (old := folder.status(name)):
            return folder, name, None
        if not stat.S_ISDIR(old.st_mode):
            raise contents.of_other_format(job, f"{name!r} is no Zarr store")
        if not (names := os.listdir((inner := folder.inner(name)).descriptor)):
            return folder, name, None
        if not {METADATA, ".zarray", ".zgroup"} & {*names}:
            raise contents.of_other_format(job, f"{name!r} is no Zarr store")
        is_member = folder is not self._parent
        is_group = contents.group_in(inner.read(METADATA))
        if not job.overwrite:
            other_way = " To add an array to the group, give `name`." * bool(is_group)
            raise contents.exists(f"{job.label}/{name}" if is_member else job.label, other_way)
        if is_member and is_group:
            raise contents.of_other_format(job, f"{name!r} is a group of arrays in it")
        contents.require_only_zarr(job, (path for path, _ in folder.files(name)))
        return folder, name, old

    def begin(self) -> None:
        self._make_parent()
        old = self._target()[2]
        self._begin()
        self._draft.inner(_NEW, makes=True)
        if old:
            self._draft.inner("trial", makes=True)
            try:
                self._draft.swap(_NEW, self._draft, "trial")
            except (OSError, AttributeError):
                raise FileExistsError(
                    f"{self._job.label} exists, and its file system cannot replace a folder in "
                    "one step. Delete it first, or choose another name."
                ) from None
        self._keep_mode(old or self._parent.status(self._name))

    def put(self, piece: Piece, _: Any) -> None:
        self._zarr.write(self._job, piece, self._draft.inner(_NEW).save, piece.threads + 1)

    def commit(self, *_: Any) -> None:
        array = self._draft.inner(_NEW)
        array.save(METADATA, metadata := self._zarr.array_metadata(self._job))
        array.sync()
        # Two writes to one group would each list only its own array.
        with contextlib.suppress(OSError):
            fcntl.flock(self._parent.descriptor, fcntl.LOCK_EX)
        try:
            self._place(metadata)
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._parent.descriptor, fcntl.LOCK_UN)
        self.discard(None)

    def _place(self, metadata: bytes) -> None:
        draft, member, whole = self._draft, self._job.name, _NEW
        folder, name, old = self._target()
        group = contents.group_in(folder.read(METADATA)) if folder is not self._parent else None
        if member and not group:
            store = draft.inner(whole := "store", makes=True)
            os.chmod(store.descriptor, os.lstat(_NEW, dir_fd=draft.descriptor).st_mode)
            draft.move(_NEW, store, member)
            store.save(METADATA, contents.listing(self._zarr.new_group(), member, metadata))
            store.sync()
        elif group and group.get(contents.CONSOLIDATED):
            # Meanwhile, readers look at the arrays themselves, and so find either version whole.
            draft.save("listed", contents.listing(group, name, metadata))
            draft.save("bare", contents.listing(group | {contents.CONSOLIDATED: None}, name, b""))
            draft.move("bare", folder, METADATA)
        try:
            (draft.swap if old else draft.move)(whole, folder, name)
        except OSError as error:
            is_taken = error.errno in (errno.EEXIST, errno.ENOTEMPTY)
            raise (contents.exists(self._job.label) if is_taken else error) from None
        if draft.status("listed"):
            draft.move("listed", folder, METADATA)
        folder.sync()
