"""Arrays of every form, to a worker, on to another and back."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import afield as af
from rig import frozen
from scenes import in_thread

MiB = 2**20


def read_only(grid):
    return np.frombuffer(grid.tobytes(), grid.dtype).reshape(grid.shape)


def unaligned(grid):
    return np.frombuffer(b"?" + grid.tobytes(), grid.dtype, offset=1)


FORMS = {
    "plain": lambda grid: grid,
    "empty": lambda grid: grid[:, :0],
    "0-d": lambda grid: grid[3, 5, ...],
    "strided": lambda grid: grid[::-1, 1:],
    "Fortran": np.asfortranarray,
    "permuted": lambda grid: grid.reshape(4, -1, 8).transpose(1, 2, 0),
    "broadcast": lambda grid: np.broadcast_to(grid[0], grid.shape),
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda grid: grid.astype(">f8"),
    "big-endian complex": lambda grid: (grid + 1j).astype(">c8").T,
    "bool": lambda grid: grid % 3 == 0,
}


@pytest.fixture(
    scope="module",
    params=[{}, {"direct": True, "shared_memory": False}],
    ids=["shared memory", "direct over gRPC"],
)
def options(request):
    return request.param


@pytest.fixture
def devices(cluster, options):
    with af.connect(cluster.address, workers=2, **options) as context:
        yield context.devices


@pytest.mark.parametrize("rows", [8, 3000, 34_000], ids=["inline", "chunked", "streamed"])
def test_every_form_makes_the_round_and_comes_back_an_ordinary_array(devices, rows):
    grid = np.arange(rows * 128.0).reshape(rows, 128)
    for name, form in FORMS.items():
        sent = form(grid)
        back = af.asarray(sent).to_device(devices[1]).numpy()
        assert type(back) is np.ndarray, name
        assert back.flags.writeable and back.flags.aligned, name
        assert back.dtype == sent.dtype.newbyteorder("="), name
        assert np.array_equal(back, sent), name


@pytest.mark.parametrize("rows", [8, 3000])
def test_views_on_a_worker_travel_as_their_values(devices, rows):
    grid = np.arange(rows * 128.0).reshape(rows, 128)
    x = af.asarray(grid)
    for view in [
        lambda a: a.T,
        lambda a: a[::-2, 3::5],
        lambda a: a[:0],
        lambda a: a[2, 2],
        lambda a: a.__array_namespace__().broadcast_to(a[1], a.shape),
    ]:
        copied = view(x).to_device(devices[1])
        copied += 1
        assert_array_equal(view(x).numpy(), view(grid), strict=True)
        assert_array_equal(copied.numpy(), view(grid) + 1, strict=True)


@pytest.mark.parametrize("size", [4, 2 * MiB, 40 * MiB])
def test_each_transfer_takes_the_values_of_its_moment(devices, size):
    values = np.ones(size, np.uint8)
    x = af.asarray(values)
    values[:] = 9
    copied, read = x.to_device(devices[1]), x.numpy()
    x += 1
    x.numpy()[:] = 7
    assert (read == 1).all() and (copied.numpy() == 1).all() and (x.numpy() == 2).all()


def test_a_copy_to_a_worker_that_lags_does_not_see_later_writes(client):
    x = af.ones(MiB)
    with frozen(client.workers[1].pid):
        copied = x.to_device(client.devices[1])
        x += 1
    assert (float(copied.max()), float(x.min())) == (1, 2)


def test_stats_count_the_bytes_of_each_leg(client):
    x = af.asarray(np.zeros(MiB, np.uint8))
    assert x.to_device(x.device) is x
    x[:1000].to_device(client.devices[1])[:10].numpy()
    stats = client.stats()
    assert (stats.bytes_sent, stats.bytes_copied, stats.bytes_received) == (MiB, 1000, 10)
    assert stats.reads == 1


def test_threads_that_copy_in_opposite_directions_do_not_deadlock(devices):
    def shuttle(start):
        x = af.zeros(MiB // 2, device=devices[start % 2])
        for hop in range(1, 21):
            x = x.to_device(devices[(start + hop) % 2]) + 1
        return float(x.min())

    assert [future.result() for future in [in_thread(shuttle, n) for n in range(4)]] == [20] * 4


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_array_over_two_gibibytes_makes_the_round(devices):
    sent = np.arange(2**28 + 1001, dtype=np.int64)
    back = af.asarray(sent).to_device(devices[1]).numpy()
    assert back.nbytes > 2**31 and np.array_equal(back, sent)
