"""Looks at Python values without running the user's code, and compares them."""

import array
import collections
import contextvars
import enum
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from afield._connect.context import Context
from afield._dispatch.handle import Handle
from afield._runtime.cancellation import CancellationManager
from afield._tracing.guards.origins import is_users_class


class Sentinel(enum.Enum):
    """What a reader gives in place of a value that is not there, or that it cannot see."""

    MISSING = enum.auto()
    # There is a value, and only running code would give it.
    UNKNOWN = enum.auto()


MISSING, UNKNOWN = Sentinel
SCALARS = frozenset[type]({bool, bytes, complex, float, int, str, type(None), type(...)})
MAPPINGS = (collections.OrderedDict, dict, types.MappingProxyType)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_CONTAINERS = (*MAPPINGS, list, tuple, set, frozenset, collections.deque, *_VIEWS)
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_BOUND = (*METHODS, functools.partial)
_ARGUMENTS = ("argparse", "Namespace")
# Descriptors that run none of the user's code.
_INERT = (
    types.FunctionType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    type(vars(collections.namedtuple("_", "field"))["field"]),
    classmethod,
    staticmethod,
)


_Result = TypeVar("_Result")


def _by_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    return functools.lru_cache(1024)(function)


class Category(enum.Enum):
    """The kinds of Python value, by how a guard compares them."""

    VALUE = enum.auto()
    CONTAINER = enum.auto()
    ARRAY = enum.auto()
    # By its type and what was read from it, so that an equal one can take its place.
    RECORD = enum.auto()
    IDENTITY = enum.auto()


@_by_class
def category_of(kind: type) -> Category:
    if issubclass(kind, enum.Enum):
        return Category.IDENTITY
    if issubclass(kind, _CONTAINERS):
        return Category.CONTAINER
    is_frame = str(kind.__module__).startswith("pandas") and hasattr(kind, "__array__")
    if is_frame or issubclass(kind, _BUFFERS):
        return Category.ARRAY
    if issubclass(kind, (*SCALARS, np.generic, slice)):
        return Category.VALUE
    equals = in_class(kind, "__eq__")
    is_users_record = type(equals) is types.FunctionType and is_users_class(kind)
    if is_users_record or issubclass(kind, _BOUND) or is_namespace(kind):
        return Category.RECORD
    is_hashable = in_class(kind, "__hash__") is not None
    is_value = equals is not object.__eq__ and is_hashable and not is_users_class(kind)
    # A tensor's `==` is an op, and a reference's compares what it refers to.
    is_special = issubclass(kind, Handle | weakref.ref)
    return Category.VALUE if is_value and not is_special else Category.IDENTITY


@_by_class
def is_plain_tensor(kind: type) -> bool:
    """A tensor or a variable that has no attributes of the user's."""
    return issubclass(kind, Handle) and not is_users_class(kind)


def is_namespace(kind: type) -> bool:
    return kind is types.SimpleNamespace or (kind.__module__, kind.__name__) == _ARGUMENTS


def is_compared_by_parts(kind: type) -> bool:
    """Whether guards can tell such arguments apart, where a hash could not."""
    return in_class(kind, "__hash__") is None and category_of(kind) in (
        Category.RECORD,
        Category.CONTAINER,
    )


def in_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def own_attributes(owner: Any) -> Any:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def descriptor(owner: Any, name: str) -> Any:
    """The property or the like that computes this attribute, or None."""
    kind = type(owner)
    if name in ("__dict__", "__class__", "__name__"):
        return None
    found = in_class(owner, name) if issubclass(kind, type) else MISSING
    found = in_class(kind, name) if found is MISSING else found
    if type(found) in _INERT or not hasattr(type(found), "__get__"):
        return None
    is_shadowed = not hasattr(type(found), "__set__") and name in own_attributes(owner)
    return None if is_shadowed and not issubclass(kind, type) else found


# The readers. Each gives what one kind of place holds.


def attribute(owner: Any, name: str) -> Any:
    """For a computed attribute, its descriptor."""
    kind = type(owner)
    if (found := descriptor(owner, name)) is not None:
        return found
    if issubclass(kind, types.ModuleType) and in_class(kind, name) is MISSING:
        return own_attributes(owner).get(name, MISSING)
    getters = (base.__dict__.get("__getattribute__") for base in kind.__mro__)
    getter: Any = next(each for each in getters if type(each) is types.WrapperDescriptorType)
    try:
        return getter(owner, name)
    except AttributeError:
        return MISSING


def item(owner: Any, key: Any) -> Any:
    if issubclass(type(owner), dict):
        return dict.get(owner, key, MISSING)
    try:
        return _built_in_base(type(owner)).__getitem__(owner, key)
    except LookupError:
        return MISSING


def has(owner: Any, key: Any) -> bool:
    return bool(_built_in_base(type(owner)).__contains__(owner, key))


def length(owner: Any, _: None = None) -> int:
    return int(_built_in_base(type(owner)).__len__(owner))


def truth(owner: Any, _: None = None) -> bool:
    return length(owner) > 0


def live_state(owner: CancellationManager | Context, _: None = None) -> tuple[Any, ...]:
    """What the properties of these two depend on. It changes with no assignment by the user."""
    if isinstance(owner, Context):
        return tuple(stream.info.incarnation for stream in owner._session.workers.live)
    return owner.is_cancelling, owner.is_cancelled


def contents(owner: Any, _: None = None) -> list[Any]:
    """A container's items, with a mapping's keys before its values. An array's bytes."""
    if category_of(type(owner)) is Category.ARRAY:
        return part(owner, "()")
    base = _built_in_base(type(owner))
    items = list(base.__iter__(owner))
    return [*items, *base.values(owner)] if base in MAPPINGS else items


def part(owner: Any, index: str) -> list[Any]:
    """`index` is the `repr` of a basic index, since slices can be hashed only from Python 3.12."""
    values = np.asarray(owner)[_index(index)] if index != "()" else np.asarray(owner)
    if values.dtype.hasobject:
        return list(values.flat)
    if type(owner) is np.ndarray:
        return [values.tobytes()]
    labels = [list(axis) for axis in getattr(owner, "axes", ())]
    return [values.tobytes(), np.asarray(getattr(owner, "mask", 0), bool).tobytes(), *labels]


def attribute_names(owner: Any, _: None = None) -> str:
    return ", ".join(map(str, own_attributes(owner)))


def referent(owner: Any, _: None = None) -> Any:
    """What a weak reference, a context variable or a closure's cell holds."""
    if type(owner) is contextvars.ContextVar:
        try:
            return owner.get()
        except LookupError:
            return MISSING
    if type(owner) is not types.CellType:
        return owner()
    try:
        return owner.cell_contents
    except ValueError:
        return MISSING


def cached(function: Any, arguments: tuple[Any, ...]) -> Any:
    """The one reader that may run the user's code: if the cache has lost the result."""
    try:
        return function(*arguments)
    except Exception:
        return MISSING


def is_basic(index: Any) -> bool:
    """Whether it is made of numbers and slices, and so picks a view of an array."""
    if type(index) is slice:
        return all(map(is_basic, (index.start, index.stop, index.step)))
    if type(index) is tuple:
        return all(map(is_basic, index))
    return type(index) is int or index is None or index is ...


@functools.lru_cache(1024)
def _index(text: str) -> Any:
    return eval(text, {})


@_by_class
def _built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base in _CONTAINERS)


def same(a: Any, b: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if issubclass(kind, float | complex | np.generic):
        return bool(np.asarray(a).tobytes() == np.asarray(b).tobytes())
    if kind is list or kind is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if kind is types.MethodType:
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    return (kind in METHODS or category_of(kind) is Category.VALUE) and bool(a == b)


def snapshot(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A copy for `same`, which later changes to the value's containers and arrays leave alone."""
    if is_namespace(type(value)):
        value = vars(value)
    if category_of(type(value)) not in (Category.CONTAINER, Category.ARRAY) or id(value) in within:
        return value
    inner = (*within, id(value))
    return type(value), [snapshot(each, inner) for each in contents(value)]
