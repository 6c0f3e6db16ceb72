"""Checkpoints: nested tensors in one safetensors file of the client's."""

from afield._checkpoint.loading import load
from afield._checkpoint.reading import CheckpointReader
from afield._checkpoint.saving import save

__all__ = ["CheckpointReader", "load", "save"]
