"""Parses and prints an `ssh://` address."""

import re
from typing import NamedTuple

# Neither part may pass for an option, or mean anything to the shell that runs a ProxyCommand.
_ADDRESS = re.compile(
    r"(?i:ssh)://(?:(?P<user>\w[\w.@+\\-]*)@)?"
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%\w+)?)\]|(?P<host>\w[\w.+-]*))(?::(?P<port>[0-9]{1,5}))?/?"
)
# A host that is named ssh has a port after the colon.
_MEANT = re.compile(r"(?i:ssh)(:/|\s)")


def is_ssh(text: object) -> bool:
    return isinstance(text, str) and bool(_MEANT.match(text.strip()))


class SshAddress(NamedTuple):
    """A machine as `ssh` is told of it. What is left out comes from the user's SSH settings."""

    user: str | None
    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "SshAddress":
        match = _ADDRESS.fullmatch(text.strip())
        if not match or not 0 < int(match["port"] or 22) < 2**16:
            shown = re.sub(r"(//[^/:@]*:).*@", r"\1...@", text)
            raise ValueError(
                f"{shown!r:.200} is not an SSH address. Write ssh://HOST or ssh://USER@HOST:PORT, "
                "with no password or path, and no space, quote or leading dash in the user or the "
                "host. For anything more, give the host an alias in ~/.ssh/config."
            )
        port = int(match["port"]) if match["port"] else None
        return cls(match["user"], match["v6"] or match["host"], port)

    @property
    def arguments(self) -> list[str]:
        port = ["-p", str(self.port)] if self.port else []
        return [*port, *(["-l", self.user] if self.user else []), "--", self.host]

    @property
    def by_hand(self) -> str:
        """What its user would type after `ssh`."""
        return (f"-p {self.port} " if self.port else "") + self._login + self.host

    @property
    def _login(self) -> str:
        return f"{self.user}@" if self.user else ""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ssh://{self._login}{host}" + (f":{self.port}" if self.port else "")
