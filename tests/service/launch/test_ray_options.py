"""What is refused before Ray is reached."""

import pytest

import afield as af


@pytest.fixture(autouse=True)
def ray_is_not_installed(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError('no module named ray')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ray": " Local\n"}, af.ClusterUnreachableError, 'its extra "ray"'),
        ({"ray": "ray://127.0.0.1:10001"}, af.ClusterUnreachableError, "Run `afield up --ray"),
        ({"ray": "local", "ray_gpus": 1.5}, af.ClusterUnreachableError, "--ray-gpus: '1.5'"),
        ({"ray": True}, ValueError, 'ray is "auto"'),
        ({"ray_cpus": 2}, ValueError, "need ray="),
        ({"ray": "auto", "address": "127.0.0.1:1"}, ValueError, "leave out the address"),
    ],
)
def test_the_cause_and_the_way_out_are_named(options, error, message):
    with pytest.raises(error, match=message):
        af.connect(**options)
