"""Turns a call on tensors into an instruction in a worker's queue. `issue.py` is the way in."""

from afield._dispatch.issue import apply, apply_many, apply_write, as_operand, as_tensor

__all__ = ["apply", "apply_many", "apply_write", "as_operand", "as_tensor"]
