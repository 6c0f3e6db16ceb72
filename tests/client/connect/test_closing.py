"""What a context's end raises, and what it waits for."""

import os
import signal
import sys

import pytest

import afield as af
from daemons import until
from scenes import failing, minutes_of_work


def test_close_and_the_end_of_a_block_raise_a_failure_that_nobody_has_seen(client, cluster):
    failing()
    with pytest.raises(IndexError, match="out of bounds"):
        client.close()
    client.close()
    with pytest.raises(IndexError), af.connect(cluster.address):
        failing()
    with pytest.raises(IndexError), af.connect(cluster.address):
        failing()
        sys.exit(0)


def test_an_exception_on_its_way_is_not_replaced(cluster):
    with pytest.warns(RuntimeWarning, match="IndexError") as caught:
        with pytest.raises(KeyError), af.connect(cluster.address):
            failing()
            raise KeyError
        with pytest.raises(KeyError):
            context = af.connect(cluster.address)
            try:
                failing()
                raise KeyError
            finally:
                context.close()
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_an_exception_that_was_caught_hides_no_failure(client):
    with pytest.raises(IndexError):
        try:
            failing()
            raise KeyError
        except KeyError:
            client.close()


def test_a_lost_worker_is_a_failure_only_if_an_op_was_lost_with_it(daemons):
    address = daemons.up(workers=2).address
    idle, busy = (af.connect(address, workers=2) for _ in range(2))
    af.ones(3, device=idle.devices[1]).wait()
    minutes_of_work(busy.devices[1])
    os.kill(idle.workers[1].pid, signal.SIGKILL)
    until(lambda: len(idle.workers) == len(busy.workers) == 1)
    idle.close()
    with pytest.raises(af.WorkerLostError):
        busy.close()


def test_a_script_that_ends_with_a_failure_exits_non_zero_and_loses_no_output(
    cluster, daemons, tmp_path
):
    script = daemons.script(
        """
        import atexit, sys
        atexit.register(print, "the script's own handler")
        import afield as af

        af.connect(sys.argv[1])
        unclosed = open(sys.argv[2], "w")
        unclosed.write("buffered")
        af.zeros(3)[af.asarray([99])]
        """,
        cluster.address,
        tmp_path / "out",
    )
    assert script.wait(60) == 120
    assert "IndexError: index 99" in script.log and "own handler" in script.log
    assert (tmp_path / "out").read_text() == "buffered"


ASSIGNING = """
    import contextlib, multiprocessing, sys
    import afield as af

    def assign(name, rows):
        context = af.connect(sys.argv[1])
        total = af.Variable(0, name, "closing")
        af.sum(af.broadcast_to(af.ones(10**5), (rows, 10**5)))
        for _ in range(20):
            total.assign_add(1)
        return context

    def fail():
        af.connect(sys.argv[1])
        af.zeros(3)[af.asarray([99])]

    def run(method, target, *args):
        child = multiprocessing.get_context(method).Process(target=target, args=args)
        child.start()
        child.join()
        return child.exitcode

    def task(name):
        assign(name, 10**4)

    def pool():
        with multiprocessing.get_context("fork").Pool(1) as workers:
            workers.map(task, ["pool"])

    def catch():
        context = assign("caught", 10**4)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            context.close()

    def catch_and_go_on():
        context = assign("nested", 10**4)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with contextlib.nullcontext():
                context.close()
            print("closed")
        print("going on")

    def catch_and_exit():
        context = assign("exit", 10**4)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            context.close()
            while True:
                sys.exit()

    def leave_a_block():
        with assign("block", 10**7):
            raise KeyboardInterrupt

    def close_finally():
        context = assign("finally", 10**7)
        try:
            raise KeyboardInterrupt
        finally:
            context.close()

    def never_close():
        assign("open", 10**7)
        raise KeyboardInterrupt

    if __name__ == "__main__":
        print("gives", eval(sys.argv[2]))
"""


def total_of(name):
    variable = af.Variable(0, name, "closing")
    total = int(variable)
    variable.delete()
    return total


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("caught", "catch()"),
        ("nested", "catch_and_go_on()"),
        ("exit", "catch_and_exit()"),
        ("pool", "pool()"),
        ("fork", "run('fork', assign, 'fork', 10**4)"),
        ("spawn", "run('spawn', assign, 'spawn', 10**4)"),
    ],
)
def test_queued_assignments_to_shared_variables_are_waited_for(client, daemons, name, call):
    script = daemons.script(ASSIGNING, client.address, call)
    assert script.wait(100) == 0, script.log
    assert total_of(name) == 20


def test_a_child_that_ends_with_a_failure_exits_non_zero(cluster, daemons):
    script = daemons.script(ASSIGNING, cluster.address, "run('fork', fail)")
    assert script.wait(60) == 0
    assert "IndexError" in script.log and "gives 1" in script.log


@pytest.mark.parametrize(
    ("name", "call"),
    [("block", "leave_a_block()"), ("finally", "close_finally()"), ("open", "never_close()")],
)
def test_an_uncaught_ctrl_c_stops_the_work_and_counts_what_it_drops(client, daemons, name, call):
    script = daemons.script(ASSIGNING, client.address, call)
    assert script.wait(60) == -signal.SIGINT
    assert "dropped 20 queued assignment(s)" in script.log
    assert "ContextLostError" not in script.log
    assert total_of(name) == 0
