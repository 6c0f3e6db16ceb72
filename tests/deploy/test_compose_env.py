"""The file that gives the Compose cluster its token and its port."""

import os
import subprocess
from pathlib import Path

import pytest

WRITE = Path(__file__).parents[2] / "docker/write-env"


def written(file, *port, env=None):
    """The token and the address that a shell then has."""
    subprocess.run([WRITE, file, *port], env=os.environ | (env or {}), check=True)
    show = '. "$0"; printenv AFIELD_TOKEN AFIELD_ADDRESS'
    return subprocess.check_output(["sh", "-c", show, file], text=True).splitlines()


def test_the_token_stays_until_the_file_is_removed_whatever_the_shell_has(tmp_path):
    file = tmp_path / "env"
    token, address = written(file)
    assert address == "127.0.0.1:7410" and file.stat().st_mode & 0o777 == 0o600
    assert written(file, "7500") == written(file) == [token, "127.0.0.1:7500"]
    file.unlink()
    other, address = written(file, env={"AFIELD_TOKEN": token, "AFIELD_ADDRESS": "127.0.0.1:7500"})
    assert other != token and address == "127.0.0.1:7410"


def test_a_token_of_the_users_own_stays_text(tmp_path):
    file = tmp_path / "env"
    file.write_text("export AFIELD_TOKEN='with $HOME, `id` and \"spaces\"'\n")
    assert written(file)[0] == written(file)[0] == 'with $HOME, `id` and "spaces"'


@pytest.mark.parametrize("port", ["http", "0", "65536", "7410;id"])
def test_a_bad_port_is_refused_and_nothing_is_written(tmp_path, port):
    done = subprocess.run([WRITE, tmp_path / "env", port], capture_output=True, text=True)
    assert done.returncode == 2 and "CLUSTER_PORT must be a number" in done.stderr
    assert not list(tmp_path.iterdir())
