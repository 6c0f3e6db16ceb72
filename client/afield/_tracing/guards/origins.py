"""Decides by its module whether code is the user's, whose reads are followed, or a library's."""

import functools
import os
import sys
from collections.abc import Mapping
from enum import Enum, auto
from types import FunctionType, MethodType
from typing import Any


class Origin(Enum):
    """Whose code a module holds, which decides whether its instructions are followed."""

    USER = auto()
    # Followed too, since the user can change its objects, though not its globals.
    CONFIGURABLE = auto()
    # Followed where followed code calls it, since it reads on its caller's behalf.
    TRANSPARENT = auto()
    # Not followed, so it is taken to read all that it is given.
    LIBRARY = auto()
    # Not followed, and neither is what it calls: its state never reaches a result.
    IGNORED = auto()


FOLLOWED = (Origin.USER, Origin.CONFIGURABLE)
_LISTED = {
    Origin.CONFIGURABLE: "afield.nn.optimizers afield.random",
    Origin.TRANSPARENT: "_collections_abc collections collections.abc contextlib dataclasses "
    "functools os types weakref",
    Origin.LIBRARY: "afield afield_core afield_proto afield_service cloudpickle google grpc numpy "
    "optree pandas scipy",
    Origin.IGNORED: "_frozen_importlib bdb importlib._bootstrap logging pdb tqdm warnings "
    "_py_warnings",
}
_ORIGINS = {name: origin for origin, names in _LISTED.items() for name in names.split()}
_STANDARD_FOLDER = os.path.dirname(os.__file__)


@functools.cache
def _origin(module: str, file: str) -> Origin:
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or module.startswith("namedtuple_")
    if is_standard and file and not file.startswith(_STANDARD_FOLDER):
        return Origin.USER
    unlisted = Origin.LIBRARY if is_standard else Origin.USER
    return _ORIGINS.get(module) or _ORIGINS.get(package, unlisted)


def origin_of(module_globals: Mapping[str, Any]) -> Origin:
    return _origin(str(module_globals.get("__name__")), module_globals.get("__file__") or "")


def is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    if name in ("abc", "types") and kind.__name__ not in vars(sys.modules[name]):
        # It was made by a call, such as `make_dataclass`, and names the module of that.
        return True
    found = getattr(sys.modules.get(name), "__dict__", {"__name__": name})
    return origin_of(found) in FOLLOWED


def is_followed(callee: Any) -> bool:
    """Whether a call hands its arguments to followed code and to no other."""
    kind = type(callee)
    if kind is FunctionType:
        return origin_of(callee.__globals__) in FOLLOWED
    if kind is MethodType:
        return is_followed(callee.__func__)
    if kind is functools.partial:
        return is_followed(callee.func)
    if kind is type:
        made_plainly: Any = object.__new__
        return callee.__new__ is made_plainly and is_followed(callee.__init__)
    return callable(callee) and type(kind.__call__) is FunctionType and is_followed(kind.__call__)
