"""How a service manager stops a daemon."""

import ctypes
import signal
import sys

import psutil
import pytest

from daemons import free_address


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can signal another's thread")
def test_a_worker_stops_whichever_of_its_threads_takes_the_signal(daemons):
    worker = daemons.worker(free_address(), "alone")
    worker.expect("waiting to join")
    process = psutil.Process(worker.pid)
    oldest_other = min(thread.id for thread in process.threads() if thread.id > worker.pid)
    assert ctypes.CDLL(None).tgkill(worker.pid, oldest_other, signal.SIGTERM) == 0
    assert worker.wait(30) == 0
