"""Takes word that a worker or a client is there, from the other end of one of its streams."""

import contextlib

from afield_core.errors import ContextLostError
from afield_proto.v1.cluster_pb2 import LivenessReport
from afield_service.coordinator.leases import Leases
from afield_service.coordinator.membership import Membership


def credit(liveness: LivenessReport, membership: Membership, leases: Leases, now: float) -> None:
    membership.note_delay(liveness.delay_s, now)
    for incarnation, silent_s in liveness.workers.items():
        if silent_s >= 0:
            membership.note_seen(incarnation, now - silent_s)
    for context_id, silent_s in liveness.contexts.items():
        if silent_s >= 0:
            with contextlib.suppress(ContextLostError):
                context = leases.find(context_id, None)
                context.renewed_at = max(context.renewed_at, now - silent_s)
