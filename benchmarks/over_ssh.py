"""afield over SSH, beside plain `ssh`, on a line with a round trip of 20 ms.

Usage: make bench-ssh
It needs OpenSSH's server. The line's two ends and its proxy all share this machine's cores.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import afield as af
import report
from daemons import AFIELD, Daemons
from distance import chain, reached
from sshd import ADDRESS, Box
from workloads import SCALE

ROUND_TRIP_S = 0.020
BULK_BYTES = int(256 * 2**20 * SCALE)
# Each prints the seconds from the call of `connect` to the first value, in a new process.
START = f"""
import time, afield as af
began = time.perf_counter()
af.connect({ADDRESS!r})
assert af.ones(1).item() == 1
print(time.perf_counter() - began)
"""
SCRIPTS = {
    "an empty script": "",
    "a loop of 100 reads": """
import afield.numpy as np
x = np.ones(1000)
for _ in range(100):
    x = x / 2
    if x.sum() < 0:
        break
""",
    "300 steps of a stencil": f"""
import afield.numpy as np
u = np.zeros((2000, 2000))
u[0] = 1
for _ in range({int(300 * SCALE)}):
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
print(u.sum())
""",
}


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(*words, **options):
    quiet = {"stdout": subprocess.DEVNULL, "check": True} | options
    return lambda: subprocess.run(list(map(str, words)), **quiet)


def start_seconds():
    return float(command(sys.executable, "-c", START, stdout=subprocess.PIPE)().stdout)


def side_by_side(rounds, ours, theirs):
    """Medians of measurements that take turns, so that noise meets both."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    ours_s, theirs_s = map(statistics.median, zip(*pairs, strict=True))
    return {
        "afield": ours_s,
        "peer": theirs_s,
        "more": ours_s - theirs_s,
        "rate": theirs_s / ours_s,
    }


def starts(rounds):
    def cold():
        command(*AFIELD, "down", "--address", ADDRESS)()
        return start_seconds()

    def true():
        return seconds(command("ssh", "box", "true"))

    yield "a cold start; ssh true", side_by_side(rounds, cold, true)
    yield "a warm start; ssh true", side_by_side(rounds, start_seconds, true)


def ops(rounds, box, far_port, near_port):
    contexts = []
    for port in (far_port, near_port):
        box.configure(port=port)
        contexts.append(af.connect(ADDRESS))
    box.configure(port=far_port)

    def on(context):
        with af.device(context.devices[0]):
            return seconds(chain)

    far, near = contexts
    yield "the first 10,000 ops; no delay", side_by_side(1, lambda: on(far), lambda: on(near))
    yield "10,000 ops; no delay", side_by_side(5 * rounds, lambda: on(far), lambda: on(near))
    for context in contexts:
        context.close()


def bulk(rounds, box):
    """`cat` is timed on a session that is open, as afield is."""
    values = np.random.default_rng(0).integers(256, size=BULK_BYTES, dtype=np.uint8)
    values.tofile(box.home / "bulk")
    loop = (
        f"while read way; do if [ $way = up ]; then head -c {BULK_BYTES} > /dev/null; "
        "else cat bulk; fi; echo; done"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with af.connect(ADDRESS), subprocess.Popen(["ssh", "box", f"cd; {loop}"], **pipes) as ssh:

        def cat(way, data, answer_bytes):
            ssh.stdin.write(way)
            ssh.stdin.write(data)
            ssh.stdin.flush()
            assert len(ssh.stdout.read(answer_bytes + 1)) == answer_bytes + 1

        held = af.asarray(values).wait()
        cat(b"down\n", b"", BULK_BYTES)
        pairs = {
            "a put": (lambda: af.asarray(values).wait(), lambda: cat(b"up\n", values, 0)),
            "a get": (held.numpy, lambda: cat(b"down\n", b"", BULK_BYTES)),
        }
        for name, works in pairs.items():
            timed = [lambda work=work: seconds(work) for work in works]
            yield f"{name} of {BULK_BYTES >> 20} MiB; cat", side_by_side(rounds, *timed)


def scripts(rounds, box):
    """By hand, the script is there already, and uses the same warm cluster."""
    record = next(box.home.glob(".local/state/afield/*/cluster.json")).read_text()
    address = json.loads(record)["address"]
    for name, source in SCRIPTS.items():
        (script := box.home / "script.py").write_text(source)
        by_hand = f"AFIELD_ADDRESS={address} python {shlex.quote(str(script))}"
        works = (
            command(*AFIELD, "run", "--address", ADDRESS, script),
            command("ssh", "box", by_hand),
        )
        timed = [lambda work=work: seconds(work) for work in works]
        yield f"{name}; by hand", side_by_side(rounds, *timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore", af.PerformanceWarning)
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        daemons.shows_logs = False
        box = daemons.enter_context(Box(daemons))
        os.environ.update(box.env)
        far, near = (
            daemons.enter_context(reached(f"127.0.0.1:{box.port}", delay_s)).partition(":")[2]
            for delay_s in (ROUND_TRIP_S, 0)
        )
        box.configure(port=far)
        parts = starts(rounds), ops(rounds, box, far, near), bulk(rounds, box), scripts(rounds, box)
        rows = {line: figures for part in parts for line, figures in part}
    print(report.table("Seconds: afield; its peer", rows, report.number))


if __name__ == "__main__":
    main()
