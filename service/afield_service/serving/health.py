"""The client of gRPC's standard health check, for `afield health`."""

from grpc_health.v1 import health_pb2

from afield_core.errors import ClusterUnreachableError
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.transports.tls_mismatch import call_once

# The service that tells that a daemon answers at all.
ALIVE = ""
# The one that tells that it can take work: a worker can only while it is registered.
READY = "ready"
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_TIMEOUT_S = 4.0


def require(service: str, address: Address, access: Access) -> None:
    stub = rpc.Stub(_HEALTH, address, access, name="daemon")
    answer = call_once(stub, "Check", health_pb2.HealthCheckRequest(service=service), _TIMEOUT_S)
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        raise ClusterUnreachableError(
            f"the daemon at {address} is running, but is not in a cluster. Its log says why."
        )
