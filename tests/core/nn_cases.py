"""Operands and attributes on which inference is compared with the kernels of the training ops."""

import numpy as np

from afield_core.ops import indexing
from afield_core.ops.nn import images
from core.standard_cases import operands, subscript
from differential.draws import array, chance, integer, pick, shape


def floats(rng, of_shape):
    return array(rng, of_shape, np.dtype(pick(rng, ["float16", "float32", "float64"])))


def scatter_add(rng):
    (x, *index), attributes = subscript(rng, is_view=chance(rng, 0.5))
    try:
        values = np.asarray(indexing.GATHER.kernel(np, x, *index, **attributes))
    except IndexError:
        values = x
    return (values, *index), {**attributes, "shape": x.shape}


def normalizing(rng):
    x = floats(rng, shape(rng, integer(rng, 1, 3)))
    return (x,), {"axis": (integer(rng, -2, 2),)}


def cross_entropy(rng):
    rows, classes = shape(rng, integer(rng, 0, 2)), integer(rng, 1, 4)
    return (floats(rng, (*rows, classes)), np.asarray(rng.integers(classes, size=rows))), {}


def pool(rng):
    def pair(low, high):
        return integer(rng, low, high), integer(rng, low, high)

    window = pair(1, 3)
    padding = tuple(pair(0, size - 1) for size in window)
    geometry = {
        "window": window,
        "strides": pair(1, 2),
        "dilations": pair(1, 2),
        "padding": padding,
    }
    return (floats(rng, (integer(rng, 0, 2), *pair(2, 6), integer(rng, 0, 2))),), geometry


def windows(rng):
    given, geometry = pool(rng)
    return given, {**geometry, "fill": 0}


def overlap_add(rng):
    (x,), geometry = pool(rng)
    try:
        unfolded = images.WINDOWS.kernel(np, x, fill=0, **geometry)
    except ValueError:
        unfolded = x
    return (unfolded,), {**geometry, "shape": x.shape}


def conv2d(rng):
    (x,), geometry = pool(rng)
    return (x, floats(rng, (*geometry["window"], x.shape[3], integer(rng, 0, 3)))), geometry


def cofactors(rng):
    side = integer(rng, 1, 4)
    return (rng.normal(size=(*shape(rng, integer(rng, 0, 2)), side, side)),), {}


CASES = {
    "cofactors": cofactors,
    "scatter_add": scatter_add,
    "tanh_gradient": operands(2),
    "nn.gate": operands(2),
    "nn.relu": operands(1),
    "nn.sigmoid": operands(1),
    "nn.softmax": normalizing,
    "nn.log_softmax": normalizing,
    "nn.sparse_softmax_cross_entropy": cross_entropy,
    "nn.cross_entropy_slope": cross_entropy,
    "nn.conv2d": conv2d,
    "nn.max_pool": pool,
    "nn.avg_pool": pool,
    "nn.windows": windows,
    "nn.overlap_add": overlap_add,
}
