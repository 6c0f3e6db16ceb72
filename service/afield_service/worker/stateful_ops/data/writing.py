"""`af.write` in the helper: one step of a write, which the client takes in this order.

One worker begins a draft, each puts its pieces in it, and one commits it, or else discards it.
"""

import importlib
import os
import re
from typing import Any

import numpy as np

from afield_core.spec import Spec
from afield_service.config.data_roots import is_s3, is_url, shown
from afield_service.worker.processes.conveyor import Conveyor
from afield_service.worker.stateful_ops.data.drafts import contents
from afield_service.worker.stateful_ops.data.formats.choice import needing_extra
from afield_service.worker.stateful_ops.data.stores.roots import Roots

_TOKEN = re.compile(r"[0-9a-f]{32}")
# Zarr keeps names that start with two underscores, and afield those with a dot.
_MEMBER = re.compile(r"(?!__|\.|zarr\.json$)[^/\\\x00-\x1f]{1,200}")


def write(
    conveyor: Conveyor,
    *,
    roots: Roots,
    threads: int,
    step: str,
    url: str,
    kind: str,
    name: str | None,
    shape: list[int],
    dtype: str,
    chunks: list[int],
    overwrite: bool,
    token: str,
    piece: dict[str, Any] | None = None,
    begun: Any = None,
    put: Any = None,
) -> Any:
    """`begun` and `put` are what those steps have given."""
    location = roots.locate(url)
    # A draft lies beside its target, so that has to be under a root too.
    if not is_url(location):
        roots.locate(os.path.dirname(location))
    elif not is_s3(location):
        raise ValueError(f"af.write stores in a folder or on S3, and {shown(url)} is neither")
    if not _TOKEN.fullmatch(token) or (kind == "zarr" and name and not _MEMBER.fullmatch(name)):
        raise ValueError(
            f"{name!r:.200} cannot name a Zarr array. Start with a letter, and use no slash."
        )
    spec = Spec(tuple(shape), np.dtype(dtype))
    job = contents.Job(location, shown(location), kind, name, spec, tuple(chunks), overwrite, token)
    drafts = importlib.import_module(
        f"{__package__}.drafts.{'on_s3' if is_url(location) else 'in_folder'}"
    )
    if kind == "zarr":
        with needing_extra(f"write {job.label}, which is Zarr"):
            importlib.import_module("zarr")
    draft = (drafts.ZarrDraft if kind == "zarr" else drafts.FileDraft)(job)
    try:
        if step == "put" and piece:
            return draft.put(contents.Piece(conveyor, threads=threads, **piece), begun)
        if step == "commit":
            return draft.commit(begun, put)
        return draft.begin() if step == "begin" else draft.discard(begun)
    except OSError as error:
        if job.label in str(error):
            raise
        cause = error.strerror or str(error)
        raise type(error)(f"cannot write {job.label}: {cause}") from None
