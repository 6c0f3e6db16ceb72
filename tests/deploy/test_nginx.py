"""Clusters behind a real nginx: as deploy/nginx sets it up, with its defaults, and failing."""

import contextlib
import re
import shutil
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest
import trustme

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports.rpc import COORDINATOR, Stub
from afield_proto.v1.cluster_pb2 import Empty
from daemons import free_address, serving, until
from rig import TOKEN, Rig, frozen
from scenes import in_thread, minutes_of_work

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
STREAM_MODULE = Path("/usr/lib/nginx/modules/ngx_stream_module.so")
SHIPPED = Path(__file__).parents[2] / "deploy/nginx"
PLAIN = Access(TOKEN, tls=False)
STATUSES = [400, 401, 403, 404, 413, 429, 500, 502, 503, 504]
VALUES = np.random.default_rng(0).integers(256, size=24 * 2**20, dtype=np.uint8)

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


class Nginx:
    """One process on loopback, which keeps all of its files in the test's folder."""

    def __init__(self, daemons, address, http="", main=""):
        self.address = address
        folder = daemons.folder / f"nginx-{address.rpartition(':')[2]}"
        folder.mkdir()
        self._access_log = folder / "access.log"
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            f"{main}\ndaemon off; master_process off; pid {folder}/pid; error_log stderr;\n"
            f"events {{}}\nhttp {{ access_log {self._access_log}; {paths}\n{http}\n}}"
        )
        self.process = daemons.start([NGINX, "-p", folder, "-c", folder / "nginx.conf"])
        until(lambda: self._is_listening() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.log

    @property
    def requests(self):
        """Those that have ended."""
        return self._access_log.read_text()

    def _is_listening(self):
        with contextlib.suppress(OSError), socket.create_connection(self.address.split(":")):
            return True


def shipped(name, replacements):
    text = (SHIPPED / name).read_text()
    for old, new in replacements.items():
        assert text.count(old) == 1
        text = text.replace(old, str(new))
    return text


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("proxy"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    # The file serves as the client's authority too.
    (folder / "proxy.crt").write_bytes(
        issued.cert_chain_pems[0].bytes() + authority.cert_pem.bytes()
    )
    issued.private_key_pem.write_to_path(folder / "proxy.key")
    return folder / "proxy.crt"


@pytest.fixture(scope="module")
def plain_rig(module_daemons):
    return Rig(module_daemons, "--no-tls", workers=1, worker_flags=["--no-tls"])


@pytest.fixture(scope="module")
def encrypted_rig(module_daemons):
    return Rig(module_daemons, workers=1)


@pytest.fixture
def ending_tls(daemons, plain_rig, certificate):
    """Starts nginx as shipped, or with other limits in the place of that file's."""

    def start(limits=None):
        address = free_address()
        ours = {
            "7443": address,
            "127.0.0.1:7410": plain_rig.address,
            "/etc/afield/proxy.crt": certificate,
            "/etc/afield/proxy.key": certificate.with_suffix(".key"),
        }
        server = shipped("end-tls.conf", ours)
        if limits is not None:
            server = limits + re.sub(r"\n *(client|grpc)_\w+_(size|timeout) .*", "", server)
        nginx = Nginx(daemons, address, server)
        plain_rig.front.target = address
        return nginx

    yield start
    plain_rig.front.target = plain_rig.address


def moves_arrays_and_cancels(values):
    x = af.asarray(values)
    np.testing.assert_array_equal((x + 1).numpy(), values + 1)
    with af.CancellationManager() as manager:
        doomed = minutes_of_work()
    manager.cancel()
    with pytest.raises(af.CancelledError):
        doomed.wait(timeout=60)
    assert int(x[-1]) == values[-1]


def test_the_shipped_file_that_ends_tls_carries_a_context_on_one_call(
    plain_rig, ending_tls, certificate
):
    nginx = ending_tls()
    with plain_rig.connect(tls_ca=certificate, shared_memory=False):
        moves_arrays_and_cancels(VALUES)
        until(lambda: "/Cancel" in nginx.requests)
        assert "/Stream" not in nginx.requests
    with pytest.raises(af.AuthenticationError, match="refused the token"):
        plain_rig.connect(tls_ca=certificate, token="another token of enough length")


@pytest.mark.skipif(not STREAM_MODULE.exists(), reason="libnginx-mod-stream is not installed")
def test_the_shipped_file_that_passes_tls_through_needs_no_certificate(daemons, encrypted_rig):
    address = free_address()
    stream = shipped("pass-tls.conf", {"7444": address, "127.0.0.1:7410": encrypted_rig.address})
    Nginx(daemons, address, main=f"load_module {STREAM_MODULE};\n{stream}")
    with af.connect(address, token=TOKEN, shared_memory=False):
        moves_arrays_and_cancels(VALUES)


def test_an_upload_gets_past_the_default_limit_on_a_body_by_resuming(
    plain_rig, ending_tls, certificate
):
    nginx = ending_tls(limits="")
    with plain_rig.connect(tls_ca=certificate, shared_memory=False):
        moves_arrays_and_cancels(VALUES)
        assert "client intended to send too large" in nginx.process.log


def test_a_context_outlasts_a_proxy_that_ends_silent_calls(plain_rig, ending_tls, certificate):
    nginx = ending_tls(limits="client_body_timeout 1s; grpc_read_timeout 1s;")
    with plain_rig.connect(tls_ca=certificate, cluster_deadline=3, transport_deadline=3):
        x = af.arange(3).wait()
        until(lambda: min(map(nginx.requests.count, ("/Watch", "/Stream"))) > 4)
        assert x.tolist() == [0, 1, 2]


def test_a_limit_that_no_frame_fits_is_named(plain_rig, ending_tls, certificate):
    # The watch is cut too, more often than the deadline, and must not put that off.
    ending_tls(limits="client_max_body_size 500; grpc_read_timeout 1s;")
    named = pytest.raises(af.WorkerLostError, match="client_max_body_size")
    with plain_rig.connect(tls_ca=certificate, shared_memory=False, transport_deadline=2), named:
        af.asarray(VALUES).wait(timeout=60)


def test_a_frozen_coordinator_is_noticed_though_the_proxy_answers_pings(
    plain_rig, ending_tls, certificate
):
    ending_tls()
    with plain_rig.connect(tls_ca=certificate, cluster_deadline=3):
        x = af.arange(3).wait()
        lost = pytest.raises(af.ContextLostError, match="cluster deadline of 3 s")
        with frozen(plain_rig.coordinator.pid), lost:
            x.wait(timeout=20)


class EmptyMessages(grpc.GenericRpcHandler):
    """Gives on every call what gRPC makes of a proxy's error page only now and then."""

    def service(self, _):
        return grpc.stream_stream_rpc_method_handler(self._answer)

    def _answer(self, _, call):
        yield b""
        call.abort(grpc.StatusCode.UNIMPLEMENTED, "Received http2 header with status: 404")


@pytest.fixture(scope="module")
def empty_messages():
    with serving(EmptyMessages()) as address:
        yield address


@pytest.fixture(scope="module")
def impostors(module_daemons, certificate, empty_messages):
    """The addresses of servers that give one wrong answer each, by the name of that answer."""
    answers = {str(status): f"http2; return {status};" for status in STATUSES} | {
        "a page": "http2; default_type text/html; return 200 '<p>Back soon</p>';",
        "a reset": "http2; return 444;",
        "HTTP/1.1": "; return 404;",
        "another certificate": f"ssl http2; ssl_certificate {certificate};"
        f"ssl_certificate_key {certificate.with_suffix('.key')}; return 404;",
    }
    with contextlib.ExitStack() as ports:
        probes = [ports.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in answers]
        addresses = {
            name: f"127.0.0.1:{probe.getsockname()[1]}"
            for name, probe in zip(answers, probes, strict=True)
        }
    servers = [f"server {{ listen {addresses[name]} {rest} }}" for name, rest in answers.items()]
    Nginx(module_daemons, addresses["another certificate"], "\n".join(servers))
    return addresses | {"an empty message": empty_messages}


@contextlib.contextmanager
def diverted(proxies, address, tries=0):
    """Their connections go to `address`, until each has carried the bytes of so many more tries.

    Ask for tries only of a caller that still retries: a lost context need send nothing more.
    """
    targets = [proxy.target for proxy in proxies]
    for proxy in proxies:
        proxy.target = address
        proxy.cut_all()
    try:
        yield
        enough = [proxy.carried_bytes + tries * 300 for proxy in proxies]
        until(lambda: all(p.carried_bytes >= n for p, n in zip(proxies, enough, strict=True)))
    finally:
        for proxy, target in zip(proxies, targets, strict=True):
            proxy.target = target


WRONG_ANSWERS = [
    *((False, str(status)) for status in STATUSES),
    *((False, name) for name in ["a page", "a reset", "an empty message", "HTTP/1.1"]),
    (True, "HTTP/1.1"),
    (True, "another certificate"),
]


@pytest.mark.parametrize(("tls", "answer"), WRONG_ANSWERS)
def test_once_connected_a_proxys_error_on_any_leg_is_a_pause(request, impostors, tls, answer):
    rig = request.getfixturevalue("encrypted_rig" if tls else "plain_rig")
    worker = rig.workers["a"]
    with rig.connect(tls=tls) as relayed, rig.connect(tls=tls, direct=True) as direct:
        kept = [af.arange(3, device=each.devices[0]).wait() for each in (relayed, direct)]
        with af.CancellationManager() as manager:
            doomed = minutes_of_work()
        with diverted([rig.front, worker.outward, worker.inward], impostors[answer], tries=2):
            manager.cancel()
            sums = [in_thread(int, af.sum(x)) for x in kept]
        assert [each.result(60) for each in sums] == [3, 3]
        with pytest.raises(af.CancelledError):
            doomed.wait()
        with diverted([worker.inward], impostors[answer], tries=2):
            sums = [in_thread(int, af.sum(x)) for x in kept]
        assert [each.result(60) for each in sums] == [3, 3]
    assert worker.process.poll() is None


def test_a_context_that_is_closed_during_a_proxys_error_is_freed(plain_rig, impostors):
    context = plain_rig.connect(tls=False)
    with diverted([plain_rig.front], impostors["503"], tries=4):
        closing = in_thread(context.close)
    closing.result(60)
    with contextlib.closing(Stub(COORDINATOR, Address.parse(plain_rig.address), PLAIN)) as stub:
        assert context.id not in [each.id for each in stub.call("Status", Empty(), 30).contexts]


@pytest.mark.parametrize("answer", ["404", "an empty message"])
def test_an_error_that_lasts_ends_the_context_at_its_deadline_and_is_named(
    plain_rig, impostors, answer
):
    with plain_rig.connect(tls=False, cluster_deadline=1):
        x = af.arange(3).wait()
        lost = pytest.raises(af.ContextLostError, match=r"deadline of 1 s: .* 404 Not Found")
        with diverted([plain_rig.front], impostors[answer]), lost:
            x.wait(timeout=30)


def test_a_worker_does_not_take_an_empty_message_for_a_welcome(daemons, impostors):
    worker = daemons.worker(impostors["an empty message"], "b", "--no-tls")
    assert worker.expect("registered with|404 Not Found")[0] == "404 Not Found"


@pytest.mark.parametrize(
    ("answer", "error", "told"),
    [
        ("404", af.ProtocolError, "404 Not Found. Check the address"),
        ("401", af.AuthenticationError, "401 Unauthorized. afield cannot log in to a proxy"),
        ("502", af.ClusterUnreachableError, "502 Bad Gateway. Check that the daemon is running"),
    ],
)
def test_a_first_connect_names_the_proxys_answer(impostors, answer, error, told):
    # The first two must not wait for their timeout, which is longer than the test's.
    with pytest.raises(error, match=told):
        af.connect(impostors[answer], tls=False, timeout=0.2 if answer == "502" else 600)
