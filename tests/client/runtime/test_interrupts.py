import asyncio
import contextlib
import contextvars
import itertools
import os
import signal
import sys

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import afield as af
from afield_proto import limits
from daemons import afield
from scenes import HELD_OP
from usage import until_busy, until_idle

ENDLESS = "af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))"


def endless():
    return af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))


def test_ctrl_c_cancels_the_work_and_the_script_goes_on(daemons):
    client = daemons.script(
        f"""
        import afield as af

        ctx = af.connect()
        kept = af.arange(3)
        result = {ENDLESS}
        try:
            print("worker", ctx.workers[0].pid)
            result.item()
        except KeyboardInterrupt:
            print("after", (kept + 1).tolist(), repr(result))
        input()
        """
    )
    pid = int(client.expect(r"worker (\d+)")[1])
    until_busy(pid)
    os.killpg(client.pid, signal.SIGINT)
    client.expect(r"after \[1, 2, 3\] .*CancelledError: .*Ctrl-C")
    assert until_idle(pid) < 1


STEP = f"""{HELD_OP}
    def interrupt(*_):
        go.touch()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    af.connect()
    weights = af.zeros(2) - one()
    rest = {ENDLESS}
    try:
        rest.wait()
    except KeyboardInterrupt:
        print("weights", weights.tolist(), rest)
"""


def test_ctrl_c_lets_the_queued_step_finish_and_cancels_the_rest(daemons, tmp_path):
    client = daemons.script(STEP, tmp_path / "go")
    client.expect("computing")
    client.send_signal(signal.SIGINT)
    client.expect(r"weights \[-1.0, -1.0\] <CancelledError")


def test_dropping_an_array_that_was_read_runs_no_python_that_could_swallow_ctrl_c(ctx):
    for nbytes in (limits.ADOPTED_BYTES // 2, limits.ADOPTED_BYTES):
        array, called = af.ones(nbytes, dtype=af.uint8).numpy(), []
        sys.setprofile(lambda _, event, __, called=called: called.append(event))
        del array
        sys.setprofile(None)
        assert "call" not in called


def is_interrupted_at(point, work, *arguments):
    """Python handles a signal as a function begins, and as one in C returns."""
    points = itertools.count()

    def interrupt(_, event, __):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(interrupt)
            contextvars.copy_context().run(work, *arguments)
        finally:
            sys.setprofile(None)
    return next(points) > point


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("length", [2, limits.INLINE_BYTES], ids=["inline", "bulk"])
def test_an_interrupt_at_any_point_leaves_the_manager_and_its_stream_usable(ctx, daemons, length):
    own = daemons.connect(ctx.address)

    def work(manager):
        with manager:
            there = af.asarray(np.ones(length)).to_device(own.devices[1])
            there[0] = 5
            assert (there + 1).numpy()[:2].tolist() == [6, 2]

    work(af.CancellationManager())
    point = 0
    while is_interrupted_at(point, work, manager := af.CancellationManager()):
        work(af.CancellationManager() if manager.is_cancelled else manager)
        point += 1
    assert point > 100
    assert own.stats().live_tensors == 0


@pytest.mark.script
def test_interrupts_at_random_moments_leave_the_stream_intact(daemons):
    client = daemons.script(
        """
        import contextvars, random, signal, sys
        import numpy as np
        import afield as af

        sys.unraisablehook = lambda unraisable: None
        ctx = af.connect(workers=2)
        rng, large = random.Random(5), np.ones(100_000)
        is_armed = False

        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt

        def work():
            x = af.asarray([1.0, 2.0])
            for _ in range(40):
                x = x * 1.0 + 0
            there = x.to_device(ctx.devices[1])
            there[0] = 1
            u, s, v = af.linalg.svd(af.eye(2))
            with af.CancellationManager(parent=ctx):
                assert (there + af.asarray(large)[:2]).tolist() == [2, 3]
            assert x[x > 1].tolist() == [2]

        work()
        signal.signal(signal.SIGALRM, interrupt)
        landed = 0
        while landed < 400:
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 6e-3))
                contextvars.copy_context().run(work)
                is_armed = False
            except KeyboardInterrupt:
                is_armed = False
                landed += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        work()
        ctx.sync()
        print("live", ctx.stats().live_tensors)
        """
    )
    assert client.wait(100) == 0, client.log
    assert client.log == "live 0\n"


@pytest.mark.script
def test_an_interrupt_in_an_ipython_kernel_leaves_the_context_usable(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, kernel = start_new_kernel(cwd=str(tmp_path))

    def run(code):
        seen = []
        kernel.execute_interactive(code, timeout=60, output_hook=seen.append)
        return "".join(message["content"].get("text", "") for message in seen)

    try:
        pid = int(run("import afield as af; x = af.connect().workers[0].pid; print(x)"))
        run("kept = af.arange(3)")
        until_idle(pid)
        kernel.execute(f"{ENDLESS}.item()")
        until_busy(pid, 0.6)
        manager.interrupt_kernel()
        assert kernel.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert until_idle(pid) < 1
        assert run("print(kept + 1)") == "[1 2 3]\n"
        assert run("af.py_function(lambda: print('from afar'))()") == "from afar\n"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()


def test_afield_cancel_stops_a_clients_work_and_the_client_goes_on(daemons):
    cluster = daemons.up()
    ctx = daemons.connect(cluster.address)
    for typed in (ctx.id, int(ctx.id), f" 0X{ctx.id:X} "):
        kept, result = af.arange(3).wait(), endless()
        until_busy(ctx.workers[0].pid, 0.1)
        done = afield("cancel", typed, "--address", cluster.address, "--reason", "my turn")
        assert done.returncode == 0, done.stderr
        with pytest.raises(af.CancelledError, match=r"afield cancel.*my turn"):
            result.item()
        assert (kept + 1).tolist() == [1, 2, 3]
    assert (
        "no context 'beef' is open" in afield("cancel", "beef", "--address", cluster.address).stderr
    )


def test_awaiting_leaves_the_loop_free(ctx, tmp_path):
    go = tmp_path / "go"

    def patient():
        while not go.exists():
            pass
        return 5

    async def release():
        await asyncio.sleep(0)
        go.touch()

    async def main():
        x = af.py_function(patient, shape=(), dtype="int64")()
        return await asyncio.gather(x, x + 1, release())

    first, second, _ = asyncio.run(main())
    assert (first.item(), second.item()) == (5, 6)


def test_awaiting_raises_the_failure_or_the_managers_reason(ctx):
    async def main():
        with pytest.raises(IndexError):
            await af.arange(2)[af.asarray([5])]
        with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.05):
            await endless()

    asyncio.run(main())


@pytest.mark.parametrize("device", [0, 1])
def test_cancelling_a_task_cancels_what_it_awaited_and_nothing_else(ctx, device):
    async def main():
        awaited = endless().to_device(ctx.devices[device]) * 2
        unrelated = af.arange(3) + 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(awaited, 0.1)
        return awaited, await unrelated

    awaited, unrelated = asyncio.run(main())
    assert unrelated.tolist() == [1, 2, 3]
    with pytest.raises(af.CancelledError, match="task"):
        awaited.wait()
    assert until_idle(ctx.workers[0].pid) < 1


def test_a_kernel_stops_although_its_task_was_cancelled_in_the_middle_of_a_long_step(monkeypatch):
    monkeypatch.setenv("AFIELD_KERNEL_STEP", "300ms")

    async def give_up_on(tensor):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tensor, 0.01)

    with af.connect() as own:
        x = af.ones((3000, 3000), af.int64).wait()
        product = x @ x
        until_busy(own.workers[0].pid, 0.1)
        asyncio.run(give_up_on(product))
        assert until_idle(own.workers[0].pid) < 10
