"""`af.write` to a folder."""

import contextlib
import os
import resource
import signal
import stat

import numpy as np
import psutil
import pytest
import safetensors.numpy
import xarray as xr
import zarr

import afield as af
from daemons import until
from data_files import assert_same, random
from scenes import failing, in_thread

LOADERS = {
    "a.npy": np.load,
    "a.safetensors": lambda path: safetensors.numpy.load_file(path)["tensor"],
    "a.zarr": lambda path: np.asarray(zarr.open_array(path)[...]),
}


@pytest.mark.parametrize("name", LOADERS)
def test_what_is_written_opens_in_the_formats_own_library(ctx, tmp_path, name):
    cases = [
        np.asarray(-0.0),
        np.zeros((0, 3), "i2"),
        np.array([True, False]),
        np.array([1j], "c8"),
    ]
    cases += [np.ones(2, "f2"), random(3, 700_001).T, np.broadcast_to(np.arange(3), (2, 3))]
    for values in cases:
        af.write(tmp_path / name, af.asarray(values), overwrite=True)
        assert_same(LOADERS[name](tmp_path / name), values)
        assert_same(af.read(tmp_path / name), values)
    for x in af.Variable([1.0, 2.0]), [1.0, 2.0], af.arange(4.0)[2:0:-1][::-1]:
        af.write(tmp_path / name, x, overwrite=True)
        assert af.read(tmp_path / name).tolist() == [1, 2]
    assert os.listdir(tmp_path) == [name]


def test_names_make_a_group_that_xarray_opens(ctx, tmp_path, recwarn):
    af.write(path := tmp_path / "a.ZARR", af.zeros((2, 3)), name="t")
    af.write(f"{path}/", af.arange(5), name="n")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        af.write(path, af.ones(4), name="t")
    af.write(path, af.ones(4), name="t", overwrite=True)
    opened = xr.open_zarr(path)
    assert {k: x.values.tolist() for k, x in opened.items()} == {"t": [1] * 4, "n": [*range(5)]}
    assert not recwarn
    af.write(tmp_path / "a.safetensors", af.asarray([1j]), name="w")
    assert af.load(tmp_path / "a.safetensors")["w"].tolist() == [1j]


def test_an_array_joins_the_group_that_xarray_wrote(ctx, tmp_path, recwarn):
    for version in 2, 3:
        xr.Dataset({"t": ("x", [1.0])}, attrs={"by": "us"}).to_zarr(
            tmp_path / f"{version}.zarr", zarr_format=version
        )
    af.write(tmp_path / "3.zarr", af.ones(2), name="u")
    opened = xr.open_zarr(tmp_path / "3.zarr")
    assert ({*opened}, opened.attrs) == ({"t", "u"}, {"by": "us"})
    with pytest.raises(FileExistsError, match="Zarr 2 group"):
        af.write(tmp_path / "2.zarr", af.ones(2), name="u", overwrite=True)


@pytest.mark.parametrize("name", LOADERS)
def test_only_its_own_format_is_replaced_and_only_when_asked(ctx, tmp_path, name):
    af.write(path := tmp_path / name, af.ones(2))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        af.write(path, af.zeros(2))
    assert af.read(path).all()
    path.chmod(0o700)
    af.write(path, af.zeros(2), overwrite=True)
    assert not af.read(path).any() and stat.S_IMODE(path.stat().st_mode) == 0o700
    (tmp_path / f"folder-{name}").mkdir()
    others = {f"text-{name}": f"text-{name}", f"folder-{name}": f"folder-{name}/1"}
    others |= {name: f"{name}/notes.txt"} if path.is_dir() else {}
    for target, file in others.items():
        (tmp_path / file).write_text("42\n")
        with pytest.raises(FileExistsError, match="replaces only what is of its own format"):
            af.write(tmp_path / target, af.ones(2), overwrite=True)
        assert (tmp_path / file).read_text() == "42\n"


def test_bad_input_is_named_and_leaves_nothing(ctx, tmp_path):
    for url, x, options, error, cause in [
        (tmp_path / "a.csv", [1], {}, ValueError, r"End it in \.npy"),
        (tmp_path / "a.npy", [1], {"name": "x"}, ValueError, "Leave out `name`"),
        (tmp_path / "a.zarr", [1], {"name": "zarr.json"}, ValueError, "cannot name"),
        (tmp_path / "a.npy", failing(), {}, IndexError, "99"),
        (af.ones(1), tmp_path / "a.npy", {}, TypeError, "a URL and then a tensor"),
        ("http://127.0.0.1:9/a.npy", [1], {}, ValueError, "in a folder or on S3"),
    ]:
        with pytest.raises(error, match=cause):
            af.write(url, x, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", LOADERS)
def test_of_two_writes_to_one_name_one_wins_whole(ctx, tmp_path, name):
    tensors = [af.full(1_000_000, place, device=x) for place, x in enumerate(ctx.devices)]
    errors = [x.exception() for x in [in_thread(af.write, tmp_path / name, x) for x in tensors]]
    assert {type(error) for error in errors} == {type(None), FileExistsError}
    assert af.unique_values(af.read(tmp_path / name)).tolist() == [errors.index(None)]
    assert os.listdir(tmp_path) == [name]


def test_a_draft_that_was_left_long_ago_is_cleared_away(ctx, tmp_path):
    for digit, age in ("0", (0, 0)), ("1", None):
        (new := tmp_path / f".afield-{digit * 32}.partial/new").mkdir(parents=True)
        os.utime(new, age), os.utime(new.parent, age)
    af.write(tmp_path / "a.npy", [1])
    assert sorted(os.listdir(tmp_path)) == [new.parent.name, "a.npy"]


class TestAWriteThatIsStopped:
    """The second worker is held, so the first one's piece is in the draft and no more."""

    @pytest.fixture
    def scene(self, daemons, tmp_path):
        (folder := tmp_path / "out").mkdir()
        address = daemons.coordinator().address
        roots = "--data-root", folder, "--write-root", folder
        workers = {name: daemons.worker(address, name, *roots) for name in "ab"}
        daemons.connect(address, workers=2)
        x = af.spread(af.asarray(random(600_000)))
        for name in LOADERS:
            af.write(name, x)
        second = next(w for name, w in workers.items() if x.pieces[1].device.name.startswith(name))
        yield (x + 1).wait(), folder, psutil.Process(second.pid)
        assert sorted(os.listdir(folder)) == sorted(LOADERS)
        for name, load in LOADERS.items():
            assert_same(load(folder / name), random(600_000))

    @staticmethod
    def hold(worker):
        (server,) = worker.children()
        helpers = server.children()
        for helper in helpers:
            helper.suspend()
        return helpers

    @staticmethod
    def await_half(folder):
        def halves():
            return [
                x
                for x in folder.glob(".*/new")
                if any(x.glob("c*")) or (x.is_file() and x.stat().st_size)
            ]

        (half,) = until(halves)
        with pytest.raises((ValueError, OSError)):
            zarr.open_array(half, mode="r") if half.is_dir() else np.load(half)

    def test_by_a_cancel_or_a_killed_worker_leaves_what_was_there(self, scene):
        x, folder, second = scene

        def write(name, manager):
            with manager:
                af.write(name, x, overwrite=True)

        for name in LOADERS:
            helpers = self.hold(second)
            done = in_thread(write, name, manager := af.CancellationManager())
            self.await_half(folder)
            manager.cancel()
            assert isinstance(done.exception(), af.CancelledError)
            until(lambda: not any(folder.glob(".*")))
            # The cancel has killed one of them, unless it came before that worker began.
            for helper in helpers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.resume()
            af.describe(name, device=x.pieces[1].device)
        self.hold(second)
        done = in_thread(write, "a.zarr", af.CancellationManager())
        self.await_half(folder)
        second.send_signal(signal.SIGKILL)
        assert isinstance(done.exception(), af.WorkerLostError)
        until(lambda: not any(folder.glob(".*")))

    def test_by_a_full_disk_leaves_what_was_there(self, scene):
        x, _, second = scene
        for process in second.children(recursive=True):
            process.rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for name in LOADERS:
            with pytest.raises(OSError, match=f"cannot write .*{name}: File too large"):
                af.write(name, x, overwrite=True)
