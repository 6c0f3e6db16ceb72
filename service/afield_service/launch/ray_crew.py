"""Workers as Ray actors. Ray places and restarts them, and afield's own streams carry the ops.

The actors and their placement group belong to this process, so Ray removes them however it ends.
"""

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from afield_core.units import format_size
from afield_proto.address import Address
from afield_service import logs
from afield_service.settings import RaySettings, SettingsError, WorkerSettings
from afield_service.worker import capacity, daemon

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise SettingsError(
        'Ray is not installed. Install afield with its extra "ray" (afield[ray]), on every node.'
    ) from None

_ANSWER_TIMEOUT_S = 5.0
# Signals are handled between two waits.
_POLL_S = 0.2
# Ray gives an actor 1000, as much as a helper has. With this, one that holds 80% of the memory
# still comes after its helpers, and before Ray's own processes.
_OOM_SCORE_ADJ = 100


class AfieldWorker:
    """The actor. Ray runs `__init__` again after a crash, which makes a new incarnation."""

    def __init__(self, settings: WorkerSettings, log_level: str) -> None:
        logs.configure(log_level)
        with contextlib.suppress(OSError):
            adjustment = Path("/proc/self/oom_score_adj")
            adjustment.write_text(str(min(int(adjustment.read_text()), _OOM_SCORE_ADJ)))
        if not settings.listen.is_loopback:
            listen = Address(ray.util.get_node_ip_address(), 0)
            settings = dataclasses.replace(settings, listen=listen)
        self._worker = daemon.RunningWorker(settings)

    def wait(self) -> None:
        self._worker.wait()


class Actors:
    def __init__(self, size: int, settings: RaySettings) -> None:
        self.size, self._settings = size, settings
        self._group = _place(size, settings)
        self._actors: list[Any] = []
        self.home: str = ray.util.get_node_ip_address()
        self.other_hosts = sorted({node["NodeManagerAddress"] for node in _nodes()} - {self.home})

    def start(self, index: int, settings: WorkerSettings, log_level: str) -> Any:
        if settings.listen.is_loopback and self.other_hosts:
            raise SettingsError(
                f"Ray has nodes on other hosts, such as {self.other_hosts[0]}, which cannot reach "
                f"loopback. Set AFIELD_TOKEN, and pass --listen {self.home}:PORT."
            )
        asked = self._settings
        if asked.ray_memory_bytes and not settings.memory_limit_bytes:
            limit = int(capacity.DEFAULT_SHARE * asked.ray_memory_bytes)
            settings = dataclasses.replace(settings, memory_limit_bytes=limit)
        actor_class = ray.remote(AfieldWorker).options(
            num_cpus=asked.ray_cpus,
            num_gpus=asked.ray_gpus,
            memory=asked.ray_memory_bytes,
            max_restarts=-1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
        )
        self._actors.append(actor := actor_class.remote(settings, log_level))
        return _ending_of(actor)

    async def stop(self) -> None:
        # That also kills the actors, for good.
        ray.util.remove_placement_group(self._group)


async def _ending_of(actor: Any) -> str:
    while True:
        try:
            await actor.wait.remote()
        except ray.exceptions.ActorUnavailableError:
            # It is being restarted.
            continue
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines()
            return f"is this release of afield on every Ray node? Ray says: {lines[-1]}"


@contextlib.contextmanager
def worker_actors(count: int, settings: RaySettings) -> Iterator[Actors]:
    """Join Ray, or start it, and reserve what the workers need."""
    assert settings.ray
    _join(settings.ray)
    try:
        yield Actors(count, settings)
    finally:
        # This ends Ray itself only if `_join` started it.
        ray.shutdown()


def _join(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = {"include_dashboard": False} if address == "local" else {}
    try:
        if address not in ("auto", "local"):
            # Ray would go on trying for many minutes.
            socket.create_connection(Address.parse(address), _ANSWER_TIMEOUT_S).close()
        ray.init(address, logging_level="ERROR", **own)
    except OSError as error:
        raise SettingsError(
            f"no Ray cluster answers at {address!r} ({str(error).partition('. ')[0]}). Start one "
            'with `ray start --head`, or have afield start its own with "local".'
        ) from None


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _place(count: int, settings: RaySettings) -> Any:
    wanted = {
        "CPU": settings.ray_cpus,
        "GPU": settings.ray_gpus,
        "memory": settings.ray_memory_bytes,
    }
    bundle = {kind: amount for kind, amount in wanted.items() if amount}
    if not (count and bundle):
        raise SettingsError("ask Ray for at least one worker, with some CPU, GPU or memory")
    group = ray.util.placement_group([bundle] * count, strategy="SPREAD")
    # Another Ray may grow, or free what it has. Our own has nothing to wait for.
    total = ray.cluster_resources()
    is_hopeless = settings.ray == "local" and any(
        count * amount > total.get(kind, 0) for kind, amount in bundle.items()
    )
    give_up_at = time.monotonic() + (0 if is_hopeless else settings.ray_timeout_s)
    while not group.wait(_POLL_S):
        if time.monotonic() > give_up_at:
            raise SettingsError(
                f"Ray cannot place {count} worker(s) of {_amounts(bundle, bundle)} each. It has "
                f"{_amounts(ray.cluster_resources(), bundle)} on {len(_nodes())} node(s), with "
                f"{_amounts(ray.available_resources(), bundle)} free. Ask for fewer workers, or "
                "for less with ray_cpus, ray_gpus and ray_memory (--ray-cpus and so on). If Ray is "
                "adding nodes, pass a longer timeout (--ray-timeout)."
            )
    return group


def _amounts(resources: Mapping[str, float], kinds: Mapping[str, float]) -> str:
    amounts = {kind: resources.get(kind, 0) for kind in kinds}
    return " and ".join(
        f"{format_size(amount)} of memory" if kind == "memory" else f"{amount:g} {kind}(s)"
        for kind, amount in amounts.items()
    )
