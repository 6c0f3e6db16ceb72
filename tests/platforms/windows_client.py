"""What a client on Windows does. It takes a cluster's address, and a folder that both can see."""

import _thread
import json
import os
import sys
import threading
import time
from os import getpid
from os.path import join
from pathlib import Path

import numpy as np
import pytest

import afield as af

address, folder = sys.argv[1], Path(sys.argv[2])

for options in ({}, {"reuse": True}, {"ray": "local"}):
    with pytest.raises(af.ClusterUnreachableError, match=r"cannot run on Windows.*af\.connect"):
        af.connect(**options)

ctx = af.connect(address)
values = np.arange(2.0**20)
with af.profile(folder / "profile.json"):
    x = af.asarray(values)
    np.testing.assert_array_equal((x + 1).numpy(), values + 1)
assert "add" in [
    x["name"] for x in json.loads((folder / "profile.json").read_text())["traceEvents"]
]

checkpoint = folder / "state.safetensors"
for step in (1, 2):
    af.save(checkpoint, {"x": x, "step": step})
with af.CheckpointReader(checkpoint), pytest.raises(PermissionError, match="Close any Checkpoint"):
    af.save(checkpoint, {"step": 3})
checkpoint.chmod(0o400)
with pytest.raises(PermissionError, match="read-only"):
    af.save(checkpoint, {"step": 4})
assert not list(folder.glob("*.partial"))
loaded = af.load(checkpoint)
assert loaded["step"] == 2 and af.all(loaded["x"] == x)
(damaged := folder / "damaged.safetensors").write_text("no checkpoint")
with pytest.raises(ValueError) as still_held:
    af.load(damaged)
af.save(damaged, {"step": 5})


@af.py_function
def on_the_worker(x, relative):
    print("from afar: \N{CHECK MARK}")
    return np.array([x[3], getpid() == os.getpid(), join("a", "b") == str(relative) == "a/b"])


assert on_the_worker(x, Path("a", "b")).tolist() == [3, 1, 1]


@af.py_function(shape=(), dtype="int64")
def endless(signal):
    with open(signal, "w"):
        time.sleep(1000)


with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.1):
    endless("/dev/null").item()


def press_ctrl_c():
    """As on Windows, this sets a flag and wakes nobody."""
    main = threading.main_thread().ident
    while (
        not (folder / "started").exists() or sys._current_frames()[main].f_code.co_name != "block"
    ):
        time.sleep(0.01)
    _thread.interrupt_main()


# A progress bar would wake the waiting thread.
af._runtime.progress.PATIENCE_S = 1000
threading.Thread(target=press_ctrl_c).start()
with pytest.raises(KeyboardInterrupt):
    endless(f"{sys.argv[2]}/started").item()
assert x[5].item() == 5
ctx.close()
print("all is well")
