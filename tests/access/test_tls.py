"""TLS and mutual TLS on every leg, with real certificates."""

import codecs
import types

import numpy as np
import pytest
import trustme

import afield as af
from afield_proto.access import Access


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


def test_a_client_without_tls_is_told_that_the_cluster_has_it(one_way):
    with pytest.raises(af.AuthenticationError, match=r"uses TLS.* tls_ca"):
        af.connect(one_way.address, timeout="1h")


def test_a_client_with_tls_is_told_that_the_cluster_has_none(rig, files):
    with pytest.raises(af.AuthenticationError, match="does not use TLS"):
        af.connect(rig.address, timeout="1h", **files.ours)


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
