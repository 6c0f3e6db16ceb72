"""Each format of arrays, from a folder and from afar, whole and damaged."""

import os
import random as python_random
import threading

import h5py
import netCDF4
import numcodecs
import numpy as np
import psutil
import pytest
import xarray as xr
import zarr
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

import afield as af
from daemons import is_running, until
from data_files import ARRAYS, FORMATS, assert_same, random, saved
from web_server import WebServer


@pytest.fixture
def server():
    with WebServer() as started:
        yield started


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_whole_or_by_rows(ctx, tmp_path, server, name):
    path = saved(tmp_path, name, values := random(50, 6))
    server.serve(tmp_path)
    for url in path, f"{server.url}/{name}":
        for rows in slice(None), slice(9, 31), slice(-4, None), slice(7, 7), slice(49, 99):
            assert_same(af.read(url, rows=rows), values[rows])
        assert_same(x := af.read(url, dtype="float32"), values.astype("float32"))
    x += 1
    server.has_ranges = False
    assert_same(af.read(url, rows=(9, 31)), values[9:31])


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_keeps_its_shape_and_dtype(ctx, tmp_path, name):
    cases = [
        np.asarray(2.5, "f4"),
        np.zeros((0, 3), "i2"),
        np.arange(24, dtype="u8").reshape(2, 3, 4),
    ]
    cases += [np.array([1j, 2], "c8"), np.array([True, False]), np.ones(3, "f2")] * (name != "a.nc")
    for place, values in enumerate(cases):
        path = saved(tmp_path, f"{place}{name}", values)
        assert_same(af.read(path), values)
        assert list(af.describe(path).values()) == [(values.shape, values.dtype)]


@pytest.mark.parametrize(
    "name", ["a.npz", "a.h5", "chunked.h5", "a.zarr", "shards.zarr", "a.parquet"]
)
def test_only_the_rows_that_are_wanted_are_fetched(ctx, tmp_path, server, name):
    saved(tmp_path, name, values := random(140_000, 8))
    server.serve(tmp_path)
    assert_same(af.read(f"{server.url}/{name}", rows=(70_000, 70_100)), values[70_000:70_100])
    assert server.bytes_served < values.nbytes / 3
    assert_same(af.read(f"{server.url}/{name}"), values)


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors", "a.h5", "a.mat"])
def test_large_plain_files_are_joined_whatever_their_byte_order(ctx, tmp_path, name):
    values = random(2, 200_000, 3)
    saved(tmp_path, f"1{name}", values[0])
    saved(tmp_path, f"2{name}", values[1].astype(float if "safe" in name else ">f8"))
    saved(tmp_path, f"3{name}", values[0])
    assert_same(af.read(tmp_path / "*", rows=(7, -9)), np.concat([*values, values[0]])[7:-9])


def test_a_chunk_may_be_larger_than_a_block(ctx, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=(values := random(700, 1000)), chunks=(690, 1000))
    assert_same(af.read(tmp_path / "a.zarr", rows=(1, None)), values[1:])


def several(folder):
    arrays = {"a": np.arange(3.0), "deep/b": np.ones((2, 2), "i4")}
    np.savez(folder / "g.npz", **arrays, text=np.array(["a"]))
    with h5py.File(folder / "g.h5", "w") as file:
        file.update(arrays | {"text": [b"a"]})
    for version in 2, 3:
        group = zarr.create_group(folder / f"g{version}.zarr", zarr_format=version)
        group.create_array("text", shape=(1,), dtype=str)
        for name, values in arrays.items():
            group.create_array(name, data=values)
    return arrays


def test_a_name_picks_one_of_several_arrays(ctx, tmp_path):
    arrays = several(tmp_path)
    for path in tmp_path.iterdir():
        expected = {name: (x.shape, x.dtype) for name, x in arrays.items()}
        assert af.describe(path) == expected | {"text": ((1,), object)}
        for name, values in arrays.items():
            assert_same(af.read(path, name=name), values)
        with pytest.raises(ValueError, match=r"holds 3 arrays. Choose one with `name`: .*deep/b"):
            af.read(path)
        for name in "A", "deep", "a/b":
            with pytest.raises(KeyError, match=f"{path.name} has no array '{name}'. The nearest"):
                af.read(path, name=name)
        with pytest.raises(TypeError, match=f"{path.name}: a tensor cannot hold dtype"):
            af.read(path, name="text")
    assert_same(af.read(tmp_path / "g3.zarr/deep/b"), arrays["deep/b"])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_web_server_describes_a_group_by_its_consolidated_metadata(ctx, tmp_path, server):
    xr.Dataset({"t": ("x", [1.0, 2.0])}).to_zarr(tmp_path / "store")
    server.serve(tmp_path)
    assert af.describe(f"{server.url}/store") == {"t": ((2,), float)}
    assert af.read(f"{server.url}/store/").tolist() == [1, 2]


PACKINGS = [
    ("i2", {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -99}),
    ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3), "_FillValue": -99}),
    ("i4", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}),
    ("i2", {"scale_factor": np.float32(0.1)}),
    ("i2", {"scale_factor": np.int16(2)}),
    ("u1", {"add_offset": np.float32(0.5)}),
    ("i2", {"_FillValue": -99}),
    ("i4", {"_FillValue": -99, "missing_value": [1, 2]}),
    ("i1", {"_Unsigned": "true", "_FillValue": -99, "scale_factor": 0.5}),
    ("i1", {"_Unsigned": "true"}),
    ("f4", {"_FillValue": -99}),
    ("f8", {"_FillValue": -99, "scale_factor": np.float32(0.3)}),
    ("i8", {}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.nc", "2.zarr", "3.zarr"])
def test_packed_values_come_out_as_xarray_gives_them(ctx, tmp_path, name):
    raw, packed = np.array([0, 1, 2, -99, 100, -7]), xr.Dataset({"mask": ("y", [True, False])})
    for place, (dtype, attributes) in enumerate(PACKINGS):
        typed = {k: np.asarray(v, dtype)[()] if "alue" in k else v for k, v in attributes.items()}
        packed[f"v{place}"] = "x", raw.astype(dtype), typed
    path = tmp_path / name
    packed.to_netcdf(path) if name == "a.nc" else packed.to_zarr(path, zarr_format=int(name[0]))
    with xr.open_dataset(path, engine="netcdf4" if name == "a.nc" else "zarr") as expected:
        assert af.describe(path) == {k: (x.shape, x.dtype) for k, x in expected.items()}
        for variable, values in expected.items():
            assert_same(af.read(path, name=variable), values.to_numpy())
        assert np.isnan(expected["v0"][3])


@pytest.mark.parametrize("version", [2, 3])
def test_zarrs_own_fill_value_is_no_missing_value(ctx, tmp_path, version):
    options = {"shape": (4,), "chunks": (2,), "dtype": "i4", "fill_value": 7}
    zarr.create_array(tmp_path / "a.zarr", zarr_format=version, **options)[:2] = 0, 7
    assert_same(af.read(tmp_path / "a.zarr"), np.array([0, 7, 7, 7], "i4"))


def test_a_netcdf_variable_is_as_long_as_its_unlimited_dimension(ctx, tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time"), file.createDimension("x", 2)
        file.createVariable("long", "f4", "time")[:] = range(5)
        file.createVariable("short", "i2", ("time", "x"), fill_value=-1)[:2] = 3
    with xr.open_dataset(path) as expected:
        assert af.describe(path)["short"].shape == (5, 2)
        for rows in slice(None), slice(3, 5):
            assert_same(af.read(path, name="short", rows=rows), expected["short"][rows].to_numpy())


def test_a_short_netcdf_variable_that_is_not_filled_ends_in_netcdfs_default(ctx, tmp_path):
    dtypes = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time")
        file.createVariable("long", "f4", "time")[:] = range(3)
        for dtype in dtypes:
            file.createVariable(dtype, dtype, "time", fill_value=False)[:1] = 1
    with xr.open_dataset(path) as expected:
        for dtype in dtypes:
            assert_same(af.read(path, name=dtype), expected[dtype].to_numpy())


def test_links_external_storage_and_virtual_datasets_are_followed(ctx, tmp_path, server):
    values = np.arange(24.0).reshape(6, 4)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.update({"g/x": values, "flat": values.ravel(), "row": values[0]})
    (tmp_path / "one.bin").write_bytes(b"skip" + values.tobytes()[:100])
    (tmp_path / "two.bin").write_bytes(values.tobytes()[100:])
    layout, expected = h5py.VirtualLayout((14, 4), float), np.full((14, 4), -1.0)
    for key, source, part in [
        (np.s_[0:12:2], "g/x", np.s_[...]),
        (np.s_[1:6:2, 1:3], "g/x", np.s_[::2, 2:]),
        (np.s_[7], "row", np.s_[...]),
        (np.s_[12:], "flat", np.s_[4:12]),
    ]:
        with h5py.File(tmp_path / "other.h5") as file:
            layout[key] = h5py.VirtualSource("other.h5", source, file[source].shape)[part]
            expected[key] = file[source][part].reshape(expected[key].shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"far": h5py.ExternalLink("other.h5", "/g"), "soft": h5py.SoftLink("far/x")})
        file.update({"round": h5py.SoftLink("/round"), "gone": h5py.ExternalLink("gone.h5", "x")})
        segments = [("one.bin", 4, 100), ("two.bin", 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("outside", values.shape, float, external=segments)
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
    server.serve(tmp_path)
    for url in tmp_path / "a.h5", f"{server.url}/a.h5":
        for rows in slice(None), slice(3, 13):
            for name in "far/x", "soft", "outside":
                assert_same(af.read(url, name=name, rows=rows), values[rows])
            assert_same(af.read(url, name="virtual", rows=rows), expected[rows])
    with pytest.raises(ValueError, match="circle"):
        af.read(tmp_path / "a.h5", name="round")
    assert {*af.describe(tmp_path / "a.h5")} == {"soft", "outside", "virtual"}
    (tmp_path / "other.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"other\.h5"):
        af.read(tmp_path / "a.h5", name="virtual")


@pytest.mark.parametrize("name", ["a.npy", "a.zarr", "a.h5", "a.parquet", "a.csv"])
def test_a_pattern_joins_files_in_natural_order(ctx, tmp_path, name):
    (folder := tmp_path / "run [1]").mkdir()
    values = random(24, 3)
    for place in range(12):
        saved(folder, f"part-{place}-{name}", values[2 * place : 2 * place + 2])
    (folder / f".part-0-{name}").write_text("hidden")
    for pattern in folder / f"*-{name}", tmp_path / f"**/part-*{name}":
        assert_same(af.read(pattern), values)
    assert_same(af.read(pattern, rows=(3, -3)), values[3:-3])
    assert_same(af.read(folder / f"part-[12]-{name}"), values[2:6])
    assert {entry.shape[0] for entry in af.describe(pattern).values()} == {24}
    saved(folder, f"part-12-{name}", random(2, 4))
    with pytest.raises(ValueError, match=f"part-12-{name}"):
        af.read(pattern)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        af.read(folder / "none-*")


def test_a_pattern_may_have_more_files_than_stay_open(ctx, tmp_path):
    for place in range(150):
        np.save(tmp_path / f"{place}.npy", np.full(place % 3, place, "i2" if place % 2 else "f4"))
    assert_same(af.read(tmp_path / "*.npy"), np.repeat(np.arange(150, dtype="f4"), [0, 1, 2] * 50))
    np.save(tmp_path / "150.npy", [2**53 + 1])
    with pytest.raises(TypeError, match="no dtype has every value of both"):
        af.read(tmp_path / "*.npy")


def test_ftp_is_read(ctx, tmp_path):
    values = random(40_000, 2)
    for place in 9, 10:
        saved(tmp_path, f"{place}a.parquet", values * place)

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    Handler.authorizer.add_user("ann", "secret", str(tmp_path))
    ftp, is_over = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()

    def serve():
        while not is_over.is_set():
            ftp.serve_forever(0.01, blocking=False)
        ftp.close_all()

    threading.Thread(target=serve, daemon=True).start()
    try:
        url = f"ftp://ann:secret@127.0.0.1:{ftp.address[1]}"
        assert_same(af.read(f"{url}/9a.parquet"), values * 9)
        assert_same(af.read(f"{url}/*.parquet"), np.concat([values * 9, values * 10]))
        with pytest.raises(FileNotFoundError, match=r"no file at ftp://127\S+/b.npy"):
            af.read(f"{url}/b.npy")
    finally:
        is_over.set()


@pytest.mark.parametrize("name", [x for x in FORMATS if x != "a.csv"])
def test_a_file_that_is_cut_short_is_named(ctx, tmp_path, name):
    path, kept = saved(tmp_path, name, random(500, 6)), af.ones(3)
    for file in [x for x in path.rglob("*") if x.is_file()][::-1] or [path]:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        if file.name != ".zattrs":
            with pytest.raises(ValueError, match=name):
                af.read(path)
        file.write_bytes(whole)
    assert kept.sum().item() == 3


def test_a_checksum_that_fails_is_told(ctx, tmp_path):
    damaged = bytearray((path := saved(tmp_path, "a.npz", random(5000))).read_bytes())
    damaged[20_000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"a\.npz.*CRC"):
        af.read(path)


@pytest.mark.parametrize("name", ["chunked.h5", "a.nc", "a.parquet", "packed.npz"])
def test_changed_bytes_give_values_or_an_error_that_names_the_file(ctx, tmp_path, name):
    whole, seeded = (
        (path := saved(tmp_path, name, random(14, 2))).read_bytes(),
        python_random.Random(1),
    )
    kept, failures = af.ones(3), 0
    for _ in range(25):
        damaged = bytearray(whole)
        for _ in range(8):
            damaged[seeded.randrange(len(whole))] ^= 1 << seeded.randrange(8)
        path.write_bytes(damaged)
        try:
            af.read(path)
        except Exception as error:
            assert name in str(error).partition("\n  op read")[0]
            failures += 1
    assert failures and kept.sum().item() == 3


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("a.nc", b"CDF\x01\0\0\0\0\0\0", "netCDF-3"),
        ("a.parquet", b"<!DOCTYPE html>", "a web page"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.h5", b"1,2\n", "not the HDF5 file that its name says"),
        ("a.pkl", b"\x80\x04K\x01.", "a pickle"),
    ],
)
def test_a_file_in_another_format_is_called_what_it_is(ctx, tmp_path, name, content, what):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=what):
        af.read(tmp_path / name)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(ctx, tmp_path):
    trap = np.array([Trap(str(sprung := tmp_path / "sprung"))])
    np.savez(tmp_path / "a.npz", trap)
    for place, codecs in enumerate(
        [
            {"compressors": numcodecs.Pickle()},
            {"filters": [numcodecs.Pickle()], "compressors": None},
        ]
    ):
        zarr.create_array(
            tmp_path / f"{place}.zarr", shape=(1,), dtype="f8", zarr_format=2, **codecs
        )
        (tmp_path / f"{place}.zarr/0").write_bytes(numcodecs.Pickle().encode(trap))
    for name in "a.npz", "0.zarr", "1.zarr":
        with pytest.raises((TypeError, ValueError), match=r"dtype object|pickle\b"):
            af.read(tmp_path / name)
    assert not sprung.exists()


def helper_that_is_reading(server):
    (pid,) = {
        x.pid
        for x in psutil.net_connections("tcp")
        if x.raddr and x.raddr.port == server.server_port and x.pid
    }
    assert psutil.Process(pid) in psutil.Process().children(recursive=True)
    return pid


def test_a_cancel_or_a_crash_ends_the_process_that_reads_and_costs_no_tensor(ctx, tmp_path, server):
    saved(tmp_path, "chunked.h5", values := random(20, 2))
    server.serve(tmp_path)
    kept, manager, pids, is_over = af.ones(3), af.CancellationManager(), [], threading.Event()
    url = f"{server.url}/chunked.h5"
    try:
        server.before_get = lambda: (
            pids.append(helper_that_is_reading(server)),
            manager.cancel(),
            is_over.wait(),
        )
        with manager, pytest.raises(af.CancelledError):
            af.read(url)
        until(lambda: not is_running(pids[0]))
        server.before_get = lambda: psutil.Process(helper_that_is_reading(server)).kill()
        with pytest.raises(OSError, match=r"chunked\.h5.* killed by signal 9"):
            af.read(url)
    finally:
        is_over.set()
    server.before_get = lambda: None
    assert_same(af.read(url) * kept[0], values)


def test_a_file_cannot_be_read_in_a_traced_function(client, tmp_path):
    path = saved(tmp_path, "a.npy", random(2))
    with pytest.raises(af.TracingError, match="outside the function"):
        af.function(lambda x: x + af.read(path))(af.ones(2))
