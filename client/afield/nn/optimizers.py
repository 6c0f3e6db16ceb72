"""Optimizers. All that they learn is in variables, so they work inside `af.function`."""

import abc
import math
from typing import Any

from afield import _standard as xp
from afield import _trees
from afield._tensor import Tensor
from afield._variable import Variable


class Optimizer(abc.ABC):
    # Nested variables. Pass it to `af.save`, and to `af.load` in `into`.
    state: dict[str, Any]

    def __init__(self, variables: Any, learning_rate: float) -> None:
        self._variables, self._nesting = _trees.flatten(variables)
        for variable in self._variables:
            if not isinstance(variable, Variable) or variable.dtype.kind != "f":
                raise TypeError(
                    f"an optimizer updates floating variables, not a {type(variable).__name__} of "
                    f"{getattr(variable, 'dtype', 'no dtype')}. Wrap each weight in af.Variable."
                )
        if not self._variables or len(set(map(id, self._variables))) < len(self._variables):
            raise ValueError("an optimizer needs some variables, and each of them just once")
        self._learning_rate = _within("learning_rate", learning_rate, math.inf)

    @property
    def learning_rate(self) -> float:
        """It is fixed, since a traced step would not see a change. `step` takes another."""
        return self._learning_rate

    def step(self, gradients: Any, *, learning_rate: float | Tensor | None = None) -> None:
        """Update the variables from their gradients, which are nested as they are."""
        given, nesting = _trees.flatten(gradients)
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


class SGD(Optimizer):
    """Subtracts `learning_rate * velocity`, where `velocity = momentum * velocity + gradient`."""

    def __init__(self, variables: Any, learning_rate: float = 0.01, momentum: float = 0.0) -> None:
        super().__init__(variables, learning_rate)
        self._momentum = _within("momentum", momentum, 1)
        self._velocities = self._zeros() if momentum else []
        self.state = {"velocity": self._nesting.unflatten(self._velocities)} if momentum else {}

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
        self.state = {
            "steps": self._steps,
            "mean": self._nesting.unflatten(self._means),
            "square": self._nesting.unflatten(self._squares),
        }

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
    return xp.asarray(value, _working_dtype(variable), device=variable.device)


def _assigned(variable: Variable, value: Tensor) -> Tensor:
    variable.assign(value)
    return value
