from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def as_on():
    """Gives the variables with which a process, and all that it starts, simulates a system."""
    folder = str(Path(__file__).with_name("simulated"))
    return lambda system: {"PYTHONPATH": folder, "AFIELD_TEST_SYSTEM": system}
