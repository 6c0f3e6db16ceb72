"""Installs of the project, used from outside the checkout. They need a package index."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

USE = """
import importlib.resources, importlib.util, sys
import afield as af

assert af.__file__.startswith(sys.prefix), af.__file__
assert importlib.util.find_spec("grpc_tools") is None
for package in ("afield", "afield_core", "afield_proto", "afield_service"):
    assert importlib.resources.files(package).joinpath("py.typed").is_file(), package
with af.connect(workers=2) as ctx:
    print(af.arange(4).to_device(ctx.devices[1]).sum().item())
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(checkout, folder):
    """Built by way of the source distribution, which checks that one too."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(checkout, folder):
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_works_with_no_checkout_and_no_protoc(source, pytestconfig, tmp_path):
    scripts = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    run(scripts / "pip", "install", source(pytestconfig.rootpath, tmp_path), cwd=tmp_path)
    assert run(scripts / "python", "-c", USE, cwd=tmp_path) == "6\n"
    assert "coordinator" in run(scripts / "afield", "--help", cwd=tmp_path)
    shutil.rmtree(scripts.parent)
