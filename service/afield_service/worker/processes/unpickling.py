"""Builds a user's function anew for each call, inside a helper process, and calls it."""

import builtins
import dataclasses
import functools
import gc
import importlib
import io
import marshal
import operator
import pickle
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from afield_core.spec import Array
from afield_proto.encoding import own_code
from afield_proto.encoding.own_code import Folder, Source, Steps
from afield_service.worker.processes import client_paths, own_modules

# A function and its globals refer to each other, so only the collector frees what they hold.
_COLLECT_AFTER_BYTES = 2**25
_uncollected_bytes = 0

_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, deque, bytearray, SimpleNamespace)

_Bindings = Sequence[tuple[dict[str, Any], str, Any]]


def run(operands: Sequence[Array], program: int, resource: Callable[[str, int], Any]) -> Any:
    """The operands are the pickled arguments, the parts of the function, and the tensors."""
    global _uncollected_bytes
    given, *others = operands
    count = int.from_bytes(given[:4].tobytes())
    (*parts, sources, names, around, code), sent = others[:count], others[count:]
    if _uncollected_bytes > _COLLECT_AFTER_BYTES:
        collect()
    _uncollected_bytes += sum(part.nbytes for part in parts)

    folder, path = marshal.loads(around.data)
    client_paths.adopt(Folder(*folder), path)
    modules = own_modules.enter(program)
    modules.update(
        {name: Source(*source) for name, source in marshal.loads(sources.data)},
        marshal.loads(names.data),
    )
    # The function may keep its arguments, and the segment that they came in is used again.
    tensors = [np.array(x, order="K") for x in sent]
    pickled = b"".join([code.data, given[4:].data])
    function, kept = _load(pickled, parts, tensors, modules, resource)
    for array in (*tensors, *kept["arrays"]):
        array.flags.writeable = False
    args, kwargs = kept["arguments"]
    seen = {id(each): each for each in kept["resources"]}
    containers = [*_containers([*args, *kwargs.values()], seen)]
    before = [_contents(each) for each in containers]
    try:
        returned = function(*kept["bound"], *args, **kwargs)
    except ValueError as error:
        if any("read-only" in text for text in error.args if isinstance(text, str)):
            error.add_note("The arguments of a py_function are read-only. Use x.copy().")
        raise
    for container, old in zip(containers, before, strict=True):
        new = _contents(container)
        if len(old) != len(new) or not all(map(operator.is_, old, new)):
            raise _changed(type(container).__name__)
    # `np.add.at` and compiled code write to a read-only array too.
    for old_values, values in zip(sent, tensors, strict=True):
        if not _is_same(old_values, values):
            raise _changed("tensor")
    return returned


def _changed(what: str) -> ValueError:
    return ValueError(
        f"the function changed a {what} among its arguments, which are read-only: the caller "
        "would not see that. Change a copy, and return it."
    )


def _is_same(old: Array, new: Array) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if old.dtype.kind == "c":
        return _is_same(old.real, new.real) and _is_same(old.imag, new.imag)
    bits = f"u{old.itemsize}"
    return np.array_equal(old.view(bits), new.view(bits))


def collect() -> None:
    global _uncollected_bytes
    _uncollected_bytes = 0
    gc.collect()


def _containers(values: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """Python's own containers and records, which cannot be made read-only."""
    for value in values:
        kind = type(value)
        is_container = issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind)
        # A mere look-up can add to a defaultdict.
        if is_container and not issubclass(kind, defaultdict) and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if not isinstance(value, bytearray):
                yield from _containers(_contents(value), seen)


def _contents(container: Any) -> list[Any]:
    """Past a subclass's own methods, which may make new objects each time."""
    if isinstance(container, SimpleNamespace):
        container = vars(container)
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    for kind in _CONTAINERS:
        if isinstance(container, kind):
            return list(kind.__iter__(container))
    # A private field may be a cache.
    names = [field.name for field in dataclasses.fields(container) if field.name[0] != "_"]
    return [getattr(container, name, None) for name in names]


def _load(
    pickled: bytes,
    parts: Sequence[Array],
    tensors: Sequence[Array],
    modules: own_modules.Program,
    resource: Callable[[str, int], Any],
) -> tuple[Any, dict[str, Any]]:
    kept: dict[str, Any] = {"resources": []}
    functions = FUNCTIONS | {
        "keep": kept.__setitem__,
        "generator": functools.partial(_generator, modules.generators),
        "imported": functools.partial(_imported, modules),
        "reimported": functools.partial(_reimported, modules),
    }

    @functools.cache
    def apart(kind: int, part: int, start: int, stop: int, is_readonly: bool = False) -> Any:
        data = parts[part][start:stop]
        if kind == own_code.BUFFER:
            copy = data.copy().data
            return copy.toreadonly() if is_readonly else copy
        return marshal.loads(data.data) if kind == own_code.CODE else pickle.loads(data.data)

    class Unpickler(pickle.Unpickler):
        """Resolves the client's references to resources, tensors, functions and large parts."""

        def persistent_load(self, reference: tuple[Any, ...]) -> Any:
            kind, *rest = reference
            if kind == own_code.RESOURCE:
                kept["resources"].append(resource(*rest))
                return kept["resources"][-1]
            if kind == own_code.TENSOR:
                return tensors[rest[0]]
            return functions[rest[0]] if kind == own_code.FUNCTION else apart(*reference)

    file = io.BytesIO(pickled)
    unpickler = Unpickler(file)
    function = unpickler.load()
    while file.tell() < len(pickled):
        unpickler.load()
    return function, kept


def _bind(bindings: _Bindings) -> None:
    for namespace, name, value in bindings:
        namespace[name] = value


def _function(code: Any, namespace: dict[str, Any], cells: tuple[CellType, ...]) -> FunctionType:
    namespace.setdefault("__builtins__", vars(builtins))
    return FunctionType(code, namespace, closure=cells)


def _fill(function: FunctionType, state: tuple[Any, dict[int, Any], dict[str, Any]]) -> None:
    (bindings, submodules), contents, attributes = state
    _bind(bindings)
    for name in submodules:
        importlib.import_module(name)
    for index, value in contents.items():
        (function.__closure__ or ())[index].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)


def _generator(known: dict[int, tuple[bytes, Any]], number: int, pickled: bytes) -> Any:
    """It goes on from the last call, unless the client has drawn from it or seeded it since."""
    found = known.pop(number, None)
    known[number] = found if found and found[0] == pickled else (pickled, pickle.loads(pickled))
    if len(known) > own_code.GENERATORS_KEPT:
        del known[next(iter(known))]
    return known[number][1]


def _map(name: str, *layout: Any) -> Any:
    try:
        return np.memmap(name, *layout)
    except OSError as error:
        return _unavailable(f"the mapped file {name}", f"opening it here gave {error!r}")


def _imported(modules: own_modules.Program, module: str, path: Steps) -> Any:
    return own_code.resolve(modules.run(module)[path[0][1]], path[1:])


def _reimported(modules: own_modules.Program, module: str, path: Steps) -> Any:
    name = f"{module}.{path[0][1]}"
    try:
        value = _imported(modules, module, path)
    except Exception as error:
        return _unavailable(name, f"importing its module here gave {error!r}")
    return _unavailable(name, "importing its module leaves it None") if value is None else value


def _refresh(cls: type, members: dict[int, dict[str, Any]]) -> None:
    """The file has made the class, and the client says what it holds now."""
    for index, held in members.items():
        for name, value in held.items():
            type.__setattr__(cls.__mro__[index], name, value)


def _file(name: str, mode: str, encoding: str | None) -> Any:
    # Nothing closes it when the call ends, so nothing may wait in a buffer.
    mode = mode.replace("w", "a").replace("x", "a")
    try:
        return open(name, mode, 0 if "b" in mode else 1, encoding)
    except OSError as error:
        return _unavailable(f"the open file {name}", f"opening it here gave {error!r}")


def _unavailable(what: str, why: str) -> "_Missing":
    return _Missing(
        f"{what} cannot be pickled, and {why}. Make it inside the function, or with af.resource."
    )


class _Missing:
    """Stands in for a value that could not be pickled, and fails a call only if that uses it."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self._message)

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __array__ = _refuse
    __enter__ = __exit__ = __float__ = __index__ = __eq__ = __hash__ = _refuse
    __add__ = __sub__ = __mul__ = __matmul__ = __truediv__ = _refuse


# What the client's pickler has the worker do, by name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "anew": lambda make: make(),
    "attributes": lambda made, state: object.__getattribute__(made, "__dict__").update(state),
    "bind": _bind,
    "cached": lambda function, parameters: functools.lru_cache(**parameters)(function),
    "cell": CellType,
    "file": _file,
    "fill": _fill,
    "function": _function,
    "map": _map,
    "missing": _Missing,
    "module": importlib.import_module,
    "namespace": lambda name: vars(sys.modules.get(name) or importlib.import_module(name)),
    "refresh": _refresh,
    "script": dict,
}
