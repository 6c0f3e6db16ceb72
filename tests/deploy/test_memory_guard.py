"""A worker in a cgroup that is killed whole, as on Kubernetes. The test writes its files."""

import os
import subprocess
import time

import numpy as np
import pytest

import afield as af
from daemons import AFIELD, is_running, until

GiB = 2**30
IN_THE_CGROUP = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'


class Cgroup:
    def __init__(self, daemons, kills_all):
        self.folder = daemons.folder / "cgroup"
        self.folder.mkdir()
        self.write("oom.group", int(kills_all))
        self.write("max", 4 * GiB)
        self.fill(GiB)
        address = daemons.coordinator().address
        enter = "unshare", "--mount", "sh", "-c", IN_THE_CGROUP, self.folder
        daemons.start([*enter, *AFIELD, "worker", "--coordinator", address, "--allow-code"])
        daemons.connect(address, workers=1)

    def write(self, name, value):
        (draft := self.folder / "draft").write_text(f"{value}\n")
        draft.replace(self.folder / f"memory.{name}")

    def fill(self, nbytes, cached=0):
        self.write("stat", f"anon {nbytes - cached}\ninactive_file {cached}")
        self.write("current", nbytes)


def start_hoarding(folder, in_a_child=False):
    """A call that holds 64 MiB, and its process. It ends a second after `folder` has `enough`."""

    def hoard():
        if in_a_child and os.fork():
            return os.wait()[1]
        held = np.ones(2**23)
        (folder / f"hoarder-{os.getpid()}").touch()
        while not (folder / "enough").exists():
            time.sleep(0.01)
        time.sleep(1)
        return held.size

    result = af.py_function(hoard, shape=(), dtype="int64")()
    (mark,) = until(lambda: list(folder.glob("hoarder-*")))
    return result, int(mark.name.partition("-")[2])


@pytest.fixture(autouse=True)
def can_mount():
    if subprocess.run("unshare --mount grep -q ^0:: /proc/self/cgroup", shell=True).returncode:
        pytest.skip("it needs a mount namespace, on a Linux with cgroup v2")


@pytest.mark.parametrize("in_a_child", [False, True])
def test_the_largest_helper_is_killed_short_of_the_limit(daemons, tmp_path, in_a_child):
    cgroup = Cgroup(daemons, kills_all=True)
    kept, bystander = af.arange(3), af.resource("r", lambda: 7, "c")
    result, pid = start_hoarding(tmp_path, in_a_child)
    cgroup.fill(int(3.9 * GiB))
    with pytest.raises(af.ResourceExhaustedError, match="cgroup's memory limit"):
        result.wait()
    until(lambda: not is_running(pid))
    # Memory is still short, and a helper that holds next to none of it lives.
    assert af.py_function(int)(bystander).item() == 7 and kept.tolist() == [0, 1, 2]


@pytest.mark.parametrize("reason", ["page cache", "swap", "Linux kills it alone"])
def test_no_helper_is_killed_without_need(daemons, tmp_path, reason):
    cgroup = Cgroup(daemons, kills_all=reason != "Linux kills it alone")
    result, _ = start_hoarding(tmp_path)
    if reason == "swap":
        cgroup.write("swap.current", 0)
        cgroup.write("swap.max", GiB)
    cgroup.fill(4 * GiB, cached=GiB if reason == "page cache" else 0)
    (tmp_path / "enough").touch()
    assert result.item() == 2**23
