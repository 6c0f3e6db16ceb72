"""Makes certificates from a token, and checks the ones that users bring.

It takes a tenth of a second to import, so only a process that needs it does.
"""

import datetime
import functools
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import NameOID, PublicKeyAlgorithmOID, SignatureAlgorithmOID

from afield_proto.endpoint.tls import AUTHORITY_NAME, MEMBER_NAME, Certificates
from afield_proto.endpoint.tokens import FilePath

_PEM = serialization.Encoding.PEM
# They last as long as the token, whatever a host's clock says.
_SINCE, _UNTIL = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
_CURVES_OF_GRPC = (ec.SECP256R1, ec.SECP384R1)


@functools.lru_cache(maxsize=16)
def from_token(token: str) -> Certificates:
    """Whoever has the token arrives at the same authority, and has it sign a key of their own."""
    seed = HKDF(hashes.SHA256(), 32, None, b"afield authority").derive(token.encode())
    # Every number from 1 to 2**255 is a key on this curve.
    authority = ec.derive_private_key(1 + int.from_bytes(seed) // 2, ec.SECP256R1())
    own = ec.generate_private_key(ec.SECP256R1())
    # With a name of its own, another token's is plainly an unknown authority. Otherwise it is a
    # bad signature, which each release of gRPC reports in other words.
    key_id = x509.SubjectKeyIdentifier.from_public_key(authority.public_key())
    issuer = f"{AUTHORITY_NAME} {key_id.digest[:8].hex()}"
    names = x509.SubjectAlternativeName([x509.DNSName(MEMBER_NAME)])
    return Certificates(
        _sign(issuer, authority, issuer, authority, x509.BasicConstraints(True, 0)),
        _sign(issuer, authority, MEMBER_NAME, own, names),
        own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _sign(
    issuer: str,
    issuer_key: ec.EllipticCurvePrivateKey,
    subject: str,
    subject_key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    return (
        x509.CertificateBuilder()
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]))
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .public_key(subject_key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_SINCE)
        .not_valid_after(_UNTIL)
        .add_extension(extension, critical=True)
        .sign(issuer_key, hashes.SHA256())
        .public_bytes(_PEM)
    )


def check_files(ca: FilePath | None, cert: FilePath | None, key: FilePath | None) -> None:
    """gRPC would accept a bad file, and then fail each handshake without saying why."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path in filter(None, (ca, cert)):
        try:
            context.load_verify_locations(Path(path).expanduser())
        except ssl.SSLError:
            raise ValueError(f"{path} is not a certificate in PEM form") from None
    if cert and key:
        try:
            context.load_cert_chain(Path(cert).expanduser(), Path(key).expanduser(), lambda: b"")
        except ssl.SSLError:
            raise ValueError(f"{key} is not the unencrypted PEM key of {cert}") from None
        _check_kind_of_key(cert)


def _check_kind_of_key(path: FilePath) -> None:
    certificate = x509.load_pem_x509_certificate(Path(path).expanduser().read_bytes())
    is_self_signed = certificate.issuer == certificate.subject
    if certificate.signature_algorithm_oid == SignatureAlgorithmOID.ED448 and not is_self_signed:
        raise ValueError(f"{path} is signed with Ed448, which gRPC cannot check")
    if certificate.public_key_algorithm_oid == PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5:
        return
    key = certificate.public_key()
    if isinstance(key, ec.EllipticCurvePublicKey):
        if isinstance(key.curve, _CURVES_OF_GRPC):
            return
        kind = key.curve.name.replace("secp521r1", "P-521")
    else:
        kind = type(key).__name__.removesuffix("PublicKey").replace("RSA", "RSA-PSS")
    raise ValueError(
        f"the key of {path} is {kind}, which gRPC cannot use. "
        "Give a certificate whose key is P-256, P-384 or RSA."
    )
