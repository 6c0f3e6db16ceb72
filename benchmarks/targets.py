"""What afield must reach, and how a run stands against it."""

from typing import NamedTuple

import report
from catalogue import BULK, PEERS, RELAYS

# The six ops' result, at full scale. One full-size temporary would double the worker's growth.
RESULT_MIB = 32_000_000 * 4 / 2**20
MOST_GROWTH_IN_RESULTS = 1.5


class Target(NamedTuple):
    """With neither bound, the ratio is only stated."""

    line: str
    system: str
    rivals: list[str]
    least_speed: float | None = None
    most_time: float | None = None


# The least speed over the best peer: of a private cluster, and over gRPC with TLS, direct.
_LEAST_SPEEDS = {"roundtrip_us": (4, 1), "train_step_us": (8, 3), "chain_us_per_op": (20, 15)}
TARGETS = [
    *(
        Target(line, route, PEERS, least_speed=least)
        for line, (private, direct) in _LEAST_SPEEDS.items()
        for route, least in [
            ("afield", private),
            ("afield-direct-tls", direct),
            ("afield-relayed-tls", None),
        ]
    ),
    Target("roundtrip_us", "afield-direct-plain", ["grpc-direct"]),
    Target("roundtrip_us", "afield-relayed-plain", RELAYS),
    *(Target(line, "afield", PEERS, least_speed=1) for line in BULK),
    *(Target(line, "afield-direct-plain", ["grpc-direct"], least_speed=0.85) for line in BULK[:2]),
    *(Target(line, "afield-direct-plain", ["torch-tcp"]) for line in BULK),
    Target("six_ops_ms", "afield", ["numpy"], least_speed=2.5),
    Target("start_s", "afield", PEERS, most_time=2),
]


def row(against, ratio, unit, least=None, most=None):
    bound = f"at least {least:g}" if least else f"at most {most:g}" if most else ""
    if ratio is None:
        return {"against": "", "measured": "", "target": bound, "verdict": "not measured"}
    is_met = ratio >= least if least else ratio <= most if most else None
    return {
        "against": against,
        "measured": f"{report.number(ratio)}x {unit}",
        "target": bound,
        "verdict": {True: "met", False: "MISSED", None: ""}[is_met],
    }


def verdicts(medians, scale):
    """A row for each target, from figures as {line: {system: value}}."""
    rows = {}
    for line, system, rivals, least_speed, most_time in TARGETS:
        rival, speed = report.over_best(line, medians.get(line, {}), system, rivals)
        ratio, unit = (speed and 1 / speed, "the time") if most_time else (speed, "the speed")
        kind = "the best peer" if rivals is PEERS else "a relay" if rivals is RELAYS else rivals[0]
        rows[f"{line}: {system} to {kind}"] = row(rival, ratio, unit, least_speed, most_time)
    grown_mib = medians.get("peak_mib six_ops 1st other", {}).get("afield")
    rows["six ops: the worker's peak growth"] = row(
        "the result",
        grown_mib and grown_mib / (RESULT_MIB * scale),
        "the size",
        most=MOST_GROWTH_IN_RESULTS,
    )
    return rows
