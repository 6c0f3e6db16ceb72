import copy
import pickle

import numpy as np
import pytest

import afield as af

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_or_a_pickle_has_the_values_and_memory_of_its_own(ctx, duplicate):
    x = af.asarray(VALUES)
    twin = duplicate(x)
    x += 1
    assert isinstance(twin, af.Tensor)
    np.testing.assert_array_equal(twin.numpy(), VALUES, strict=True)


def test_deepcopy_stays_on_the_tensors_worker(ctx):
    x = af.asarray(VALUES, device=ctx.devices[1])
    reads = ctx.stats().reads
    first, second = copy.deepcopy([x, x])
    assert first is second
    assert (first.device, ctx.stats().reads) == (x.device, reads)


def test_dlpack_carries_values_both_ways(ctx):
    x = af.from_dlpack(VALUES)
    np.testing.assert_array_equal(np.from_dlpack(x.T), VALUES.T, strict=True)
    assert x.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=True) is not None
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        af.from_dlpack(VALUES, copy=False)


@pytest.mark.parametrize("result", [lambda x: VALUES + x, lambda x: VALUES @ x.T, np.exp, np.sum])
def test_numpy_on_the_left_gives_a_tensor(ctx, result):
    x = af.asarray(VALUES, device=ctx.devices[1])
    assert result(x).device == x.device


def test_repr_shows_the_values_and_where_they_are(ctx):
    x = af.asarray([1, 2])
    assert repr(x) == f"Tensor([1, 2], shape=(2,), dtype=int64, device={x.device})"


@pytest.mark.parametrize("shape", [(10**6,), (1000, 1000), (2, 7, 10**4)])
def test_printing_a_huge_tensor_fetches_only_its_edges(ctx, shape):
    values = np.arange(np.prod(shape)).reshape(shape)
    x = af.arange(values.size).reshape(shape)
    before = ctx.stats().bytes_received
    assert str(x) == str(values)
    assert str(values.max()) in repr(x)
    assert ctx.stats().bytes_received - before < 2000


def test_a_failed_tensor_can_still_be_printed(ctx):
    assert "<IndexError: index 5" in repr(af.zeros(2)[af.asarray([5])])


def test_a_tensor_is_unhashable_and_compares_with_other_objects_by_their_rules(ctx):
    x = af.asarray(0.1) + 0.2
    assert (x == object()) is False
    with pytest.raises(TypeError, match="unhashable"):
        hash(x[...])
