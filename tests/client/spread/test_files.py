"""Each worker of a group reads and writes its own rows."""

import itertools
import os
import threading

import numpy as np
import pytest

import afield as af
from data_files import FORMATS, assert_same, random, saved
from web_server import WebServer

VALUES = random(5000, 6)


def traffic(context):
    stats = context.stats()
    return stats.bytes_sent + stats.bytes_received + stats.bytes_gathered


@pytest.mark.parametrize("name", FORMATS)
def test_each_worker_reads_its_own_rows_past_the_client(trio, group, tmp_path, name):
    for place, part in enumerate(np.split(VALUES, [100, 3000])):
        saved(tmp_path, f"{place}{name}", part)
    before = traffic(trio)
    x = af.read(tmp_path / f"*{name}", rows=(1, -1))
    assert traffic(trio) - before < VALUES.nbytes / 10
    assert [(len(p), p.device) for p in x.pieces] == [(1666, device) for device in trio.devices]
    assert_same(x, VALUES[1:-1])
    assert_same(af.read(tmp_path / f"0{name}", rows=(5, 6)), VALUES[5:6])


def test_the_workers_read_at_the_same_time_and_fetch_each_row_once(group, tmp_path):
    saved(tmp_path, "a.npy", values := random(300_000))
    with WebServer() as server:
        server.serve(tmp_path)
        # The first look at the header, and then each worker's own.
        gets, all_three = itertools.count(), threading.Barrier(3, timeout=30)
        server.before_get = lambda: 1 <= next(gets) <= 3 and all_three.wait()
        assert_same(af.read(f"{server.url}/a.npy"), values)
        assert server.bytes_served < 1.3 * values.nbytes


def test_a_file_that_changes_before_the_workers_have_it_is_refused(group, tmp_path):
    with WebServer() as server:
        versions = (saved(tmp_path, "a.npy", VALUES + n).read_bytes() for n in range(2))
        old, new = versions
        server.files["/a.npy"] = old
        gets = itertools.count()
        server.before_get = lambda: next(gets) and server.files.update({"/a.npy": new})
        with pytest.raises(OSError, match="changed while it was being read"):
            af.read(f"{server.url}/a.npy")


def test_the_first_odd_value_is_named_whichever_worker_has_it(group, tmp_path):
    (tmp_path / "a.csv").write_text(
        "a,b\n" + "1,2\n" * 50 + "1,first\n" + "1,2\n" * 50 + "1,last\n"
    )
    with pytest.raises(ValueError, match="'first', on line 52"):
        af.read(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors", "a.zarr"])
def test_a_spread_tensor_is_written_with_no_gather(trio, group, tmp_path, name):
    x, cube = af.asarray(VALUES), random(1, 37, 5)
    uneven = af.from_pieces(
        [
            af.asarray(part, device=device)
            for part, device in zip(
                np.split(VALUES, [1, 2, 2, 4001]), itertools.cycle(trio.devices)
            )
        ]
    )
    for tensor, expected in [
        (x, VALUES),
        (uneven, VALUES),
        (x.T, VALUES.T),
        (x[::-3, 1], VALUES[::-3, 1]),
        (x.T.reshape(-1), VALUES.T.reshape(-1)),
        (af.spread(cube, axis=2), cube),
        (x.max(), np.asarray(VALUES.max())),
    ]:
        before = traffic(trio)
        with af.forbid_gathers():
            af.write(tmp_path / name, tensor, overwrite=True)
        assert traffic(trio) - before < VALUES.nbytes / 10
        assert_same(af.read(tmp_path / name), expected)


def test_workers_that_share_no_folder_are_told_so(daemons, tmp_path):
    address = daemons.coordinator().address
    for name in "ab":
        (tmp_path / name).mkdir()
        daemons.worker(address, name, "--write-root", tmp_path / name)
    daemons.connect(address, workers=2)
    with pytest.raises(FileNotFoundError, match="that the workers share"):
        af.write("a.zarr", af.spread(af.ones(10)))
    assert not os.listdir(tmp_path / "a") + os.listdir(tmp_path / "b")
