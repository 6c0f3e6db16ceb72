"""Puts together the kept tensors that a named context has on several workers."""

from collections.abc import Iterable

from afield_proto.v1.stream_pb2 import KeptTensor


def latest(entries: Iterable[KeptTensor]) -> dict[str, KeptTensor]:
    """By key. A client that was moving a key to another worker may have left it on both."""
    return {x.key: x for x in sorted(entries, key=lambda x: (x.generation, x.sequence))}
