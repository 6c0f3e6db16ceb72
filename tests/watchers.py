"""A cluster's status as `afield status --json` has it, without starting a process."""

import contextlib

from afield_proto import rpc
from afield_proto.access import Access
from afield_proto.address import Address
from afield_proto.v1.cluster_pb2 import Empty
from afield_service import status


def status_now(address, token):
    stub = rpc.Stub(rpc.COORDINATOR, Address.parse(address), Access(token))
    with contextlib.closing(stub):
        return status.as_data(stub.call("Status", Empty(), 30), address)
