"""Writing a checkpoint."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from afield._array.tensor import Tensor
from afield._io.checkpoint import layout
from afield._io.checkpoint.suffixes import refuse_other_format
from afield._variable.variable import Variable
from afield_core import safetensors
from afield_core.dtypes import canonical
from afield_core.masks import unmasked
from afield_core.spec import Spec
from afield_proto.systems import IS_POSIX

# Windows cannot replace an open file, and a virus scanner opens each new one for a moment.
_PAUSES_S = () if IS_POSIX else (0.01, 0.05, 0.2, 0.5)


def save(path: str | os.PathLike[str], tensors: Any) -> None:
    """Write tensors and variables, nested in dicts, lists and tuples, to a file of the client's.

    Generators, NumPy arrays, real numbers, text and None may be among them. The format is
    safetensors. Until the new file is whole, an earlier one at `path` stays as it was.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError("the path comes first: af.save(path, tensors)")
    target = Path(path).expanduser().resolve()
    # They differ for a symbolic link.
    for name in (Path(path).name, target.name):
        refuse_other_format(name)
    flat = layout.flatten(tensors)
    arrays = flat.arrays
    specs = {name: Spec(tuple(x.shape), canonical(x.dtype)) for name, x in arrays.items()}
    # Widest first, so that every tensor is aligned for those who map the file.
    specs = dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))
    header = safetensors.encode_header(specs, layout.encode_metadata(flat))
    with _replacing(target) as file:
        file.write(header)
        for name in specs:
            x = arrays[name]
            # One read for all of a variable's pieces, since another client may assign to it.
            for block in layout.blocks(x._as_operand() if isinstance(x, Variable) else x):
                values = block.numpy() if isinstance(block, Tensor) else np.asarray(unmasked(block))
                file.write(safetensors.encode(values).data)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. A checkpoint is one file: name it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {target.parent} does not exist. Create it first.")
    draft = target.with_name(f".afield-{secrets.token_hex(6)}.partial")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            # Or a power cut could keep the new name and lose the bytes.
            os.fsync(file.fileno())
        _replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            # Windows deletes no read-only file.
            draft.chmod(0o600)
        draft.unlink(missing_ok=True)


def _replace(draft: Path, target: Path) -> None:
    for pause_s in _PAUSES_S:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(pause_s)
    try:
        os.replace(draft, target)
    except PermissionError:
        if IS_POSIX:
            raise
        raise PermissionError(
            f"{target} is open or read-only, so Windows cannot replace it, and nothing was saved. "
            "Close any CheckpointReader or program that has it, or save under another name."
        ) from None
