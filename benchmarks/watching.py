"""What watching a cluster costs: the small-op workloads with and without a scrape each second,
and the processor time of a cluster that has no work.

    python benchmarks/watching.py [ROUNDS]
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import time

import psutil

import workloads
from systems.afield_cluster import System

IDLE_S = 10
SCRAPER = """
import http.client, sys, time
connection = http.client.HTTPConnection(sys.argv[1])
for count in range(3600):
    connection.request("GET", "/metrics")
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


def idle_percent(pid):
    def seconds():
        root = psutil.Process(pid)
        return sum(sum(each.cpu_times()[:2]) for each in [root, *root.children(recursive=True)])

    before = seconds()
    time.sleep(IDLE_S)
    return 100 * (seconds() - before) / IDLE_S


def main(rounds=9):
    flags = ["--workers", "2", "--listen", ":0", "--http", ":0"]
    with running("-m", "afield_service", "up", *flags) as cluster:
        page = expect(cluster, r"http://([^/]+)")[1]
        os.environ["AFIELD_ADDRESS"] = expect(cluster, r"ready at (\S+)\. ")[1]
        system = System()
        for work in (workloads.roundtrip_us, workloads.chain_us_per_op, workloads.train_step_us):
            ratios = []
            for _ in range(int(rounds)):
                alone = work(system)
                with scraped(page):
                    ratios.append(work(system) / alone - 1)
            spread = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
            print(f"{work.__name__}, scraped: {statistics.median(ratios):+.1%} ({spread})")
        print(f"idle: {idle_percent(cluster.pid):.2f}% of a core")
        with scraped(page):
            print(f"idle, scraped: {idle_percent(cluster.pid):.2f}% of a core")
        system.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
