"""Each op gives on a PyTorch device what it gives on NumPy. No cluster is involved."""

import itertools
import os
import re
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

from afield_core import blocks
from afield_core.op import Effect, Family
from afield_core.ops import table
from afield_core.spec import Spec
from afield_service import backends
from afield_service.backends.resident import fetched
from core.test_op_table import CASES, outcome
from differential.draws import DTYPES, chance, pick
from differential.refusals import builtin_class

torch = pytest.importorskip("torch")

from afield_service.backends.torch.device import KERNELS  # noqa: E402

ROUNDS = int(os.environ.get("AFIELD_TEST_ROUNDS", "40"))
FLOATS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    0.1,
    88.9,
    710.2,
    1e-30,
    3e38,
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    offered = {device.name: device for device in backends.devices_of("torch")}
    if request.param not in offered:
        pytest.skip("there is no GPU")
    # A tensor that a kernel makes without naming its device then fails on the CPU as on a GPU.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield offered[request.param]


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([x for x in (low, high, -3, -1, 0, 1, 2, 7, 8, 64) if x >= low], dtype)
    if dtype.kind == "f":
        return np.array(FLOATS).astype(dtype)
    parts = [0.0, -2.5, 1.0, np.inf, np.nan]
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def on_both(device, operand, rng=None):
    """The same view of a storage on each side. With `rng` it may run backwards, or skip."""
    if not isinstance(operand, np.ndarray):
        return operand, operand
    steps = [pick(rng, [1, 1, -1, 2, -2]) if rng else 1 for _ in operand.shape]
    key = (*[slice(None, None, step) for step in steps], ...)
    lengths = [length * abs(step) for length, step in zip(operand.shape, steps, strict=True)]
    storage = np.zeros_like(operand, shape=lengths)
    storage[key] = operand
    return storage[key], device.place(storage)[key]


def long_axes_in_order(x):
    return [axis for axis in blocks.order_of(x) if x.shape[axis] > 1] if x.size else []


def assert_same(actual, expected, *, is_elementwise):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() == expected.tobytes():
        return
    assert expected.dtype.kind in "fc", f"{actual}, not {expected}"
    eps = float(np.finfo(expected.dtype).eps)
    if is_elementwise:
        tiny = float(np.finfo(expected.dtype).tiny)
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(actual), part(expected), rtol=4 * eps, atol=tiny)
    else:
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=min(200 * eps, 0.01) * scale)


def compare(device, op, operands, attributes, rng=None):
    """Gives whether PyTorch computed it, or None if the client would have refused it."""
    specs = [Spec(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in operands]
    if isinstance(outcome(op.infer, *specs, **attributes), Exception):
        return None
    pairs = [on_both(device, operand, rng) for operand in operands]
    local, placed, left_to_numpy = [x for x, _ in pairs], [x for _, x in pairs], []

    def on_host(*arrays):
        left_to_numpy.append(True)
        return op.kernel(np, *arrays, **attributes)

    expected = outcome(op.kernel, np, *local, **attributes)
    actual = outcome(device.kernel(op, attributes), *placed, on_host=on_host)
    try:
        if isinstance(expected, Exception):
            assert isinstance(actual, builtin_class(expected)), f"{actual!r}, not {expected!r}"
            return None
        if isinstance(actual, Exception):
            raise actual
        is_elementwise = op.family is Family.ELEMENTWISE
        for after, wanted in zip(placed, local, strict=True):
            assert_same(np.asarray(fetched(after)), np.asarray(wanted), is_elementwise=True)
        if op.effect in (Effect.FRESH, Effect.VIEW):
            results = [x if isinstance(x, list | tuple) else [x] for x in (actual, expected)]
            for result, wanted in zip(*results, strict=True):
                wanted = np.asarray(wanted)
                assert_same(result.fetch(), wanted, is_elementwise=is_elementwise)
                assert long_axes_in_order(result.layout) == long_axes_in_order(wanted)
                for there, here in zip(placed, local, strict=True):
                    if isinstance(here, np.ndarray) and wanted.size:
                        assert shares_buffer(result, there) == np.shares_memory(wanted, here)
    except Exception as failure:
        shown = [(x, x.strides) if isinstance(x, np.ndarray) else x for x in local]
        failure.add_note(f"{op.name} of {shown}, attributes {attributes}"[:2000])
        raise
    return not left_to_numpy


def shares_buffer(first, second):
    return first.base.buffer.data_ptr() == second.base.buffer.data_ptr()


def with_edge_values(rng, operand):
    if not isinstance(operand, np.ndarray) or operand.dtype.kind != "f":
        return operand
    changed, where = operand.copy("K"), rng.random(operand.shape) < 0.2
    changed[where] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 0.25], where.sum())
    return changed


@pytest.mark.parametrize("name", sorted(CASES))
def test_an_op_gives_numpys_values_order_and_aliasing(device, name):
    rng, op = np.random.default_rng(zlib.crc32(name.encode())), table()[name]
    by_torch = []
    is_own = name in KERNELS or op.effect is Effect.VIEW or name == "copy"
    for _ in range(ROUNDS * 2 if is_own else ROUNDS // 20):
        operands, attributes = CASES[name](rng)
        # NumPy itself casts a NaN to an integer in several ways.
        casts_to_integer = np.dtype(attributes.get("dtype")).kind in "iu"
        if name in KERNELS and chance(rng, 0.3) and not casts_to_integer:
            operands = [with_edge_values(rng, operand) for operand in operands]
        by_torch.append(compare(device, op, operands, attributes, rng))
    assert any(by_torch) == is_own


ELEMENTWISE = [name for name in KERNELS if table()[name].family is Family.ELEMENTWISE]
UFUNCS = [name for name in ELEMENTWISE if isinstance(getattr(np, name, None), np.ufunc)]


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_agrees_at_the_edges_of_every_dtype(device, name):
    op, by_torch = table()[name], []
    for dtype in DTYPES:
        values = edge_values(dtype)
        # Long enough for the vector code, with a tail for the scalar code.
        if getattr(np, name).nin == 1:
            by_torch.append(compare(device, op, [np.tile(values, 9)], {}))
            continue
        grid = [each.ravel() for each in np.meshgrid(values, values)]
        by_torch.append(compare(device, op, grid, {}))
        # One extreme pair may leave the whole grid to NumPy.
        for scalar in [*values, 2, -1, 0.5, 300, 2**63, True]:
            by_torch.append(compare(device, op, [np.tile(values, 3), scalar], {}))
    assert any(by_torch)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_a_cast_agrees_at_the_edges_of_every_dtype(device, source):
    for dtype, value in itertools.product(DTYPES, edge_values(source)):
        compare(device, table()["astype"], [np.full(3, value)], {"dtype": dtype})


@pytest.mark.parametrize("name", ["remainder", "floor_divide", "negative", "ceil", "round", "sqrt"])
def test_zeros_keep_numpys_sign(device, name):
    values = np.array([0.0, -0.0, 2.0, -2.0, 0.25, -0.25])
    operands = (
        np.meshgrid(values, values[2:]) if name in ("remainder", "floor_divide") else [values]
    )
    op, attributes = table()[name], {"decimals": 0} if name == "round" else {}
    [result] = device.kernel(op, attributes)(*map(device.place, operands))
    expected = op.kernel(np, *operands, **attributes)
    zeros = expected == 0
    assert (np.signbit(result.fetch()[zeros]) == np.signbit(expected[zeros])).all()


@pytest.mark.parametrize("descending", [False, True])
def test_a_long_sort_is_stable_among_zeros_and_nans(device, descending):
    x = np.random.default_rng(0).choice([0.0, -0.0, np.nan, -np.nan, 1, -np.inf], 10_000)
    attributes = {"axis": 0, "descending": descending, "stable": True}
    assert compare(device, table()["argsort"], [x], attributes)


def computed(device, name, *operands, **attributes):
    placed = [device.place(x) if isinstance(x, np.ndarray) else x for x in operands]
    [result] = device.kernel(table()[name], attributes)(*placed)
    return result.fetch()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [41, 49, 1000])
def test_equal_whole_numbers_are_their_own_mean_and_have_no_spread(device, dtype, count):
    values, rows = np.arange(60, dtype=dtype), {"axis": 1, "keepdims": False}
    x = np.repeat(values[:, None], count, 1)
    np.testing.assert_array_equal(computed(device, "mean", x, **rows), values, strict=True)
    for name in ("var", "std"):
        assert not computed(device, name, x, correction=0, **rows).any()
    either_side = np.hstack([x, -x])
    np.testing.assert_array_equal(
        computed(device, "std", either_side, correction=0, **rows), values
    )


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_determinant_overflows_only_where_numpys_does(device, dtype):
    for diagonal in ([1e200, 1e200, 1e-200, 1e-200], [1e-200, 1e-200, 1e200, 1e200], [1e200] * 4):
        x = np.diag(diagonal).astype(dtype)
        np.testing.assert_allclose(computed(device, "det", x), np.linalg.det(x), rtol=1e-12)


def test_an_einsum_multiplies_an_infinity_by_zero(device):
    operands = [np.array([0.0, 1.0]), np.array([np.inf])]
    compare(device, table()["einsum"], operands, {"subscripts": "i,j->j", "optimize": False})


def test_an_op_on_the_host_sees_the_gaps_in_a_fortran_view(device):
    x, op = np.ones((4, 3), int, order="F"), table()["round"]
    [result] = device.kernel(op, {"decimals": -1})(device.place(x)[:2])
    assert result.strides == op.kernel(np, x[:2], decimals=-1).strides


def test_of_many_writes_to_one_element_the_last_stays(device):
    positions, values = np.random.default_rng(0).integers(-5, 5, 200_000), np.arange(200_000)
    operands = [np.zeros(5, int), values, positions]
    assert compare(device, table()["setitem"], operands, {"pattern": ("a",)})


def test_a_product_in_tiles_keeps_single_precision_and_can_stop_between_them(device, monkeypatch):
    from afield_service.backends.torch import torch_call

    monkeypatch.setitem(torch_call._STEP_MULTIPLY_ADDS, device.where.type, 2**20)
    a, b = np.random.default_rng(0).normal(size=(2, 300, 300)).astype(np.float32)
    checks = []
    [product] = device.kernel(table()["matmul"], {})(
        device.place(a), device.place(b), check=lambda: checks.append(None)
    )
    # TF32 would be off by some hundredths.
    np.testing.assert_allclose(product.fetch(), a.astype(float) @ b, rtol=0, atol=2e-4)
    assert len(checks) >= 300**3 // 2**20


def test_the_manual_lists_the_ops_that_run_in_pytorch():
    manual = (Path(__file__).parents[3] / "docs" / "backends.md").read_text()
    section = manual.partition("### Ops that run in PyTorch")[2].partition("\n#")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("| ")]
    listed = set(re.findall(r"`([\w.]+)`", " ".join(rows)))
    assert listed == {name.removesuffix("_in_place") for name in KERNELS}
