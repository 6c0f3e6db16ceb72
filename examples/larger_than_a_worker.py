"""Standardise a matrix that fits no one worker, then find its clusters by PCA and k-means."""

import os
import time

import afield as af
import afield.numpy as np

ROWS, COLUMNS, CLUSTERS = 600_000, 50, 4
WORKERS, MEMORY_LIMIT = 6, "190MiB"


def planted():
    """Noise around a few centres, in columns of unlike units. And the centre of each row."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, COLUMNS))
    truth = rng.integers(CLUSTERS, size=ROWS)
    x += one_hot(truth) @ rng.normal(size=(CLUSTERS, COLUMNS))
    x *= np.logspace(0, 3, COLUMNS)
    return x, truth


def one_hot(labels):
    return (labels[:, None] == np.arange(CLUSTERS)).astype(np.float64)


def pca(x, count):
    """The rows in the first `count` components, and each component's share of the variance."""
    _, s, vt = np.linalg.svd(x, full_matrices=False)
    return x @ vt[:count].T, s**2 / np.sum(s**2)


def distances(points, centres):
    return (points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1)


def k_means(points, steps=5):
    """Each centre starts at the row that is farthest from those before it."""
    centres = points[:1]
    while len(centres) < CLUSTERS:
        farthest = int(distances(points, centres).min(axis=1).argmax())
        centres = np.concatenate([centres, points[farthest][None]])
    for _ in range(steps):
        members = one_hot(distances(points, centres).argmin(axis=1))
        centres = members.T @ points / members.sum(axis=0)[:, None]
    return distances(points, centres).argmin(axis=1)


def main():
    # The workers of a running cluster have their own limits, so this starts a private one.
    os.environ.pop("AFIELD_ADDRESS", None)
    options = {"workers": WORKERS, "memory_limit": MEMORY_LIMIT, "threads": 1}
    with af.connect(**options, spread=True) as ctx, af.forbid_gathers():
        try:
            np.ones((ROWS, COLUMNS), device=ctx.devices[0]).wait()
        except af.ResourceExhaustedError as error:
            print(f"One worker refuses the matrix: {error}")

        started = time.perf_counter()
        x, truth = planted()
        print(
            f"Spread over {WORKERS} workers of {MEMORY_LIMIT}, its {x.nbytes / 2**20:.0f} MiB fit:"
        )
        for piece in x.pieces:
            print(f"  {len(piece):,} rows, {piece.nbytes / 2**20:.0f} MiB, on {piece.device}")

        x -= x.mean(axis=0)
        x /= x.std(axis=0)
        # The centres span one dimension fewer than there are of them.
        points, shares = pca(x, CLUSTERS - 1)
        first = ", ".join(f"{share:.1%}" for share in shares[:6].tolist())
        print(f"Variance in the first components: {first}")

        together = one_hot(truth).T @ one_hot(k_means(points))
        agreement = float(together.max(axis=0).sum()) / ROWS
        print(f"k-means puts {agreement:.2%} of the rows with their planted cluster.")
        seconds, gathered = time.perf_counter() - started, ctx.stats().bytes_gathered
        print(f"That took {seconds:.1f} s, with {gathered} bytes gathered on one worker.")


if __name__ == "__main__":
    main()
