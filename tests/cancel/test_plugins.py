import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def test_a_plugin_op_runs_where_it_is_installed_and_is_named_where_it_is_not(daemons, tmp_path):
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path / "site", EXAMPLE], check=True)
    with_plugin = {"PYTHONPATH": ":".join([str(tmp_path / "site"), *sys.path[1:]])}
    coordinator = daemons.coordinator()
    daemons.worker(coordinator.address, "a", env=with_plugin)
    daemons.worker(coordinator.address, "b")
    client = daemons.script(
        """
        import sys
        import numpy as np
        import afield as af
        from afield_mandelbrot import ESCAPE_TIME, escape_time

        ctx = af.connect(sys.argv[1], workers=2)
        print(escape_time(af.asarray([0j, 1, 3]), steps=50).tolist())
        grid = np.linspace(-2, 1, 300) + 1j * np.linspace(-1, 1, 200)[:, None]
        assert (escape_time(af.asarray(grid)).numpy() == ESCAPE_TIME.kernel(np, grid)).all()
        try:
            escape_time(grid, device=ctx.devices[1]).wait()
        except NotImplementedError as error:
            print(error)
        """,
        coordinator.address,
        env=with_plugin,
    )
    assert client.wait(60) == 0, client.log
    assert "[50, 3, 1]" in client.log
    assert "lacks the plugin 'afield_mandelbrot'" in client.log


BLOCKING = """
import os, time
from afield_core.op import Op

def kernel(xp, x, *, path):
    if x[0]:
        open(path, "w").close()
        while os.path.exists(path):
            time.sleep(0.01)
    return x + 1

BLOCK = Op("blocking.block", lambda x, path: x, kernel)
"""


def test_a_small_plugin_op_that_blocks_holds_up_no_other_context(daemons, tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING)
    (installed := tmp_path / "blocking-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: blocking\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[afield.ops]\nblock = blocking:BLOCK\n")
    client = daemons.script(
        """
        import os, sys, time
        import afield as af, afield.plugins, blocking

        block, path = afield.plugins.function_of(blocking.BLOCK), sys.argv[1]
        with af.connect() as one, af.connect(one.address) as two:
            for blocks in (0, 0, 1):
                x = af.full(3, blocks, device=one.devices[0])
                x.numpy(), x.numpy()
                result = block(x, path=path)
                if not blocks:
                    result.numpy()
            while not os.path.exists(path):
                time.sleep(0.01)
            print("the other has", af.ones(2, device=two.devices[0]).wait(20).tolist())
            os.remove(path)
            print("and then", result.tolist())
        """,
        tmp_path / "blocked",
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert client.wait(60) == 0, client.log
    assert "the other has [1.0, 1.0]\nand then [2, 2, 2]" in client.log
