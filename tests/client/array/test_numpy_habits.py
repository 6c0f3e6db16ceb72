"""Code that was written for NumPy arrays gives the same values on tensors."""

import pytest

import afield as af
from differential.snippets import assert_as_in_numpy, lines


@lines("""
np.sum(x), np.prod(v), np.mean(x, axis=0), np.std(x, ddof=1), np.var(x, correction=1)
np.max(x, axis=1, keepdims=True), np.argmin(x), np.all(x), np.any(x, axis=0)
np.cumsum(x), np.cumprod(x, axis=0), np.clip(x, None, 4), np.round(x, 1), np.argsort(v)
np.reshape(x, -1, order="F"), np.transpose(x), np.swapaxes(x, 0, 1), np.squeeze(x[None])
np.take(v, [0, 1]), np.repeat(v, 2), np.nonzero(v), np.searchsorted(x[0], 2)
np.shape(x), np.ndim(x), np.size(x), np.real(x), np.imag(x), np.flip(x), np.moveaxis(x, 0, 1)
np.sqrt(x), np.maximum(x, 2), np.isnan(x), np.matmul(x, v)
np.ones(4) + x, np.ones(4) @ v, np.float32(2) * x, np.arange(4) < v
[1, 2, 3, 4] + v, v * [1, 2, 3, 4], x * range(4), divmod(x, 2), 2**i
x.sum(1), x.max(0, None, True), x.std(0, ddof=1), x.argsort(axis=None), x.dot(v), x.trace()
x.reshape(2, -1), x.flatten("F"), x.transpose(1, 0), x.take([5, -20], mode="wrap")
x.astype(int), x.astype("float32", casting="same_kind")
x[i[0]], x[:, i], x[[i[0], i[1]]], x[range(2)], x[[]], x[x.argmax(0), np.arange(4)]
x == None, x != None, x == "a", x[x != None]
xp.where(v > 1), xp.eye(3, 4, 1), xp.linspace(0, 1, 4, False), xp.zeros((2, 3), int)
xp.asarray([v[0], 1]), xp.asarray([v, v]), xp.sum([v, v]), xp.stack(x)
""")
def test_these_stay_on_the_worker(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
sorted(v), max(v), sum(v), list(reversed(v)), len(x), 2 in v, 9 in v, "a" in v
bool(v[0]), bool(v[3:]), int(v[0]), float(i[0]), complex(v[0]), round(v[0]), round(v[0], 1)
math.sqrt(v[0]), math.floor(v[0]), math.trunc(v[0])
list(range(i[0])), "abcd"[i[0]], "abcd"[: i[0]], x[i[0] :]
[7] * i[0], i[0] * (7,), "a" * i[0]
xp.zeros([i[0], 2]), xp.arange(i[0]), x.sum(axis=i[2]), xp.full(2, v[0]), xp.repeat(v, i[0])
f"{v[0]:.2f} {v[0]} {i[0]:3d} {x}", "%.2f %d" % (v[0], i[0]), str(v)
x.item(5), x.item(1, 1), v[0].item(), x.tolist(), x.tobytes("F")
total = i.sum(); total /= 4
""")
def test_a_tensor_serves_as_a_python_number_or_sequence(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
np.emath.sqrt(x - 1)
np.vectorize(abs)(v)
np.arange(9)[i]
local = np.ones(4); local += v
""")
def test_the_rest_of_numpy_downloads_and_can_be_forbidden_to(ctx, code):
    assert_as_in_numpy(code)
    with pytest.raises(af.DownloadForbiddenError):
        assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
np.sort(v), np.concatenate([x, x]), np.cbrt(x), np.add.reduce(x)
np.add.at(v, [0, 0], 1)
np.negative(x, out=x, where=x > 2)
np.copyto(x, 1)
np.put(x, [0], 1)
np.putmask(x, x > 0, 1)
np.fill_diagonal(x, 1)
np.nan_to_num(x, copy=False)
x.flat[0] = 1
""")
def test_numpys_functions_and_writes_stay_on_the_worker(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)
