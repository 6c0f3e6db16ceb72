"""The workloads. Each ends by reading a value back and checking it, so queued work is paid for."""

import os
import statistics
import time

import numpy as np

import memory

# Shrinks every workload, for a quick check that it runs.
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
BULK_BYTES = int(256 * SCALE * 2**10) * 2**10
FLOATS = int(32_000_000 * SCALE)


def scaled(count):
    return max(10, int(count * SCALE))


def median_seconds(action, repeats, warmups=1):
    times = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmups:])


def roundtrip(system):
    x = system.put(np.zeros(4, np.float32), 0)
    one = system.put(np.ones(4, np.float32), 0)

    def action():
        assert system.get(system.op("add", x, one))[0] == 1

    return action


def roundtrip_us(system):
    """One small op, then read its result."""
    return 1e6 * median_seconds(roundtrip(system), scaled(system.small_ops // 10), warmups=30)


def chain_us_per_op(system):
    """Many dependent small ops, then one read."""
    one = system.put(np.ones(4, np.float32), 0)
    ops = scaled(system.small_ops)

    def action():
        x = one
        for _ in range(ops):
            x = system.op("add", x, one)
        assert system.get(x)[0] == ops + 1

    return 1e6 * median_seconds(action, 3) / ops


def train_step_us(system):
    """An op-by-op training step of a 64-128-10 network on 64 rows; the loss is read each step."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 64)), rng.normal(size=(64, 10))
    arrays = [x, y, rng.normal(size=(64, 128)) / 8, rng.normal(size=(128, 10)) / 11, 1e-4, 1.0]
    x, y, w1, w2, rate, one = (system.put(np.asarray(a, np.float32), 0) for a in arrays)
    op, losses = system.op, []

    def action():
        nonlocal w1, w2
        h = op("tanh", op("matmul", x, w1))
        error = op("subtract", op("matmul", h, w2), y)
        slope = op("subtract", one, op("multiply", h, h))
        dh = op("multiply", op("matmul", error, op("transpose", w2)), slope)
        w2 = op("subtract", w2, op("multiply", rate, op("matmul", op("transpose", h), error)))
        w1 = op("subtract", w1, op("multiply", rate, op("matmul", op("transpose", x), dh)))
        losses.append(float(system.get(op("sum", op("multiply", error, error)))))

    seconds = median_seconds(action, scaled(system.small_ops // 50), warmups=5)
    assert losses[-1] < losses[0]
    return 1e6 * seconds


def bulk():
    return np.arange(BULK_BYTES // 4, dtype=np.int32)


def _check_arrived(system, handle, array):
    assert int(system.get(system.op("last", handle))) == array[-1]


def _bulk_warmups(system):
    return getattr(system, "bulk_warmups", 1)


def put_gb_s(system):
    """256 MiB from the client to a worker."""
    array = bulk()
    seconds = median_seconds(
        lambda: _check_arrived(system, system.put(array, 0), array), 5, _bulk_warmups(system)
    )
    return BULK_BYTES / 1e9 / seconds


def _fresh_results_gb_s(system, action):
    """Time `action` on a new worker-side result each time, so that no cache can answer."""
    array, times = bulk(), []
    held = system.put(array, 0)
    for _ in range(_bulk_warmups(system) + 5):
        fresh = system.op("negative", held)
        _check_arrived(system, fresh, -array[-1:])
        start = time.perf_counter()
        action(fresh, -array[-1:])
        times.append(time.perf_counter() - start)
    return BULK_BYTES / 1e9 / statistics.median(times[-5:])


def get_gb_s(system):
    """256 MiB from a worker to the client, every page touched."""

    def action(handle, tail):
        value = system.get(handle)
        assert value[-1] == tail[-1] and value[::1024].min() < 0

    return _fresh_results_gb_s(system, action)


def copy_gb_s(system):
    """256 MiB from one worker to another."""
    return _fresh_results_gb_s(
        system, lambda handle, tail: _check_arrived(system, system.copy(handle, 1), tail)
    )


def _six_ops(system):
    a, b, c = (np.linspace(1, top, FLOATS, dtype=np.float32) for top in (2, 3, 4))
    a, b, c = (system.put(array, 0) for array in (a, b, c))
    op = system.op
    # Operands in shared memory count as the worker's growth when it first reads them.
    for operand in (a, b, c):
        assert system.get(op("sum", operand)) > FLOATS

    def action():
        t = op("multiply", a, b)
        t = op("add", t, c)
        t = op("multiply", t, a)
        t = op("subtract", t, b)
        t = op("multiply", t, c)
        t = op("add", t, a)
        _check_arrived(system, t, [((2 * 3 + 4) * 2 - 3) * 4 + 2])

    return action


def six_ops_ms(system):
    """Six arithmetic ops on 32 million float32, one statement each."""
    return 1e3 * median_seconds(_six_ops(system), 5)


def peak_mib(system):
    """How far each process grows in a put, a get and a copy of 256 MiB, and in the six ops.

    The array that arrives, or the result, is part of the growth. Everything stays held until the
    end, so that no step can reuse the memory of an earlier one.
    """
    array, peaks = bulk(), {}
    for worker in (0, 1):
        _check_arrived(system, system.copy(system.put(array[:4], 1 - worker), worker), array[:4])
    with memory.growth(peaks, "put"):
        held = system.put(array, 0)
        _check_arrived(system, held, array)
    with memory.growth(peaks, "get"):
        value = system.get(held)
        assert value[::1024].max() > 0
    with memory.growth(peaks, "copy"):
        copied = system.copy(held, 1)
        _check_arrived(system, copied, array)
    action = _six_ops(system)
    with memory.growth(peaks, "six_ops"):
        action()
    return peaks
