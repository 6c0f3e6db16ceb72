import contextlib
import importlib
import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from routes import is_on_socket


@pytest.mark.script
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
    verdicts = {row["verdict"] for name, row in results["targets"].items() if "peer" in name}
    assert verdicts == {"not measured"} and "Must reach" in compare.log


@pytest.mark.script
@pytest.mark.parametrize("route", ["direct", "relayed"])
@pytest.mark.parametrize("security", ["tls", "plain"])
def test_each_route_over_grpc_is_what_its_name_says(benchmarks, monkeypatch, route, security):
    for switch in benchmarks("catalogue").SYSTEMS[f"afield-{route}-{security}"].switches:
        monkeypatch.setenv(switch, "1")
    with contextlib.closing(benchmarks("systems.afield_cluster").System()) as system:
        x = system.put(np.ones(3), 0).wait()
        taken = system.context._session.route
        assert not is_on_socket(x.device) and not x.device._stream.sharing.can_lend
        assert taken.direct == (route == "direct")
        assert taken.access.uses_tls(taken.address) == (security == "tls")


@pytest.mark.script
def test_the_round_trip_is_held_against_each_kind_of_echo(daemons, pytestconfig):
    script = pytestconfig.rootpath / "benchmarks/echo.py"
    echo = daemons.start([sys.executable, script], env={"BENCH_SCALE": "0.01"})
    assert echo.wait() == 0
    rows = [line.split("|")[2:-1] for line in echo.log.splitlines() if "the echo" in line]
    assert len(rows) == 3
    for *_, ratio, low, high in rows:
        assert 0 < float(low) <= float(ratio) <= float(high)


@pytest.mark.script
@pytest.mark.parametrize(
    ("flags", "count"),
    [(["--sizes", "small"], 23), (["--sizes", "large", "--kernels", "jacobi_2d", "mandelbrot"], 2)],
)
def test_whole_programs_agree_with_numpy_and_state_ratios(daemons, pytestconfig, flags, count):
    script = pytestconfig.rootpath / "benchmarks/programs.py"
    programs = daemons.start([sys.executable, script, "--rounds", 1, "--settle", 0, *flags])
    assert programs.wait() == 0
    rows = [line.replace(",", "").split("|")[2:-1] for line in programs.log.splitlines()]
    figures = [[float(cell) for cell in row] for row in [r for r in rows if len(r) == 4][2:]]
    assert len(figures) == count
    for local_ms, remote_ms, ratio, _ in figures:
        assert ratio == pytest.approx(remote_ms / local_ms, rel=0.02)
    assert "geometric mean" in programs.log and "the worst" in programs.log


MEDIANS = {
    "chain_us_per_op": {
        "afield": 2.5,
        "afield-direct-tls": 4,
        "afield-relayed-tls": 5,
        "monarch": 50,
        "dask": 6000,
        "numpy": 0.5,
    },
    "roundtrip_us": {"afield": 60, "afield-direct-tls": 160, "torch": 200},
    "put_gb_s": {
        "afield": 9,
        "afield-direct-plain": 1,
        "ray": 10,
        "torch-tcp": 2,
        "grpc-direct": 1,
    },
    "start_s": {"afield": 1.2, "monarch": 1},
    "peak_mib six_ops 1st other": {"afield": 244},
}


@pytest.fixture
def benchmarks(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    return importlib.import_module


def test_a_target_is_held_against_the_best_rival_in_the_direction_of_its_unit(benchmarks):
    rows = benchmarks("targets").verdicts(MEDIANS, scale=1).values()
    assert [list(row.values()) for row in rows if row["measured"]] == [
        ["torch", "3.33x the speed", "at least 4", "MISSED"],
        ["torch", "1.25x the speed", "at least 1", "met"],
        ["monarch", "20.0x the speed", "at least 20", "met"],
        ["monarch", "12.5x the speed", "at least 15", "MISSED"],
        ["monarch", "10.0x the speed", "", ""],
        ["ray", "0.900x the speed", "at least 1", "MISSED"],
        ["grpc-direct", "1.00x the speed", "at least 0.85", "met"],
        ["torch-tcp", "0.500x the speed", "", ""],
        ["monarch", "1.20x the time", "at most 2", "met"],
        ["the result", "2.00x the size", "at most 1.5", "MISSED"],
    ]


def test_the_chart_has_each_figure_and_is_the_same_each_time(benchmarks, tmp_path):
    figures, first, second = tmp_path / "figures.json", tmp_path / "1.svg", tmp_path / "2.svg"
    figures.write_text(json.dumps({"setting": "3 rounds, Linux", "medians": MEDIANS}))
    for chart in (first, second):
        benchmarks("chart").main([str(figures), str(chart)])
    assert first.read_bytes() == second.read_bytes()
    texts = {each.text for each in ElementTree.parse(first).iterfind(".//{*}text")}
    assert {"Dask", "6,000", "0.500", "An op in a chain, µs (lower is better)"} <= texts
    assert "Put over TCP, GB/s (higher is better)" in texts
    assert not any("training" in text for text in texts)


@pytest.mark.parametrize("content", ["", "[]", '{"medians": {}}'])
def test_a_file_without_figures_gives_no_chart(benchmarks, tmp_path, capsys, content):
    (figures := tmp_path / "figures.json").write_text(content)
    with pytest.raises(SystemExit):
        benchmarks("chart").main([str(figures), str(tmp_path / "chart.svg")])
    assert "compare.py --json" in capsys.readouterr().err and not (tmp_path / "chart.svg").exists()


@pytest.mark.script
def test_small_statements_agree_with_numpy_and_state_ratios(daemons, pytestconfig):
    script = pytestconfig.rootpath / "benchmarks/statements.py"
    flags = ["--rounds", 1, "--steps", 100, "--lengths", 100]
    statements = daemons.start([sys.executable, script, *flags])
    assert statements.wait() == 0
    lines = statements.log.replace(",", "").splitlines()
    rows = [line.split("|")[2:-1] for line in lines if "= " in line]
    assert len(rows) == 14
    for ours, theirs, ratio in rows:
        assert float(ratio) == pytest.approx(float(ours) / float(theirs), rel=0.02)


def test_a_traced_step_is_held_against_numpy_and_an_eager_one_against_monarch(benchmarks):
    training = benchmarks("training")
    medians = {training.EAGER: 500, training.TRACED: 80, training.NUMPY: 50}
    for monarch, verdict in [({}, "not measured"), ({training.MONARCH: 2000}, "met")]:
        rows = training.verdicts(medians | monarch).values()
        assert [row["verdict"] for row in rows] == ["MISSED", verdict]
