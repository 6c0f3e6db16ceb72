"""The systems that are compared, and what each one runs."""

from typing import NamedTuple

SMALL = ("roundtrip_us", "chain_us_per_op", "train_step_us")
BULK = ("put_gb_s", "get_gb_s", "copy_gb_s")
# In the order of running. Memory comes before the other bulk work, which would fill the pools.
WORKLOADS = ("start_s", *SMALL, "peak_mib", *BULK, "six_ops_ms")
# The six ops and their memory are held against local NumPy, so no peer needs to run them.
CONTESTED = ("start_s", *SMALL, *BULK)


class System(NamedTuple):
    label: str
    adapter: str
    # Those that it runs unless others are asked for. A variant has those that its switch changes.
    workloads: tuple[str, ...]
    # Each is set to 1 in the adapter's environment.
    switches: tuple[str, ...] = ()
    # What its Python must be able to import.
    package: str | None = None
    script: str = "measure.py"


def _afield(label, workloads, *switches, package=None):
    return System(label, "afield_cluster", workloads, switches, package)


def _bare(label, route, workloads):
    return System(label, route, workloads, script="bare_grpc.py")


def _over_grpc(label, workloads, *switches):
    return _afield(f"afield, {label}", workloads, "GRPC", *switches)


_BARE = ("roundtrip_us", "put_gb_s", "get_gb_s")
_WITH_TLS, _WITHOUT_TLS = (*SMALL, *BULK), ("roundtrip_us", *BULK)
# In the order of running. The machine's speed drifts, so close rivals are neighbours.
SYSTEMS = {
    "grpc-relay-threads": _bare("grpcio, threaded relay", "threads", _BARE),
    "grpc-relay-asyncio": _bare("grpcio, asyncio relay", "asyncio", _BARE),
    "afield-relayed-plain": _over_grpc("relayed, no TLS", _WITHOUT_TLS, "NO_TLS"),
    "afield-relayed-tls": _over_grpc("relayed, TLS", _WITH_TLS),
    "grpc-direct": _bare("grpcio, direct", "direct", _BARE),
    "afield-direct-plain": _over_grpc("direct, no TLS", _WITHOUT_TLS, "DIRECT", "NO_TLS"),
    "afield-direct-tls": _over_grpc("direct, TLS", _WITH_TLS, "DIRECT"),
    "numpy": System("local NumPy", "numpy_local", WORKLOADS),
    "afield": _afield("afield", WORKLOADS),
    "afield-on-ray": _afield("afield on Ray", CONTESTED, "ON_RAY", package="ray"),
    "monarch": System("Monarch", "monarch_actors", CONTESTED, package="monarch"),
    "torch": System("torch RPC", "torch_rpc", CONTESTED, package="torch"),
    "torch-tcp": System("torch RPC, TCP", "torch_rpc", ("roundtrip_us", *BULK), ("TCP",), "torch"),
    "ray": System("Ray", "ray_actors", CONTESTED, package="ray"),
    "tensorflow": System("TensorFlow", "tensorflow_eager", CONTESTED, package="tensorflow"),
    "tensorflow-async": System(
        "TensorFlow, async", "tensorflow_eager", SMALL, ("TF_ASYNC",), "tensorflow"
    ),
    "dask": System("Dask", "dask_futures", CONTESTED, package="distributed"),
}
OURS = [name for name in SYSTEMS if name.startswith("afield")]
PEERS = [name for name, system in SYSTEMS.items() if system.package and name not in OURS]
RELAYS = [name for name in SYSTEMS if name.startswith("grpc-relay")]
OVER_GRPC = [name for name in OURS if "GRPC" in SYSTEMS[name].switches]
