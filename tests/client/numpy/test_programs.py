"""Whole NumPy programs print the same with the import changed, which is all that they need."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from daemons import status

PROGRAMS = sorted((Path(__file__).parents[2] / "numpy_programs").glob("*.py"))


def printed(source, folder):
    folder.mkdir()
    (folder / "program.py").write_text(source)
    # A NumPy program does not switch on SciPy's Array API mode, as these tests do.
    env = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"}
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.script
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_prints_the_same(program, tmp_path):
    source = program.read_text()
    changed = re.sub(r"(?m)^(import|from) numpy\b", r"\1 afield.numpy", source)
    changed += "\nimport afield\nassert afield.zeros(1).device._session.workers.running\n"
    assert printed(changed, tmp_path / "afield") == printed(source, tmp_path / "numpy")


FIRST_USE = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
import psutil
import afield as af
import afield.numpy as np
from afield._runtime.open_contexts import opened

def made(size):
    return type(np.ones(size) + np.random.rand(size)).__name__

if __name__ == "__main__":
    np.sqrt(2), np.mean([1, 2]), np.float32(1.5), np.random.rand(), np.s_[1:]
    assert not opened and not psutil.Process().children()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(made, range(8))) == {"Tensor"}
    (context,) = opened
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(made, [2]) == ["ndarray"]
    print("connected to", context.address, flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("has_address", [False, True])
def test_the_first_array_connects_once_and_a_pools_process_never(
    daemons, cluster, tmp_path, has_address
):
    (tmp_path / "program.py").write_text(FIRST_USE)
    env = {"AFIELD_ADDRESS": cluster.address} if has_address else {}
    program = daemons.start([sys.executable, tmp_path / "program.py"], env)
    program.expect("connected to " + (cluster.address if has_address else "unix:"))
    assert len(status(cluster.address)["contexts"]) == has_address
    program.tell()
    assert program.wait(60) == 0


def test_a_pickle_can_be_the_first_array(ctx, daemons):
    source = "import pickle, afield.numpy as np; print('sum', pickle.loads(%r).sum())"
    assert daemons.script(source % pickle.dumps(anp.ones(3))).expect("sum 3.0")


def test_inside_a_py_function_it_is_plain_numpy(ctx):
    @af.py_function
    def inside(x):
        made = anp.ones(2), anp.random.rand(2), anp.mgrid[:2, :2], anp.ndarray(2), anp.sort(x)
        return anp.array([type(each) is np.ndarray for each in made])

    assert inside(af.ones(2)).tolist() == [True] * 5


def test_a_generator_that_a_py_function_holds_moves_on(ctx):
    rng = anp.random.default_rng(0)
    draw = af.py_function(lambda: rng.random(1))
    assert draw().item() != draw().item()


def test_a_call_with_no_tensor_does_not_reach_the_worker(ctx):
    before = ctx.stats()
    assert type(anp.sqrt(2)) is np.float64 and anp.dot([1, 2], [3, 4]) == 11
    assert anp.add.reduce(range(4)) == 6 and anp.linalg.norm(np.ones(4)) == 2
    assert (ctx.stats().ops, ctx.stats().reads) == (before.ops, before.reads)


def test_the_clients_files_are_read_into_tensors(ctx, tmp_path):
    x = anp.arange(6.0).reshape(2, 3)
    anp.save(tmp_path / "x.npy", x)
    anp.savez(tmp_path / "x.npz", x=x, names=["a"])
    anp.savetxt(tmp_path / "x.csv", x, delimiter=",")
    x.tofile(tmp_path / "x.raw")
    with anp.load(tmp_path / "x.npz") as archive:
        assert type(archive["names"]) is np.ndarray
        read = [archive["x"], anp.load(tmp_path / "x.npy")]
    read += [each(tmp_path / "x.csv", delimiter=",") for each in (anp.loadtxt, anp.genfromtxt)]
    read += [anp.fromfile(tmp_path / "x.raw").reshape(2, 3)]
    assert [(type(each), each.tolist()) for each in read] == [(af.Tensor, x.tolist())] * 5
    assert type(anp.load(tmp_path / "x.npy", mmap_mode="r")) is np.memmap
    assert type(anp.loadtxt(tmp_path / "x.csv", str, delimiter=",")) is np.ndarray
