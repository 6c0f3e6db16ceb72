"""No value leaves a tape unasked: not by an implicit read, and not through another thread."""

import asyncio
import contextvars
import math
import pickle
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
from differential.snippets import lines

NAMES = {"af": af, "math": math, "np": np, "pickle": pickle, "struct": struct}


def running(code, **names):
    def fn(x):
        exec(code, NAMES | names | {"x": x, "a": np.zeros(2)})
        return x * x

    return fn


def elsewhere(fn, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *arguments).result()


@lines("""
float(x)
complex(x * 1j)
math.exp(x * 2)
math.fsum([x, x])
struct.pack("d", x)
a[0] = x
a[:] = x
a[:] = [x, 1]
a.flat[0] = x
a.fill(x)
a += x
np.float32(x)
np.asarray(x)
np.array([[1, x]])
np.full(2, x)
np.fromiter([x], float)
np.emath.sqrt(x)
np.vectorize(abs)(x)
np.from_dlpack(x)
pickle.dumps({"x": [x]})
af.nan_to_num(a, nan=x)
b = af.zeros(2); b[0] = x; float(b[0])
""")
@pytest.mark.parametrize("source", [float, af.Variable])
def test_an_implicit_read_of_a_followed_tensor_raises(ctx, code, source):
    with pytest.raises(af.GradientError, match=r"\.item\(\)"):
        af.grad(running(code))(source(3.0))


@lines("""
x.item(), x.numpy(), x.tolist(), x.tobytes(), (x * af.ones(2)).item(1)
str(x), repr(x), f"{x:.2f}", "%.2f" % x, "%g %d" % (x, x), str(x * af.ones(2000))
bool(x), x > 0 or 1, int(x), round(x), 3 in x[None], float(x > 0), np.asarray(x.argmax())
float(af.stop_gradient(x)), np.asarray(af.stop_gradient(x) * 2), np.asarray(af.ones_like(x))
b = af.zeros(2); b[0] = x; float(af.stop_gradient(b).sum())
np.shape(x), np.ndim(x), np.result_type(x, 1), float(af.ones(2).sum())
af.save(path, {"x": x})
""")
def test_a_read_that_is_asked_for_or_loses_nothing_stays(ctx, code, tmp_path):
    assert af.grad(running(code, path=tmp_path / "x"))(3.0).item() == 6


def test_reads_are_free_after_the_block(ctx):
    w = af.Variable(3.0)
    with af.GradientTape() as tape:
        loss = w * w
    assert (float(loss), float(w), elsewhere(lambda: float(loss * 2))) == (9, 3, 18)
    assert float(tape.gradient(loss, w)) == 6


def test_a_read_in_an_inner_gradient_is_refused_for_the_outer_tape(ctx):
    with pytest.raises(af.GradientError):
        af.grad(lambda x: af.grad(lambda y: y * float(x))(1.0))(3.0)


def test_a_custom_gradient_may_read_its_arguments_but_only_for_a_first_derivative(ctx):
    @af.custom_gradient
    def exp(x):
        y = af.asarray(math.exp(x))
        return y, lambda g: g * y

    assert af.grad(exp)(1.0).item() == math.e
    with pytest.raises(af.GradientError):
        af.grad(af.grad(exp))(1.0)
    with pytest.raises(af.GradientError, match="not among its positional arguments"):
        af.grad(lambda w: af.custom_gradient(lambda x: (x * float(w), lambda g: g))(2.0))(3.0)


@lines("""
x * 2
x[None]
af.unique(x)
x.to_device(other)
af.zeros(2)[0] = x
af.function(af.sin)(x)
af.py_function(np.sin)(x)
af.grad(af.sin)(x)
float(x)
np.asarray(x)
""")
def test_another_thread_cannot_compute_with_a_followed_tensor(ctx, code):
    def use(x):
        exec(code, NAMES | {"x": x, "other": ctx.devices[1]})

    with pytest.raises(af.GradientError):
        af.grad(lambda x: elsewhere(use, x))(3.0)
    x = af.asarray(3.0)
    with af.GradientTape() as tape:
        tape.watch(x)
        with pytest.raises(af.GradientError):
            elsewhere(use, x * 1)
        with pytest.raises(af.GradientError, match="another thread"):
            elsewhere(af.square, x)


def test_another_thread_may_look_at_a_followed_tensor(ctx):
    def look(y):
        assert (y > 0).all() and y.item(1) == 3 and str(y).startswith("[3. 3.")
        return af.stop_gradient(y)[0] * 2

    assert af.grad(lambda x: x * elsewhere(look, x * af.ones(2000)))(3.0).item() == 6


def written(w):
    buffer = af.zeros(2)
    buffer[:1] = w * 2
    return buffer


@pytest.mark.parametrize("compute", [af.square, written, lambda w: af.function(lambda: w * w)()])
def test_what_another_thread_made_of_a_variable_passes_no_gradient(ctx, compute):
    w = af.Variable(3.0)
    with af.GradientTape(persistent=True) as tape:
        made = elsewhere(compute, w)
        loss, constant = made.sum(), w * af.stop_gradient(made).sum()
        with pytest.raises(af.GradientError):
            float(loss)
    for target in (made, loss):
        with pytest.raises(af.GradientError, match="another thread"):
            tape.gradient(target, w)
    assert tape.gradient(constant, w).item() == loss.item()


def test_a_thread_evaluates_with_variables_while_another_trains(ctx):
    w = af.Variable([3.0])
    model = af.function(lambda: w * w)

    def evaluate():
        total = af.zeros(1)
        total += w * 2 + model()
        return float(total[0]), np.asarray(w).tolist()

    with af.GradientTape() as tape:
        tape.watch(w)
        loss = model()
        assert elsewhere(evaluate) == (15, [3])
    assert tape.gradient(loss, w).item() == 6


def test_threads_have_their_own_tapes_over_shared_variables_and_inputs(ctx):
    w, x = af.Variable(3.0), af.asarray(2.0)

    def differentiate():
        with af.GradientTape() as tape:
            tape.watch(x)
            y = w * x * x
        slopes = [*tape.gradient(y, [w, x]), af.grad(af.square)(x)]
        return [float(each - 0 * x) for each in slopes]

    with af.GradientTape() as tape:
        tape.watch(x)
        y = w * x
        assert elsewhere(differentiate) == [4, 12, 4]
    assert [float(each) for each in tape.gradient(y, [w, x])] == [2, 3]


def test_threads_train_side_by_side(ctx):
    w, x, start = af.Variable(3.0), af.asarray(2.0), threading.Barrier(3)

    def train(_):
        start.wait()
        found = set()
        for _ in range(30):
            with af.GradientTape() as tape:
                tape.watch(x)
                y = w * x * x
            found.add(tuple(map(float, tape.gradient(y, [w, x]))))
        return found

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, range(3))) == [{(4, 12)}] * 3


def test_a_thread_that_joins_the_block_is_recorded(ctx):
    def fn(x):
        return elsewhere(contextvars.copy_context().run, af.square, x)

    assert af.grad(fn)(3.0).item() == 6


def test_a_task_is_recorded_if_the_block_started_it_and_refused_if_not(ctx):
    async def squared(given):
        return af.square(await given)

    async def read(given):
        return float(await given)

    async def main():
        x, given, later = af.asarray(3.0), asyncio.Future(), asyncio.Future()
        earlier = asyncio.create_task(squared(given))
        with af.GradientTape() as tape:
            tape.watch(x)
            given.set_result(x * 1)
            y = await asyncio.create_task(squared(given))
            with pytest.raises(af.GradientError, match="task"):
                await earlier
            logging = asyncio.create_task(read(later))
        later.set_result(y)
        return await logging, tape.gradient(y, x).item()

    assert asyncio.run(main()) == (9, 6)
