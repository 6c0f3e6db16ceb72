"""What only a GPU does, played by stand-ins that follow PyTorch and the DLPack standard."""

import numpy as np
import pytest

import afield as af

VALUES = np.arange(6.0).reshape(2, 3)
CPU, CUDA, PINNED = (1, 0), (2, 0), (3, 0)


class OnGpu:
    def __dlpack_device__(self):
        return CUDA

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != CPU or copy is False:
            raise BufferError("its capsule would point into the GPU's memory")
        return VALUES.__dlpack__(max_version=max_version, copy=True)


class OldProducer:
    def __init__(self, device):
        if device:
            self.__dlpack_device__ = lambda: device

    def __dlpack__(self, stream=None):
        return VALUES.__dlpack__()


@pytest.mark.parametrize("producer", [OnGpu(), *map(OldProducer, [CPU, PINNED, None])])
def test_from_dlpack_asks_for_a_host_copy_only_of_what_is_on_a_gpu(ctx, producer):
    np.testing.assert_array_equal(af.from_dlpack(producer).numpy(), VALUES, strict=True)


def test_from_dlpack_names_the_way_out_if_a_gpu_producer_cannot_be_asked(ctx):
    with pytest.raises(BufferError, match="Copy it to the CPU first"):
        af.from_dlpack(OldProducer(CUDA))


@pytest.mark.parametrize("error", [BufferError, ValueError])
def test_from_dlpack_refuses_every_copy_when_told_to(ctx, error):
    x = af.asarray(VALUES, device=ctx.devices[0])
    assert af.from_dlpack(x, device=x.device, copy=False) is x
    for source in (x, VALUES, OnGpu()):
        with pytest.raises(error, match="Leave out copy=False"):
            af.from_dlpack(source, device=ctx.devices[-1], copy=False)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def raising(error):
    def call(*_, **__):
        raise error

    return call


def test_from_dlpack_takes_a_tensor_of_pytorchs(ctx, torch):
    assert af.from_dlpack(torch.asarray(VALUES).T).tolist() == VALUES.T.tolist()


@pytest.mark.parametrize("by_cuda", [0, 1])
def test_only_the_gpus_that_cuda_can_use_are_listed(torch, monkeypatch, caplog, by_cuda):
    from afield_service.backends.torch import devices

    too_old = RuntimeError("The NVIDIA driver on your system is too old")
    for name, stand_in in {
        "_cuda_getDeviceCount": lambda: by_cuda,
        "_cuda_init": (lambda: None) if by_cuda else raising(too_old),
    }.items():
        monkeypatch.setattr(torch._C, name, stand_in, raising=False)
    for name, stand_in in {
        "_is_compiled": lambda: True,
        "_device_count_nvml": lambda: 2,
        "_cudart": object(),
        "_initialized": False,
        "_cached_device_count": None,
        "_queued_calls": [],
        "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    assert [device.name for device in devices()] == ["cpu", "cuda:0"][: 1 + by_cuda]
    assert ("2 GPU(s) are left out" in caplog.text and "too old" in caplog.text) == (not by_cuda)


@pytest.fixture
def device(torch):
    from afield_service.backends.torch.device import TorchDevice

    return TorchDevice("cuda:0", torch.device("cpu"))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
    ],
)
def test_a_gpu_library_that_finds_no_memory_exhausts_a_resource(
    torch, device, monkeypatch, message
):
    monkeypatch.setattr(torch, "empty", raising(RuntimeError(message)))
    with pytest.raises(af.ResourceExhaustedError, match="cuda:0 is out of memory") as caught:
        device.allocate(8)
    assert message in str(caught.value)


def test_an_allocation_that_the_host_refuses_exhausts_a_resource(device):
    with pytest.raises(af.ResourceExhaustedError):
        device.allocate(2**60)


def test_another_error_of_the_gpus_stays_what_it_is(torch, device, monkeypatch):
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(torch, "empty", raising(error))
    with pytest.raises(RuntimeError) as caught:
        device.allocate(8)
    assert caught.value is error
