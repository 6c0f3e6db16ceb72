"""Read Parquet files on two workers, find their principal components, and write Zarr for xarray.

Usage: python parquet_to_zarr.py OUT.zarr ['part-*.parquet']

With no files of yours, it takes the Breast Cancer Wisconsin (Diagnostic) data that scikit-learn
ships, by W. H. Wolberg, W. N. Street and O. L. Mangasarian (UCI Machine Learning Repository).
"""

import sys
import tempfile
from pathlib import Path

import xarray

import afield as af
import afield.numpy as np

COMPONENTS, ROWS_IN_A_PART = 3, 50


def save_sample(folder):
    """Gives the pattern of the files."""
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer(as_frame=True).data
    for n, start in enumerate(range(0, len(table), ROWS_IN_A_PART)):
        table[start : start + ROWS_IN_A_PART].to_parquet(f"{folder}/part-{n}.parquet", index=False)
    return f"{folder}/part-*.parquet"


def analyse(pattern, out):
    with af.connect(workers=2) as ctx, af.forbid_gathers():
        # By default, a table as small as the sample would stay on one worker.
        x = af.read(pattern, device=af.DeviceGroup(ctx.devices, spread_above=0))
        for piece in x.pieces:
            print(f"{piece.device} read {len(piece):,} rows of {x.shape[1]} columns.")

        x = (x - x.mean(axis=0)) / x.std(axis=0)
        _, s, vt = np.linalg.svd(x, full_matrices=False)
        share = float(np.sum(s[:COMPONENTS] ** 2) / np.sum(s**2))
        print(f"{COMPONENTS} components hold {share:.1%} of the variance.")

        # Each worker writes its own rows.
        af.write(out, x @ vt[:COMPONENTS].T, name="scores", overwrite=True)
        af.write(out, vt[:COMPONENTS], name="components", overwrite=True)


def main():
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    out = str(Path(sys.argv[1]).absolute())
    with tempfile.TemporaryDirectory() as folder:
        analyse(sys.argv[2] if sys.argv[2:] else save_sample(folder), out)
    print(xarray.open_zarr(out))


if __name__ == "__main__":
    main()
