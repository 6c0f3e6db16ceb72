"""Says why `ssh` has ended before afield could start there, and what to do about it."""

import re

from afield_core.errors import AfieldError, AuthenticationError, ClusterUnreachableError
from afield_proto.ssh.address import SshAddress

# OpenSSH has one exit status for all of these, so they are known by its words. The first counts.
_CAUSES: list[tuple[str, type[AfieldError], str]] = [
    (
        "Could not resolve hostname",
        ClusterUnreachableError,
        "the host is unknown. Check its name, your ~/.ssh/config, and any VPN that it needs.",
    ),
    (
        "IDENTIFICATION HAS CHANGED",
        AuthenticationError,
        "its host key has changed. Ask its administrator why. If all is well, remove the old key "
        "as `ssh {login}` says.",
    ),
    (
        "Host key verification failed",
        AuthenticationError,
        "its host key is not known. Run `ssh {login}` once in a terminal, to check and accept it.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        AuthenticationError,
        "it refused your key or password. Check the user, and add your key with "
        "`ssh-copy-id {login}`, or to your agent with `ssh-add`. A password needs a terminal.",
    ),
    (
        "Connection refused",
        ClusterUnreachableError,
        "no SSH server listens there. Check the port, and that its sshd is running.",
    ),
    (
        "timed out|No route to host|Network is unreachable|not responding",
        ClusterUnreachableError,
        "it does not answer. Check that it is up, and your network or VPN.",
    ),
    (
        "stdio forwarding failed|administratively prohibited",
        ClusterUnreachableError,
        "its jump host has forwarding turned off. Ask for AllowTcpForwarding there.",
    ),
]
_SSH_FAILED = 255
_LINES_SHOWN = 8


def explain(address: SshAddress, status: int | None, printed: str) -> AfieldError:
    kind: type[AfieldError] = ClusterUnreachableError
    cause = "the connection has ended. Check that `ssh {login}` works."
    if status == _SSH_FAILED:
        known = (each[1:] for each in _CAUSES if re.search(each[0], printed))
        kind, cause = next(known, (kind, cause))
    else:
        cause = (
            "the login ended before afield could start there. A login script or a forced command "
            "may be in the way: `ssh {login} echo ok` must print ok, without asking for anything."
        )
    return kind(f"cannot reach {address}: {cause.format(login=address.by_hand)}{quoted(printed)}")


def quoted(printed: str) -> str:
    lines = [line.strip() for line in printed.splitlines() if line.strip()][-_LINES_SHOWN:]
    shown = "".join(f"\n  {as_text(line):.300}" for line in lines)
    return shown and f" It printed:{shown}"


def as_text(line: str) -> str:
    """Another machine's words must not be able to steer the terminal."""
    return line if line.isprintable() else repr(line)
