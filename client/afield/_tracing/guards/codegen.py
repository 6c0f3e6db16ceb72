"""Generates the Python function that checks a trace's guards.

It goes from the traced function, its arguments and the modules' globals along the places that were
read. So it need not hold on to the objects on the way, and passes by all that the trace made.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
import marshal
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afield._dispatch.handle import Handle
from afield._tracing.guards import values, volatile
from afield._tracing.guards.checking import Guard, Guards, SideEffect
from afield._tracing.guards.origins import FOLLOWED, Origin, is_users_class, origin_of
from afield._tracing.guards.reads import Place, Reader, Reads, nested_codes
from afield._tracing.guards.values import MISSING, UNKNOWN, Category, category_of
from afield._tracing.trace import Traced

_HEAVY_BYTES = 2**16
# With more parts than this, it is quicker to compare an array or a list of numbers whole.
_MOST_PARTS = 16
# Where wrappers keep the functions that they call.
_WRAPPED = ("__wrapped__", "__func__", "func", "fget", "fset", "pyfunc")
_NAMES: dict[Reader, str] = {
    values.attribute: "{}.{}",
    values.item: "{}[{!r}]",
    values.part: "{}[{}]",
    values.cached: "{}()",
    values.length: "len({})",
}
# One guard. If it fails, its variable is unbound, which passes over the guards that start there.
_CHECK = """\
try:
    {variable} = {source}
    if not ({test}):
        del {variable}
        yield {guard}
except UnboundLocalError:
    pass
except Exception:
    yield {guard}
"""


class _Found(NamedTuple):
    """A value that the walk has reached, the code that gets it, and the user's name for it."""

    value: Any
    source: str
    name: str


class _GuardWriter:
    """Walks from some objects along what was read of them, and writes a check for each value."""

    def __init__(self, reads: Reads, on_death: Callable[[str, Any], None] | None) -> None:
        self._reads, self._on_death = reads, on_death
        self.constants: dict[str, Any] = {}
        self.checks: list[str] = []
        self.is_unsettled = False
        self.has_leak = False
        self.used_up: str | None = None
        self.rebound: str | None = None
        self.variables: dict[int, str] = {}
        # Objects that another writer looks into.
        self.skipped: set[int] = set()
        self.classes: dict[type, None] = {}

    def constant(self, value: Any) -> str:
        name = f"c{id(self)}_{len(self.constants)}"
        self.constants[name] = value
        return name

    def roots(self, fn: Any, leaves: dict[int, Any], tables: dict[str, Any]) -> Iterator[_Found]:
        """Where the guards start: the function, its arguments, the tables and the globals."""
        yield _Found(fn, "fn", getattr(fn, "__name__", "the function"))
        for place, leaf in leaves.items():
            name = self._reads.local_names.get(id(leaf), "an argument")
            yield _Found(leaf, f"leaves[{place}]", name)
        for name, table in tables.items():
            yield _Found(table, self.constant(table), name)
        for each in self._reads.module_globals.values():
            yield from self.read_from(_Found(each, self.constant(each), ""))

    def walk(self, roots: Iterator[_Found]) -> None:
        # Breadth first, so that each value gets its shortest name.
        waiting = deque(roots)
        while waiting:
            waiting.extend(self._guard(waiting.popleft()))

    def _check(self, found: _Found, test: str, *, is_heavy: bool = False) -> _Found:
        """In `test`, {0} is the value."""
        variable, guard = f"v{len(self.checks)}", self.constant(Guard(found.name, is_heavy))
        test = test.format(variable)
        self.checks.append(
            _CHECK.format(variable=variable, source=found.source, test=test, guard=guard)
        )
        return found._replace(source=variable)

    def _guard(self, found: _Found) -> Iterator[_Found]:
        """Check one value, and give those that were read from it."""
        value, kind, constant = found.value, type(found.value), self.constant
        category = category_of(kind)
        is_pinned = id(value) in self._reads.pinned or id(value) in self.skipped
        is_tensor = issubclass(kind, Handle)
        if value is None or kind is bool or value is MISSING:
            self._check(found, f"{{0}} is {constant(value)}")
        elif category is Category.VALUE:
            self._check(found, f"{{0}} is {constant(value)} or same({{0}}, {constant(value)})")
            yield from self.read_from(found) if is_users_class(kind) else ()
        elif (kind is tuple or not is_pinned) and self._is_data(value):
            self._check(found, f"dumps({{0}}, 2) == {constant(marshal.dumps(value, 2))}")
        elif id(value) in self.variables:
            self._check(found, f"{{0}} is {self.variables[id(value)]}", is_heavy=is_tensor)
        else:
            if category is Category.IDENTITY or is_tensor or is_pinned:
                found = self._check_identity(found)
            if kind is np.ndarray:
                form = constant((kind, value.shape, value.dtype))
                found = self._check(found, f"(type({{0}}), {{0}}.shape, {{0}}.dtype) == {form}")
            elif category is not Category.IDENTITY:
                found = self._check(found, f"type({{0}}) is {constant(kind)}")
            self.variables[id(value)] = found.source
            self._reads.objects[id(value)] = value
            if not values.is_plain_tensor(kind) and id(value) not in self.skipped:
                yield from self.read_from(found)

    def _check_identity(self, found: _Found) -> _Found:
        on_death = self._on_death and functools.partial(self._on_death, found.name)
        try:
            reference = self.constant(weakref.ref(found.value, on_death))
        except TypeError:
            return self._check(found, f"{{0}} is {self.constant(found.value)}", is_heavy=True)
        is_tensor = issubclass(type(found.value), Handle)
        return self._check(found, f"{{0}} is {reference}() is not None", is_heavy=is_tensor)

    def _is_data(self, value: Any, depth: int = 0) -> bool:
        """Whether it was read whole, and is just containers of numbers and strings."""
        kind = type(value)
        if kind not in (dict, list, set, tuple) or depth > 8:
            return kind in values.SCALARS
        items = values.contents(value)
        whole = self._reads.places.get(id(value), {}).get((values.contents, None))
        is_as_read = kind is tuple or (whole and whole.reads and values.same(whole.before, items))
        return bool(is_as_read) and all(self._is_data(each, depth + 1) for each in items)

    def read_from(self, found: _Found) -> Iterator[_Found]:
        owner, kind = found.value, type(found.value)
        self.classes[owner if issubclass(kind, type) else kind] = None
        places = self._reads.places.get(id(owner), {})
        read = {key: place for key, place in places.items() if place.reads > 0}
        for reader, key in places:
            left = reader(owner, key)
            self.has_leak |= Traced in map(type, left if reader is values.contents else [left])
        whole = places.get((values.contents, None))
        is_changed = whole and not values.same(whole.before, values.contents(owner))
        state, position = (read.pop((x, None), None) for x in (volatile.state, volatile.position))
        # What is pushed and popped again, as on a stack of scopes, uses nothing up.
        is_taken_from = position and position.is_used and (is_changed or not whole)
        is_updated = (
            kind is np.ndarray
            and any(place.is_used for place in read.values())
            and not all(values.same(x.before, get(owner, key)) for (get, key), x in places.items())
        )
        if is_taken_from or is_updated or (state and state.before != volatile.state(owner)):
            self.used_up = found.name.removesuffix(".__self__")
        if whole and is_changed:
            # The trace changed it, and so perhaps its length and what an index means.
            by_key = (values.item, values.has) if issubclass(kind, dict) else ()
            if any(reader not in (*by_key, values.attribute) for reader, _ in read):
                read[values.contents, None] = whole
        elif sum(reader is values.part for reader, _ in read) > _MOST_PARTS:
            read[values.contents, None] = Place(values.contents(owner))
        for (reader, key), place in read.items():
            if reader is values.contents:
                yield from self._contents(found, place.before)
            elif reader is values.attribute or (values.contents, None) not in read:
                yield from self._place(found, reader, key, place)
        yield from self._callables(found)

    def _place(self, owner: _Found, reader: Reader, key: Any, place: Place) -> Iterator[_Found]:
        value, kind = reader(owner.value, key), type(owner.value)
        source = f"{self.constant(reader)}({owner.source}, {self.constant(key)})"
        if reader is values.item and kind is dict:
            source = f"{owner.source}.get({self.constant(key)}, MISSING)"
        elif reader is values.item and kind in (list, tuple) and value is not MISSING:
            source = f"{owner.source}[{key}]"
        elif reader is values.attribute and _is_stored_plainly(owner.value, key, value):
            source = f"{owner.source}.{key}"
        name = _NAMES.get(reader, "{}").format(owner.name, key) if owner.name else key
        found = _Found(value, source, name)
        if place.is_overwritten or not values.same(place.before, value):
            self._side_effect(found, (id(owner.value), reader, key), key, place)
        elif reader is values.part:
            self._check(found, f"{{0}} == {self.constant(value)}", is_heavy=True)
        else:
            yield found

    def _side_effect(self, found: _Found, where: Hashable, key: Any, place: Place) -> None:
        before, stored = place.before, self._reads.stored
        is_anothers = before is not MISSING and key not in stored and UNKNOWN not in stored
        # A flag, as in `if self.is_first: ...`, would otherwise seem set on every call.
        self.is_unsettled |= is_anothers or (type(before) is bool and not place.is_overwritten)
        is_count = type(before) is not bool and issubclass(type(before), int | float | np.number)
        if is_count and place.is_used and not (place.is_overwritten or is_anothers):
            self.used_up = found.name
        self._check_left(found, where, before)

    def _check_left(self, found: _Found, where: Hashable, before: Any) -> None:
        old, new = _tensors_in(before), _tensors_in(found.value)
        if Traced in map(type, new.values()) and (old.keys() - new.keys()) & self._reads.operands:
            self.rebound = found.name
        effect = SideEffect.at(where, before, found.value)
        self._check(found, f"{self.constant(effect)}.is_left({{0}})", is_heavy=True)

    def _contents(self, owner: _Found, before: list[Any]) -> Iterator[_Found]:
        value, kind, items = owner.value, type(owner.value), values.contents(owner.value)
        found = _Found(items, f"contents({owner.source})", owner.name)
        is_mapping = issubclass(kind, values.MAPPINGS)
        if not values.same(before, items):
            self._check_left(found, id(value), before)
            return
        is_flat = all(category_of(type(x)) is Category.VALUE for x in items)
        if is_flat and len(items) > _MOST_PARTS and category_of(kind) is Category.CONTAINER:
            self._check(found, f"same({{0}}, {self.constant(items)})")
            return
        if category_of(kind) is Category.ARRAY:
            test = f"same(contents({{0}}), {self.constant(items)})"
            if kind is np.ndarray and not value.dtype.hasobject:
                # `startswith` compares with the array's memory, and spares a copy of it.
                memory = "{0} if {0}.flags.c_contiguous else {0}.tobytes()"
                memory = memory if value.dtype.kind in "biufc" else "{0}.tobytes()"
                test = f"{self.constant(items[0])}.startswith({memory})"
            self._check(owner, test, is_heavy=np.asarray(value).nbytes > _HEAVY_BYTES)
            return
        first, keys = 0, items[: len(items) // 2] if is_mapping else range(len(items))
        if kind in (list, tuple):
            listed = self._check(owner, f"len({{0}}) == {len(items)}")
        elif kind is dict and all(type(key) is str for key in keys):
            self._check(owner, f"list({{0}}) == {self.constant(keys)}")
            for key in keys:
                yield from self._place(owner, values.item, key, Place(value[key]))
            return
        else:
            listed = self._check(found, f"len({{0}}) == {len(items)}")
            first = len(keys) if is_mapping else 0
        for index, each in enumerate(items):
            key = keys[index - first] if index >= first else UNKNOWN
            name = f"{owner.name}[{key!r}]" if type(key) in values.SCALARS else owner.name
            yield _Found(each, f"{listed.source}[{index}]", name)

    def _callables(self, found: _Found) -> Iterator[_Found]:
        """What a call of it reads without any bytecode."""
        value, source, name = found
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._function(found)
        elif kind in values.METHODS:
            which = "__func__" if kind is types.MethodType else "__name__"
            yield _Found(getattr(value, which), f"{source}.{which}", name)
            yield _Found(value.__self__, f"{source}.__self__", f"{name}.__self__")
        elif issubclass(kind, functools.partial | functools.partialmethod):
            yield _Found(value.func, f"{source}.func", name)
            for part in ("args", "keywords"):
                given = _Found(getattr(value, part), f"{source}.{part}", f"{name}.{part}")
                yield from self._contents(given, values.contents(given.value))
        elif not is_users_class(kind) and not issubclass(kind, type | types.ModuleType):
            for each in _WRAPPED:
                if callable(inner := values.attribute(value, each)):
                    yield _Found(inner, f"{source}.{each}", name)

    def _function(self, found: _Found) -> Iterator[_Found]:
        function, source, name = found
        code, origin = function.__code__, origin_of(function.__globals__)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if origin is Origin.USER and code in self._reads.codes:
            self._check(found, f"{{0}}.__code__ is {self.constant(code)}")
            for part in ("__defaults__", "__kwdefaults__"):
                if given := getattr(function, part):
                    defaults = _Found(given, f"{source}.{part}", f"{name}.{part}")
                    yield from self._contents(defaults, values.contents(given))
        for index, (variable, cell) in enumerate(cells):
            value = values.referent(cell)
            inner = _Found(value, f"{source}.__closure__[{index}].cell_contents", variable)
            places = [
                place
                for each in nested_codes(code)
                for place in self._reads.cells.get((each, variable), {}).values()
            ]
            if value is MISSING:
                continue
            if origin not in FOLLOWED and callable(value) and not isinstance(value, type):
                # A library's decorator, which calls what it wraps.
                yield inner._replace(name=name)
            elif any(place.reads > 0 for place in places):
                # Other closures of the same code may have read other values.
                could_be = places[:1] if variable in self._reads.stored else places
                if any(values.same(place.before, value) for place in could_be):
                    yield inner
                else:
                    used = next((each for each in places if each.is_used), places[0])
                    self._side_effect(inner, id(cell), variable, used)

    def inherited(self) -> Iterator[_Found]:
        """What was read of classes through objects that were not reached, such as new ones."""
        found = {
            (type(owner), name): None
            for key, owner in self._reads.objects.items()
            if key not in self.variables and is_users_class(type(owner))
            for reader, name in self._reads.places.get(key, ())
            if reader is values.attribute and name not in values.own_attributes(owner)
        }
        for kind, name in found:
            if name not in self._reads.stored:
                owner = _Found(kind, self.constant(kind), kind.__name__)
                place = Place(values.attribute(kind, name))
                yield from self._place(owner, values.attribute, name, place)

    def methods_of(self, kind: type) -> Iterator[_Found]:
        """Those that ran without being looked up by name: operators, and those of `super()`."""
        for base in filter(is_users_class, kind.__mro__):
            for name, entry in base.__dict__.items():
                inner = (values.attribute(entry, each) for each in _WRAPPED)
                functions = [x for x in (entry, *inner) if type(x) is types.FunctionType]
                has_run = any(each.__code__ in self._reads.codes for each in functions)
                is_loose = name in self._reads.loose_names and name not in self._reads.stored
                label = f"{base.__name__}.{name}"
                if (has_run or (is_loose and base is not kind)) and id(entry) not in self.variables:
                    yield _Found(entry, f"{self.constant(base.__dict__)}[{name!r}]", label)
                if has_run and base is not kind and name not in kind.__dict__ and name[:2] == "__":
                    own = _Found(None, self.constant(kind.__dict__), f"{kind.__name__}.{name}")
                    self._check(own, f"{name!r} not in {{0}}")


def _tensors_in(value: Any, depth: int = 0) -> dict[int, Handle]:
    if issubclass(type(value), Handle):
        return {value._id: value}
    if category_of(type(value)) is not Category.CONTAINER or depth > 4:
        return {}
    return {
        k: x for each in values.contents(value) for k, x in _tensors_in(each, depth + 1).items()
    }


def _is_stored_plainly(owner: Any, name: str, value: Any) -> bool:
    """Whether `owner.name` gives the value, and runs none of the user's code."""
    is_spelled = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    is_intercepted = type(values.in_class(type(owner), "__getattribute__")) is types.FunctionType
    is_stored = value is not MISSING and values.descriptor(owner, name) is None
    return is_spelled and is_stored and not is_intercepted


def guards_for(
    reads: Reads,
    fn: Any,
    leaves: dict[int, Any],
    tables: dict[str, Any],
    on_death: Callable[[str, Any], None],
) -> Guards | None:
    """None if what the trace read is not fully known.

    `leaves` are the arguments to look into, by place. `tables` count as read whole.

    `on_death` is called when an object dies that the guards cannot pass without. This uses up
    `reads`.
    """
    if not reads.is_complete:
        return None
    # Another thread may resize what is being walked, and a nesting may be too deep.
    with contextlib.suppress(RuntimeError):
        for table in tables.values():
            reads.escape(table)
        reads.finish()
        main = _GuardWriter(reads, on_death)
        main.walk(main.roots(fn, leaves, tables))
        return _finish(reads, main)
    return None


def _finish(reads: Reads, main: _GuardWriter) -> Guards:
    """Add the guards for what the walk from the roots did not reach, and compile them all."""
    _walk_classes(main)
    main.walk(main.inherited())
    orphans = _orphan_writers(reads, main)
    _walk_classes(main)
    used_up = [name for name, place in reads.asked.items() if place.is_used]
    # Most orphans were made by the trace, and go with `reads`.
    vars(reads).clear()
    orphans = [(reference, writer) for reference, writer in orphans if reference() is not None]

    body, constants = "".join(main.checks), dict(main.constants)
    for reference, writer in orphans:
        name = f"orphan{id(writer)}"
        constants |= {name: reference, **writer.constants}
        checks = "".join(writer.checks).replace("\n", "\n    ")
        body += f"if (orphan := {name}()) is not None:\n    {checks}pass\n"
    constants |= {
        "MISSING": MISSING,
        "contents": values.contents,
        "dumps": marshal.dumps,
        "same": values.same,
    }
    source = "def failures(fn, leaves):\n" + body
    exec(compile(source.replace("\n", "\n    "), "<guards>", "exec"), constants)
    writers = [main, *(writer for _, writer in orphans)]
    # A second trace could not use the tensors that this one stored.
    is_unsettled = any(x.is_unsettled for x in writers) and not any(x.has_leak for x in writers)
    used_up += [each.used_up for each in writers if each.used_up]
    rebound = next((each.rebound for each in writers if each.rebound), None)
    return Guards(constants.pop("failures"), is_unsettled, next(iter(used_up), None), rebound)


def _walk_classes(writer: _GuardWriter) -> None:
    done: set[type] = set()
    while left := [kind for kind in writer.classes if kind not in done]:
        done.update(left)
        for kind in left:
            writer.walk(writer.methods_of(kind))


def _orphan_writers(
    reads: Reads, main: _GuardWriter
) -> list[tuple[weakref.ref[Any], _GuardWriter]]:
    """For objects that came by a way that was not followed, as out of a cache or an import.

    They are checked for as long as they live.
    """
    orphans = {
        key: each
        for key, each in reads.objects.items()
        if key not in main.variables
        and type(each).__weakrefoffset__
        and category_of(type(each)) in (Category.IDENTITY, Category.RECORD)
    }
    writers = []
    seen = {
        key for key in main.variables if category_of(type(reads.objects[key])) is Category.IDENTITY
    }
    seen.update(orphans)
    for key, each in orphans.items():
        writer = _GuardWriter(reads, None)
        writer.skipped = seen
        name = getattr(each, "__name__", "") if type(each) is types.ModuleType else None
        name = name or reads.local_names.get(key, type(each).__name__)
        writer.walk(writer.read_from(_Found(each, "orphan", name)))
        main.classes |= writer.classes
        if writer.checks:
            writers.append((weakref.ref(each), writer))
    return writers
