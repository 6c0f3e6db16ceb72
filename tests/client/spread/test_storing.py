"""Spread tensors in files and pickles, and with the calls that need a tensor on one worker."""

import copy
import gc
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from afield._io.checkpoint import layout

VALUES = np.arange(120.0).reshape(4, 5, 6)


@pytest.fixture
def spreading(trio, monkeypatch):
    """As after `af.connect(spread=True)`, with tiny tensors in pieces too."""
    monkeypatch.setattr(trio._session, "is_spread", True)
    monkeypatch.setattr(trio._session, "spread_above", 0)
    return trio


def assert_equal(x, values):
    np.testing.assert_array_equal(x.numpy(), values, strict=True)


@pytest.mark.parametrize("piece_bytes", [40, 500, 5000])
def test_a_checkpoint_takes_any_axis_and_restores_in_place(
    group, tmp_path, monkeypatch, piece_bytes
):
    monkeypatch.setattr(layout, "PIECE_BYTES", piece_bytes)
    path, tensors = tmp_path / "x.safetensors", [af.spread(VALUES, axis=n) for n in range(3)]
    targets = [af.spread(-VALUES, axis=2), af.spread(-VALUES.T, axis=1).T]
    view = targets[0][1]
    with af.forbid_gathers():
        af.save(path, [*tensors, tensors[2].reshape(-1)[::-1], tensors[0][:2, 0, :1]])
        loaded = af.load(path, into=targets)
    assert all(x.device is group and len(x.pieces) > 1 for x in loaded)
    for x in [*loaded[:3], *targets]:
        assert_equal(x, VALUES)
    assert_equal(view, VALUES[1])
    assert_equal(loaded[3], VALUES.ravel()[::-1])
    assert [x.spread_axis for x in targets] == [2, 1]


def test_nothing_is_restored_if_a_tensor_does_not_fit(group, tmp_path):
    af.save(path := tmp_path / "x.safetensors", [VALUES, VALUES])
    x = af.zeros(VALUES.shape)
    for other, why in ((x[1:], "its tensor is"), (af.broadcast_to(x[0], x.shape), "read-only")):
        with pytest.raises(ValueError, match=f"{why}.*Nothing was assigned"):
            af.load(path, into=[x, other])
    assert not x.any()


def test_a_save_and_a_multi_dot_leave_no_tensor_for_the_collector(trio, tmp_path):
    gc.collect()
    gc.disable()
    try:
        before, x = trio.stats().live_tensors, af.spread(np.eye(6))
        af.save(tmp_path / "x.safetensors", {"x": x})
        anp.linalg.multi_dot([x, x, x])
        del x
        assert trio.stats().live_tensors == before
    finally:
        gc.enable()


def test_a_checkpoint_may_be_larger_than_any_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "PIECE_BYTES", 2**20)
    path, shape = tmp_path / "x.safetensors", (2, 3 * 2**19)
    with af.connect(workers=2, memory_limit="20MiB", spread=True) as context, af.forbid_gathers():
        x = af.from_pieces(
            [
                af.full((2, shape[1] // 2), n + 1.0, device=device)
                for n, device in enumerate(context.devices)
            ],
            axis=1,
        )
        tracemalloc.start()
        try:
            af.save(path, {"x": x})
            del x
            with af.CheckpointReader(path) as reader:
                x = reader.read("x")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < x.nbytes / 3
        assert (x.shape, x.device, len(x.pieces)) == (shape, context.group, 2)
        assert (x[:, 0].tolist(), x[:, -1].tolist(), x.sum().item()) == (
            [1, 1],
            [2, 2],
            1.5 * x.size,
        )
        assert context.stats().bytes_gathered == 0


def test_generators_and_variables_on_a_group_are_saved_and_restored(group, tmp_path):
    rng, model, w = af.random.default_rng(5), np.random.default_rng(5), af.Variable(VALUES)
    assert_equal(rng.normal(size=7), model.normal(size=7))
    af.save(path := tmp_path / "x.safetensors", {"rng": rng, "w": w})
    following = model.random(9)
    rng.random(4)
    w.assign(0)
    for each in (af.load(path, into={"rng": rng, "w": w})["rng"], rng):
        assert each.device is group
        assert_equal(each.random(9), following)
    assert_equal(w, VALUES)


def test_pickles_and_copies_are_spread_and_gather_nothing(group):
    x = af.spread(VALUES, axis=1)
    with af.forbid_gathers():
        copies = [copy.copy(x), copy.deepcopy({"x": x})["x"], pickle.loads(pickle.dumps(x))]
    x += 1
    for each in copies:
        assert each.device is group and len(each.pieces) == 3
        assert_equal(each, VALUES)
    assert [each.spread_axis for each in copies[:2]] == [1, 1]


def test_what_a_group_reads_is_spread_if_it_is_large(trio, group, tmp_path):
    np.save(path := tmp_path / "x.npy", VALUES)
    large, small = af.read(path, rows=(1, 4)), af.read(path, device=trio.group)
    assert [(x.device, len(x.pieces)) for x in (large, small)] == [(group, 3), (trio.group, 1)]
    assert_equal(large, VALUES[1:])


@pytest.mark.parametrize("declared", [{}, {"shape": (5, 6), "dtype": "float64"}])
def test_a_py_function_gathers_a_spread_argument_once(spreading, declared):
    add = af.py_function(lambda x, y: (x + y).sum(axis=0), **declared)
    x, whole = af.asarray(VALUES), af.asarray(VALUES, device=spreading.devices[1])
    for device in (spreading.group, spreading.devices[2]):
        before = spreading.stats().bytes_gathered
        with af.device(device):
            assert_equal(result := add(x, whole), 2 * VALUES.sum(axis=0))
            assert result.device is device
            with af.forbid_gathers(), pytest.raises(af.GatherForbiddenError, match="py_function"):
                add(x, whole)
        assert spreading.stats().bytes_gathered - before == x.nbytes


def test_a_tape_knows_what_a_py_function_made_of_a_spread_tensor(spreading):
    x = af.asarray(VALUES)
    with af.GradientTape() as tape:
        tape.watch(x)
        loss = af.py_function(lambda a: a * 2)(x).sum()
    with pytest.raises(af.GradientError, match="py_function"):
        tape.gradient(loss, x)


def test_resources_and_shared_variables_lie_on_one_worker(spreading):
    first = af.resource("first", list)
    second = af.resource("second", list, device=spreading.devices[0])
    total = af.py_function(lambda a, b, x: x.sum() + len(a + b))(first, second, af.asarray(VALUES))
    assert total.item() == VALUES.sum()
    first.delete()
    second.delete()
    for initial in (VALUES, af.asarray(VALUES)):
        w = af.Variable(initial, "w", "spreading")
        w.assign_add(af.asarray(VALUES))
        w[1:] *= af.ones((3, 5, 6))
        assert_equal(af.Variable.find("w", "spreading") + 0, 2 * VALUES)
        w.delete()


def test_a_profile_has_the_ops_of_every_piece(spreading, tmp_path):
    x = af.asarray(VALUES).wait()
    with af.profile(path := tmp_path / "profile.json"):
        af.tanh(x).sum().item()
    events = [
        each for each in json.loads(path.read_text())["traceEvents"] if each["name"] == "tanh"
    ]
    assert len({each["pid"] for each in events}) == 3
    assert all("test_storing.py" in str(each["args"]) for each in events)


def test_collectives_give_ordinary_tensors_and_move_only_the_parts(spreading):
    devices, x = spreading.devices, af.asarray(VALUES)
    for source, axis, most in ((x, 0, 0), (x, 2, x.nbytes * 2 // 3), (VALUES, 1, 0)):
        before = spreading.stats().bytes_copied
        with af.forbid_gathers():
            parts = af.shard(source, devices, axis)
        assert spreading.stats().bytes_copied - before == most
        assert [(type(part), part.device) for part in parts] == [(af.Tensor, d) for d in devices]
        for whole in (af.gather(parts, axis), *af.all_gather(parts, axis)):
            assert type(whole) is af.Tensor
            assert_equal(whole, VALUES)
        parts[0] += 1
    copies = af.replicate(x, devices)
    for total, device in zip(af.all_reduce(copies, "mean"), devices, strict=True):
        assert total.device is device
        assert_equal(total, VALUES)
    assert_equal(af.gather(af.reduce_scatter(copies)), 3 * VALUES)


def test_a_group_is_no_member_of_a_collective(spreading):
    x = af.asarray(VALUES)
    for call in (
        lambda: af.shard(x, spreading.group),
        lambda: af.replicate(x, [spreading.devices[1], spreading.group]),
        lambda: af.all_reduce([x]),
    ):
        with pytest.raises(ValueError, match=r"not on group\(.*\.devices"):
            call()
