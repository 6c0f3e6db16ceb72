"""Compare afield with the peers that are installed, with bare grpcio and with local NumPy.

The systems take turns, in a fresh process for each round. A figure is the median of its rounds.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import report
import targets
from catalogue import OURS, OVER_GRPC, PEERS, RELAYS, SYSTEMS, WORKLOADS

HERE = Path(__file__).resolve().parent
RUN_TIMEOUT_S = 900
RIVALS = {
    "the best peer": dict.fromkeys(OURS, PEERS),
    "bare grpcio over the same hops": {
        "afield-direct-plain": ["grpc-direct"],
        "afield-relayed-plain": RELAYS,
    },
    "torch RPC over TCP": {name: ["torch-tcp"] for name in OVER_GRPC},
    "the same route without TLS": {
        f"afield-{route}-tls": [f"afield-{route}-plain"] for route in ("direct", "relayed")
    },
    "Ray": {name: ["ray"] for name in OURS},
    "process workers": {"afield-on-ray": ["afield"]},
    "local NumPy": {name: ["numpy"] for name in OURS},
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    names = {"nargs": "+", "metavar": "NAME"}
    parser.add_argument("--systems", choices=SYSTEMS, default=SYSTEMS, help="%(choices)s", **names)
    parser.add_argument(
        "--workloads",
        choices=WORKLOADS,
        help="%(choices)s; by default, each system runs those that it is compared on",
        **names,
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="below 1, shrinks every workload")
    parser.add_argument("--peers-python", default=sys.executable, help="a Python with the peers")
    parser.add_argument("--tensorflow-python", help="by default, the peers' Python")
    parser.add_argument(
        "--afield-ray-python", default=sys.executable, help="a Python with both afield and Ray"
    )
    parser.add_argument("--json", type=Path, help="write every round and the ratios here")
    options = parser.parse_args()
    if options.rounds < 1 or not 0.001 <= options.scale <= 1:
        parser.error("--rounds is at least 1, and --scale is from 0.001 to 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    for python in filter(
        None, [options.peers_python, options.tensorflow_python, options.afield_ray_python]
    ):
        if not succeeds([python, "-c", ""]):
            parser.error(f"{python} is not a Python that runs")
    return options


def succeeds(command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def can_import(python, package):
    return succeeds([*python, "-c", f"import importlib.util as u; assert u.find_spec({package!r})"])


def commands_for(options):
    """The command of each system that can run here, and the reason for each that cannot."""
    isolation = [HERE / "isolated"] if succeeds([HERE / "isolated", "true"]) else []
    commands, skipped = {}, {}
    for name in options.systems:
        system, python = SYSTEMS[name], sys.executable
        if system.package:
            own_python = options.tensorflow_python if system.package == "tensorflow" else None
            own_python = options.afield_ray_python if name in OURS else own_python
            python = own_python or options.peers_python
            if not can_import([python], system.package):
                skipped[name] = f"{python} has no {system.package}"
            elif not isolation:
                skipped[name] = "no network namespace with loopback alone can be made here"
        if name not in skipped:
            workloads = [w for w in WORKLOADS if w in (options.workloads or system.workloads)]
            commands[name] = [*isolation, python, HERE / system.script, system.adapter, *workloads]
    return commands, skipped


def run_once(command, switches=(), scale=1):
    """The figures of one run, or None if it failed."""
    # A cluster's address in the environment would replace the private one that is to be measured.
    env = {k: v for k, v in os.environ.items() if k not in ("AFIELD_ADDRESS", "RAY_ADDRESS")}
    env |= {switch: "0" for each in SYSTEMS.values() for switch in each.switches}
    env |= dict.fromkeys(switches, "1") | {"BENCH_SCALE": str(scale)}
    # The run has a session of its own, which only the `finally` below ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A file, since a peer's stray child would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(RUN_TIMEOUT_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    for line in output.splitlines():
        if line.startswith("FIGURES "):
            return json.loads(line.removeprefix("FIGURES "))
    print(f"{output[-3000:]}\nIt gave no figures; its status was {process.returncode}.")
    return None


def main():
    options = parse_options()
    commands, skipped = commands_for(options)
    for name, reason in skipped.items():
        print(f"skipped {name}: {reason}")
    rounds, failed = {}, []
    for index in range(options.rounds):
        for name, command in commands.items():
            started = time.monotonic()
            figures = run_once(command, SYSTEMS[name].switches, options.scale)
            took = f"{name} took {time.monotonic() - started:.0f} s"
            print(f"round {index + 1} of {options.rounds}: {took}", file=sys.stderr)
            if figures is None:
                failed.append(name)
            for line, value in (figures or {}).items():
                rounds.setdefault(line, {}).setdefault(name, []).append(value)

    medians = {
        line: {name: statistics.median(values) for name, values in by_system.items()}
        for line, by_system in rounds.items()
    }
    ratios = {rival: report.ratios(medians, pairs) for rival, pairs in RIVALS.items()}
    setting = f"{options.rounds} round(s) at scale {options.scale:g} on {os.cpu_count()} cores"
    print(report.table(f"Median of {setting}", medians, report.number))
    for rival, cells in ratios.items():
        if cells:
            print(report.table(f"Speed over {rival} (above 1 is faster)", cells, report.ratio))
    verdicts = targets.verdicts(medians, options.scale)
    print(report.table(f"Must reach, at scale {options.scale:g}", verdicts, str))
    if absent := [name for name in PEERS if not any(name in line for line in medians.values())]:
        print(f"\nThe best peer is chosen without {', '.join(absent)}.")
    if options.json:
        results = {
            "setting": f"{setting}, {platform.platform()}, Python {platform.python_version()}",
            "skipped": skipped,
            "failed": failed,
            "rounds": rounds,
            "medians": medians,
            "ratios": ratios,
            "targets": verdicts,
        }
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
