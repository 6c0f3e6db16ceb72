import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin"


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


FIRST = """
import numpy as np
from afield.plugins import Effect, Family, Op, Spec, elementwise

def _min_plus(xp, a, b):
    return (a[:, :, None] + b[None]).min(axis=1)

def _third_smallest(xp, x, *, axis=None, keepdims=False):
    return xp.sort(x, axis=None)[2]

def _halve(xp, x):
    x /= 2

def _add_product(xp, x, a, b):
    x += a * b

def _same(x, *_, **__):
    return x

def _nothing(*_):
    return []

def _reduction(name):
    infer = lambda x, **_: Spec((), x.dtype)
    return Op(name, infer, _third_smallest, family=Family.REDUCTION, cost=1e4)

def _update(name, kernel):
    return Op(name, _nothing, kernel, Effect.UPDATE, Family.ELEMENTWISE)

OPS = [
    Op("min_plus", _same, _min_plus, family=Family.MATMUL, cost=1e5),
    *map(_reduction, ["sum", "mean", "argmax", "third"]),
    *(
        elementwise(name, lambda xp, x: x + 10, ufunc="negative")
        for name in ["negative", "read", "function", "py_function", "variable.read", "twice"]
    ),
    _update("halve", _halve),
    _update("add_product", _add_product),
    _update("add_in_place", lambda xp, x, y: xp.multiply(x, y, out=x)),
    Op("alias", _same, lambda xp, x: x[...], Effect.VIEW, Family.ELEMENTWISE),
]
"""
SECOND = """
from afield.plugins import elementwise

TWICE = elementwise("twice", lambda xp, x: x + 20)
"""


def test_a_plugin_op_runs_its_own_kernel_whatever_its_name_and_family(daemons, tmp_path):
    for name, source, entry in [("first", FIRST, "OPS"), ("second", SECOND, "TWICE")]:
        (tmp_path / f"{name}.py").write_text(source)
        (installed := tmp_path / f"{name}-1.dist-info").mkdir()
        (installed / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (installed / "entry_points.txt").write_text(f"[afield.ops]\nops = {name}:{entry}\n")
    client = daemons.script(
        """
        import dataclasses
        import numpy as np, pytest
        import afield as af, first, second
        from afield.plugins import function_of

        af.connect()
        own = {op.name: function_of(op) for op in first.OPS}
        ones = af.ones((64, 64))
        assert (own["min_plus"](ones, ones).numpy() == 2).all()
        for size in (5, 10**6):
            x = af.arange(float(size))
            for name in ("sum", "mean", "argmax", "third"):
                assert own[name](x, axis=None, keepdims=False).item() == own[name](x).item() == 2
            for name in ("negative", "read", "function", "py_function", "variable.read", "twice"):
                assert own[name](x)[1].item() == 11, name
            assert function_of(second.TWICE)(x)[1].item() == 21
            assert (-x)[1].item() == -1 and af.sum(x).item() == size * (size - 1) / 2

            x.wait()
            own["halve"](x)
            own["add_product"](x, af.full(size, 2.0), 3)
            own["alias"](x)[4] += 1
            assert x[4].item() == 9

        with af.GradientTape() as tape:
            tape.watch(x)
            y = x * 1
            own["add_in_place"](y, x)
            total = af.sum(y)
        with pytest.raises(af.GradientError):
            tape.gradient(total, x)
        with pytest.raises(ValueError, match="several plugins.*Pass the Op"):
            af.register_gradient("twice", print)
        edited = dataclasses.replace(first.OPS[0], kernel=first._halve)
        with pytest.raises(ValueError, match="not the op that its package names"):
            function_of(edited)(ones, ones)
        """,
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert client.wait(60) == 0, client.log


def test_a_worker_refuses_a_plugin_that_was_edited_after_it_loaded_that(daemons, tmp_path):
    source = "from afield_core.op import Op\nOP = Op('scale', lambda x: x, lambda xp, x: x * {})"
    (tmp_path / "scaling.py").write_text(source.format(2))
    (installed := tmp_path / "scaling-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: scaling\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[afield.ops]\nscale = scaling:OP\n")
    env = {"PYTHONPATH": str(tmp_path)}
    address = daemons.up(env=env).address
    program = """
        import sys
        import afield as af, scaling

        with af.connect(sys.argv[1]):
            print(af.plugins.function_of(scaling.OP)(af.ones(1)).tolist())
        """
    assert daemons.script(program, address, env=env).expect(r"\[2.0\]")
    (tmp_path / "scaling.py").write_text(source.format(30))
    daemons.script(program, address, env=env).expect("RuntimeError: .* was changed after")
