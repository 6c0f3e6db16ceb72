"""What watching a cluster costs: the small-op workloads with and without a scrape each second,
and the processor time of a cluster that has no work.
"""

import argparse
import contextlib
import os
import re
import secrets
import statistics
import subprocess
import sys
import time

import workloads
from operations import idle_percent
from systems.afield_cluster import System

# A workload alone can end between two scrapes.
SAMPLE_S = 2
SCRAPER = """
import http.client, os, sys, time
connection = http.client.HTTPConnection(sys.argv[1])
bearer = {"Authorization": "Bearer " + os.environ["AFIELD_TOKEN"]}
for count in range(3600):
    connection.request("GET", "/metrics", headers=bearer)
    assert b"afield_worker_ops_total" in connection.getresponse().read()
    if not count:
        print(flush=True)
    time.sleep(1)
"""


@contextlib.contextmanager
def running(*arguments):
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.terminate()


def expect(process, pattern):
    matches = (re.search(pattern, line.decode()) for line in process.stdout)
    return next(filter(None, matches))


@contextlib.contextmanager
def scraped(page):
    with running("-c", SCRAPER, page) as scraper:
        expect(scraper, "^$")
        yield


def sample(work, system):
    figures, stop_at = [], time.monotonic() + SAMPLE_S
    while time.monotonic() < stop_at:
        figures.append(work(system))
    return statistics.mean(figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="?", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=10)
    options = parser.parse_args()
    if options.rounds < 1 or options.idle_seconds <= 0:
        parser.error("rounds is at least 1, and --idle-seconds is above 0")
    os.environ["AFIELD_TOKEN"] = secrets.token_urlsafe(32)
    flags = ["--workers", "2", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with running("-m", "afield_service", "up", *flags) as cluster:
        page = expect(cluster, r"http://([^/]+)")[1]
        os.environ["AFIELD_ADDRESS"] = expect(cluster, r"ready at (\S+)\. ")[1]
        system = System()
        for work in (workloads.roundtrip_us, workloads.chain_us_per_op, workloads.train_step_us):
            ratios = []
            for _ in range(options.rounds):
                alone = sample(work, system)
                with scraped(page):
                    ratios.append(sample(work, system) / alone - 1)
            spread = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
            print(f"{work.__name__}, scraped: {statistics.median(ratios):+.1%} ({spread})")
        print(f"idle: {idle_percent(cluster.pid, options.idle_seconds):.2f}% of a core")
        with scraped(page):
            percent = idle_percent(cluster.pid, options.idle_seconds)
            print(f"idle, scraped: {percent:.2f}% of a core")
        system.close()


if __name__ == "__main__":
    main()
