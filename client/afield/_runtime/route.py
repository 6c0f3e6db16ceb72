"""How to reach a cluster."""

from collections.abc import Callable
from dataclasses import dataclass

from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1.cluster_pb2 import WorkerInfo


@dataclass(frozen=True)
class Route:
    address: Address
    access: Access
    direct: bool
    cluster_deadline_s: float
    transport_deadline_s: float
    # Whether the coordinator is known to be gone for good, as a private cluster's can be.
    is_gone: Callable[[], bool] = lambda: False

    def stub_to(self, worker: WorkerInfo, context_name: str) -> rpc.Stub:
        """For a context's stream. Those that are relayed without TLS share a connection."""
        service, address = rpc.COORDINATOR, self.address
        if self.direct:
            service, address = rpc.WORKER, Address.parse(worker.address).seen_through(address)
        patience_s = self.transport_deadline_s
        return rpc.Stub(service, address, self.access, patience_s=patience_s, group=context_name)
