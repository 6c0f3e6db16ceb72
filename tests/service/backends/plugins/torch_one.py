"""The PyTorch backend with only the device that AFIELD_TEST_DEVICE names, so the default one."""

import os

from afield_service.backends import torch


def devices():
    return [each for each in torch.devices() if each.name == os.environ["AFIELD_TEST_DEVICE"]]
