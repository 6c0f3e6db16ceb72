"""Each of NumPy's functions, with each keyword, gives NumPy's values, dtypes, views and errors."""

import ast
import fnmatch
import inspect
import operator
import os

import numpy as np
import pytest

import afield.numpy as anp
from afield._numpy import table
from differential.numpy_calls import (
    CALLS,
    DTYPES,
    KEYWORDS,
    arrays_of,
    compare,
    optional_parameters,
    outcome,
)

# PyTorch's kernels have other last bits, and break ties in a sort in another way.
IS_TORCH = os.environ.get("AFIELD_TEST_BACKEND") == "torch"
TOLERANCE = 2000 if IS_TORCH else 0
# Calls that are left out, as patterns over the dtype and the call, by the way that afield differs.
DIFFERENCES = {
    "NumPy leaves the values undefined": ["* np.empty*"],
    "NumPy ignores `out`": [f"* np.fft.{name}(*out=*" for name in ("hfft", "ifft2", "irfft2")],
    "a scalar, where NumPy has a 0-d array, or the reverse": [
        "* np.i0(x[[]0, 0]*",
        "* np.cross(v*",
        "* np.dot(v, w, out=*",
        "* np.nanmedian(x[[]0, 0], keepdims=True)",
    ],
    "afield takes what NumPy refuses": [
        *(f"* np.{name}(*order='[AK]')" for name in ("eye", "full", "ones", "zeros")),
        "* np.fft.*axes=1)",
        "* np.from_dlpack(x[[]0, 0]*",
        "* np.nan_to_num(x[[]0, 0], copy=False)",
        "* np.unique_*(x=x)",
        "* np.linalg.multi_dot(*out=*",
        "uint8 np.select([[]mask, x > 2], [[]x, 7]*",
    ],
    "a call with two mistakes raises for the other one": [
        "float16 np.linalg.*(x*",
        "complex128 np.*ntile(x, 101)",
        "complex128 np.*ntile(x, -1)",
        "* np.bincount(index[[]:0], weights=*",
    ],
    "TypeError for ValueError, or the reverse": [
        *(f"* np.{name}(*axis=(0, 1))" for name in ("cross", "cumulative_*", "unique")),
        "* np.rot90(*axes=1)",
        "* np.interp(*right=v)",
        "* np.clip(*, m[ia][nx]=*",
    ],
    "it is for NumPy's own use": ["* np.einsum_path(*einsum_call=True)"],
}
PATTERNS = [pattern for patterns in DIFFERENCES.values() for pattern in patterns]


def check(code, dtype, arrays, library=anp):
    if any(fnmatch.fnmatchcase(f"{dtype} {code}", pattern) for pattern in PATTERNS):
        return None
    try:
        return compare(code, library, arrays, tolerance=TOLERANCE)
    except Exception as failure:
        failure.add_note(f"in {code}, with {dtype}")
        raise


def test_every_function_of_the_table_is_called():
    # Those that read files or call Python are tested with the programs that use them.
    assert table.NUMPYS - table.UPLOADING - {"row_stack"} == CALLS.keys()


@pytest.mark.parametrize("name", sorted(CALLS))
def test_a_function_is_as_numpys_for_each_dtype_and_keyword(ctx, name):
    for dtype in DTYPES:
        arrays = arrays_of(name, dtype)
        for arguments in CALLS[name]:
            check(f"np.{name}({arguments})", dtype, arrays)
    for dtype, arguments in zip(DTYPES[:2], CALLS[name] * 2, strict=False):
        arrays = arrays_of(name, dtype)
        plain = outcome(f"np.{name}({arguments})", np, arrays, np.asarray)[0]
        for keyword in optional_parameters(name):
            if keyword != "out":
                for value in KEYWORDS.get(f"{name}.{keyword}") or KEYWORDS[keyword]:
                    check(f"np.{name}({arguments}, {keyword}={value})", dtype, arrays)
            elif isinstance(plain, np.ndarray | np.generic):
                for kind in (plain.dtype, "f4", "i8"):
                    out = {"out": np.full(plain.shape, 9).astype(kind)}
                    check(f"np.{name}({arguments}, out=out)", dtype, arrays | out)


def parameters_of(name):
    return list(inspect.signature(operator.attrgetter(name)(np)).parameters.values())


def source_of(default):
    return "np._NoValue" if default is np._NoValue else getattr(default, "__name__", repr(default))


FIXED = [name for name in CALLS if all(x.kind is not x.VAR_POSITIONAL for x in parameters_of(name))]


@pytest.mark.parametrize("name", FIXED)
def test_a_function_takes_all_its_arguments_by_name_and_by_position(ctx, name):
    parameters, arrays = parameters_of(name), arrays_of(name, "float64")
    call = ast.parse(f"f({CALLS[name][0]})", mode="eval").body
    given = list(map(ast.unparse, call.args))
    named = [
        value if each.kind is each.POSITIONAL_ONLY else f"{each.name}={value}"
        for each, value in zip(parameters, given, strict=False)
    ]
    rest = [each for each in parameters[len(given) :] if each.kind is each.POSITIONAL_OR_KEYWORD]
    for arguments in (named, given + [source_of(each.default) for each in rest]):
        check(f"np.{name}({', '.join(arguments)})", "float64", arrays)


# NumPy asks a tensor only in the functions that it has wrapped for that, and in a tuple of keys.
ASKING = [name for name in CALLS if type(operator.attrgetter(name)(np)) is type(np.sort)]
ASKING.remove("lexsort")


@pytest.mark.parametrize("name", ASKING)
def test_numpys_own_function_runs_on_the_worker_too(ctx, name):
    arrays = arrays_of(name, "float64")
    for code in (f"np.{name}({arguments})" for arguments in CALLS[name][:2]):
        if outcome(code, np, arrays, np.asarray)[1]:
            check(code, "float64", arrays, np)
