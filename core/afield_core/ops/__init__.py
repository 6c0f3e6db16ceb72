"""The op table: every `Op` in this package's modules, or from a module's `more_ops()`."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Mapping

from afield_core.op import Op
from afield_core.ops.float_errors import checking_op

# The ops that `afield.plugins` has made functions of.
from_plugins: set[Op] = set()


@functools.cache
def table() -> Mapping[str, Op]:
    found = {CHECK_FLOAT_ERRORS.name: CHECK_FLOAT_ERRORS}
    for family in pkgutil.walk_packages(__path__, f"{__name__}."):
        names = vars(importlib.import_module(family.name))
        for value in (*names.values(), *names.get("more_ops", dict)().values()):
            if isinstance(value, Op) and found.setdefault(value.name, value) is not value:
                raise ValueError(f"two ops are named {value.name!r}")
    return found


CHECK_FLOAT_ERRORS = checking_op(table)


def is_built_in(op: Op) -> bool:
    return table().get(op.name) is op


def _users_built_in(name: str) -> Op | None:
    """Nothing goes by a stateful op's name, so a plugin may have one such as "read"."""
    op = table().get(name)
    return None if op and op.is_stateful else op


def find(name: str) -> Op | None:
    """The op that a user means by a name: a built-in one, or else an installed plugin's."""
    if built_in := _users_built_in(name):
        return built_in
    named = {op: key for op, key in _plugins().items() if op.name == name}
    if len(named) > 1:
        raise ValueError(f"several plugins have that op: {[*named.values()]}. Pass the Op itself.")
    return next(iter(named), None)


def key_of(op: Op) -> str:
    """What a client calls an op. A plugin's key says whose it is, since any name may be taken."""
    return _plugin_key(op) if op in from_plugins else op.name


def find_by_key(key: str) -> Op | None:
    """The op as a worker runs it."""
    return table().get(key) or _runnable().get(key)


def edited_at(op: Op) -> int:
    """When the file of a plugin's kernel was last changed. 0 if it has none."""
    module = sys.modules.get(getattr(op.kernel, "__module__", ""))
    with contextlib.suppress(OSError, AttributeError, TypeError):
        return os.stat(module.__file__).st_mtime_ns  # type: ignore[arg-type, union-attr]
    return 0


@functools.cache
def loaded_version(op: Op) -> int:
    """`edited_at`, as it was when this process first met the op."""
    return edited_at(op)


def _key(op: Op, module: str) -> str:
    return f"{op.name}@{module}"


def _package_key(op: Op) -> str:
    """For a client that can import the plugin, and has no entry point of it."""
    return _key(op, str(getattr(op.kernel, "__module__", "")).partition(".")[0])


@functools.cache
def _plugin_key(op: Op) -> str:
    for known, key in ((table().get(op.name), op.name), *_plugins().items()):
        if known and (known.name, known.kernel) == (op.name, op.kernel):
            return key
    if _package_key(op) in _runnable():
        raise ValueError(
            f"this {op.name!r} is not the op that its package names in the entry point group "
            "afield.ops, which is what a worker would run. Give it a name and an entry point of "
            "its own or, after a reload, restart Python."
        )
    return _package_key(op)


@functools.cache
def _runnable() -> Mapping[str, Op]:
    found: dict[str, Op] = {}
    package_keys = [_package_key(op) for op in _plugins()]
    for (op, key), package_key in zip(_plugins().items(), package_keys, strict=True):
        # Backends and blockwise kernels know built-in ops by name, and a ufunc replaces the kernel.
        name = key if _users_built_in(op.name) else op.name
        found[key] = dataclasses.replace(op, name=name, ufunc=None)
        loaded_version(found[key])
        if package_keys.count(package_key) == 1:
            found[package_key] = found[key]
    return found


@functools.cache
def _plugins() -> Mapping[Op, str]:
    """The installed plugins' ops, with their keys."""
    # The search reads every installed package's metadata, so it waits until it is needed.
    from importlib.metadata import entry_points

    found: dict[Op, str] = {}
    for entry in entry_points(group="afield.ops"):
        try:
            loaded = entry.load()
            listed = [loaded] if isinstance(loaded, Op) else list(dict.fromkeys(loaded))
            if len({op.name for op in listed}) < len(listed):
                raise ValueError("two of its ops have one name")
            found |= {op: _key(op, f"{entry.module}:{entry.attr}") for op in listed}
        except Exception:
            logging.getLogger("afield").exception("the plugin %r cannot be loaded", entry.name)
    return found
