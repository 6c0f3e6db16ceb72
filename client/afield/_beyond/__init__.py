"""NumPy's functions that are not in the Array API standard, a module for each subject.

To add a function, define it in one of them and list it in that module's `__all__`.
"""

from afield import _standard
from afield._beyond import counting, numerics, products, shapes, statistics
from afield._beyond.counting import *  # noqa: F403
from afield._beyond.linalg import cross as cross
from afield._beyond.numerics import *  # noqa: F403
from afield._beyond.products import *  # noqa: F403
from afield._beyond.shapes import *  # noqa: F403
from afield._beyond.statistics import *  # noqa: F403

# NumPy's names for functions of the standard.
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

# mypy cannot follow `+=`, and would export nothing. Given no `__all__`, it follows the stars.
MYPY = False
if not MYPY:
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
    __all__ += counting.__all__
    __all__ += numerics.__all__
    __all__ += products.__all__
    __all__ += shapes.__all__
    __all__ += statistics.__all__
