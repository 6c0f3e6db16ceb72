import json
import sys


def test_the_comparison_runs_every_workload_and_states_ratios(daemons, pytestconfig, tmp_path):
    script, path = pytestconfig.rootpath / "benchmarks/compare.py", tmp_path / "figures.json"
    flags = ["--systems", "afield", "numpy", "--rounds", 1, "--scale", 0.005, "--json", path]
    compare = daemons.start([sys.executable, script, *flags])
    assert compare.wait() == 0
    results = json.loads(path.read_text())
    figures, ratios = results["medians"], results["ratios"]["local NumPy"]
    assert len(ratios) == 8 and "peak_mib put client" in figures
    rate, time = figures["put_gb_s"], figures["roundtrip_us"]
    assert ratios["put_gb_s"]["afield"]["speedup"] == rate["afield"] / rate["numpy"]
    assert ratios["roundtrip_us"]["afield"]["speedup"] == time["numpy"] / time["afield"]
    assert "Speed over local NumPy" in compare.log
