"""Sends a user's function to a worker as tensors of bytes, leaving out the parts that it has."""

from __future__ import annotations

import functools
import marshal
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from afield._dispatch import transfer
from afield._runtime.device import Device
from afield._runtime.stream.worker_stream import WorkerStream
from afield._runtime.waiting import Request, next_id
from afield._user_code import stand_ins
from afield._user_code.parts import CallPickler
from afield_core.failure import Failure
from afield_proto.encoding import own_code
from afield_proto.v1 import stream_pb2 as pb

_FUNCTIONS_KEPT = 32

# Their place among a call's parts.
_SURROUNDINGS = -2


class PickledCall:
    """A function and its arguments, pickled in parts as they are at the moment of the call.

    Tensors and resources stay where they are, and are named in it.
    """

    def __init__(
        self, function: Any, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._name = _name_of(function)
        try:
            self._pickle(function, bound, args, kwargs)
        except Exception:
            stand_ins.search()
        else:
            return
        self._pickle(function, bound, args, kwargs)

    def _pickle(self, function: Any, bound: tuple[Any, ...], *arguments: Any) -> None:
        for sets_containers_apart in (True, False):
            pickler = CallPickler(sets_containers_apart=sets_containers_apart)
            code, given = pickler.pickle_call(function, bound, arguments)
            if not pickler.has_split_an_object:
                break
        sources = {name: tuple(source) for name, source in pickler.sources.found.items()}
        names: dict[str, Any] = dict.fromkeys(sorted(pickler.imported & sources.keys()))
        names |= {name: tuple(map(str, vars(module))) for name, module in pickler.modules.items()}
        surroundings = (
            tuple(own_code.Folder.current()),
            [x for x in sys.path if type(x) is str],
        )
        self._parts = [
            *pickler.parts,
            *(marshal.dumps(each, 2) for each in (sorted(sources.items()), names, surroundings)),
            code,
        ]
        self._arguments = len(self._parts).to_bytes(4) + given
        self.tensors = [tensor for _, tensor in pickler.tensors.values()]
        self.resources = list(pickler.resources)

    def send(self, device: Device, held: list[Part]) -> list[Any]:
        """The first operands of its op. The parts are put in `held`, in place of earlier ones."""
        stream = device._stream
        if tunnel := device._session.route.tunnel:
            there = tuple(own_code.Folder.on_worker(tunnel.home))
            self._parts[_SURROUNDINGS] = marshal.dumps((there, []), 2)
        cache = _caches.get(stream) or _caches.setdefault(stream, _PartCache())
        held[:] = parts = [cache.part_for(data) for data in self._parts]
        cache.keep(self._name, parts)
        return [np.frombuffer(self._arguments, np.uint8), *(part.on(stream) for part in parts)]


def _name_of(function: Any) -> Hashable:
    """The same for each version of a function."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)
    line = code.co_firstlineno if code and code.co_name == "<lambda>" else 0
    return getattr(function, "__module__", None), name, line


class Part:
    """One piece of a pickled function, which a worker keeps for as long as this object lives."""

    def __init__(self, data: Any) -> None:
        # To compare with a copy is exact, and many times faster than to hash.
        self.data = bytes(data)
        self._key = str(next_id())
        self._arrival: Request | None = None

    def on(self, stream: WorkerStream) -> Any:
        """It is sent under no manager, so that a cancel cannot spoil it for later calls."""
        tensor = stream.code.get(self._key)
        if tensor is None or (self._arrival and isinstance(self._arrival.outcome, Failure)):
            data = np.frombuffer(self.data, np.uint8)
            tensor = transfer.upload_whole(data, stream.worker.devices[0], is_uncancellable=True)
            # The worker may have had no room for it.
            self._arrival = stream.ask(pb.CHECK, tensor._id, flush=False)
            weakref.finalize(self, stream.code.pop, self._key, None).atexit = False
            stream.code[self._key] = tensor
        return tensor


class _PartCache:
    """The parts on one worker: those of live functions, and of the last few that were called.

    The user's threads share it with no lock. At worst, a race uploads a part twice.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[weakref.ref[Part]]] = {}
        self._most_sizes = 0
        self._recent: dict[Hashable, list[Part]] = {}

    def part_for(self, data: Any) -> Part:
        alike = self._by_size.setdefault(len(data), [])
        for reference in alike:
            if (part := reference()) and part.data.startswith(data):
                return part
        part = Part(data)
        alike[:] = [*(each for each in alike if each()), weakref.ref(part)]
        if len(self._by_size) > self._most_sizes:
            sizes = list(self._by_size.items())
            self._by_size = {size: refs for size, refs in sizes if any(each() for each in refs)}
            self._most_sizes = 2 * len(self._by_size) + 64
        return part

    def keep(self, name: Hashable, parts: list[Part]) -> None:
        self._recent.pop(name, None)
        self._recent[name] = parts
        for oldest in list(self._recent)[:-_FUNCTIONS_KEPT]:
            self._recent.pop(oldest, None)


_caches: weakref.WeakKeyDictionary[WorkerStream, _PartCache] = weakref.WeakKeyDictionary()
