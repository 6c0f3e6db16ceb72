"""Loading a whole checkpoint, and restoring variables and generators from it."""

import difflib
import functools
import os
from collections.abc import Mapping
from typing import Any

from afield._array.tensor import Tensor
from afield._io.checkpoint import layout
from afield._io.checkpoint.generators import SavedGenerator, algorithm_of, is_generator
from afield._io.checkpoint.layout import Path
from afield._io.checkpoint.reading import CheckpointReader
from afield._runtime.device import Device, DeviceGroup
from afield._spread.tensor import SpreadTensor, axis_of, joined
from afield._standard.creation import empty
from afield._variable.variable import Variable


def load(path: str | os.PathLike[str], *, device: Device | None = None, into: Any = None) -> Any:
    """What `save` was given, with a tensor for each variable and array.

    Another program's file gives a dict by name. `into` is nested as the file is, or as a part of
    it: each variable and generator in it is restored, once all are known to fit and have arrived.
    So is each tensor on a group, in place.
    """
    targets = layout.flatten(into).leaves
    with CheckpointReader(path) as reader:
        metadata = reader._metadata
        match = _match_by_name if metadata.leaves is None else _match_by_place
        sources = match(reader, targets)
        for place, target in targets.items():
            _require_fit(reader, place, sources[place], target)
        pairs = [(sources[place], target) for place, target in targets.items()]
        homes = {_key(source): getattr(target, "device", device) for source, target in pairs}
        spread = {_key(source): target for source, target in pairs if axis_of(target) is not None}
        tensors = {
            name: reader._read_into(name, _cut_like(spread[name]))
            if name in spread
            else reader.read(name, device=homes.get(name, device))
            for name in reader.names
        }
    generators = {
        name: saved.new_generator(homes.get(_key(saved), device))
        for name, saved in metadata.generators.items()
    }
    steps = [
        source.prepare(target)
        if isinstance(source, SavedGenerator)
        else functools.partial(_assign, target, tensors[source])
        for source, target in pairs
    ]
    for step in steps:
        step()
    loaded: dict[str, Any] = {"tensor": tensors, "generator": generators}
    return layout.rebuild(metadata.structure, lambda kind, name, _: loaded[kind][name])


def _cut_like(x: SpreadTensor) -> Tensor:
    """An empty tensor from which `x` can be assigned with no copy between workers."""
    pieces = [empty(piece.shape, piece.dtype, device=piece.device) for piece in x._pieces]
    return joined(pieces, axis_of(x), x.device)


def _assign(target: Tensor, value: Tensor) -> None:
    if isinstance(target, Variable):
        target.assign(value)
    else:
        target[...] = value


def _key(source: str | SavedGenerator) -> str | int:
    """A saved generator has no hash."""
    return id(source) if isinstance(source, SavedGenerator) else source


def _match_by_place(reader: CheckpointReader, targets: Mapping[Path, Any]) -> Mapping[Path, Any]:
    leaves = reader._metadata.leaves or {}
    for place in targets:
        if place not in leaves:
            near = difflib.get_close_matches(_spelled(place), map(_spelled, leaves), 5, cutoff=0)
            raise KeyError(
                f"{reader._label} has no tensor or generator at {_spelled(place)}. Nest `into` as "
                f"the file is. The nearest places are: {', '.join(near) or 'none'}."
            )
    return leaves


def _match_by_name(reader: CheckpointReader, targets: Mapping[Path, Any]) -> Mapping[Path, Any]:
    """Another program's file has no nesting, so a place stands for its keys joined by dots."""
    places: dict[str, Path] = {}
    for place in targets:
        name = layout.joined(place)
        if places.setdefault(name, place) != place:
            raise ValueError(
                f"{reader._label} has names and no nesting, and {name!r} could mean either "
                f"{_spelled(places[name])} or {_spelled(place)}. Assign those two yourself, from "
                "what af.load gives. Nothing was assigned."
            )
    # As in a checkpoint whose metadata was dropped.
    for other in sorted(set(reader.names) - places.keys()):
        if (name := other.removesuffix(layout.CLASH_SUFFIX)) in places:
            raise ValueError(
                f"{reader._label} has names and no nesting, and {_spelled(places[name])} could "
                f"mean either {name!r} or {other!r}. Assign it yourself, from what af.load gives. "
                "Nothing was assigned."
            )
    return {place: name for name, place in places.items()}


def _spelled(place: Path) -> str:
    return "".join(f"[{key!r}]" for key in place) or "the top"


def _require_fit(
    reader: CheckpointReader, place: Path, source: str | SavedGenerator, target: Any
) -> None:
    if is_generator(target):
        algorithm = algorithm_of(target)
        wanted = f"its generator is a {algorithm} generator"
        fits = isinstance(source, SavedGenerator) and source.state["bit_generator"] == algorithm
    elif isinstance(target, Variable) or type(getattr(target, "device", None)) is DeviceGroup:
        kind = "variable" if isinstance(target, Variable) else "tensor"
        if kind == "tensor" and (target._spec.readonly or target._spec.is_scalar):
            raise ValueError(f"{layout.where(place)} is read-only. Nothing was assigned.")
        wanted = f"its {kind} is {target.dtype} of shape {target.shape}"
        fits = isinstance(source, str) and (
            (reader.shape(source), reader.dtype(source)) == (target.shape, target.dtype)
        )
    else:
        raise TypeError(
            f"`into` takes variables, generators and tensors on a group, and {layout.where(place)} "
            f"is a {type(target).__name__}"
        )
    if not fits:
        found = (
            f"a {source.state['bit_generator']} generator"
            if isinstance(source, SavedGenerator)
            else f"{reader.dtype(source)} of shape {reader.shape(source)}"
        )
        raise ValueError(
            f"{layout.where(place)} is {found} in {reader._label}, but {wanted}. "
            "Nothing was assigned."
        )
