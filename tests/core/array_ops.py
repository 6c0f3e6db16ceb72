"""The ops whose kernels take and give plain arrays. The others are tested through a worker."""

from afield_core.ops import CHECK_FLOAT_ERRORS, by_name, layout, table

# These are compared with NumPy's own functions, in `client/numpy/`.
_OF_NUMPY = {
    CHECK_FLOAT_ERRORS,
    *by_name.more_ops().values(),
    *layout.ON_LAYOUTS,
    table()["ufunc_at"],
}
ARRAY_OPS = {
    name: op
    for name, op in table().items()
    if not (op.is_stateful or op.on_variables or op in _OF_NUMPY)
}
