"""`Variable`, a tensor whose value on a worker can be replaced."""

from __future__ import annotations

import sys
from typing import Any, Self

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, placement, planning, subscripts
from afield._dispatch.call_site import calling_site
from afield._dispatch.late_bound import namespace
from afield._dispatch.recording import ASSIGNMENT, tell_tapes
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield._variable import augmented, containers, updates
from afield._variable.updates import Update
from afield_core.dtypes import canonical
from afield_core.errors import TracingError
from afield_core.masks import unmasked
from afield_core.ops import elementwise, variables
from afield_core.spec import Array

_LARGE_BYTES = 4 * 2**20
_MODE_OF = {getattr(np, each.plain.name): mode for mode, each in variables.OPERATORS.items()}


def _augmenting(mode: str) -> Any:
    def method(self: Variable, other: Operand, /) -> Variable:
        update = Update(mode, self._taken(other))
        update.require_fit(self._stub)
        if self.container is None and self.nbytes >= _LARGE_BYTES:
            # No other client can come between, and a cancel can stop an op of its own.
            return self.assign(apply(variables.OPERATORS[mode].plain, self, update.value))
        return self._apply(update)

    return method


class Variable(Tensor):
    """A value that can be replaced. It is an operand wherever a tensor is, and tapes watch it.

    An assignment that fails or is cancelled leaves the last completed value. A `container` and a
    `name` mean one variable in the cluster, which is found on whichever worker has it, or else
    created on `device`. Clients share it, and it outlives them.
    """

    __slots__ = ("_instance", "_stub", "container", "name")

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
        if ambient_state.current.get().trace:
            raise TracingError(
                "a variable cannot be created inside af.function, which runs its Python just "
                "once. Create it outside."
            )
        if container is None:
            initial = xp.asarray(value, device=device)
            self._attach(name, None, apply(variables.CREATE, initial, device=device), 0)
        else:
            self._attach(name, container, *_shared(value, name, container, device))

    def _attach(self, name: str | None, container: str | None, stub: Tensor, instance: int) -> None:
        if container is not None:
            stub = containers.one_stub(instance, stub)
        self.name, self.container = name, container
        self._stub, self._instance = stub, instance
        self._placed, self._id = stub._placed, stub._id
        self._storage = self._origin = None

    @classmethod
    def find(cls, name: str, container: str) -> Self:
        """The shared variable of that name. If there is none, `KeyError` lists those that exist."""
        if ambient_state.current.get().trace:
            raise TracingError(
                "a variable cannot be looked up inside af.function, which runs its Python just "
                "once. Call af.Variable.find outside."
            )
        found = containers.find(*_checked(name, container), placement.for_new_tensor(None))
        return cls._of_stub(name, container, *found)

    @classmethod
    def _of_stub(cls, name: str | None, container: str | None, stub: Tensor, instance: int) -> Self:
        variable = object.__new__(cls)
        variable.__del__ = tuple  # type: ignore[assignment]
        variable._attach(name, container, stub, instance)
        return variable

    @staticmethod
    def discard(name: str, container: str) -> None:
        """Remove the variable of that name, if there is one, also when its worker is lost."""
        containers.delete(*_checked(name, container), placement.for_new_tensor(None))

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
        """Remove it from its container, for every client, also when its worker is lost."""
        if self.container is None:
            raise ValueError("a variable outside a container goes with its last reference")
        # Any worker can have the loss forgotten.
        live = self.device._session.workers.live if self._placed.stream.failure else []
        device = live[0].worker.devices[0] if live else self.device
        containers.delete(*_checked(self.name, self.container), device, self._instance)

    def __repr__(self) -> str:
        named = "" if self.name is None else f"{self.name!r}, "
        return f"Variable({named}{self._as_operand()!r})"

    def __getitem__(self, key: Any, /) -> Tensor:
        if augmented.reads_a_target(sys._getframe(1)):
            return augmented.Target()  # type: ignore[return-value]
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Operand, /) -> None:
        """The worker changes these elements of the value that it has then, and no others."""
        pattern, indices, _ = subscripts.parse(key, self.shape)
        if isinstance(value, augmented.Augmentation):
            update = Update(value.mode, self._taken(value.operand), pattern, indices)
        else:
            if isinstance(value, float) and self.dtype.kind in "iu":
                value = int(value)
            update = Update(variables.SET, self._taken(value, self.dtype), pattern, indices)
        update.require_fit(self._stub)
        self._apply(update)

    def __copy__(self) -> Variable:
        return Variable(self, self.name, device=self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        """One in a container loads as that variable. The values serve where it does not exist."""
        values = self._download_implicitly("pickle")
        return namespace.pickling.load_variable, (values, self.name, self.container)

    __iadd__ = assign_add
    __isub__ = assign_sub
    __imul__ = _augmenting("*")
    __itruediv__ = _augmenting("/")
    __ifloordiv__ = _augmenting("f")
    __imod__ = _augmenting("%")
    __ipow__ = _augmenting("p")
    __iand__ = _augmenting("&")
    __ior__ = _augmenting("|")
    __ixor__ = _augmenting("^")
    __ilshift__ = _augmenting("<")
    __irshift__ = _augmenting(">")
    __imatmul__ = _augmenting(variables.MATMUL)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if inputs[0] is self and method == "at":
            # Only the elements that it names are written back.
            values = self._download_implicitly(f"numpy.{ufunc.__name__}.at")
            key, *others = [x.numpy() if isinstance(x, Tensor) else x for x in inputs[1:]]
            ufunc.at(values, key, *others)
            self[key] = values[key]
            return None
        in_place = inputs[0] is self and options.keys() == {"out"} and options["out"][0] is self
        if in_place and method == "__call__" and ufunc in _MODE_OF:
            return _augmenting(_MODE_OF[ufunc])(self, inputs[1])
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def _as_operand(self) -> Tensor:
        """Its value, read-only."""
        if trace := ambient_state.current.get().trace:
            return trace.read(self)
        return apply(variables.READ, self._stub)

    def _taken(self, value: Any, dtype: Any = None) -> Any:
        if isinstance(value, Tensor) or planning.scalar_key(value) is not None:
            return value
        return xp.asarray(value, dtype, device=self.device)

    def _update(self, mode: str, value: Any) -> Self:
        if type(value) is not Tensor or value._placed.spec[:2] != self._placed.spec[:2]:
            self._require_fit(value := self._taken(value))
        return self._apply(Update(mode, value))

    def _apply(self, update: Update) -> Self:
        ambient = ambient_state.current.get()
        if ambient.tapes:
            if isinstance(update.value, Tensor):
                update = update._replace(value=update.value._as_operand())
            self._tell_tapes(update)
        if trace := ambient.trace:
            trace.assign(self, update)
        elif self.container is None and update.pattern is variables.EVERYTHING:
            # Each step of a training loop comes here, so this is spelt out.
            apply(variables.COMMIT, self._stub, update.value, modes=update.mode, device=self.device)
        else:
            updates.commit([(self, [update])])
        return self

    def _tell_tapes(self, update: Update) -> None:
        """To a tape, any update that keeps something of the old value is an addition."""
        mode = variables.SET if update.replaces_all else variables.ADD
        # Its derivative by the old value is not 1, so the tape must not go back through it.
        causes = () if update.replaces_all or update.adds_to_all else (self._stub,)
        for cause in (update.value, *causes):
            tell_tapes(ASSIGNMENT, (self._stub, cause), {"mode": mode}, (), calling_site())

    def _require_fit(self, value: Any) -> None:
        if np.shape(value) not in ((), self.shape):
            raise ValueError(
                f"a variable of shape {self.shape} cannot take a value of shape {value.shape}. "
                "Reshape or broadcast the value, or make a new variable."
            )
        try:
            planning.infer(elementwise.ADD_IN_PLACE, (self._stub, value), {})
        except TypeError:
            given = getattr(value, "dtype", type(value).__name__)
            raise TypeError(
                f"a variable of {self.dtype} cannot take a value of {given}. Convert the value."
            ) from None


def _checked(name: Any, container: Any) -> tuple[str, str]:
    containers.require_name("the name of a variable in a container", name)
    containers.require_name("a container's name", container)
    return name, container


def _shared(value: Any, name: Any, container: Any, device: Device | None) -> tuple[Tensor, int]:
    """The initial value travels only if the variable has to be made."""
    name, container = _checked(name, container)
    initial: Tensor | Array
    if subscripts.holds_tensors(value):
        initial = xp.asarray(value)
        device = device or ambient_state.current.get().device or initial.device
    else:
        initial = np.asarray(unmasked(value))
    dtype = canonical(initial.dtype)
    found = containers.look_up(name, container, placement.for_new_tensor(device), initial)
    assert found
    stub = found[0]
    if (stub.shape, stub.dtype) != (initial.shape, dtype):
        raise ValueError(
            f"the variable {name!r} in container {container!r} is {stub.dtype} of shape "
            f"{stub.shape}, not {dtype} of shape {initial.shape}. Choose another name, or remove "
            "it with af.Variable.discard."
        )
    return found
