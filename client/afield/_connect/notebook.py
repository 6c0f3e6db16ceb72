"""Shows a context as HTML in a notebook. It asks the cluster nothing, and so never waits."""

from collections.abc import Iterable
from html import escape

from afield._runtime.session import Session
from afield_core.units import format_size

_COLUMNS = ("Worker", "Host", "Process", "Devices", "Ops issued", "Sent", "Received")


def context_as_html(session: Session) -> str:
    title = f"<strong>afield context <code>{session.name}</code></strong>"
    title += f", named {escape(session.lease.name)}," if session.lease.name else ""
    title += f" at {escape(str(session.route.address))}"
    if session.failures.ending:
        return f"<div>{title}<br>{escape(session.failures.ending.message)}</div>"
    rows = [
        (
            *(stream.info.name, stream.info.host, stream.info.pid, ", ".join(stream.info.devices)),
            f"{stream.counters.ops:,}",
            format_size(stream.counters.bytes_sent),
            format_size(stream.counters.bytes_received),
        )
        for stream in session.workers.live
    ]
    body = "".join(_row("td", row) for row in rows)
    table = f"<table><thead>{_row('th', _COLUMNS)}</thead><tbody>{body}</tbody></table>"
    unseen = len(session.failures.unseen)
    warning = f"<p>{unseen} failure(s) not yet seen: <code>sync()</code> raises the first.</p>"
    return f"<div>{title}, {len(rows)} worker(s){table}{warning if unseen else ''}</div>"


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
