"""NumPy's names for functions that the standard calls otherwise, or keeps in `linalg`."""

from afield import _standard
from afield.linalg import cross

__all__ = [
    "absolute",
    "amax",
    "amin",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "conjugate",
    "cross",
    "invert",
    "left_shift",
    "mod",
    "power",
    "right_shift",
    "true_divide",
]

absolute = _standard.abs
amax = _standard.max
amin = _standard.min
arccos = _standard.acos
arccosh = _standard.acosh
arcsin = _standard.asin
arcsinh = _standard.asinh
arctan = _standard.atan
arctan2 = _standard.atan2
arctanh = _standard.atanh
conjugate = _standard.conj
invert = _standard.bitwise_invert
left_shift = _standard.bitwise_left_shift
right_shift = _standard.bitwise_right_shift
mod = _standard.remainder
power = _standard.pow
true_divide = _standard.divide
