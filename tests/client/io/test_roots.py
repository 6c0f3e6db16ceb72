"""What a daemon's roots and its memory limit keep each format from."""

import gzip

import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import afield as af
from daemons import Daemons
from data_files import assert_same, saved

MiB = 2**20
SECRET = np.full((2, 2), 7.0)


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    """A worker reads under `data` and writes under `out`. Secrets lie beside them."""
    top = tmp_path_factory.mktemp("roots").resolve()
    for name in "data", "out", "out-2":
        (top / name).mkdir()
    for name in "a.npy", "a.h5", "a.zarr":
        saved(top, f"secret-{name}", SECRET)
    with Daemons(top) as daemons:
        roots = "--data-root", top / "data", "--write-root", top / "out"
        daemons.connect(daemons.up(*roots, "--memory-limit", "32MiB").address)
        yield top


@pytest.mark.parametrize("way", ["{top}/", "../", "up/"])
def test_hdf5_reaches_nothing_outside(top, way):
    far = way.format(top=top) + "secret-a.h5"
    if way == "up/":
        (top / "data/up").symlink_to(top)
    layout, inner = h5py.VirtualLayout((2, 2), float), h5py.VirtualLayout((2, 2), float)
    layout[:] = h5py.VirtualSource(far, "x", (2, 2))
    inner[:] = h5py.VirtualSource(".", "link", (2, 2))
    with h5py.File(top / "data/a.h5", "w") as file:
        file.update({"link": h5py.ExternalLink(far, "x"), "group": h5py.ExternalLink(far, "/")})
        file.update({"soft": h5py.SoftLink("/group/x"), "own": [1]})
        file.create_dataset("stored", (4,), "u1", external=[(far, 0, 4)])
        file.create_virtual_dataset("virtual", layout)
        file.create_virtual_dataset("inner", inner)
    for name in "link", "group/x", "soft", "stored", "virtual", "inner":
        with pytest.raises(PermissionError, match="data roots"):
            af.read("a.h5", name=name)
    with pytest.raises(PermissionError, match="data roots"):
        af.describe("a.h5")
    assert af.read("a.h5", name="own").tolist() == [1]


def test_a_zarr_stores_links_lead_nowhere_outside(top):
    group = zarr.create_group(store := top / "data/g.zarr")
    for name in "chunk", "metadata", "dangling", "own":
        group.create_array(name, data=np.ones((2, 2)), chunks=(1, 1))
    (store / "array").symlink_to(top / "secret-a.zarr")
    for link, target in [
        ("chunk/c/0/0", top / "secret-a.zarr/c/0/0"),
        ("metadata/zarr.json", top / "secret-a.zarr/zarr.json"),
        ("dangling/c/0/0", store / "gone"),
        ("own/c/0/0", store / "own/c/1/1"),
    ]:
        (store / link).unlink()
        (store / link).symlink_to(target)
    for name in "array", "chunk", "metadata", "../../secret-a.zarr":
        with pytest.raises(PermissionError):
            af.read("g.zarr", name=name)
    with pytest.raises(PermissionError):
        af.describe("g.zarr")
    with pytest.raises(FileNotFoundError, match="leads to no file"):
        af.read("g.zarr", name="dangling")
    assert_same(af.read("g.zarr", name="own"), np.ones((2, 2)))


def test_a_pattern_neither_reads_nor_lists_anything_outside(top):
    (folder := top / "data/parts").mkdir()
    saved(folder, "1a.npy", SECRET)
    assert_same(af.read("parts/*.npy"), SECRET)
    (folder / "2.npy").symlink_to(top / "secret-a.npy")
    (folder / "far").symlink_to(top)
    for pattern in (
        "parts/*.npy",
        "parts/*/s*.npy",
        "parts/*/none*",
        "../*.npy",
        f"{top}/*/*.npy",
        "*/../../s*.npy",
    ):
        with pytest.raises(PermissionError, match="data roots") as caught:
            af.read(pattern)
        assert "secret" not in str(caught.value)


def test_a_small_file_that_declares_or_holds_a_huge_array_is_refused(top):
    data, huge = top / "data", (10**6, 10**6)
    zarr.create_array(data / "huge.zarr", shape=huge, dtype="f8", chunks=(10, 10**4))
    zarr.create_array(data / "chunk.zarr", shape=(2, 2), dtype="f8", chunks=huge)
    with h5py.File(data / "huge.h5", "w") as file:
        file.create_dataset("x", huge, "f8", chunks=(10, 10**4))
    np.savez_compressed(data / "huge.npz", np.zeros(5 * MiB))
    pq.write_table(pa.table({"a": np.zeros(5 * MiB, "i1")}), data / "huge.parquet")
    (data / "huge.csv.gz").write_bytes(gzip.compress(b"0,0,0,0\n" * MiB, 1) * 200)
    kept = af.ones(3)
    for name in "huge.zarr", "chunk.zarr", "huge.h5", "huge.npz", "huge.parquet", "huge.csv.gz":
        with pytest.raises(af.ResourceExhaustedError, match=f"{name}.*--memory-limit"):
            af.read(name)
    for name in "huge.zarr", "huge.h5", "huge.csv.gz":
        assert not af.read(name, rows=(1, 2)).any()
    assert af.describe("huge.zarr")[None].shape == huge and kept.sum().item() == 3


def test_a_chunk_that_expands_past_what_it_declares_is_stopped(top):
    path = top / "data/liar.zarr"
    zarr.create_array(path, shape=(2,), dtype="f8", zarr_format=2, compressors=numcodecs.GZip())
    (path / "0").write_bytes(gzip.compress(bytes(16 * MiB), 1) * 250)
    # Newer releases of the library refuse it themselves.
    refusals = af.ResourceExhaustedError, ValueError
    with pytest.raises(refusals, match=r"liar\.zarr.*(--memory-limit|Refusing to decode)"):
        af.read(path)


def test_a_daemon_writes_only_under_its_write_roots(top):
    af.write("deep/er/a.npy", af.ones(2))
    assert np.load(top / "out/deep/er/a.npy").tolist() == [1, 1]
    (top / "out/up").symlink_to(top)
    (top / "out/link.npy").symlink_to(top / "secret-a.npy")
    before = {*top.rglob("*")}
    for url in (
        "../a.npy",
        "up/b.zarr",
        "link.npy",
        top / "data/a.npy",
        top / "out-2/a.npy",
        "s3://b/a.npy",
    ):
        with pytest.raises(PermissionError, match="write roots"):
            af.write(url, af.ones(2), overwrite=True)
    with pytest.raises(ValueError, match="cannot name a Zarr array"):
        af.write("a.zarr", af.ones(2), name="../../a")
    assert {*top.rglob("*")} == before
    assert_same(np.load(top / "secret-a.npy"), SECRET)


def test_a_bare_worker_says_what_it_lacks(daemons, tmp_path):
    for package in "h5py", "pyarrow", "zarr", "aiohttp", "s3fs":
        (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name='{package}')")
    up = daemons.up("--data-root=*", env={"PYTHONPATH": str(tmp_path)})
    daemons.connect(up.address)
    for name in "a.h5", "a.parquet", "a.zarr", "a.csv":
        with pytest.raises(ImportError, match=r"pip install 'afield\[data\]'"):
            af.read(saved(tmp_path, name, SECRET))
    for url, extra in ("http://127.0.0.1:9/a.npy", "http"), ("s3://bucket/a.npy", "s3"):
        with pytest.raises(ImportError, match=rf"pip install 'afield\[{extra}\]'"):
            af.read(url)
    assert_same(af.read(saved(tmp_path, "a.npz", SECRET)), SECRET)
    with pytest.raises(PermissionError, match="Start it with --write-root"):
        af.write(tmp_path / "b.npy", af.ones(2))
