"""Runs workers as Ray actors, which Ray places and restarts while afield's streams carry the ops.

The actors and their placement group belong to this process, so Ray removes them however it ends.
"""

import contextlib
import dataclasses
import os
import pickle
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from afield_core.units import format_size
from afield_proto.endpoint.address import Address
from afield_service.config import logs
from afield_service.config.settings import RaySettings, SettingsError, WorkerSettings
from afield_service.worker import daemon
from afield_service.worker.state import capacity

try:
    import ray
    from cryptography.hazmat.primitives import hpke
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise SettingsError(
        "Ray, or a recent cryptography, is not installed. "
        'Install afield with its extra "ray" (afield[ray]), on every node.'
    ) from None

_ANSWER_TIMEOUT_S = 5.0
# Signals are handled between two waits.
_POLL_S = 0.2
# Ray gives an actor 1000, as much as a helper has. With this, one that holds 80% of the memory
# still comes after its helpers, and before Ray's own processes.
_OOM_SCORE_ADJ = 100
# The settings hold the token, and Ray carries and stores a call's arguments in clear.
_SEAL = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class AfieldWorker:
    """The Ray actor that runs one worker.

    Ray makes it again after a crash, and it then joins as a new incarnation.
    """

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        with contextlib.suppress(OSError):
            adjustment = Path("/proc/self/oom_score_adj")
            adjustment.write_text(str(min(int(adjustment.read_text()), _OOM_SCORE_ADJ)))

    def public_key(self) -> bytes:
        return self._key.public_key().public_bytes_raw()

    def run(self, public_key: bytes, sealed_settings: bytes, log_level: str) -> None:
        """Returns at once if the settings were sealed for the actor before a restart."""
        if public_key != self.public_key():
            return
        settings: WorkerSettings = pickle.loads(_SEAL.decrypt(sealed_settings, self._key))
        logs.configure(log_level)
        if not ray.get_gpu_ids():
            # Ray would leave it all of the node's GPUs, which it has reserved for others.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        if not settings.listen.is_loopback:
            listen = Address(ray.util.get_node_ip_address(), 0)
            settings = dataclasses.replace(settings, listen=listen)
        try:
            daemon.RunningWorker(settings).wait()
        except SystemExit:
            # Ray's answer to SIGTERM. Python's own exit would wait for ever for the open streams.
            os._exit(1)


class RayWorkers:
    """A WorkerGroup of Ray actors in one placement group, which only the event loop uses."""

    can_restart = False

    def __init__(self, size: int, settings: RaySettings) -> None:
        self.size, self._settings = size, settings
        self._group = _place(size, settings)
        self._actors: list[Any] = []
        self.host: str = ray.util.get_node_ip_address()
        self.other_hosts = sorted({node["NodeManagerAddress"] for node in _nodes()} - {self.host})

    def start(self, index: int, settings: WorkerSettings, log_level: str) -> Any:
        if settings.listen.is_loopback and self.other_hosts:
            raise SettingsError(
                f"Ray has nodes on other hosts, such as {self.other_hosts[0]}, which cannot reach "
                f"loopback. Pass --listen {self.host}:PORT."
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
        self._actors.append(actor := actor_class.remote())
        return _keep_running(actor, settings, log_level)

    async def stop(self) -> None:
        # That also kills the actors, for good.
        ray.util.remove_placement_group(self._group)


async def _keep_running(actor: Any, settings: WorkerSettings, log_level: str) -> str:
    """Returns when the actor cannot run a worker, and says why."""
    while True:
        try:
            key = await actor.public_key.remote()
            sealed = _SEAL.encrypt(pickle.dumps(settings), X25519PublicKey.from_public_bytes(key))
            # Whether it has died for good shows in the next call.
            with contextlib.suppress(ray.exceptions.RayActorError):
                await actor.run.remote(key, sealed, log_level)
        except ray.exceptions.ActorUnavailableError:
            # It is being restarted.
            continue
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines()
            return f"is this release of afield on every Ray node? Ray says: {lines[-1]}"


@contextlib.contextmanager
def reserve(count: int, settings: RaySettings) -> Iterator[RayWorkers]:
    """Join Ray, or start it, and reserve what the workers need."""
    assert settings.ray
    _join(settings.ray)
    try:
        yield RayWorkers(count, settings)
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
