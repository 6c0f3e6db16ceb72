"""af.read beside each format's library alone, beside s3fs, and beside Dask; and how it grows.

The tensor has 16 columns of float64, and the files are in the page cache. Each side first reads a
small file of the format. Then they take turns, and a time is the median of its rounds. Each of
afield's reads has a new context, so that it gets fresh pages, as the library does. Memory is the
peak growth of the PSS of all of a new cluster's processes, in a round that is not timed.
"""

import argparse
import contextlib
import os
import secrets
import shutil
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import afield as af
from data_formats import FORMATS, ROW_BYTES, as_array, measurements
from spread import show, verdict

WORKLOADS = ("local", "s3", "dask", "growth")
MOST_TIME, MOST_MEMORY, LEAST_SPEED_OVER_DASK = 1.2, 1.3, 1.2
# Ten times, and a fifth more for noise.
MOST_GROWTH = 12
DELAY_S, WARM_UP_ROWS = 0.05, 1000
AGAINST_DASK, PARTS_FOR_DASK = ("zarr3", "parquet"), 8
IN_MANY_FILES, MANY_FILES = ("npy", "parquet"), 500
# A way that is so much slower than the best in the first round is not run again.
HOPELESS = 1.3
SAMPLE_S = 0.005


class Cluster(contextlib.ExitStack):
    """A private cluster, whose contexts have each read `small`."""

    def __init__(self, small, **options):
        super().__init__()
        self._small, self._token = small, secrets.token_hex(32)
        others = set(psutil.Process().children())
        self._address = self.enter_context(af.connect(token=self._token, **options)).address
        self._roots = set(psutil.Process().children()) - others
        self._is_spread = options.get("spread", False)

    @contextlib.contextmanager
    def _context(self):
        with af.connect(self._address, token=self._token, spread=self._is_spread) as ctx:
            for device in ctx.devices:
                af.read(self._small, device=device).wait()
            ctx.sync()
            yield

    def seconds(self, url, then=lambda x: x, check=None, before=lambda: None):
        with self._context():
            before()
            started = time.perf_counter()
            result = then(af.read(url)).wait()
            seconds = time.perf_counter() - started
            if check:
                check(result.numpy())
        return seconds

    def peak_bytes(self, url, check):
        samples, is_done = [], threading.Event()

        def sample():
            while not is_done.wait(SAMPLE_S):
                samples.append(self._pss())

        with self._context():
            before, sampler = self._pss(), threading.Thread(target=sample)
            sampler.start()
            try:
                result = af.read(url).wait()
            finally:
                is_done.set()
                sampler.join()
            peak = max([*samples, self._pss()])
            check(result.numpy())
        return peak - before

    def _pss(self):
        """Helpers share pages with their worker, and PSS counts those once."""
        total = 0
        for root in self._roots:
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += process.memory_full_info().pss
        return total


def equal_to(x):
    def check(found):
        assert found.dtype == x.dtype and np.array_equal(found, x), "the values differ"

    return check


def library_s(load, check=None):
    """The seconds until it is a NumPy array, and for a table those of the library's call alone."""
    started = time.perf_counter()
    loaded = load()
    call_s = time.perf_counter() - started
    array = as_array(loaded)
    seconds = time.perf_counter() - started
    if check:
        check(array)
    return seconds, None if array is loaded else call_s


def saved(form, folder, stem, x, parts=None):
    """Gives the path, or the pattern of the parts."""
    if parts:
        for n, part in enumerate(np.array_split(x, parts)):
            form.save(str(folder / f"{stem}-{n}{form.suffix}"), part)
    else:
        form.save(str(folder / f"{stem}{form.suffix}"), x)
    # Otherwise the kernel writes them out during a timed round.
    os.sync()
    return str(folder / f"{stem}{'-*' if parts else ''}{form.suffix}")


def time_and_memory(url, small, x, rounds, between=lambda: None):
    with Cluster(small, workers=1) as cluster:
        peak, times_s = cluster.peak_bytes(url, equal_to(x)), []
        for _ in range(rounds):
            between()
            times_s.append(cluster.seconds(url))
    return statistics.median(times_s), peak


def against_library(form, path, small, x, rounds):
    """The row, and afield's seconds and peak."""
    library_s(partial(form.load, small))
    theirs = []

    def take_turn():
        theirs.append(library_s(partial(form.load, path), None if theirs else equal_to(x)))

    ours_s, peak = time_and_memory(path, small, x, rounds, take_turn)
    totals_s, calls_s = zip(*theirs, strict=True)
    theirs_s = statistics.median(totals_s)
    return {
        "afield, ms": 1000 * ours_s,
        "library, ms": 1000 * theirs_s,
        "without NumPy, ms": 1000 * statistics.median(calls_s) if calls_s[0] else "",
        "time over it": ours_s / theirs_s,
        f"at most {MOST_TIME}": verdict(ours_s / theirs_s, most=MOST_TIME)["verdict"],
        "memory over the tensor's": peak / x.nbytes,
        f"at most {MOST_MEMORY}": verdict(peak / x.nbytes, most=MOST_MEMORY)["verdict"],
    }, (ours_s, peak)


def against_s3fs(form, path, small, x, rounds, store):
    key, small_key = ("/".join(["private", *Path(each).parts[-2:]]) for each in (path, small))
    store.direct.put(path, key, recursive=True)
    store.direct.put(small, small_key, recursive=True)
    os.sync()
    stored, ways = store.direct.du(key), form.on_s3
    ours_s, traffic, theirs_s = [], [], defaultdict(list)
    for load in ways.values():
        library_s(partial(load, store.fs, small_key))
    # A new one for each read, since a worker may keep what it has fetched.
    new_cluster = partial(Cluster, f"s3://{small_key}", workers=1)
    with new_cluster() as cluster:
        peak = cluster.peak_bytes(f"s3://{key}", equal_to(x))
    for turn in range(rounds):
        for way, load in ways.items():
            seconds, _ = library_s(partial(load, store.fs, key), None if turn else equal_to(x))
            theirs_s[way].append(seconds)
        least_s = min(times_s[0] for times_s in theirs_s.values())
        ways = {way: ways[way] for way in ways if theirs_s[way][0] < HOPELESS * least_s}
        with new_cluster() as cluster:
            ours_s.append(cluster.seconds(f"s3://{key}", before=store.traffic))
            traffic.append(store.traffic())
    store.direct.rm([key, small_key], recursive=True)
    medians_s = {way: statistics.median(theirs_s[way]) for way in ways}
    best = min(medians_s, key=medians_s.get)
    ratio = statistics.median(ours_s) / medians_s[best]
    requests, fetched = map(statistics.median, zip(*traffic, strict=True))
    return {
        "afield, ms": 1000 * statistics.median(ours_s),
        "requests": f"{requests:.0f}",
        "fetched": f"{fetched / stored:.0%}",
        "memory over the tensor's": peak / x.nbytes,
        "s3fs, ms": 1000 * medians_s[best],
        "its way": best,
        "time over it": ratio,
    } | verdict(ratio, most=MOST_TIME)


def against_dask(name, url, small, x, rounds):
    """One cluster is up at a time, since an idle Dask keeps using the processor."""
    # Only here, so that the other tables need no Dask.
    import data_dask

    # Sums may add up in another order.
    check = partial(np.testing.assert_allclose, desired=x.sum(axis=0), atol=1e-9 * len(x))
    with Cluster(small, workers=2, threads=1, spread=True) as cluster:
        run = partial(cluster.seconds, url, lambda x: x.sum(axis=0), check)
        run()
        ours_s = statistics.median(run() for _ in range(rounds))
    times_s = data_dask.medians_s(name, url, check, rounds)
    best = min(times_s, key=times_s.get)
    speed = times_s[best] / ours_s
    return {
        "afield, ms": 1000 * ours_s,
        "Dask, ms": 1000 * times_s[best],
        "its way": best,
        "speed over Dask's": speed,
    } | verdict(speed, least=LEAST_SPEED_OVER_DASK)


def growth(tenth, whole):
    """From the seconds and the peak of each."""
    time_grown, memory_grown = whole[0] / tenth[0], whole[1] / max(tenth[1], 1)
    return {
        "a tenth, ms": 1000 * tenth[0],
        "all, ms": 1000 * whole[0],
        "time grows": time_grown,
        "a tenth, MiB": tenth[1] / 2**20,
        "all, MiB": whole[1] / 2**20,
        "memory grows": memory_grown,
    } | verdict(max(time_grown, memory_grown), most=MOST_GROWTH)


def rows_of(name, x, folder, store, options):
    """Yields each row that the format has, with its workload and its label."""
    form, wanted, rounds = FORMATS[name], options.workloads, options.rounds
    save = partial(saved, form, folder)
    path, small, tenth = save("all", x), save("small", x[:WARM_UP_ROWS]), x[: len(x) // 10]
    measure = partial(time_and_memory, small=small, rounds=rounds)
    whole = None
    if "local" in wanted:
        row, whole = against_library(form, path, small, x, rounds)
        yield "local", form.label, row
    if "growth" in wanted:
        row = growth(measure(save("tenth", tenth), x=tenth), whole or measure(path, x=x))
        yield "growth", f"{form.label}: rows", row
        if name in IN_MANY_FILES:
            few = measure(save("few", tenth, MANY_FILES // 10), x=tenth)
            many = measure(save("many", x, MANY_FILES), x=x)
            yield "growth", f"{form.label}: {MANY_FILES} files", growth(few, many)
    if "dask" in wanted and name in AGAINST_DASK:
        url = save("part", x, PARTS_FOR_DASK) if name == "parquet" else path
        yield "dask", form.label, against_dask(name, url, small, x, rounds)
    if "s3" in wanted:
        yield "s3", form.label, against_s3fs(form, path, small, x, rounds, store)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, names in {"--workloads": WORKLOADS, "--formats": list(FORMATS)}.items():
        parser.add_argument(
            flag, nargs="+", choices=names, default=names, metavar="NAME", help="%(choices)s"
        )
    parser.add_argument("--mib", type=int, default=512, help="the size of the tensor")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where the files are kept meanwhile")
    options = parser.parse_args()
    if options.rounds < 1 or options.mib < 1:
        parser.error("--rounds and --mib are at least 1")
    if set(options.workloads) == {"dask"}:
        options.formats = [name for name in options.formats if name in AGAINST_DASK]
    return options


def main():
    options = parse_options()
    # These would replace the private clusters that are to be measured, or change them.
    for variable in ("AFIELD_ADDRESS", "AFIELD_RAY", "AFIELD_SPREAD"):
        os.environ.pop(variable, None)
    x, tables = measurements(options.mib * 2**20 // ROW_BYTES), defaultdict(dict)
    titles = {
        "local": "From a local file, beside the library alone",
        "s3": f"From S3 with {1000 * DELAY_S:g} ms added to each request, beside s3fs",
        "dask": "Read and summed on two one-thread workers, beside Dask",
        "growth": "From a tenth of the rows or the files to all of them",
    }
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))).resolve()
        store = None
        if "s3" in options.workloads:
            # Only here, so that the other tables need no server and no network namespace.
            import data_s3

            store = stack.enter_context(data_s3.Store(root / "s3", DELAY_S))
        try:
            for name in options.formats:
                started, folder = time.perf_counter(), root / name
                folder.mkdir()
                for workload, label, row in rows_of(name, x, folder, store, options):
                    tables[workload][label] = row
                shutil.rmtree(folder)
                print(f"Measured {name} in {time.perf_counter() - started:.0f} s.", flush=True)
        finally:
            setting = f"{options.mib} MiB, median of {options.rounds} round(s)"
            for workload, title in titles.items():
                show(f"{title}: {setting}", tables[workload])


if __name__ == "__main__":
    main()
