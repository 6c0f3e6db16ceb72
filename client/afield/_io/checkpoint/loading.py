"""Loading a whole checkpoint, and restoring variables and generators from it."""

import difflib
import functools
import os
from collections.abc import Mapping
from typing import Any

from afield._io.checkpoint import layout
from afield._io.checkpoint.generators import SavedGenerator, algorithm_of, is_generator
from afield._io.checkpoint.layout import Path
from afield._io.checkpoint.reading import CheckpointReader
from afield._runtime.device import Device
from afield._variable.variable import Variable


def load(path: str | os.PathLike[str], *, device: Device | None = None, into: Any = None) -> Any:
    """What `save` was given, with a tensor for each variable and array.

    Another program's file gives a dict by name. `into` is nested as the file is, or as a part of
    it: each variable and generator in it is restored, once all are known to fit and have arrived.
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
        tensors = {name: reader.read(name, device=homes.get(name, device)) for name in reader.names}
    generators = {
        name: saved.new_generator(homes.get(_key(saved), device))
        for name, saved in metadata.generators.items()
    }
    steps = [
        source.prepare(target)
        if isinstance(source, SavedGenerator)
        else functools.partial(target.assign, tensors[source])
        for source, target in pairs
    ]
    for step in steps:
        step()
    loaded: dict[str, Any] = {"tensor": tensors, "generator": generators}
    return layout.rebuild(metadata.structure, lambda kind, name, _: loaded[kind][name])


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
    elif isinstance(target, Variable):
        wanted = f"its variable is {target.dtype} of shape {target.shape}"
        fits = isinstance(source, str) and (
            (reader.shape(source), reader.dtype(source)) == (target.shape, target.dtype)
        )
    else:
        raise TypeError(
            f"`into` takes variables and generators, and {layout.where(place)} is a "
            f"{type(target).__name__}"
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
