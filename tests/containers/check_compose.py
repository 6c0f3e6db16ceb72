"""The Compose cluster, in real containers. `make test-containers` runs this."""

import json
import os
import re
import secrets
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import afield as af
from daemons import free_address, until
from manual import run_page

pytestmark = pytest.mark.timeout(900)
ROOT = Path(__file__).parents[2]


def run(*command, env=None):
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Cluster:
    def __init__(self, folder):
        self.env_file = folder / "env"
        name = f"afield-test-{secrets.token_hex(4)}"
        self.env = os.environ | {"COMPOSE_PROJECT_NAME": name, "CLUSTER_IMAGE": f"{name}:local"}

    def make(self, *arguments):
        return run("make", f"CLUSTER_ENV={self.env_file}", *arguments, env=self.env)

    def compose(self, *arguments):
        files = ["--file", "docker/compose.yaml", "--env-file", self.env_file]
        return run(*shlex.split(os.environ["COMPOSE"]), *files, *arguments, env=self.env)

    def containers(self, *services):
        ids = self.compose("ps", "--quiet", *services).split()
        return json.loads(run(os.environ["ENGINE"], "inspect", *ids))

    @property
    def variables(self):
        return dict(re.findall(r"export (\w+)=(\S+)", self.env_file.read_text()))

    def connect(self, **options):
        found = self.variables
        return af.connect(found["AFIELD_ADDRESS"], token=found["AFIELD_TOKEN"], **options)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("compose"))
    try:
        cluster.make("cluster", f"CLUSTER_PORT={free_address().partition(':')[2]}")
        yield cluster
    finally:
        try:
            print(cluster.compose("logs"))
        finally:
            cluster.make("cluster-down")
            run(os.environ["ENGINE"], "rmi", "--force", cluster.env["CLUSTER_IMAGE"])


def test_without_a_token_nothing_starts():
    command = [*shlex.split(os.environ["COMPOSE"]), "--file", "docker/compose.yaml"]
    command += ["--env-file", os.devnull, "config"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and "make cluster" in done.stderr


def test_the_token_is_private_and_needed(cluster):
    assert stat.S_IMODE(cluster.env_file.stat().st_mode) == 0o600
    assert len(cluster.variables["AFIELD_TOKEN"]) >= 32
    with pytest.raises(af.AuthenticationError):
        af.connect(cluster.variables["AFIELD_ADDRESS"])


def test_the_daemons_are_healthy_and_not_root_and_one_port_is_published(cluster):
    containers = cluster.containers()
    assert [each["State"]["Health"]["Status"] for each in containers] == ["healthy"] * 3
    published = [
        f"{binding['HostIp']}:{binding['HostPort']}"
        for each in containers
        for bindings in each["NetworkSettings"]["Ports"].values()
        for binding in bindings or ()
    ]
    assert published == [cluster.variables["AFIELD_ADDRESS"]]
    assert cluster.compose("exec", "-T", "worker", "id", "-u") == "10001\n"


def test_a_client_on_the_host_runs_the_demo_and_the_guide(cluster, tmp_path):
    env = os.environ | cluster.variables
    output = run(sys.executable, "examples/digits.py", env=env)
    assert cluster.variables["AFIELD_ADDRESS"] in output and "after the cancel" in output
    run_page(ROOT / "docs/guide-compose.md", tmp_path, cluster.variables)


def test_large_arrays_move_between_containers_and_through_a_helper_process(cluster):
    values = np.random.default_rng(0).random(2**22)
    with cluster.connect(workers=2) as context:
        assert len({worker.host for worker in context.workers}) == 2
        moved = af.asarray(values).to_device(context.devices[1])
        assert np.array_equal(af.sort(moved).numpy(), np.sort(values))


def test_workers_scale_and_tensors_outlive_a_restart_of_the_coordinator(cluster):
    with cluster.connect(workers=2) as context:
        kept = af.arange(3).wait()
        cluster.compose("up", "--detach", "--no-recreate", "--scale", "worker=3")
        until(lambda: len(context.workers) == 3, 60)
        cluster.compose("restart", "--no-deps", "coordinator")
        assert kept.to_device(context.devices[2]).tolist() == [0, 1, 2]
