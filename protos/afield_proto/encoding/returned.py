"""What a `py_function` returns, as arrays and an *outline* of the plain values around them.

An outline is JSON, so reading one runs no code. Each object in it has one key, which names a type
that JSON lacks.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from afield_core.dtypes import canonical
from afield_core.errors import ProtocolError
from afield_core.masks import unmasked
from afield_core.spec import Array

_DEPTH = 100
_STEPS_SHOWN = 8
_AS_IN_JSON = {str, float, bool, type(None)}
_NEVER_ARRAYS = (str, bytes, list, tuple, dict, type(None))
# What a tensor can hold. Larger ones travel in hex, since Python limits decimal digits.
_LEAST_INTEGER, _MOST_INTEGER = -(2**63), 2**64 - 1
# Stands for a dict's key in a path.
_KEY = object()


def split(returned: Any) -> tuple[Array | None, list[Array]]:
    """Its outline and its arrays. One array, or a tuple of them, needs no outline."""
    writer = _Writer()
    if isinstance(returned, tuple):
        tree = {"tuple": [writer.result(part, index) for index, part in enumerate(returned)]}
        parts = returned
    else:
        tree, parts = writer.result(returned), (returned,)
    if all(map(_becomes_a_tensor, parts)):
        return None, writer.arrays
    # JSON's own escapes would join two lone surrogates into one character.
    text = json.dumps(tree, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8), writer.arrays


def join(outline: Array, arrays: Sequence[Any]) -> Any:
    """What was split, with `arrays` in the places of its own."""

    def read(tagged: dict[str, Any]) -> Any:
        [(tag, content)] = tagged.items()
        match tag:
            case "array":
                return arrays[content]
            case "tuple":
                return tuple(content)
            case "dict":
                return dict(zip(*content, strict=True))
            case "int":
                return int(content, 16)
            case "complex":
                return complex(*content)
            case "bytes":
                return bytes.fromhex(content)
        raise ValueError(f"there is no type {tag!r:.80}")

    try:
        return json.loads(outline.tobytes().decode(errors="surrogatepass"), object_hook=read)
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"the result of a py_function is malformed: {error}") from None


def _becomes_a_tensor(result: Any) -> bool:
    if isinstance(result, int):
        return _LEAST_INTEGER <= result <= _MOST_INTEGER
    return not isinstance(result, _NEVER_ARRAYS)


class _Writer:
    """Turns one returned value into what `json` takes, and sets its arrays aside."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        # The indices and keys that lead to the value at hand, and the containers on that way.
        self._path: list[Any] = []
        self._open: set[int] = set()

    def result(self, value: Any, *path: int) -> Any:
        """For the whole value or a member of that tuple, where a number is a tensor too."""
        self._path = list(path)
        return self._array(value) if _becomes_a_tensor(value) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        # A subclass's own conversions may give something else, as an enum's `__str__` does.
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes):
            return {"bytes": bytes.hex(value)}
        if isinstance(value, np.generic):
            # No Python number holds a long double, whose item is itself.
            if value.dtype.kind not in "biufc" or isinstance(item := value.item(), np.generic):
                raise self._refusal(value)
            value = item
        if type(value) in _AS_IN_JSON:
            return value
        if isinstance(value, int):
            number = int.__int__(value)
            return number if _becomes_a_tensor(number) else {"int": hex(number)}
        if isinstance(value, float):
            return float.__float__(value)
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, list | tuple | dict):
            return self._container(value)
        if hasattr(type(value), "__array__") and not any(step is _KEY for step in self._path):
            return self._array(value)
        raise self._refusal(value)

    def _container(self, value: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> Any:
        if id(value) in self._open:
            raise ValueError(
                f"a py_function cannot return a {type(value).__name__} that contains itself, "
                f"as at {self._where()}"
            )
        if len(self._path) >= _DEPTH:
            raise ValueError(
                f"a py_function cannot return values that are nested over {_DEPTH} deep, "
                f"as at {self._where()}"
            )
        self._open.add(id(value))
        written: Any
        if isinstance(value, dict):
            items = list(value.items())
            written = {"dict": [self._each((_KEY, key) for key, _ in items), self._each(items)]}
        else:
            members = self._each(enumerate(value))
            written = members if isinstance(value, list) else {"tuple": members}
        self._open.remove(id(value))
        return written

    def _each(self, members: Iterable[tuple[Any, Any]]) -> list[Any]:
        written = []
        for step, member in members:
            # A list may have millions of these.
            if type(member) in _AS_IN_JSON or (type(member) is int and member.bit_length() < 64):
                written.append(member)
            else:
                self._path.append(step)
                written.append(self._plain(member))
                self._path.pop()
        return written

    def _array(self, value: Any) -> Any:
        try:
            array = np.asarray(unmasked(value))
        except ValueError as error:
            raise ValueError(f"a py_function cannot return {self._where()}: {error}") from None
        try:
            dtype = canonical(array.dtype)
        except TypeError:
            raise self._refusal(value) from None
        self.arrays.append(array.astype(dtype, copy=False))
        return {"array": len(self.arrays) - 1}

    def _refusal(self, value: Any) -> TypeError:
        what = f"a value of type {type(value).__name__}"
        remedy = "Return arrays, numbers, strings, bytes, None, or lists, tuples and dicts of them."
        if isinstance(value, np.ndarray):
            what = f"an array of dtype {value.dtype}"
            remedy = "No tensor holds that. Convert it with .astype() or .tolist()."
        return TypeError(f"a py_function cannot return {what}, as at {self._where()}. {remedy}")

    def _where(self) -> str:
        where = "result"
        for step in self._path[:_STEPS_SHOWN]:
            if step is _KEY:
                return f"a key of {where}"
            # Python refuses to print a huge integer.
            is_huge = isinstance(step, int) and not _becomes_a_tensor(step)
            where += f"[{step:#x}"[:60] + "]" if is_huge else f"[{step!r:.60}]"
        return where + "..." * (len(self._path) > _STEPS_SHOWN)
