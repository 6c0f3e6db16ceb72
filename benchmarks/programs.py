"""Whole programs on a private cluster, beside the same source on local NumPy.

A run is timed from inputs that are in place to a result that is finished. The two sides take turns,
and each one's figure is its median. afield's first run, with nothing cached, is shown apart.
"""

import argparse
import os
import statistics
import time

import numpy as np

import afield as af
import report
from programs_kernels import PROGRAMS

# The most time that afield may take, in NumPy's: the geometric mean, and the worst.
TARGETS = {"small": (3, 35), "large": (0.85, 2)}
# After a product, BLAS's threads spin for a while, on the cores that the other side needs next.
SETTLE_S = 0.15


def run(kernel, xp, inputs, finish, settle_s):
    """The seconds that it took, and its results as NumPy arrays."""
    inputs = [xp.asarray(x, copy=True) if isinstance(x, np.ndarray) else x for x in inputs]
    finish()
    time.sleep(settle_s)
    started = time.perf_counter()
    returned = kernel(xp, *inputs)
    finish()
    seconds = time.perf_counter() - started
    return seconds, [np.array(x) for x in (returned if type(returned) is tuple else [returned])]


def compare(context, kernel, inputs, options):
    local_s, remote_s = [], []
    for _ in range(1 + options.rounds):
        seconds, expected = run(kernel, np, inputs, lambda: None, options.settle)
        local_s.append(seconds)
        seconds, results = run(kernel, af, inputs, context.sync, options.settle)
        remote_s.append(seconds)
        for result, wanted in zip(results, expected, strict=True):
            assert np.isfinite(wanted).all(), f"{kernel.__name__} diverges"
            # Products may add up in another order.
            np.testing.assert_allclose(
                result, wanted, rtol=1e-7, atol=1e-10, strict=True, err_msg=kernel.__name__
            )
    local, remote = statistics.median(local_s[1:]), statistics.median(remote_s[1:])
    return {
        "NumPy, ms": 1000 * local,
        "afield, ms": 1000 * remote,
        "ratio": remote / local,
        "first run's ratio": remote_s[0] / local,
    }


def verdicts(rows, size):
    ratios = {name: row["ratio"] for name, row in rows.items()}
    worst = max(ratios, key=ratios.get)
    measured = {
        "geometric mean": statistics.geometric_mean(ratios.values()),
        f"the worst, {worst}": ratios[worst],
    }
    return {
        name: {
            "measured": f"{report.number(ratio)}x the time",
            "target": f"at most {most:g}",
            "verdict": "met" if ratio <= most else "MISSED",
        }
        for (name, ratio), most in zip(measured.items(), TARGETS[size], strict=True)
    }


def main():
    programs = {program.kernel.__name__: program for program in PROGRAMS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=programs, default=programs, metavar="NAME")
    parser.add_argument("--sizes", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--rounds", type=int, default=3, help="after the first run")
    parser.add_argument("--settle", type=float, default=SETTLE_S, help="seconds before each run")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ.pop("AFIELD_ADDRESS", None)
    with af.connect() as context:
        for size in options.sizes:
            rows = {
                name: compare(context, programs[name].kernel, make_inputs(), options)
                for name in options.kernels
                if (make_inputs := getattr(programs[name], size))
            }
            if rows:
                title = f"{size.capitalize()} inputs, median of {options.rounds} round(s)"
                print(report.table(title, rows, report.number))
                print(report.table("Must reach", verdicts(rows, size), str), flush=True)


if __name__ == "__main__":
    main()
