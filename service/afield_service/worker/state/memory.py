"""The worker's memory: its limits, who holds it, and where large storages come from.

Counting each release would cost more than a small op. So each context keeps an upper bound that
only grows, and the true figures are counted when a bound reaches a limit.
"""

import math
import threading
from collections.abc import Callable, Mapping

from afield_core import blocks
from afield_core.errors import ResourceExhaustedError
from afield_core.spec import Array, Spec
from afield_core.units import format_size
from afield_proto.shm import heap, pool
from afield_service.worker.state import capacity
from afield_service.worker.state.store import Store

# What a tensor takes beside its elements.
TENSOR_OVERHEAD_BYTES = 192
# From this size, a tensor may get pages of its own while freed ones lie in malloc's heap.
_MAPPED_BYTES = 8 * 2**20
# From this size, filling an array that starts on a cache line saves more than aligning it costs.
_ALIGNED_BYTES = 64 * 2**10


class Memory:
    """The worker's memory limits, and the accounts that draw on them.

    Every context's threads change the accounts and their bounds under `lock`. One at a time evicts,
    under `_evicting`. afield-registration replaces `limit` and `evictable` whole.
    """

    def __init__(self, limit: int | None, context_limit: int | None) -> None:
        self._given_limit, self.sizes = limit, capacity.memories()
        self.context_limit = context_limit or math.inf
        self.accounts: set[Account] = set()
        self.bound = 0.0
        self.lock = threading.Lock()
        # Holders that give way to others, in that order, with what frees each.
        self.evictable: dict[Account, Callable[[], None]] = {}
        self._evicting = threading.Lock()
        self.divide_among({})

    def divide_among(self, sharers: Mapping[str, int]) -> None:
        self.limit = self._given_limit or capacity.default_limit(self.sizes, sharers)
        pool.idle.most_bytes = min(pool.idle.most_bytes, self.limit // 4)

    def recount(self) -> None:
        for account in self.accounts:
            reserved, usage = account.reserved, account.store.usage()
            account.bound = reserved + usage.live_bytes + TENSOR_OVERHEAD_BYTES * usage.live_tensors
        self.bound = sum(account.bound for account in self.accounts)

    def evict_for(self, needy: "Account", nbytes: float) -> None:
        """Free as few holders as make the room, and none if all of them would not."""
        with self._evicting:
            others = [(x, free) for x, free in self.evictable.items() if x is not needy]
            while needy.refusal(nbytes) and needy.bound + nbytes <= needy.limit:
                others = [(x, free) for x, free in others if x.bound and x in self.accounts]
                if not others or self.bound - sum(x.bound for x, _ in others) + nbytes > self.limit:
                    return
                others.pop(0)[1]()


class Account:
    """The memory that one context holds, or that the shared variables do.

    afield-executor, afield-kernel and the threads that bring arrays use it, under
    `Memory.lock`. `settle` is a single store, and takes no lock.
    """

    def __init__(
        self, memory: Memory, store: Store, name: str, own: str = "this context holds"
    ) -> None:
        """`own` is how its own refusals speak of it."""
        self._memory, self.store, self.name, self._own = memory, store, name, own
        self.bound = 0.0
        # Granted to the running op, and not yet in the store.
        self.reserved = 0.0
        self._buffers = pool.ArrayPool()
        with memory.lock:
            memory.accounts.add(self)

    @property
    def limit(self) -> float:
        return min(self._memory.limit, self._memory.context_limit)

    def reserve(self, nbytes: float) -> None:
        """Make room until `settle`, or raise."""
        self._evict_if_short(nbytes)
        with self._memory.lock:
            if refusal := self._refusal(nbytes):
                raise ResourceExhaustedError(refusal)
            self.reserved += nbytes
            self.bound += nbytes
            self._memory.bound += nbytes

    def settle(self) -> None:
        self.reserved = 0.0

    def note(self, nbytes: float) -> float:
        """Count what is in the store already, and give the room that is surely left."""
        with self._memory.lock:
            self.bound += nbytes
            self._memory.bound += nbytes
            return self._room

    def refusal(self, nbytes: float) -> str | None:
        with self._memory.lock:
            return self._refusal(nbytes)

    def require(self, nbytes: float) -> None:
        """Raise unless there is room now. Nothing is set aside."""
        self._evict_if_short(nbytes)
        if refusal := self.refusal(nbytes):
            raise ResourceExhaustedError(refusal)

    def empty(self, spec: Spec, order: blocks.Order | None = None) -> Array:
        if _ALIGNED_BYTES <= spec.nbytes < pool.POOLED_BYTES:
            flat = pool.storage_in(blocks.aligned(spec.nbytes), spec.dtype, spec.size)
            array = flat.reshape(spec.shape)
        else:
            array = self._buffers.empty(spec)
        return blocks.laid_out(array.reshape(-1), spec.shape, order) if order else array

    def close(self) -> None:
        self._buffers.close()
        with self._memory.lock:
            if self in self._memory.accounts:
                self._memory.accounts.remove(self)
                self._memory.bound -= self.bound

    def _evict_if_short(self, nbytes: float) -> None:
        if self._memory.evictable and nbytes > self._room:
            self._memory.evict_for(self, nbytes)

    @property
    def _room(self) -> float:
        memory = self._memory
        return min(memory.limit - memory.bound - pool.idle.nbytes, self.limit - self.bound)

    def _refusal(self, nbytes: float) -> str | None:
        memory = self._memory
        if nbytes <= self._room:
            return None
        memory.recount()
        if memory.bound + nbytes > memory.limit:
            limit = f"the worker's memory limit of {format_size(memory.limit)} (--memory-limit)"
        elif self.bound + nbytes > self.limit:
            limit = (
                f"a context's memory limit of {format_size(self.limit)} (--context-memory-limit)"
            )
        else:
            pool.idle.drop(lambda _: memory.bound + nbytes + pool.idle.nbytes > memory.limit)
            if nbytes >= _MAPPED_BYTES:
                heap.trim()
            return None
        others = sorted(memory.accounts - {self}, key=lambda account: -account.bound)
        holders = [f"{self._own} {format_size(self.bound)} in {len(self.store)} tensor(s)"]
        holders += [
            f"{other.name} {format_size(other.bound)}" for other in others[:3] if other.bound
        ]
        return (
            f"{format_size(nbytes)} more would pass {limit}: {', '.join(holders)}. "
            "Drop tensors, or raise the limit."
        )
