"""Tells whether writes to a spread tensor were skipped on all of their pieces or on only some.

Each part of a write has a random share, and a write's shares add up to 0. So do those of all the
skipped parts, however many, unless some write has also run somewhere.
"""

import random

SHARE_MODULUS = 1 << 62
_draw = random.Random().getrandbits


def new_shares(parts: int) -> list[int]:
    shares = [_draw(62) for _ in range(parts - 1)]
    return [*shares, -sum(shares) % SHARE_MODULUS]
