import pytest

from rig import Rig


@pytest.fixture(scope="module")
def rig(module_daemons):
    """One worker, with a token and without --allow-code."""
    return Rig(module_daemons, "--log-level", "debug", workers=1)
