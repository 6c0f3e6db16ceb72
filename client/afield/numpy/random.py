"""`numpy.random`, with its numbers and its global state, and with tensors for arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch.call_site import numpy_names
from afield._dispatch.subscripts import holds_tensors
from afield.numpy import _draws

__all__ = list(np.random.__all__)

# The legacy functions are this object's methods, and other libraries draw from it too.
_shared: Any = np.random.rand.__self__  # type: ignore[attr-defined]
_NO_DRAWS = ("get_state", "seed", "set_state", "spawn")


class _LikeNumPys(type):
    """Adds the draws to a direct subclass of NumPy's, and counts NumPy's instances as its own."""

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        super().__init__(name, bases, members)
        if cls.__module__ == __name__:
            for key, value in vars(bases[0]).items():
                if callable(value) and not key.startswith("_") and key not in _NO_DRAWS:
                    setattr(cls, key, _draws.method(bases[0], key))

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(
            cls.__bases__[0] if cls.__module__ == __name__ else cls, subclass
        )


class Generator(np.random.Generator, metaclass=_LikeNumPys):
    """NumPy's generator, with its state on the client. Threads share it under NumPy's lock."""

    def __reduce__(self) -> Any:
        return type(self), *super().__reduce__()[1:]


class RandomState(np.random.RandomState, metaclass=_LikeNumPys):
    """NumPy's legacy generator, likewise."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(_read(seed))

    def seed(self, seed: Any = None) -> None:
        super().seed(_read(seed))

    def __reduce__(self) -> Any:
        return type(self), *super().__reduce__()[1:]


def _read(seed: Any) -> Any:
    """Programs draw their seeds, which are then tensors."""
    if isinstance(seed, Tensor):
        return seed.tolist()
    return [*map(_read, seed)] if holds_tensors(seed) else seed


def default_rng(seed: Any = None) -> Generator:
    """As NumPy's. For one of NumPy's generators, it gives one that shares that stream."""
    made = np.random.default_rng(_read(seed))
    return made if Generator in type(made).__mro__ else Generator(made.bit_generator)  # type: ignore[return-value]


def seed(seed: Any = None) -> None:
    """Seeds NumPy's global generator, which the functions here and other libraries draw from."""
    np.random.seed(_read(seed))


def _legacy(name: str) -> Callable[..., Any]:
    """Unlike a bound method it pickles by name, and so without a copy of the state."""
    method = getattr(RandomState, "random_sample" if name in ("ranf", "sample") else name)

    def function(*args: Any, **kwargs: Any) -> Any:
        return method(_shared, *args, **kwargs)

    return _draws.named_after(getattr(np.random, name), name, function)


def __getattr__(name: str) -> Any:
    """NumPy's other names, such as `mtrand` and `set_bit_generator`."""
    if name.startswith("_") or not hasattr(np.random, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(np.random, name)


for _name in __all__:
    if _name not in globals():
        globals()[_name] = _legacy(_name) if _name.islower() else getattr(np.random, _name)
numpy_names.update(id(globals()[name]) for name in __all__ if name.islower())
