"""What afield adds to safetensors. Every later release must read it: see docs/checkpoints.md."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from afield_core.safetensors import METADATA
from afield_proto.limits import MiB

VERSION = 1
# A tensor passes through the client in pieces of at most this size.
PIECE_BYTES = 8 * MiB
_PLAIN = (bool, int, float, str, type(None))
_SEQUENCES = {"list": list, "tuple": tuple}


def flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    """The arrays of a tree by their names in a file, and the tree's structure as JSON values."""
    arrays: dict[str, Any] = {}

    def describe(node: Any, path: tuple[str, ...]) -> Any:
        if hasattr(node, "dtype") and hasattr(node, "shape"):
            name = ".".join(path) if path else "tensor"
            while name in arrays or name == METADATA:
                name += "~"
            arrays[name] = node
            return {"tensor": name}
        if isinstance(node, _PLAIN):
            return {"value": node}
        if isinstance(node, Mapping):
            keys = [_key(key, path) for key in node]
            return {"dict": [[key, describe(node[key], (*path, str(key)))] for key in keys]}
        if isinstance(node, list | tuple):
            items = [describe(item, (*path, str(index))) for index, item in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": items}
        raise TypeError(
            f"a checkpoint cannot hold the {type(node).__name__} at {_where(path)}. It holds "
            "tensors, variables, arrays, real numbers, text and None, in dicts, lists and tuples."
        )

    return arrays, describe(tree, ())


def _key(key: Any, path: tuple[str, ...]) -> Any:
    if not isinstance(key, str | int | np.integer):
        raise TypeError(
            f"the dict at {_where(path)} has the key {key!r:.80}. Use text or integers."
        )
    return int(key) if isinstance(key, np.integer) else key


def _where(path: tuple[str, ...]) -> str:
    return repr(".".join(path)) if path else "the top"


def encode_metadata(structure: Any) -> dict[str, str]:
    return {
        # Some readers in the Hugging Face libraries refuse metadata without this.
        "format": "pt",
        "afield.version": str(VERSION),
        "afield.structure": json.dumps(structure, separators=(",", ":")),
    }


def decode_metadata(metadata: Mapping[str, str], names: Mapping[str, object], label: str) -> Any:
    """The structure. Another program's file is one flat dict."""
    version = metadata.get("afield.version")
    if version is None:
        return {"dict": [[name, {"tensor": name}] for name in names]}
    if version != str(VERSION):
        raise ValueError(
            f"{label} is a checkpoint of version {version!r:.20}, and this afield reads version "
            f"{VERSION}. Upgrade afield."
        )
    try:
        structure = json.loads(metadata["afield.structure"])
        rebuild(structure, names.__getitem__)
        return structure
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{label} is damaged: its metadata does not fit its tensors ({error!r:.200}). If a "
            "program changed the tensors, have it drop the metadata whose keys start with 'afield'."
        ) from None


def rebuild(structure: Any, tensor_of: Callable[[str], Any]) -> Any:
    [(kind, content)] = structure.items()
    if kind == "tensor":
        return tensor_of(content)
    if kind == "value":
        return content
    if kind == "dict":
        return {key: rebuild(item, tensor_of) for key, item in content}
    return _SEQUENCES[kind](rebuild(item, tensor_of) for item in content)
