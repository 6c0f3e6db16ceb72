"""The token that a user has with no set-up, and what it keeps other users from."""

import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
from afield_proto.endpoint import tokens
from daemons import afield, status

# It becomes the other user after its imports, since that user may not read this Python's files.
STRANGER = """
import os, sys
import click.testing, encodings.idna, encodings.utf_8_sig, grpc
import afield as af
from afield_core import ops
from afield_service import cli
from afield_service.worker import daemon

ops.table()
address, context, home, token_file = sys.argv[1:]
# These two import more.
af.connect(address).close()
grpc.server(None)
os.setgid(65534)
os.setuid(65534)
os.environ["AFIELD_STATE_DIR"] = home
try:
    af.connect(address)
except af.AuthenticationError as error:
    print("connect:", error)
for words in (["status"], ["health"], ["cancel", context], ["close", context]):
    done = click.testing.CliRunner().invoke(cli.main, [*words, "--address", address])
    print(f"{words[0]}: {done.exit_code} {done.output}")
print("down:", click.testing.CliRunner().invoke(cli.main, ["down"]).output)
try:
    af.connect(address, token=open(token_file).read())
except PermissionError:
    print("the token file is closed")
cli.main(["worker", "--coordinator", address])
"""


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("AFIELD_STATE_DIR", str(tmp_path / "my state"))
    return tmp_path / "my state"


def test_a_users_daemons_clients_and_commands_find_one_another(state, daemons):
    coordinator = daemons.coordinator()
    worker = daemons.worker(coordinator.address, "mine", "--allow-code")
    with af.connect(coordinator.address) as context:
        assert af.py_function(lambda: np.arange(3))().tolist() == [0, 1, 2]
        assert status(coordinator.address)["contexts"][0]["id"] == f"{context.id:016x}"
    assert [path.name for path in state.iterdir()] == ["token"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, state / "token")] == [
        0o700,
        0o600,
    ]
    assert (state / "token").read_text().strip() not in coordinator.log + worker.log


def test_all_who_start_at_once_get_the_same_token_and_it_lasts(state):
    with ThreadPoolExecutor(16) as pool:
        found = set(pool.map(lambda _: tokens.default(), range(16)))
    assert found == {tokens.default()} == {(state / "token").read_text().strip()}


def test_a_token_that_others_could_read_is_not_used(state):
    tokens.default()
    (state / "token").chmod(0o644)
    assert "token holds a token, and is not yours alone" in afield("up").stderr


def test_a_damaged_token_file_says_how_to_get_a_new_one(state):
    tokens.default()
    (state / "token").write_text("")
    with pytest.raises(af.AuthenticationError, match=r"is empty\. Or remove that file"):
        af.connect("127.0.0.1:1")


def test_a_user_with_no_home_gets_no_token_in_the_current_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AFIELD_STATE_DIR", "~nobody-of-that-name/state")
    for options in ({"address": "127.0.0.1:1"}, {"reuse": True}):
        with pytest.raises(af.AfieldError, match=r"has no home.* AFIELD_STATE_DIR"):
            af.connect(**options)
    assert not list(tmp_path.iterdir())


def test_a_user_with_no_state_folder_is_told_what_to_set_but_has_a_private_cluster(monkeypatch):
    monkeypatch.setenv("AFIELD_STATE_DIR", "/dev/null/state")
    with pytest.raises(af.AuthenticationError, match=r"cannot keep one in /dev/null.*AFIELD_TOKEN"):
        af.connect("127.0.0.1:1")
    af.connect().close()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_of_the_host_is_refused_by_every_command(state, daemons):
    address = daemons.up().address
    with af.connect(address) as context, tempfile.TemporaryDirectory() as home:
        os.chown(home, 65534, 65534)
        x = af.arange(3).wait()
        stranger = daemons.script(STRANGER, address, context.id, home, state / "token")
        assert stranger.wait(60) == 1
        refusal = f"at {address} needs a token: it refused the token that afield made for you"
        for start in ("connect:", "status: 1", "health: 1", "cancel: 1", "close: 1", "Error:"):
            [line] = [line for line in stranger.log.splitlines() if line.startswith(start)]
            assert refusal in line
        assert "No warm cluster is up" in stranger.log
        assert "the token file is closed" in stranger.log
        assert len(context.workers) == 1 and x.tolist() == [0, 1, 2]
