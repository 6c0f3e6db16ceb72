import copy
import gc
import threading

import numpy as np
import pytest

import afield as af


def test_a_variable_aliases_nothing(ctx):
    initial = af.ones(2)
    v = af.Variable(initial)
    other, earlier, view, assigned = af.Variable(v), v.value, v[:], af.full(2, 5.0)
    initial += 1
    earlier += 10
    assert v.tolist() == [1, 1]
    v.assign(assigned)
    assigned += 1
    v += 1
    assert [x.tolist() for x in (v, other, earlier, view)] == [[6, 6], [1, 1], [11, 11], [1, 1]]
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 3


def test_a_variable_is_an_operand_and_takes_augmented_and_item_assignment(ctx):
    v = same = af.Variable(np.arange(4.0, dtype="float32"), "weights")
    v *= 2
    v -= np.ones(4)
    v[0] = 9
    assert v is same
    assert ((v @ v).item(), v.dtype, np.asarray(v).tolist()) == (116, af.float32, [9, 1, 3, 5])
    assert repr(copy.deepcopy(v)).startswith("Variable('weights', Tensor([9., 1., 3., 5.]")


def test_a_failed_or_cancelled_assignment_leaves_the_last_completed_value(ctx):
    v = af.Variable([1.0])
    v.assign_add(1)
    v.assign(af.ones(2)[af.asarray([9])])
    with af.CancellationManager() as manager:
        v.assign_add(af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5))))
    manager.cancel()
    with pytest.raises(IndexError):
        v.tolist()
    assert v.tolist() == [2]
    ctx.sync()


def test_an_assignment_that_does_not_fit_is_refused_at_the_call(ctx):
    v = af.Variable([1, 2])
    with pytest.raises(ValueError, match=r"shape \(2,\) cannot take a value of shape \(1,\)"):
        v.assign([1])
    with pytest.raises(TypeError, match="int64 cannot take a value of float"):
        v.assign_add(0.5)


def test_a_variable_counts_toward_the_contexts_memory_until_it_is_dropped(ctx):
    # What earlier tests have left in cycles could otherwise be freed meanwhile.
    gc.collect()
    before = ctx.stats().live_bytes
    v = af.Variable(af.zeros(1000)).assign_add(1)
    assert ctx.stats().live_bytes == before + v.nbytes
    del v
    assert ctx.stats().live_bytes == before


def test_clients_share_a_variable_in_a_container_and_every_addition_counts(ctx):
    def count(context):
        with context, af.device(context.devices[0]):
            shared = af.Variable(af.zeros(50_000), "count", "totals")
            add_traced = af.function(lambda: shared.assign_add(1))
            for _ in range(100):
                shared.assign_add(1)
                add_traced()

    threads = [threading.Thread(target=count, args=(af.connect(ctx.address),)) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))

    shared = af.Variable(af.zeros(50_000), "count", "totals")
    assert (shared.min().item(), shared.max().item()) == (600, 600)
    with pytest.raises(ValueError, match=r"'count' in container 'totals' is float64 of shape"):
        af.Variable(0, "count", "totals")
    shared.delete()
    with pytest.raises(LookupError, match="was deleted"):
        shared.numpy()
    fresh = af.Variable(7, "count", "totals")
    assert fresh.item() == 7
    fresh.delete()


@pytest.mark.parametrize("start", [5, [5, 6]])
@pytest.mark.parametrize("sign", ["**", "//", "%", "&", "|", "^", "<<", ">>"])
def test_every_augmented_assignment_changes_the_variable_itself(ctx, sign, start):
    v, due = af.Variable(start), np.array(start)
    for each in (v, due):
        exec(f"v {sign}= 2", {"v": each})
    assert v.tolist() == due.tolist()
