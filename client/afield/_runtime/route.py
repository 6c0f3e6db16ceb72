"""How to reach a cluster, and how a stream to one of its workers is kept connected."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from afield._runtime.stream.worker_stream import WorkerStream
from afield_core.errors import AfieldError, ClusterUnreachableError, ProtocolError
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1.cluster_pb2 import Lease, WorkerInfo
from afield_proto.v1.stream_pb2 import Hello

if TYPE_CHECKING:
    from afield_proto.ssh.tunnel import Tunnel


@dataclass(frozen=True)
class Route:
    """A cluster's address, credentials and deadlines. It chooses what carries each stream."""

    address: Address
    access: Access
    direct: bool
    cluster_deadline_s: float
    transport_deadline_s: float
    # Whether the coordinator is known to be gone for good, as a private cluster's can be.
    is_gone: Callable[[], bool] = lambda: False
    # For an ssh:// address. All goes through it, even if it leads back to this host.
    tunnel: "Tunnel | None" = None

    def keep_connected(
        self, stream: WorkerStream, lease: Lease, name: str, may_blame: Callable[[WorkerInfo], bool]
    ) -> AfieldError | None:
        """Dial a stream of the context `name` again after each break. Gives why that has ended."""
        worker = stream.info
        hello = Hello(
            context_id=lease.context_id, context_key=lease.context_key, worker=worker.incarnation
        )
        nearby = worker.socket if lease.shared_memory and not self.tunnel else None
        deadline_s = self.transport_deadline_s
        try:
            with contextlib.closing(self._stub_to(worker, name)) as stub:
                stub.was_reached = not self.direct
                while True:
                    error = stream.driver.keep_dialling(stub, nearby, hello, deadline_s)
                    # A coordinator's silence must not be blamed on a worker.
                    if not isinstance(error, ClusterUnreachableError) or may_blame(worker):
                        return error
        except Exception as unexpected:
            return ProtocolError(f"the stream to {worker.name} failed: {unexpected!r}")

    def _stub_to(self, worker: WorkerInfo, context_name: str) -> rpc.Stub:
        """A context's streams that are relayed without TLS share a connection."""
        service, address = rpc.COORDINATOR, self.address
        if self.direct:
            service, address = rpc.WORKER, Address.parse(worker.address).seen_through(address)
        patience_s = self.transport_deadline_s
        return rpc.Stub(service, address, self.access, patience_s=patience_s, group=context_name)
