import importlib.util
import os

import pytest

import afield as af
from afield_service import backends
from afield_service.config.settings import SettingsError, WorkerSettings, from_environment
from daemons import afield, free_address


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch", "no backend 'pytorch'.* boxes, broken, nothing, numpy, one, torch, twins"),
        ("nothing", "must list devices"),
        ("broken", r"a_module_that_is_not_installed.* 'afield-test-backends\[fast\]'"),
    ],
)
def test_a_backend_that_cannot_serve_is_refused_with_the_way_out(
    name, message, path_to_test_backends, monkeypatch
):
    monkeypatch.syspath_prepend(path_to_test_backends.split(os.pathsep)[0])
    with pytest.raises(SettingsError, match=message):
        backends.devices_of(name)


def test_a_backends_name_may_have_capitals_and_spaces():
    assert from_environment(WorkerSettings, {"--backend": " NumPy "}).backend == "numpy"


@pytest.mark.skipif(bool(importlib.util.find_spec("torch")), reason="PyTorch is installed")
def test_without_pytorch_a_worker_names_the_extra():
    done = afield("worker", "--backend", "torch", "--coordinator", free_address())
    assert done.returncode == 1
    assert "pip install 'afield[torch]'" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_running_cluster_keeps_its_own_backend(ctx):
    with pytest.raises(ValueError, match="start the workers of a running cluster with --backend"):
        af.connect(str(ctx.address), backend="torch")


@pytest.mark.skipif("AFIELD_TEST_DEVICE" not in os.environ, reason="no device is asked for")
def test_the_suite_runs_on_the_device_that_is_asked_for(ctx):
    assert [device.kind for device in ctx.devices] == [os.environ["AFIELD_TEST_DEVICE"]] * 2
