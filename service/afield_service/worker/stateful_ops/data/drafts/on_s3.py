"""Drafts on S3: a file is an upload in parts, and a Zarr array is chunks that lack metadata."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from afield_core import blocks
from afield_proto.limits import MiB
from afield_service.worker.processes.conveyor import note_progress
from afield_service.worker.stateful_ops.data.drafts import contents
from afield_service.worker.stateful_ops.data.drafts.contents import METADATA, Job, Piece
from afield_service.worker.stateful_ops.data.stores.connecting import explained, system_of
from afield_service.worker.stateful_ops.data.threads import REQUESTS, in_order

# S3's own limits. The last part may be smaller.
_LEAST_PART_BYTES, _MOST_PARTS = 5 * MiB, 10_000
_PART_BYTES = 8 * MiB
_SENDING_BYTES = 96 * MiB
# An object that holds the token of the one write that may put chunks beside it.
_CLAIM = ".afield-partial"
# The same in a file's metadata. A request that is tried again may meet its own object.
_WRITER = "afield-write"
_TRIES = 20


class _TakenError(Exception):
    """A conditional request has found that another write was first."""


class _Draft:
    """What drafts of files and of Zarr arrays share."""

    def __init__(self, job: Job) -> None:
        self._job, self._system = job, system_of(job.location)
        self._bucket, self._key, _ = self._system.split_path(job.location)
        if not self._key:
            raise ValueError(f"{job.label} is only a bucket. Write s3://BUCKET/NAME.{job.kind}.")

    def _call(self, method: str, key: str | None = None, **fields: Any) -> Any:
        note_progress()
        fields |= {} if key is None else {"Key": key}
        with explained(self._job.location, "write"):
            try:
                return self._system.call_s3(method, Bucket=self._bucket, **fields)
            except OSError as error:
                answer = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
                if answer.get("HTTPStatusCode") not in (409, 412):
                    raise
        raise _TakenError

    def _head(self, key: str) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return self._call("head_object", key)
        return None

    def _get(self, key: str, count: int | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), explained(self._job.location, "write"):
            return bytes(self._system.cat_file(f"{self._bucket}/{key}", end=count))
        return None


class FileDraft(_Draft):
    """A .npy or safetensors file."""

    def _check(self) -> dict[str, str]:
        """Gives the condition under which the upload may take the key."""
        if not (old := self._head(self._key)):
            return {"IfNoneMatch": "*"}
        count = min(contents.OPENING_BYTES, old["ContentLength"])
        contents.require_replaceable(
            self._job, lambda: (count and self._get(self._key, count)) or b""
        )
        return {}

    def begin(self) -> dict[str, Any]:
        self._check()
        upload = self._call(
            "create_multipart_upload", self._key, Metadata={_WRITER: self._job.token}
        )["UploadId"]
        return {"upload": upload, "least_bytes": _LEAST_PART_BYTES}

    def put(self, piece: Piece, begun: dict[str, Any]) -> list[Any]:
        def send(numbered: tuple[int, bytes]) -> dict[str, Any]:
            fields = {"UploadId": begun["upload"], "PartNumber": numbered[0], "Body": numbered[1]}
            return {
                "PartNumber": numbered[0],
                "ETag": self._call("upload_part", self._key, **fields)["ETag"],
            }

        piece.conveyor.open_slots(1)
        numbers = _MOST_PARTS // piece.among
        nbytes = self._job.spec._replace(shape=tuple(piece.shape)).nbytes
        part_bytes = max(_PART_BYTES, -(-nbytes // numbers))
        parts = enumerate(self._parts(piece, nbytes, part_bytes), piece.place * numbers + 1)
        return list(in_order(send, parts, _SENDING_BYTES // part_bytes))

    def _parts(self, piece: Piece, left: int, part_bytes: int) -> Iterator[bytes]:
        """The last one takes what is left over, which could be too small for a part."""
        part = bytearray(b"" if piece.place else contents.header_of(self._job))
        for data in contents.bytes_of(piece, self._job.spec):
            part += data
            left -= len(data)
            if len(part) >= part_bytes and left >= _LEAST_PART_BYTES:
                yield bytes(part)
                part.clear()
        yield bytes(part)

    def commit(self, begun: dict[str, Any], put: list[list[Any]]) -> None:
        fields = {
            "UploadId": begun["upload"],
            "MultipartUpload": {"Parts": [*itertools.chain(*put)]},
        }
        try:
            self._call("complete_multipart_upload", self._key, **fields, **self._check())
        except (_TakenError, FileNotFoundError) as error:
            if (self._head(self._key) or {}).get("Metadata", {}).get(_WRITER) != self._job.token:
                is_taken = isinstance(error, _TakenError)
                raise (contents.exists(self._job.label) if is_taken else error) from None

    def discard(self, begun: dict[str, Any] | None) -> None:
        if begun:
            self._call("abort_multipart_upload", self._key, UploadId=begun["upload"])


class ZarrDraft(_Draft):
    """An array, whose chunks go where they will stay. With a name, it goes into a group."""

    def __init__(self, job: Job) -> None:
        from afield_service.worker.stateful_ops.data.drafts import zarr_chunks

        super().__init__(job)
        self._zarr, self._store = zarr_chunks, self._key.rstrip("/") + "/"
        self._array = f"{self._store}{job.name}/" if job.name else self._store

    def _keys(self, prefix: str) -> Iterator[str]:
        """Those that start so, without that."""
        fields = {"Prefix": prefix}
        while True:
            page = self._call("list_objects_v2", **fields)
            names = (each["Key"].removeprefix(prefix) for each in page.get("Contents", ()))
            # Consoles make an empty object for a folder.
            yield from (name for name in names if name and not name.endswith("/"))
            if not page.get("IsTruncated"):
                return
            fields["ContinuationToken"] = page["NextContinuationToken"]

    def _cannot_replace(self, where: str) -> FileExistsError:
        return FileExistsError(
            f"{where} exists, and S3 cannot replace a Zarr array in one step, even with "
            "overwrite=True. Delete it first, or choose another name."
        )

    def begin(self) -> None:
        job = self._job
        where = f"{job.label.rstrip('/')}/{job.name}" if job.name else job.label
        # Some servers show a folder as an empty object.
        if (self._head(self._store.rstrip("/")) or {}).get("ContentLength"):
            raise contents.of_other_format(job, "is no Zarr store")
        if job.name and not contents.group_in(self._get(self._store + METADATA)):
            for key in self._keys(self._store):
                if key == ".zgroup":
                    raise contents.older_group(job)
                if "/" not in key:
                    raise contents.of_other_format(job, "is no Zarr group")
                contents.require_only_zarr(job, [key] * (not key.endswith(_CLAIM)))
        if _CLAIM in self._left_over(where) and job.overwrite:
            self._call("put_object", self._array + _CLAIM, Body=job.token.encode())
        elif not self._create(_CLAIM, job.token.encode()):
            raise _under_way(where)
        try:
            # Another write may have finished before the claim.
            left = self._left_over(where)
        except FileExistsError:
            self._delete([_CLAIM])
            raise
        self._delete([key for key in left if key != _CLAIM])

    def _left_over(self, where: str) -> list[str]:
        """The objects of an earlier draft. It refuses if anything there must stay."""
        if any(self._head(self._array + name) for name in (METADATA, ".zarray", ".zgroup")):
            raise self._cannot_replace(where)
        left = list(self._keys(self._array))
        if other := next((key for key in left if not _is_drafted(key)), None):
            raise contents.of_other_format(self._job, f"holds {other!r:.200}")
        if set(left) - {_CLAIM} and not self._job.overwrite:
            raise _under_way(where)
        return left

    def _create(self, name: str, data: bytes) -> bool:
        """False if another object is there."""
        try:
            self._call("put_object", self._array + name, Body=data, IfNoneMatch="*")
        except _TakenError:
            return self._get(self._array + name) == data
        return True

    def _delete(self, keys: list[str]) -> None:
        for (span,) in blocks.cut((len(keys),), 1000) if keys else ():
            doomed = [{"Key": self._array + key} for key in keys[span]]
            self._call("delete_objects", Delete={"Objects": doomed, "Quiet": True})

    def _require_claim(self) -> None:
        if self._get(self._array + _CLAIM) != self._job.token.encode():
            raise OSError(
                f"cannot write {self._job.label}: another write has taken its place, or this "
                "worker sees another bucket of that name than the first one does"
            )

    def put(self, piece: Piece, _: None) -> None:
        def save(key: str, data: bytes) -> None:
            """A stopped write's request may land late. It then fails, or is replaced here."""
            old = None
            for _ in range(_TRIES):
                self._require_claim()
                with contextlib.suppress(_TakenError):
                    self._call("put_object", self._array + key, Body=data, **_unless_changed(old))
                    return
                old = self._head(self._array + key)
            raise OSError(f"cannot write {self._job.label}: others keep changing its chunks")

        self._zarr.write(self._job, piece, save, REQUESTS)

    def commit(self, *_: Any) -> None:
        self._require_claim()
        metadata = self._zarr.array_metadata(self._job)
        if not self._create(METADATA, metadata):
            raise self._cannot_replace(self._job.label)
        try:
            if name := self._job.name:
                self._list_in_group(name, metadata)
        except OSError:
            self._delete([METADATA])
            raise
        self._delete([_CLAIM])

    def _list_in_group(self, name: str, metadata: bytes) -> None:
        key = self._store + METADATA
        for _ in range(_TRIES):
            old = self._head(key)
            group = contents.group_in(self._get(key)) if old else self._zarr.new_group()
            with contextlib.suppress(_TakenError):
                self._call(
                    "put_object",
                    key,
                    Body=contents.listing(group or {}, name, metadata),
                    **_unless_changed(old),
                )
                return
        raise OSError(f"cannot write {self._job.label}: others keep changing its list of arrays")

    def discard(self, _: None) -> None:
        self._require_claim()
        keys = list(self._keys(self._array))
        # With its metadata it is whole, and only the answer to the commit was lost.
        self._delete(
            [key for key in keys if _is_drafted(key) and key != _CLAIM and METADATA not in keys]
        )
        self._delete([_CLAIM])


def _under_way(where: str) -> FileExistsError:
    return FileExistsError(
        f"another write to {where} is under way, or was cut off. If it was cut off, pass "
        "overwrite=True."
    )


def _unless_changed(head: Any) -> dict[str, str]:
    return {"IfMatch": head["ETag"]} if head else {"IfNoneMatch": "*"}


def _is_drafted(key: str) -> bool:
    return key == _CLAIM or bool(re.fullmatch(r"c(\.\d+)*", key))
