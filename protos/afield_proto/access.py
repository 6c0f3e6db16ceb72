"""Tokens and certificates: what a process presents to the cluster, and a daemon demands."""

import codecs
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeAlias

import grpc

FilePath: TypeAlias = str | os.PathLike[str]
# It travels in a header, which holds about 8 KB.
_TOKEN_BYTES = 4096


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    # PEM text.
    ca: bytes | None = field(default=None, repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    # Whether a daemon demands a certificate of its callers.
    is_mutual: bool = False
    # Where the certificate and its key lie, for the `ssl` module, which reads only files.
    identity_files: tuple[Path, Path] | None = None

    @classmethod
    def load(
        cls,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
        *,
        is_mutual: bool = False,
    ) -> Self:
        """Raises a ValueError that names the file at fault."""
        if not isinstance(token, str | None):
            raise TypeError(f"a token is text, not {type(token).__name__}")
        token = _read_token(token_file) if token_file else (token or "").strip()
        if not token.isprintable() or len(token.encode()) > _TOKEN_BYTES:
            source = f"the token file {token_file}" if token_file else "the token"
            raise ValueError(f"{source} must be one line of at most {_TOKEN_BYTES} bytes")
        if bool(tls_cert) != bool(tls_key):
            raise ValueError("a TLS certificate and its key must be given together")
        if is_mutual and not tls_ca:
            raise ValueError("mutual TLS needs the authority that signs the callers: give --tls-ca")
        ca, cert, key = (
            _read(what, path).removeprefix(codecs.BOM_UTF8) if path else None
            for what, path in (("CA", tls_ca), ("certificate", tls_cert), ("key", tls_key))
        )
        _check_tls(tls_ca, tls_cert, tls_key)
        files = None
        if tls_cert and tls_key:
            files = Path(tls_cert).expanduser().absolute(), Path(tls_key).expanduser().absolute()
        return cls(token or None, ca, cert, key, is_mutual, files)

    @property
    def uses_tls(self) -> bool:
        return bool(self.ca or self.cert)

    @property
    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.cert)

    @property
    def server_credentials(self) -> grpc.ServerCredentials:
        assert self.key and self.cert
        return grpc.ssl_server_credentials([(self.key, self.cert)], self.ca, self.is_mutual)


def _read(what: str, path: FilePath) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(2**22)
    except OSError as error:
        raise ValueError(f"cannot read the {what} file {path}: {error.strerror}") from None


def _read_token(path: FilePath) -> str:
    try:
        token = _read("token", path).decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError(f"the token file {path} is not UTF-8 text") from None
    if not token:
        raise ValueError(f"the token file {path} is empty")
    return token


def _check_tls(ca: FilePath | None, cert: FilePath | None, key: FilePath | None) -> None:
    """gRPC would accept a bad file, and then fail each handshake without saying why."""
    if not (ca or cert):
        return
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
