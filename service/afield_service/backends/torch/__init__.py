"""The PyTorch backend."""

import logging

import torch

from afield_service.backends.torch.device import TorchDevice

_log = logging.getLogger("afield.worker")


def devices() -> list[TorchDevice]:
    # TF32 and half-precision sums would lose far more than NumPy's last bits.
    torch.backends.fp32_precision = "ieee"
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    names = ["cpu", *(f"cuda:{index}" for index in range(_usable_gpus()))]
    return [TorchDevice(name, torch.device(name)) for name in names]


def _usable_gpus() -> int:
    """Until CUDA has started, PyTorch counts through NVML, which may see more than it can use."""
    if not (seen := torch.cuda.device_count()):
        return 0
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        _log.warning("%d GPU(s) are left out, since CUDA cannot start: %s", seen, error)
        return 0
    return int(torch.cuda.device_count())
