"""A write or an assignment that fails costs its target nothing, and is never passed over."""

import warnings

import numpy as np
import pytest

import afield as af
from scenes import failing, minutes_of_work

BAD_WRITES = {
    "index": lambda q: q.__setitem__(af.asarray([0, 99]), 1),
    "mask": lambda q: q.__setitem__(q >= 0, af.ones(2)),
    "value": lambda q: q.__setitem__(slice(1), failing()),
    "operand": lambda q: q.__iadd__(failing()),
}


@pytest.mark.parametrize("write", BAD_WRITES.values(), ids=BAD_WRITES)
def test_a_target_fails_until_the_error_is_raised_and_then_holds_its_old_values(client, write):
    q = af.arange(4.0)
    alias = q[::2]
    write(q)
    q += 1
    q[1:] += 1
    q[...] = 7
    computed_meanwhile = q + 1
    with pytest.raises((IndexError, ValueError), match="4 writes were skipped") as raised:
        alias.numpy()
    assert q.tolist() == [0, 1, 2, 3]
    q += 1
    assert alias.tolist() == [1, 3]
    with pytest.raises(raised.type):
        computed_meanwhile.numpy()


def test_a_bad_index_at_the_end_of_a_large_write_changes_nothing(client):
    q, places = af.zeros(2**21), af.arange(1, 2**21 + 1)
    q[places] = 1
    with pytest.raises(IndexError, match="1 write was skipped"):
        q.wait()
    assert float(q.sum()) == 0


@pytest.mark.parametrize("way", ["sync", "manager", "other worker"])
def test_any_way_of_raising_the_error_counts_the_writes_and_gives_the_target_back(client, way):
    q = af.arange(3)
    with af.CancellationManager() as manager:
        q[af.asarray([9])] = 1
        q += 1
    elsewhere = q.to_device(client.devices[1])
    wait = {"sync": client.sync, "manager": manager.wait, "other worker": elsewhere.numpy}[way]
    with pytest.raises(IndexError, match="2 writes were skipped"):
        wait()
    assert q.tolist() == [0, 1, 2]


def test_printing_a_target_does_not_count_as_raising_its_error(client):
    q = af.arange(3)
    q[af.asarray([9])] = 1
    assert "IndexError" in repr(q)
    with pytest.raises(IndexError):
        q.numpy()


@pytest.mark.parametrize("raised_by", ["a read", "the manager"])
def test_a_cancel_leaves_the_targets_of_writes_that_had_not_begun(client, raised_by):
    q, r = af.arange(3).wait(), af.arange(3, device=client.devices[1]).wait()
    with af.CancellationManager() as manager:
        blockers = [minutes_of_work(device) for device in client.devices]
        q += np.ones(3, int)
        r[0] = 5
    manager.cancel()
    for wait in [q.numpy, r.numpy] if raised_by == "a read" else [manager.wait]:
        with pytest.raises(af.CancelledError):
            wait()
    assert q.tolist() == r.tolist() == [0, 1, 2]
    del blockers


def test_a_write_from_a_tensor_whose_failure_was_seen_is_a_failure_of_its_own(client):
    bad, q = failing(), af.zeros(1)
    with pytest.raises(IndexError):
        bad.numpy()
    q += bad
    with pytest.raises(IndexError, match="skipped"):
        client.sync()
    assert q.tolist() == [0]


READS = {
    "numpy": lambda v, _: v.numpy(),
    "value": lambda v, _: v.value.numpy(),
    "computed": lambda v, _: float(af.sum(v * 2)),
    "save": lambda v, folder: af.save(folder / "v.safetensors", {"v": v}),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "traced"])
def test_failed_assignments_are_raised_once_at_the_next_read(client, tmp_path, read, is_traced):
    v, table, unrelated = af.Variable(0.0), af.asarray([1.0, 2.0]), af.ones(1)

    def step(label):
        v.assign(v + table[label])

    for label in (0, 9, 1, 9, 0):
        (af.function(step) if is_traced else step)(af.asarray(label))
    assert unrelated.tolist() == [1]
    with pytest.raises(IndexError, match="2 writes were skipped"):
        read(v, tmp_path)
    assert not list(tmp_path.iterdir())
    read(v, tmp_path)
    assert float(v) == 4


@pytest.mark.parametrize(
    "loss_of", [lambda w, y: af.nn.sparse_softmax_cross_entropy(w[:1], y), af.nn.embedding]
)
def test_a_bad_label_in_training_is_one_failure(client, loss_of):
    weights = af.Variable(af.zeros((2, 3)))
    optimizer = af.nn.Adam(weights)

    def step(labels):
        with af.GradientTape() as tape:
            loss = af.mean(loss_of(weights, labels))
        optimizer.step(tape.gradient(loss, weights))
        return loss

    for take in (step, af.function(step)):
        with pytest.raises((IndexError, ValueError)):
            float(take(af.asarray([7])))
        assert np.isfinite(float(take(af.asarray([1]))))
        client.sync()


def test_a_failed_assignment_troubles_no_other_client(client, cluster):
    mine = af.Variable(1.0, "w", "failed assignments")
    mine.assign_add(failing()[0])
    client.stats()
    with af.connect(cluster.address):
        assert float(af.Variable(0.0, "w", "failed assignments")) == 1
    with pytest.raises(IndexError):
        float(mine)
    mine.delete()


def test_a_cancelled_assignment_is_no_failure(client):
    v = af.Variable(1.0).wait()
    with af.CancellationManager() as manager:
        v.assign(minutes_of_work().sum())
    manager.cancel()
    assert float(v) == 1
    with warnings.catch_warnings(action="error"):
        client.close()


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_small_write_that_fails_halfway_leaves_no_readable_target(client, is_alone):
    q, other = af.asarray([2, 2, 2]), af.arange(3)
    for powers in ([1, 1, 1], [2, -1, 2]):
        exponents = af.asarray(powers).wait()
        for _ in range(0 if is_alone else 500):
            other += 0
        q **= exponents
    for _ in range(2):
        with pytest.raises(ValueError, match="negative integer powers"):
            q.numpy()
    q[...] = 5
    assert (q.tolist(), other.tolist()) == ([5, 5, 5], [0, 1, 2])


def test_a_cancel_counts_each_write_of_a_long_queue_and_leaves_its_views(client):
    q, bad = af.arange(5.0).wait(), failing()
    with af.CancellationManager() as manager:
        blocker, made = minutes_of_work(), []
        for _ in range(300):
            q[1:] += q[:-1] * 2
            made.append((q[2:], q + 1, bad + 1))
    manager.cancel()
    with pytest.raises(af.CancelledError, match="300 writes were skipped"):
        q.numpy()
    for view, skipped, failed in made[::60]:
        assert view.tolist() == [2, 3, 4]
        with pytest.raises(af.CancelledError):
            skipped.numpy()
        with pytest.raises(IndexError):
            failed.numpy()
    del blocker
