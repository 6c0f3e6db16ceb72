"""Connects when `afield.numpy` first makes a tensor, unless this process is to use plain NumPy."""

import sys
import threading

from afield._connect import connect
from afield._runtime import open_contexts
from afield_core import user_code

_connecting = threading.Lock()


def makes_tensors() -> bool:
    """Whether a new array is to be a tensor. If so, a context is open afterwards."""
    if connect.is_forked():
        return False
    if open_contexts.opened:
        return True
    processes = sys.modules.get("multiprocessing")
    # Each process of a pool would start a cluster of its own.
    is_child = processes and processes.current_process().name != "MainProcess"
    if is_child or user_code.is_cancelled:
        return False
    with _connecting:
        if not open_contexts.opened:
            connect.connect()
    return True
