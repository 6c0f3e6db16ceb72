import json
import os
import pickle
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import afield as af
from afield._io.checkpoint import layout
from afield_core.dtypes import BY_NAME
from daemons import until

STORED = Path(__file__).with_name("version1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def raw_file(table, data=b""):
    header = json.dumps(table).encode()
    return len(header).to_bytes(8, "little") + header + data


def test_the_nesting_and_the_plain_values_come_back(ctx, path):
    one = af.ones(2)
    tree = {"a.b": one, "a": {"b": one * 2}, 3: [(one * 3, None), {}], "__metadata__": one * 4}
    af.save(path, tree | {"step": 2**70, "best": float("inf"), "note": "größe", "on": True})
    back = af.load(path)
    assert list(back) == ["a.b", "a", 3, "__metadata__", "step", "best", "note", "on"]
    tensors = back["a.b"], back["a"]["b"], back[3][0][0], back["__metadata__"]
    assert [x.tolist() for x in tensors] == [[1, 1], [2, 2], [3, 3], [4, 4]]
    assert (type(back[3]), type(back[3][0]), back[3][0][1], back[3][1]) == (list, tuple, None, {})
    assert [back[key] for key in ("step", "best", "note")] == [2**70, np.inf, "größe"]
    assert back["on"] is True


@pytest.mark.parametrize("piece_bytes", [32, layout.PIECE_BYTES])
def test_every_dtype_and_layout_keeps_its_values(ctx, path, monkeypatch, piece_bytes):
    monkeypatch.setattr(layout, "PIECE_BYTES", piece_bytes)
    values = np.arange(24).reshape(2, 3, 4) % 5 * (1 + 2j)
    arrays = {name: (values if "comp" in name else values.real).astype(name) for name in BY_NAME}
    arrays |= {"scalar": np.array(1j), "empty": np.zeros((0, 3))}
    tensors = {name: af.asarray(array).T for name, array in arrays.items()}
    af.save(path, tensors | {"big-endian": np.arange(3, dtype=">i4")})
    back = af.load(path, device=ctx.devices[1])
    for name, array in arrays.items():
        np.testing.assert_array_equal(back[name].numpy(), array.T, strict=True)
        assert back[name].device is ctx.devices[1]
    assert back["big-endian"].tolist() == [0, 1, 2]


def test_a_file_of_the_first_version_loads(ctx):
    tree = af.load(STORED)
    first, (number, nothing) = tree.pop("layers")
    assert (first["w"].dtype, first["w"].tolist()) == (af.float32, [[0, 1, 2], [3, 4, 5]])
    assert (first["b"].tolist(), number.item(), nothing) == ([True, False], 1 + 2j, None)
    assert tree.pop(3).tolist() == [-1, 2]
    assert tree == {"step": 7, "rate": 0.5, "note": "größe"}


def test_the_safetensors_library_opens_our_files_and_we_open_its(ctx, path):
    arrays = {
        name: np.arange(6).reshape(2, 3).astype(name) for name in ("uint8", "float32", "bool")
    }
    af.save(path, {"net": [{name: af.asarray(array) for name, array in arrays.items()}]})
    theirs = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(arrays, path)
    ours = af.load(path)
    for name, array in arrays.items():
        np.testing.assert_array_equal(theirs[f"net.0.{name}"], array, strict=True)
        np.testing.assert_array_equal(ours[name].numpy(), array, strict=True)


def test_bfloat16_is_widened_and_a_narrower_float_is_named(ctx, path):
    table = {
        "wide": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]},
        "narrow": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [6, 8]},
    }
    path.write_bytes(raw_file(table, bytes.fromhex("803f 49c0 807f 0000")))
    with af.CheckpointReader(path) as reader:
        wide = reader.read("wide")
        assert (wide.dtype, wide.tolist()) == (af.float32, [1, -3.140625, np.inf])
        with pytest.raises(TypeError, match="'narrow' is stored as F8_E4M3"):
            reader.read("narrow")


def test_a_reader_lists_without_a_cluster():
    with af.CheckpointReader(STORED) as reader:
        assert reader.names == ["3", "layers.0.b", "layers.0.w", "layers.1.0"]
        assert (reader.shape("layers.0.w"), reader.dtype("layers.0.w")) == ((2, 3), np.float32)
        assert (reader.shape("layers.1.0"), reader.dtype("layers.1.0")) == ((), np.complex128)
        with pytest.raises(KeyError, match=r"no tensor 'layer.0.w'.*\['layers.0.w'"):
            reader.shape("layer.0.w")


def test_a_reader_sends_one_tensor_of_the_file_that_it_opened(ctx, path):
    af.save(path, {"small": af.ones(4), "large": af.ones(100_000)})
    with af.CheckpointReader(path) as reader:
        af.save(path, {"small": af.zeros(4)})
        before = ctx.stats().bytes_sent
        assert reader.read("small").tolist() == [1, 1, 1, 1]
        assert ctx.stats().bytes_sent - before < 10_000


def test_variables_are_saved_and_assigned_on_their_own_devices(ctx, path):
    with af.device(ctx.devices[1]):
        weights = {"w": af.Variable([1.0, 2.0]), "b": af.Variable(3.0)}
    af.save(path, {"weights": weights, "step": 5})
    weights["w"].assign_add(10)
    assert af.load(path, into={"weights": weights})["step"] == 5
    assert weights["w"].value.tolist() == [1, 2]

    misfit = {"w": af.Variable([0.0, 0.0]), "b": af.Variable([0.0])}
    with pytest.raises(ValueError, match=r"'weights.b' is float64 of shape \(\).*Nothing was"):
        af.load(path, into={"weights": misfit})
    assert misfit["w"].value.tolist() == [0, 0]


def test_the_client_holds_a_piece_at_a_time(ctx, path, monkeypatch):
    monkeypatch.setattr(layout, "PIECE_BYTES", 2**18)
    x = af.arange(2**21, dtype=af.float64)
    tracemalloc.start()
    try:
        af.save(path, x)
        back = af.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert af.all(back == x)


def test_a_failed_or_cancelled_save_leaves_the_previous_file_alone(ctx, path):
    af.save(path, [af.ones(3)])
    previous = path.read_bytes()
    with pytest.raises(IndexError):
        af.save(path, [af.zeros(3), af.zeros(3)[af.asarray([7])]])
    tensors = [af.zeros(3)]
    with af.CancellationManager() as manager, pytest.raises(af.CancelledError):
        manager.cancel()
        af.save(path, tensors)
    assert path.read_bytes() == previous
    assert list(path.parent.iterdir()) == [path]


def test_a_client_killed_in_a_save_leaves_the_previous_file_whole(ctx, daemons, path):
    af.save(path, [af.ones(3)])
    client = daemons.script(
        """
        import sys, time
        import afield as af, numpy as np

        with af.connect():
            endless = af.py_function(lambda: time.sleep(600), shape=(), dtype="int8")
            af.save(sys.argv[1], [np.zeros(100_000), endless()])
        """,
        path,
    )
    until(lambda: any(draft.stat().st_size for draft in path.parent.glob(".*.partial")), 90)
    client.kill()
    client.wait()
    assert af.load(path)[0].tolist() == [1, 1, 1]


def test_a_save_keeps_a_link_and_the_permissions_of_the_file_that_it_replaces(ctx, path):
    af.save(path, af.zeros(1))
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    af.save(link, af.ones(1))
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert af.load(path).tolist() == [1]


def test_a_file_cut_off_anywhere_is_called_truncated(path):
    whole = STORED.read_bytes()
    path.write_bytes(whole)
    for length in reversed(range(2, len(whole))):
        os.truncate(path, length)
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
            af.CheckpointReader(path)


def one_tensor(**fields):
    return {"x": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]} | fields}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04" + bytes(60), "not a safetensors file: it is a zip archive, as torch.save"),
        (pickle.dumps({"w": [1.0] * 9}), "it is a pickle"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"<!doctype html><html>", "not a safetensors file"),
        (b"\x04" + bytes(7) + b"{{{{", "damaged"),
        (raw_file(one_tensor(shape=[3]), b"ab"), "damaged.*do not fit"),
        (raw_file(one_tensor(shape=[-1, -2]), b"ab"), "damaged.*no count"),
        (raw_file(one_tensor(data_offsets=[1, 3]), b"abc"), "damaged.*do not fit"),
        (raw_file(one_tensor(), b"abc"), "1 bytes follow"),
        (raw_file(one_tensor(shape=[2**60], data_offsets=[0, 2**60])), "truncated"),
        (raw_file({"__metadata__": {"afield.version": "3"}}), "version '3'.*Upgrade afield"),
        (
            raw_file(
                {"__metadata__": {"afield.version": "1", "afield.structure": '{"tensor":"x"}'}}
            ),
            "metadata does not fit",
        ),
    ],
    ids=range(13),
)
def test_a_foreign_or_damaged_file_is_named_as_such(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        af.load(path)


@pytest.mark.parametrize("name", ["a.npy", "a.NPZ", "a.Pt", "a.pkl", "a.h5", "a.safetensors.gz"])
def test_a_name_that_promises_another_format_is_refused(path, name):
    (other := path.with_name(name)).write_bytes(b"theirs")
    path.symlink_to(other)
    for given in (other, path):
        with pytest.raises(ValueError, match=f"writes safetensors, and the name '{name}' promises"):
            af.save(given, np.ones(1))
    assert other.read_bytes() == b"theirs"


@pytest.mark.parametrize("name", ["npy", "a.npy.safetensors", "a.ckpt", "rate-0.01"])
def test_any_other_name_is_taken_as_it_is(path, name):
    af.save(path.with_name(name), {"step": 1})
    assert af.load(path.with_name(name)) == {"step": 1}


def test_what_cannot_be_saved_is_named(ctx, path):
    with pytest.raises(TypeError, match=r"the set at 'a\.0'"):
        af.save(path, {"a": [{1}]})
    with pytest.raises(TypeError, match="the path comes first"):
        af.save({"a": 1}, path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        af.save(path / "below", {})
    with pytest.raises(IsADirectoryError):
        af.save(path.parent, {})
    assert not list(path.parent.iterdir())
