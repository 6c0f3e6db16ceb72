"""The comparison's training step with the tape, eagerly and traced, beside hand-written ones."""

import argparse
import statistics
import sys

import numpy as np

import afield as af
import report
import targets
from catalogue import PEERS, SYSTEMS
from compare import commands_for, run_once
from workloads import median_seconds

RATE = np.float32(1e-4)
STEPS_BETWEEN_READS = 100
EAGER, TRACED = "tape, eager", "tape, af.function"
NUMPY, MONARCH = "NumPy, by hand", "monarch, by hand"
MOST_TRACED_TIME = 1.5
LEAST_EAGER_SPEED = 3


def arrays():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 64)), rng.normal(size=(64, 10))
    weights = rng.normal(size=(64, 128)) / 8, rng.normal(size=(128, 10)) / 11
    return [np.asarray(array, np.float32) for array in (x, y, *weights)]


def taped_step(x, y, w1, w2):
    with af.GradientTape() as tape:
        error = af.tanh(x @ w1) @ w2 - y
        loss = af.sum(error * error)
    for weights, gradient in zip((w1, w2), tape.gradient(loss, (w1, w2)), strict=True):
        weights.assign_sub(RATE / 2 * gradient)
    return loss


def microseconds(step, steps_between_reads, repeats):
    losses = []

    def action():
        for _ in range(steps_between_reads):
            loss = step()
        losses.append(float(loss))

    seconds = median_seconds(action, repeats, warmups=3)
    assert losses[-1] < losses[0]
    return 1e6 * seconds / steps_between_reads


def on_afield(*, is_traced):
    with af.connect(workers=2):
        x, y, w1, w2 = map(af.asarray, arrays())
        w1, w2 = af.Variable(w1), af.Variable(w2)
        if is_traced:
            step = af.function(lambda x, y: taped_step(x, y, w1, w2))
            return microseconds(lambda: step(x, y), STEPS_BETWEEN_READS, 40)
        return microseconds(lambda: taped_step(x, y, w1, w2), 1, 400)


def on_numpy():
    x, y, w1, w2 = arrays()

    def step():
        nonlocal w1, w2
        h = np.tanh(x @ w1)
        error = h @ w2 - y
        dh = (error @ w2.T) * (1 - h * h)
        w2 = w2 - RATE * (h.T @ error)
        w1 = w1 - RATE * (x.T @ dh)
        return np.sum(error * error)

    return microseconds(step, STEPS_BETWEEN_READS, 40)


def verdicts(medians):
    """A row for each target, from each way's microseconds."""
    speed = medians[MONARCH] / medians[EAGER] if MONARCH in medians else None
    time = medians[TRACED] / medians[NUMPY]
    return {
        TRACED: targets.row(NUMPY, time, "the time", most=MOST_TRACED_TIME),
        EAGER: targets.row(MONARCH, speed, "the speed", least=LEAST_EAGER_SPEED),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="*", choices=PEERS, default=["monarch", "torch", "ray"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers-python", default=sys.executable, help="a Python with the peers")
    parser.set_defaults(workloads=["train_step_us"], tensorflow_python=None)
    options = parser.parse_args()
    commands, skipped = commands_for(options)
    for name, reason in skipped.items():
        print(f"skipped {name}: {reason}")
    ways = {
        EAGER: lambda: on_afield(is_traced=False),
        TRACED: lambda: on_afield(is_traced=True),
        NUMPY: on_numpy,
    } | {
        f"{name}, by hand": lambda name=name: run_once(commands[name], SYSTEMS[name].switches)[
            "train_step_us"
        ]
        for name in commands
    }
    rounds = [{name: way() for name, way in ways.items()} for _ in range(options.rounds)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in ways}
    times = {name: {"µs": median} for name, median in medians.items()}
    print(report.table(f"A step, median of {options.rounds} round(s)", times, report.number))
    print(report.table("Targets", verdicts(medians), str))


if __name__ == "__main__":
    main()
