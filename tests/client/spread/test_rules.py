"""What runs on pieces, and what gathers."""

import re
from pathlib import Path

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from afield._spread import moving
from afield._spread.rules import RULES
from afield_core import ops
from afield_core.op import Family
from afield_core.ops.rules.spreading import spreading_of
from differential.agreement import assert_same
from differential.snippets import lines

RNG = np.random.default_rng(0)
HOLED = RNG.normal(size=(41, 7))
HOLED[RNG.random(HOLED.shape) < 0.2] = HOLED[:20, 3] = np.nan
ARRAYS = {
    "x": RNG.normal(size=(41, 7)),
    "y": RNG.normal(size=(41, 7)),
    "holed": HOLED,
    "cube": RNG.normal(size=(10, 4, 4)) + 3 * np.eye(4),
    "square": RNG.normal(size=(12, 12)),
    "u": RNG.normal(size=(300, 9)),
    "v": RNG.normal(size=41),
    "w": RNG.normal(size=7),
    "z": RNG.normal(size=(41, 7)) + 1j * RNG.normal(size=(41, 7)),
    "labels": RNG.integers(0, 5, 41),
    "ties": RNG.integers(0, 3, (41, 7)).astype(np.int8),
    "rows": RNG.integers(-41, 41, 60),
    "images": RNG.normal(size=(5, 6, 6, 2)),
}


def uneven(array, group, axis):
    """Four pieces, of which one is empty and two are on one worker."""
    a, b, c = group.devices
    length = array.shape[axis]
    parts = np.split(array, [length // 5, length // 5, length - 2], axis)
    pieces = [af.asarray(x, device=to) for x, to in zip(parts, [b, c, a, b], strict=True)]
    return af.from_pieces(pieces, axis)


LAYOUTS = {
    "rows": lambda array, group, place: af.spread(array, group),
    "uneven": lambda array, group, place: uneven(array, group, -(place % 2)),
}


def run(code, library, convert):
    names = sorted({*re.findall(r"\w+", code)} & ARRAYS.keys())
    given = {name: convert(ARRAYS[name].copy(), place) for place, name in enumerate(names, 1)}
    *statements, last = code.split("; ")
    scope = {"np": library, "rng": library.random.default_rng(3), **given}
    exec("\n".join(statements), scope)
    return eval(last, scope), list(given.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
@lines("""
np.zeros((9, 2)), np.full((2, 20), w[0]), np.ones_like(x), np.full((41, 7), w), np.eye(9, 11, 2)
np.arange(0.1, 30, 0.7), np.arange(40, -3, -3), np.arange(1, 9, 0.1, dtype="f4"), np.tril(x, -3)
np.linspace(0.1, 7, 23), np.linspace(-5, 5, 9, False), np.linspace(0, 9, 7, dtype=int), np.triu(x.T)
np.linspace(w, 1, 9), np.linspace(0, w.astype('f4'), 8, False), np.linspace(ties, 1, 5, dtype=int)
rng.normal(size=(3001, 3)), rng.random((2, 5000)), rng.integers(7, size=9001, dtype="i4")
rng.random(9)
rng.uniform(w, 9, (2000, 7)), rng.poisson(abs(x)), rng.normal(x[:2], 1), rng.choice(9, 9000)
rng.multinomial(9, [0.5, 0.5], 9000), rng.dirichlet([1, 2], 9000), rng.standard_normal(out=x)
np.random.seed(1); np.random.randn(3001, 3), np.random.randint(9, size=9001), np.random.randn(1)
x + y, x * w, v[:, None] - w, np.where(x > 0, y, 0), square + square.T, x[1:] - y[:-1], x[::-1] * y
np.clip(x, w, 1), np.modf(x), np.round(z, 1), np.searchsorted([0, 1], x), np.isin(ties, [1])
x.sum(), x.sum(0), x.mean(1), x.prod(0), z.mean(0), x.max(0), x.min(), ties.sum(), (x > 2).any(0)
x.var(0), (x + 1e9).std(ddof=1), z.var(0), ties.var(), cube.var((0, 2), keepdims=True), np.ptp(x, 0)
ties.argmax(), ties.argmin(0), ties.T.argmax(), holed.argmax(0), holed.argmin(), ties.argmax(1)
np.nansum(holed, 0), np.nanmean(holed, 0), np.nanstd(holed, 0), np.nanvar(holed)
np.nanmax(holed, 0)
np.nanargmax(holed, 0), np.nanargmin(holed), np.count_nonzero(ties, 0), np.average(x, 0, abs(v))
np.linalg.norm(x), np.linalg.norm(x, 1), np.linalg.norm(v, 0), np.linalg.norm(x, -np.inf, axis=0)
x.sum(0, where=y > 0, initial=2), ties.max(initial=1, where=w > 0), np.nansum(holed, initial=1)
x.mean(0, where=y > 0), np.nanvar(holed, where=y > -1, ddof=1), z.std(mean=1j), x.min(1, initial=0)
np.maximum.accumulate(v), np.subtract.accumulate(x), np.hypot.reduce(v), np.subtract.reduce(x)
np.putmask(x, y > 0, w); np.place(y, x > 0, [1, 2]); np.putmask(v, labels, 0); x, y, v
np.cov(x.T, fweights=labels), np.cov(z.T, aweights=abs(v), ddof=2), np.unwrap(9 * x, axis=0)
np.unique_values(ties).sum(), np.sort(np.partition(x, 3, 0)[:3], 0), (x > 2).any(where=y > 0)
x.cumsum(0), x.cumsum(), x.cumprod(0), ties.cumsum(1), np.cumulative_sum(v, include_initial=True)
x[3:30:4, ::-2], x.T, x[-2], x[None, :, 2], x.reshape(41, 7, 1), cube.reshape(10, 16), x.ravel()
cube.T.reshape(2, 80), cube.T.reshape(1, 2, 20, 4), cube.prod((2, 0)), np.nanprod(holed, 0)
np.nanprod(holed, 0, where=x > 0, initial=3), np.prod(z, initial=2), ties.prod(0, 'f4', initial=2)
np.multiply.reduce(cube, (0, 2), keepdims=True, where=cube > 0), np.prod(x, where=w > 0)
cube.reshape(8, 20), x.T.reshape(-1), square.diagonal(1), square.trace(), np.flip(z).imag
x[5:30] = y[:25]; y[::2, 1] = 0; x[-1] = w; x += y; y[3:] *= v[3:, None]; x, y
x[1:] = x[:-1]; y[:-1] += y[1:]; v[::-1] = v; square[...] = square.T; x, y, v, square
u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]); u
np.roll(x, 5, 0), np.roll(x, (-1, 2), (0, 1)), np.roll(x, 9), np.diff(x, 2, 0), np.gradient(u)
np.pad(x, 2), np.pad(x, (3, 1), "reflect"), np.pad(v, 50, "wrap"), np.pad(x, 1, constant_values=7)
np.concatenate([x, y[:5], ties]), np.hstack([x, v[:, None]]), np.concatenate([x, w], None)
np.stack([x, y]), np.stack([v, v], 1), np.tile(x, (2, 2)), np.tile(w, (9, 1))
np.repeat(x, labels, 0)
x[x > 0], x[v > 0], x[:, w > 0], x[v > 9], np.nonzero(ties), np.argwhere(x > 1)
cube[cube[..., 0] > 0]
x[x < 0] = 0; y[v > 0] = w; ties[v < 0] = ties[v < 0][::-1]; z[:, w > 0] = 1; x, y, ties, z
np.unique(ties), np.unique(np.round(holed), True, True, True), np.unique_all(labels), np.unique(x)
np.bincount(labels), np.bincount(labels, v, 9), np.histogram(x)
np.histogram(x, [-1, 0, 2], weights=y)
np.histogram(ties, 2, (0, 2), density=True), np.histogram(v.astype("f4"), 3)
x[rows], x[[40, 0]], x[rows, rows % 7], x[rows.reshape(6, 10), 1:], w[labels], np.take(x, rows, 0)
x[:, [6, 0]], x[np.ix_(rows, [1, 2])], cube[[0, 9], :, [1, 2]], np.take(x, rows)
np.take_along_axis(v, rows, 0)
x[rows] = u[:60, :1]; y[rows, 1] = 0; v[rows] = v[rows[::-1]]; z[:, [0, 0]] = 1; x, y, v, z
np.add.at(x, rows, 1); np.maximum.at(v, rows, u[:60, 0]); np.add.at(w, labels, y[:, 0]); x, v, w
rng.shuffle(x); np.fill_diagonal(square, 5); square.flat[::13] += 1; x, square
x @ w, x.T @ y, v @ x, x @ y.T, square @ square, square.T @ square, cube @ cube, v @ v
np.outer(v, w)
np.einsum("ij,ik->jk", x, y), np.einsum("ij,ij->i", x, y), np.einsum("...ii", cube)
np.vecdot(z, z, axis=0)
np.tensordot(x, y, (0, 0)), np.einsum("ij,j,kj", x, w, y), np.cov(x, rowvar=False), np.corrcoef(x)
np.linalg.qr(x), np.linalg.qr(z), np.linalg.svd(u, False), np.linalg.svd(u.T, False)
np.linalg.svdvals(x)
np.linalg.lstsq(x, v), np.linalg.lstsq(x, y[:, :2], 0.5), np.linalg.norm(u, 2)
np.linalg.qr(ties, "r")
np.linalg.inv(cube), np.linalg.det(cube), np.linalg.solve(cube, cube), np.linalg.eigvalsh(cube)
np.fft.fft(x, axis=0), np.fft.rfft(x), np.fft.fft2(z), np.fft.irfft2(z), np.fft.fftshift(x)
np.sort(x, 0), np.argsort(x), np.median(x, 0), np.quantile(x, [0.1, 0.7], 0), np.nanmedian(holed, 1)
np.lib.stride_tricks.sliding_window_view(x, 4, 0).mean(-1), x.view(np.float32), v[1:].view(complex)
""")
def test_these_give_numpys_answers_and_never_gather(trio, group, monkeypatch, code, layout):
    # No tensor is then small enough to be sent about whole.
    monkeypatch.setattr(moving, "LITTLE_BYTES", 0 if layout == "uneven" else moving.LITTLE_BYTES)
    expected = run(code, np, lambda array, _: array)
    before = trio.stats().bytes_gathered
    with af.forbid_gathers():
        actual = run(code, anp, lambda array, place: LAYOUTS[layout](array, group, place))
    assert_same(actual, expected, tolerance=1e-7 if "1e9" in code else 1e-11)
    assert trio.stats().bytes_gathered == before


@pytest.mark.parametrize(
    ("code", "op"),
    [
        ("np.sort(v)", "sort"),
        ("np.median(x)", "median"),
        ("np.fft.fft(v)", "fft"),
        ("np.linalg.inv(square)", "inv"),
        ("np.linalg.svd(square)[1]", "svd"),
        ("np.convolve(v, [1, 2])", "convolve"),
        ("np.unique(ties, axis=0)", "unique"),
        ("np.lexsort(ties)", "numpy.lexsort"),
    ],
)
def test_the_rest_gathers_is_counted_and_can_be_forbidden(trio, group, code, op):
    def spread(array, _):
        return af.spread(array, group)

    before = trio.stats().bytes_gathered
    actual, (operand,) = run(code, anp, spread)
    assert_same(actual, run(code, np, lambda array, _: array)[0])
    assert trio.stats().bytes_gathered - before == operand.nbytes
    with af.forbid_gathers(), pytest.raises(af.GatherForbiddenError, match=f"^{op} would gather"):
        run(code, anp, spread)


def test_only_a_tensor_of_spread_above_or_more_is_forbidden_and_to_device_never(trio):
    x = af.spread(np.arange(9.0)[::-1], af.DeviceGroup(trio.devices, spread_above=73))
    with af.forbid_gathers():
        assert af.sort(x).tolist() == [*range(9)]
        longer = af.concat([x, x])
        with pytest.raises(af.GatherForbiddenError):
            af.sort(longer)
        assert af.sort(longer.to_device(trio.devices[1])).device is trio.devices[1]


def test_a_large_gather_warns_at_the_users_line(trio):
    x = af.zeros(65 * 2**20, "u1", device=trio.group)
    with pytest.warns(af.PerformanceWarning, match="packbits gathers 65") as caught:
        anp.packbits(x)
    assert caught[0].filename == __file__


def test_the_same_program_gives_the_same_bits_each_time(group):
    x = af.random.default_rng(0).normal(size=(5000, 6)).astype("f4")
    runs = {(x.sum().item(), x.std().item(), (x.T @ x).tobytes()) for _ in range(10)}
    assert len(runs) == 1


def test_the_manuals_table_agrees_with_the_records():
    manual = (Path(__file__).parents[3] / "docs/spread.md").read_text()
    rows = re.findall(r"^\| (Never|If|Always)\b[^|]*\|(.*)\|$", manual, re.MULTILINE)
    listed = {name: when for when, row in rows for name in re.findall(r"`([\w.]+)`", row)}
    table, unlisted = ops.table(), set()
    for name, when in listed.items():
        if op := table.get(name) or table.get(f"numpy.{name}"):
            labels, rule, _ = spreading_of(op)
            assert bool(labels or rule) == (when != "Always"), name
        else:
            assert name == "asarray"
    for name, op in table.items():
        labels, rule, _ = spreading_of(op)
        is_covered = op.family is Family.ELEMENTWISE or rule == "draw"
        is_internal = op.is_stateful or op.on_variables
        if not (is_covered or is_internal or name.removeprefix("numpy.") in listed):
            assert not (name.startswith("numpy.") and (labels or rule)), name
            unlisted.add(name)
    # These have no function of their own, or no operand that could be spread.
    assert {name for name in unlisted if not name.startswith("numpy.")} == {
        *("check_float_errors", "cofactors", "layout", "reshape_without_copy", "scatter_add"),
        *("nn.cross_entropy_slope", "nn.overlap_add", "nn.windows", "shares_memory"),
        *("fftfreq", "rfftfreq", "random.advance", "random.permutation"),
    }


def test_the_records_name_exactly_the_rules_that_there_are():
    assert {spreading_of(op).rule for op in ops.table().values()} == {None, *RULES}
