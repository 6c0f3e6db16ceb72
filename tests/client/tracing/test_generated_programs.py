"""Seeded programs of ops, views, writes and assignments, run in ways that have to agree."""

import contextlib
import gc
import os
import random

import numpy as np
import pytest

import afield as af

SEEDS = range(int(os.environ.get("AFIELD_TEST_PROGRAMS", "24")))
MAKERS = [
    "xp.tanh({a})",
    "{a} * {b}",
    "{a} - 2 * {b}",
    "{a} @ {b} / 2",
    "{a} / (2 + {b} * {b})",
    "{a}.T",
    "{a}[::-1]",
    "{a}.reshape(4).reshape(2, 2)",
    "{a}[[1, 1]]",
    "{a}.copy()",
    "xp.ones((2, 2))",
    "xp.where({a} > 0.123, {a}, {b})",
    "moved({a})",
    "sine({a})",
]
WRITERS = [
    "{a} += {b}",
    "{a} -= 0.25",
    "{a} *= 0.5",
    "{a} *= {b}",
    "{a} /= 2 + {b} * {b}",
    "{a}[0] = {b}[1]",
    "{a}[:, 1] = 0.75",
    "{a}[[1]] += {b}[0]",
]
STATEFUL = [
    "v.assign({a})",
    "v.assign_add({a})",
    "v.assign_sub(0.5)",
    "v[0] = {a}[1]",
    "{new} = v * {a}",
    "{new} = v.value",
]
DRAWS = ["{new} = rng.normal({a})"]
# `rows` and `columns` may be out of range.
FALLIBLE = ["{new} = {a}[rows]", "{new} = {a}[:, columns]", "{a}[rows] = {b}", "v[columns] += {a}"]
CONSTANTS = [
    "{new} = {a} * (xp.ones(()) / 4)",
    "{new} = xp.broadcast_to(xp.ones(()), (2, 2)) + {a}",
]


class LocalVariable(np.ndarray):
    value = property(np.array)
    assign_add, assign_sub = np.ndarray.__iadd__, np.ndarray.__isub__

    def assign(self, value):
        self[...] = value


@af.custom_gradient
def sine(x):
    slope = af.cos(x)
    return af.sin(x), lambda gradient: gradient.__imul__(slope)


def source_of(seed, statements):
    choose, names, lines = random.Random(seed), ["x", "y", "outer"], []
    for step in range(choose.randint(3, 9)):
        line = choose.choice([f"{{new}} = {maker}" for maker in MAKERS] + statements)
        a, b = choose.choices(names, range(1, len(names) + 1), k=2)
        lines.append(line.format(a=a, b=b, new=f"t{step}"))
        names += [f"t{step}"] * line.startswith("{new}")
    return "\n    ".join(
        ["def program(x, y):", "global outer", *lines, f"return {', '.join(names[-3:])}"]
    )


def compiled(source, **names):
    exec(source, names)
    return names["program"]


def remote(source, start, moved=af.Tensor.copy, **more):
    x, y, outer, v = *map(af.asarray, start[:3]), af.Variable(start[3])
    return compiled(source, xp=af, outer=outer, v=v, moved=moved, sine=sine, **more), x, y, outer, v


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_does_the_same_eagerly_and_traced(ctx, seed):
    source = source_of(seed, WRITERS + STATEFUL + DRAWS)
    start = np.random.default_rng(seed).uniform(-1, 1, (4, 2, 2))

    def history(wrap):
        program, x, y, outer, v = remote(source, start, rng=af.random.default_rng(seed))
        program, seen = wrap(program), []
        for second in (y, x.T, outer, x):
            results = program(x, second)
            # This shows what each result shares its memory with.
            for result in results:
                result *= 0.5
            seen.append(af.stack([*results, x, y, outer, v]))
        return af.stack(seen).numpy()

    np.testing.assert_allclose(
        history(af.function), history(lambda fn: fn), 1e-9, 1e-12, err_msg=source
    )


def outcome_of(tensor):
    try:
        return tensor.tolist()
    except IndexError as error:
        return str(error).splitlines()[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_does_the_same_compiled_and_op_by_op_also_when_it_fails(client, seed, tmp_path):
    source = source_of(seed, WRITERS + STATEFUL + DRAWS + CONSTANTS + 4 * FALLIBLE)
    start = np.random.default_rng(seed).uniform(-1, 1, (4, 2, 2))

    def history(block):
        rows, columns, rng = af.arange(2), af.arange(2), af.random.default_rng(seed)
        program, x, y, outer, v = remote(source, start, rng=rng, rows=rows, columns=columns)
        program, seen = af.function(program), []
        with block:
            for rows[0], columns[0] in [(0, 0), (9, 0), (1, 1), (0, 9), (9, 9), (0, 1)]:
                results = program(x, y)
                # A second read shows what is left once the failure has been raised.
                seen += map(outcome_of, 2 * [x, y, outer, v, *results])
        return seen

    # A profile has a span for each op, so the worker interprets them.
    compiled, interpreted = map(
        history, [contextlib.nullcontext(), af.profile(tmp_path / "p.json")]
    )
    assert compiled == interpreted, source
    gc.collect()
    assert client.stats().live_tensors == 0


@pytest.mark.parametrize("way", ["eager", "call on a tape", "tape in a call"])
def test_a_gradient_is_that_of_finite_differences_or_is_refused(ctx, way):
    def elsewhere(x):
        return x.to_device(ctx.devices[x.device is ctx.devices[0]])

    answered = 0
    for seed in SEEDS:
        source = source_of(seed, WRITERS[seed % 2 :: 2] + STATEFUL[seed % 3 :])
        start, weights = np.random.default_rng(seed).uniform(-1, 1, (2, 4, 2, 2))
        is_aliased = seed % 4 == 0
        program, x, y, outer, _ = remote(
            source, start, elsewhere if way == "eager" else af.Tensor.copy
        )
        if way == "call on a tape":
            program = af.function(program)

        def taped(x, y, outer, program=program, weights=weights):
            with af.GradientTape() as tape:
                tape.watch(x)
                loss = af.sum(af.stack(program(x, y)) * weights[:3])
            return tape.gradient(loss, x, unconnected="zero")

        def local_loss(step, source=source, start=start, weights=weights, is_aliased=is_aliased):
            x, y, outer, v = start.copy()
            v = v.view(LocalVariable)
            local = compiled(source, xp=np, outer=outer, v=v, moved=np.copy, sine=np.sin)
            return np.sum(np.stack(local(x + step, outer.T if is_aliased else y)) * weights[:3])

        try:
            found = (af.function(taped) if way == "tape in a call" else taped)(
                x, outer.T if is_aliased else y, outer
            )
        except af.GradientError:
            continue
        answered += 1
        step = 1e-6 * weights[3]
        due = (local_loss(step) - local_loss(-step)) / 2e-6
        assert np.sum(found.numpy() * weights[3]) == pytest.approx(due, 1e-5, 1e-7), source
    assert answered > len(SEEDS) / 3
