"""Pickles paths and the functions of `os` so that they load on another operating system."""

import os
import pathlib
from types import BuiltinFunctionType, FunctionType
from typing import Any


def reduce(value: Any) -> Any:
    """None for anything else. A pickle would name `nt.getcwd`, `ntpath.join` or `WindowsPath`."""
    kind = type(value)
    if kind is pathlib.PosixPath or kind is pathlib.WindowsPath:
        return pathlib.Path, (value.as_posix(),)
    if value is os.path:
        return getattr, (os, "path")
    is_function = kind is FunctionType or kind is BuiltinFunctionType
    if is_function and value.__module__ in (os.name, os.path.__name__):
        for module in (os, os.path):
            # Its own name may be another: `os.path.isdir` is `nt._isdir`.
            for name, each in vars(module).items():
                if each is value and not name.startswith("_"):
                    return getattr, (module, name)
    return None
