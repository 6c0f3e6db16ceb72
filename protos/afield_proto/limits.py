"""Limits that both ends of a stream rely on."""

MiB = 2**20

CHUNK_BYTES = MiB
# An array up to this size travels inside a parcel.
INLINE_BYTES = MiB // 4
# A parcel takes no more once it has reached this size.
PARCEL_BYTES = MiB
MESSAGE_BYTES = 16 * MiB
# What a stream keeps until it is acknowledged.
UNACKNOWLEDGED_BYTES = 24 * MiB

# Work that is sent and not yet run: array bytes, plus the batches' bytes times their weight.
QUEUED_WEIGHT = 64 * MiB
BATCH_BYTE_WEIGHT = 32

DEFINITION_SLOTS = 4096
OPERANDS = 2**19
RANK = 64
ATTRIBUTE_DEPTH = 8
ATTRIBUTE_BYTES = MiB
INTEGER_BYTES = 256
