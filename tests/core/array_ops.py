"""The ops whose kernels take and give plain arrays. The others are tested through a worker."""

from afield_core.ops import table

ARRAY_OPS = {name: op for name, op in table().items() if not (op.is_stateful or op.on_variables)}
