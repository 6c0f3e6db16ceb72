"""Inspects the user's bytecode, for statements like `w = w - step` and for `except` blocks."""

import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType

_CALLERS_SEARCHED = 8
_ENDS_A_STATEMENT = ("POP_TOP", "POP_JUMP", "JUMP", "RETURN", "FOR_ITER")
_VERBS = ("LOAD", "STORE", "DELETE")
# Where a handler can end in several ways, the first of these counts.
_ENDS_A_HANDLER = ("WITH_EXCEPT_START", "RERAISE", "POP_EXCEPT", "RAISE_VARARGS")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD")


@dataclass
class _Statement:
    """One statement: its lines, and the names, attributes and items it reads and replaces."""

    lines: set[int | None] = field(default_factory=set)
    read: set[object] = field(default_factory=set)
    replaced: set[object] = field(default_factory=set)


def rebinds(frame: FrameType) -> bool:
    """Whether the running statement is like `w = f(w)`, here or in a caller in the same file."""
    file_name = frame.f_code.co_filename
    for _ in range(_CALLERS_SEARCHED):
        if frame.f_lineno in _rebinding_lines(frame.f_code):
            return True
        if frame.f_back is None or frame.f_back.f_code.co_filename != file_name:
            break
        frame = frame.f_back
    return False


def ends_an_expression(frame: FrameType) -> bool:
    """Whether the value of the running instruction is next stored, returned or dropped."""
    return frame.f_lasti in _last_of_expressions(frame.f_code)


@functools.lru_cache(1024)
def _last_of_expressions(code: CodeType) -> frozenset[int]:
    """Each instruction's caches are among its offsets, since a frame may stand at one of them."""
    return frozenset(
        offset
        for this, following in itertools.pairwise(dis.get_instructions(code))
        if following.opname.startswith(("STORE", "LIST_APPEND", "YIELD", *_ENDS_A_STATEMENT))
        for offset in range(this.offset, following.offset)
    )


@functools.lru_cache(1024)
def _rebinding_lines(code: CodeType) -> frozenset[int | None]:
    """The next statement may do the replacing, as in `new = f(w); w = new`."""
    return frozenset(
        line
        for this, following in itertools.pairwise([*_statements(code), _Statement()])
        if this.read & (this.replaced | following.replaced)
        for line in this.lines
    )


def _statements(code: CodeType) -> Iterator[_Statement]:
    statement = _Statement()
    for verb, place, line in _accesses(code):
        if verb == "END" or (verb == "LOAD" and statement.replaced):
            if statement.lines:
                yield statement
            statement = _Statement()
        if verb != "END":
            statement.lines.add(line)
            (statement.read if verb == "LOAD" else statement.replaced).add(place)
    yield statement


def _accesses(code: CodeType) -> Iterator[tuple[str, object, int | None]]:
    # An item goes by what was loaded last: mostly its container and its key.
    latest: tuple[object, object] = None, None
    for instruction in dis.get_instructions(code):
        opname = instruction.opname
        line = instruction.positions.lineno if instruction.positions else None
        # One instruction may stand for two, as STORE_FAST_LOAD_FAST does.
        verbs = [word for word in opname.split("_") if word in _VERBS]
        if opname.startswith(_ENDS_A_STATEMENT):
            yield "END", None, line
        elif opname.endswith("_SUBSCR") or (opname, instruction.argrepr) == ("BINARY_OP", "[]"):
            yield verbs[0] if verbs else "LOAD", latest, line
        else:
            names = instruction.argval if len(verbs) > 1 else [instruction.argval]
            is_constant = instruction.opcode in dis.hasconst
            for verb, name in zip(verbs, names, strict=False):
                place = name, opname.endswith(("_ATTR", "_METHOD")), is_constant
                latest = latest[1], place
                yield verb, place, line


@functools.lru_cache(1024)
def called_names(code: CodeType, offset: int) -> frozenset[str]:
    """The names in the `a.b` of a running call `a.b(x)`. They start where the call does."""
    starts = [
        (each, each.positions and (each.positions.lineno, each.positions.col_offset))
        for each in dis.get_instructions(code)
    ]
    current = [start for each, start in starts if each.offset <= offset][-1]
    return frozenset(str(each.argval) for each, start in starts if start == current)


def end_of_handler(error: BaseException) -> str:
    """The instruction that ends the `except`, `finally` or `with` that is running for `error`.

    Only jumps are followed, since the handlers of blocks inside it lie in between.
    """
    if error.__traceback__ is None:
        return "RERAISE"
    frame = error.__traceback__.tb_frame
    instructions = list(dis.get_instructions(frame.f_code))
    index_at = {each.offset: index for index, each in enumerate(instructions)}
    ahead = [max(index for offset, index in index_at.items() if offset <= frame.f_lasti)]
    reached: dict[int, str] = {}
    while ahead:
        if (index := ahead.pop()) in reached or index == len(instructions):
            continue
        each = instructions[index]
        reached[index] = each.opname
        if each.opcode in dis.hasjrel:
            ahead.append(index_at[each.argval])
        if not each.opname.startswith(_ALWAYS_JUMPS + _ENDS_A_HANDLER):
            ahead.append(index + 1)
    # One that only a call such as `sys.exit` can leave does not pass the error on.
    return next((end for end in _ENDS_A_HANDLER if end in reached.values()), "POP_EXCEPT")
