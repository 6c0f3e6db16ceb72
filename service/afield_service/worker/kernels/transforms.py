"""Runs a large Fourier transform on blocks of its lines, with a check for a cancel between them."""

from collections.abc import Callable, Iterator

import numpy as np

from afield_core import blocks
from afield_core.ops import fft
from afield_core.spec import Array, Spec
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv

# NumPy's `hfft` ignores `out`.
OPS = (fft.FFT, fft.IFFT, fft.RFFT, fft.IRFFT, fft.IHFFT)
# pocketfft takes lines in vectors, so a block has a multiple of the widest.
_LINES = 16
_BLOCKS_IN_A_STEP = 5


def in_blocks(definition: Definition, x: Array, env: KernelEnv) -> Callable[[], Array] | None:
    """None if it has too few lines for brief blocks."""
    options = definition.attributes
    along = options["axis"] % max(x.ndim, 1)
    others = [axis for axis in blocks.order_of(x) if axis != along] if x.size else []
    if not others:
        return None
    axis = max(others, key=x.shape.__getitem__)
    line_ns = definition.cost_ns / x.shape[axis]
    if line_ns * _LINES > env.step_ns:
        return None
    count = _LINES * max(int(env.step_ns / _BLOCKS_IN_A_STEP / line_ns / _LINES), 1)
    transform = getattr(np.fft, definition.op.name)

    def run() -> Array:
        spec = definition.op.infer(Spec(x.shape, x.dtype), **options)
        assert isinstance(spec, Spec)
        sample = definition.op.kernel(np, blocks.corner(x), **options | {"n": 4})
        result = env.memory.empty(spec, blocks.order_of(sample))

        def work(starts: Iterator[int]) -> None:
            for start in starts:
                env.check()
                block = (*[slice(None)] * axis, slice(start, start + count))
                transform(x[block], **options, out=result[block])

        env.crew.share(range(0, x.shape[axis], count), work, env.block_threads)
        return result

    return run
