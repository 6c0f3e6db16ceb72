"""Layers, a loss and optimizers. Layers are functions: their weights are yours to keep."""

from afield.nn.images import avg_pool2d, bias_add, conv2d, max_pool2d
from afield.nn.layers import (
    dropout,
    embedding,
    gelu,
    layer_norm,
    log_softmax,
    relu,
    sigmoid,
    softmax,
    sparse_softmax_cross_entropy,
)
from afield.nn.optimizers import SGD, Adam

__all__ = [
    "SGD", "Adam", "avg_pool2d", "bias_add", "conv2d", "dropout", "embedding", "gelu",
    "layer_norm", "log_softmax", "max_pool2d", "relu", "sigmoid", "softmax",
    "sparse_softmax_cross_entropy",
]  # fmt: skip
