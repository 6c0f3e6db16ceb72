"""Recognizes what gives a new value on each use: generators, iterators, clocks and files.

No guard can check such a value without taking the next one, so a trace that used one serves once.
"""

import io
import pickle
import queue
import random
from typing import Any

import numpy as np

from afield._tracing.guards import values
from afield._tracing.guards.origins import is_followed

# By qualified name.
_ALWAYS_NEW = {
    "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time localtime "
    "gmtime datetime.now datetime.utcnow datetime.today date.today": "the clock",
    "SystemRandom urandom uuid4 randbelow token_bytes token_hex": "the system's random numbers",
    "open input load loadtxt genfromtxt fromfile read_csv Path.read_text Path.read_bytes": "a file",
}
_NAMES = {name: what for names, what in _ALWAYS_NEW.items() for name in names.split()}
_SEEDED = ("default_rng", "RandomState", "Random", "PCG64", "SeedSequence")
_TAKING = ("pop", "popitem", "popleft", "read", "readline", "readlines")


def asked_by(callee: Any, given: list[Any]) -> str | None:
    """What a call of a library's function asks for a new value, in the user's words."""
    if is_followed(callee) or values.in_class(type(callee), "__getattr__") is not values.MISSING:
        return None
    name = getattr(callee, "__qualname__", None)
    if name in _SEEDED and all(each is None for each in given):
        return "a generator without a seed"
    if name == "open" and any(type(x) is str and x.strip("bt+") in ("a", "w", "x") for x in given):
        return None
    return _NAMES.get(name) if type(name) is str else None


def taken_from(callee: Any, given: list[Any]) -> Any:
    """The object that a call takes something out of, or None."""
    if callee is next:
        return given[0] if given and is_iterator(type(given[0])) else None
    if type(callee) not in values.METHODS:
        return None
    owner, name = callee.__self__, getattr(callee, "__name__", "")
    if issubclass(type(owner), queue.Queue | queue.SimpleQueue):
        return owner if name.startswith("get") else None
    return owner if name == "spawn" or (name in _TAKING and not is_followed(callee)) else None


def is_iterator(kind: type) -> bool:
    """One whose position is out of sight. A file is left out, since most are only written to."""
    step = values.in_class(kind, "__next__")
    is_hidden = step is not values.MISSING and not is_followed(step)
    return is_hidden and not issubclass(kind, io.IOBase)


def is_generator(kind: type) -> bool:
    """Whether it draws random numbers in this process."""
    return issubclass(kind, random.Random | np.random.Generator | np.random.RandomState)


# Two more readers.


def position(owner: Any, _: None = None) -> None:
    """Where an iterator or the like stands, which cannot be seen."""


def state(generator: Any, _: None = None) -> object:
    if isinstance(generator, random.Random):
        return object() if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)))
    return pickle.dumps(generator.get_state(legacy=False))


def shared_state() -> bytes:
    """That of the generator which libraries draw from when they are given none."""
    return pickle.dumps(np.random.get_state(legacy=False))
