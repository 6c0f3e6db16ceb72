"""`afield run` and `afield logs`."""

import contextlib
import os
import queue
import re
import secrets
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import click

from afield_core.errors import AfieldError, WorkerLostError
from afield_core.failure import random_id
from afield_core.units import format_size, parse_switch
from afield_proto import limits, runs
from afield_proto.endpoint import identity
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.commands import script_files
from afield_service.commands.target import CALL_TIMEOUT_S, Cluster
from afield_service.config.options import NAME, SWITCH, Option
from afield_service.config.settings import SettingsError
from afield_service.status.named_contexts import outcome

_WAIT_S = 3.0
# A full answer may take this long on a slow line.
_READ_TIMEOUT_S = 90.0
_HEARTBEAT_S = runs.OWNER_SILENCE_S / 6
_SIGNALLED = 128
_STOPS = ("SIGINT", "SIGTERM", "SIGHUP")

OPTIONS = {
    # No variables: those of these flags are a worker's and `afield up`'s.
    "name": Option(
        "--name",
        NAME,
        None,
        "Its context's name, under which its arrays are kept.",
        has_variable=False,
    ),
    "detach": Option(
        "--detach", SWITCH, "false", "Return at once, and leave it running.", has_variable=False
    ),
}


def request_for(
    script: str, arguments: Sequence[str], name: str | None, *, detach: bool
) -> pb.RunRequest:
    if name and not limits.is_context_name(name):
        raise click.UsageError(f"a name is {limits.CONTEXT_NAME_RULE}, not {name!r}")
    path = Path(script).expanduser()
    script_name, files = script_files.pack(path, _say)
    stem = re.sub(r"\W+", "-", path.stem, flags=re.ASCII).strip("-")[:40] or "run"
    run = pb.Run(
        id=random_id(),
        name=name or f"{stem}-{secrets.token_hex(3)}",
        script=script_name,
        client=identity.who_we_are(),
        is_detached=detach,
        is_unnamed=not (name or detach),
    )
    return pb.RunRequest(
        run=run, files=files, arguments=map(os.fsencode, arguments), spread=_is_spread()
    )


def _is_spread() -> bool:
    """The script gets its worker's variables, but this one is about the program."""
    try:
        return parse_switch(os.environ.get("AFIELD_SPREAD", "").strip() or "false")
    except ValueError as error:
        raise click.UsageError(f"AFIELD_SPREAD: {error}") from None


def start(cluster: Cluster, request: pb.RunRequest) -> int:
    """Gives the status to exit with."""
    request.address = str(cluster.address)
    if cluster.tunnel:
        request.folder = cluster.tunnel.home
    elif cluster.is_warm:
        request.folder = os.getcwd()
    timeout_s = limits.TAKING_A_NAME_S + _READ_TIMEOUT_S
    if request.run.is_detached:
        run = cluster.ask("StartRun", request, timeout_s)
        click.echo(f"Started {run.script} as {run.name!r} on {run.worker_name}. To see its output:")
        click.echo(f"  {cluster.command('logs', run.name, '--follow')}")
        return 0
    owner = _Owner(cluster)
    run = cluster.ask("StartRun", request, timeout_s)
    threading.Thread(target=owner.attend, args=(run,), daemon=True).start()
    try:
        run = _print_output(cluster, run, follow=True, is_owner=True)
    except AfieldError:
        raise
    except OSError:
        # A closed pipe or terminal, or a full disk.
        owner.cancel(run, "its output was closed")
        raise SystemExit(1) from None
    if run.is_unnamed:
        with contextlib.suppress(AfieldError):
            cluster.ask("ReadRun", _query(run, is_last=True))
    if run.state == pb.Run.LOST:
        raise WorkerLostError(f"the run {outcome(run)}")
    if run.state == pb.Run.CANCELLED or run.exit_status < 0:
        _say(f"the run {outcome(run)}.")
    if run.state == pb.Run.CANCELLED:
        return _SIGNALLED + signal.SIGINT
    return _SIGNALLED - run.exit_status if run.exit_status < 0 else run.exit_status


def show(cluster: Cluster, name: str, *, follow: bool) -> None:
    reply = pb.OrderReply()
    if limits.is_name(name := name.strip()):
        reply = cluster.ask("Order", pb.NameOrder(name=name), limits.TAKING_A_NAME_S)
    if (run := runs.latest(reply.parts)) is None:
        silent = "".join(f" Worker {each!r} has not answered." for each in reply.unconfirmed[:1])
        raise SettingsError(f"there is no run {name!r:.120}. `afield status` lists them.{silent}")
    run = _print_output(cluster, run, follow=follow, is_owner=False)
    _say(f"the run {name!r} {outcome(run)}.")


def until_ended(cluster: Cluster, run: pb.Run) -> None:
    # One without a name is forgotten as soon as it has ended.
    with contextlib.suppress(AfieldError):
        while run.state == pb.Run.RUNNING:
            query = _query(run, offset=2**63, wait_s=_WAIT_S)
            run.state = cluster.ask_patiently("ReadRun", query, CALL_TIMEOUT_S).run.state


class _Owner:
    """Tells a run that whoever started it is still there, and passes their Ctrl-C on.

    It has a thread of its own, since the main one may be waiting to print. Signal handlers reach
    that through a queue.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._interrupts = cluster, 0
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        for name in _STOPS:
            # Under `nohup`, a hang-up stays ignored.
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def attend(self, run: pb.Run) -> None:
        """A second Ctrl-C kills the run. Other signals can come twice with no such meaning."""
        while True:
            with contextlib.suppress(AfieldError):
                try:
                    number = self._signals.get(timeout=_HEARTBEAT_S)
                except queue.Empty:
                    self._cluster.ask("ReadRun", _query(run, is_owner=True, is_heartbeat=True))
                    continue
                how = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
                self.cancel(run, f"it was cancelled with {how}", kills=self._interrupts > 1)

    def cancel(self, run: pb.Run, reason: str, *, kills: bool = False) -> None:
        order = pb.NameOrder(name=run.name, action=pb.NameOrder.CANCEL, reason=reason)
        order.run, order.kills = run.id, kills
        self._cluster.ask_patiently("Order", order, limits.TAKING_A_NAME_S)

    def _on_signal(self, number: int, _: object) -> None:
        self._interrupts += number == signal.SIGINT
        # The cluster may be out of reach.
        if self._interrupts > 2:
            raise KeyboardInterrupt
        self._signals.put(number)


def _print_output(cluster: Cluster, run: pb.Run, *, follow: bool, is_owner: bool) -> pb.Run:
    """Gives the run as it was last heard of."""
    query = _query(run, wait_s=_WAIT_S * follow, is_owner=is_owner)
    while True:
        answer: pb.RunOutput = cluster.ask_patiently("ReadRun", query, _READ_TIMEOUT_S)
        if dropped := answer.offset - query.offset:
            _say(f"{format_size(dropped)} of older output is no longer kept.")
        size = sum(len(chunk.data) for chunk in answer.chunks)
        query.offset = answer.offset + size
        for chunk in answer.chunks:
            stream = sys.stderr if chunk.is_error else sys.stdout
            stream.buffer.write(chunk.data)
            stream.buffer.flush()
        if not answer.has_more or not (follow or size >= runs.OUTPUT_BYTES):
            return answer.run


def _query(run: pb.Run, **fields: float) -> pb.RunQuery:
    return pb.RunQuery(name=run.name, run=run.id, worker=run.worker, **fields)  # type: ignore[arg-type]


def _say(line: str) -> None:
    click.echo(f"afield: {line}", err=True)
