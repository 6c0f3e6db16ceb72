"""Clean up a noisy synthetic pulse recording and find the heart rate in it."""

import numpy as np
from numpy.fft import fft, fftfreq, fftshift, irfft, rfft, rfftfreq
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

# %% make the recording
fs = 250
t = np.arange(0, 8, 1 / fs)
N = len(t)
rs = np.random.RandomState(11)
beats = np.cumsum(rs.normal(0.8, 0.03, 9))
clean = np.exp(-(np.subtract.outer(t, beats) ** 2) / (2 * 0.018**2)).sum(axis=1)
x = clean + 0.3 * np.sin(2 * np.pi * 50 * t) + 0.4 * np.cos(2 * np.pi * 0.25 * t)
x += 0.05 * rs.randn(N)


def db(v):
    with np.errstate(divide="ignore"):
        return 20 * np.log10(np.abs(v))


def snr(v):
    return round(db(np.std(clean) / np.std(v - clean)), 2)


# %% spectrum
X = rfft(x * np.hanning(N))
f = rfftfreq(N, d=1 / fs)
top = np.argsort(abs(X))[::-1][:4]
print("strongest lines:", list(zip(f[top], db(X[top]).round(1), strict=True)))
print("phase of the hum:", np.angle(X[np.searchsorted(f, 50)], deg=True).round(1))
print("Parseval:", np.allclose(np.vdot(fft(x), fft(x)).real / N, x @ x))
print(fftshift(fftfreq(8, 1 / fs)), db(np.array([0, 1, 10])))

# %% four ways to filter
Xf = rfft(x)
Xf[(f < 0.6) | (f > 30)] = 0
brick = irfft(Xf, n=N)

k = np.arange(-40, 41)
h = np.sinc(2 * 25 / fs * k) * np.kaiser(k.size, 6)
h /= h.sum()
fir = np.convolve(x, h, mode="same")
fir -= np.median(sliding_window_view(np.pad(fir, 50, mode="reflect"), 101), axis=-1)

b, a = signal.butter(2, [0.7, 25], btype="band", fs=fs)
iir = signal.filtfilt(b, a, x)
print("b =", b.round(5), "stable:", np.all(np.abs(np.roots(a)) < 1))
boxcar = np.convolve(x, np.ones(5) / 5, "same")
print({"raw": snr(x), "fft": snr(brick), "fir": snr(fir), "iir": snr(iir), "box": snr(boxcar)})

# %% beats
peaks, props = signal.find_peaks(iir, height=0.5 * iir.max(), distance=fs // 3)
rr = np.ediff1d(t[peaks])
print("peaks at", peaks, "heights", np.around(props["peak_heights"], 2))
print(f"rate {60 / rr.mean():.1f} bpm, SDNN {1000 * rr.std(ddof=1):.1f} ms")
ac = np.correlate(iir, iir, "full")[N - 1 :]
print("period from the autocorrelation:", (100 + ac[100:300].argmax()) / fs)
template = np.mean([iir[p - 10 : p + 11] for p in peaks], axis=0)
print("template:", np.array2string(template, precision=2, separator=", ", max_line_width=80))
print("envelope:", np.percentile(np.abs(signal.hilbert(iir)), [5, 50, 95]).round(4))

# %% short-time spectrum
frames = sliding_window_view(x, 128)[::64] * np.hamming(128)
S = np.abs(rfft(frames, axis=1)) ** 2
print(S.shape, "centroids", (S @ rfftfreq(128, 1 / fs) / S.sum(1))[:6].round(2))
fw, pw = signal.welch(x, fs, nperseg=250)
print("hum power", pw[(fw >= 48) & (fw <= 52)].sum().round(4))

# %% store as 16 bit
pcm = np.int16(np.clip(iir / np.max(np.abs(iir)), -1, 1) * np.iinfo(np.int16).max)
raw = pcm.astype("<i2").tobytes()
back = np.frombuffer(raw, dtype="<i2")
print(len(raw), "bytes", back.dtype, back[peaks[:3]], (back == pcm).all(), pcm.nbytes)
