"""The real state machines in a made-up world, where one seed decides all that goes wrong.

    python tests/faults/simulation.py 100000      that many seeds
    python tests/faults/simulation.py --seed 7    one seed again, with its events

Link, Membership, Leases and Scopes are the product's. The shells round them are modelled here.
"""

import argparse
import heapq
import itertools
import random

from afield_core.errors import AfieldError, ContextLostError, WorkerLostError
from afield_proto.stream.link import Link, read_hello
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease, WorkerInfo
from afield_service.coordinator.leases import Leases
from afield_service.coordinator.membership import Membership
from afield_service.worker.state.scopes import Scopes

FAULTS_END_S, END_S, TICK_S = 20, 100, 0.5
LEASE_S, GRACE_S, SETTLE_S = 8, 2, 4
# Room for four frames, so that the window is often full.
WINDOW_BYTES = 4 * 4200
REASON = pb.Failure(kind="afield.CancelledError", message="stop")


class Timeline:
    """Made-up time, and the draws that decide what goes wrong in it."""

    def __init__(self, seed, log):
        self.random, self.now, self._log = random.Random(seed), 0.0, log
        self._events, self._order, self._hazard = [], itertools.count(), 0
        self.new_id = itertools.count(1).__next__

    def advance(self):
        self.now, _, action = heapq.heappop(self._events)
        action()

    def log(self, line):
        self._log(f"{self.now:7.3f} {line}")

    def after(self, delay_s, action):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action))

    def every_tick(self, action):
        self.after(TICK_S, lambda: (action(), self.every_tick(action)))

    def goes_wrong(self):
        return self.now < FAULTS_END_S and self.random.random() < self._hazard

    def latency(self):
        return self.random.uniform(0, 3 if self.goes_wrong() else 0.02)


class World(Timeline):
    def __init__(self, seed, log=lambda line: None):
        super().__init__(seed, log)
        self.coordinator, self.processes, self.clients = Coordinator(self), {}, []
        self.workers = [Worker(self, name) for name in "abc"[: self.random.randint(1, 3)]]
        for _ in range(self.random.randint(1, 3)):
            self.after(self.random.uniform(0.5, 8), lambda: self.clients.append(Client(self)))
        for _ in range(self.random.randrange(6)):
            self.after(self.random.uniform(0, FAULTS_END_S - 10), self._crash_something)
        self._hazard = self.random.choice([0, 0.01, 0.05, 0.2])

    def call(self, action):
        """A control call, which may be late, lost or made twice."""
        for _ in range(1 + self.goes_wrong() - self.goes_wrong()):
            self.after(self.latency(), action)

    def run(self):
        while self.now < END_S and not (self.now > FAULTS_END_S and self._is_clean()):
            self.advance()
        for client in self.clients:
            assert not client.is_open, "hang: a client still waits"
        assert self._is_clean(), "leak: a context or a dead worker is still held"

    def _is_clean(self):
        members = set(self.coordinator.membership.incarnations)
        return (
            not any(client.is_open for client in self.clients)
            and not len(self.coordinator.leases)
            and not any(worker.contexts for worker in self.workers)
            and members == {worker.info.incarnation for worker in self.workers}
        )

    def _crash_something(self):
        victim = self.random.choice([self.coordinator, *self.workers, *self.clients])
        self.log(f"crash of a {type(victim).__name__}")
        victim.crash()


class Coordinator:
    def __init__(self, world):
        self.world = world
        self._start()
        world.every_tick(self._tick)

    def _start(self):
        self.is_up, self.leases, self._connected = True, Leases(), set()
        self.membership = Membership(self.world.new_id(), self.world.now, GRACE_S, SETTLE_S)

    def crash(self):
        if self.is_up:
            self.is_up = False
            self.world.after(self.world.random.uniform(0, 6), self._start)

    def _tick(self):
        if self.is_up:
            before = self.membership.view_id
            self.membership.tick(self.world.now)
            assert self.membership.view_id >= before
            for context in self.leases.expire(self.world.now):
                assert self.world.now - context.renewed_at > LEASE_S, "a lease ended early"

    def register(self, worker):
        """Gives the contexts that have ended."""
        if worker.info.incarnation not in self._connected:
            self.membership.join(worker.info)
            self._connected.add(worker.info.incarnation)
        self.membership.find(worker.info.incarnation)
        names = [info.name for info in self.membership.workers]
        assert len(names) == len(set(names)), "two members have one name"
        ended = []
        for hosted in worker.contexts.values():
            try:
                self.leases.adopt(hosted.lease, self.world.now)
            except ContextLostError:
                ended.append(hosted.lease.context_id)
        return ended

    def hang_up(self, incarnation):
        if incarnation in self._connected:
            self._connected.remove(incarnation)
            self.membership.disconnect(incarnation, self.world.now)

    def renew(self, lease, last_view):
        if last_view.coordinator != self.membership.incarnation:
            self.leases.adopt(lease, self.world.now)
            self.membership.advance_past(last_view.id)
        self.leases.find(lease.context_id, lease.context_key).renewed_at = self.world.now
        return self.membership.view()


class Worker:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self._silent_until = self._heard_at = 0.0
        self._incarnate()
        self._tick()
        world.every_tick(self._tick)

    def _incarnate(self):
        self.info = WorkerInfo(name=self.name, address=self.name, incarnation=self.world.new_id())
        self.contexts, self.world.processes[self.info.incarnation] = {}, self

    def crash(self):
        """Either its process is restarted, or it is cut off for a while."""
        self.world.coordinator.hang_up(self.info.incarnation)
        self._silent_until = self.world.now + self.world.random.uniform(0, 2 * GRACE_S)
        if self.world.random.random() < 0.5:
            self._incarnate()

    def _tick(self):
        world = self.world
        if world.coordinator.is_up and world.now >= self._silent_until:
            self._heard_at = world.now
            try:
                for context_id in world.coordinator.register(self):
                    del self.contexts[context_id]
            except WorkerLostError:
                self._incarnate()
        elif world.now - self._heard_at > LEASE_S:
            self.contexts.clear()

    def admit(self, hello):
        if hello.worker != self.info.incarnation:
            raise WorkerLostError("it was restarted")
        if hello.context_id not in self.contexts:
            coordinator = self.world.coordinator
            if hello.resume:
                raise ContextLostError("its lease expired")
            if not coordinator.is_up or coordinator.leases.is_unknown(hello.context_id):
                raise ConnectionError
            lease = coordinator.leases.find(hello.context_id, hello.context_key).lease
            self.contexts[hello.context_id] = Hosted(self.world, lease)
        return self.contexts[hello.context_id]


class End:
    """What a StreamDriver does with a Link."""

    def __init__(self, world):
        self.world, self.link, self.outbox, self.transport = world, Link(WINDOW_BYTES), [], None

    def flush(self):
        while self.transport and self.link.is_current(self.transport.epoch):
            if not (frame := self.link.pull(self._take_next, self.world.now)):
                return
            self.transport.send(self, frame)

    def _take_next(self, frame_bytes):
        if not self.outbox:
            return None
        # Some are too large for one frame, and are cut at other places after each break.
        envelope, draw = self.outbox.pop(0), self.world.random
        if draw.random() < 0.05:
            envelope.returned.append("x" * draw.randrange(40_000))
        return pb.ENVELOPE, envelope.SerializeToString()

    def receive(self, transport, frame):
        if self.link.is_current(transport.epoch):
            if fresh := self.link.accept(frame, self.world.now):
                self.take(pb.Envelope.FromString(bytes(fresh[1])))
            self.flush()


class Hosted(End):
    """A context on a worker. Its ops count up by one, unless they are cancelled."""

    def __init__(self, world, lease):
        super().__init__(world)
        self.lease, self.scopes = lease, Scopes(lambda: None, lambda envelope: None)
        self.arrived, self.count, self.told = 0, 0, set()

    def cancel(self, scope):
        self.scopes.update(scope)
        self.told.add(scope.id)

    def take(self, envelope):
        for scope in envelope.scopes:
            self.scopes.update(scope)
        [op] = envelope.answers
        self.arrived += 1
        assert op.request == self.arrived, "an op arrived twice, out of order, or not at all"
        scope = self.scopes[op.spec.shape[0]]
        is_doomed = any(each.id in self.told for each in scope.lineage())
        assert bool(scope.reason) == is_doomed, "a cancel was forgotten, or reached the wrong op"
        answer = pb.Answer(request=op.request, failure=REASON)
        if not scope.reason:
            self.count += 1
            answer.usage.live_tensors = self.count
        self.outbox.append(pb.Envelope(answers=[answer]))


class Transport:
    """One call. It keeps the order, may repeat a frame, and each end learns of a cut by itself."""

    def __init__(self, stream, hello_frame):
        self.world, self.stream, self.hosted = stream.world, stream, None
        self.epoch, self.is_cut, self._due = stream.link.epoch, False, {}
        self.world.after(self.world.latency(), lambda: self._arrive(hello_frame))
        self._early = []

    def send(self, source, frame):
        world, is_up = self.world, source is self.stream
        if world.goes_wrong():
            self.cut()
        for _ in range(0 if self.is_cut else 1 + world.goes_wrong()):
            due = self._due[is_up] = max(
                self._due.get(is_up, 0) + 1e-6, world.now + world.latency()
            )
            world.after(due - world.now, lambda: self._deliver(is_up, frame))

    def cut(self):
        if not self.is_cut:
            self.is_cut = True
            self.world.log(f"cut of epoch {self.epoch} to {self.stream.incarnation}")
            self.world.after(self.world.latency() + 0.05, self.stream.dial)
            if hosted := self.hosted:
                self.world.after(self.world.latency(), lambda: hosted.link.hang_up(self.epoch))

    def _arrive(self, hello_frame):
        try:
            hosted = self.world.processes[self.stream.incarnation].admit(read_hello(hello_frame))
        except AfieldError as error:
            return self.stream.fail(error)
        except ConnectionError:
            return self.cut()
        if not hosted.link.answer(hello_frame):
            return self.cut()
        self.hosted, hosted.transport = hosted, self
        hosted.flush()
        for frame in self._early:
            hosted.receive(self, frame)

    def _deliver(self, is_up, frame):
        if not self.hosted:
            self._early.append(frame)
        elif self.hosted not in self.world.processes[self.stream.incarnation].contexts.values():
            self.cut()
        else:
            (self.hosted if is_up else self.stream).receive(self, frame)


class WorkerStream(End):
    def __init__(self, client, incarnation):
        super().__init__(client.world)
        self.client, self.incarnation, self.has_failed = client, incarnation, False
        self.managers, self.known, self.answered, self.count = [], set(), 0, 0
        self.dial()

    @property
    def is_done(self):
        return self.has_failed or self.answered == len(self.managers)

    def dial(self):
        if self.client.is_open and not self.has_failed:
            lease = self.client.lease
            hello = pb.Hello(
                context_id=lease.context_id, context_key=lease.context_key, worker=self.incarnation
            )
            self.transport = Transport(self, self.link.dial(hello))
            self.flush()

    def fail(self, error):
        self.world.log(f"the stream to {self.incarnation} fails: {error}")
        self.has_failed = True
        self.link.hang_up(self.link.epoch)
        if isinstance(error, ContextLostError):
            self.client.is_open = False

    def issue(self, manager):
        self.managers.append(manager)
        envelope = pb.Envelope(
            answers=[{"request": len(self.managers), "spec": {"shape": [manager]}}]
        )
        for each in reversed(self.client.lineage(manager)):
            if each not in self.known:
                self.known.add(each)
                envelope.scopes.add(id=each, parent=self.client.parents[each])
        self.outbox.append(envelope)
        self.flush()

    def take(self, envelope):
        [answer] = envelope.answers
        self.answered += 1
        assert answer.request == self.answered, "an answer came twice, out of order, or not at all"
        if answer.HasField("failure"):
            lineage = self.client.lineage(self.managers[answer.request - 1])
            assert self.client.cancelled.intersection(lineage), "nobody cancelled this op"
        else:
            self.count += 1
            assert answer.usage.live_tensors == self.count, "an op ran more than once"

    def cancel(self, manager):
        worker = self.world.processes[self.incarnation]
        if worker.info.incarnation == self.incarnation and self.client.id in worker.contexts:
            worker.contexts[self.client.id].cancel(pb.Scope(id=manager, reason=REASON))


class Client:
    def __init__(self, world):
        self.world, self.id, self.is_open = world, world.new_id(), world.coordinator.is_up
        self.lease = Lease(context_id=self.id, context_key=b"%d" % self.id, duration_s=LEASE_S)
        self.streams, self.parents, self.cancelled = {}, {1: 0}, set()
        self._steps_left = world.random.randrange(10, 60)
        if self.is_open:
            world.coordinator.leases.adopt(self.lease, world.now)
            self._take_view(world.coordinator.membership.view())
            world.every_tick(lambda: self.is_open and world.call(self._renew))
            self._step()

    def crash(self):
        self.is_open = False

    def lineage(self, manager):
        return [manager, *self.lineage(self.parents[manager])] if manager else []

    def _renew(self):
        if self.is_open and self.world.coordinator.is_up:
            try:
                view = self.world.coordinator.renew(self.lease, self.view)
            except ContextLostError:
                return self.crash()
            is_same = (
                view.coordinator == self.view.coordinator and view.workers == self.view.workers
            )
            assert view.id >= self.view.id + (not is_same), "the view ID did not rise"
            self._take_view(view)

    def _take_view(self, view):
        self.view, present = view, {info.incarnation for info in view.workers}
        lost = {loss.incarnation for loss in view.losses}
        assert not lost & present, "a lost worker came back"
        for incarnation, stream in self.streams.items():
            is_gone = incarnation in lost or (view.complete and incarnation not in present)
            if is_gone and not stream.has_failed:
                stream.fail(WorkerLostError("it is no longer in the cluster"))
        for incarnation in sorted(present - self.streams.keys()):
            self.streams[incarnation] = WorkerStream(self, incarnation)

    def _step(self):
        world, draw = self.world, self.world.random
        if not self.is_open:
            return
        streams = [stream for stream in self.streams.values() if not stream.has_failed]
        manager, self._steps_left = draw.choice(list(self.parents)), self._steps_left - 1
        if self._steps_left < 0:
            if all(stream.is_done for stream in streams):
                self.is_open = False
                return world.call(self._close)
        elif (kind := draw.random()) < 0.15:
            self.parents[len(self.parents) + 1] = draw.choice([0, manager])
        elif kind < 0.22:
            world.log(f"context {self.id} cancels manager {manager}")
            self.cancelled.add(manager)
            for stream in streams:
                world.call(lambda stream=stream: stream.cancel(manager))
        elif streams:
            for _ in range(draw.choice([1, 1, 8])):
                draw.choice(streams).issue(manager)
        world.after(draw.uniform(0, 0.4), self._step)

    def _close(self):
        coordinator = self.world.coordinator
        if coordinator.is_up and any(each.lease == self.lease for each in coordinator.leases):
            coordinator.leases.end(self.id, "it was closed")


def run_seed(world, seed, script):
    try:
        return world(seed).run()
    except (AssertionError, AfieldError) as error:
        replay = f"python tests/faults/{script} --seed {seed}"
        raise AssertionError(f"seed {seed}: {error}. To see it again: {replay}") from error


def main(world, doc, report):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("seeds", type=int, nargs="?", default=10_000)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    if arguments.seed is None:
        report(range(arguments.seeds))
    else:
        world(arguments.seed, print).run()


def run(seeds):
    for seed in seeds:
        run_seed(World, seed, "simulation.py")


def _report(seeds):
    run(seeds)
    print(f"{len(seeds)} seeds: each op ran once, nothing hung and nothing leaked")


if __name__ == "__main__":
    main(World, __doc__, _report)
