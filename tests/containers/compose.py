"""The Compose cluster, as `make cluster` brings it up."""

import json
import os
import re
import secrets
import shlex
import subprocess
from pathlib import Path

import afield as af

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
        """What a shell exports once it has read the file."""
        exported = run("sh", "-c", '. "$0"; env', self.env_file, env={"PATH": os.defpath})
        return dict(re.findall(r"(?m)^(?!PATH|PWD|SHLVL|_=)(\w+)=(.*)", exported))

    def connect(self, **options):
        found = self.variables
        return af.connect(found["AFIELD_ADDRESS"], token=found["AFIELD_TOKEN"], **options)
