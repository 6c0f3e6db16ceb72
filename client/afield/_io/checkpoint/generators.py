"""Saves and restores random generators as JSON: their state, and the seed that `spawn` uses."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afield._runtime.device import Device
from afield.random import Generator
from afield_core.ops.random import ALGORITHMS, is_sound

_MOST_POOL_WORDS = 1024


def is_generator(node: object) -> bool:
    return isinstance(node, Generator | np.random.Generator)


class SavedGenerator(NamedTuple):
    """A random generator's state and seed, in the JSON values that a checkpoint stores."""

    # "afield" or "numpy".
    library: str
    # NumPy's `bit_generator.state` and `seed_seq.state`.
    state: dict[str, Any]
    seed: dict[str, Any]

    @classmethod
    def of(cls, generator: Generator | np.random.Generator, where: str) -> SavedGenerator:
        is_ours = isinstance(generator, Generator)
        bits: Any = (
            generator._read_bits() if isinstance(generator, Generator) else generator.bit_generator
        )
        is_known = type(bits) in (getattr(np.random, name) for name in ALGORITHMS)
        if not (is_known and isinstance(bits.seed_seq, np.random.SeedSequence)):
            raise TypeError(
                f"a checkpoint cannot hold the generator at {where}. It holds those that "
                f"default_rng makes from a seed, or from a seeded {', '.join(ALGORITHMS)}."
            )
        plain = json.dumps(
            [bits.state, bits.seed_seq.state], default=lambda x: np.array(x).tolist()
        )
        return cls("afield" if is_ours else "numpy", *json.loads(plain))

    def bits(self) -> Any:
        """A new bit generator in this state. It raises if the record is damaged."""
        state, algorithm = self.state, self.state["bit_generator"]
        if not (
            # A file names one of these, and never a class to import.
            algorithm in {"afield": ["PCG64"], "numpy": ALGORITHMS}[self.library]
            and is_sound(state)
            # NumPy allocates by this without a check.
            and self.seed["pool_size"] <= _MOST_POOL_WORDS
        ):
            raise ValueError("no generator has such a state")
        bits = getattr(np.random, algorithm)(np.random.SeedSequence(**self.seed))
        bits.state = state
        return bits

    def new_generator(self, device: Device | None) -> Generator | np.random.Generator:
        if self.library == "numpy":
            return np.random.Generator(self.bits())
        generator = Generator(0, device=device)
        self.prepare(generator)()
        return generator

    def prepare(self, target: Generator | np.random.Generator) -> Callable[[], None]:
        """Do all that can fail, and give the step that puts `target` in this state."""
        bits = self.bits()
        if isinstance(target, Generator):
            return target._prepare_jump(bits)
        # Only the pickle protocol replaces a bit generator's seed along with its state.
        own: Any = target.bit_generator
        return lambda: own.__setstate__(bits.__getstate__())


def algorithm_of(generator: Generator | np.random.Generator) -> str:
    return "PCG64" if isinstance(generator, Generator) else type(generator.bit_generator).__name__
