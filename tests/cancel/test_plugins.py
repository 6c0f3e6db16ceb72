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
