"""Spread tensors in a named context, and what its next client finds."""

import contextlib
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import afield as af
from afield._runtime import waiting
from afield_proto import limits
from afield_proto.endpoint import tokens
from afield_service.status.text import context_in_words
from daemons import afield, until
from scenes import failing, minutes_of_work
from watchers import status_now

VALUES = np.arange(24.0).reshape(4, 6)


@pytest.fixture(scope="module")
def cluster(module_daemons):
    return module_daemons.up("--allow-code", workers=3)


@pytest.fixture
def connect(cluster, daemons):
    with daemons.one_name(cluster, workers=3) as opened:
        yield opened


def eager(context):
    return af.DeviceGroup(context.devices, spread_above=0)


def layout(x):
    return x.spread_axis, [(piece.shape, piece.device.name) for piece in x.pieces]


def mirror_of(x):
    """A flat view that no views of its pieces make up, and that is held as a copy."""
    flat = x[...].reshape(-1)
    assert flat._mirror
    return flat


def told_of(cluster, name):
    named = status_now(cluster.address, tokens.default())["named_contexts"]
    return next((each for each in named if each["name"] == name), None)


def one_after(go):
    """A 1 that is computed once that file exists."""

    @af.py_function(shape=(), dtype="float64")
    def one():
        while not go.exists():
            time.sleep(0.001)
        return 1.0

    return one()


def go_silent(stream):
    """From now on, the worker hears nothing of what is queued for it."""
    stream.put = lambda entry: None


def crash(context):
    """It ends with no hand-over, once the workers that still hear it have all that was sent."""
    for stream in context._session.workers.running:
        if stream.put.__name__ != "<lambda>":
            assert waiting.block([stream.ask_receipt()], (), 30)
    context._session.close(5)
    with contextlib.suppress(IndexError):
        context.close()


def test_the_next_client_finds_the_same_pieces_on_the_same_group(connect, cluster):
    with connect() as context:
        first, second, third = context.devices
        parts = [
            (VALUES[:1], third),
            (VALUES[1:1], first),
            (VALUES[1:3], third),
            (VALUES[3:], second),
        ]
        made = {
            "rows": af.spread(VALUES),
            "columns": af.spread(VALUES, eager(context), axis=1),
            "uneven": af.from_pieces([af.asarray(x, device=device) for x, device in parts]),
            "one": af.spread(VALUES[:1]),
            "empty": af.spread(VALUES[:, :0]),
            "last": af.spread(VALUES)[3],
        }
        context.kept.update(made)
        expected = {key: (layout(x), x.numpy()) for key, x in made.items()}
        stats = context.stats()
        context.kept.clear()
        assert context.stats().live_tensors == stats.live_tensors
        context.kept.update(made)
        context.kept["small"] = af.asarray(VALUES, device=context.group)
        context.kept["w"] = af.Variable(VALUES, device=context.group)
    named = told_of(cluster, context.name)
    assert [x["key"] for x in named["kept"]] == [*made, "small", "w"]
    assert "rows float64[4, 6] in 3 pieces," in context_in_words(named, is_held=False)
    with connect() as context:
        kept, stats = context.kept, context.stats()
        assert (stats.bytes_sent, stats.bytes_received, stats.bytes_copied) == (0, 0, 0)
        assert "'columns': float64[4, 6]" in repr(kept)
        for key, (pieces, values) in expected.items():
            assert layout(kept[key]) == pieces
            np.testing.assert_array_equal(kept[key].numpy(), values, strict=True)
        assert kept["columns"].device is eager(context)
        assert all(kept[key].device is context.group for key in ("rows", "small", "w"))
        total = kept["w"].assign_add(kept["small"]) + kept["rows"]
        assert total.tolist() == (3 * VALUES).tolist()


def test_kept_views_still_share_their_memory_two_clients_later(connect):
    with connect() as context:
        x = af.spread(VALUES, eager(context))
        context.kept.update(
            x=x, turned=x.T, piece=x.pieces[2], frozen=af.broadcast_to(x, (2, 4, 6))
        )
        context.kept["orphan"] = af.spread(np.asfortranarray(VALUES), axis=1).T
        x += 1
    with connect() as context:
        context.kept["tail"] = context.kept["x"][1:]
    with connect() as context:
        kept, expected = context.kept, VALUES + 1
        x, turned = kept["x"], kept["turned"]
        turned[0] *= 2
        kept["piece"][...] = 7
        kept["tail"][...] = x[:-1]
        expected[:, 0] *= 2
        expected[1:] = expected[:-1].copy()
        assert x.tolist() == kept["frozen"][1].tolist() == turned.T.tolist() == expected.tolist()
        assert turned.base is x and x.base is None
        assert (turned.strides, kept["orphan"].strides) == ((8, 48), (32, 8))
        with pytest.raises(ValueError, match="read-only"):
            kept["frozen"][0] = 1


@pytest.mark.parametrize("end", [af.Context.close, crash])
def test_a_view_keeps_its_order_in_memory_though_its_work_outlasts_its_client(
    connect, tmp_path, request, end
):
    go, values = tmp_path / "go", np.arange(140.0).reshape(4, 7, 5).transpose(1, 2, 0)
    views = {"turned": lambda x: x.T, "plane": lambda x: x[:, 2], "last": lambda x: x[4:]}

    request.addfinalizer(go.touch)
    context = connect()
    x = af.spread(values, eager(context)) * one_after(go)
    context.kept.update({key: view(x) for key, view in views.items()})
    del x
    end(context)
    with connect() as context:
        context.kept["again"] = context.kept["plane"][3:]
    go.touch()
    views["again"] = lambda x: x[3:, 2]
    with connect() as context:
        for key, view in views.items():
            found, expected = context.kept[key], view(values)
            assert found.strides == expected.strides, key
            assert found.ravel("K").tolist() == expected.ravel("K").tolist(), key


def test_a_kept_view_has_the_order_that_was_told_after_it_was_kept(connect, tmp_path, request):
    """Its own pieces lie in another order than the whole."""
    go, values = tmp_path / "go", np.arange(72.0).reshape(12, 6)
    request.addfinalizer(go.touch)
    with connect() as context:
        parts = [af.spread(x, eager(context)) for x in (values, np.asfortranarray(values))]
        context.kept["tail"] = (af.concat(parts) * one_after(go))[14:]
        go.touch()
        context.sync()
    assert connect().kept["tail"].strides == values.strides


def test_a_kept_view_has_its_order_though_each_of_its_pieces_is_one_row(connect):
    values, context = np.asfortranarray(VALUES), connect()
    minutes_of_work(context.devices[0], products=3)
    context.kept["tail"] = (af.spread(values, eager(context)) + 0)[2:]
    crash(context)
    tail = connect().kept["tail"]
    assert [len(piece) for piece in tail.pieces] == [1, 1]
    assert tail.strides == values[2:].strides


def test_a_kept_view_has_its_order_though_its_pieces_have_gaps(connect):
    context = connect()
    cropped = [af.zeros((4, 2, 3, 4), device=device)[..., :2] for device in context.devices]
    # Without a wait, the client would end before this does.
    minutes_of_work(context.devices[0], products=3)
    context.kept["plane"] = af.from_pieces(cropped)[5, 0]
    crash(context)
    assert connect().kept["plane"].strides == np.zeros((12, 2, 3, 2))[5, 0].strides


def test_a_tensor_that_gets_other_pieces_comes_back_with_its_last_values(connect):
    with connect() as context, af.device(eager(context)):
        flat, shaped, resized = (af.arange(24.0) for _ in range(3))
        source = af.spread(VALUES, axis=1)
        mirror = mirror_of(source)
        context.kept.update(
            flat=flat, shaped=shaped, resized=resized, mirror=mirror, row=mirror[:6]
        )
        # Without its key, this would move the tensor to other cuts.
        flat.reshape(4, 6)[...] += 1
        shaped.shape = (4, 6)
        resized.resize((5, 6))
        for x in (shaped, resized, source):
            x += 1
    kept = connect().kept
    for key in ("flat", "shaped", "resized", "mirror"):
        assert kept[key].ravel().tolist()[:24] == list(range(1, 25)), key
    assert (kept["shaped"].shape, kept["resized"].shape) == ((4, 6), (5, 6))
    kept["row"][...] = 0
    assert kept["mirror"][:7].tolist() == [0] * 6 + [7]


def test_replacing_or_deleting_a_key_frees_all_of_its_pieces(connect, cluster):
    with connect() as context:
        context.kept.update({key: af.spread(np.ones(3000)) for key in "abc"}, d=af.ones(1000))
    with connect() as context:
        two = af.DeviceGroup(context.devices[1:])
        context.kept.update(a=af.spread(np.ones(2), two), b=af.ones(3), d=af.spread(np.ones(4)))
        del context.kept["c"]
        assert context.stats().live_bytes == 8 * (2 + 3 + 4)
    with connect() as context:
        assert {key: x.sum().item() for key, x in context.kept.items()} == {"a": 2, "b": 3, "d": 4}
        assert context.stats().live_bytes == 8 * (2 + 3 + 4)
        context.kept.clear()
    until(lambda: not told_of(cluster, context.name))


def test_too_many_pieces_are_refused_at_the_call(connect, monkeypatch):
    kept = connect().kept
    monkeypatch.setattr(limits, "KEPT_ENTRIES", 2)
    with pytest.raises(ValueError, match="at most 2 pieces on a worker"):
        kept["x"] = af.from_pieces([af.ones(1) for _ in range(3)])
    assert not kept


def test_a_crash_amid_a_change_leaves_the_old_value_or_an_error(connect):
    context = connect()
    context.kept["old"] = af.spread(VALUES)
    new = af.spread(-VALUES).wait()
    go_silent(context.devices[1]._stream)
    for key in ("old", "new"):
        context.kept._queue(key, new)
    crash(context)
    with connect() as context:
        assert context.kept["old"].tolist() == VALUES.tolist()
        with pytest.raises(af.WorkerLostError, match="'new' has only 2 of its 3 pieces"):
            context.kept["new"]
        del context.kept["new"]
        assert context.stats().live_bytes == VALUES.nbytes


def test_a_crash_amid_a_write_fails_the_tensor_until_it_is_overwritten(connect, cluster):
    context = connect()
    torn, whole, source = (af.spread(VALUES, eager(context), axis=1) for _ in range(3))
    context.kept.update(torn=torn, whole=whole, mirror=mirror_of(source))
    whole += 1
    source += 1
    context.sync()
    go_silent(context.devices[1]._stream)
    torn += 1
    crash(context)
    failed = [x["key"] for x in told_of(cluster, context.name)["kept"] if x["has_failed"]]
    assert failed == ["torn", "mirror"]
    for _ in range(2):
        with connect() as context:
            assert context.kept["whole"].tolist() == (VALUES + 1).tolist()
            for x in (context.kept["torn"][:, 0], context.kept["mirror"]):
                with pytest.raises(af.ContextLostError, match="Overwrite all of it"):
                    x.numpy()
    with connect() as context:
        context.kept["torn"][...] = 5
    assert connect().kept["torn"].sum().item() == 5 * 24


def test_a_write_that_was_skipped_on_one_piece_never_reads_as_a_mix(connect):
    context = connect()
    context.kept["x"] = x = af.spread(np.zeros(3), eager(context))
    first, second, third = context.devices
    x += af.from_pieces([af.ones(1, device=first), failing(second), af.ones(1, device=third)])
    crash(context)
    with connect() as context:
        x = context.kept["x"]
        for read in (x[:1], x, x + 1, x):
            with pytest.raises(IndexError):
                read.numpy()
        x[...] = 2
    assert connect().kept["x"].tolist() == [2, 2, 2]


def test_a_write_that_was_skipped_on_all_pieces_leaves_the_old_values(connect):
    with connect() as context:
        context.kept["x"] = x = af.spread(VALUES, eager(context))
        x += failing()
        with pytest.raises(IndexError):
            context.sync()
    assert connect().kept["x"].tolist() == VALUES.tolist()


def test_a_name_that_is_open_already_stays_spread(connect):
    context = connect(spread=True)
    assert connect() is context and af.ones(1).device is context.group
    assert connect(spread=False) is context and af.ones(1).device is context.devices[0]


def test_the_warm_cluster_saves_a_spread_tensor_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("AFIELD_STATE_DIR", str(tmp_path / "state"))
    wide = np.arange(2 * 600_001.0).reshape(2, -1)
    arrays = {
        "rows": (VALUES, 0),
        "thin": (VALUES[:, :1], 1),
        "wide": (wide, 1),
        "tall": (wide.T, 1),
    }
    try:
        with af.connect(name="n", workers=2) as context:
            context.kept.update({key: af.spread(x, axis=axis) for key, (x, axis) in arrays.items()})
    finally:
        done = afield("down", "--save", tmp_path / "all.safetensors")
    assert done.returncode == 0, done.stderr
    saved = load_file(tmp_path / "all.safetensors")
    for key, (x, _) in arrays.items():
        np.testing.assert_array_equal(saved[f"/n/{key}"], x, strict=True)


def test_a_lost_worker_costs_the_keys_that_had_a_piece_on_it(cluster, daemons):
    doomed = daemons.worker(cluster.address, "x-doomed")
    with af.connect(cluster.address, name="bereft", workers=4) as context:
        x = af.spread(VALUES)
        context.kept.update(x=x, head=x[:2], small=af.ones(2, device=context.group))
    doomed.kill()
    until(lambda: told_of(cluster, "bereft")["kept"][0]["loss"])
    with af.connect(cluster.address, name="bereft") as context:
        kept = context.kept
        with pytest.raises(
            af.WorkerLostError, match=r"'x' had a piece on worker x-doomed.*del ctx"
        ):
            kept["x"]
        assert kept["head"].device is kept["small"].device is context.group
        assert (kept["head"] * kept["small"][0]).tolist() == VALUES[:2].tolist()
        kept.clear()
    until(lambda: not told_of(cluster, "bereft"))
