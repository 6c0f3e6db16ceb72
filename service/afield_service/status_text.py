"""The tables that `afield status` prints."""

from typing import Any

from afield_core.units import format_size
from afield_service.status import Entry

_FAILURES_IN_TEXT = 5
_NAMES_IN_TEXT = 20
_MESSAGE_WIDTH = 100


def as_text(data: Entry) -> str:
    workers = [_worker_row(worker) for worker in data["workers"]]
    contexts = [
        [each["id"], _client(each), each["live_tensors"], _memory(each), f"{each['ops']:,}"]
        for each in data["contexts"]
    ]
    running = [
        [each["op"] or "small ops", _age(each["running_s"]), *_where(each)]
        for each in data["running"]
    ]
    failures = [_failure_row(each) for each in data["failures"][:_FAILURES_IN_TEXT]]
    named = [
        [each["container"], each["name"], _contents(each), _holder(each)]
        for each in data["named"][:_NAMES_IN_TEXT]
    ]
    if more := len(data["named"]) - len(named):
        named.append([f"and {more} more", "", "", ""])
    parts = [
        f"coordinator {data['address']}, view {data['view_id']}",
        _table("WORKER,ADDRESS,HOST,PID,THREADS,TENSORS,MEMORY,OPS", workers) or "no workers",
        _table("CONTEXT,CLIENT,TENSORS,MEMORY,OPS", contexts) or "no contexts",
        _table("CONTAINER,NAME,HOLDS,WORKER", named),
        _table("RUNNING,FOR,WORKER,CONTEXT,ISSUED AT", running),
        _table("FAILURE,AGO,WORKER,CONTEXT,ISSUED AT,MESSAGE", failures),
    ]
    return "\n\n".join(filter(None, parts))


def _client(context: Entry) -> str:
    silence = _age(context["silent_s"])
    return f"{context['client']} (silent for {silence})" if silence else str(context["client"])


def in_words(named: Entry) -> str:
    what = f"{named['name']!r} in container {named['container']!r}"
    return f"{what}: {_contents(named)}, on {_cell(_holder(named))}"


def _contents(named: Entry) -> str:
    if named["kind"] == "resource":
        return "a resource"
    return f"{named['dtype']} of shape {tuple(named['shape'])}"


def _holder(named: Entry) -> str:
    return f"{named['worker']} (lost: {named['loss']})" if named["loss"] else str(named["worker"])


def _worker_row(worker: Entry) -> list[object]:
    who = [worker[key] for key in ("name", "address", "host", "pid")]
    if not worker["answered"]:
        return [*who, "no answer", None, None, None]
    held = format_size(worker["live_bytes"] + worker["named_bytes"])
    memory = f"{held} of {format_size(worker['memory_limit_bytes'])}"
    return [*who, worker["threads"], worker["live_tensors"], memory, f"{worker['ops']:,}"]


def _failure_row(failure: Entry) -> list[object]:
    kind = failure["kind"] + (f" (x{failure['count']})" if failure["count"] > 1 else "")
    headline = failure["message"].partition("\n")[0]
    if len(headline) > _MESSAGE_WIDTH:
        headline = headline[: _MESSAGE_WIDTH - 3] + "..."
    return [kind, _age(failure["age_s"]), *_where(failure), headline]


def _where(entry: Entry) -> list[object]:
    site = entry["site"] and entry["site"].rpartition("/")[2]
    return [entry["worker"], entry["context"], site]


def _memory(entry: Entry) -> str:
    return format_size(entry["live_bytes"])


def _age(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.0f} h"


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
