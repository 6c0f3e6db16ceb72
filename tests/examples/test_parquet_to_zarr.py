import re
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.script


def test_xarray_opens_the_components_that_numpy_finds(daemons, pytestconfig, tmp_path):
    import xarray
    from sklearn.datasets import load_breast_cancer

    script, out = pytestconfig.rootpath / "examples/parquet_to_zarr.py", tmp_path / "pca.zarr"
    example = daemons.start([sys.executable, script, out])
    assert example.wait(100) == 0, example.log
    assert "Warning" not in example.log

    x = load_breast_cancer().data
    rows = dict(re.findall(r"(.+) read (\d+) rows of 30 columns", example.log))
    assert len(rows) == 2 and sum(map(int, rows.values())) == len(x)

    x = (x - x.mean(axis=0)) / x.std(axis=0)
    components = np.linalg.svd(x, full_matrices=False).Vh[:3]
    with xarray.open_zarr(out, consolidated=False) as found:
        # A component's sign is arbitrary.
        components *= np.sign((components * found.components.values).sum(axis=1))[:, None]
        np.testing.assert_allclose(found.components.values, components, atol=1e-9)
        np.testing.assert_allclose(found.scores.values, x @ components.T, atol=1e-9)
