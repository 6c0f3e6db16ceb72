"""A cluster's status as `afield status --json` has it, without starting a process."""

import contextlib

from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1.cluster_pb2 import Empty
from afield_service.status import summary


def status_now(address, token):
    stub = rpc.Stub(rpc.COORDINATOR, Address.parse(address), Access(token))
    with contextlib.closing(stub):
        return summary.as_data(stub.call("Status", Empty(), 30), address)
