"""TLS and mutual TLS on every leg, with a user's own certificates."""

import codecs
import datetime
import types

import numpy as np
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import afield as af
from afield_proto.endpoint.access import Access
from daemons import afield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Keyword arguments for `connect`: ours, another authority's, and ours for another host."""
    folder, ours = tmp_path_factory.mktemp("certificates"), trustme.CA()

    def issue(name, authority, host):
        paths = {f"tls_{part}": folder / f"{name}-{part}.pem" for part in ("ca", "cert", "key")}
        issued = authority.issue_cert(host)
        ours.cert_pem.write_to_path(paths["tls_ca"])
        issued.cert_chain_pems[0].write_to_path(paths["tls_cert"])
        issued.private_key_pem.write_to_path(paths["tls_key"])
        return paths

    return types.SimpleNamespace(
        ours=issue("ours", ours, "127.0.0.1"),
        foreign=issue("foreign", trustme.CA(), "127.0.0.1"),
        misnamed=issue("misnamed", ours, "elsewhere.example"),
    )


def flags(paths):
    return [word for name, path in paths.items() for word in (f"--{name.replace('_', '-')}", path)]


@pytest.fixture(scope="module")
def one_way(module_daemons, files):
    return module_daemons.up(*flags(files.ours), workers=2)


@pytest.fixture(scope="module")
def mutual(module_daemons, files):
    return module_daemons.up(*flags(files.ours), "--mutual-tls", workers=2)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("kind", ["one_way", "mutual"])
def test_every_leg_carries_work(request, files, kind, direct):
    given = files.ours if kind == "mutual" else {"tls_ca": files.ours["tls_ca"]}
    address, values = request.getfixturevalue(kind).address, np.arange(2**19)
    with af.connect(address, workers=2, direct=direct, shared_memory=False, **given) as context:
        copy = af.asarray(values).to_device(context.devices[1]) + 1
        np.testing.assert_array_equal(copy.numpy(), values + 1)


def test_a_client_without_the_authority_is_told_that_the_cluster_has_one(one_way):
    with pytest.raises(af.AuthenticationError, match=r"uses TLS.* tls_ca"):
        af.connect(one_way.address, timeout="1h")


def test_a_client_with_an_authority_is_told_that_the_cluster_has_none(rig, files):
    with pytest.raises(af.AuthenticationError, match=r"that its token gives. Leave out tls_ca"):
        af.connect(rig.address, timeout="1h", **files.ours)


def test_a_certificate_does_not_stand_in_for_the_token(mutual, files):
    with pytest.raises(af.AuthenticationError, match="refused the token"):
        af.connect(mutual.address, token="the token of another cluster", **files.ours)


KEYS = {
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "secp256k1": lambda: ec.generate_private_key(ec.SECP256K1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "Ed448": ed448.Ed448PrivateKey.generate,
}


def certified(folder, kind, signer=None):
    key, name = KEYS[kind](), x509.Name.from_rfc4514_string("CN=localhost")
    issuer = x509.Name.from_rfc4514_string("CN=authority") if signer else name
    years = datetime.datetime(2000, 1, 1), datetime.datetime(9000, 1, 1)
    certificate = (
        x509.CertificateBuilder(issuer, name, key.public_key(), 1, *years)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
        .sign(signer or key, None if signer or kind.startswith("Ed") else hashes.SHA256())
    )
    cert_file, key_file = folder / "cert.pem", folder / "key.pem"
    cert_file.write_bytes(certificate.public_bytes(Encoding.PEM))
    key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return {"tls_ca": cert_file, "tls_cert": cert_file, "tls_key": key_file}


@pytest.mark.parametrize("kind", ["RSA", "P-384"])
def test_the_keys_that_are_accepted_work(daemons, tmp_path, kind):
    given = certified(tmp_path, kind)
    port = daemons.coordinator(*flags(given), "--mutual-tls").address.rpartition(":")[2]
    with af.connect(f"localhost:{port}", workers=0, **given) as context:
        assert context.id


@pytest.mark.parametrize("kind", ["Ed25519", "Ed448", "P-521", "secp256k1"])
def test_a_key_that_grpc_cannot_use_is_refused_by_name(tmp_path, kind):
    given, told = certified(tmp_path, kind), f"cert.pem is {kind}, which gRPC cannot use"
    with pytest.raises(ValueError, match=told):
        af.connect("127.0.0.1:1", **given)
    if kind == "Ed25519":
        assert told in afield("coordinator", *flags(given)).stderr


def test_a_signature_that_grpc_cannot_check_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="signed with Ed448"):
        af.connect("127.0.0.1:1", **certified(tmp_path, "P-384", KEYS["Ed448"]()))


def test_a_coordinator_of_another_authority_or_name_is_not_trusted(daemons, files):
    for paths in (files.foreign, files.misnamed):
        address = daemons.coordinator(*flags(paths)).address
        with pytest.raises(af.AuthenticationError, match="not trusted, or is not for that address"):
            af.connect(address, timeout="1h", **files.ours)


def test_mutual_tls_admits_no_client_without_a_certificate_of_its_authority(mutual, files):
    for given in ({"tls_ca": files.ours["tls_ca"]}, files.foreign):
        with pytest.raises(af.AuthenticationError, match=r"certificate.* tls_cert"):
            af.connect(mutual.address, timeout="1h", **given)


def test_a_worker_with_a_certificate_for_another_host_does_not_join_and_says_why(
    daemons, one_way, files
):
    worker = daemons.worker(one_way.address, "misnamed", *flags(files.misnamed))
    worker.expect("cannot reach this worker.* certificate")
    with af.connect(one_way.address, **files.ours) as context:
        assert len(context.workers) == 2


def test_certificates_saved_on_windows_work(mutual, files, tmp_path):
    saved = {name: tmp_path / path.name for name, path in files.ours.items()}
    for name, path in saved.items():
        path.write_bytes(codecs.BOM_UTF8 + files.ours[name].read_bytes().replace(b"\n", b"\r\n"))
    with af.connect(mutual.address, **saved):
        assert int(af.sum(af.arange(4))) == 6


def test_files_that_are_mixed_up_are_named(files):
    ours = files.ours
    for wrong, told in [
        ({"tls_key": files.foreign["tls_key"]}, "foreign-key.pem is not the .* key of"),
        ({"tls_cert": ours["tls_key"]}, "ours-key.pem is not a certificate"),
        ({"tls_key": None}, "given together"),
        ({"tls_ca": "no-such.pem"}, "cannot read the CA file no-such.pem"),
    ]:
        with pytest.raises(ValueError, match=told):
            Access.load(**ours | wrong)
