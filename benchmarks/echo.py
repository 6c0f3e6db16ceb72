"""The comparison's round trip over gRPC against a bare grpcio echo, in turns of 250 round trips.

Neither has TLS. The two differ by less than a noisy machine drifts between one process and
the next.
"""

import contextlib
import os
import statistics

import bare_grpc
import report
from systems.afield_cluster import System
from workloads import median_seconds, roundtrip, scaled

TURNS = 40


def against_echo(route):
    os.environ.update(GRPC="1", NO_TLS="1", DIRECT=str(int(route == "direct")))
    with (
        bare_grpc.served(route) as methods,
        bare_grpc.echo(methods) as echo,
        contextlib.closing(System()) as system,
    ):
        actions = roundtrip(system), echo
        turns = [
            [1e6 * median_seconds(action, scaled(250), warmups=10) for action in actions]
            for _ in range(TURNS)
        ]
    ours, bare = map(statistics.median, zip(*turns, strict=True))
    low, middle, high = statistics.quantiles(first / second for first, second in turns)
    return {"afield, µs": ours, "echo, µs": bare, "ratio": middle, "25%": low, "75%": high}


if __name__ == "__main__":
    routes = {"direct": "direct", "relayed on threads": "threads", "relayed on asyncio": "asyncio"}
    rows = {f"the echo {name}": against_echo(route) for name, route in routes.items()}
    print(report.table(f"A round trip, median of {TURNS} turns", rows, report.number))
