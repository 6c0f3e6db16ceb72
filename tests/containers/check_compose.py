"""The Compose cluster, in real containers. `make test-containers` runs this."""

import contextlib
import os
import shlex
import socket
import ssl
import stat
import subprocess
import sys

import numpy as np
import pytest

import afield as af
from containers.compose import ROOT, run
from daemons import afield, free_address, until
from manual import run_page

pytestmark = pytest.mark.timeout(900)
TLS_ALERT = b"\x15"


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


def test_the_published_port_speaks_only_tls(cluster):
    host, port = (address := cluster.variables["AFIELD_ADDRESS"]).split(":")
    with socket.create_connection((host, port), 30) as plain:
        # An HTTP/2 server without TLS would answer this with its settings.
        plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
        with contextlib.suppress(ConnectionResetError):
            assert plain.recv(1) in (b"", TLS_ALERT)
    browser = ssl.create_default_context()
    browser.set_alpn_protocols(["h2"])
    with (
        socket.create_connection((host, port), 30) as raw,
        pytest.raises(ssl.SSLCertVerificationError),
    ):
        browser.wrap_socket(raw, server_hostname=host)
    with pytest.raises(af.AuthenticationError, match="TLS"):
        cluster.connect(tls=False)
    assert afield("health", "--address", address, env=cluster.variables).returncode == 0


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


def test_the_token_and_the_port_change_as_the_guide_says(cluster):
    old = cluster.variables
    # The guide has had this shell read the file.
    cluster.env |= old
    cluster.env_file.unlink()
    port = free_address().partition(":")[2]
    cluster.make("cluster", f"CLUSTER_PORT={port}")
    # Nor does Compose go back to that shell's values when it is run by hand.
    cluster.compose("up", "--wait", "--scale", "worker=2")

    new = cluster.variables
    assert new["AFIELD_ADDRESS"] == f"127.0.0.1:{port}"
    with cluster.connect(workers=2):
        assert af.arange(4).sum().item() == 6
    with pytest.raises(af.AuthenticationError):
        af.connect(new["AFIELD_ADDRESS"], token=old["AFIELD_TOKEN"])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(old["AFIELD_ADDRESS"].split(":"), 30)
