"""Tells whether this operating system can run a cluster, which needs POSIX, or only a client."""

import os

from afield_core.errors import ClusterUnreachableError

IS_POSIX = hasattr(os, "fork")


def require_posix(what: str) -> None:
    if not IS_POSIX:
        raise ClusterUnreachableError(
            f"{what} cannot run on Windows, where afield is only a client. Run `afield up` on "
            "Linux (WSL will do) or macOS, and connect to its address with its token: "
            'af.connect("HOST:PORT", token=...).'
        )
