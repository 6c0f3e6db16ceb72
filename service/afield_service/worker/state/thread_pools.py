"""The thread pools of the numeric libraries in a process, and the variables that size them."""

import os

import threadpoolctl

_OPENMP = "OMP_NUM_THREADS"
_OPENBLAS = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_DEFAULT_NUM_THREADS")
# By threadpoolctl's name for a library. It reads these first, and then OpenMP's.
_VARIABLES = {
    "openblas": _OPENBLAS,
    "mkl": ("MKL_NUM_THREADS",),
    "blis": ("BLIS_NUM_THREADS",),
    "flexiblas": (*_OPENBLAS, "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    "accelerate": ("VECLIB_MAXIMUM_THREADS",),
}


def chosen_for(library: str) -> int | None:
    """The number of threads that the environment asks of a library, if it asks for any."""
    for name in (*_VARIABLES.get(library, ()), _OPENMP):
        # OpenMP's may be a list, with a count for each level of nesting.
        count = os.environ.get(name, "").partition(",")[0].strip()
        if count.isdecimal() and int(count):
            return int(count)
    return None


def overrule_variables(threads: int) -> None:
    """For the processes that this one starts, and the libraries that it has yet to load."""
    names = {_OPENMP}.union(*_VARIABLES.values()) & os.environ.keys()
    os.environ.update(dict.fromkeys(names, str(threads)))


class ThreadPools:
    """Resizes the thread pools of the BLAS and OpenMP libraries that this process has loaded."""

    def __init__(self) -> None:
        self._pools = threadpoolctl.ThreadpoolController().lib_controllers
        self._is_openmp_chosen = chosen_for("openmp") is not None
        self._chosen = {}
        for pool in self._pools:
            if chosen := chosen_for(pool.internal_api):
                # A library may cap it, or may have been loaded before Ray set the variable.
                self._chosen[pool] = min(chosen, pool.num_threads)

    @property
    def largest(self) -> int | None:
        """None if there is no pool that can be seen, as with Apple's Accelerate."""
        return max((self._chosen.get(x, x.num_threads) for x in self._pools), default=None)

    def size_later_pools(self, threads: int) -> None:
        """For a library that a user's function loads, as SciPy does an OpenBLAS of its own."""
        if not self._is_openmp_chosen:
            os.environ[_OPENMP] = str(threads)

    def resize(self, threads: int, *, is_forced: bool = False) -> None:
        """A pool that the environment has sized keeps that size, unless this one is forced."""
        if is_forced:
            self._chosen.clear()
        for pool in self._pools:
            if (wanted := self._chosen.get(pool, threads)) != pool.num_threads:
                pool.set_num_threads(wanted)
