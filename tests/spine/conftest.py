import pytest

import afield as af
from daemons import Daemons


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """`afield up` with two workers, for tests that do it no harm."""
    with Daemons(tmp_path_factory.mktemp("cluster")) as started:
        yield started.up(workers=2)


@pytest.fixture
def client(cluster):
    """A new context on that cluster, with no tensors and no failures."""
    with af.connect(cluster.address, workers=2) as context:
        yield context


@pytest.fixture(params=["relayed", "direct"])
def routed(request, cluster):
    """The same, once by each route."""
    with af.connect(cluster.address, workers=2, direct=request.param == "direct") as context:
        yield context
