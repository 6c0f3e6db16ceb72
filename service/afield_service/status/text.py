"""Formats a cluster's status as the text that `afield status` prints."""

import re
import shlex
from typing import Any

from afield_core.units import format_size
from afield_service.status.problems import format_age
from afield_service.status.stop_commands import CONTEXT
from afield_service.status.summary import Entry

_FAILURES_IN_TEXT = 5
_NAMES_IN_TEXT = 20
_PLACES_IN_TEXT = 3
_KEYS_IN_TEXT = 6
_MESSAGE_WIDTH = 100
_UNKNOWN = "unknown"


def as_text(data: Entry) -> str:
    workers = [*map(_worker_row, data["workers"]), *map(_lost_row, data["lost_workers"])]
    contexts = {context["id"]: context for context in data["contexts"]}
    holders = [_holder_row(each, contexts.get(each["context"])) for each in data["holders"]]
    running = [_running_row(each) for each in data["running"]]
    failures = [_failure_row(each) for each in data["failures"][:_FAILURES_IN_TEXT]]
    named = [
        [each["container"], each["name"], _contents(each), _holder(each)]
        for each in data["named"][:_NAMES_IN_TEXT]
    ]
    if more := len(data["named"]) - len(named):
        named.append([f"and {more} more", "", "", ""])
    parts = [
        _verdict(data),
        _table("WORKER,HOST,PID,ADDRESS,THREADS,HELD,FREE,IN ALL,TENSORS,OPS,STATE", workers),
        _table("HOLDER,WHO,HELD,TENSORS,OPS,WHERE", holders) or "no contexts",
        _table("NAME,HELD BY,RUN,KEPT", [_name_row(each) for each in data["named_contexts"]]),
        _table("CONTAINER,NAME,HOLDS,WORKER", named),
        _table("RUNNING,FOR,WORKER,CONTEXT,ISSUED AT,CLIENT", running),
        _table("FAILURE,AGO,WORKER,CONTEXT,ISSUED AT,CLIENT,MESSAGE", failures),
        _remedies(data),
    ]
    return "\n\n".join(filter(None, parts))


def in_words(named: Entry) -> str:
    what = f"{named['name']!r} in container {named['container']!r}"
    return f"{what}: {_contents(named)}, on {_cell(_holder(named))}"


def context_in_words(named: Entry, *, is_held: bool) -> str:
    """It has no times, since it is written down. What a holder has just kept may be missing."""
    held = _cell(_kept(named) or ("in use" if is_held else "no tensors"))
    run = f", and the output of {named['run']['script']!r}" if named["run"] else ""
    return f"the context {named['name']!r}: {held}{run}"


def _name_row(named: Entry) -> list[object]:
    run, holder = named["run"], named["client"] and _client(named)
    if _is_running(named):
        holder = f"its run, started by {run['client']}"
    holder = holder or "nobody" + (", and its work goes on" if named["is_busy"] else "")
    return [
        named["name"],
        holder,
        run and f"{run['script']} {run['outcome']}",
        _kept(named) or None,
    ]


def _is_running(named: Entry) -> bool:
    return bool(named["run"] and named["run"]["state"] == "running")


def _kept(named: Entry) -> str:
    def in_brief(x: Entry) -> str:
        state = " (lost)" if x["loss"] else " (failed)" if x["has_failed"] else ""
        pieces = f" in {x['pieces']} pieces" if x["pieces"] > 1 else ""
        return f"{x['key']} {x['dtype']}{x['shape']}{pieces}{state}"

    return ", ".join(_some([in_brief(each) for each in named["kept"]], _KEYS_IN_TEXT))


def _verdict(data: Entry) -> str:
    answering, memory = sum(worker["answered"] for worker in data["workers"]), data["memory"]
    count = f"{answering} of {data['expected_workers']} workers answer"
    sizes = _UNKNOWN
    if answering:
        held, free, limit = (format_size(memory[f"{x}_bytes"]) for x in ("held", "free", "limit"))
        sizes = f"{held} held, {free} free, {limit} in all"
        sizes += ", on the workers that answer" if memory["is_partial"] else ""
    lines = [
        f"The cluster at {data['address']} is {data['health']}: "
        + (f"{count}." if data["expected_workers"] else "it has no workers."),
        *(f"  {_cell(problem)}" for problem in data["problems"]),
    ]
    return "\n".join([*lines, f"Memory: {sizes}."] if data["workers"] else lines)


def _remedies(data: Entry) -> str:
    """For the work that has run longest, the context that holds most, and the largest container."""
    lines = []
    contexts = [holder for holder in data["holders"] if holder["kind"] == "context"]
    if contexts:
        running = [work for work in data["running"] if work["client"] is not None]
        busiest = max(running, key=lambda work: work["running_s"] or 0, default=contexts[0])
        for verb, whose, aim in (
            ("cancel", busiest, "stop the work of {}, which keeps its tensors"),
            ("close", contexts[0], "end the context of {}, and free its memory"),
        ):
            command = data["commands"][verb].replace(CONTEXT, whose["context"], 1)
            lines += [f"To {aim.format(_cell(whose['client']))}:", f"  {command}"]
    at_work = [x for x in data["named_contexts"] if x["is_busy"] or _is_running(x)]
    at_rest = [x for x in data["named_contexts"] if x not in at_work and not x["client"]]
    for verb, among, aim in (
        ("cancel", at_work, "stop the run or the work of {}, which keeps its tensors"),
        ("close", at_rest, "end {}, which has no client, and free what it keeps"),
    ):
        for name in [shlex.quote(each["name"]) for each in among[:1]]:
            command = data["commands"][verb].replace(CONTEXT, name, 1)
            lines += [f"To {aim.format(name)}:", f"  {command}"]
    if discard := next(filter(None, (each.get("discard") for each in data["holders"])), None):
        lines += ["A container outlives its clients. To free a variable, in any client:"]
        lines += [f"  {discard}"]
    return "\n".join(lines)


def _contents(named: Entry) -> str:
    if named["kind"] == "resource":
        return "a resource"
    return f"{named['dtype']} of shape {tuple(named['shape'])}"


def _holder(named: Entry) -> str:
    return f"{named['worker']} (lost: {named['loss']})" if named["loss"] else str(named["worker"])


def _worker_row(worker: Entry) -> list[object]:
    if not worker["answered"]:
        state = f"no answer for {format_age(worker['silent_s'])}{_last_known(worker)}"
        return [*_identity(worker), None, *[_UNKNOWN] * 3, None, None, state]
    sizes = (format_size(worker[f"{key}_bytes"]) for key in ("held", "free", "memory_limit"))
    counts = (f"{worker[key]:,}" for key in ("live_tensors", "ops"))
    return [*_identity(worker), worker["threads"], *sizes, *counts, "up"]


def _lost_row(worker: Entry) -> list[object]:
    state = f"lost {format_age(worker['age_s'])} ago{_last_known(worker)}"
    return [*_identity(worker), *[None] * 6, state]


def _identity(worker: Entry) -> list[object]:
    return [worker[key] for key in ("name", "host", "pid", "address")]


def _last_known(entry: Entry) -> str:
    if not (last := entry["last_known"]):
        return ""
    return f" (held {format_size(last['held_bytes'])}, {format_age(last['age_s'])} ago)"


def _holder_row(holder: Entry, context: Entry | None) -> list[object]:
    held = _UNKNOWN if holder["held_bytes"] is None else format_size(holder["held_bytes"])
    if holder["is_partial"] and holder["held_bytes"]:
        held = f"at least {held}"
    shares = sorted(holder["by_worker"].items(), key=lambda share: -share[1])
    places = _some([f"{format_size(n)} on {name}" if shares[1:] else name for name, n in shares])
    if holder["unknown_on"]:
        places.append(
            f"{_UNKNOWN} on {', '.join(_some(holder['unknown_on']))}{_last_known(holder)}"
        )
    counts = [context and context[key] for key in ("live_tensors", "ops")]
    counts = [None if count is None else f"{count:,}" for count in counts]
    return [*_who_holds(holder), held, *counts, ", ".join(places) or None]


def _who_holds(holder: Entry) -> tuple[str, str]:
    if holder["kind"] == "container":
        counts = {
            "variable(s)": holder["variables"],
            "lost variable(s)": holder["lost_variables"],
            "resource(s) of unknown size": holder["resources"],
        }
        contents = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f"container {holder['container']!r}", contents
    if holder["kind"] == "kept":
        return f"name {holder['name']!r}", "kept"
    if holder["kind"] != "context":
        return holder["context"], "ended"
    return holder["context"], _client(holder) + (f", as {holder['name']!r}" * bool(holder["name"]))


def _client(holder: Entry) -> str:
    silence = f" (silent for {format_age(holder['silent_s'])})" if holder["silent_s"] else ""
    return f"{holder['client']}{silence}"


def _some(texts: list[str], most: int = _PLACES_IN_TEXT) -> list[str]:
    more = len(texts[most:])
    return texts[:most] + [f"{more} more"] * bool(more)


def _running_row(work: Entry) -> list[object]:
    stale = "" if work["stale_s"] is None else f" (as of {format_age(work['stale_s'])} ago)"
    duration = None if work["running_s"] is None else format_age(work["running_s"])
    return [(work["op"] or "small ops") + stale, duration, *_where(work)]


def _failure_row(failure: Entry) -> list[object]:
    kind = failure["kind"] + (f" (x{failure['count']})" if failure["count"] > 1 else "")
    headline = failure["message"].partition("\n")[0]
    if len(headline) > _MESSAGE_WIDTH:
        headline = headline[: _MESSAGE_WIDTH - 3] + "..."
    return [kind, format_age(failure["age_s"]), *_where(failure), headline]


def _where(entry: Entry) -> list[object]:
    site = entry["site"] and re.split(r"[/\\]", entry["site"])[-1]
    return [entry["worker"], entry["context"], site, entry["client"]]


def _table(header: str, rows: list[list[Any]]) -> str:
    if not rows:
        return ""
    cells = [header.split(","), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    # Names come from users, and must not be able to steer the terminal.
    return text if text.isprintable() else repr(text)
