"""The Array API standard's main namespace, a module for each of its chapters.

To add a function, define it in one of them and list it in that module's `__all__`.
"""

from afield._standard import (
    constants,
    creation,
    data_types,
    elementwise,
    indexing,
    manipulation,
    searching,
    sets,
    sorting,
    statistics,
    utility,
)
from afield._standard.constants import *  # noqa: F403
from afield._standard.creation import *  # noqa: F403
from afield._standard.data_types import *  # noqa: F403
from afield._standard.elementwise import *  # noqa: F403
from afield._standard.indexing import *  # noqa: F403
from afield._standard.manipulation import *  # noqa: F403
from afield._standard.searching import *  # noqa: F403
from afield._standard.sets import *  # noqa: F403
from afield._standard.sorting import *  # noqa: F403
from afield._standard.statistics import *  # noqa: F403
from afield._standard.utility import *  # noqa: F403

# mypy cannot follow `+=`, and would export nothing. Given no `__all__`, it follows the stars.
MYPY = False
if not MYPY:
    __all__ = []
    __all__ += constants.__all__
    __all__ += creation.__all__
    __all__ += data_types.__all__
    __all__ += elementwise.__all__
    __all__ += indexing.__all__
    __all__ += manipulation.__all__
    __all__ += searching.__all__
    __all__ += sets.__all__
    __all__ += sorting.__all__
    __all__ += statistics.__all__
    __all__ += utility.__all__
