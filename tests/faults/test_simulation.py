import inspect
import re
import textwrap

import pytest

from afield_proto import kept
from afield_proto.stream.link import Link
from afield_service.coordinator import named_contexts
from afield_service.coordinator.leases import Leases
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.name_holders import NameHolders
from afield_service.worker.named_contexts import NamedContexts
from afield_service.worker.state.kept_tensors import KeptTensors
from afield_service.worker.state.scopes import Scopes
from faults import name_simulation, simulation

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
NAME_SEEDS = range(200)
# As above, and then how the breach begins.
NAME_BUGS = {
    "a fence cuts nobody off": (
        NamedContexts.obey,
        "context.lease.generation < order.generation",
        "False",
        "two holders: a worker took",
    ),
    "an earlier holder is not ended": (
        NameHolders.outdated,
        "lease.generation < latest",
        "False",
        "two holders: an earlier holder never",
    ),
    "no worker is given the time to answer": (
        named_contexts.NamedContexts._gather,
        "timeout=patience_s",
        "timeout=0",
        "hang",
    ),
    "a name is granted before the workers are back from a restart": (
        named_contexts.NamedContexts._until_known,
        "self._containers.may_lack_names()",
        "False",
        "lost",
    ),
    "the older of two copies wins": (
        kept.latest,
        "key=_order",
        "key=_order, reverse=True",
        "lost",
    ),
    "a deletion is ignored": (
        KeptTensors.change,
        "self._entries.pop(place, None)",
        "pass",
        "lost: . has come back",
    ),
    "a part goes with its last context": (
        NamedContexts._free_if_done,
        "part.kept or part.run",
        "part.run",
        "lost: . is gone",
    ),
    "two newcomers take a name at once": (
        named_contexts.NamedContexts._locked,
        "self._locks.setdefault(name, asyncio.Lock())",
        "asyncio.Lock()",
        "a holder was ended for nothing",
    ),
    "a lost worker ends a holder": (
        NameHolders.outdated,
        "for x in live)",
        "for x in parts)",
        "a holder was ended for nothing",
    ),
    "a worker out of a client's reach keeps what is deleted": (
        NamedContexts.obey,
        "order.tensors)",
        "[])",
        "lost: . has come back",
    ),
    "a closed name keeps what was lost": (
        NameHolders.forget_lost,
        "del part.tensors[:]",
        "pass",
        "leak",
    ),
}
NAME_EVENTS = (
    "a change is confirmed",
    "a client crashes",
    "a client is suspended",
    "a fence overtakes an admission",
    "a holder is replaced",
    "a kept key is found",
    "a key is found on two workers",
    "a key is moved",
    "a lost key is found",
    "a lost key is removed",
    "a move fails",
    "a newcomer is refused",
    "a worker crashes",
    "a worker joins anew",
    "an earlier holder is back after a restart",
    "newcomers compete",
    "the name is closed",
)


def plant(monkeypatch, method, right, wrong):
    source, found = textwrap.dedent(inspect.getsource(method)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), method.__globals__, found)
    monkeypatch.setattr(method, "__code__", found[method.__name__].__code__)


def events_of(world):
    events = []
    for seed in range(10):
        world(seed, events.append).run()
    return events


@pytest.fixture(scope="module")
def name_events():
    return name_simulation.run(NAME_SEEDS)


def test_each_op_runs_once_and_nothing_hangs_or_leaks():
    simulation.run(SEEDS)


def test_a_seed_replays_the_same_events():
    first, second = events_of(simulation.World), events_of(simulation.World)
    assert first == second
    assert all(any(word in event for event in first) for word in ("crash", "cut", "cancels"))


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    plant(monkeypatch, *BUGS[name])
    with pytest.raises(AssertionError, match="To see it again"):
        simulation.run(SEEDS)


def test_a_name_has_one_holder_and_loses_nothing_beyond_the_stated_limits(name_events):
    assert [event for event in NAME_EVENTS if event not in name_events] == []


def test_a_seed_replays_the_same_events_of_a_name():
    first, second = events_of(name_simulation.World), events_of(name_simulation.World)
    assert first == second


@pytest.mark.parametrize("name", NAME_BUGS)
def test_a_planted_bug_of_names_is_caught(name, monkeypatch):
    *bug, breach = NAME_BUGS[name]
    plant(monkeypatch, *bug)
    for seed in range(10 * len(NAME_SEEDS)):
        try:
            name_simulation.run([seed])
        except AssertionError as error:
            if re.match(f"seed {seed}: {breach}.*To see it again", str(error)):
                return
    pytest.fail(f"no seed ends with {breach!r}")
