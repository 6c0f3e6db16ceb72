"""`af.function`, which traces a function once and then runs it on a worker as one instruction."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from afield._array import trees
from afield._array.tensor import Tensor
from afield._autodiff.graph import registered_rules
from afield._dispatch import placement, planning, transfer
from afield._dispatch.call_site import calling_site
from afield._dispatch.recording import Event
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._runtime.waiting import next_id
from afield._tracing.guards.values import SCALARS, is_compared_by_parts
from afield._tracing.program import Program
from afield._tracing.trace import Trace
from afield._variable.variable import Variable
from afield_core.errors import TracingError

if TYPE_CHECKING:
    from afield._tracing.guards.checking import Guards

_PROGRAMS_KEPT = 64
_WARN_AFTER_TRACES = 5


class RetracingWarning(RuntimeWarning):
    """An `af.function` is traced again on every call."""


class _GroupFinder:
    """Hears of a call's ops as a tape does."""

    has_found = False

    def record(self, event: Event) -> None:
        self.look_at([*event.operands, *event.results])

    def look_at(self, values: list[Any]) -> None:
        self.has_found |= any(
            isinstance(x, Tensor) and type(x.device) is DeviceGroup for x in values
        )


class _CachedTrace(NamedTuple):
    """A traced program, with the guards that say whether it is still right for a call."""

    program: Program
    # Makes the result from its leaves.
    nest: Callable[[list[Any]], Any]
    device: Device
    guards: Guards
    # Later traces have larger ones.
    number: int
    # The ids of the arguments that the guards look into, by place.
    static_ids: dict[int, int]
    # The signature has their ids, so they must stay alive.
    variables: list[Variable]


class Function:
    """A function that `af.function` has wrapped, with its cache of traced programs.

    The user's threads may call it at once, and finalizers drop its programs. It needs no lock,
    since each change to its cache is one assignment.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"af.function needs a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        # By signature, with the last one used first. Threads and finalizers change it, so each
        # change is one assignment.
        self._programs: dict[Hashable, tuple[_CachedTrace, ...]] = {}
        self._traces_in_a_row = 0
        # Why the last trace to go went, in the user's name for what it had read.
        self._last_gone: str | None = None
        # The signatures whose last trace was not kept, for a second one to be made.
        self._unsettled: set[Hashable] = set()
        # By signature, in a context that has groups: whether it uses one, and so runs op by op.
        self._uses_group: dict[Hashable, bool] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ambient = ambient_state.current.get()
        # In a traced call's gradient rule, a program would keep that one call's tensors for good.
        if ambient.trace or ambient.bindings:
            return self._fn(*args, **kwargs)
        leaves, key = _flattened(args, kwargs)
        tensors: dict[int, Tensor] = {}
        uploaded: list[int] = []
        for place, leaf in enumerate(leaves):
            if type(leaf) is not Tensor:
                if isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
                    leaf = leaves[place] = leaf._as_operand()
                elif type(leaf) is not Variable and isinstance(leaf, np.ndarray):
                    leaf = leaves[place] = transfer.upload(leaf, None)
                    uploaded.append(len(tensors))
                else:
                    key.append(_static_key(leaf))
                    continue
            # One tensor that is passed twice is one parameter.
            key.append(
                (leaf._placed.spec, list(tensors).index(leaf._id) if leaf._id in tensors else -1)
            )
            tensors[leaf._id] = leaf
        arguments = list(tensors.values())
        device = ambient.device or placement.of_largest(arguments)
        signature = (device, *key)
        changed = None
        for cached in (candidates := self._programs.get(signature, ())):
            if failed := next(cached.guards.failures(self._fn, leaves), None):
                changed = changed or failed.name
                continue
            if changed:
                self._programs[signature] = (cached, *(x for x in candidates if x is not cached))
            if self._unsettled:
                self._unsettled.discard(signature)
            self._traces_in_a_row = 0
            return cached.nest(cached.program.call(arguments, uploaded))
        nesting = trees.flatten((args, kwargs))[1]
        devices = device, *(x.device for x in arguments)
        uses_group = DeviceGroup in map(type, devices) or self._uses_group.get(signature)
        # A trace that met a group would have to run the Python again, with its draws and counts.
        is_trial = uses_group is None and device._session.failures.has_pieces and not candidates
        if uses_group or is_trial:
            for place in uploaded:
                # The caller would not see a write to it.
                arguments[place]._set_spec(arguments[place]._spec._replace(readonly=True))
            args, kwargs = nesting.unflatten(leaves)
            if uses_group:
                return self._fn(*args, **kwargs)
            with ambient_state.changed(tapes=(*ambient.tapes, finder := _GroupFinder())):
                result = self._fn(*args, **kwargs)
            finder.look_at(trees.flatten(result)[0])
            planning.remember(self._uses_group, signature, finder.has_found)
            return result
        self._count_trace(device, changed)
        program, nest = self._trace(signature, leaves, nesting, tensors, device)
        return nest(program.call(arguments, uploaded))

    def forget(self, session: object) -> None:
        self._drop(lambda cached: cached.device._session is session)

    def _drop(self, is_unwanted: Callable[[_CachedTrace], bool]) -> None:
        for signature, candidates in self._programs.copy().items():
            kept = tuple(itertools.filterfalse(is_unwanted, candidates))
            if not kept:
                self._programs.pop(signature, None)
            elif len(kept) < len(candidates):
                self._programs[signature] = kept

    def _count_trace(self, device: Device, changed: str | None) -> None:
        device._stream.require_usable()
        self._traces_in_a_row += 1
        changed, self._last_gone = changed or self._last_gone, None
        if self._traces_in_a_row == _WARN_AFTER_TRACES:
            cause = (
                f"It reads {changed}, which keeps changing: pass that as a tensor argument, or "
                "keep it in an af.Variable. For random numbers, use a generator of af.random."
                if changed
                else "Each new shape or Python value needs a new trace: pass numbers that change "
                "as tensors, and keep the shapes fixed."
            )
            warnings.warn(
                f"{getattr(self, '__name__', self._fn)} was traced on each of its last "
                f"{_WARN_AFTER_TRACES} calls. {cause}",
                RetracingWarning,
                stacklevel=3,
            )

    def _trace(
        self,
        signature: Hashable,
        leaves: list[Any],
        nesting: Any,
        tensors: dict[int, Tensor],
        device: Device,
    ) -> tuple[Program, Callable[[list[Any]], Any]]:
        static = {
            place: leaf
            for place, leaf in enumerate(leaves)
            if type(leaf) is not Tensor and type(leaf) not in SCALARS
        }
        static_ids = {place: id(leaf) for place, leaf in static.items()}
        # A trace keeps its tensors, so it goes once the program has put others in their place.
        self._drop(
            lambda cached: (
                cached.static_ids == static_ids
                and any(each.is_heavy for each in cached.guards.failures(self._fn, leaves))
            )
        )
        # Imported here, which spares a program that traces nothing 10 ms of its start.
        from afield._tracing.guards.codegen import guards_for
        from afield._tracing.guards.reads import Reads
        from afield._tracing.guards.stepping import observed

        reads = Reads()
        trace, site = Trace(device), calling_site()
        parameters = {each: trace.new_tensor(x._spec, site) for each, x in tensors.items()}
        given = [parameters[leaf._id] if type(leaf) is Tensor else leaf for leaf in leaves]
        args, kwargs = nesting.unflatten(given)
        with ambient_state.changed(trace=trace, tapes=(trace,)):
            result = observed(reads, self._fn, args, kwargs)
            returned, out_nesting = trees.flatten(result)
            left, left_nesting = trees.flatten((args, kwargs))
            if left_nesting != nesting or any(map(operator.is_not, left, given)):
                raise TracingError(
                    f"{getattr(self, '__name__', self._fn)} changes a list or a dict among its "
                    "arguments, and the caller of an af.function would not see that. Return the "
                    "new values, or keep them in variables."
                )
            for leaf in returned:
                if isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
                    leaf._as_operand()
            program = Program(trace, list(parameters.values()), returned)
        nest = operator.itemgetter(0) if trees.is_leaf(result) else out_nesting.unflatten
        reads.pin(returned)
        reads.operands.update(trace.captured)
        number = next_id()
        tables = {"af.register_gradient": registered_rules} if trace.has_gradients else {}
        on_death = functools.partial(_forget_trace, weakref.ref(self), number)
        if guards := guards_for(reads, self._fn, static, tables, on_death):
            if guards.rebound:
                raise TracingError(
                    f"{getattr(self, '__name__', self._fn)} puts a new tensor in the place of one "
                    f"that it uses, in {guards.rebound}, so each call would start from the first "
                    "value. Keep it in an af.Variable, or return the new tensor. (`+=` also makes "
                    "a new tensor, where NumPy has a scalar.)"
                )
            variables = [leaf for leaf in static.values() if isinstance(leaf, Variable)]
            kept = _CachedTrace(program, nest, device, guards, number, static_ids, variables)
            self._keep(signature, kept)
        return program, nest

    def _keep(self, signature: Hashable, cached: _CachedTrace) -> None:
        if cached.guards.used_up:
            self._last_gone = cached.guards.used_up
            return
        # Just once, since a function may unsettle every one of its traces.
        if cached.guards.is_unsettled and signature not in self._unsettled:
            if len(self._unsettled) >= _PROGRAMS_KEPT:
                self._unsettled.clear()
            self._unsettled.add(signature)
            return
        self._unsettled.discard(signature)
        self._programs[signature] = (cached, *self._programs.get(signature, ()))
        numbers = sorted(x.number for each in self._programs.copy().values() for x in each)
        if len(numbers) > _PROGRAMS_KEPT:
            self._drop(lambda each: each.number < numbers[-_PROGRAMS_KEPT])
        cached.device._session.functions.add(self)


def _forget_trace(function: weakref.ref[Function], number: int, name: str, _: object) -> None:
    """What the trace knew as `name` is gone."""
    if alive := function():
        alive._last_gone = name
        alive._drop(lambda cached: cached.number == number)


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The leaves of a call's arguments, and the part of its signature that says how they nest."""
    if not kwargs:
        for each in args:
            if type(each) is not Tensor and not trees.is_leaf(each):
                break
        else:
            # Flattening them would take as long as the rest of the call.
            return list(args), [None]
    leaves, nesting, orders = trees.flatten_in_order((args, kwargs))
    return leaves, [nesting, *orders]


def _static_key(leaf: Any) -> object:
    kind = type(leaf)
    if isinstance(leaf, Variable):
        return Variable, id(leaf)
    if isinstance(leaf, float | complex | np.generic):
        return planning.attribute_key(leaf)
    if kind in SCALARS:
        return kind, leaf
    if is_compared_by_parts(kind):
        return kind
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"an af.function is traced for each value of an argument that is not a tensor, and a "
            f"{kind.__name__} cannot be hashed. Pass its tensors in a list or a dict."
        ) from None
    # The guards know such an object without keeping it alive.
    equals: object = kind.__eq__
    return kind, id(leaf) if equals is object.__eq__ else leaf


def function(fn: Callable[..., Any]) -> Function:
    """Trace `fn` once for each signature, and run it on one worker as a single instruction.

    The signature is the shapes and dtypes of the tensors among the arguments, and the values of
    the rest. It is traced again when something else that it read has changed, such as a global or
    an attribute. Python's own side effects happen only while tracing. Assignments to variables take
    effect together at the end of a call, or not at all.
    """
    return Function(fn)
