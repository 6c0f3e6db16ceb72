"""xarray, einops, pandas and matplotlib take tensors."""

import io
import os
import subprocess
import sys

import einops
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import afield as af
import afield.numpy as anp
from differential.agreement import assert_same
from differential.snippets import lines

VALUES = np.random.default_rng(0).normal(size=(12, 3))
TIMES = np.arange(12.0) ** 1.5


def labelled(values):
    return xr.DataArray(values, dims=("t", "place"), coords={"t": TIMES})


@lines("""
a.rolling(t=3).mean()
a.rolling(t=4, center=True, min_periods=1).max()
a.rolling(t=3).construct("window").std("window")
a.differentiate("t")
a.polyfit("t", 2).polyfit_coefficients
a.polyfit("t", 1, skipna=False, full=True).polyfit_residuals
a.cumsum("t")
a.where(a > 0).cumprod("t")
a.integrate("t")
a.mean("t") - a.median("t") * np.sqrt(abs(a)).isel(t=0, drop=True)
np.add(a.data, a).shift(t=1).fillna(0).diff("t")
""")
def test_xarray_computes_on_the_worker(ctx, code):
    with af.forbid_downloads():
        actual = eval(code, {"a": labelled(af.asarray(VALUES)), "np": np})
    assert_same(actual.data, eval(code, {"a": labelled(VALUES), "np": np}).data)


@lines("""
einops.rearrange(a, "(h w) c -> c w h", h=3)
einops.rearrange([a, a], "n t c -> t (c n)")
einops.reduce(a, "(h 2) c -> h", "max")
einops.repeat(a, "t c -> t c 2")
einops.einsum(a, a, "t c, t d -> c d")
einops.pack([a, a[:, 0]], "t *")[0]
""")
def test_einops_computes_on_the_worker(ctx, code):
    with af.forbid_downloads():
        actual = eval(code, {"a": af.asarray(VALUES), "einops": einops})
    assert_same(actual, eval(code, {"a": VALUES, "einops": einops}))


@lines("""
pd.DataFrame(a, columns=list("xyz"))
pd.DataFrame({"x": a[:, 0], "n": np.arange(12), "mean": a.mean()})
pd.Series(a[:, 0], index=np.arange(12) * 2).describe()
f = pd.DataFrame(VALUES); f["new"] = a[:, 0]; f["one"] = a.sum(); result = f
pd.DataFrame(VALUES)[a[:, 0] > 0].iloc[np.arange(2)]
pd.Series(TIMES) * a[:, 0] + a[:, 1] * pd.Series(TIMES) - np.maximum(a[:, 2], pd.Series(TIMES))
pd.Series(TIMES).groupby(np.arange(12) % 3).agg(np.mean)
f = pd.DataFrame(VALUES); result = [f.iloc[np.argmax(a[:, 0])], *(f.loc[n] for n in np.arange(2))]
pd.DataFrame(VALUES)[[each > 0 for each in a[:, 0]]]
pd.cut(a[:, 0], np.linspace(-3, 3, 4)).value_counts()
pd.Series(np.where(pd.Series(TIMES) > 9, a[:, 0], np.array(pd.Series(TIMES))))
pd.DataFrame({"means": [a.mean(), a[0].mean()]}, dtype=float)
pd.DataFrame(VALUES).select_dtypes(np.number).astype(np.float32)
""")
def test_pandas_takes_tensors(ctx, code):
    results = []
    for library in (np, anp):
        names = {"pd": pd, "np": library, "a": library.asarray(VALUES), "VALUES": VALUES}
        exec(code if "result =" in code else f"result = {code}", names := names | {"TIMES": TIMES})
        results.append(pd.DataFrame(names["result"]))
    pd.testing.assert_frame_equal(*results)


def test_a_series_skips_what_is_missing_as_it_does_in_numpy(ctx):
    series = pd.Series([1, np.nan, 3])
    assert anp.mean(series) == af.mean(series).item() == 2
    assert af.std(series).item() == 1 and af.argmax(series).item() == 2


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes, x: axes.plot(x[:, 0], x[:, 1:]),
        lambda axes, x: axes.hist(x[:, 0], bins=7),
        lambda axes, x: axes.bar(x[:30, 0], x[:30, 1], yerr=abs(x[:30, 2])),
        lambda axes, x: axes.scatter(x[:, 0], x[:, 1], c=x[:, 2], s=abs(x[:, 0])),
        lambda axes, x: (axes.imshow(x, vmax=x.max()), axes.axhline(x.mean())),
        lambda axes, x: axes.boxplot([x[:, 0], x[:, 1]]),
        lambda axes, x: (axes.boxplot(x), axes.hist(x), axes.violinplot(x)),
        lambda axes, x: axes.streamplot(*[np.arange(3)] * 2, x[:3], x[3:6], color=x[:3]),
        lambda axes, x: axes.contourf(x[:9]),
    ],
)
def test_matplotlib_draws_the_same_in_a_few_reads(ctx, draw):
    values, pictures = np.random.default_rng(0).normal(size=(500, 3)), []
    reads = ctx.stats().reads
    for x in (values, af.asarray(values)):
        figure = Figure((2, 2), 40)
        draw(figure.subplots(), x)
        figure.savefig(picture := io.BytesIO(), format="raw")
        pictures.append(picture.getvalue())
    assert pictures[0] == pictures[1]
    assert ctx.stats().reads - reads < 25


OTHERS = """
import io

import PIL.Image
import afield.numpy as np
from scipy import sparse
from scipy.io import wavfile
from scipy.sparse import linalg
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.utils.class_weight import compute_class_weight

x = np.random.default_rng(0).random((12, 12))
labels = np.arange(12) % 3 // 2
print(PIL.Image.fromarray((x * 255).astype(np.uint8).T).tobytes().hex())
wavfile.write(file := io.BytesIO(), 8000, x[0].astype(np.float32))
print(file.getvalue().hex())
print(linalg.eigsh(x + x.T, 1, v0=x[0])[0].round(9), (x + sparse.eye_array(12)).trace())
print(GridSearchCV(Ridge(), {"alpha": np.logspace(-1, 1, 3)}, cv=2).fit(x, x[0]).best_params_)
print(compute_class_weight("balanced", classes=np.unique(labels), y=labels))
"""


@pytest.mark.script
def test_libraries_that_ask_for_an_ndarray_take_a_tensor():
    env = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"}
    ours, theirs = (
        subprocess.check_output([sys.executable, "-c", source], env=env, text=True)
        for source in (OTHERS, OTHERS.replace("afield.numpy", "numpy"))
    )
    assert ours == theirs
