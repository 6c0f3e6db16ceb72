"""Compiles stretches of a traced function's quick ops, each into one Python function.

Nothing that a client sends becomes source text. The source has only this module's words and
numbers that it counts. Kernels and constants come to it as globals, and tensors as arguments.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from afield_core.op import Effect
from afield_core.spec import Array
from afield_service.worker.execution.op_runner import as_results
from afield_service.worker.ops.definition import UNCHECKED_BYTES, Definition
from afield_service.worker.state.store import Store, held_bytes

# Nothing looks for a cancel within a stretch, so it takes no longer than a quick op may.
_MOST_NS = 1_000_000
# What the call of any kernel takes. This also bounds the source's length.
_CALL_NS = 2_000
_FEWEST_OPS = 2
# The size of the widest dtype.
_NUMBER_BYTES = 16
_FILENAME = "<traced function>"


class Step(NamedTuple):
    """One instruction of a traced function: an op or, with no definition, a release."""

    # Where its words start and end.
    start: int
    end: int
    definition: Definition | None
    results: Sequence[int] = ()
    operands: Sequence[int] = ()
    released: Sequence[int] = ()


class Stretch:
    """Consecutive quick ops and releases, whose temporaries never enter the store.

    It is brief and makes little, so the checks that come before a quick op can come before it all.
    It is used under the executor's lock.
    """

    def __init__(self, steps: list[Step], constants: Sequence[Any]) -> None:
        self._steps, self._constants = steps, constants
        self.start, self.end = steps[0].start, steps[-1].end
        self.definitions = [step.definition for step in steps if step.definition]
        self.ns = sum(definition.quick_ns + _CALL_NS for definition in self.definitions)
        self.footprint = sum(definition.footprint for definition in self.definitions)
        self.writes = any(definition.is_write for definition in self.definitions)
        made = [x for step in steps for x in step.results]
        used = {x for step in steps for x in step.operands if x > 0}
        released = {x for step in steps for x in step.released}
        # The tensors that it needs, those that it leaves behind, and the earlier ones that go.
        self.takes = sorted(used.difference(made))
        self.gives = [x for x in made if x not in released]
        self.releases = released.difference(made)
        self._names = {x: f"tensor{n}" for n, x in enumerate([*self.takes, *made])}

    @functools.cached_property
    def run(self) -> Callable[..., list[Array]]:
        """From the tensors that it takes, those that it gives. If it raises, `recover` is due."""
        given: dict[str, Any] = {"ndarray": np.ndarray, "as_array": _as_array}

        def name_of(value: object) -> str:
            given[name := f"value{len(given)}"] = value
            return name

        known = _known_values(self._steps, self._constants, self.gives)
        lines = [
            f"def run({self._listed(self.takes)}):",
            *(self._line(step, known, name_of) for step in self._steps),
            f"return [{self._listed(self.gives)}]",
        ]
        exec(compile("\n    ".join(lines), _FILENAME, "exec"), given)
        # Left among its own globals, it would make a cycle.
        return given.pop("run")  # type: ignore[no-any-return]

    def recover(self, error: Exception, store: Store) -> Step | None:
        """Leave the store as if the steps had run one by one, up to the one that raised the error.

        Gives that step, or None if none had begun.
        """
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == _FILENAME:
                held = frame.f_locals
                store.arrays.update(
                    {x: held[name] for x, name in self._names.items() if name in held}
                )
                # Each step has a line, from the second on.
                for step in self._steps[: line - 2]:
                    for tensor_id in step.released:
                        store.release(tensor_id)
                return self._steps[line - 2]
        return None

    def ops_before(self, at: int) -> int:
        return sum(step.start < at for step in self._steps if step.definition)

    def _line(self, step: Step, known: dict[int, Array], name_of: Callable[[object], str]) -> str:
        definition, names = step.definition, self._names
        if definition is None:
            return f"del {names[step.released[0]]}" if step.released[0] in names else "pass"
        result = self._listed(step.results)
        if result and step.results[0] in known:
            return f"{result} = {name_of(known[step.results[0]])}"
        operands = [names[x] if x > 0 else name_of(self._constants[-x]) for x in step.operands]
        call = f"{name_of(definition.kernel)}({', '.join(operands)})"
        if definition.is_write:
            return call
        # A ufunc gives a NumPy scalar only for a single number.
        if type(definition.kernel) is np.ufunc and definition.result_bytes > _NUMBER_BYTES:
            return f"{result} = {call}"
        return f"{result} = made if type(made := {call}) is ndarray else as_array(made)"

    def _listed(self, tensor_ids: Sequence[int]) -> str:
        return ", ".join(self._names[x] for x in tensor_ids)


def stretches(steps: Sequence[Step], constants: Sequence[Any]) -> list[Stretch]:
    """Those that are worth compiling. The executor interprets what lies between them."""
    runs: list[list[Step]] = [[]]
    ns = footprint = 0.0
    # The results of a chain that may still be open. A stretch would end it before its time.
    chained: set[int] = set()
    for step in steps:
        if definition := step.definition:
            if definition.is_fusable:
                chained.update(step.results or step.operands[:1])
            elif not chained.isdisjoint(step.operands):
                chained.clear()
            if chained or not _is_compilable(definition, step, len(constants)):
                runs.append([])
                continue
            ns += definition.quick_ns + _CALL_NS
            footprint += definition.footprint
            if not runs[-1] or ns > _MOST_NS or footprint > UNCHECKED_BYTES:
                runs.append([])
                ns, footprint = definition.quick_ns + _CALL_NS, definition.footprint
        if definition or runs[-1]:
            runs[-1].append(step)
    found = [Stretch(run, constants) for run in runs if run]
    return [stretch for stretch in found if len(stretch.definitions) >= _FEWEST_OPS]


def _is_compilable(definition: Definition, step: Step, constants: int) -> bool:
    if definition.quick_ns > _MOST_NS or definition.integers or definition.serves_many_shapes:
        return False
    # The runner refuses a constant that is missing, or that stands for a result or a target.
    arguments = [*step.results, *step.operands]
    return arguments[0] > 0 and min(arguments) > -constants


def _known_values(
    steps: list[Step], constants: Sequence[Any], gives: list[int]
) -> dict[int, Array]:
    """The numbers that are the same in every call, and their views, as a backward pass starts with.

    All calls share them. So there are none if one could be written to, or outlive the stretch.
    They are not charged to the memory limit, which is why larger values are computed each time.
    """
    known: dict[int, Array] = {}
    for _, _, definition, results, operands, _ in steps:
        if definition is None:
            continue
        effect = definition.op.effect
        is_number = effect is Effect.FRESH and definition.result_bytes <= _NUMBER_BYTES
        if (is_number or effect is Effect.VIEW) and all(x <= 0 or x in known for x in operands):
            # An op that fails is left to do so in its turn.
            with contextlib.suppress(Exception):
                given = [known[x] if x > 0 else constants[-x] for x in operands]
                if held_bytes([value := _as_array(definition.kernel(*given))]) <= _NUMBER_BYTES:
                    known[results[0]] = value
                    continue
        exposed = operands if effect is Effect.VIEW else operands[: definition.is_write]
        if not known.keys().isdisjoint(exposed):
            return {}
    return known if known.keys().isdisjoint(gives) else {}


def _as_array(returned: Any) -> Any:
    return np.asarray(returned) if isinstance(returned, np.generic) else as_results(returned, 1)[0]
