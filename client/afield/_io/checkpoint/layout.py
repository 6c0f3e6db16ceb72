"""How a checkpoint records nesting and generators in the metadata of a safetensors file.

Every later release must read it: see docs/checkpoints.md.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from afield._io.checkpoint.generators import SavedGenerator, is_generator
from afield_core.safetensors import METADATA
from afield_proto.limits import MiB

# A file gets the first version that can hold it. The second adds generators.
VERSIONS = ("1", "2")
# A tensor passes through the client in pieces of at most this size.
PIECE_BYTES = 8 * MiB
# What is appended to a name that is taken.
CLASH_SUFFIX = "~"
_PLAIN = (bool, int, float, str, type(None))
_SEQUENCES = {"list": list, "tuple": tuple}

# The keys and indices that lead to a node.
Path: TypeAlias = tuple[str | int, ...]


class FlatTree(NamedTuple):
    """Nested dicts, lists and tuples, split into their structure and their leaves."""

    # As JSON values.
    structure: Any
    # By their names in a file.
    arrays: dict[str, Any]
    generators: dict[str, Any]
    # Both kinds, by where they stand.
    leaves: dict[Path, Any]


class Metadata(NamedTuple):
    """A checkpoint's metadata, decoded: its nesting, its generators and where each leaf is."""

    structure: Any
    generators: dict[str, SavedGenerator]
    # Each tensor's name and each generator, by where it stands. None in another program's file.
    leaves: dict[Path, str | SavedGenerator] | None


def flatten(tree: Any) -> FlatTree:
    flat = FlatTree(None, {}, {}, {})
    return flat._replace(structure=_describe(tree, (), flat, {}))


def _enter(table: dict[str, Any], name: str, node: Any) -> str:
    while name in table or name == METADATA:
        name += CLASH_SUFFIX
    table[name] = node
    return name


def _describe(node: Any, path: Path, flat: FlatTree, names: dict[int, str]) -> Any:
    if hasattr(node, "dtype") and hasattr(node, "shape"):
        flat.leaves[path] = node
        return {"tensor": _enter(flat.arrays, joined(path), node)}
    if is_generator(node):
        flat.leaves[path] = node
        # One that stands in two places comes back as one, or both would draw the same numbers.
        if id(node) not in names:
            names[id(node)] = _enter(flat.generators, joined(path) if path else "generator", node)
        return {"generator": names[id(node)]}
    if isinstance(node, _PLAIN):
        return {"value": node}
    if isinstance(node, Mapping):
        keys = [_key(key, path) for key in node]
        return {"dict": [[key, _describe(node[key], (*path, key), flat, names)] for key in keys]}
    if isinstance(node, list | tuple):
        items = [_describe(item, (*path, index), flat, names) for index, item in enumerate(node)]
        return {"list" if isinstance(node, list) else "tuple": items}
    raise TypeError(
        f"a checkpoint cannot hold the {type(node).__name__} at {where(path)}. It holds "
        "tensors, variables, arrays, generators from default_rng, real numbers, text and "
        "None, in dicts, lists and tuples."
    )


def _key(key: Any, path: Path) -> Any:
    if not isinstance(key, str | int | np.integer):
        raise TypeError(f"the dict at {where(path)} has the key {key!r:.80}. Use text or integers.")
    return int(key) if isinstance(key, np.integer) else key


def blocks(x: Any) -> Iterator[Any]:
    """Views of a tensor or an array, in row-major order, that may pass through the client."""
    if x.nbytes <= PIECE_BYTES:
        yield x
    elif rows := PIECE_BYTES // (x.nbytes // len(x)):
        for first in range(0, len(x), rows):
            yield x[first : first + rows]
    else:
        for row in x:
            yield from blocks(row)


def joined(path: Path) -> str:
    return ".".join(map(str, path)) if path else "tensor"


def where(path: Path) -> str:
    return repr(joined(path)) if path else "the top"


def encode_metadata(flat: FlatTree) -> dict[str, str]:
    tables = {"afield.structure": flat.structure}
    if flat.generators:
        tables["afield.generators"] = {
            name: SavedGenerator.of(each, repr(name))._asdict()
            for name, each in flat.generators.items()
        }
    return {
        # Some readers in the Hugging Face libraries refuse metadata without this.
        "format": "pt",
        "afield.version": VERSIONS[bool(flat.generators)],
        **{key: json.dumps(table, separators=(",", ":")) for key, table in tables.items()},
    }


def decode_metadata(
    metadata: Mapping[str, str], names: Mapping[str, object], label: str
) -> Metadata:
    """Another program's file is one flat dict."""
    version = metadata.get("afield.version")
    if version is None:
        return Metadata({"dict": [[name, {"tensor": name}] for name in names]}, {}, None)
    if version not in VERSIONS:
        raise ValueError(
            f"{label} is a checkpoint of version {version!r:.20}, and this afield reads up to "
            f"version {VERSIONS[-1]}. Upgrade afield."
        )
    leaves: dict[Path, str | SavedGenerator] = {}
    try:
        structure = json.loads(metadata["afield.structure"])
        records = json.loads(metadata.get("afield.generators", "{}"))
        generators = {name: SavedGenerator(**record) for name, record in records.items()}
        for saved in generators.values():
            saved.bits()
        tables: dict[str, Any] = {"tensor": {name: name for name in names}, "generator": generators}
        rebuild(structure, lambda kind, name, path: leaves.setdefault(path, tables[kind][name]))
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ValueError(
            f"{label} is damaged: its metadata does not fit its tensors ({error!r:.200}). If a "
            "program changed the tensors, have it drop the metadata whose keys start with 'afield'."
        ) from None
    return Metadata(structure, generators, leaves)


def rebuild(structure: Any, leaf_of: Callable[[str, str, Path], Any], path: Path = ()) -> Any:
    """`leaf_of` takes "tensor" or "generator", its name, and where it stands."""
    [(kind, content)] = structure.items()
    if kind in ("tensor", "generator"):
        return leaf_of(kind, content, path)
    if kind == "value":
        return content
    if kind == "dict":
        return {key: rebuild(item, leaf_of, (*path, key)) for key, item in content}
    return _SEQUENCES[kind](
        rebuild(item, leaf_of, (*path, index)) for index, item in enumerate(content)
    )
