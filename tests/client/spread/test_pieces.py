"""Groups, pieces, and the ways between whole and spread tensors."""

import asyncio
import gc
import re

import numpy as np
import pytest

import afield as af
from routes import ROUTES

MiB = 2**20


def lengths(x):
    return [piece.shape[x.spread_axis] for piece in x.pieces]


def test_a_large_result_is_spread_and_a_small_one_is_a_single_piece_on_the_group(trio):
    group = trio.group
    large, small = af.ones((MiB // 4, 2), device=group), af.ones((MiB // 4 - 1, 2), device=group)
    assert (large.spread_axis, [x.device for x in large.pieces]) == (0, trio.devices)
    for x in (small, small + 1, large.sum(0), large[5:9] * 2, large.max()):
        assert (x.device, x.spread_axis) == (group, None)
        assert [piece.device for piece in x.pieces] == trio.devices[:1]
    grid = af.arange(1024.0, device=group)[:, None] + af.arange(512.0, device=group)
    assert (grid.device, lengths(grid), grid[-1, -1].item()) == (group, [342, 341, 341], 1534)
    assert af.zeros((2, MiB), device=group).spread_axis == 1


def test_a_line_whose_results_grow_spreads_them_from_the_threshold_on(trio):
    x = af.ones(2000, device=af.DeviceGroup(trio.devices, spread_above=8 * 1000))
    head = x[:990].copy()
    axes = [(af.concat([head, head[:n]])[:990][: 900 + n] + 1).spread_axis for n in range(3)]
    assert axes == [None] * 3
    wide = [(head[: 480 + n, None] * np.ones(2)).spread_axis for n in range(30)]
    assert wide == [None] * 20 + [0] * 10


def test_an_ordinary_tensor_is_its_own_piece(trio):
    x = af.arange(3)
    assert (x.spread_axis, x.pieces[0] is x, len(x.pieces)) == (None, True, 1)


def test_spread_cuts_as_array_split_does_at_any_size(trio):
    values = np.arange(8).reshape(2, 4)
    by_rows, by_columns = af.spread(values), af.spread(af.asarray(values), axis=-1)
    assert (by_rows.device, lengths(by_rows)) == (trio.group, [1, 1, 0])
    assert (by_columns.spread_axis, lengths(by_columns)) == (1, [2, 1, 1])
    assert af.spread(by_rows, axis=1).tolist() == by_columns.tolist() == values.tolist()


def test_pieces_and_from_pieces_share_memory_and_copy_nothing(trio):
    parts = af.shard(np.zeros(5), trio.devices)
    before = trio.stats()
    x = af.from_pieces(parts)
    assert x.device is trio.group
    assert [x[0].item() for _ in range(5)] == [parts[2][0].item() for _ in range(5)]
    x += 1
    parts[0][0] = 5
    x.pieces[1][1] = 7
    assert (x.tolist(), parts[1].tolist(), parts[2][0].item()) == ([5, 1, 1, 7, 1], [1, 7], 1)
    assert np.shares_memory(x, parts[1])
    assert trio.stats().live_bytes == before.live_bytes


def test_an_aligned_op_moves_nothing_and_a_stencil_only_its_seams(trio, group):
    u = af.ones((600, 100))
    before = trio.stats().bytes_copied
    for _ in range(3):
        u += u * 2
    assert trio.stats().bytes_copied == before
    u[1:-1] = (u[:-2] + u[2:] + u[1:-1]) / 3
    assert 0 < trio.stats().bytes_copied - before < u.nbytes / 10
    assert np.unique(u).tolist() == [27]


def test_a_loop_of_shifts_and_joins_does_not_pile_up_pieces(group):
    x, log = af.arange(400.0), af.zeros(2)
    for _ in range(40):
        x, log = x[1:] + x[:-1] * 0, af.concat([log, x[:3]])
    assert len(x.pieces) <= 12 and len(log.pieces) <= 12
    assert x.tolist() == [*range(40, 400)]


def test_a_broadcast_is_not_written_out_to_be_sent(trio, group):
    x = af.ones((3000, 8))
    before = trio.stats().bytes_copied
    product = x * af.broadcast_to(af.asarray(2.0), (8, 3000)).T
    assert trio.stats().bytes_copied - before <= 16
    assert product.sum().item() == 48_000


def test_a_reshape_across_the_cuts_is_a_view_all_the_same(group):
    x = af.arange(20)
    first = x.reshape(4, 5)
    second = x.reshape(5, 4)
    first[1, 0], second[4, 3] = -1, -2
    x[0] = -3
    assert x.tolist() == first.ravel().tolist() == second.ravel().tolist()
    assert x.tolist() == [-3, 1, 2, 3, 4, -1, *range(6, 19), -2]
    x.shape = (2, 10)
    assert x[1, -1].item() == -2


def test_a_piece_is_freed_with_its_last_view(trio, group):
    gc.collect()
    before = trio.stats()
    x = af.zeros((30, 10))
    x += 1
    tail, column = x[25:], x.T[0]
    del x
    assert trio.stats().live_bytes - before.live_bytes == 2400
    del column
    assert trio.stats().live_bytes - before.live_bytes == 800
    del tail
    assert trio.stats().live_tensors == before.live_tensors


def test_an_op_on_a_named_device_brings_the_pieces_there(trio, group):
    x, there = af.arange(6), trio.devices[1]
    with af.device(there):
        assert ((x + 1).device, (x + 1).tolist()) == (there, [1, 2, 3, 4, 5, 6])
        x += af.ones(6, int)
    assert (af.ones(6, int, device=there) + x).device is group


def test_a_spread_tensor_can_be_awaited(group):
    async def compute():
        return await (af.arange(5) * 2)

    assert asyncio.run(compute()).tolist() == [0, 2, 4, 6, 8]


def test_a_notebook_gets_a_picture_of_the_pieces_without_a_read(trio):
    x, before = af.spread(np.zeros((7, 2))), trio.stats().reads
    html = x._repr_html_()
    heights = [float(each) for each in re.findall(r'<rect[^>]* height="([\d.]+)"', html)]
    assert heights == pytest.approx([120 * n / 7 for n in (3, 2, 2)], abs=0.1)
    assert all(device.name in html for device in trio.devices)
    assert trio.stats().reads == before


def test_groups_of_the_same_devices_and_size_are_one(trio):
    assert af.DeviceGroup(trio.devices) is af.DeviceGroup(iter(trio.devices), 4 * MiB) is trio.group
    assert af.DeviceGroup(trio.devices, "1 MB") is not trio.group
    assert (trio.group.devices, trio.group.spread_above) == (trio.devices, 4 * MiB)
    assert af.ones(MiB, device=af.DeviceGroup(trio.devices[1:2])).spread_axis is None


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("af.DeviceGroup([])", ValueError, "one or more devices"),
        ("af.DeviceGroup(ctx.devices[0])", ValueError, "a list"),
        ("af.DeviceGroup(ctx.workers)", ValueError, "not a device"),
        ("af.DeviceGroup([ctx.group])", ValueError, "another"),
        ("af.DeviceGroup(ctx.devices, 'big')", ValueError, "spread_above"),
        ("af.DeviceGroup(ctx.devices, -1)", ValueError, "spread_above"),
        ("af.spread(1.0)", ValueError, "0-d"),
        ("af.spread([1], axis=1)", np.exceptions.AxisError, "axis 1"),
        ("af.spread([1], ctx.devices)", TypeError, "DeviceGroup"),
        ("af.from_pieces([])", TypeError, "one or more tensors"),
        ("af.from_pieces([np.ones(2)])", TypeError, "tensors"),
        ("af.from_pieces([af.ones((1, 2)), af.ones((1, 3))])", ValueError, "only along axis 0"),
        ("af.from_pieces([af.ones(2), af.ones(2, int)])", TypeError, "one dtype"),
        ("af.connect(spread='yes')", ValueError, "True or False"),
    ],
)
def test_a_mistake_names_its_cause(trio, code, error, message):
    with pytest.raises(error, match=message):
        eval(code, {"af": af, "np": np, "ctx": trio})


@pytest.mark.parametrize("route", ROUTES)
def test_the_variable_spreads_a_program_over_daemons_by_each_route(cluster, monkeypatch, route):
    monkeypatch.setenv("AFIELD_SPREAD", "true")
    with af.connect(cluster.address, workers=2, **ROUTES[route]) as context:
        values = np.random.default_rng(0).normal(size=(1024, 640))
        x = af.asarray(values)
        assert (x.device, lengths(x)) == (context.group, [512, 512])
        x[1:] = x[:-1]
        values[1:] = values[:-1].copy()
        np.testing.assert_array_equal(af.sort(x, axis=0).numpy(), np.sort(values, 0))
    with af.connect(cluster.address, spread=False) as context:
        assert af.zeros(1).device is context.devices[0]
