import re
import sys

import pytest

from daemons import is_running


@pytest.mark.script
def test_the_demo_trains_cancels_keeps_its_weights_and_leaves_no_process(daemons, pytestconfig):
    demo = daemons.start([sys.executable, pytestconfig.rootpath / "examples/digits.py"])
    assert demo.wait() == 0
    before, after = re.findall(r"ccuracy.*: ([\d.]+)%", demo.log)
    assert float(before) >= 95 and after == before
    assert "Cancelled: both workers" in demo.log and "raises CancelledError" in demo.log
    workers = re.findall(r"process (\d+)", demo.log)
    assert len(workers) == 2 and not any(is_running(int(pid)) for pid in workers)
