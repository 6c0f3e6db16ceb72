"""The PyTorch backend."""

import torch

from afield_service.backends.torch.device import TorchDevice


def devices() -> list[TorchDevice]:
    # TF32 and half-precision sums would lose far more than NumPy's last bits.
    torch.backends.fp32_precision = "ieee"
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    return [TorchDevice(name, torch.device(name)) for name in names]
