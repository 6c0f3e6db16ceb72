import numpy as np
import pytest

import afield as af
from afield_core.ops import indexing
from afield_core.spec import Spec
from differential.snippets import assert_as_in_numpy, lines


@lines("""
x[1:, ::2][0] = -1
x.T[0] = 7
x.mT[..., 1] += 1
x.reshape(2, 6)[1] = 0
x.ravel()[::5] += 1
xp.flip(x, 0)[0] = v
xp.moveaxis(x, 0, 1)[1] *= 2
xp.squeeze(xp.expand_dims(x, 0), 0)[0] = 9
xp.unstack(x, axis=1)[2][:] = 0
for row in x: row -= row.max()
alias = x[:]; x += 1; alias *= 2
z = x + 1j; z.real[0] = 5; z.imag = v
x[i[0]][0] = 77
element = x[0, 0, ...]; element += 5
xp.asarray(x)[0] = 1
xp.asarray(x, copy=False)[0] = 1
xp.astype(x, x.dtype, copy=False)[0] = 1
xp.reshape(x, (-1,), copy=False)[0] = 1
diagonal = x.diagonal(); x += 1
wide = xp.broadcast_to(v, (2, 4)); v[0] = 8
""")
def test_a_write_shows_through_every_view(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
x.T.reshape(-1)[0] = 99
x[:, :2].ravel()[0] = 99
x.flatten()[0] = 99
x[[0, 1]][0] = 99
x[x > 1][0] = 99
x.astype(x.dtype)[0] = 99
xp.asarray(x, copy=True)[0] = 99
xp.reshape(x, (3, 4), copy=True)[0] = 99
(+x)[0] = 99
element = v[0]; element += 1
v[0], v[1] = v[1], v[0]
""")
def test_what_numpy_copies_is_a_copy(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
x[1:] = x[:-1]
v[::-1] = v
x += x[0]
x[:, :3] += x[:, :3].T
x[0], x[1] = x[1], x[0]
x[x > 2] *= 2
x[x > 2] = x[x > 2] + 1
x[(x > 4).any(1)] = v
x[[0, 0]] += 1
x[i % 3, i] += v
x[:, i] = x
x[0] = range(4)
i[0] = 1.7
i[:] = v
x //= 2; i //= 2
x @= xp.eye(4)[::-1]
v.sort(); x.fill(3)
np.add(x, 1, out=x)
np.add(v, 1, out=x)
np.sum(x, axis=0, out=v)
np.clip(x, 1, 2, out=x)
""")
def test_overlapping_masked_and_indexed_writes_give_numpys_values(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


def test_in_place_operators_and_a_needless_asarray_give_the_same_object(ctx):
    x = before = af.ones(3)
    x += 1
    assert x is before is af.asarray(x) is af.asarray(x, dtype=x.dtype, device=x.device)


def test_copy_false_is_refused_where_a_copy_is_needed(ctx):
    x = af.ones((2, 3))
    for needs_a_copy in (
        lambda: af.reshape(x.T, (6,), copy=False),
        lambda: af.asarray(x, dtype=af.int8, copy=False),
        lambda: af.asarray(x, device=ctx.devices[1], copy=False),
        lambda: af.asarray(np.ones(2), copy=False),
        lambda: np.asarray(x, copy=False),
    ):
        with pytest.raises(ValueError, match="copy"):
            needs_a_copy()
    ctx.sync()


def test_a_write_lands_on_its_target_whatever_the_enclosing_device(ctx):
    x = af.zeros(4, device=ctx.devices[0])
    with af.device(ctx.devices[1]):
        x[1:][:2] += af.ones(2)
    assert x.tolist() == [0, 1, 1, 0]


def test_an_upload_is_a_snapshot_and_a_read_is_a_copy(ctx):
    source = np.zeros(3)
    x = af.asarray(source)
    source[0] = 1
    x.numpy()[1] = 1
    assert x.tolist() == [0, 0, 0]


def test_writing_one_element_of_a_huge_tensor_moves_and_allocates_nothing(ctx):
    x = af.zeros(2**27, dtype=af.int8)
    before = ctx.stats()
    x[12345] = 7
    after = ctx.stats()
    assert (after.ops, after.bytes_sent) == (before.ops + 1, before.bytes_sent)
    assert after.live_bytes <= before.live_bytes
    assert x[12344:12347].tolist() == [0, 7, 0]
    small, huge = (
        indexing.SETITEM.cost(Spec((length,), x.dtype), 7, 0, pattern=(indexing.POSITION,))
        for length in (1, x.size)
    )
    assert small == huge
