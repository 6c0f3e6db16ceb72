import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.script

EXAMPLE = Path(__file__).parents[2] / "examples" / "scikit_learn.py"


def test_the_example_is_as_accurate_on_a_worker_as_with_numpy(daemons):
    example = daemons.start([sys.executable, EXAMPLE])
    assert example.wait(100) == 0, example.log
    local, remote = (example.expect(rf"with {xp}: +(\S+)")[1] for xp in ("NumPy", "afield"))
    assert remote == local
    assert float(remote) > 0.9
