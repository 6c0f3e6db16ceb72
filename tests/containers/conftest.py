import os

import pytest

from containers.compose import Cluster, run
from daemons import free_address


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("compose"))
    try:
        cluster.make("cluster", f"CLUSTER_PORT={free_address().partition(':')[2]}")
        yield cluster
    finally:
        try:
            print(cluster.compose("logs"))
        finally:
            cluster.make("cluster-down")
            run(os.environ["ENGINE"], "rmi", "--force", cluster.env["CLUSTER_IMAGE"])
