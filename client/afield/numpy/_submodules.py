"""Lets a program import NumPy's other modules, such as `ma` and `typing`, from `afield.numpy`."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class NumPysModules:
    """A finder and loader. It goes first, or a module of NumPy's packages would run twice."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith("afield.numpy."):
            return None
        return importlib.util.find_spec(_in_numpy(name)) and ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever it then finds under the name.
        sys.modules[module.__name__] = importlib.import_module(_in_numpy(module.__name__))


def _in_numpy(name: str) -> str:
    return name.removeprefix("afield.")
