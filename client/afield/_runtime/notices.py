"""Acts on what a worker sends without being asked: failures, cancels, prints and lost peers."""

import contextlib
import sys

from afield._runtime import progress
from afield._runtime.stream.worker_stream import WorkerStream
from afield._runtime.worker_table import WorkerTable
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb


def handle(envelope: pb.Envelope, stream: WorkerStream, workers: WorkerTable) -> None:
    """It runs on the stream's receiving thread, which no user's callback may hold up."""
    for incident in envelope.incidents:
        failure = codec.read_failure(incident.failure)
        if incident.first_hand:
            stream.failures.add(failure)
        for scope in filter(None, map(stream.scopes.by_id.get, incident.scopes)):
            scope.note_failure(failure, stream.failures)
    for told in envelope.scopes:
        if cancelled := stream.scopes.by_id.get(told.id):
            cancelled.cancel(codec.read_reason(told.reason), borrow_thread=False)
    for abandoned in envelope.abandoned:
        if peer := workers.find(abandoned.worker):
            peer.abandon(abandoned.tensor)
    for output in envelope.outputs:
        with contextlib.suppress(Exception):
            progress.erase_bar()
            file = sys.stderr if output.is_error else sys.stdout
            # On Windows, a pipe or a file takes only the characters of one code page.
            encoding = getattr(file, "encoding", None) or "utf-8"
            text = output.text.encode(encoding, "backslashreplace").decode(encoding)
            print(text, end="", file=file, flush=True)
    for loss in envelope.losses:
        if peer := workers.find(loss.incarnation):
            reason = f"worker {stream.info.name} cannot reach {peer.info.name}: {loss.reason}"
            peer.tell_loss(stream, reason)
