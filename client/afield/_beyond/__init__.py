"""NumPy's functions that are not in the Array API standard, a module for each subject.

To add a function, define it in one of them and list it in that module's `__all__`.
"""

from afield._beyond import counting, numerics, products, shapes, statistics, synonyms
from afield._beyond.counting import *  # noqa: F403
from afield._beyond.numerics import *  # noqa: F403
from afield._beyond.products import *  # noqa: F403
from afield._beyond.shapes import *  # noqa: F403
from afield._beyond.statistics import *  # noqa: F403
from afield._beyond.synonyms import *  # noqa: F403

# mypy cannot follow `+=`, and would export nothing. Given no `__all__`, it follows the stars.
MYPY = False
if not MYPY:
    __all__ = []
    __all__ += counting.__all__
    __all__ += numerics.__all__
    __all__ += products.__all__
    __all__ += shapes.__all__
    __all__ += statistics.__all__
    __all__ += synonyms.__all__
