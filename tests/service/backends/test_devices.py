"""Two devices on one worker: those of a test's own backend, PyTorch's on the CPU, and a GPU."""

import importlib.util
import os

import numpy as np
import pytest

import afield as af
from contexts import as_default, out_of_sight
from differential.programs import run_program
from usage import until_busy, until_idle

# The kinds of each worker's two devices.
KINDS = {"boxes": ["box:0", "box:1"], "twins": ["twin:0", "twin:1"], "torch": ["cpu", "cuda:0"]}


@pytest.fixture(scope="module", params=KINDS)
def cluster(request, path_to_test_backends):
    backend = request.param
    if backend != "boxes" and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    if backend == "torch" and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("there is no GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", path_to_test_backends, prepend=os.pathsep)
        context = af.connect(workers=2, backend=backend, memory_limit="1GiB")
    with context, out_of_sight(context):
        assert [device.kind for device in context.workers[0].devices[:2]] == KINDS[backend]
        yield context


@pytest.fixture
def ctx(cluster):
    """Its tensors go to the first worker's second device, unless a test names another."""
    with as_default(cluster), af.device(cluster.devices[1]):
        yield cluster


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_over_all_devices_leaves_the_same_arrays_as_numpy(cluster, seed):
    with as_default(cluster):
        run_program(cluster, seed)


def test_a_copy_within_a_worker_is_a_copy_and_never_passes_the_client(ctx):
    first, second = ctx.devices[:2]
    x = af.asarray(np.arange(6.0).reshape(2, 3), device=first)
    before = ctx.stats()

    moved = x.T[::-1].to_device(second)
    x[...] = 0

    after = ctx.stats()
    assert (moved.device, moved.tolist()) == (second, [[2, 5], [1, 4], [0, 3]])
    assert after.bytes_copied - before.bytes_copied == 48
    assert (after.bytes_sent, after.bytes_received) == (before.bytes_sent, before.bytes_received)


def test_a_large_tensor_goes_round_every_device_unchanged(ctx):
    values = np.asfortranarray(np.random.default_rng(0).random((1500, 1000)))
    x = af.asarray(values)
    for device in ctx.devices:
        x = x.to_device(device)
    x += 1
    assert x.numpy().flags.f_contiguous
    np.testing.assert_array_equal(x.numpy(), values + 1)


def test_a_write_through_a_reversed_view_reaches_its_base(ctx):
    x = af.arange(6)
    backwards = x[::-1]
    backwards[:2] += af.asarray([10, 20], device=ctx.devices[0])
    backwards[af.asarray([5])] = -1
    x[1:] = x[:-1]
    assert x.tolist() == [-1, -1, 1, 2, 3, 24]


def test_an_index_out_of_range_fails_its_own_op_and_spares_the_device(ctx):
    x, beyond = af.arange(5.0), af.asarray([1, 7])
    logits = af.ones((2, 3))
    for failed in (x[beyond], af.take(x, beyond), af.take_along_axis(x, beyond, axis=0)):
        with pytest.raises(IndexError, match="7 is out of bounds"):
            failed.numpy()
    with pytest.raises(IndexError, match="labels must lie"):
        af.nn.sparse_softmax_cross_entropy(logits, beyond).numpy()
    assert float(x.sum()) == 10


def test_a_write_that_had_begun_fails_every_alias_until_all_is_overwritten(ctx):
    x = af.zeros(4, af.int64)
    tail = x[:1:-1]
    x **= af.asarray([1, 1, -1, 1])
    tail[...] = 2
    with pytest.raises(ValueError):
        tail.numpy()
    x[af.asarray([0, 1])] = 3
    assert x.tolist() == [3, 3, 2, 2]


def test_a_write_with_a_bad_index_changes_nothing(ctx):
    x = af.zeros(4)
    x[af.asarray([0, 9])] = 1
    x[2:] = 2
    with pytest.raises(IndexError):
        x.numpy()
    assert x.tolist() == [0] * 4


def test_a_traced_training_step_updates_a_variable(ctx):
    weights = af.Variable([1.0, 2.0])

    @af.function
    def step(x):
        with af.GradientTape() as tape:
            loss = af.sum((weights * x) ** 2)
        weights.assign_sub(0.25 * tape.gradient(loss, weights))
        return loss

    x = af.ones(2, device=ctx.devices[0])
    assert [float(step(x)) for _ in range(2)] == [5, 1.25]
    assert (weights.device, weights.numpy().tolist()) == (ctx.devices[1], [0.25, 0.5])


def test_a_gradient_comes_back_to_its_sources_device(ctx):
    x = af.asarray([1.0, 2.0], device=ctx.devices[0])
    gradient = af.grad(lambda x: af.sum(x * x))(x)
    assert (gradient.device, gradient.tolist()) == (x.device, [2, 4])


def test_a_variable_in_a_container_is_one_variable_from_either_device(ctx):
    af.Variable([0, 0], "count", "shared", device=ctx.devices[1])
    there, here = (af.Variable([0, 0], "count", "shared", device=d) for d in ctx.devices[:2])
    assert there.device == here.device == ctx.devices[1]
    there.assign_add(1)
    here.assign_add([1, 2])
    assert there.numpy().tolist() == (here + 0).tolist() == [2, 3]
    here.delete()


def test_a_users_function_gets_numpy_arrays_and_its_results_stay_on_the_device(ctx):
    x = af.arange(4.0)[::-1]
    declared = af.py_function(lambda x: np.cumsum(x), shape=(4,), dtype="float64")(x)
    first, second = af.py_function(lambda x: (x[:1] * 2, type(x) is np.ndarray))(x)
    declared += first
    assert (declared.device, declared.tolist()) == (x.device, [9, 11, 12, 12])
    assert bool(second)


def test_random_numbers_are_those_of_every_backend(ctx, shared_context):
    def draws(device):
        with af.device(device):
            rng = af.random.default_rng(7)
            return [rng.normal(size=3).tolist() for _ in range(2)]

    assert draws(ctx.devices[1]) == draws(shared_context.devices[0])


def test_the_memory_limit_counts_all_devices_together_and_views_once(ctx):
    before = ctx.stats().live_bytes
    x = af.zeros(600 * 2**20, dtype=af.uint8)
    view = x[::-2]
    assert ctx.stats().live_bytes - before == x.nbytes
    with pytest.raises(af.ResourceExhaustedError, match="--memory-limit"):
        x.to_device(ctx.devices[0]).wait()
    with pytest.raises(af.ResourceExhaustedError, match="--memory-limit"):
        af.broadcast_to(view, (4, view.size)).reshape(-1).wait()
    del x, view
    assert af.zeros(600 * 2**20, dtype=af.uint8, device=ctx.devices[0]).wait().size


LONG_KERNELS = {
    "in tiles": lambda: (
        af.broadcast_to(af.ones((4000, 4000)), (4000, 4000))
        @ af.broadcast_to(af.ones((4000, 1)), (4000, 25_000))
    ),
    "on the host": lambda: af.linalg.svd(af.random.default_rng(0).random((3000, 3000))).S,
    "too long for one kernel": lambda: af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5))),
}


@pytest.mark.parametrize("name", LONG_KERNELS)
def test_a_cancel_stops_a_running_kernel_and_keeps_the_tensors(ctx, name):
    pid, kept = ctx.workers[0].pid, af.arange(3).wait()
    # On a GPU these would be over too soon, and no processor time would tell.
    with af.device(ctx.devices[0]), af.CancellationManager() as manager:
        result = LONG_KERNELS[name]()
    until_busy(pid, cpu_s=1.5)

    manager.cancel("enough of that")

    assert until_idle(pid) < 1.5
    with pytest.raises(af.CancelledError, match="enough of that"):
        result.wait()
    assert (kept + 1).tolist() == [1, 2, 3]
