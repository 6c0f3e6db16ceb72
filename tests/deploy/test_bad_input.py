"""A mistake on the command line gives one line that names it, and no traceback."""

import click
import pytest
import trustme
from click.testing import CliRunner

from afield_proto.endpoint.address import Address
from afield_service.cli import main
from daemons import afield, free_address

FLAGS = [
    (name, flag)
    for name, command in main.commands.items()
    for flag in command.params
    if isinstance(flag, click.Option)
]
TYPO = "1o:x\a"


def complaint(*arguments, env=None):
    # So that a mistake which goes unnoticed touches no real cluster.
    ours = dict.fromkeys(["AFIELD_ADDRESS", "AFIELD_COORDINATOR", "AFIELD_LISTEN"], free_address())
    env = ours | (env or {})
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env)
    assert isinstance(result.exception, SystemExit) and result.exit_code, result.exception
    [line] = result.output.splitlines()
    return line


def refuses(flag):
    try:
        flag.type.convert(TYPO, flag, None)
    except click.BadParameter:
        return True
    return False


def test_every_mistyped_value_is_named_as_a_flag_and_as_a_variable():
    checked = [(name, flag) for name, flag in FLAGS if refuses(flag)]
    assert {"--listen", "--memory-limit", "--allow-code"} <= {flag.opts[0] for _, flag in checked}
    for name, flag in checked:
        given = ["1" for x in main.commands[name].params if isinstance(x, click.Argument)]
        if flag.envvar:
            line = complaint(name, *given, env={flag.envvar: TYPO})
            assert flag.envvar in line and "1o:x" in line and line.isprintable()
        if not flag.is_flag:
            line = complaint(name, flag.opts[0], TYPO, *given)
            assert flag.opts[0] in line and "1o:x" in line and line.isprintable()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [("wroker", "wroker"), ("--verbose", "--verbose"), ("up --wrokers 2", "--wrokers")],
)
def test_an_unknown_command_or_flag_is_named(arguments, named):
    assert named in complaint(*arguments.split())


def test_a_token_on_the_command_line_is_refused_without_being_repeated():
    line = complaint("coordinator", "--token=hunter2")
    assert "--token-file" in line and "hunter2" not in line


@pytest.mark.parametrize("command", ["coordinator", "worker", "up", "status", "health"])
@pytest.mark.parametrize("flag", ["--token-file", "--tls-ca", "--tls-cert", "--tls-key"])
@pytest.mark.parametrize("fault", ["missing", "folder", "empty", "binary"])
def test_a_bad_file_is_named(command, flag, fault, tmp_path):
    bad, good = tmp_path / fault, tmp_path / "good.pem"
    if fault == "folder":
        bad.mkdir()
    elif fault != "missing":
        bad.write_bytes(b"\x80\0" * 9 if fault == "binary" else b"")
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(good)
    partner = {"--tls-cert": ["--tls-key", good], "--tls-key": ["--tls-cert", good]}.get(flag, [])
    assert str(bad) in complaint(command, flag, bad, *partner)


@pytest.mark.parametrize("host", ["a..b", "x" * 64, "[1:2]", "127.0.0.300", "127.0.0"])
def test_an_impossible_host_is_refused_before_any_look_up(host):
    with pytest.raises(ValueError, match="is not an address"):
        Address.parse(f"{host}:7410")


def test_health_names_an_address_where_nothing_listens():
    address = free_address()
    done = afield("health", "--address", address)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and address in line


def test_a_state_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    line = complaint("up", "--detach", env={"AFIELD_STATE_DIR": str(tmp_path / "file")})
    assert str(tmp_path / "file") in line and "AFIELD_STATE_DIR" in line
