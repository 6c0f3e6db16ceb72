"""Checkpoints: nested tensors in one safetensors file of the client's."""

from afield._io.checkpoint.loading import load
from afield._io.checkpoint.reading import CheckpointReader
from afield._io.checkpoint.saving import save

__all__ = ["CheckpointReader", "load", "save"]
