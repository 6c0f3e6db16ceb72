"""Makes, checks and reads the token, the secret that admits a caller to a cluster."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path
from typing import TypeAlias

from afield_core.errors import AuthenticationError

FilePath: TypeAlias = str | os.PathLike[str]
# Whoever can connect is shown a certificate, against which guesses can be tried offline.
_LEAST_CHARACTERS = 20
# The page takes it in a header, which holds about 8 KB.
_MOST_BYTES = 4096
_MAKE_ONE = 'python3 -c "import secrets; print(secrets.token_urlsafe(32))"'


class ShortTokenError(AuthenticationError, ValueError):
    """A token is too short to be any cluster's, which is both a bad value and a refusal."""


class NoHomeError(AuthenticationError):
    """There is no state folder, and so neither a default token nor a warm cluster."""


def new() -> str:
    return secrets.token_urlsafe(32)


def checked(token: str, source: str) -> str:
    """The token without the white space round it. No error quotes it."""
    token = token.strip()
    if not token.isprintable() or len(token.encode()) > _MOST_BYTES:
        raise ValueError(f"{source} must be one line of at most {_MOST_BYTES} bytes")
    if len(token) < _LEAST_CHARACTERS:
        raise ShortTokenError(
            f"{source} is too short: a cluster's token has at least {_LEAST_CHARACTERS} "
            f"characters. Make one with: {_MAKE_ONE}"
        )
    return token


def read(path: FilePath) -> str:
    source = f"the token file {path}"
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(2**20)
    except OSError as error:
        raise ValueError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text: save it as that") from None
    if not text.strip():
        raise ValueError(f"{source} is empty")
    return checked(text, source)


def state_folder() -> Path:
    """The same on every system. platformdirs would move it on macOS and on Windows."""
    folder = os.environ.get("AFIELD_STATE_DIR", "").strip() or os.path.join(
        os.environ.get("XDG_STATE_HOME") or "~/.local/state", "afield"
    )
    try:
        return Path(os.path.abspath(Path(folder).expanduser()))
    except RuntimeError:
        raise NoHomeError(
            f"afield cannot keep a token in {folder}, since this user has no home. Set "
            "AFIELD_TOKEN to the cluster's, or choose another folder with AFIELD_STATE_DIR."
        ) from None


def default_path() -> Path:
    """Hosts that share a home share this file, and so can form a cluster with no set-up."""
    return state_folder() / "token"


def default() -> str:
    """The user's own token, which is made on first use."""
    path = default_path()
    try:
        if not path.exists():
            _create(path)
        details = path.stat()
    except OSError as error:
        raise AuthenticationError(
            f"no token was given, and afield cannot keep one in {path.parent}: {error.strerror}. "
            "Set AFIELD_TOKEN to the cluster's, or choose another folder with AFIELD_STATE_DIR."
        ) from None
    if not is_private(details):
        raise AuthenticationError(
            f"{path} holds a token, and is not yours alone. Remove it to get a new one, or make it "
            "your own with mode 600."
        )
    try:
        return read(path)
    except ValueError as error:
        raise AuthenticationError(f"{error}. Or remove that file to get a new token.") from None


def is_private(details: os.stat_result) -> bool:
    # Windows has no such modes. A user's home is closed to others there.
    if not hasattr(os, "geteuid"):
        return True
    return details.st_uid == os.geteuid() and not stat.S_IMODE(details.st_mode) & 0o077


def _create(path: Path) -> None:
    """Of several processes that start at once, one wins, and none reads half a token."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            print(new(), file=file, flush=True)
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
