"""Follows a frame's bytecode, to learn which objects its reads and writes go to.

Python shows a frame's variables and not its operand stack, so this keeps a copy of the top of that
stack. A value that it cannot work out is UNKNOWN. One that it loses sight of escapes, and counts as
read whole. An instruction that is not listed here lets the whole stack escape, so a new release of
Python costs precision at first, and not correctness.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dis
import enum
import functools
import importlib.util
import inspect
import operator
import pickle
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afield._tracing.guards import values, volatile
from afield._tracing.guards.origins import Origin, is_followed, origin_of
from afield._tracing.guards.reads import Place, Reads
from afield._tracing.guards.values import MISSING, UNKNOWN, Category, category_of


class _Slot(NamedTuple):
    """One entry of the operand stack."""

    value: Any
    # Where it was just read from.
    place: Place | None = None


_UNKNOWN = _Slot(UNKNOWN)
# What Python puts beside a function that is called without a `self`.
_NULL = _Slot(None)
# What names and indices are made with.
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "%": operator.mod,
    "//": operator.floordiv,
}
_NAMING = {"format", "lower", "removeprefix", "removesuffix", "replace", "strip", "upper"}
_ONLY_WRITE = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "update"}
_CACHED = type(functools.cache(len))
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COPIERS = (copy.copy, copy.deepcopy, pickle.dumps)


class OperandStack:
    """A model of one frame's operand stack, which notes in `Reads` what each instruction reads."""

    def __init__(self, reads: Reads, code: types.CodeType, caller: OperandStack | None) -> None:
        self.code, self._reads = code, reads
        # The code whose result the present instruction pushes, and the stack awaiting this one's.
        self._awaited: types.CodeType | None = None
        self._caller: OperandStack | None = caller if caller and caller._awaited is code else None
        self._steps = _steps_of(code)
        self._slots: list[_Slot] = []
        self._previous = -1
        # A variable whose value shows only once the instruction that loads it has run.
        self._still_to_load: str | None = None
        # Whether it is in a call of `print`, which may run the Python of a notebook's stream.
        self.is_printing = False
        # The arguments of the call that it is in.
        self._given: list[_Slot] = []
        reads.codes.add(code)

    def step(self, frame: types.FrameType) -> None:
        """The frame is about to run an instruction."""
        handler, step, effect = self._steps[frame.f_lasti]
        # An instruction with a prefix may be reported at both.
        if step.offset != self._previous:
            self._previous, self._awaited, self.is_printing = step.offset, None, False
            self._given = []
            if self._still_to_load:
                self._push_locals(frame, self._still_to_load)
                self._still_to_load = None
            handler(self, frame, step, effect)

    def mark_arguments_idle(self) -> None:
        """The call that it is in only logs or keeps them."""
        self._mark_idle(self._given)
        self._given = []

    def _pop(self, count: int) -> list[_Slot]:
        rest = max(len(self._slots) - count, 0)
        taken, self._slots = self._slots[rest:], self._slots[:rest]
        return [_UNKNOWN] * (count - len(taken)) + taken

    def _pop_values(self, count: int) -> list[Any]:
        return [slot.value for slot in self._pop(count)]

    def _push(self, value: Any, place: Place | None = None) -> None:
        self._slots.append(_Slot(UNKNOWN if value is MISSING else value, place))

    def _escape(self, *lost: Any) -> _Slot:
        for each in lost:
            self._reads.escape(each)
        return _UNKNOWN

    def _mark_idle(self, slots: list[_Slot]) -> list[Any]:
        """Their values, which go where no op is made of them."""
        for slot in slots:
            if slot.place:
                slot.place.idle_reads += 1
        return [slot.value for slot in slots]

    def _await(self, function: Any) -> None:
        function = function.__func__ if type(function) is types.MethodType else function
        if type(function) is types.FunctionType and not function.__code__.co_flags & _RESUMABLE:
            self._awaited = function.__code__

    # The handlers. `effect` is by how much the instruction grows the stack.

    def _unlisted(self, *_: Any) -> None:
        self._escape(*self._pop_values(len(self._slots)))

    def _return(self, *_: Any) -> None:
        if self._caller:
            self._caller._slots[-1] = _Slot(*self._pop_values(1))
        self._unlisted()

    def _nothing(self, *_: Any) -> None:
        pass

    def _drop(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._pop(-effect)

    def _discard(self, *_: Any) -> None:
        self._mark_idle(self._pop(1))

    def _consume(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._escape(*self._pop_values(-effect))

    def _compute(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        operands = self._pop_values(1 - effect)
        for each in operands:
            if step.opname == "COMPARE_OP" and type(each) is types.SimpleNamespace:
                self._reads.expose(each)
        self._slots.append(self._escape(*operands))

    def _iterate(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        """Each item goes straight into a variable, where it is in sight again."""
        (owner,) = self._pop_values(1)
        if type(owner) in (list, tuple):
            self._reads.read(owner, values.contents)
        else:
            self._escape(owner)
        self._slots += [_UNKNOWN] * (1 + effect)

    def _match_class(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._reads.expose(self._pop_values(3)[0])
        self._unlisted()

    def _push_null(self, *_: Any) -> None:
        self._slots.append(_NULL)

    def _constant(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._push(step.argval)

    def _copy(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        taken = self._pop(step.argval)
        if place := taken[0].place:
            place.reads += 1
        self._slots += [*taken, _Slot(taken[0].value)]

    def _swap(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        first, *between, last = self._pop(step.argval)
        self._slots += [last, *between, first]

    def _load_local(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._push_locals(frame, *_names_in(step))

    def _push_locals(self, frame: types.FrameType, *names: str) -> None:
        for name in names:
            is_cell = name in self.code.co_cellvars or name in self.code.co_freevars
            self._push(UNKNOWN if is_cell else self._local(frame, name))

    def _store_and_load(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._pop(1)
        self._still_to_load = step.argval[1]

    def _local(self, frame: types.FrameType, name: str) -> Any:
        value = frame.f_locals.get(name, UNKNOWN)
        self._reads.local_names.setdefault(id(value), name)
        return value

    def _load_cell(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._pop(1 - effect)
        name, value = step.argval, self._local(frame, step.argval)
        is_free = name in self.code.co_freevars
        self._push(value, self._reads.read_cell(self.code, name, value) if is_free else None)

    def _load_global(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        name = step.argval
        self._slots += [_NULL] * (effect - 1)
        if step.opname == "LOAD_NAME" and name in frame.f_locals:
            self._push(frame.f_locals[name])
        else:
            found = frame.f_globals
            value = found.get(name, frame.f_builtins.get(name, UNKNOWN))
            is_users = origin_of(found) is Origin.USER
            self._push(value, self._reads.read_global(found, name) if is_users else None)

    def _store_name(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._reads.stored.add(step.argval)
        if step.opname.endswith("GLOBAL"):
            self._reads.touch(frame.f_globals, values.item, step.argval, writes=True)
        self._mark_idle(self._pop(-effect))

    def _import(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        level = self._pop_values(2)[0]
        with contextlib.suppress(ImportError):
            package = frame.f_globals.get("__package__")
            name = importlib.util.resolve_name("." * level + step.argval, package)
            self._reads.imported.update((name, name.partition(".")[0]))
        self._push(UNKNOWN)

    def _import_from(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._reads.loose_names.add(step.argval)
        self._push(UNKNOWN)

    def _load_attribute(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        (owner,) = self._pop_values(1)
        self._slots += [_NULL] * effect
        if type(owner) is types.ModuleType and owner.__name__.startswith("afield._"):
            self._push(vars(owner).get(step.argval, UNKNOWN))
        else:
            self._push(*self._reads.read_attribute(owner, step.argval))
        if type(found := values.in_class(type(owner), step.argval)) is property:
            self._await(found.fget)

    def _load_from_super(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        self._escape(*self._pop_values(3))
        self._reads.loose_names.add(step.argval)
        self._slots += [_UNKNOWN] * (3 + effect)

    def _store_attribute(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        *stored, owner = self._mark_idle(self._pop(-effect))
        self._set_attribute(owner, step.argval, *stored)

    def _set_attribute(self, owner: Any, name: Any, *stored: Any) -> None:
        self._reads.stored.add(name if type(name) is str else UNKNOWN)
        if owner is not UNKNOWN and type(name) is str and values.descriptor(owner, name) is None:
            self._reads.touch(owner, values.attribute, name, writes=True)
        self._escape(*stored)

    def _subscript(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        owner, *key = self._pop_values(1 - effect)
        self._slots.append(self._item(owner, key[0] if len(key) == 1 else self._slice(*key)))

    def _item(self, owner: Any, key: Any) -> _Slot:
        if type(owner) is np.ndarray and values.is_basic(key) and not owner.dtype.hasobject:
            with contextlib.suppress(IndexError, TypeError, ValueError):
                return _Slot(UNKNOWN, self._reads.read(owner, values.part, repr(key)))
        if not _has_plain_item(owner, key):
            return self._escape(owner, key)
        place, value = self._reads.read(owner, values.item, key), values.item(owner, key)
        return _Slot(UNKNOWN if value is MISSING else value, place)

    def _store_item(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        taken = self._mark_idle(self._pop(-effect))
        stored, owner, *key = [None, *taken] if step.opname.startswith("DELETE") else taken
        self._escape(stored, *key)
        is_plain = len(key) == 1 and _has_plain_item(owner, key[0])
        self._reads.stored.add(key[0] if is_plain else UNKNOWN)
        if is_plain:
            self._reads.touch(owner, values.item, key[0], writes=True)
        if category_of(type(owner)) in (Category.CONTAINER, Category.ARRAY):
            self._reads.touch(owner, values.contents)
        else:
            self._escape(owner)

    def _slice(self, *bounds: Any) -> Any:
        return slice(*bounds) if values.is_basic(bounds) else self._escape(*bounds).value

    def _build(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        parts = self._pop_values(1 - effect)
        if step.opname == "BUILD_SLICE":
            self._push(self._slice(*parts))
        elif not all(type(each) is str or values.is_basic(each) for each in parts):
            self._slots.append(self._escape(*parts))
        else:
            self._push(tuple(parts) if step.opname == "BUILD_TUPLE" else "".join(parts))

    def _format(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        parts = self._mark_idle(self._pop(1 - effect))
        is_plain = not effect and not step.arg and _is_name_part(parts[0])
        self._slots.append(_Slot(str(parts[0])) if is_plain else self._escape(*parts))

    def _binary(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        symbol = step.argrepr
        if symbol == "[]":
            return self._subscript(frame, step, effect)
        (left, place), (right, other) = operands = self._pop(2)
        if type(left) is str:
            self._mark_idle(operands)
        is_number = type(left) in values.SCALARS or (place and place.before is MISSING)
        if symbol.endswith("=") and place and (is_number or type(left) in (list, tuple)):
            # In `count += 1`, what is read goes only back to where it came from.
            place.reads -= 1
            if type(left) is list:
                self._reads.touch(left, values.contents)
            self._slots.append(self._escape(right))
        elif symbol.endswith("=") and type(left) is np.ndarray:
            self._reads.touch(left, values.contents)
            self._slots.append(self._escape(right))
        elif symbol.endswith("=") and left is UNKNOWN:
            self._mark_idle(operands[:1])
            self._slots.append(self._escape(right))
        elif symbol == "+" and place and not other and type(left) is type(right) is int:
            # In `count = count + 1`, what becomes of the sum decides whether the count was used.
            self._push(left + right, place)
        elif symbol in _ARITHMETIC and _is_name_part(left) and _is_name_part(right):
            self._push(_tried(_ARITHMETIC[symbol], left, right))
        else:
            self._slots.append(self._escape(left, right))

    def _test(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        (tested,) = self._pop_values(1)
        if category_of(type(tested)) is Category.CONTAINER:
            self._reads.read(tested, values.truth)
        else:
            self._escape(tested)
        self._slots += [_UNKNOWN] * (1 + effect)

    def _contains(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        key, owner = self._pop_values(2)
        if issubclass(type(owner), dict) and _has_plain_item(owner, key):
            self._reads.read(owner, values.has, key)
        else:
            self._escape(key, owner)
        self._push(UNKNOWN)

    def _is(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        pair = self._pop_values(2)
        if not any(type(each) in values.SCALARS for each in pair):
            self._reads.pin(pair)
        self._push(UNKNOWN)

    def _call(self, frame: types.FrameType, step: dis.Instruction, effect: int) -> None:
        # Python 3.11 counts a call's arguments against the instruction before it.
        count = step.argval + 2 if step.opname == "CALL" else 1 - effect
        slots = [slot for slot in self._pop(count) if slot is not _NULL]
        callee, *arguments = [slot.value for slot in slots]
        self.is_printing, self._given = callee is print, slots[1:]
        if _only_keeps(callee):
            self.mark_arguments_idle()
        drawn = self._draw(frame, callee, arguments)
        self._await(callee)
        if callee is super and self.code.co_argcount:
            self._escape(frame.f_locals.get(self.code.co_varnames[0]))
        result = self._built_in(frame, callee, arguments) if step.opname == "CALL" else None
        if result is None:
            # All that `next` does to an iterator is in `drawn`.
            rest = arguments[1:] if drawn and callee is next else arguments
            note_call(self._reads, callee, rest, is_spread=step.opname.endswith("_EX"))
        self._slots.append(result or _Slot(UNKNOWN, drawn))

    def _draw(self, frame: types.FrameType, callee: Any, given: list[Any]) -> Place | None:
        """Where the result comes from, if the same call would give another next time."""
        self._reads.has_unknown_next |= callee is next and bool(given) and given[0] is UNKNOWN
        if (owner := volatile.taken_from(callee, given)) is not None:
            return self._reads.read(owner, volatile.position)
        # A package that looks at the clock or its settings mostly does so for its own ends.
        is_installed = "-packages" in self.code.co_filename
        is_users = not is_installed and origin_of(frame.f_globals) is Origin.USER
        if is_users and (name := volatile.asked_by(callee, given)):
            return self._reads.ask(name)
        return None

    def _built_in(self, frame: types.FrameType, callee: Any, given: list[Any]) -> _Slot | None:
        """The result of a built-in function that reads just a part of its argument, or none."""
        reads, kind = self._reads, type(callee)
        first, second, *_ = *given, UNKNOWN, UNKNOWN
        name = callee.__name__ if kind is types.BuiltinMethodType else None
        owner = callee.__self__ if name else None
        if callee is getattr or callee is hasattr or callee is object.__getattribute__:
            value, place = reads.read_attribute(first, second)
            self._escape(*given[2:])
            return _UNKNOWN if callee is hasattr else _Slot(value, place)
        if callee is setattr or callee is object.__setattr__:
            self._set_attribute(first, second, *given[2:])
        elif callee is vars and given:
            return _Slot(*reads.read_attribute(first, UNKNOWN if first is UNKNOWN else "__dict__"))
        elif callee is globals:
            reads.module_globals[id(frame.f_globals)] = frame.f_globals
            return _Slot(frame.f_globals)
        elif callee is type and len(given) == 1 and first is not UNKNOWN:
            return _Slot(*reads.read_attribute(first, "__class__"))
        elif callee is str and len(given) == 1 and _is_name_part(first):
            return _Slot(str(first))
        elif type(owner) is str and name in _NAMING and all(map(_is_name_part, given)):
            return _Slot(_tried(callee, *given))
        elif callee is len and category_of(type(first)) is Category.CONTAINER:
            reads.read(first, values.length)
        elif kind is weakref.ref or (type(owner) is contextvars.ContextVar and name == "get"):
            holder = callee if owner is None else owner
            self._escape(reads.read(holder, values.referent).before, *given)
        elif kind is _CACHED and all(type(each) in values.SCALARS for each in given):
            reads.cached_calls.append((callee, tuple(given)))
        elif name == "get" and issubclass(type(owner), dict) and _has_plain_item(owner, first):
            self._escape(second)
            return self._item(owner, first)
        elif name in _ONLY_WRITE and category_of(type(owner)) is Category.CONTAINER:
            reads.touch(owner, values.contents)
            self._escape(*given)
        elif callee is not isinstance and not (callee is len and type(first) is np.ndarray):
            return None
        return _UNKNOWN


def note_call(reads: Reads, callee: Any, arguments: list[Any], *, is_spread: bool = False) -> None:
    if any(callee is each for each in _COPIERS):
        for each in arguments:
            reads.expose(each)
    elif callee is operator.attrgetter or callee is operator.methodcaller:
        for each in arguments:
            reads.loose_names.update(each.split(".") if type(each) is str else [UNKNOWN])
    elif is_spread or not is_followed(callee):
        for each in (callee, *arguments):
            reads.escape(each)
    elif type(callee) is type:
        # The new object is out of sight, and has the attributes of its class.
        reads.escape(callee)


def _only_keeps(callee: Any) -> bool:
    """Whether a call just prints or stores its arguments."""
    if type(callee) not in values.METHODS and type(callee) is not types.FunctionType:
        return False
    is_keeping = getattr(callee, "__name__", "") in (*_ONLY_WRITE, "format", "print", "setattr")
    return is_keeping and (callee.__module__ or "builtins") in ("builtins", "collections")


def _names_in(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _is_name_part(value: Any) -> bool:
    return type(value) is str or type(value) is int


def _tried(function: Callable[..., Any], *arguments: Any) -> Any:
    """If it fails, so will the instruction that it foretells."""
    with contextlib.suppress(Exception):
        return function(*arguments)
    return UNKNOWN


def _is_member(value: Any) -> bool:
    return issubclass(type(value), enum.Enum) and value is not UNKNOWN


def _has_plain_item(owner: Any, key: Any) -> bool:
    """Whether `owner[key]` is one known item of a built-in container."""
    kind = type(owner)
    if not issubclass(kind, dict | list | tuple | deque):
        return False
    if type(values.in_class(kind, "__getitem__")) is types.FunctionType:
        return False
    keys = key if type(key) is tuple else (key,)
    is_plain = all(type(x) in values.SCALARS or _is_member(x) for x in keys)
    return is_plain if issubclass(kind, dict) else type(key) is int


_Handler = Callable[[OperandStack, types.FrameType, dis.Instruction, int], None]
_LISTED: dict[_Handler, str] = {
    OperandStack._nothing: "COPY_FREE_VARS DELETE_FAST JUMP_BACKWARD JUMP_FORWARD KW_NAMES "
    "MAKE_CELL NOP NOT_TAKEN PRECALL RESUME",
    OperandStack._drop: "POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE "
    "POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE "
    "STORE_FAST STORE_FAST_STORE_FAST",
    OperandStack._discard: "POP_TOP",
    OperandStack._consume: "DICT_MERGE DICT_UPDATE LIST_APPEND LIST_EXTEND MAP_ADD SET_ADD",
    OperandStack._compute: "BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET COMPARE_OP "
    "CONVERT_VALUE FORMAT_WITH_SPEC GET_ITER LOAD_CLOSURE MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE "
    "UNARY_INVERT UNARY_NEGATIVE",
    OperandStack._match_class: "MATCH_CLASS",
    OperandStack._return: "RETURN_VALUE",
    OperandStack._push_null: "PUSH_NULL",
    OperandStack._constant: "LOAD_CONST LOAD_SMALL_INT",
    OperandStack._copy: "COPY",
    OperandStack._swap: "SWAP",
    OperandStack._load_local: "LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW "
    "LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST",
    OperandStack._store_and_load: "STORE_FAST_LOAD_FAST",
    OperandStack._load_cell: "LOAD_DEREF",
    OperandStack._load_global: "LOAD_GLOBAL LOAD_NAME",
    OperandStack._store_name: "DELETE_DEREF DELETE_GLOBAL STORE_DEREF STORE_GLOBAL",
    OperandStack._import: "IMPORT_NAME",
    OperandStack._import_from: "IMPORT_FROM",
    OperandStack._load_attribute: "LOAD_ATTR LOAD_METHOD",
    OperandStack._load_from_super: "LOAD_SUPER_ATTR",
    OperandStack._store_attribute: "DELETE_ATTR STORE_ATTR",
    OperandStack._subscript: "BINARY_SLICE BINARY_SUBSCR",
    OperandStack._store_item: "DELETE_SUBSCR STORE_SLICE STORE_SUBSCR",
    OperandStack._build: "BUILD_SLICE BUILD_STRING BUILD_TUPLE",
    OperandStack._format: "FORMAT_SIMPLE FORMAT_VALUE",
    OperandStack._binary: "BINARY_OP",
    OperandStack._test: "POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE "
    "POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_TRUE TO_BOOL "
    "UNARY_NOT",
    OperandStack._contains: "CONTAINS_OP",
    OperandStack._is: "IS_OP",
    OperandStack._call: "CALL CALL_FUNCTION_EX CALL_KW",
}
_HANDLERS = {name: handler for handler, names in _LISTED.items() for name in names.split()}


@functools.lru_cache(1024)
def _steps_of(code: types.CodeType) -> dict[int, tuple[_Handler, dis.Instruction, int]]:
    """By offset. A prefix stands for the instruction after it."""
    steps, offsets, listed = {}, [], list(dis.get_instructions(code))
    cells = code.co_cellvars + code.co_freevars
    for index, step in enumerate(listed):
        offsets.append(step.offset)
        if step.opname != "EXTENDED_ARG":
            handler = _HANDLERS.get(step.opname, OperandStack._unlisted)
            ahead = " ".join(each.opname for each in listed[index : index + 3])
            is_loop = ahead.startswith("GET_ITER FOR_ITER STORE_FAST")
            if is_loop and _names_in(listed[index + 2])[0] not in cells:
                handler = OperandStack._iterate
            effect = dis.stack_effect(step.opcode, step.arg)
            steps.update(dict.fromkeys(offsets, (handler, step, effect)))
            offsets.clear()
    return steps
