"""What a process holds for TLS, and the names in the certificates that a token gives."""

from dataclasses import dataclass, field

AUTHORITY_NAME = "afield token authority"
# Every member has this name, so none has to know the address at which others reach it.
MEMBER_NAME = "member.afield.invalid"


@dataclass(frozen=True)
class Certificates:
    """PEM text."""

    ca: bytes | None = field(repr=False)
    cert: bytes | None = field(repr=False)
    key: bytes | None = field(repr=False)
