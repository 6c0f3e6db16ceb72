"""The namespace has every name of the Array API standard, revision 2025.12."""

import inspect

import numpy as np
import pytest

import afield as af

CHAPTERS = {
    "creation": """arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid
        ones ones_like tril triu zeros zeros_like""",
    "data types": "astype can_cast finfo iinfo isdtype result_type",
    "elementwise": """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert
        bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos
        cosh divide equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite
        isinf isnan less less_equal log log1p log2 log10 logaddexp logical_and logical_not
        logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow
        real reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh
        trunc""",
    "indexing": "take take_along_axis",
    "inspection": "__array_namespace_info__",
    "linear algebra": "matmul matrix_transpose tensordot vecdot",
    "manipulation": """broadcast_arrays broadcast_shapes broadcast_to concat expand_dims flip
        moveaxis permute_dims repeat reshape roll squeeze stack tile unstack""",
    "searching": "argmax argmin count_nonzero nonzero searchsorted where",
    "sets": "isin unique_all unique_counts unique_inverse unique_values",
    "sorting": "argsort sort",
    "statistics": "cumulative_prod cumulative_sum max mean min prod std sum var",
    "utility": "all any diff",
    "linalg": """cholesky cross det diagonal eig eigh eigvals eigvalsh inv matmul matrix_norm
        matrix_power matrix_rank matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot
        trace vecdot vector_norm""",
    "fft": """fft fftfreq fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftfreq
        rfftn""",
    "info": "capabilities default_device default_dtypes devices dtypes",
}
OWNERS = {"linalg": af.linalg, "fft": af.fft, "info": af.__array_namespace_info__()}
DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64
    complex128"""
ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
SPECIAL_METHODS = """abs array_namespace bool complex dlpack dlpack_device eq float ge getitem gt
    index int invert le lt ne neg pos setitem"""


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_every_function_is_there_with_types_and_a_docstring(chapter):
    for name in CHAPTERS[chapter].split():
        function = getattr(OWNERS.get(chapter, af), name)
        signature = inspect.signature(function)
        annotations = [each.annotation for each in signature.parameters.values()]
        assert function.__doc__, name
        assert signature.empty not in (*annotations, signature.return_annotation), name
        assert chapter in OWNERS or name in af.__all__


def test_the_constants_and_dtypes_are_numpys():
    assert (af.e, af.inf, af.pi, af.newaxis) == (np.e, np.inf, np.pi, None)
    assert np.isnan(af.nan)
    assert af.__array_api_version__ == "2025.12"
    assert af.__array_namespace_info__().dtypes() == {n: np.dtype(n) for n in DTYPES.split()}
    for name in DTYPES.split():
        assert getattr(af, name) == np.dtype(name)


def test_a_tensor_has_every_attribute_and_operator():
    forms = [form + name for name in ARITHMETIC.split() for form in ("", "r", "i")]
    names = {f"__{name}__" for name in (*forms, *SPECIAL_METHODS.split())}
    names |= {"T", "device", "dtype", "mT", "ndim", "shape", "size", "to_device"}
    assert names <= {name for base in af.Tensor.__mro__[:-1] for name in vars(base)}


def test_a_tensor_names_its_namespace_for_known_revisions_only(ctx):
    x = af.zeros(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is af
    with pytest.raises(ValueError, match=r"2025\.12"):
        x.__array_namespace__(api_version="2099.12")


def test_inspection_follows_the_context_and_the_enclosing_device(ctx):
    info = af.__array_namespace_info__()
    assert info.devices() == tuple(ctx.devices)
    assert info.default_device() == ctx.devices[0]
    with af.device(ctx.devices[1]):
        assert info.default_device() == af.zeros(1).device == ctx.devices[1]
    assert af.zeros((1,) * info.capabilities()["max dimensions"]).numpy().ndim == 64
