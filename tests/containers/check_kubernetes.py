"""The containers of deploy/kubernetes, run without Kubernetes as their manifests describe them."""

import json
import os
import secrets
import subprocess

import pytest

from containers.compose import ROOT, run
from daemons import until

pytestmark = pytest.mark.timeout(900)
AS_JSON = "import json, sys, yaml; print(json.dumps([*yaml.safe_load_all(open(sys.argv[1]))][-1]))"


def manifest(name):
    path = f"deploy/kubernetes/{name}.yaml"
    return json.loads(run(ROOT / ".venv-validate/bin/python", "-c", AS_JSON, path))


def engine(*arguments):
    return run(os.environ["ENGINE"], *arguments).strip()


class Pod:
    def __init__(self, name, image, network, token_folder):
        deployment = manifest(name)
        pod, host = deployment["spec"]["template"]["spec"], deployment["metadata"]["name"]
        (self._spec,) = pod["containers"]
        mounts = {each["name"]: each["mountPath"] for each in self._spec["volumeMounts"]}
        # What Kubernetes would fill in.
        filled = {"AFIELD_NAME": host, "AFIELD_ADVERTISE": host, "AFIELD_THREADS": "2"}
        options = [
            *("--network", network, "--network-alias", host, "--read-only", "--cap-drop", "ALL"),
            *("--user", pod["securityContext"]["runAsUser"], "--tmpfs", mounts["tmp"]),
            *("--volume", f"{token_folder}:{mounts['token']}:ro"),
        ]
        for each in self._spec["env"]:
            options += "--env", f"{each['name']}={each.get('value') or filled[each['name']]}"
        self.id = engine("run", "--detach", *options, image, *self._spec["args"])

    def passes(self, kind):
        probe = self._spec[f"{kind}Probe"]
        command = [os.environ["ENGINE"], "exec", self.id, *probe["exec"]["command"]]
        done = subprocess.run(command, capture_output=True, timeout=probe["timeoutSeconds"])
        return done.returncode == 0


@pytest.fixture
def start(cluster, tmp_path):
    network, pods = f"afield-test-{secrets.token_hex(4)}", []

    def start_pod(name, token):
        (folder := tmp_path / name).mkdir()
        (folder / "token").write_text(token)
        for path in (folder, folder / "token"):
            path.chmod(0o755)
        pods.append(Pod(name, cluster.env["CLUSTER_IMAGE"], network, folder))
        return pods[-1]

    engine("network", "create", network)
    yield start_pod
    for pod in pods:
        engine("stop", pod.id)
        engine("rm", pod.id)
    engine("network", "rm", network)


def test_a_worker_without_its_coordinator_is_alive_and_not_ready(start):
    token = secrets.token_hex(32)
    coordinator, worker = start("coordinator", token), start("workers", token)
    for pod in (coordinator, worker):
        until(lambda pod=pod: pod.passes("startup") and pod.passes("readiness"), 120)
        assert pod.passes("liveness")
    engine("stop", coordinator.id)
    until(lambda: not worker.passes("readiness"), 60)
    assert worker.passes("liveness")


def test_the_placeholder_cannot_pass_for_a_token(start):
    pod = start("coordinator", manifest("secret")["stringData"]["token"])
    assert engine("wait", pod.id) != "0"
    logs = subprocess.run([os.environ["ENGINE"], "logs", pod.id], capture_output=True, text=True)
    assert "too short" in logs.stderr
