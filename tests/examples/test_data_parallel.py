import json
import re
import sys

import pytest

pytestmark = pytest.mark.script


def test_the_example_trains_to_the_weights_of_one_worker(daemons, pytestconfig):
    script = pytestconfig.rootpath / "examples/data_parallel.py"
    # 1,797 rows make uneven shards.
    example = daemons.start([sys.executable, script, "--workers", 2, "--steps", 60])
    assert example.wait() == 0
    assert float(re.search(r"on 2 workers: ([\d.]+)%", example.log)[1]) > 90
    assert "identical: True" in example.log
    assert float(re.search(r"one worker: (\S+)", example.log)[1]) < 1e-12


def test_the_benchmark_times_both_sides(daemons, pytestconfig, tmp_path):
    script, path = pytestconfig.rootpath / "benchmarks/scaling.py", tmp_path / "figures.json"
    flags = ["--workloads", "data_parallel", "--rounds", 1, "--scale", 0.002, "--json", path]
    benchmark = daemons.start([sys.executable, script, *flags])
    assert benchmark.wait() == 0
    assert list(json.loads(path.read_text())["data_parallel_step_ms"]) == [
        "two workers",
        "one worker",
    ]
    assert "speed over one worker" in benchmark.log
