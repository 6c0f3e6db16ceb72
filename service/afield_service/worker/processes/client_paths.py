"""Gives a helper process the client's folder and import path, where it is on the client's host."""

import contextlib
import functools
import os
import sys
import tempfile

from afield_proto.encoding import own_code
from afield_proto.encoding.own_code import Folder


def adopt(client: Folder, client_path: list[str]) -> None:
    home, own_path = _as_started()
    if _enter(client):
        # Another environment's installed packages may not work with this one's.
        shared = [x for x in client_path if x in own_path or not own_code.is_installed(x or ".")]
        sys.path[:] = dict.fromkeys([*shared, *own_path])
    else:
        sys.path[:] = own_path
        try:
            os.chdir((home if client.boot else client).path or "")
        except OSError:
            _enter_nowhere()
    # A finder for a relative entry remembers the folder that it first saw.
    for entry in sys.path:
        if not os.path.isabs(entry):
            sys.path_importer_cache.pop(entry, None)


@functools.cache
def _as_started() -> tuple[Folder, list[str]]:
    return Folder.current(), list(sys.path)


def _enter(client: Folder) -> bool:
    boot, mounts = own_code.this_host()
    if client.boot != boot:
        return False
    if client.mounts != mounts:
        # In a container, the path may name another folder.
        with contextlib.suppress(OSError):
            if client.path and own_code.identity_of(client.path) == client.identity:
                os.chdir(client.path)
                return True
        return False
    try:
        os.chdir(client.path or "")
    except PermissionError:
        return False
    except OSError:
        _enter_nowhere()
    return True


def _enter_nowhere() -> None:
    """The folder has been deleted. A relative path must fail, and not lead into another one."""
    with tempfile.TemporaryDirectory(prefix="afield-") as folder:
        os.chdir(folder)
