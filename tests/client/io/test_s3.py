"""Reading and writing on a real S3 server. `make test-s3` runs them."""

import io
import itertools
import threading

import numpy as np
import pytest
import xarray as xr

import afield as af
from daemons import Daemons, until
from data_files import FORMATS, assert_same, random, saved
from s3_server import S3Server

pytestmark = pytest.mark.s3
MiB = 2**20
ROOTS = (
    "--data-root=s3://private/in",
    "--data-root=s3://private/out",
    "--write-root=s3://private/out",
)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with S3Server(folder / "weed") as server, Daemons(folder) as daemons:
        up = daemons.up(*ROOTS, workers=2, env=server.environment)
        yield server, daemons.connect(up.address, workers=2)


@pytest.fixture
def s3(started):
    server, _ = started
    yield server
    server.reset()
    for key in written(server):
        server.fs.rm_file(key)


def written(s3):
    """SeaweedFS lists a folder that has been emptied as an empty object."""
    return [key for key, x in s3.fs.find("private/out", detail=True).items() if x["size"]]


def put(s3, folder, prefix="private/in"):
    for path in folder.rglob("*"):
        if path.is_file():
            s3.fs.pipe_file(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


def uploads(s3):
    return s3.fs.call_s3("list_multipart_uploads", Bucket="private").get("Uploads", [])


def test_each_format_and_patterns_are_read(s3, started, tmp_path):
    values, group = random(60, 4), af.DeviceGroup(started[1].devices, spread_above=0)
    for name in FORMATS:
        saved(tmp_path, f"9-{name}", values[:20]), saved(tmp_path, f"10-{name}", values[20:])
    put(s3, tmp_path)
    for name in FORMATS:
        assert_same(af.read(f"s3://private/in/9-{name}", rows=(3, 9)), values[3:9])
        assert_same(af.read(f"s3://private/in/*-{name}", device=group), values)
    assert_same(af.read("s3://private/in/?-a.npy"), values[:20])
    for url in "absent.npy", "absent", "absent.zarr", "absent*":
        with pytest.raises(FileNotFoundError, match="absent"):
            af.read(f"s3://private/in/{url}")
    for url in "s3://private/*/9-a.npy", "s3://private/in/../*", "s3://public/a.npy":
        with pytest.raises(PermissionError, match="data roots"):
            af.read(url)


def test_a_public_bucket_needs_no_credentials(s3, daemons, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in "a.npy", "a.zarr":
        saved(folder, name, values := random(5, 2))
    put(s3, folder, "public"), put(s3, folder)
    daemons.connect(daemons.up("--data-root=*", env=s3.anonymous_environment).address)
    for name in "a.npy", "a.zarr", "*.npy":
        assert_same(af.read(f"s3://public/{name}"), values)
    with pytest.raises(PermissionError, match=r"s3://private/in/a.npy"):
        af.read("s3://private/in/a.npy")


def test_a_503_fails_nothing_and_a_changed_object_is_never_stale(s3, tmp_path):
    for value, name in enumerate(["new-a.npy", "new-a.npy", "new-a.zarr"]):
        saved(tmp_path, name, np.full(3, value))
        put(s3, tmp_path)
        s3.fail_next(1)
        assert af.read(f"s3://private/in/{name}").tolist() == [value] * 3


def test_ranges_are_fetched_side_by_side(s3, tmp_path):
    saved(tmp_path, "a.npy", np.ones(2 * MiB))
    put(s3, tmp_path)
    four = threading.Barrier(4, timeout=20)
    s3.before_request = lambda method, _: method == "GET" and len(s3.requests) > 2 and four.wait()
    assert af.read("s3://private/in/a.npy").all()
    assert s3.most_at_once == 4


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors", "a.zarr"])
@pytest.mark.parametrize("rows", [0, 10, 3_500_000])
def test_each_worker_writes_its_piece(s3, name, rows):
    x = af.spread(af.arange(float(rows)))
    af.write(url := f"s3://private/out/{name}", x)
    assert_same(af.read(url), np.arange(float(rows)))
    with pytest.raises(FileExistsError, match="exists"):
        af.write(url, x)
    if name == "a.zarr":
        with pytest.raises(FileExistsError, match="cannot replace a Zarr array in one step"):
            af.write(url, x, overwrite=True)
    else:
        af.write(url, af.ones(2), overwrite=True)
        assert af.read(url).tolist() == [1, 1]
    assert not uploads(s3)


def test_other_programs_open_what_is_written_and_keep_what_is_theirs(s3, tmp_path):
    for name in "t", "u":
        af.write("s3://private/out/g.zarr", af.spread(af.arange(40.0)), name=name)
    af.write("s3://private/out/a.npy", af.ones(2))
    assert np.load(io.BytesIO(s3.fs.cat("private/out/a.npy"))).tolist() == [1, 1]
    s3.fs.get("private/out/g.zarr", str(tmp_path / "g.zarr"), recursive=True)
    assert {k: x.sum().item() for k, x in xr.open_zarr(tmp_path / "g.zarr").items()} == {
        "t": 780,
        "u": 780,
    }
    assert {*af.describe("s3://private/out/g.zarr")} == {"t", "u"}
    s3.fs.pipe({"private/out/b.npy": b"my thesis", "private/out/b.zarr/notes": b"my thesis"})
    for url, name in ("b.npy", None), ("b.zarr", None), ("b.zarr", "t"):
        with pytest.raises(FileExistsError, match="only what is of its own format"):
            af.write(f"s3://private/out/{url}", af.ones(2), name=name, overwrite=True)
    with pytest.raises(PermissionError, match="write roots"):
        af.write("s3://private/in/c.npy", af.ones(2))


@pytest.mark.parametrize("name", ["a.npy", "b.zarr"])
def test_a_cancelled_write_leaves_what_was_there(s3, name):
    af.write("s3://private/out/a.npy", af.ones(2))
    manager, is_over = af.CancellationManager(), threading.Event()

    def cancel_half_way(method, path):
        if method == "PUT" and ("partNumber=5001" in path or path.endswith("c.9")):
            manager.cancel(), is_over.wait()
            raise ConnectionResetError

    s3.before_request = cancel_half_way
    try:
        with manager, pytest.raises(af.CancelledError):
            af.write(f"s3://private/out/{name}", af.spread(af.zeros(2 * MiB)), overwrite=True)
    finally:
        is_over.set()
    until(lambda: written(s3) == ["private/out/a.npy"] and not uploads(s3))
    assert af.read("s3://private/out/a.npy").tolist() == [1, 1]


def test_an_array_that_was_cut_off_reads_as_nothing_and_can_be_written_anew(s3):
    s3.fs.pipe({f"private/out/a.zarr/{key}": b"0" * 32 for key in (".afield-partial", "c.7")})
    with pytest.raises(FileNotFoundError, match="no Zarr array"):
        af.read(url := "s3://private/out/a.zarr")
    with pytest.raises(FileExistsError, match="under way, or was cut off"):
        af.write(url, af.ones(2))
    af.write(url, af.ones(2), overwrite=True)
    assert written(s3) == ["private/out/a.zarr/c.0", "private/out/a.zarr/zarr.json"]


@pytest.mark.parametrize(("key", "overwrite"), [("c.0", False), ("c2024", True)])
def test_an_object_that_looks_like_a_chunk_is_kept(s3, key, overwrite):
    s3.fs.pipe_file(key := f"private/out/a.zarr/{key}", b"my thesis")
    with pytest.raises(FileExistsError):
        af.write("s3://private/out/a.zarr", af.ones(2), overwrite=overwrite)
    assert written(s3) == [key] and s3.fs.cat(key) == b"my thesis"


def test_an_array_that_is_finished_just_before_the_claim_is_kept(s3):
    af.write(url := "s3://private/out/a.zarr", af.full(4, 7.0))
    finished = s3.fs.cat(written(s3))
    for key in finished:
        s3.fs.rm_file(key)

    def appear(method, path):
        if method == "PUT" and path.endswith(".afield-partial"):
            s3.fs.pipe(finished)

    s3.before_request = appear
    with pytest.raises(FileExistsError, match="exists"):
        af.write(url, af.ones(4))
    assert s3.fs.cat(written(s3)) == finished


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_object_that_appears_during_a_write_is_kept(s3, overwrite):
    def appear(method, path):
        if method == "POST" and "uploadId" in path:
            s3.fs.pipe_file("private/out/a.npy", b"my thesis")

    s3.before_request = appear
    with pytest.raises(FileExistsError):
        af.write("s3://private/out/a.npy", af.ones(2), overwrite=overwrite)
    assert s3.fs.cat("private/out/a.npy") == b"my thesis"


@pytest.mark.parametrize("lands_first", [False, True])
def test_a_late_chunk_of_a_cancelled_write_does_not_get_into_the_next(s3, lands_first):
    manager, released, tries = af.CancellationManager(), threading.Event(), itertools.count()

    def hold_the_first(method, path):
        if method == "PUT" and path.endswith("c.0"):
            if not next(tries):
                manager.cancel(), released.wait()
            elif lands_first:
                released.set()
                until(lambda: "private/out/a.zarr/c.0" in written(s3))

    s3.before_request = hold_the_first
    try:
        with manager, pytest.raises(af.CancelledError):
            af.write(url := "s3://private/out/a.zarr", af.zeros(4))
        until(lambda: not written(s3))
        af.write(url, af.ones(4))
    finally:
        released.set()
    until(lambda: not s3.in_flight)
    assert af.read(url).tolist() == [1] * 4


@pytest.mark.parametrize("name", ["a.npy", "a.zarr"])
def test_a_write_whose_answers_are_lost_meets_its_own_objects(s3, name):
    seen = set()

    def lose_each_once(method, path):
        is_first = (method, path) not in seen and (method == "PUT" or "uploadId" in path)
        seen.add((method, path))
        return is_first

    s3.loses_answer = lose_each_once
    af.write(url := f"s3://private/out/{name}", af.ones(4))
    assert af.read(url).tolist() == [1] * 4


def test_an_array_that_is_replaced_during_a_read_is_refused(s3):
    af.write(url := "s3://private/out/a.zarr", af.ones(4))
    before = s3.fs.info(key := f"{url}/zarr.json")

    def replace(method, path):
        if path.endswith("c.0"):
            # Its time is in whole seconds.
            until(lambda: s3.fs.pipe_file(key, s3.fs.cat(key)) and s3.fs.info(key) != before)

    s3.before_request = replace
    with pytest.raises(OSError, match="changed while it was being read"):
        af.read(url)
