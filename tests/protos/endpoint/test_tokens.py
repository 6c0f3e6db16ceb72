import contextlib
import queue
import shlex
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_service.config.settings import WorkerSettings
from afield_service.serving import grpc_server
from daemons import afield
from rig import ENV, TOKEN

METHODS = [method for service in (rpc.COORDINATOR, rpc.WORKER) for method in service.methods]
WRONG = "not-the-rigs-token-but-as-long"


def address_of(rig, service):
    return rig.address if service is rpc.COORDINATOR else rig.workers["a"].inward.target


def channel_to(rig, service):
    """It has the token's certificates, as anyone would seem to behind a proxy that ends TLS."""
    address = Address.parse(address_of(rig, service))
    return Access(TOKEN).open_channel(address, [("grpc.enable_http_proxy", 0)], grpc)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.full_name)
def test_every_call_refuses_a_stranger_before_it_sends_a_byte(rig, method):
    service, silence = method.containing_service, queue.SimpleQueue()
    version, proof = (rpc.VERSION_KEY, str(rpc.PROTOCOL_VERSION)), Access(TOKEN).proof
    with channel_to(rig, service) as channel:
        start = channel.stream_stream(f"/{service.full_name}/{method.name}")
        for wrong in (None, b"", Access(WRONG).proof, proof[:-1], proof + b"x", TOKEN.encode()):
            offered = [] if wrong is None else [(rpc.PROOF_KEY, wrong)]
            call = start(iter(silence.get, None), timeout=30, metadata=[version, *offered])
            assert call.code() is grpc.StatusCode.UNAUTHENTICATED
            silence.put(None)


@pytest.mark.parametrize("service", [rpc.COORDINATOR, rpc.WORKER], ids=lambda each: each.name)
def test_both_daemons_serve_the_standard_health_check_to_whoever_can_connect(rig, service):
    with channel_to(rig, service) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    assert reply.status == reply.SERVING


@pytest.mark.parametrize(("token", "told"), [(None, "needs a token"), (WRONG, "refused the token")])
def test_a_client_with_a_wrong_token_is_told_without_any_retry(rig, token, told):
    with pytest.raises(af.AuthenticationError, match=f"{told}.*AFIELD_TOKEN"):
        af.connect(rig.address, token=token, timeout="1h")


def test_a_wrong_token_from_a_file_names_that_file(rig, tmp_path, monkeypatch):
    (stale := tmp_path / "stale").write_text("the token of an earlier cluster")
    monkeypatch.setenv("AFIELD_TOKEN", TOKEN)
    monkeypatch.setenv("AFIELD_TOKEN_FILE", str(stale))
    with pytest.raises(af.AuthenticationError, match=f"refused the token in {stale}"):
        af.connect(rig.address)


def test_variables_that_turn_tls_off_and_name_an_authority_are_refused(monkeypatch):
    monkeypatch.setenv("AFIELD_NO_TLS", "true")
    monkeypatch.setenv("AFIELD_TLS_CA", "ca.pem")
    with pytest.raises(ValueError, match="AFIELD_NO_TLS"):
        af.connect("127.0.0.1:1")


def test_a_worker_with_a_wrong_token_exits_and_no_token_shows_anywhere(rig, daemons):
    stranger = daemons.worker(rig.address, "stranger", env={"AFIELD_TOKEN": WRONG})
    with rig.connect() as context, af.connect(token=TOKEN) as private:
        af.arange(3).wait()
        shown = [context, private, context.workers, private._session.route]
        shown += [WorkerSettings(access=Access(TOKEN)), rig.status()]
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                shown.append(process.cmdline())
    assert stranger.wait(60) != 0
    assert "refused the token" in stranger.log
    shown += [stranger.log, rig.coordinator.log, rig.workers["a"].process.log]
    shown += [afield("worker", "--help", env=ENV).stdout]
    assert not [each for each in shown if TOKEN in repr(each) or WRONG in repr(each)]


SAVED = {
    "bare": TOKEN.encode(),
    "by echo": f"{TOKEN}\n".encode(),
    "on Windows": f"{TOKEN}\r\n".encode("utf-8-sig"),
    "pasted": f"\n  {TOKEN}\u00a0\t\n\n".encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_token_file_works_as_people_save_it(rig, tmp_path, monkeypatch, how):
    (tmp_path / "my token").write_bytes(SAVED[how])
    monkeypatch.setenv("AFIELD_TOKEN_FILE", str(tmp_path / "my token"))
    with af.connect(rig.address) as context:
        assert context.workers[0].name == "a"


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (None, "cannot read"),
        (b" \n", "is empty"),
        (f"{TOKEN}\n{TOKEN}\n".encode(), "one line"),
        (TOKEN.encode() * 1000, "at most 4096 bytes"),
        (TOKEN.encode("utf-16"), "not UTF-8"),
        (TOKEN.encode("utf-16-le"), "one line"),
    ],
    ids=["missing", "empty", "two lines", "huge", "UTF-16", "UTF-16 with no mark"],
)
def test_a_bad_token_file_is_named_and_not_quoted(tmp_path, content, told):
    path = tmp_path / "token"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=told) as raised:
        Access.load(token_file=path)
    assert str(path) in str(raised.value)
    assert TOKEN not in str(raised.value)


def test_a_short_token_is_refused_with_the_command_that_makes_one(rig):
    short = "x" * 19
    for address in (rig.address, None):
        with pytest.raises(ValueError, match="at least 20 characters") as raised:
            af.connect(address, token=f" {short} ")
        assert isinstance(raised.value, af.AuthenticationError)
    [line] = afield("up", "--no-tls", env={"AFIELD_TOKEN": short}).stderr.splitlines()
    assert "at least 20 characters" in line and short not in line
    _, *command = shlex.split(line.partition("Make one with: ")[2])
    made = subprocess.run([sys.executable, *command], capture_output=True, text=True).stdout
    assert Access.load(made).token and Access.load(short + "x").token


def test_no_tls_beyond_loopback_is_warned_of(caplog):
    class UnopenedServer:
        def add_insecure_port(self, address):
            return 1

    for listen, is_warned in [("127.0.0.1:0", False), ("0.0.0.0:0", True)]:
        grpc_server.listen(UnopenedServer(), Address.parse(listen), Access(TOKEN, tls=False))
        assert ("in clear" in caplog.text) == is_warned
