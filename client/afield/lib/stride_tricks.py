"""Views with other strides: `as_strided` and `sliding_window_view`."""

from afield._numpy import table

table.publish(globals(), table.STRIDE_TRICKS)
