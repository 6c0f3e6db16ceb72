"""Optimizers. All that they learn is in variables, so they work inside `af.function`."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array import trees
from afield._array.tensor import Tensor
from afield._dispatch import as_tensor
from afield._runtime import ambient_state
from afield._variable.variable import Variable


class Optimizer(abc.ABC):
    """The base class of the optimizers, which update nested variables from their gradients."""

    _state: dict[str, Any]
    _state_variables: list[Variable]
    _state_nesting: Any

    def __init__(self, variables: Any, learning_rate: float) -> None:
        self._variables, self._nesting = trees.flatten(variables)
        for variable in self._variables:
            if not isinstance(variable, Variable) or variable.dtype.kind != "f":
                raise TypeError(
                    f"an optimizer updates floating variables, not a {type(variable).__name__} of "
                    f"{getattr(variable, 'dtype', 'no dtype')}. Wrap each weight in af.Variable."
                )
        if not self._variables or len({x._id for x in self._variables}) < len(self._variables):
            raise ValueError("an optimizer needs some variables, and each of them just once")
        self.learning_rate = learning_rate

    @property
    def learning_rate(self) -> float:
        """A traced step is traced again for each new one. For a schedule, pass it to `step`."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate = _within("learning_rate", rate, math.inf)

    @property
    def state(self) -> dict[str, Any]:
        """Nested variables, for `af.save` and `into=`. Setting it assigns them all, or none."""
        return self._state

    @state.setter
    def state(self, given: Any) -> None:
        leaves, nesting = trees.flatten(given)
        values = dict(zip(nesting.paths(), leaves, strict=True))
        own = dict(zip(self._state_nesting.paths(), self._state_variables, strict=True))
        for path in (*own, *values):
            if path not in own or path not in values:
                raise ValueError(
                    f"the given state has {'no' if path in own else 'an extra'} value at "
                    f"{list(path)}. Nest it as optimizer.state is. Nothing was assigned."
                )
        ready = [_ready_for(variable, values[path], path) for path, variable in own.items()]
        for variable, value in zip(own.values(), ready, strict=True):
            variable.assign(value)
        if not self._is_state_intact():
            self._state = self._state_nesting.unflatten(self._state_variables)

    def _hold_state(self, state: dict[str, Any]) -> None:
        self._state = state
        self._state_variables, self._state_nesting = trees.flatten(state)

    def _is_state_intact(self) -> bool:
        shown = trees.flatten(self._state)[0]
        return set(map(id, shown)).issuperset(map(id, self._state_variables))

    def step(self, gradients: Any, *, learning_rate: float | Tensor | None = None) -> None:
        """Update the variables from their gradients, which are nested as they are."""
        if not self._is_state_intact():
            raise ValueError(
                "a variable in optimizer.state was replaced or removed, which no step would see. "
                "Use its assign(), or set the whole: optimizer.state = values."
            )
        given, nesting = trees.flatten(gradients)
        if len(given) != len(self._variables):
            raise ValueError(
                f"there are {len(given)} gradients for {len(self._variables)} variables. A tape "
                'gives None for one that the loss does not use: ask it for unconnected="zero".'
            )
        if nesting != self._nesting:
            raise ValueError(f"the gradients are nested as {nesting}, not as {self._nesting}")
        given = list(map(_beside, self._variables, given))
        for path, variable, gradient in zip(nesting.paths(), self._variables, given, strict=True):
            if gradient.shape != variable.shape:
                raise ValueError(
                    f"the gradient at {list(path)} has shape {gradient.shape}, and its variable "
                    f"{variable.shape}. Nothing was updated."
                )
        rate = self._learning_rate if learning_rate is None else learning_rate
        for variable, direction in zip(self._variables, self._directions(given), strict=True):
            size = _beside(variable, rate) if isinstance(rate, Tensor) else float(rate)
            variable.assign_sub(size * direction)

    @abc.abstractmethod
    def _directions(self, gradients: list[Tensor]) -> list[Tensor]:
        """Update the state, and give what a learning rate of 1 would take from each variable."""

    def _zeros(self) -> list[Variable]:
        return [
            Variable(xp.zeros(each.shape, _working_dtype(each), device=each.device))
            for each in self._variables
        ]


def _fixed(name: str, getter: Callable[[Any], float]) -> property:
    def refuse(self: Optimizer, value: float) -> None:
        raise AttributeError(
            f"an optimizer's {name} is fixed. Make a new one, and set its state to this one's."
        )

    return property(getter, refuse, doc="It is fixed.")


class SGD(Optimizer):
    """Subtracts `learning_rate * velocity`, where `velocity = momentum * velocity + gradient`."""

    def __init__(self, variables: Any, learning_rate: float = 0.01, momentum: float = 0.0) -> None:
        super().__init__(variables, learning_rate)
        self._momentum = _within("momentum", momentum, 1)
        self._velocities = self._zeros() if momentum else []
        self._hold_state(
            {"velocity": self._nesting.unflatten(self._velocities)} if momentum else {}
        )

    momentum = _fixed("momentum", lambda self: self._momentum)

    def _directions(self, gradients: list[Tensor]) -> list[Tensor]:
        if not self._momentum:
            return gradients
        return [
            _assigned(velocity, self._momentum * velocity + gradient)
            for velocity, gradient in zip(self._velocities, gradients, strict=True)
        ]


class Adam(Optimizer):
    """Steps along the gradient's running mean, divided by the root of its running mean square."""

    def __init__(
        self,
        variables: Any,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__(variables, learning_rate)
        self._betas = _within("beta1", beta1, 1), _within("beta2", beta2, 1)
        self._epsilon = _within("epsilon", epsilon, math.inf)
        self._steps = Variable(0, device=self._variables[0].device)
        self._means, self._squares = self._zeros(), self._zeros()
        mean, square = map(self._nesting.unflatten, (self._means, self._squares))
        self._hold_state({"steps": self._steps, "mean": mean, "square": square})

    beta1 = _fixed("beta1", lambda self: self._betas[0])
    beta2 = _fixed("beta2", lambda self: self._betas[1])
    epsilon = _fixed("epsilon", lambda self: self._epsilon)

    def _directions(self, gradients: list[Tensor]) -> list[Tensor]:
        beta1, beta2 = self._betas
        steps = _assigned(self._steps, self._steps + 1)
        # The running means start at zero, so their weights sum to only this much.
        mean_weight, square_weight = 1 - beta1**steps, 1 - beta2**steps
        directions = []
        for mean, square, gradient in zip(self._means, self._squares, gradients, strict=True):
            first = _assigned(mean, beta1 * mean + (1 - beta1) * gradient)
            second = _assigned(square, beta2 * square + (1 - beta2) * xp.square(gradient))
            spread = xp.sqrt(second / _beside(square, square_weight)) + self._epsilon
            directions.append(first / _beside(mean, mean_weight) / spread)
        return directions


def _ready_for(variable: Variable, value: Any, path: tuple[Any, ...]) -> Tensor:
    """A tensor beside the variable, whose assignment cannot fail."""
    # What a variable holds now, since it may be among those that are about to be assigned.
    tensor = xp.asarray(value, device=variable.device)._as_operand()
    if tensor.shape != variable.shape or not np.can_cast(tensor.dtype, variable.dtype, "same_kind"):
        raise ValueError(
            f"the given state at {list(path)} is {tensor.dtype} of shape {tensor.shape}, but its "
            f"variable is {variable.dtype} of shape {variable.shape}. Nothing was assigned."
        )
    # A traced function makes all of its assignments or none.
    return tensor if ambient_state.current.get().trace else tensor.wait()


def _within(name: str, value: float, bound: float) -> float:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number. For a schedule, pass a tensor to each `step`.")
    if not 0 <= value < bound:
        raise ValueError(f"{name} must be at least 0 and below {bound}, not {value}")
    return float(value)


def _working_dtype(variable: Variable) -> Any:
    """In float16, the square of a small gradient would be zero."""
    return xp.result_type(variable, xp.float32)


def _beside(variable: Variable, value: Any) -> Tensor:
    return as_tensor(value, _working_dtype(variable), device=variable.device)


def _assigned(variable: Variable, value: Tensor) -> Tensor:
    variable.assign(value)
    return value
