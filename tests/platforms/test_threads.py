"""How `threads`, the user's variables and a worker's share of the cores rank."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

import afield as af
from afield_proto.v1.cluster_pb2 import Empty
from afield_service.worker.state import cores
from daemons import until

CORES = len(cores._allowed())
pytestmark = pytest.mark.skipif(
    CORES < 2 or "openblas" not in np.show_config("dicts")["Build Dependencies"]["blas"]["name"],
    reason="needs two cores and OpenBLAS",
)


@pytest.fixture(autouse=True)
def no_variable_is_set(monkeypatch):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variable", "threads", "expected"),
    [
        ("OMP_NUM_THREADS", None, CORES),
        pytest.param("OPENBLAS_NUM_THREADS", None, CORES, marks=pytest.mark.script),
        pytest.param("MKL_NUM_THREADS", None, CORES // 2, marks=pytest.mark.script),
        pytest.param("OPENBLAS_NUM_THREADS", 1, 1, marks=pytest.mark.script),
    ],
)
def test_two_workers_and_their_helpers_keep_a_count_above_their_share(
    monkeypatch, variable, threads, expected
):
    def in_helper():
        # SciPy brings an OpenBLAS of its own, which a helper loads late.
        import scipy.linalg  # noqa: F401

        return np.array([pool["num_threads"] for pool in threadpoolctl.threadpool_info()])

    def reported():
        stub = context._session.interrupts._coordinator
        return [worker.threads for worker in stub.call("Status", Empty(), 30).workers]

    monkeypatch.setenv(variable, str(CORES))
    with af.connect(workers=2, threads=threads) as context:
        until(lambda: reported() == [expected] * 2)
        for device in context.devices:
            with af.device(device):
                assert set(af.py_function(in_helper)().tolist()) == {expected}


class Pool:
    """Stands in for a library's, which has started with a thread for each of 16 cores."""

    def __init__(self, internal_api):
        self.internal_api, self.num_threads = internal_api, 16

    def set_num_threads(self, count):
        self.num_threads = count

    use_threads = set_num_threads


@pytest.mark.parametrize(
    ("variables", "fixed", "expected"),
    [
        ({}, None, [4, 4, 4, 4, 4]),
        ({"OMP": "8"}, None, [8, 8, 8, 8, 8]),
        ({"OMP": " 8,2"}, None, [8, 8, 8, 8, 8]),
        ({"OMP": "1"}, None, [1, 1, 1, 1, 1]),
        ({"OMP": "1", "OPENBLAS": "8"}, None, [8, 1, 1, 1, 1]),
        ({"GOTO": "6", "MKL": "8", "BLIS": "2"}, None, [6, 8, 2, 4, 8]),
        ({"OMP": "0", "OPENBLAS": "", "MKL": "many", "BLIS": "-1"}, None, [4, 4, 4, 4, 4]),
        ({"OMP": "8", "MKL": "1"}, 3, [3, 3, 3, 3, 3]),
    ],
)
def test_each_library_follows_its_own_variables(monkeypatch, variables, fixed, expected):
    *pools, torch = map(Pool, ["openblas", "mkl", "blis", "openmp", "a device of PyTorch's"])
    controller = SimpleNamespace(lib_controllers=pools)
    monkeypatch.setattr(threadpoolctl, "ThreadpoolController", lambda: controller)
    monkeypatch.setattr(cores, "_allowed", lambda: range(16))
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_NUM_THREADS", value)
    cores.ThreadShare(fixed, [torch]).divide_among(4)
    assert [pool.num_threads for pool in (*pools, torch)] == expected
