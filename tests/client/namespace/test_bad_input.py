import sys

import numpy as np
import pytest

import afield as af
from differential.snippets import assert_refused_as_in_numpy, lines


@lines("""
x + v[:3]
x @ x
x + None
x & 1
-(x > 1)
i.astype("uint8") + 300
i + 2**70
i**-1
i += 1.5
v += x
x @= x.T
x.sum(2)
x.sum(axis=1.0)
x[:0].max()
x.reshape(5)
x.astype("int32", casting="safe")
v.mT
x[3]
x[0, 0, 0]
x[1.0]
x[[0, 5]]
x[[True, False]]
x[v > 1]
x[::0]
x[0] = [1, 2]
x[0] = 1j
i[0] = float("nan")
i[0] = 2**70
x.diagonal()[0] = 1
xp.broadcast_to(v, (2, 4))[0] = 1
del x[0]
bool(x)
float(v)
range(v[0])
len(v[0])
f"{x:.2f}"
xp.asarray([[1], [1, 2]])
xp.asarray(300, dtype="uint8")
xp.zeros(-1)
xp.zeros(2.0)
xp.ones(2**62)
xp.arange(0, 1, 0)
xp.linspace(0, 1, -1)
xp.concat([x, v])
xp.stack([])
xp.squeeze(x, 0)
xp.repeat(v, -1)
xp.take(x, [20])
xp.where(x > 1, x)
xp.searchsorted(v, 1, side="middle")
xp.cumulative_sum(x)
np.sum(x[:, :1], axis=0, out=v)
np.add(v, 1, out=i)
""")
def test_what_numpy_refuses_is_refused_at_the_call_and_changes_nothing(ctx, code):
    assert_refused_as_in_numpy(ctx, code)


@pytest.mark.parametrize("data", [["a"], [None], np.zeros(1, "datetime64[s]")])
def test_data_that_is_not_numeric_is_refused_with_the_dtypes_that_work(ctx, data):
    with pytest.raises(TypeError, match="Convert the data to one of bool"):
        af.asarray(data)


@pytest.mark.parametrize(
    ("issue", "error"),
    [
        (lambda x, bad: x[bad], IndexError),
        (lambda x, bad: af.take(x, bad), IndexError),
        (lambda x, bad: np.take(x, bad), IndexError),
        (lambda x, bad: x**bad, ValueError),
    ],
)
def test_a_fault_in_the_data_is_raised_at_the_read_with_the_issuing_line(ctx, issue, error):
    x = af.arange(3)
    result = issue(x, af.asarray([-7])) + 1
    with pytest.raises(error, match=f"test_bad_input.py:{issue.__code__.co_firstlineno} "):
        result.numpy()
    assert x.tolist() == [0, 1, 2]


def test_a_failed_write_fails_every_alias_until_it_is_overwritten(ctx):
    x = af.zeros(3)
    alias = x[1:]
    line = sys._getframe().f_lineno + 1
    x[af.asarray([7])] = 1
    with pytest.raises(IndexError, match=f"test_bad_input.py:{line} "):
        alias.numpy()
    x[...] = 2
    assert alias.tolist() == [2, 2]


@pytest.mark.filterwarnings("error")
def test_floating_point_faults_give_numpys_values_and_no_noise(daemons):
    cluster = daemons.up(env={"PYTHONWARNINGS": "always::RuntimeWarning"})
    with af.connect(cluster.address, workers=1), np.errstate(all="warn"):
        x = af.asarray([0.0, -1.0, 1e308])
        np.testing.assert_array_equal((1 / x[:2]).numpy(), [np.inf, -1])
        np.testing.assert_array_equal(af.log(x[:2]).numpy(), [-np.inf, np.nan])
        np.testing.assert_array_equal((x * 10).numpy(), [0, -10, np.inf])
        assert (af.arange(2) // 0).tolist() == [0, 0]
        assert np.isnan(x[:0].mean().item())
        assert np.isnan(x[:1].var(ddof=1).item())
    assert "Warning" not in cluster.log
