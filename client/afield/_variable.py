"""State on a worker."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Self

import numpy as np

import afield
from afield import _ambient, _plan
from afield._device import Device
from afield._dispatch import apply, calling_site
from afield._hosted import hosted_op, require_name
from afield._recording import ASSIGNMENT, Event, announce
from afield._tensor import Operand, Tensor
from afield._waiting import next_id
from afield_core import variables
from afield_core.errors import TracingError
from afield_core.op import CONSTANT
from afield_core.ops import elementwise
from afield_core.spec import Array, Spec

_LOOK_UP = hosted_op(variables.LOOK_UP, lambda x, **_: Spec(x.shape, x.dtype), CONSTANT)
_DELETE = hosted_op(variables.DELETE, lambda stub, **_: Spec((), np.dtype(bool)), CONSTANT)


def _by_assignment(operator: Callable[[Tensor, Operand], Tensor]) -> Any:
    def method(self: Variable, other: Operand, /) -> Variable:
        return self.assign(operator(self, other))

    return method


class Variable(Tensor):
    """A value that can be replaced. It is an operand wherever a tensor is, and tapes watch it.

    An assignment that fails or is cancelled leaves the last completed value. With a `container`
    and a `name` it is looked up on the worker, or else created there: clients share it, and it
    outlives them.
    """

    __slots__ = ("_stub", "container", "name")

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        return object.__new__(cls)

    def __init__(
        self,
        value: Any,
        name: str | None = None,
        container: str | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        self.__del__ = tuple  # type: ignore[assignment]
        if _ambient.current.get().trace:
            raise TracingError(
                "a variable cannot be created inside af.function, which runs its Python just "
                "once. Create it outside."
            )
        self.name, self.container = name, container
        initial = afield.asarray(value, device=device)
        if container is None:
            self._stub = apply(variables.CREATE, initial, device=device)
        else:
            require_name("the name of a variable in a container", name)
            require_name("a container's name", container)
            self._stub = apply(
                _LOOK_UP, initial, name=name, container=container, device=device
            ).wait()
        self._kind, self._id, self._storage = self._stub._kind, self._stub._id, None

    @property
    def value(self) -> Tensor:
        """A new tensor of what it holds now."""
        return self._as_operand().copy("K")

    def assign(self, value: Operand) -> Self:
        """Replace its value with a copy of one of the same shape."""
        return self._update(variables.SET, value)

    def assign_add(self, delta: Operand) -> Self:
        """Add to it. When clients do so at once, every addition counts."""
        return self._update(variables.ADD, delta)

    def assign_sub(self, delta: Operand) -> Self:
        """Subtract from it."""
        return self._update(variables.SUBTRACT, delta)

    def delete(self) -> None:
        """Remove it from its container, for every client."""
        if self.container is None:
            raise ValueError("a variable outside a container goes with its last reference")
        apply(_DELETE, self._stub, device=self.device).wait()

    def numpy(self) -> Array:
        return self._as_operand().numpy()

    def wait(self, timeout: float | str | None = None) -> Self:
        self._as_operand().wait(timeout)
        return self

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        return self._as_operand().to_device(device, stream=stream)

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._as_operand().__await__()
        return self

    def __repr__(self) -> str:
        named = "" if self.name is None else f"{self.name!r}, "
        return f"Variable({named}{self._as_operand()!r})"

    def __setitem__(self, key: Any, value: Operand, /) -> None:
        changed = self.value
        changed[key] = value
        self.assign(changed)

    def __copy__(self) -> Variable:
        return Variable(self, self.name, device=self.device)

    def __deepcopy__(self, memo: dict[int, Any], /) -> Variable:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return afield.pickling.load_variable, (self._download_implicitly("pickle"), self.name)

    __iadd__ = assign_add
    __isub__ = assign_sub
    __imul__ = _by_assignment(Tensor.__mul__)
    __itruediv__ = _by_assignment(Tensor.__truediv__)
    __ifloordiv__ = _by_assignment(Tensor.__floordiv__)
    __imod__ = _by_assignment(Tensor.__mod__)
    __ipow__ = _by_assignment(Tensor.__pow__)
    __iand__ = _by_assignment(Tensor.__and__)
    __ior__ = _by_assignment(lambda variable, other: variable | other)
    __ixor__ = _by_assignment(Tensor.__xor__)
    __ilshift__ = _by_assignment(Tensor.__lshift__)
    __irshift__ = _by_assignment(Tensor.__rshift__)

    def _as_operand(self) -> Tensor:
        """Its value, read-only."""
        if trace := _ambient.current.get().trace:
            return trace.read(self)
        return apply(variables.READ, self._stub)

    def _update(self, mode: str, value: Any) -> Self:
        if not isinstance(value, Tensor) and _plan.scalar_key(value) is None:
            value = afield.asarray(value, device=self.device)
        if type(value) is not Tensor or value._spec[:2] != self._spec[:2]:
            self._require_fit(value)
        ambient = _ambient.current.get()
        if ambient.tapes:
            value = value._as_operand() if isinstance(value, Tensor) else value
            told = Event(
                ASSIGNMENT, (self._stub, value), {"mode": mode}, (), calling_site(), next_id()
            )
            announce(told, ambient.tapes)
        if trace := ambient.trace:
            trace.assign(self, mode, value)
        else:
            op = variables.COMMIT if self.container is None else variables.COMMIT_SHARED
            apply(op, self._stub, value, modes=mode, device=self.device)
        return self

    def _require_fit(self, value: Any) -> None:
        if np.shape(value) not in ((), self.shape):
            raise ValueError(
                f"a variable of shape {self.shape} cannot take a value of shape {value.shape}. "
                "Reshape or broadcast the value, or make a new variable."
            )
        try:
            _plan.infer(elementwise.ADD_IN_PLACE, (self._stub, value), {})
        except TypeError:
            given = getattr(value, "dtype", type(value).__name__)
            raise TypeError(
                f"a variable of {self.dtype} cannot take a value of {given}. Convert the value."
            ) from None
