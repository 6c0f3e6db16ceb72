"""Spread tensors beside dask.array, scikit-learn on two workers, and the client's cost of a piece.

Every worker has one thread. A run is timed from inputs that are on the workers to results that are
finished there. A figure is the median of its rounds, after one that warms up and is checked. Only
one cluster is up at a time, since an idle Dask keeps using the processor.
"""

import argparse
import os
import statistics
import time

import numpy as np

import afield as af
import report
import spread_estimators as estimators
from spread_programs import WORKLOADS

LEAST_SPEED_ON_TWO_WORKERS = 1.4
MOST_COST_OF_A_PIECE = 2
CLIENT_OPS = {"elementwise": lambda x: x + x, "sum": lambda x: x.sum()}
PIECE_LENGTH, OPS_IN_A_ROUND = 32, 32_000
# The programs that queue their work without a read.
CANCELLED, CALLS_BEFORE_A_CANCEL, MOST_CANCEL_MS = ("stencil", "svd", "fft", "matmul"), 2, 100


def verdict(ratio, least=None, most=None):
    is_met = ratio >= least if least else ratio <= most
    return {
        "target": f"at least {least:g}" if least else f"at most {most:g}",
        "verdict": "met" if is_met else "MISSED",
    }


def show(title, rows):
    if rows:
        print(report.table(title, rows, cell), flush=True)


def cell(value):
    return value if isinstance(value, str) else report.number(value)


def median_s(run, workload, expected, rounds):
    """`run` gives its seconds and its results."""
    for result, wanted in zip(run()[1], expected, strict=True):
        found = result.numpy() if isinstance(result, af.Tensor) else np.asarray(result)
        found, wanted = workload.comparable(found), workload.comparable(wanted)
        assert found.shape == wanted.shape and found.dtype == wanted.dtype, workload.label
        # Sums may add up in another order.
        assert abs(found - wanted).max() <= 1e-8 * abs(wanted).max(), f"{workload.label} differs"
    del result
    return statistics.median(run()[0] for _ in range(rounds * workload.calls))


def on_afield(workload, inputs, expected, rounds):
    with af.connect(workers=2, threads=1, spread=True) as ctx:
        group = ctx.group
        if workload.spread_above is not None:
            group = af.DeviceGroup(ctx.devices, spread_above=workload.spread_above)
        placed = [af.asarray(x, device=group) for x in inputs]

        def run():
            # The stencil writes to its input.
            fresh = [x.copy() for x in placed]
            ctx.sync()
            started = time.perf_counter()
            results = workload.program(af, *fresh)
            ctx.sync()
            return time.perf_counter() - started, results

        return median_s(run, workload, expected, rounds)


def against_dask(name, options):
    """A row for each way in which the workload is written for Dask."""
    # Only here, so that the other tables need no Dask.
    import spread_dask

    workload, rows = WORKLOADS[name], {}
    inputs = workload.inputs(options.scale)
    expected = workload.program(np, *(x.copy() for x in inputs))
    ours_s = on_afield(workload, inputs, expected, options.rounds)
    for rival in spread_dask.RIVALS[name]:
        times_s = {}
        for chunking in rival.chunkings:
            chunks = ", ".join(" x ".join(map(str, counts)) for counts in chunking)
            with spread_dask.cluster() as client:
                run = spread_dask.runner(client, rival.program, inputs, chunking)
                times_s[chunks] = median_s(run, workload, expected, options.rounds)
        best = min(times_s, key=times_s.get)
        speed = times_s[best] / ours_s
        rows[workload.label + rival.remark] = {
            "afield, ms": 1000 * ours_s,
            "Dask, ms": 1000 * times_s[best],
            "its chunks": best,
            "speed over Dask's": speed,
        } | verdict(speed, least=workload.least_speed)
    return rows


def fitted(fit, data, workers, rounds):
    """The seconds that a fit takes, the client's CPU time as a share of them, and its result."""
    with af.connect(workers=workers, threads=1, spread=workers > 1) as ctx, af.forbid_gathers():
        placed, times = [af.asarray(x) for x in data], []
        for _ in range(1 + rounds):
            ctx.sync()
            started, cpu_started = time.perf_counter(), time.process_time()
            learned = np.array(fit(*placed))
            ctx.sync()
            seconds = time.perf_counter() - started
            times.append((seconds, (time.process_time() - cpu_started) / seconds))
    return *map(statistics.median, zip(*times[1:], strict=True)), learned


def against_one_worker(name, options):
    fit, data = estimators.FITS[name], estimators.problem(options.scale)
    with estimators.dispatching():
        one_s, one_busy, expected = fitted(fit, data, 1, options.rounds)
        two_s, two_busy, learned = fitted(fit, data, 2, options.rounds)
    np.testing.assert_allclose(learned, expected, atol=1e-6, err_msg=name)
    return {
        "one, ms": 1000 * one_s,
        "two, ms": 1000 * two_s,
        "client busy, one": f"{one_busy:.0%}",
        "client busy, two": f"{two_busy:.0%}",
        "speed over one": one_s / two_s,
    } | verdict(one_s / two_s, least=LEAST_SPEED_ON_TWO_WORKERS)


def client_us(ctx, op, operands, repeats):
    """The CPU time of all the client's threads, which also send the ops and free their results."""
    ctx.sync()
    started = time.process_time()
    for x in operands * repeats:
        op(x)
    ctx.sync()
    return 1e6 * (time.process_time() - started)


def client_costs(options):
    rows, count = {}, options.workers
    repeats = max(round(OPS_IN_A_ROUND * options.scale / count), 1)
    with af.connect(workers=count, threads=1) as ctx:
        values = np.arange(float(PIECE_LENGTH * count))
        whole = af.asarray(values[:PIECE_LENGTH], device=ctx.devices[0])
        spread = af.asarray(values, device=af.DeviceGroup(ctx.devices, spread_above=0))
        assert len(spread.pieces) == count
        # Each has an op for each piece. The second shows the cost of feeding many streams.
        sides = [whole] * count, list(spread.pieces), [spread]
        for name, op in CLIENT_OPS.items():
            np.testing.assert_array_equal(np.asarray(op(spread)), op(values))
            times = [
                [client_us(ctx, op, operands, repeats) / (repeats * count) for operands in sides]
                for _ in range(1 + options.rounds)
            ]
            ordinary, looped, piece = map(statistics.median, zip(*times[1:], strict=True))
            rows[name] = {
                "an ordinary op, µs": ordinary,
                "in a loop over the pieces, µs": looped,
                "a piece of a spread op, µs": piece,
                "over an ordinary op": piece / ordinary,
            }
            # A sum also moves and combines its pieces' results.
            if name == "elementwise":
                rows[name] |= verdict(piece / ordinary, most=MOST_COST_OF_A_PIECE)
    return rows


def cancels(options):
    """From a cancel amid the work until every worker has answered a small op."""
    rows = {}
    with af.connect(workers=2, threads=1, spread=True) as ctx:
        for name in CANCELLED:
            workload, times_ms = WORKLOADS[name], []
            inputs = [af.asarray(x) for x in workload.inputs(options.scale)]
            for turn in range(2 * options.rounds):
                fresh = [x.copy().wait() for x in inputs]
                with af.CancellationManager() as manager:
                    for _ in range(CALLS_BEFORE_A_CANCEL):
                        workload.program(af, *fresh)
                time.sleep(0.03 + 0.017 * turn)
                started = time.perf_counter()
                manager.cancel()
                for answer in [af.zeros(1, device=device) for device in ctx.devices]:
                    answer.wait()
                times_ms.append(1000 * (time.perf_counter() - started))
            rows[workload.label] = {
                "median, ms": statistics.median(times_ms),
                "worst, ms": max(times_ms),
            } | verdict(max(times_ms), most=MOST_CANCEL_MS)
    return rows


def parse_options():
    names = [*WORKLOADS, *estimators.FITS, "cancel", "client"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=names, default=names, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--rounds", type=int, default=3, help="after the one that warms up")
    parser.add_argument("--scale", type=float, default=1, help="below 1, shrinks every workload")
    parser.add_argument("--workers", type=int, default=32, help="for the workload `client`")
    options = parser.parse_args()
    if options.rounds < 1 or options.workers < 2 or not 0.001 <= options.scale <= 1:
        parser.error("--rounds is at least 1, --workers at least 2, and --scale from 0.001 to 1")
    return options


def main():
    options = parse_options()
    # These would replace the private clusters that are to be measured, or change them.
    for variable in ("AFIELD_ADDRESS", "AFIELD_RAY", "AFIELD_SPREAD"):
        os.environ.pop(variable, None)
    setting = f"median of {options.rounds} round(s)"
    if options.scale < 1:
        setting += f", at {options.scale:g} of the size"
    rows = {}
    for name in WORKLOADS:
        if name in options.workloads:
            rows |= against_dask(name, options)
    show(f"Two one-thread workers on each side, {setting}", rows)
    fits = [name for name in estimators.FITS if name in options.workloads]
    rows = {name: against_one_worker(name, options) for name in fits}
    size = f"{estimators.ROWS:,} x {estimators.COLUMNS}"
    show(f"Fits of {size} on one and on two one-thread workers, {setting}", rows)
    if "cancel" in options.workloads:
        show("From a cancel until both workers answer", cancels(options))
    if "client" in options.workloads:
        show(
            f"The client's CPU time with {options.workers} workers, {setting}",
            client_costs(options),
        )


if __name__ == "__main__":
    main()
