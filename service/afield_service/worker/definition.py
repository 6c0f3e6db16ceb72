"""An op with its attributes, ready to run."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core import ops
from afield_core.errors import ProtocolError
from afield_core.op import Effect, Op
from afield_proto import codec, limits
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.allocator import LARGE_BYTES


class Definition:
    def __init__(self, message: pb.Definition) -> None:
        if max(message.operands, message.results) > limits.OPERANDS:
            raise ProtocolError(f"an op has at most {limits.OPERANDS} operands and results")
        if message.ByteSize() > limits.ATTRIBUTE_BYTES:
            raise ProtocolError(f"an op's attributes take at most {limits.ATTRIBUTE_BYTES} bytes")
        self.op = ops.table().get(message.op) or _missing(message.op)
        self.site = message.site
        self.attributes = {key: codec.read_value(item) for key, item in message.attributes.items()}
        self.kernel: Callable[..., Any] = functools.partial(self.op.kernel, np, **self.attributes)
        self.results = message.results
        self.words = 1 + message.results + message.operands
        self.is_write = self.op.effect in (Effect.UPDATE, Effect.ASSIGN)
        if self.is_write and (message.results or not message.operands):
            raise ProtocolError(f"{self.op.name} needs a target, and has no result")
        self.result_bytes = message.result_bytes
        self.is_quick = message.results == 1 and message.result_bytes < LARGE_BYTES


def _missing(name: str) -> Op:
    def refuse(*operands: Any, **attributes: Any) -> Any:
        raise NotImplementedError(
            f"this worker has no op {name!r:.80}. Install the client's release of afield on it."
        )

    return Op(name[:80], refuse, refuse)
