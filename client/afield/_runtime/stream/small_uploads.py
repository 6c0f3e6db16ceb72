"""Takes cancelled arrays out of an envelope that has yet to leave."""

from __future__ import annotations

from typing import TYPE_CHECKING

from afield_core.failure import Failure
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._runtime.cancel_scope import CancelScope

_NOTHING = pb.Spec(dtype="bool", shape=[0])
_NO_OPERAND = pb.Value(integer=0)


class SmallUploads:
    """The arrays inside one envelope, each with the scope whose cancel takes it out.

    On a slow line, a queue of them could take minutes. afield-sender fills it. Later it is called
    once, by whichever thread takes the envelope from the outbox, under the driver's lock.
    """

    def __init__(self) -> None:
        # By the id of the payload.
        self.owners: dict[int, CancelScope] = {}
        # By the operand's place among the batch's constants.
        self.operand_owners: dict[int, CancelScope] = {}

    def __call__(self, body: bytes) -> bytes:
        owners = {*self.owners.values(), *self.operand_owners.values()}
        reasons = {owner.id: owner.reason for owner in owners if owner.reason}
        if not reasons:
            return body
        envelope = pb.Envelope.FromString(body)
        for payload in envelope.payloads:
            if (owner := self.owners.get(payload.id)) and owner.id in reasons:
                # Its RECEIVE gives the scope's reason, so any array will do in its place.
                payload.CopyFrom(pb.Payload(id=payload.id, spec=_NOTHING, data=b""))
        for place, owner in self.operand_owners.items():
            if owner.id in reasons:
                # The worker hears the reason first, and so skips the op.
                envelope.batches[0].constants[place].CopyFrom(_NO_OPERAND)
        for scope_id, reason in reasons.items():
            envelope.scopes.add(id=scope_id, reason=codec.write_failure(Failure.of(reason)))
        return envelope.SerializeToString()
