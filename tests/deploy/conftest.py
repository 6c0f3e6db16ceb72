import pytest

from afield_proto import warm
from afield_service.launch import warm as warm_cluster


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A folder of its own for the warm cluster, which is ended after the test."""
    monkeypatch.setenv("AFIELD_STATE_DIR", str(tmp_path / "state"))
    yield warm.folder()
    warm_cluster.stop()
