"""One named context in a made-up world, where one seed decides all that goes wrong.

    python tests/faults/name_simulation.py 100000      that many seeds
    python tests/faults/name_simulation.py --seed 7    one seed again, with its events

Both `NamedContexts` are the product's: the coordinator's runs on made-up time, and the worker's
with a stand-in for `WorkerContext`. So are `NameHolders`, `Leases`, `Membership`, `KeptTensors` and
`kept.latest`. The two services and the client are modelled here, step for step. Runs are not.

`Ledger` has the invariants. It knows each of the manual's `LIMITS` by its cause, and counts those.
"""

import contextlib
import functools
import itertools
import types
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

from afield_core.errors import (
    AfieldError,
    ClusterUnreachableError,
    ContextLostError,
    NameInUseError,
    WorkerLostError,
)
from afield_proto import kept
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1.stream_pb2 import KeptTensor
from afield_service.coordinator import named_contexts as coordinator_names
from afield_service.coordinator.leases import Leases
from afield_service.coordinator.membership import Membership
from afield_service.worker import named_contexts as worker_names

if __package__:
    from faults import simulation
    from faults.simulation import END_S, FAULTS_END_S, GRACE_S, LEASE_S, SETTLE_S, Timeline
else:
    import simulation
    from simulation import END_S, FAULTS_END_S, GRACE_S, LEASE_S, SETTLE_S, Timeline

NAME, KEYS, HUB = "n", "xyz", "coordinator"
LONGEST_FAULT_S, TRANSPORT_DEADLINE_S, RETRY_S, REPORT_S = 10, 3, 0.3, 0.001
# By now each fault is over, and everyone has had the time to notice.
CALM_S = FAULTS_END_S + LONGEST_FAULT_S + SETTLE_S

TAKEOVER_FORGOTTEN = "an earlier holder is back, and no worker that saw the takeover"
WORKER_RETURNS = "a worker that was lost is back after a restart, with old keys"
BACK_AS_LOST = "a deleted key comes back as lost"
LATE_ARRIVAL = "an assignment that has raised arrives after its key was deleted"
# docs/names-and-runs.md states these. Any other breach fails its seed.
LIMITS = (TAKEOVER_FORGOTTEN, WORKER_RETURNS, BACK_AS_LOST, LATE_ARRIVAL)


@dataclass
class Change:
    """What a holder made of a key, or found under it. A deletion has no entry."""

    turn: int
    entry: KeptTensor | None
    is_confirmed: bool = False


class Ledger:
    """What really happened, and the invariants. Each taking or closing of the name is a turn."""

    def __init__(self, world):
        self.world, self.turn, self._turns = world, 0, {}
        # By turn: the live workers at its start, those of them at its end, and what it gave.
        self._begun_with, self._reached, self._given = {}, {}, {}
        self._changes = defaultdict(list)
        # Of entries.
        self._arrived, self._discarded, self._overtaken = set(), set(), set()
        # The contexts that a worker has dropped, and the workers that a coordinator did without.
        self.dropped, self.counted_as_lost = set(), set()
        self._had_two_holders = False

    def is_replaced(self, lease):
        return any(turn > self._turns[lease.context_id] for turn in self._reached)

    def begin_turn(self):
        self.turn += 1
        self._begun_with[self.turn] = self._live_workers()
        return self.turn

    def note_grant(self, lease, turn, entries):
        self._turns[lease.context_id] = turn
        self._reached[turn] = self._begun_with[turn] & self._live_workers()
        self._given[turn], found = entries, kept.latest(entries)
        if len(entries) > len(found):
            self.world.note("a key is found on two workers")
        for key in KEYS:
            self._check(turn, key)
        for key, entry in found.items():
            self.world.note("a lost key is found" if entry.loss else "a kept key is found", key)
            self._changes[key].append(Change(turn, entry, is_confirmed=True))

    def note_close(self, turn, is_confirmed):
        if is_confirmed:
            self._reached[turn] = self._begun_with[turn] & self._live_workers()
        for key in KEYS:
            self._changes[key].append(Change(turn, None, is_confirmed))

    def note_discard(self, entries):
        self._discarded.update(entry.id for entry in entries)

    def begin(self, lease, key, entry):
        self._changes[key].append(change := Change(self._turns[lease.context_id], entry))
        return change

    def confirm(self, key, change):
        change.is_confirmed = True
        # The receipt may have been on its way while the name was taken.
        for turn in self._given:
            if turn > change.turn:
                self._check(turn, key)

    def note_accepted(self, lease, worker, change):
        self._arrived.add(change.id)
        latest = self._changes[change.key][-1]
        if change.id and latest.is_confirmed and not latest.entry:
            self._overtaken.add(change.id)
        later = [x for turn, x in self._reached.items() if turn > self._turns[lease.context_id]]
        # Nothing can fence a worker that was given up. What it accepts is lost with it.
        if any(worker in reached for reached in later):
            self._two_holders(lease, "a worker took a change from an earlier holder")

    def check_holder(self, lease):
        if self.is_replaced(lease):
            self._two_holders(lease, "an earlier holder never lost its context")

    def check_ending(self, lease):
        if self._turns[lease.context_id] == self.turn and lease.context_id not in self.dropped:
            self._breach("a holder was ended for nothing")

    def _live_workers(self):
        has_lost = self.world.at[HUB].membership.has_lost
        running = (worker.info.incarnation for worker in self.world.workers if worker.is_up)
        return {incarnation for incarnation in running if not has_lost(incarnation)}

    def _two_holders(self, lease, what):
        self._had_two_holders = True
        coordinator = self.world.at[HUB]
        has_witness = coordinator.has_begun_a_turn or any(
            worker.names.fences.get(NAME, 0) > lease.generation
            for worker in self.world.workers
            if worker.is_up and worker.info.incarnation in coordinator.membership
        )
        self._breach(f"two holders: {what}", not has_witness and TAKEOVER_FORGOTTEN)

    def _check(self, turn, key):
        """The client of that turn must be given the last confirmed change, or a later one."""
        if self._had_two_holders:
            return
        given, alive = self._given[turn], self._reached[turn]
        changes = sorted((x for x in self._changes[key] if x.turn < turn), key=lambda x: x.turn)
        changes.insert(0, Change(0, None, is_confirmed=True))
        since = changes[max(i for i, x in enumerate(changes) if x.is_confirmed) :]
        entry, sure = kept.latest(given).get(key), since[0].entry
        if (entry and entry.id) in [x.entry and x.entry.id for x in since]:
            return
        written = [x.entry for x in since if x.entry]
        arrived = [x for x in written if x.id in self._arrived]
        if any(x.id in self._discarded for x in arrived):
            return
        if (entry is None or entry.loss) and any(x.loss or x.worker not in alive for x in arrived):
            return
        if entry is None:
            return self._breach(f"lost: {key} is gone, though its worker is not")
        if entry.worker in self.counted_as_lost and not entry.loss:
            cause = WORKER_RETURNS
        elif entry.id in self._overtaken:
            cause = LATE_ARRIVAL
        elif {x.id for x in given} & {x.id for x in written}:
            cause = None
        else:
            cause = entry.loss and BACK_AS_LOST
        self._breach(f"lost: {key} " + ("has an older value" if sure else "has come back"), cause)

    def _breach(self, what, limit=None):
        assert limit in LIMITS, what
        self.world.note(limit, what)


class Future:
    """An outcome to await. The first one stays, and an error is raised."""

    def __init__(self):
        self.is_done, self.outcome, self.listeners = False, None, []

    def set(self, outcome=None):
        if not self.is_done:
            self.is_done, self.outcome = True, outcome
            for listener in self.listeners:
                listener()

    def __await__(self):
        if not self.is_done:
            yield self
        if isinstance(self.outcome, AfieldError):
            raise self.outcome
        return self.outcome


class Task(Future):
    def __init__(self, process, coroutine):
        super().__init__()
        self._process, self._coroutine = process, coroutine
        process.tasks[self] = None
        self._wake()

    def cancel(self):
        self._process.tasks.pop(self, None)
        self._coroutine.close()

    def _wake(self):
        self._process.after(0, self._step)

    def _step(self):
        if self in self._process.tasks:
            try:
                self._coroutine.send(None).listeners.append(self._wake)
            except StopIteration:
                del self._process.tasks[self]
                self.set()


class Lock:
    def __init__(self, world):
        self._world, self._released = world, None

    async def __aenter__(self):
        while self._released:
            self._world.note("newcomers compete")
            await self._released
        self._released = Future()

    async def __aexit__(self, *_):
        released, self._released = self._released, None
        released.set()


class Process:
    """One life of a program. Nothing happens in it while it is suspended, or after its crash."""

    def __init__(self, world, place):
        self.world, self.place, self.is_up, self.tasks = world, place, True, {}
        self._backlog = None
        world.at[place] = self

    def spawn(self, coroutine):
        return Task(self, coroutine)

    def after(self, delay_s, action):
        self.world.after(delay_s, lambda: self.do(action))

    def do(self, action):
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.is_up:
            action()

    def suspend(self, for_s):
        def resume():
            backlog, self._backlog = self._backlog, None
            for action in backlog:
                self.do(action)

        if self._backlog is None:
            self._backlog = []
            self.world.after(for_s, resume)

    def crash(self):
        self.is_up = False
        for task in list(self.tasks):
            task.cancel()

    async def call(self, place, method, *arguments, timeout_s=8):
        """It may be late, lost or made twice, and its answer late or lost."""
        world, answer, serving = self.world, Future(), []

        async def serve(target):
            outcome = ClusterUnreachableError("the call broke")
            try:
                result = await getattr(target, method)(*arguments)
                outcome = outcome if world.goes_wrong() or world.is_cut(self, target) else result
            except AfieldError as error:
                outcome = error
            finally:
                world.after(world.latency(), lambda: answer.set(outcome))

        def arrive():
            target = world.at[place]
            if not target.is_up or world.is_cut(self, target) or world.goes_wrong():
                answer.set(ClusterUnreachableError("no connection"))
            else:
                serving.append(target.spawn(serve(target)))

        for _ in range(1 + world.goes_wrong()):
            world.after(world.latency(), arrive)
        world.after(timeout_s, lambda: answer.set(ClusterUnreachableError("no answer")))
        try:
            return await answer
        finally:
            for task in serving:
                if not task.is_done:
                    world.after(world.latency(), task.cancel)

    async def call_with_retries(self, *arguments, for_s=END_S, timeout_s=8):
        give_up_at = self.world.now + for_s
        while True:
            try:
                return await self.call(HUB, *arguments, timeout_s=timeout_s)
            except ClusterUnreachableError:
                if self.world.now > give_up_at:
                    raise
            await self.world.sleep(RETRY_S)


class Line:
    """A long call to the coordinator. It keeps the order, and each end sees a break by itself."""

    def __init__(self, caller):
        self.world, self.caller, self.coordinator = caller.world, caller, caller.world.at[HUB]
        self.is_broken, self.ended, self.on_hang_up, self._due = False, Future(), tuple, {}
        self.world.lines[self] = None
        self.check()

    def up(self, action):
        self._send(self.coordinator, action)

    def down(self, action):
        self._send(self.caller, action)

    def refuse(self, error):
        self.down(lambda: (self.ended.set(error), self.cut()))

    def check(self):
        if not (self.caller.is_up and self.coordinator.is_up):
            self.cut()
        elif self.world.is_cut(self.caller, self.coordinator):
            self.cut(GRACE_S if self._due else 0)

    def cut(self, unnoticed_s=0):
        if not self.is_broken:
            world, self.is_broken = self.world, True
            del world.lines[self]
            up_s, down_s = (world.latency() + world.random.uniform(0, unnoticed_s) for _ in "ud")
            self.coordinator.after(up_s, self.on_hang_up)
            self.caller.after(down_s, self.ended.set)

    def _send(self, to, action):
        world = self.world
        if world.goes_wrong():
            self.cut()
        due = self._due[to] = max(self._due.get(to, 0) + 1e-6, world.now + world.latency())
        to.after(due - world.now, lambda: self.is_broken or action())


class Coordinator(Process):
    """`Coordinator`, and what `NamedContexts` needs of the registry and the name service."""

    is_stopping, on_change, table = False, tuple, types.SimpleNamespace(may_grow=lambda: True)

    def __init__(self, world, settle_s=SETTLE_S):
        super().__init__(world, HUB)
        self.leases, self.workers, self._watches = Leases(), {}, {}
        self.membership = membership = Membership(world.new_id(), world.now, GRACE_S, settle_s)
        self._announced = membership.revision
        settings = types.SimpleNamespace(liveness_timeout_s=SETTLE_S, max_contexts=100)
        self.names = coordinator_names.NamedContexts(
            settings, self.leases, membership, self, self, self._end_outdated
        )
        self._turn, begin = 0, self.names.holders.begin_generation

        def begin_turn(*arguments):
            self._turn = world.ledger.begin_turn()
            return begin(*arguments)

        self.names.holders.begin_generation = begin_turn
        self._tick()

    def crash(self):
        super().crash()
        self.world.after(self.world.random.uniform(0, 2), lambda: Coordinator(self.world))

    @property
    def has_begun_a_turn(self):
        return bool(self._turn)

    def may_lack_names(self):
        return not self.membership.is_complete

    def wake_watchers(self, context_id):
        for line in [line for line, each in self._watches.items() if each == context_id]:
            try:
                self.leases.find(context_id, None)
            except ContextLostError as error:
                line.refuse(error)
            else:
                view = self.membership.view()
                line.down(lambda line=line, view=view: line.caller.take_view(view, line))

    async def CreateContext(self, client):
        world = self.world
        async with self.names.taking(NAME, client) as (generation, parts):
            lease = pb.Lease(context_id=world.new_id(), name=NAME, generation=generation)
            lease.client, lease.duration_s, lease.retention_s = client, LEASE_S, world.retention_s
            self.leases.adopt(lease, world.now)
        grant = pb.ContextGrant(lease=lease, view=self.membership.view())
        for part in parts:
            grant.kept.extend(part.tensors)
        world.note("the name is granted", f"to {client}, as context {lease.context_id}")
        world.ledger.note_grant(lease, self._turn, list(grant.kept))
        return grant

    async def until_reported(self, among):
        give_up_at, waiting = self.world.now + 1, set(among)
        for key in sorted(waiting & self.workers.keys()):
            line = self.workers[key].line
            answer = functools.partial(line.up, functools.partial(waiting.discard, key))
            line.down(functools.partial(line.caller.after, REPORT_S, answer))
        while waiting & self.workers.keys() and self.world.now < give_up_at:
            await self.world.sleep(0.05)

    async def CloseContext(self, lease):
        await self.until_reported(self.leases.find(lease.context_id, None).holders)
        self.leases.find(lease.context_id, None)
        self._tell_ended(self.leases.end(lease.context_id, "it was closed"))

    async def Unkeep(self, lease, entries):
        await self.names.unkeep(self._resumed(lease.context_id).lease, entries)
        self.world.ledger.check_holder(lease)

    def _resumed(self, context_id):
        if self.leases.is_unknown(context_id) and not self.membership.is_complete:
            raise ClusterUnreachableError("the context has not resumed since a restart")
        return self.leases.find(context_id, None)

    async def Order(self):
        reply = await self.names.order(pb.NameOrder(name=NAME, action=pb.NameOrder.DISCARD))
        self.world.note("the name is closed", f"unconfirmed by {list(reply.unconfirmed)}")
        self.world.ledger.note_close(self._turn, not reply.unconfirmed)

    async def Admit(self, context_id, worker):
        context = self._resumed(context_id)
        if self.may_lack_names():
            raise ClusterUnreachableError("a worker may yet tell that its name has been taken")
        context.holders.add(worker)
        self.world.ledger.check_holder(context.lease)
        return context.lease

    def watch(self, line, lease, view):
        def hang_up():
            del self._watches[line]
            context.watches -= 1

        try:
            if view.coordinator != self.membership.incarnation:
                self._adopt(lease)
                self.names.end_outdated([NAME])
                self.membership.advance_past(view.id)
                self._announce()
            context = self.leases.find(lease.context_id, None)
        except ContextLostError as error:
            return line.refuse(error)
        context.watches, context.was_watched = context.watches + 1, True
        self._watches[line], line.on_hang_up = lease.context_id, hang_up
        self.renew(lease)
        self.wake_watchers(lease.context_id)

    def renew(self, lease):
        with contextlib.suppress(ContextLostError):
            self.leases.renew(self.leases.find(lease.context_id, None), self.world.now)

    def register(self, line, first):
        info, key, world = first.info, first.info.incarnation, self.world

        def ask(method, order, timeout_s):
            return self.call(info.address, method, order, timeout_s=timeout_s)

        def hang_up():
            self.membership.disconnect(key, world.now)
            if not world.at[info.address].is_up:
                self.membership.lose(key, "its process has ended")
                self._announce()

        is_late = key not in self.membership and self.membership.has_lost(key)
        try:
            self.membership.join(info)
        except WorkerLostError as error:
            return line.refuse(error)
        if is_late and first.named_contexts:
            world.note("a worker is back late after a restart", info.name)
        if key not in self.workers:
            self.membership.advance_past(first.view_id)
        self.workers[key], line.on_hang_up = types.SimpleNamespace(info=info, ask=ask), hang_up
        self.workers[key].line = line
        for lease in first.contexts:
            try:
                self._adopt(lease).holders.add(key)
            except ContextLostError:
                self._direct(key, lease.context_id)
        self.names.holders.register(key, first.named_contexts, first.fences)
        self.names.end_outdated(list(self.leases.by_name))
        self._announce()
        self._direct(key)

    def take_report(self, worker, part):
        if worker in self.workers:
            self.names.note(worker, part)

    def _adopt(self, lease):
        ledger = self.world.ledger
        if self.leases.is_unknown(lease.context_id) and ledger.is_replaced(lease):
            self.world.note("an earlier holder is back after a restart", lease.client)
        return self.leases.adopt(lease, self.world.now)

    def _tick(self):
        self.membership.tick(self.world.now)
        self._announce()
        for context in self.leases.expire(self.world.now):
            self._tell_ended(context)
        self.after(0.5, self._tick)

    def _announce(self):
        if self._announced != self.membership.revision:
            self._announced = self.membership.revision
            running = (worker.info.incarnation for worker in self.world.workers)
            self.world.ledger.counted_as_lost.update(filter(self.membership.has_lost, running))
            for key in sorted(self.workers.keys() - self.membership.incarnations):
                self.world.note("a worker is given up", key)
                self.workers.pop(key).line.refuse(WorkerLostError("it was given up"))
            for context_id in sorted(set(self._watches.values())):
                self.wake_watchers(context_id)

    def _end_outdated(self, context, why):
        self.world.note("a holder is replaced", f"{context.lease.client}: {why}")
        self.world.ledger.check_ending(context.lease)
        self._tell_ended(self.leases.end(context.lease.context_id, why))

    def _tell_ended(self, context):
        self.wake_watchers(context.lease.context_id)
        for key in sorted(context.holders & self.workers.keys()):
            self._direct(key, context.lease.context_id)

    def _direct(self, key, *ended):
        line, view_id = self.workers[key].line, self.membership.view_id
        line.down(lambda: line.caller.take_directive(view_id, ended))


class Hosted:
    """Stands in for `WorkerContext`. Without its client, it takes a while to finish its work."""

    def __init__(self, lease, worker, dial_peer, kept, predecessor, on_finished):
        self.lease, self.kept, self.received = lease, kept, 0
        self.dismissal = self.ending = None
        self._worker, self._predecessor, self._on_finished = worker, predecessor, on_finished

    def dismiss_client(self, why):
        if not self.dismissal:
            self.dismissal = why
            self._worker.after(self._worker.world.random.choice([0.01, 0.01, 2]), self.until_freed)

    def end(self, why):
        self.ending = self.ending or why

    def until_freed(self):
        if self._predecessor:
            self._predecessor.until_freed()
        if on_finished := self._on_finished:
            self._on_finished = None
            self.end(self.dismissal)
            on_finished(self)


class Worker(Process):
    """`Worker` and its `Registration`."""

    def __init__(self, world, place):
        super().__init__(world, place)
        self.info = pb.WorkerInfo(name=place, address=place, incarnation=world.new_id())
        self.memory = types.SimpleNamespace(lock=contextlib.nullcontext(), accounts=set(), bound=0)
        self.memory.recount = tuple
        self.names = worker_names.NamedContexts(self, self._drop, self._forget)
        self.contexts, self._endings, self._admitting = {}, {}, {}
        self._view_id, self._is_registered = 0, False
        self.after(world.random.uniform(0, 0.5), lambda: self.spawn(self._stay_registered()))

    def crash(self):
        super().crash()
        self.world.after(self.world.random.uniform(0, 3), lambda: Worker(self.world, self.place))

    def take_directive(self, view_id, ended):
        self._view_id, self._is_registered = view_id, True
        for context_id in ended:
            self._drop(context_id, ContextLostError("the coordinator has ended it"))

    async def Order(self, order):
        if order.action in (pb.NameOrder.FENCE, pb.NameOrder.DISCARD):
            if self._admitting:
                self.world.note("a fence overtakes an admission", self.place)
            self._admitting.clear()
        part = self.names.obey(order)
        if order.action == pb.NameOrder.DISCARD and part.generation < order.generation:
            self.world.ledger.note_discard(part.tensors)
        return part

    async def Stream(self, context_id, incarnation, is_resumed, changes):
        """One epoch, which carries all of the stream's changes. Each is taken once."""
        while True:
            if incarnation != self.info.incarnation:
                raise WorkerLostError("it was restarted")
            if context := self.contexts.get(context_id):
                break
            if is_resumed:
                raise self._endings.get(context_id, ContextLostError("it is gone")).anew()
            await self._ask_to_admit(context_id, incarnation)
        if why := context.dismissal or context.ending:
            raise why.anew()
        for change in changes[context.received :]:
            context.received += 1
            self.world.log(f"{self.place} takes {change.key}={change.id} of context {context_id}")
            context.kept.change([change])
            self.world.ledger.note_accepted(context.lease, incarnation, change)
            self.world.tempt_fate()

    async def _ask_to_admit(self, context_id, incarnation):
        thread, lease = object(), None
        self._admitting[thread] = context_id
        try:
            lease = await self.call(HUB, "Admit", context_id, incarnation)
        finally:
            is_current = self._admitting.pop(thread, None) is not None
        if is_current and context_id not in self.contexts:
            self.contexts[context_id] = self.names.open(lease, None)

    def _drop(self, context_id, why):
        self._admitting = {t: each for t, each in self._admitting.items() if each != context_id}
        self._endings.setdefault(context_id, why)
        if context := self.contexts.get(context_id):
            if not isinstance(why, WorkerLostError):
                self.world.ledger.dropped.add(context_id)
            context.dismiss_client(why)
            self.names.note_change(NAME)
            if context.ending:
                self._forget(context)

    def _forget(self, context):
        if context.lease.context_id in self._endings:
            self.contexts.pop(context.lease.context_id, None)

    def _report_leases(self):
        self._admitting.clear()
        return [context.lease for context in self.contexts.values() if not context.dismissal]

    async def _stay_registered(self):
        world, alone_since = self.world, self.world.now
        while True:
            try:
                await self._register()
            except WorkerLostError as error:
                self.info.incarnation = world.new_id()
                world.note("a worker joins anew", f"{self.place}, as {self.info.incarnation}")
                self.names.discard_all(error)
                for lease in self._report_leases():
                    self._drop(lease.context_id, error)
            if self._is_registered:
                self._is_registered, alone_since = False, world.now
            if world.now - alone_since > LEASE_S + world.retention_s:
                for context_id in list(self.contexts):
                    self._drop(context_id, ContextLostError("its lease expired"))
            await world.sleep(RETRY_S)

    def _register(self):
        line, key = Line(self), self.info.incarnation

        def report(name):
            if not line.ended.is_done:
                part = self.names.report(name)
                line.up(lambda: line.coordinator.take_report(key, part))

        self.names.on_change = lambda name: self.after(REPORT_S, lambda: report(name))
        first = pb.WorkerReport(info=self.info, contexts=self._report_leases())
        first.view_id = self._view_id
        first.named_contexts.extend(self.names.report_anew())
        first.fences.update(self.names.fences)
        line.up(lambda: line.coordinator.register(line, first))
        return line.ended


class Stream:
    """A client's stream to one worker. `simulation` shows that it keeps order across breaks."""

    def __init__(self, client, info):
        self.client, self.info, self.failure = client, info, None
        self._changes, self._receipts, self._sending = [], [], None
        self.is_started = self._is_resumed = False

    def put(self, change):
        self._changes.append(change)
        self.ask_receipt()

    def ask_receipt(self):
        self._receipts.append(receipt := Future())
        self.is_started = True
        if self.failure:
            receipt.set()
        elif not self._sending or self._sending.is_done:
            self._sending = self.client.spawn(self._send())
        return receipt

    def fail(self, error):
        self.failure = self.failure or error
        for receipt in self._receipts:
            receipt.set()

    async def _send(self):
        client, world, heard_at = self.client, self.client.world, self.client.world.now
        while self._receipts and not self.failure:
            hello = client.lease.context_id, self.info.incarnation, self._is_resumed
            receipts = self._receipts.copy()
            try:
                await client.call(self.info.address, "Stream", *hello, self._changes.copy())
            except ClusterUnreachableError as error:
                if world.now - max(heard_at, client.watched_since) > TRANSPORT_DEADLINE_S:
                    world.note("a client gives a worker up", f"{client.place}, {self.info.name}")
                    self.fail(WorkerLostError(str(error)))
                await world.sleep(RETRY_S)
            except WorkerLostError as error:
                self.fail(error)
            except AfieldError as error:
                client.end(error)
            else:
                self._is_resumed, heard_at = True, world.now
                del self._receipts[: len(receipts)]
                for receipt in receipts:
                    receipt.set()


class Client(Process):
    """A program, its `Session`, and its `Kept`, whose methods have their names here."""

    def __init__(self, world):
        super().__init__(world, f"client {world.new_id()}")
        self.lease = self.view = self.ending = None
        self.watched_since, self._streams, self._items = END_S, {}, {}
        self._sequence, self._leftovers = itertools.count(1), []

    async def work(self):
        world, draw = self.world, self.world.random
        try:
            await self._connect(5)
            for _ in range(draw.randrange(10)):
                await world.sleep(draw.choice([0, 0, 0.3, 2]) * draw.random())
                with contextlib.suppress(WorkerLostError):
                    await self._change_something()
            if draw.random() < 0.2:
                await world.sleep(CALM_S - world.now)
                self._require_open()
                world.ledger.check_holder(self.lease)
        except NameInUseError:
            world.note("a newcomer is refused", self.place)
        except (ContextLostError, ClusterUnreachableError) as error:
            world.log(f"{self.place} gets {error!r}")
        if self.lease:
            with contextlib.suppress(ContextLostError, ClusterUnreachableError):
                await self._close()

    async def clear_up(self):
        """The last client must get the name. It leaves nothing, in one way or the other."""
        await self._connect(END_S)
        if self.world.random.random() < 0.5:
            return await self.call(HUB, "Order")
        await self._delete(list(self._items))
        await self._close()

    def take_view(self, view, line=None):
        if self.ending:
            return
        self.view, present = view, {info.incarnation for info in view.workers}
        lost = {loss.incarnation for loss in view.losses}
        for key, stream in list(self._streams.items()):
            if key in lost or (view.complete and key not in present):
                stream.fail(WorkerLostError("it is no longer in the cluster"))
                if not stream.is_started:
                    del self._streams[key]
        for info in view.workers:
            self._streams.setdefault(info.incarnation, Stream(self, info))
        if line:
            self.watched_since = min(self.watched_since, self.world.now)
            line.up(lambda: line.coordinator.renew(self.lease))

    def end(self, why):
        assert isinstance(why, ContextLostError), f"a holder ended with {why!r}"
        if not self.ending:
            self.world.log(f"{self.place} ends: {why}")
            self.ending = why
            for stream in self._streams.values():
                stream.fail(why)

    async def _connect(self, for_s):
        asked = self.call_with_retries("CreateContext", self.place, for_s=for_s, timeout_s=40)
        grant = await asked
        self.lease = grant.lease
        self.take_view(grant.view)
        self.spawn(self._follow())
        self.world.tempt_fate()
        await self._adopt(grant.kept)

    async def _close(self):
        await self._await_arrival(self._running())
        self.end(ContextLostError("it was closed"))
        await self.call_with_retries("CloseContext", self.lease, for_s=2)

    async def _follow(self):
        while not self.ending:
            try:
                await self._watch()
            except ContextLostError as error:
                self.end(error)
            self.watched_since = END_S
            await self.world.sleep(RETRY_S)

    def _watch(self):
        line, view = Line(self), self.view

        def renew():
            if self.ending:
                line.cut()
            elif not line.is_broken:
                line.up(lambda: line.coordinator.renew(self.lease))
                self.after(LEASE_S / 4, renew)

        line.up(lambda: line.coordinator.watch(line, self.lease, view))
        self.after(LEASE_S / 4, renew)
        return line.ended

    async def _change_something(self):
        self._require_open()
        draw, live = self.world.random, [x for x in self._streams.values() if not x.failure]
        if self._items and draw.random() < 0.35:
            await self._delete([draw.choice(list(self._items))])
        elif live:
            keys = draw.sample(KEYS, draw.choice([1, 1, 2]))
            await self._keep({key: draw.choice(live) for key in keys})

    async def _keep(self, places):
        world, streams = self.world, list(dict.fromkeys(places.values()))
        for stream in streams:
            stream.ask_receipt()
        running = self._running()
        await self._await_arrival(running if len(running) > 1 else [])
        moved, changes = {}, {}
        for key, stream in places.items():
            entry = KeptTensor(key=key, id=world.new_id(), worker=stream.info.incarnation)
            entry.generation, entry.sequence = self.lease.generation, next(self._sequence)
            world.log(f"{self.place} keeps {key}={entry.id} on {stream.info.name}")
            if (old := self._items.get(key)) and old.worker != entry.worker:
                world.note("a key is moved", key)
                moved[key] = old
            changes[key], self._items[key] = world.ledger.begin(self.lease, key, entry), entry
            stream.put(entry)
        # Were this to raise, the context would have ended, and nothing could be removed.
        await self._await_arrival(streams)
        for key, old in moved.items():
            if places[key].failure:
                world.note("a move fails", key)
                self._items[key], old = old, self._items[key]
            self._leftovers.append(old)
        await self._remove_leftovers()
        for stream in streams:
            if stream.failure:
                raise stream.failure.anew()
        self._confirm(changes)

    async def _adopt(self, entries):
        latest = kept.latest(entries)
        for key, entry in latest.items():
            stream = self._streams.get(entry.worker)
            if stream and not (entry.loss or stream.failure):
                stream.ask_receipt()
            else:
                entry.loss = entry.loss or "it has just left the cluster"
            self._items[key] = entry
        self._leftovers += [x for x in entries if x.id != latest[x.key].id]
        await self._remove_leftovers()

    async def _delete(self, keys):
        self._require_open()
        await self._remove_leftovers()
        self.world.log(f"{self.place} deletes {keys}")
        changes = {key: self.world.ledger.begin(self.lease, key, None) for key in keys}
        self._leftovers += [self._items.pop(key) for key in keys]
        await self._remove_leftovers()
        self._confirm(changes)

    async def _remove_leftovers(self):
        streams = {x.worker: self._streams.get(x.worker) for x in self._leftovers}
        for entry in self._leftovers:
            stream, item = streams[entry.worker], self._items.get(entry.key)
            if stream and not stream.failure and not (item and item.worker == entry.worker):
                stream.put(KeptTensor(key=entry.key))
        await self._await_arrival(filter(None, streams.values()))
        failed = {worker for worker, stream in streams.items() if not stream or stream.failure}
        if unreached := [x for x in self._leftovers if x.worker in failed]:
            self.world.note("a lost key is removed", [x.key for x in unreached])
            await self.call_with_retries("Unkeep", self.lease, unreached)
        self._leftovers = []

    async def _await_arrival(self, streams):
        for receipt in [stream.ask_receipt() for stream in streams]:
            await receipt
        self._require_open()

    def _confirm(self, changes):
        for key, change in changes.items():
            self.world.note("a change is confirmed", f"{key}, to {self.place}")
            self.world.ledger.confirm(key, change)

    def _running(self):
        return [x for x in self._streams.values() if x.is_started and not x.failure]

    def _require_open(self):
        if self.ending:
            raise self.ending.anew()


class World(Timeline):
    def __init__(self, seed, log=lambda line: None):
        super().__init__(seed, log)
        draw, self.ledger, self.seen = self.random, Ledger(self), set()
        # By place, the process that was there last. And until when two places are cut apart.
        self.at, self._cuts, self.lines = {}, {}, {}
        self.retention_s, self._programs = draw.choice([0, 20]), []
        self._hazard, self._fate = draw.choice([0, 0.02, 0.05, 0.15]), draw.choice([0, 0.05, 0.2])
        Coordinator(self, settle_s=1)
        self._places = [Worker(self, place).place for place in "abc"[: draw.choice([1, 2, 2, 3])]]
        for _ in range(draw.randint(2, 8)):
            self.after(draw.uniform(0.5, FAULTS_END_S), lambda: self._start(Client.work))
        for _ in range(draw.randrange(8)):
            self.after(draw.uniform(1, FAULTS_END_S), self._strike)

    @property
    def workers(self):
        return [self.at[place] for place in self._places]

    def note(self, event, detail=""):
        self.seen.add(event)
        self.log(f"{event}: {detail}" if detail else event)

    def is_cut(self, one, other):
        return self._cuts.get(frozenset((one.place, other.place)), 0) > self.now

    def tempt_fate(self):
        """Faults at random times would seldom fall between two steps of a change."""
        if self.now < FAULTS_END_S and self.random.random() < self._fate:
            self.after(self.random.uniform(0, 0.03), self._strike)

    def sleep(self, for_s):
        self.after(max(for_s, 0), (woken := Future()).set)
        return woken

    async def wait(self, tasks, timeout):
        over = self.sleep(timeout)
        for task in tasks:
            task.listeners.append(lambda: all(x.is_done for x in tasks) and over.set())
        await over

    def run(self):
        """Gives the kinds of event that it has seen."""
        clock = types.SimpleNamespace(monotonic=lambda: self.now)
        clock.time_ns = lambda: int(self.now * 1e9)
        # Short sleeps are stretched, or polling would take most of the time.
        loop = types.SimpleNamespace(sleep=lambda for_s: self.sleep(max(for_s, 0.2)))
        loop.wait, loop.Lock = self.wait, lambda: Lock(self)
        with (
            mock.patch.multiple(coordinator_names, asyncio=loop, time=clock),
            mock.patch.object(worker_names, "WorkerContext", Hosted),
        ):
            try:
                self._run_until(lambda: self.now > CALM_S and self._are_done(), "hang: a client")
                self._start(Client.clear_up)
                self._run_until(self._are_done, "hang: the last client")
                self._run_until(self._is_clean, "leak: a context or a part of the name")
            finally:
                for process in self.at.values():
                    Process.crash(process)
        return self.seen

    def _run_until(self, is_over, what):
        while not is_over():
            assert self.now < END_S, f"{what} is still there"
            self.advance()

    def _are_done(self):
        return all(task.is_done or not client.is_up for client, task in self._programs)

    def _is_clean(self):
        coordinator = self.at[HUB]
        return not (
            len(coordinator.leases)
            or coordinator.names.holders.names
            or any(x.contexts or x.memory.accounts or x.names.statuses() for x in self.workers)
        )

    def _start(self, program):
        client = Client(self)
        self._programs.append((client, client.spawn(program(client))))

    def _strike(self):
        draw, coordinator = self.random, self.at[HUB]
        worker, for_s = draw.choice(self.workers), draw.uniform(0, LONGEST_FAULT_S)
        clients = [x for x, task in self._programs if x.is_up and x.lease and not task.is_done]
        client = draw.choice(clients) if clients else None
        match draw.randrange(10):
            case 0:
                self._crash_the_coordinator()
            case 1 | 2 if worker.is_up:
                self.note("a worker crashes", worker.place)
                worker.crash()
            case 3:
                self._cut(for_s, worker, coordinator, *draw.choice([[], clients]))
            case 4 if client:
                self.note("a client crashes", client.place)
                client.crash()
            case 5 | 6 if client:
                self.note("a client is suspended", f"{client.place}, for {for_s:.1f} s")
                client.suspend(for_s)
                if draw.random() < 0.4:
                    # It wakes to a newcomer that has come, and a coordinator that never knew.
                    self._start(Client.work)
                    self.after(for_s * draw.uniform(0.5, 1), self._crash_the_coordinator)
            case 7 if client:
                self._cut(for_s, client, coordinator)
            case 8 if client:
                self._cut(for_s, client, worker)
            case 9 if draw.random() < 0.3:
                self._start(_close_the_name)
        self._check_lines()
        if client and draw.random() < 0.3:
            self.after(draw.uniform(0, 1), lambda: self._start(Client.work))

    def _crash_the_coordinator(self):
        if self.at[HUB].is_up and self.now < FAULTS_END_S:
            self.note("the coordinator crashes")
            self.at[HUB].crash()
            self._check_lines()

    def _check_lines(self):
        for line in list(self.lines):
            line.check()

    def _cut(self, for_s, one, *others):
        for other in others:
            self.note("a line is cut", f"{one.place} to {other.place}, for {for_s:.1f} s")
            self._cuts[frozenset((one.place, other.place))] = self.now + for_s


async def _close_the_name(operator):
    with contextlib.suppress(ClusterUnreachableError):
        await operator.call(HUB, "Order", timeout_s=20)


def run(seeds):
    """Gives, for each kind of event and each limit, the seeds that have it."""
    seen = defaultdict(list)
    for seed in seeds:
        for event in simulation.run_seed(World, seed, "name_simulation.py"):
            seen[event].append(seed)
    return dict(seen)


def _report(seeds):
    for event, having in sorted(run(seeds).items()):
        mark = "LIMIT: " * (event in LIMITS)
        print(f"{len(having):7} seeds, first {having[0]:<6} {mark}{event}")


if __name__ == "__main__":
    simulation.main(World, __doc__, _report)
