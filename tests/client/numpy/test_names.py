"""`afield.numpy` has every public name of NumPy's, with its signature, and says what each is."""

import importlib
import inspect
import pickle
import pydoc

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from differential.numpy_calls import CALLS

MODULES = ["", ".fft", ".linalg", ".random", ".lib.stride_tricks"]
# These functions are NumPy's very own. One that is given a tensor downloads it.
LEFT_TO_NUMPY = {
    "it takes no array": """base_repr binary_repr broadcast_shapes format_float_positional
        format_float_scientific frompyfunc get_include get_printoptions getbufsize geterr
        geterrcall info isdtype isscalar issubdtype iterable mintypecode printoptions
        promote_types set_printoptions setbufsize seterr seterrcall show_config show_runtime
        typename""",
    "it is for dates": "busday_count busday_offset datetime_as_string datetime_data is_busday",
    "it makes text or a file on the client": """array2string array_repr array_str save savetxt
        savez savez_compressed""",
    "it makes a matrix or an iterator of NumPy's": "asmatrix bmat nested_iters",
    "it needs a scalar's value": "min_scalar_type",
}
MISSING_FROM_TENSORS = {"ctypes": "the memory is in another process"}


def both(module):
    return importlib.import_module(f"numpy{module}"), importlib.import_module(
        f"afield.numpy{module}"
    )


def public(module):
    return {*getattr(module, "__all__", [name for name in dir(module) if name[0] != "_"])}


def parameters(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def is_function(value):
    return inspect.isroutine(value) or type(value) in (np.ufunc, type(np.sort))


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_there_and_every_function_has_numpys_signature(module):
    theirs, ours = both(module)
    assert public(theirs) <= {*ours.__all__} <= {*dir(ours)}
    for name in public(theirs) - {"core", "f2py", "fromstring"}:
        wanted, found = getattr(theirs, name), getattr(ours, name)
        if is_function(wanted):
            assert parameters(found) == parameters(wanted), name
            assert found is wanted or pickle.loads(pickle.dumps(found)) is found


def test_every_function_runs_on_a_worker_or_is_listed_with_a_reason():
    left = {name for names in LEFT_TO_NUMPY.values() for name in names.split()}
    unchanged = {
        f"{module}.{name}".lstrip(".")
        for module in MODULES
        for theirs, ours in [both(module)]
        for name in public(theirs)
        if is_function(value := getattr(theirs, name)) and getattr(ours, name) is value
    }
    assert unchanged == left
    assert not left & CALLS.keys()


def test_afield_itself_has_numpys_functions():
    assert not [
        name for name in np.__all__ if is_function(vars(np).get(name)) and not hasattr(af, name)
    ]
    assert (af.abs.__name__, af.pow.__name__) == ("abs", "pow")
    assert af.float32 == np.dtype("f4") and af.save is not anp.save


def test_a_tensor_has_the_attributes_of_an_ndarray():
    missing = {name for name in dir(np.ndarray) if name[0] != "_" and not hasattr(af.Tensor, name)}
    assert missing == MISSING_FROM_TENSORS.keys()


def test_numpys_other_modules_can_be_imported_from_it():
    from afield.numpy.polynomial.legendre import Legendre
    from afield.numpy.typing import NDArray

    from afield.numpy import ma

    assert ma is np.ma and Legendre is np.polynomial.Legendre and NDArray is np.typing.NDArray
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("afield.numpy.nothing")


def test_a_subclass_of_ndarray_is_numpys(ctx):
    class Tagged(anp.ndarray):
        pass

    tagged = anp.arange(3).view(Tagged)
    assert type(tagged) is Tagged and isinstance(tagged, np.ndarray)
    assert not isinstance(anp.arange(3), Tagged)
    assert Tagged((2,)).shape == (2,) and anp.ndarray | None


@pytest.mark.parametrize(
    "module", [af, af.fft, af.linalg, af.nn, af.special, af.Tensor, af.random.Generator]
)
def test_help_shows_short_signatures(module):
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if name.startswith("_"):
            continue
        heading = pydoc.plain(pydoc.render_doc(function)).split("\n")[2]
        assert len(heading) < 250 or name in ("connect", "genfromtxt"), heading
        assert "numpy._typing" not in heading
