"""What one small statement costs in a loop, up to `ctx.sync()`, beside local NumPy.

The two take turns, and a figure is the median of the rounds.
"""

import argparse
import itertools
import statistics
import time

import numpy as np

import afield as af
import report

# `a`, `b` and the NumPy array `local` have 32 float64, and `m` and `u` have 32 x 32.
STATEMENTS = [
    "c = a + b",
    "a *= 1.0",
    "c = a.sum()",
    "c = m[i]",
    "c = m[1:-1, 2:]",
    "c = m[i, 3]",
    "m[i, 3] = 0.5",
    "m[i, 1:] = a[1:]",
    "u[1:-1, 1:-1] = 0.2 * (m[1:-1, 1:-1] + m[2:, 1:-1] + m[:-2, 1:-1]"
    " + m[1:-1, 2:] + m[1:-1, :-2])",
    "m[i, 0] = m[i, :i] @ m[:i, 0] * 0.01",
    "c = a + local",
]
MOST_TIMES = 9
# `i` is either one length throughout, or a new one at each step. `x` and `y` are long enough.
WITH_LENGTHS = ["c = x[:i] @ y[:i]", "c = (x[:i] * y[:i]).sum()", "x[:i] += 0.5 * y[:i]"]
MOST_FOR_NEW_LENGTHS = 2
LOOP = """
def loop(steps, a, b, m, u, local, x, y):
    for i in steps:
        {}
"""


def compiled(statement):
    """Each call gives new code, of which afield has seen no line."""
    names = {}
    exec(LOOP.format(statement), names)
    return names["loop"]


def operands(xp, longest):
    rng = np.random.default_rng(0)
    shapes = {"a": 32, "b": 32, "m": (32, 32), "u": (32, 32), "x": longest, "y": longest}
    arrays = {name: xp.asarray(rng.uniform(0.5, 1, shape)) for name, shape in shapes.items()}
    return {**arrays, "local": rng.random(32)}


def timed_us(loop, steps, given, finish):
    finish()
    started = time.perf_counter()
    loop(steps, **given)
    finish()
    return (time.perf_counter() - started) / len(steps) * 1e6


def row(ours_us, theirs_us, names):
    ratio = statistics.median(
        ours / theirs for ours, theirs in zip(ours_us, theirs_us, strict=True)
    )
    figures = statistics.median(ours_us), statistics.median(theirs_us), ratio
    return dict(zip((*names, "ratio"), figures, strict=True))


def against_numpy(ctx, statement, count, rounds):
    steps = list(itertools.islice(itertools.cycle(range(1, 32)), count))
    loop, remote, local = compiled(statement), operands(af, 1), operands(np, 1)
    turns = [
        (timed_us(loop, steps, remote, ctx.sync), timed_us(loop, steps, local, tuple))
        for _ in range(1 + rounds)
    ]
    for name, expected in local.items():
        np.testing.assert_allclose(remote[name], expected)
    return row(*zip(*turns[1:], strict=True), ("afield, µs", "NumPy, µs"))


def with_new_lengths(statement, count, rounds):
    """Each round has a context of its own, since a second pass would have met the lengths."""
    turns = []
    for _ in range(rounds):
        with af.connect() as ctx:
            given = operands(af, count + 2)
            timed_us(compiled(statement), [count // 2] * count, given, ctx.sync)
            both = range(2, count + 2), [count // 2] * count
            turns.append([timed_us(compiled(statement), each, given, ctx.sync) for each in both])
    return row(*zip(*turns, strict=True), ("new, µs", "fixed, µs"))


def verdict(ratio, most):
    return f"{report.number(ratio)}, target {most}: {'met' if ratio <= most else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--lengths", type=int, default=5000, help="how many new lengths")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(options.steps, options.lengths, options.rounds) < 1:
        parser.error("--steps, --lengths and --rounds must be at least 1")

    with af.connect() as ctx:
        rows = {
            each: against_numpy(ctx, each, options.steps, options.rounds) for each in STATEMENTS
        }
    print(report.table("A statement in a loop", rows, report.number))
    mean = statistics.geometric_mean(each["ratio"] for each in rows.values())
    print(f"\nGeometric mean: {verdict(mean, MOST_TIMES)}")

    rows = {each: with_new_lengths(each, options.lengths, options.rounds) for each in WITH_LENGTHS}
    print(report.table("With a new length at each step", rows, report.number))
    worst = max(each["ratio"] for each in rows.values())
    print(f"\nThe worst: {verdict(worst, MOST_FOR_NEW_LENGTHS)}")


if __name__ == "__main__":
    main()
