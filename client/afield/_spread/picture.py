"""Draws a spread tensor's pieces for a notebook. It asks the workers nothing, and never waits."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from afield._array.tensor import Tensor
from afield_core.units import format_size

_LONG, _SHORT = 360, 60
# Okabe and Ito's, which most colour-blind readers tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_MOST_LISTED = 16


def as_html(x: Tensor, pieces: Sequence[Tensor]) -> str:
    axis = x.spread_axis or 0
    devices = [*{piece.device: None for piece in pieces}]
    colours = {device: _COLOURS[n % len(_COLOURS)] for n, device in enumerate(devices)}
    # Rows go down the page, as they are printed.
    is_down = x.ndim > 1 and axis == 0
    length = _LONG // 3 if is_down else _LONG
    shapes, start = [], 0.0
    for piece in pieces:
        extent = length * piece.shape[axis] / max(x.shape[axis], 1)
        box = (0, start, 2 * _SHORT, extent) if is_down else (start, 0, extent, _SHORT)
        shapes.append(
            '<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"'.format(*box)
            + f' fill="{colours[piece.device]}" stroke="white">'
            + f"<title>{escape(f'{piece.shape} on {piece.device}')}</title></rect>"
        )
        start += extent
    width, height = (2 * _SHORT, length) if is_down else (length, _SHORT)
    svg = f'<svg role="img" width="{width}" height="{height}">{"".join(shapes)}</svg>'
    lines = [
        f'<span style="color: {colours[device]}">■</span> {escape(device.name)}: '
        + format_size(sum(piece.nbytes for piece in pieces if piece.device is device))
        + (" (lost)" if device._stream.failure else "")
        for device in devices[:_MOST_LISTED]
    ]
    if more := len(devices[_MOST_LISTED:]):
        lines.append(f"and {more} more")
    return (
        f"<div><strong>Tensor</strong> of shape {x.shape}, {x.dtype}, {format_size(x.nbytes)}, "
        f"in {len(pieces)} piece(s) along axis {axis}"
        '<div style="display: flex; gap: 1em; align-items: center; margin-top: 0.5em">'
        f"{svg}<div>{'<br>'.join(lines)}</div></div></div>"
    )
