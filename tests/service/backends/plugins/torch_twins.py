"""Two PyTorch devices on the CPU, which stand in for a CPU and a GPU."""

import torch

from afield_service.backends.torch.device import TorchDevice


class Twin(TorchDevice):
    def compute(self, call, operands):
        # A GPU would refuse them. The CPU cannot tell.
        assert all(x.base.owner is self for x in operands if hasattr(x, "layout"))
        return super().compute(call, operands)


def devices():
    return [Twin(f"twin:{index}", torch.device("cpu")) for index in range(2)]
