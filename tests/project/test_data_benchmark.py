import sys

import pytest


@pytest.mark.script
def test_a_read_agrees_with_the_library_and_states_its_ratio(daemons, pytestconfig, tmp_path):
    script, folder = pytestconfig.rootpath / "benchmarks/data.py", tmp_path / "files"
    folder.mkdir()
    flags = ["--workloads", "local", "--formats", "parquet", "--mib", 8, "--rounds", 1]
    benchmark = daemons.start([sys.executable, script, *flags, "--folder", folder])
    assert benchmark.wait() == 0, benchmark.log
    row = benchmark.expect(r"\| Parquet .*")[0].replace(",", "").split("|")
    ours, theirs, without_numpy, ratio, memory = (float(row[n]) for n in (2, 3, 4, 5, 7))
    assert ratio == pytest.approx(ours / theirs, rel=0.02) and without_numpy < theirs
    # Less would mean that the worker's memory was not counted.
    assert memory > 0.9
    assert not list(folder.iterdir())
