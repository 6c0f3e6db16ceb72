"""The smallest backend: two devices that only hold bytes, so that NumPy runs every op."""

import numpy as np

from afield_service.backends.accelerator import Accelerator
from afield_service.backends.resident import offset_of


def _view(x):
    return np.ndarray(x.shape, x.dtype, x.base.buffer, offset_of(x.layout), x.strides)


class Box(Accelerator):
    def __init__(self, name):
        self.name = name

    def allocate(self, nbytes):
        return bytearray(nbytes)

    def upload(self, flat):
        return bytearray(flat)

    def download(self, x):
        return _view(x).copy()

    def copy(self, target, source):
        assert target.base.owner is self
        _view(target)[...] = _view(source)


def devices():
    return [Box("box:0"), Box("box:1")]
