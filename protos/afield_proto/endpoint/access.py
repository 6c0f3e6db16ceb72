"""Tokens and certificates: what a process presents to the cluster, and a daemon demands."""

import codecs
import dataclasses
import hmac
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from afield_proto.endpoint import tokens
from afield_proto.endpoint.address import Address
from afield_proto.endpoint.tls import MEMBER_NAME, Certificates
from afield_proto.endpoint.tokens import FilePath


@dataclass(frozen=True)
class Access:
    """A process's credentials: the cluster's token, and its TLS settings and certificates.

    By default it means mutual TLS with certificates that are made from the token.
    """

    token: str | None = field(default=None, repr=False)
    tls: bool = True
    # The user's own certificates, which take the place of the token's.
    own: Certificates | None = None
    # Whether a daemon that has its own demands a certificate of its callers.
    is_mutual: bool = False
    # Where its own certificate and key lie, for the `ssl` module, which reads only files.
    identity_files: tuple[Path, Path] | None = None
    # The token's certificates, if another process has saved this one the time to make them.
    ready_made: Certificates | None = None
    is_default_token: bool = False
    token_file: FilePath | None = None

    @classmethod
    def load(
        cls,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
        *,
        tls: bool = True,
        is_mutual: bool = False,
    ) -> Self:
        """Raises a ValueError that names the file at fault. It has no token if none is given."""
        if not isinstance(token, str | None):
            raise TypeError(f"a token is text, not {type(token).__name__}")
        if token_file:
            token = tokens.read(token_file)
        else:
            token = tokens.checked(token, "the token") if token and token.strip() else None
        if not tls and (tls_ca or tls_cert or tls_key or is_mutual):
            raise ValueError(
                "--no-tls, AFIELD_NO_TLS and tls=False turn TLS off, so they do not go with a "
                "certificate, an authority or --mutual-tls"
            )
        if bool(tls_cert) != bool(tls_key):
            raise ValueError("a TLS certificate and its key must be given together")
        if not (tls_ca or tls_cert):
            return cls(token, tls, token_file=token_file)
        if is_mutual and not tls_ca:
            raise ValueError("mutual TLS needs the authority that signs the callers: give --tls-ca")
        from afield_proto.endpoint import certificates

        own = Certificates(
            _read("CA", tls_ca), _read("certificate", tls_cert), _read("key", tls_key)
        )
        certificates.check_files(tls_ca, tls_cert, tls_key)
        files = None
        if tls_cert and tls_key:
            files = Path(tls_cert).expanduser().absolute(), Path(tls_key).expanduser().absolute()
        return cls(token, tls, own, is_mutual, files, token_file=token_file)

    def or_default_token(self) -> Self:
        if self.token:
            return self
        return dataclasses.replace(self, token=tokens.default(), is_default_token=True)

    def with_certificates(self) -> Self:
        """For handing to other processes, which then start sooner."""
        return dataclasses.replace(self, ready_made=self._certificates) if self.is_derived else self

    @property
    def is_derived(self) -> bool:
        """Whether its certificates come from the token."""
        return self.tls and not self.own

    @property
    def proof(self) -> bytes:
        """What a call carries in the token's place. The token's certificates cannot be made from
        it, so a server that only a user's authority or tls=False vouches for does not get them.
        """
        return hmac.digest(self.token.encode(), b"afield call", "sha256") if self.token else b""

    @property
    def refusal(self) -> str:
        """What a daemon with another token has done."""
        if self.token_file:
            return f"refused the token in {self.token_file}. Put the cluster's there."
        if not self.is_default_token:
            return "refused the token. Give the cluster's in its place, as token= or AFIELD_TOKEN."
        return (
            f"needs a token: it refused the token that afield made for you, in "
            f"{tokens.default_path()}. Set AFIELD_TOKEN or AFIELD_TOKEN_FILE to the cluster's."
        )

    def uses_tls(self, address: Address) -> bool:
        """A Unix socket is on no network, and its folder keeps other users out."""
        return self.tls and not address.is_socket

    def open_channel(self, address: Address, options: list[tuple[str, Any]], api: Any) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        # A subclass may print as something else.
        target = str(address) if address.is_socket else f"dns:///{Address(*address)}"
        if not self.uses_tls(address):
            return api.insecure_channel(target, options)
        if self.is_derived:
            options = [*options, ("grpc.default_authority", MEMBER_NAME)]
        held = self._certificates
        credentials = grpc.ssl_channel_credentials(held.ca, held.key, held.cert)
        return api.secure_channel(target, credentials, options)

    def add_port(self, server: grpc.Server | grpc.aio.Server, address: Address) -> int:
        if not self.uses_tls(address):
            return server.add_insecure_port(str(address))
        held = self._certificates
        assert held.key and held.cert
        credentials = grpc.ssl_server_credentials(
            [(held.key, held.cert)], held.ca, self.is_mutual or self.is_derived
        )
        return server.add_secure_port(str(address), credentials)

    @property
    def _certificates(self) -> Certificates:
        if held := self.own or self.ready_made:
            return held
        from afield_proto.endpoint import certificates

        assert self.token
        return certificates.from_token(self.token)


def _read(what: str, path: FilePath | None) -> bytes | None:
    if not path:
        return None
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(2**22).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ValueError(f"cannot read the {what} file {path}: {error.strerror}") from None
