"""`numpy.lib`, whose `stride_tricks` work on tensors too."""

from afield.numpy._functions import publish
from afield.numpy.lib import stride_tricks

publish(globals(), "lib.", stride_tricks=stride_tricks)
