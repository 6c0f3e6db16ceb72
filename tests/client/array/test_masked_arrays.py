"""No way into a tensor drops the mask of a NumPy masked array."""

import numpy as np
import pytest

import afield as af

HOLED = np.ma.array([1, 0, 2], mask=[False, True, False])
REFUSAL = r"no mask.*\.filled"
WAYS_IN = {
    "asarray": af.asarray,
    "nested": lambda m: af.asarray([[m], [m]]),
    "beside a tensor": lambda m: af.asarray([af.arange(3), m]),
    "dlpack": af.from_dlpack,
    "operator": lambda m: af.arange(3) + m,
    "operand": af.sum,
    "assignment": lambda m: (x := af.zeros(3), x.__setitem__(..., m))[0],
    "index": lambda m: af.arange(3)[m],
    "boolean index": lambda m: af.arange(3)[m > 0],
    "take": lambda m: af.take(af.arange(3), [m]),
    "variable": af.Variable,
    "function": lambda m: af.function(lambda x: x + 1)(m),
    "shard": lambda m: af.shard(m, [af.zeros(0).device])[0],
    "py_function": lambda m: af.py_function(lambda: m)(),
    "declared": lambda m: af.py_function(lambda: m, shape=3, dtype=int)(),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_masked_elements_are_refused_and_an_array_without_any_passes(ctx, way):
    with pytest.raises(ValueError, match=REFUSAL):
        WAYS_IN[way](HOLED).wait()
    whole = np.ma.array(HOLED.data, mask=False)
    assert WAYS_IN[way](whole).tolist() == WAYS_IN[way](HOLED.data).tolist()


def test_a_masked_scalar_is_refused(ctx):
    with pytest.raises(ValueError, match=REFUSAL):
        af.py_function(lambda: HOLED[1])()
    with pytest.raises(ValueError, match=REFUSAL):
        af.asarray(list(HOLED))


def test_a_checkpoint_refuses_masked_elements_and_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match=REFUSAL):
        af.save(tmp_path / "holed.safetensors", {"x": HOLED})
    assert not list(tmp_path.iterdir())
