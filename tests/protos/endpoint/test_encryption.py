"""TLS from the token: what an eavesdropper on each leg hears, and the way out of it."""

import contextlib
import socket
import ssl

import numpy as np
import pytest

import afield as af
from afield_proto.endpoint import certificates
from afield_proto.endpoint.access import Access
from daemons import afield
from rig import ENV, TOKEN
from tap import Tap

SECRET = b"a value that only members may see"
VALUES = np.frombuffer(SECRET * 2**14, np.uint8)
TLS_HANDSHAKE = b"\x16\x03"


def tapped_legs(daemons, *flags, **options):
    """Does work over every leg, and gives what crossed each."""
    coordinator = daemons.coordinator(*flags, env=ENV).address
    legs = {"client": Tap(coordinator), "joining": Tap(coordinator), "a": Tap(), "b": Tap()}
    for tap in legs.values():
        daemons.enter_context(tap)
    workers = {
        name: daemons.worker(
            legs["joining"].address, name, "--advertise", legs[name].address, *flags, env=ENV
        )
        for name in "ab"
    }
    for name, worker in workers.items():
        legs[name].target = worker.expect(r"listening on (\S+)")[1]
    for direct in (False, True):
        given = {"workers": 2, "token": TOKEN, "shared_memory": False, "direct": direct, **options}
        with af.connect(legs["client"].address, **given) as context:
            copy = af.asarray(VALUES).to_device(context.devices[1])
            assert copy.numpy().tobytes() == VALUES.tobytes()
    assert afield("status", "--address", legs["client"].address, *flags, env=ENV).returncode == 0
    return {name: [bytes(each) for each in tap.heard if each] for name, tap in legs.items()}


def test_every_leg_is_encrypted_by_default(daemons):
    for name, streams in tapped_legs(daemons).items():
        assert streams and all(stream.startswith(TLS_HANDSHAKE) for stream in streams), name
        heard = b"".join(streams)
        assert name == "joining" or len(heard) > 2 * VALUES.nbytes
        for secret in (
            SECRET,
            TOKEN.encode(),
            Access(TOKEN).proof,
            socket.gethostname().encode() + b", process",
        ):
            assert secret not in heard, name


def test_without_tls_the_data_is_in_clear_but_the_token_is_not(daemons):
    for name, streams in tapped_legs(daemons, "--no-tls", tls=False).items():
        heard = b"".join(streams)
        assert b"PRI * HTTP/2.0" in heard and (name == "joining" or SECRET in heard), name
        assert TOKEN.encode() not in heard


@pytest.mark.parametrize("presented", [None, "the token of another cluster", TOKEN])
def test_both_daemons_speak_only_to_a_certificate_from_their_token(rig, tmp_path, presented):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if presented:
        made = certificates.from_token(presented)
        (tmp_path / "pem").write_bytes(made.cert + made.key)
        context.load_cert_chain(tmp_path / "pem")
    for address in (rig.address, rig.workers["a"].inward.target):
        greeting = b""
        with (
            socket.create_connection(address.split(":"), 30) as plain,
            contextlib.suppress(ConnectionError, ssl.SSLError),
            context.wrap_socket(plain) as secured,
        ):
            greeting = secured.recv(1)
        assert bool(greeting) == (presented == TOKEN)


@pytest.fixture(scope="module")
def plain(module_daemons):
    return module_daemons.up("--no-tls", env=ENV).address


def test_tls_on_one_side_only_is_named_to_clients_commands_and_workers(rig, plain, daemons):
    for address, tls, told in [(plain, True, "does not use TLS"), (rig.address, False, "uses TLS")]:
        flags = [] if tls else ["--no-tls"]
        worker = daemons.worker(address, "odd", *flags, env=ENV)
        with pytest.raises(af.AuthenticationError, match=f"{told}.*tls=False"):
            af.connect(address, token=TOKEN, tls=tls, timeout="1h")
        [line] = afield("status", "--address", address, *flags, env=ENV).stderr.splitlines()
        assert told in line and "--no-tls" in line
        assert worker.wait(60) == 1 and told in worker.log


def test_without_tls_the_token_is_still_demanded_but_not_for_a_health_check(plain):
    with pytest.raises(af.AuthenticationError, match="refused the token"):
        af.connect(plain, token="the token of another cluster", tls=False)
    homeless = {"AFIELD_STATE_DIR": "/dev/null/state"}
    assert afield("health", "--address", plain, "--no-tls", env=homeless).returncode == 0


def test_the_variable_turns_tls_off_unless_the_argument_says_otherwise(rig, plain, monkeypatch):
    monkeypatch.setenv("AFIELD_NO_TLS", " Yes ")
    af.connect(plain, token=TOKEN).close()
    af.connect(rig.address, token=TOKEN, tls=True).close()
    monkeypatch.setenv("AFIELD_NO_TLS", "maybe")
    with pytest.raises(ValueError, match="AFIELD_NO_TLS: 'maybe' is neither"):
        af.connect(plain, token=TOKEN)
    with pytest.raises(ValueError, match="tls is True or False"):
        af.connect(plain, token=TOKEN, tls="false")
    with pytest.raises(ValueError, match="do not go with a certificate"):
        af.connect(plain, token=TOKEN, tls=False, tls_ca="ca.pem")
