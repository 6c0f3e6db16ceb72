"""A real GPU, used as the manual says: its memory, its cancels, and the processes around it."""

import os
import time

import numpy as np
import pytest

import afield as af
from contexts import as_default, out_of_sight
from differential.draws import DTYPES
from usage import until_busy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def cluster():
    # The client has started CUDA too, and the GPU fills before the workers' limit is reached.
    torch.ones(1, device="cuda:0")
    with (
        af.connect(workers=2, backend="torch", memory_limit="1000GiB") as context,
        out_of_sight(context),
    ):
        yield context


@pytest.fixture
def ctx(cluster):
    with as_default(cluster), af.device(cluster.devices[1]):
        yield cluster


@pytest.fixture(scope="module")
def gpu_bytes():
    return torch.cuda.get_device_properties(0).total_memory


def test_a_worker_offers_its_cpu_and_then_each_gpu(ctx):
    kinds = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    assert [device.name for device in ctx.devices] == [
        f"worker-{worker}/{kind}" for worker in range(2) for kind in kinds
    ]
    x = af.ones((1000, 1000), dtype=af.float32)
    assert (x.device.kind, float((x @ x).mean())) == ("cuda:0", pytest.approx(1000))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_survives_copies_between_the_cpu_and_two_workers_on_one_gpu(ctx, dtype):
    bits = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=2**22)
    values = bits.astype(np.uint8).view(dtype).reshape(256, -1)
    (cpu, gpu, *_), (far_cpu, far_gpu, *_) = (worker.devices for worker in ctx.workers)
    x = af.asarray(values).T[::-1]
    for device in (far_gpu, far_cpu, gpu, cpu, gpu):
        x = x.to_device(device)
    assert (x.device, x.numpy().tobytes()) == (gpu, values.T[::-1].tobytes())


def test_products_and_convolutions_keep_single_precision(ctx):
    # TF32 has ten bits of fraction, and would take this for 1.
    near_one = 1 + 2**-12
    x, eye = af.full((512, 512), near_one, dtype=af.float32), af.eye(512, dtype=af.float32)
    for product in (
        x @ eye,
        af.stack([x, x]) @ af.stack([eye, eye]),
        x.astype(af.complex64) @ eye,
        af.tensordot(x, eye, axes=1),
        af.einsum("ij,jk->ik", x, eye),
        af.nn.conv2d(x.reshape(2, 16, 16, 512), eye.reshape(1, 1, 512, 512)),
    ):
        assert (product.numpy() == near_one).all()


def test_a_long_product_of_halves_is_summed_in_single_precision(ctx):
    a, b = np.random.default_rng(0).normal(size=(2, 16, 2**16)).astype(np.float16)
    product = af.asarray(a) @ af.asarray(b).T
    exact = a.astype(float) @ b.astype(float).T
    np.testing.assert_allclose(product.numpy(), exact, rtol=2**-11, atol=0.02)


def test_a_tensor_too_large_for_the_gpu_fails_its_op_and_spares_the_others(ctx, gpu_bytes):
    kept = af.arange(3)
    huge = af.broadcast_to(af.ones((), af.uint8), (gpu_bytes + 1,))
    for failed in (af.zeros(huge.shape, af.uint8), huge + 1, huge.copy()):
        with pytest.raises(af.ResourceExhaustedError, match="cuda:0 is out of memory"):
            failed.wait()
    assert (kept + 1).tolist() == [1, 2, 3]


def test_the_memory_of_dropped_tensors_is_used_again(ctx, gpu_bytes):
    before = ctx.stats().live_bytes
    for turn in range(100):
        assert int(af.full(gpu_bytes // 50, turn, dtype=af.uint8)[::-1][0]) == turn
    assert ctx.stats().live_bytes == before


def test_a_cancel_stops_a_long_product_and_leaves_the_gpu_free(ctx):
    kept, x = af.arange(3), af.ones((8192, 8192)).wait()
    with af.CancellationManager() as manager:
        result = x
        # Some minutes of work.
        for _ in range(10_000):
            result = result @ x
    # A worker spins while it waits for the GPU.
    until_busy(ctx.workers[0].pid, cpu_s=1)

    manager.cancel("enough of that")

    began = time.monotonic()
    with pytest.raises(af.CancelledError, match="enough of that"):
        result.wait()
    assert ((kept + 1).tolist(), float((x @ x)[0, 0])) == ([1, 2, 3], 8192)
    assert time.monotonic() - began < 10


def test_a_users_function_can_use_the_gpu_although_its_worker_has_started_cuda(ctx):
    def doubled(x):
        import torch

        return (torch.tensor(x, device="cuda:0") * 2).cpu().numpy(), os.getpid()

    x = af.arange(3.0).wait()
    values, pid = af.py_function(doubled)(x)
    assert (values.device, values.tolist()) == (x.device, [0, 2, 4])
    assert int(pid) != ctx.workers[0].pid


def test_from_dlpack_takes_a_tensor_that_is_on_the_gpu(ctx):
    x = af.from_dlpack(torch.arange(6, device="cuda:0").reshape(2, 3).T)
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_checkpoint_goes_from_the_gpu_to_any_device(ctx, tmp_path):
    path, weights = tmp_path / "run.safetensors", af.Variable([1.0, 2.0])
    af.save(path, {"weights": weights, "counts": af.arange(4)[::-2]})
    weights.assign([0.0, 0.0])
    af.load(path, into={"weights": weights})
    assert (weights.device.kind, weights.numpy().tolist()) == ("cuda:0", [1, 2])
    for device in ctx.devices:
        counts = af.load(path, device=device)["counts"]
        assert (counts.device, counts.tolist()) == (device, [3, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_network_has_the_gradients_that_it_has_on_the_cpu(ctx, dtype):
    rng = np.random.default_rng(0)
    shapes = [(32, 12, 12, 3), (3, 3, 3, 8), (8, 10)]
    arrays, labels = [rng.normal(size=x).astype(dtype) for x in shapes], rng.integers(10, size=32)

    def gradients(device):
        with af.device(device), af.GradientTape() as tape:
            images, filters, weights = sources = [af.Variable(x) for x in arrays]
            pooled = af.nn.max_pool2d(af.nn.relu(af.nn.conv2d(images, filters)), 2)
            logits = af.nn.layer_norm(pooled.mean(axis=(1, 2))) @ weights
            loss = af.nn.sparse_softmax_cross_entropy(logits, labels).mean()
        return tape.gradient(loss, sources)

    for found, wanted in zip(gradients(ctx.devices[1]), gradients(ctx.devices[0]), strict=True):
        assert found.device.kind == "cuda:0"
        error = 200 * np.finfo(dtype).eps * np.abs(wanted.numpy()).max()
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=0, atol=error, strict=True)
