"""Connections that break at any byte, on every leg."""

import contextlib

import numpy as np
import pytest

import afield as af
from rig import Rig
from scenes import in_thread, minutes_of_work

MiB = 2**20
LEGS = ["client to coordinator", "coordinator to worker", "direct"]
# About what TLS takes to connect again. Only a longer gap lets a call through.
HANDSHAKE = 5000


@pytest.fixture(scope="module")
def rig(module_daemons):
    rig = Rig(module_daemons)
    yield rig
    for process in (rig.coordinator, *(worker.process for worker in rig.workers.values())):
        assert "Traceback" not in process.log


@contextlib.contextmanager
def over(rig, leg):
    with rig.connect(direct=leg == "direct", shared_memory=False) as context:
        yield context, rig.front if leg == "client to coordinator" else rig.workers["a"].inward


@pytest.mark.parametrize("leg", LEGS)
def test_ten_thousand_increments_across_fifty_cuts_give_ten_thousand(rig, leg):
    with over(rig, leg) as (_, proxy):
        enough, done = proxy.cuts + 50, 0
        with proxy.cutting(HANDSHAKE, HANDSHAKE + 7000):
            counter = af.zeros((), dtype=af.int64)
            while proxy.cuts < enough:
                for _ in range(20):
                    counter += 1
                done += 20
                assert int(counter) == done <= 10_000
        # Without reads the frames grow, and each needs a gap that it fits in.
        with proxy.cutting(300, MiB):
            for _ in range(10_000 - done):
                counter += 1
            assert int(counter) == 10_000


@pytest.mark.parametrize("leg", LEGS)
def test_an_upload_and_a_read_that_are_cut_midway_arrive_whole(rig, leg):
    values = np.random.default_rng(0).integers(2**63, size=5 * MiB)
    with over(rig, leg) as (context, proxy), proxy.cutting(MiB // 4, 8 * MiB):
        before = proxy.cuts
        x = af.asarray(values).wait()
        between = proxy.cuts
        np.testing.assert_array_equal(x.numpy(), values)
        assert before + 4 < between < proxy.cuts - 4
        assert context.stats().live_bytes == values.nbytes


@pytest.mark.parametrize("shared_memory", [False, True])
def test_copies_between_workers_that_are_cut_each_take_the_value_of_their_moment(
    rig, shared_memory
):
    proxy = rig.workers["b"].inward
    gaps = (HANDSHAKE, HANDSHAKE + 5000) if shared_memory else (MiB // 8, 6 * MiB)
    with rig.connect(shared_memory=shared_memory) as context, proxy.cutting(*gaps):
        enough, x, copies = proxy.cuts + 12, af.arange(MiB // 2), []
        while proxy.cuts < enough:
            copies.append(x.to_device(context.devices[1]))
            x += 1
            copies[-1].wait()
        for moment, copy in enumerate(copies):
            assert af.all(copy == af.arange(MiB // 2, device=copy.device) + moment)


def test_a_worker_whose_registration_is_cut_again_and_again_stays_a_member(rig):
    proxy = rig.workers["a"].outward
    with rig.connect() as keeper, proxy.cutting(HANDSHAKE, HANDSHAKE + 5000):
        x, view_id, enough = af.arange(3).wait(), keeper.view_id, proxy.cuts + 8
        while proxy.cuts < enough:
            with rig.connect():
                assert int(af.sum(af.arange(4))) == 6
        assert (x.tolist(), keeper.view_id) == ([0, 1, 2], view_id)


def test_connecting_gets_past_cuts_within_the_handshake(rig):
    enough = rig.front.cuts + 8
    while rig.front.cuts < enough:
        with rig.front.cutting(HANDSHAKE // 10, 4 * HANDSHAKE):
            context = rig.connect(timeout=60)
        with context:
            assert int(af.sum(af.arange(4))) == 6


@pytest.mark.parametrize("leg", LEGS)
def test_a_cancel_that_is_issued_while_the_line_is_down_arrives(rig, leg):
    with over(rig, leg) as (context, proxy):
        kept = af.arange(3).wait()
        with af.CancellationManager() as manager:
            doomed = minutes_of_work()
        with proxy.stalled():
            manager.cancel()
            synced = in_thread(context.sync)
            proxy.cut_all()
        synced.result(60)
        with pytest.raises(af.CancelledError):
            doomed.wait()
        assert kept.tolist() == [0, 1, 2]
