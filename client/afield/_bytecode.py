"""Two things about the user's code that Python tells only through its bytecode."""

import dis
import functools
from types import CodeType, FrameType

_CALLERS_SEARCHED = 8
_ENDS_A_STATEMENT = ("POP_TOP", "POP_JUMP", "JUMP", "RETURN", "FOR_ITER")
_ENDS_A_HANDLER = ("POP_EXCEPT", "RAISE_VARARGS", "RERAISE", "WITH_EXCEPT_START")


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


@functools.lru_cache(1024)
def _rebinding_lines(code: CodeType) -> frozenset[int | None]:
    found: set[int | None] = set()
    loaded: set[object] = set()
    lines: set[int | None] = set()
    has_stored = False
    for instruction in dis.get_instructions(code):
        # One instruction may stand for two, as STORE_FAST_LOAD_FAST does.
        verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
        names = instruction.argval if len(verbs) > 1 else [instruction.argval]
        if instruction.opname.startswith(_ENDS_A_STATEMENT):
            loaded, lines = set(), set()
        for verb, name in zip(verbs, names, strict=False):
            if verb == "LOAD" and has_stored:
                loaded, lines = set(), set()
            has_stored = verb == "STORE"
            place = name, instruction.opname.endswith(("_ATTR", "_METHOD"))
            lines.add(instruction.positions.lineno if instruction.positions else None)
            if not has_stored and instruction.opcode not in dis.hasconst:
                loaded.add(place)
            elif has_stored and place in loaded:
                found |= lines
    return frozenset(found)


def end_of_handler(error: BaseException) -> str:
    """The instruction that ends the `except`, `finally` or `with` that is running for `error`."""
    if error.__traceback__ is None:
        return "RERAISE"
    frame = error.__traceback__.tb_frame
    ahead = (x for x in dis.get_instructions(frame.f_code) if x.offset >= frame.f_lasti)
    return next((x.opname for x in ahead if x.opname in _ENDS_A_HANDLER), "RERAISE")
