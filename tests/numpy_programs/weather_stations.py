"""Quality control and monthly summaries of half a year of weather station records."""

import csv
from pathlib import Path

import numpy as np
import numpy.ma as ma
import pandas as pd

MISSING = -999.0
STATIONS = np.array([" north_ridge", "Harbour ", "OLD_MILL"])

# Fake the logger's export, gaps and all.
gen = np.random.default_rng(1987)
dates = np.arange("2023-01", "2023-07", dtype="datetime64[D]")
doy = (dates - dates[0]).astype(int)
temp = 9 - 10 * np.cos(2 * np.pi * doy / 365) + gen.normal([[-3], [2], [0]], 2, (3, doy.size))
rain = np.where(gen.random(temp.shape) < 0.35, gen.gamma(1.5, 4, temp.shape), 0)
temp.flat[gen.choice(temp.size, 25, replace=False)] = MISSING
with open("export.csv", "w", newline="") as out:
    writer = csv.writer(out)
    writer.writerow(["station", "date", "temp", "rain"])
    for (s, d), value in np.ndenumerate(temp):
        gauge = "" if (s + d) % 47 == 0 else f"{rain[s, d]:.1f}"
        writer.writerow([STATIONS[s], dates[d], f"{value:.1f}", gauge])

# Read it back and tidy the names.
columns = [("station", "U16"), ("date", "M8[D]"), ("temp", "f8"), ("rain", "f8")]
rec = np.genfromtxt("export.csv", delimiter=",", skip_header=1, dtype=columns, encoding="utf-8")
rec["station"] = np.char.title(np.char.replace(np.char.strip(rec["station"]), "_", " "))
print(rec.dtype.names, rec.shape)
print(rec[:3])
names, which = np.unique(rec["station"], return_inverse=True)
print(names, np.strings.str_len(names), np.strings.startswith(names, "Old"))

# Temperatures, with the gaps masked.
t = ma.masked_values(rec["temp"], MISSING)
print("valid:", t.count(), "missing:", ma.count_masked(t), "no rain:", np.isnan(rec["rain"]).sum())
for n, name in enumerate(names):
    mine = t[which == n]
    coldest = rec["date"][which == n][mine.argmin()]
    print(f"{name:<12} mean {mine.mean():5.2f} median {ma.median(mine):5.2f} coldest {coldest}")
grid = t.reshape(3, -1)
gap = np.flatnonzero(grid.mask[0])[0]
print(grid[:, gap : gap + 4], grid[0, gap] is ma.masked)
mended = np.interp(doy, doy[~grid.mask[0]], grid[0].compressed())
print(
    "mended:", mended[gap].round(2), "degree days:", np.clip(15.5 - mended, 0, None).sum().round()
)

# Rain by month and by kind of day.
wet = rec["rain"].reshape(3, -1)
months, starts = np.unique(dates.astype("datetime64[M]"), return_index=True)
totals = np.add.reduceat(np.nan_to_num(wet), starts, axis=1)
print(dict(zip(np.datetime_as_string(months).tolist(), totals[0].round(1), strict=True)))
wettest = rec[np.nanargmax(rec["rain"])]
print("wettest:", wettest["station"], wettest["date"].item().strftime("%d %B"), wettest["rain"])
work = np.is_busday(dates)
print(f"weekdays {np.nanmean(wet[:, work]):.2f} mm, weekends {np.nanmean(wet[:, ~work]):.2f} mm")
kind = np.select([wet[0] == 0, wet[0] < 5, wet[0] >= 5], ["dry", "light", "heavy"], "unknown")
print(*np.unique(kind, return_counts=True), np.digitize(totals[1], [40, 60, 80]))
spells = np.diff(dates[wet[0] > 0])
print("longest wait for rain:", spells.max(), "=", spells.max() / np.timedelta64(1, "h"), "hours")
np.savetxt("monthly.csv", totals.T, fmt="%.1f", delimiter=",", header="ridge,harbour,mill")
print(Path("monthly.csv").read_text(), np.loadtxt("monthly.csv", delimiter=",").sum(0).round(1))

# The table for the report.
df = pd.DataFrame({"station": rec["station"], "temp": t.filled(np.nan), "rain": rec["rain"]})
df.index = pd.to_datetime(rec["date"])
df["frost"] = np.where(df["temp"] < 0, 1, 0)
df["log_rain"] = np.log1p(df["rain"])
print(df.groupby("station").agg({"temp": "mean", "frost": "sum", "log_rain": "max"}).round(2))
print(df.pivot_table("temp", df.index.month, "station").round(1))
print(np.nanpercentile(df[["temp", "rain"]].to_numpy(), [10, 50, 90], axis=0))
