import inspect
import textwrap

import pytest

from afield_proto.stream.link import Link
from afield_service.coordinator.leases import Leases
from afield_service.coordinator.membership import Membership
from afield_service.worker.state.scopes import Scopes
from faults import simulation

SEEDS = range(200)
# A method, a piece of its source, and the mistake that takes its place.
BUGS = {
    "a repeated frame is delivered again": (
        Link.accept,
        "if kind == ACK or number <= self._received:",
        "if kind != ACK and number <= self._received: return kind, body\n    if kind == ACK:",
    ),
    "nothing is sent again after a cut": (
        Link._resume,
        "self._unsent.appendleft((flags & KIND_BITS, body))",
        "pass",
    ),
    "a timed frame is not acknowledged": (Link.accept, "self._must_ack = True", "pass"),
    "an old epoch is not fenced": (Link.answer, "epoch <= self.epoch", "False"),
    "leases never end": (Leases.expire, "if now -", "if False and now -"),
    "a restart sets the view ID back": (Membership.advance_past, "view_id + 1", "0"),
    "a restarted worker stands beside itself": (Membership.join, "self.rivals(info)", "()"),
    "a cancel that overtakes its manager is dropped": (
        Scopes.update,
        'if message.HasField("reason"):',
        'if message.HasField("reason") and not scope.is_defined: del self._by_id[message.id]\n'
        '    elif message.HasField("reason"):',
    ),
}


def test_each_op_runs_once_and_nothing_hangs_or_leaks():
    simulation.run(SEEDS)


def test_a_seed_replays_the_same_events():
    first, second = [], []
    for events in (first, second):
        for seed in range(10):
            simulation.World(seed, events.append).run()
    assert first == second
    assert all(any(word in event for event in first) for word in ("crash", "cut", "cancels"))


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    method, right, wrong = BUGS[name]
    source, found = textwrap.dedent(inspect.getsource(method)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), method.__globals__, found)
    monkeypatch.setattr(method, "__code__", found[method.__name__].__code__)
    with pytest.raises(AssertionError, match="To see it again"):
        simulation.run(SEEDS)
