"""NumPy's names and signatures, with arrays that live on a worker.

    import afield.numpy as np

New arrays are tensors. With no context open, the first one connects: to AFIELD_ADDRESS, or else to
a private cluster. A call with no tensor in it, such as `np.sqrt(2)`, is NumPy's own.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    from afield._numpy import classes, grids
    from afield.numpy import _files, _functions, _iterator, _json, fft, lib, linalg, random
    from afield.numpy._first_use import makes_tensors
    from afield.numpy._submodules import NumPysModules

    sys.meta_path.insert(0, NumPysModules())
    _json.allow_scalars()
    _own = {"fft": fft, "lib": lib, "linalg": linalg, "random": random}
    _own |= {"frombuffer": _files.frombuffer, "load": _files.load, "nditer": _iterator.nditer}
    _own |= classes.classes(__name__, makes_tensors) | grids.grids(makes_tensors)
    _functions.publish(globals(), "", **_own)
