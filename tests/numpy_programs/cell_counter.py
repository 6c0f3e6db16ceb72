"""Count and measure the cells in a synthetic microscope picture."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy import ndimage as ndi

H, W = 64, 96
SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], np.float32)


def make_picture():
    np.random.seed(5)
    yy, xx = np.ogrid[:H, :W]
    img = np.tile(np.linspace(20, 60, W), (H, 1))
    for cy, cx, r in [(14, 15, 8), (45, 22, 10), (20, 55, 6), (48, 66, 7), (16, 82, 9)]:
        img[(yy - cy) ** 2 + (xx - cx) ** 2 <= r * r] += 120
    img += np.random.normal(0, 8, img.shape)
    np.putmask(img, np.random.random_sample(img.shape) > 0.99, 255)  # hot pixels
    return np.dstack([img * 0.4, img, img * 0.7]).clip(0, 255).astype(np.uint8)


def windows(img, k=3):
    p = np.pad(img, k // 2, mode="edge")
    return as_strided(p, shape=(*img.shape, k, k), strides=p.strides * 2, writeable=False)


def otsu(img):
    p = np.bincount(img.ravel(), minlength=256) / img.size
    w, mu = p.cumsum(), (p * np.arange(256)).cumsum()
    with np.errstate(divide="ignore", invalid="ignore"):
        between = (mu[-1] * w - mu) ** 2 / (w * (1 - w))
    between[~np.isfinite(between)] = 0
    return between.argmax()


def describe(name, a):
    print(f"{name:10s} {a.shape!s:12s} {a.dtype!s:8s} {a.min():.1f}..{a.max():.1f} {a.mean():.2f}")


rgb = make_picture()
gray = np.rint(np.dot(rgb[..., :3], [0.299, 0.587, 0.114])).astype("uint8")
smooth = np.median(windows(gray), axis=(2, 3)).astype(gray.dtype)
gx = np.tensordot(windows(smooth), SOBEL, axes=2)
gy = np.einsum("ijkl,lk->ij", windows(smooth), SOBEL)
cdf = np.histogram(smooth.flatten(), 256, [0, 256])[0].cumsum()
equalised = np.uint8(255 * cdf / cdf[-1])[smooth]
for label, picture in [("rgb", rgb), ("gray", gray), ("edges", np.hypot(gx, gy))]:
    describe(label, picture)
describe("equalised", equalised)
describe("zoomed", np.kron(np.rot90(smooth[:8, :12]), np.ones((2, 2), dtype=int)))
print("uint8 wraps around:", gray[14, 12:16], gray[14, 12:16] + 150)

level = otsu(smooth)
mask = windows(windows(smooth > level).all(axis=(-2, -1))).any(axis=(-2, -1))  # opening
cells, count = ndi.label(mask)
print("threshold", level, "cells", count, "cover", round(100 * mask.mean(), 2), "%")
outline = np.logical_xor(mask, ndi.binary_erosion(mask))
for n in range(1, count + 1):
    rows, cols = np.where(cells == n)
    box = np.s_[rows.min() : rows.max() + 1, cols.min() : cols.max() + 1]
    print(n, len(rows), f"({rows.mean():.1f}, {cols.mean():.1f})", gray[box].shape, end=" ")
    print("rim", outline[box].sum(), "radius", np.sqrt(rows.size / np.pi).round(2))

for line in mask.reshape(H // 4, 4, W // 2, 2).mean(axis=(1, 3)):
    print("".join(" .+#"[int(v * 3)] for v in line).rstrip())

# how far has the stage drifted?
moved = np.roll(smooth, (3, -7), axis=(0, 1))
match = np.fft.ifft2(np.fft.fft2(moved) * np.fft.fft2(smooth).conj()).real
print("drift", np.unravel_index(match.argmax(), match.shape))

overlay = rgb.copy()
overlay[outline] = (255, 0, 0)
blue = overlay[:, :, 2]
blue >>= 1
print(overlay.reshape(-1, 3).sum(0), np.shares_memory(blue, overlay), blue.flags.c_contiguous)
packed = np.packbits(mask, axis=1)
print(packed.nbytes, "bytes;", np.array_equal(np.unpackbits(packed, axis=1).view(bool), mask))
with open("cells.ppm", "wb") as f:
    f.write(b"P6 %d %d 255\n" % (W, H))
    f.write(np.ascontiguousarray(overlay).tobytes())
