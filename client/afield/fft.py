"""Discrete Fourier transforms.

`n` and `s` give the signal's length on each axis: the input is cut or padded with zeros to fit.
`norm` names the direction that is divided by the length, or with "ortho" shares that out.
"""

from afield._beyond.fft import *  # noqa: F403
from afield._numpy import table

table.publish(globals(), "fft.")
