"""`GradientTape`, `grad` and `value_and_grad`, whose backward pass issues ordinary ops."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import CodeType, TracebackType
from typing import Any, Literal, Self

import numpy as np

from afield import _standard as xp
from afield._array import trees
from afield._array.tensor import Tensor
from afield._autodiff.graph import Graph, Node, Value, leading_from
from afield._autodiff.precision import Gradients, rule_arguments
from afield._dispatch import apply, as_tensor, float_errors, lost_gradients
from afield._dispatch.call_site import calling_site
from afield._dispatch.late_bound import namespace
from afield._runtime import ambient_state
from afield._runtime.waiting import next_id
from afield._variable import Variable
from afield_core.errors import GradientError
from afield_core.op import NotDifferentiable
from afield_core.ops.creation import FULL
from afield_core.ops.rules.widening import HALF, total, working_dtype

_AS_IT_IS = contextlib.nullcontext()


class GradientTape:
    """Records the ops in its block that depend on watched tensors. Variables are watched unasked.

    It gives gradients once, and frees what it saved as it goes, unless it is `persistent`. It
    records only the thread that entered it, and takes no lock.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._graph: Graph | None = Graph()
        self._trace, self._made_at = ambient_state.current.get().trace, next_id()
        # The code and the instruction of the last read that it refused, and what it said.
        self._refused: tuple[CodeType, int, str] | None = None

    def __enter__(self) -> Self:
        tapes = ambient_state.current.get().tapes
        if self in tapes:
            raise GradientError("the tape is already recording. Make another for a nested block.")
        self._usable_graph()
        ambient_state.change(tapes=(*tapes, self))
        lost_gradients.enter(self)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        lost_gradients.leave(self)
        tapes = ambient_state.current.get().tapes
        ambient_state.change(tapes=tuple([each for each in tapes if each is not self]))
        if isinstance(error, Exception) and trace:
            lost_gradients.restore_refusal(self, error, trace)

    def record(self, event: Any) -> None:
        """Called for each op in the block."""
        if self._graph:
            self._graph.record(event)

    def watch(self, tensors: Any) -> None:
        """Follow a tensor, or nested lists and dicts of them, from here on."""
        self._watch(tensors, are_shared=True)

    def _watch(self, tensors: Any, *, are_shared: bool) -> None:
        graph, site = self._usable_graph(), calling_site()
        for tensor in trees.flatten(tensors)[0]:
            _require_real(tensor, "a watched tensor")
            if isinstance(tensor, Variable):
                graph.other_threads.variables.add(tensor._id)
            elif are_shared and not graph.follows(tensor):
                graph.other_threads.inputs.add(tensor._id)
            graph.watch(tensor, site)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected: Literal["none", "zero"] = "none",
    ) -> Any:
        """The gradient of the target's sum for each source, nested as the sources are.

        `output_gradients` weighs the target's elements. A source that the target does not depend
        on gets None, or zeros with `unconnected="zero"`.
        """
        if unconnected not in ("none", "zero"):
            raise ValueError(f'unconnected is "none" or "zero", not {unconnected!r}')
        graph, started = self._usable_graph(), next_id()
        if lost_gradients.reshaped_at[0] > self._made_at:
            graph.refuse_reshaped()
        if self._trace:
            self._trace.note_tape(self._made_at)
        leaves, nesting = trees.flatten(sources)
        wanted = [graph.values.get(_require_real(leaf, "a source")._id) for leaf in leaves]
        gradients = Gradients()
        # Each gradient is computed where its tensor is.
        is_placed = ambient_state.current.get().device is not None
        with ambient_state.changed(device=None) if is_placed else _AS_IT_IS:
            for tensor, seed in _seeds(target, output_gradients):
                if value := graph.value_of(tensor):
                    gradients.add(value, seed)
            nodes = graph.nodes.copy() if self._persistent else graph.nodes
            if not self._persistent:
                self._graph = None
            # Rules pass through infinities on purpose.
            with np.errstate(all="ignore") if float_errors.raised() else _AS_IT_IS:
                _backward(nodes, gradients, set(filter(None, wanted)))
            found, handed_out = [], set[int]()
            for leaf, value in zip(leaves, wanted, strict=True):
                gradient = gradients.get(value) if value else None
                if gradient is None:
                    gradient = xp.zeros_like(leaf) if unconnected == "zero" else None
                elif gradient.dtype != leaf.dtype:
                    gradient = xp.astype(gradient, leaf.dtype)
                # The caller may write to it, so it shares memory with nothing.
                elif gradient._storage or gradient._id < started or gradient._id in handed_out:
                    gradient = gradient.copy("K")
                else:
                    handed_out.add(gradient._id)
                if gradient is not None and gradient._placed.is_scalar != leaf._placed.is_scalar:
                    gradient._set_spec(gradient._spec._replace(is_scalar=leaf._placed.is_scalar))
                found.append(gradient)
        return nesting.unflatten(found)

    def _usable_graph(self) -> Graph:
        if self._graph is None:
            raise GradientError(
                "the tape has given its gradients already. To ask more than once, make it with "
                "GradientTape(persistent=True)."
            )
        if self._trace is not ambient_state.current.get().trace:
            raise GradientError(
                "a tape is used on the side of af.function where it was made. Make it inside the "
                "function, or ask for gradients outside."
            )
        return self._graph


def _require_real(tensor: Any, role: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a tensor, not {type(tensor).__name__}. Use af.asarray.")
    if tensor.dtype.kind != "f":
        raise TypeError(
            f"{role} must be real floating to have a gradient, not {tensor.dtype}. "
            "Convert it with af.astype first."
        )
    return tensor


def _seeds(target: Any, output_gradients: Any) -> list[tuple[Tensor, Tensor]]:
    targets, weights = [target], [output_gradients]
    if type(target) is not Tensor:
        targets, nesting = trees.flatten(target)
        weights = [None] * len(targets)
        if output_gradients is not None:
            weights = nesting.flatten_up_to(output_gradients)
    seeds = []
    for each, weight in zip(targets, weights, strict=True):
        tensor = _require_real(each, "a target")
        if type(tensor) is not Tensor and not isinstance(tensor, Variable):
            tensor = tensor._as_operand()
        if weight is None:
            seed = apply(FULL, 1.0, shape=tensor.shape, dtype=tensor.dtype, device=tensor.device)
        else:
            dtype = working_dtype(tensor.dtype)
            seed = xp.asarray(weight, dtype, device=tensor.device)._as_operand()
            if seed.shape != tensor.shape:
                seed = xp.broadcast_to(seed, tensor.shape)
        seeds.append((tensor, seed))
    return seeds


def _backward(nodes: list[Node], gradients: Gradients, sources: set[Value]) -> None:
    needed = leading_from(nodes, sources)
    while nodes:
        node = nodes.pop()
        upstream, is_reached = [], False
        for value in node.outputs:
            gradient = gradients.get(value) if value in sources else gradients.pop(value, None)  # type: ignore[arg-type]
            upstream.append(gradient)
            is_reached |= gradient is not None
        if not is_reached or needed.isdisjoint(node.inputs):
            continue
        event, rule = node.event, node.rule
        if isinstance(rule, NotDifferentiable):
            raise _refusal(node, rule)
        if event.bindings is not None:
            rule = ambient_state.changed(bindings=event.bindings)(rule)
        node.memo = None
        at, given = rule_arguments(node, upstream)
        for index, value in enumerate(node.inputs):
            if value in needed:
                gradient = rule(namespace, at, given, index)
                if type(gradient) is NotDifferentiable:
                    raise _refusal(node, gradient)
                if gradient is not None:
                    gradients.add(value, _fitted(gradient, node, index))
        node.memo = None


def _refusal(node: Node, why: NotDifferentiable) -> GradientError:
    event = node.event
    return GradientError(
        f"no gradient passes through {event.op.name} at {event.site}: {why.reason}."
    )


def _fitted(given: Any, node: Node, index: int) -> Tensor:
    """Undo the operand's broadcasting, and give the gradient its working dtype and device."""
    operand = node.event.operands[index]
    if type(given) is Tensor:
        has, due = given._placed, operand._placed
        # A variable's value is read-only, and its gradient is not.
        is_alike = has.shape == due.shape and has.device is due.device and has.dtype is due.dtype
        if has is due or (is_alike and has.dtype is not HALF):
            return given
    gradient, shape = as_tensor(given)._as_operand(), operand.shape
    if gradient.shape != shape:
        try:
            full = xp.broadcast_shapes(gradient.shape, shape)
        except ValueError:
            raise GradientError(
                f"the rule for {node.event.op.name} at {node.event.site} gave a gradient of shape "
                f"{gradient.shape} for an operand of shape {shape}"
            ) from None
        if gradient.shape != full:
            gradient = xp.broadcast_to(gradient, full)
        added = len(full) - len(shape)
        if stretched := tuple(added + at for at, n in enumerate(shape) if n != full[added + at]):
            gradient = total(namespace, gradient, stretched)
        if added:
            gradient = total(namespace, gradient, tuple(range(added)), keepdims=False)
    return as_tensor(gradient, working_dtype(operand.dtype), device=operand.device)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `fn`'s scalar value, and its gradient for the arguments at `argnums`.

    With `has_aux`, `fn` returns a pair, whose second part is passed on with the value.
    """
    places = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(f"argnums is {argnums}, but {len(args)} positional argument(s) came")
        arguments = list(args)
        with GradientTape() as tape:
            for place in places:
                leaves, nesting = trees.flatten(arguments[place])
                arguments[place] = nesting.unflatten(map(_distinct, leaves))
            sources = tuple(arguments[place] for place in places)
            tape._watch(sources, are_shared=False)
            returned = fn(*arguments, **kwargs)
        value = as_tensor(returned[0] if has_aux else returned)
        if value.shape:
            raise ValueError(
                f"the function must return a scalar, not a tensor of shape {value.shape}. "
                "Sum it, or use a GradientTape with output_gradients."
            )
        gradients = tape.gradient(value, sources, unconnected="zero")
        return returned, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def _distinct(leaf: Any) -> Tensor:
    """A view of its own, since `fn` may also reach the same tensor another way."""
    if isinstance(leaf, Variable):
        return leaf
    tensor = as_tensor(leaf)
    return tensor[()] if np.isscalar(leaf) else xp.reshape(tensor, tensor.shape)


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value."""
    both = value_and_grad(fn, argnums, has_aux=has_aux)

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        returned, gradients = both(*args, **kwargs)
        return (gradients, returned[1]) if has_aux else gradients

    return differentiated
