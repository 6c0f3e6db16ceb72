"""The TLS types and names that a process can use without importing `cryptography`."""

from dataclasses import dataclass, field

AUTHORITY_NAME = "afield token authority"
# Every member has this name, so none has to know the address at which others reach it.
MEMBER_NAME = "member.afield.invalid"


@dataclass(frozen=True)
class Certificates:
    """An authority's certificate, a process's own certificate and its key, as PEM text."""

    ca: bytes | None = field(repr=False)
    cert: bytes | None = field(repr=False)
    key: bytes | None = field(repr=False)
