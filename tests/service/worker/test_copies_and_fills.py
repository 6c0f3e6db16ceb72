"""An op that mostly writes memory is priced by it, and so runs in a way that a cancel stops."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import afield as af
from afield._dispatch import planning
from afield_core.ops import table
from afield_service.config.settings import WorkerSettings
from afield_service.worker.kernels import fusion, strategy
from afield_service.worker.kernels.fused_program import program_for
from afield_service.worker.ops.crew import Crew
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv

WIDE = np.dtype(np.complex128)
SIDE = 5000
ROW = np.ones(SIDE, WIDE)
SQUARE = np.broadcast_to(ROW, (SIDE, SIDE))
# Each result takes 400 MB, but for the last two, which compute for as long as those write.
CASES = [
    ("arange", [], {"start": 0, "stop": SIDE**2, "step": 1, "dtype": WIDE}),
    ("eye", [], {"shape": SQUARE.shape, "k": 0, "dtype": WIDE}),
    ("full", [1], {"shape": SQUARE.shape, "dtype": WIDE}),
    ("tril", [ROW], {"k": 0}),
    ("concat", [SQUARE], {"axis": None}),
    ("stack", [ROW] * SIDE, {"axis": 0}),
    ("repeat", [ROW], {"repeats": SIDE, "axis": 0}),
    ("roll", [SQUARE], {"shift": (1,), "axis": (0,)}),
    ("tile", [ROW], {"repetitions": (SIDE,)}),
    ("diff", [SQUARE], {"axis": 0, "n": 1}),
    ("pad", [ROW], {"widths": ((0, SIDE**2),), "mode": "constant"}),
    ("einsum", [ROW, ROW], {"subscripts": "i,j->ij", "optimize": False}),
    ("pad", [SQUARE.real[:1000]], {"widths": ((1, 1), (1, 1)), "mode": "median"}),
    ("histogram", [ROW.real], {"bins": SIDE**2, "range": None, "density": False}),
]


def cancelled():
    raise af.CancelledError("stop")


@pytest.mark.parametrize(("name", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_large_copy_or_fill_meets_its_cancel(name, operands, attributes):
    settings = WorkerSettings()
    message = planning.infer(table()[name], operands, attributes).definition
    memory = SimpleNamespace(empty=lambda spec, order=None: np.empty(spec.shape, spec.dtype))
    env = KernelEnv(cancelled, cancelled, memory, 1, 1, settings.step_s * 1e9, 2**15, Crew())
    helpers = SimpleNamespace(run=lambda definition, operands, env: env.check())

    chosen = strategy.choose(Definition(message, settings), operands, env, helpers)

    with pytest.raises(af.CancelledError):
        chosen.run()


def test_a_costly_chain_looks_for_its_cancel_more_often_than_a_cheap_one():
    settings, x = WorkerSettings(), np.ones(2**17)
    memory = SimpleNamespace(empty=lambda spec, _: np.empty(spec.shape), reserve=lambda _: None)

    def checks(name):
        definition = Definition(planning.infer(table()[name], [x], {}).definition, settings)
        steps = [(definition.block_kernel, n + 1, (n,)) for n in range(6)]
        registers, counted = [x, *[None] * 6], []
        check = functools.partial(counted.append, None)
        env = KernelEnv(check, check, memory, 1, 1, settings.step_s * 1e9, x.size, Crew())
        program = program_for(steps, registers, x.shape, [6])
        fusion.allocate(program, registers, x.shape, env)
        fusion.run(program, registers, x.shape, 6 * definition.cost_ns, env)
        return len(counted)

    assert checks("special.riemann_zeta") > 3 * checks("negative")
