"""The first Ctrl-C cancels only work that the program's tensors can do without."""

import signal

import numpy as np
import pytest

import afield as af
from afield._dispatch import planning
from afield._runtime import interrupts
from scenes import HELD_OP
from usage import until_busy, until_idle


def endless():
    return af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))


def descend(w):
    return w - endless()


def update_in_place(held):
    endless()
    held += 1
    return held


def write_through_a_view(held):
    held[1:][0] = endless()
    return held


def assign(held):
    return af.Variable(held).assign_add(endless())


def call_a_step(held):
    variable = af.Variable(held)
    af.function(lambda x: variable.assign_add(x).value)(endless())
    return variable


def rebind_once(held):
    w = held * 2
    w = descend(w)
    return w


def rebind_by_another_name(held):
    w = (held * 2).wait()
    new = af.concat([descend(w), held])
    w = new
    return w


def rebind_in_the_next_statement(held):
    w = held * 2
    new = descend(w)
    w = new
    return w


def rebind_an_item(held):
    weights, key = {"w": held * 2}, "w"
    weights[key] = descend(weights[key])
    return weights


def delete_the_input(held):
    x = af.asarray(np.ones(3))
    y = descend(x)
    del x
    return y


def fill_another_container(held):
    inputs, outputs = [held], [None]
    outputs[0] = descend(inputs[0] * 2)
    return outputs


def loop_by_another_name(held):
    w = held
    for _ in range(3):
        new = descend(w)
        w = new
    return w


def replace_after_the_last_use(held):
    w = (held * 2).wait()
    new = descend(w * 2)
    w = new
    return w


def rebind_on_two_workers(held):
    w, there = held, held.device._session.workers.live[1].worker.devices[0]
    for _ in range(3):
        w = w - descend(w.to_device(there)).to_device(held.device)
    return w


def use_locals(held):
    scaled = held * 2
    shifted = descend(scaled)
    return shifted + 1


def follow_a_finished_write(held):
    held[0] = 1
    return descend(held)


def write_to_scratch(held):
    scratch = descend(held)
    scratch += 1
    return scratch.sum()


def repeat_without_carrying(held):
    return [descend(held * 2) for _ in range(3)][-1]


NEEDED = [
    update_in_place,
    write_through_a_view,
    assign,
    call_a_step,
    rebind_once,
    rebind_by_another_name,
    rebind_in_the_next_statement,
    rebind_an_item,
    delete_the_input,
    loop_by_another_name,
    replace_after_the_last_use,
    rebind_on_two_workers,
]
NEEDLESS = [
    lambda held: endless(),
    lambda held: descend(af.asarray(np.ones(3)) * held * held),
    lambda held: descend(af.py_function(np.copy, shape=3, dtype=float)(held * 2)),
    descend,
    use_locals,
    fill_another_container,
    follow_a_finished_write,
    write_to_scratch,
    repeat_without_carrying,
]


@pytest.mark.parametrize("issue", NEEDED + NEEDLESS)
def test_what_the_first_ctrl_c_spares(ctx, capsys, monkeypatch, issue):
    monkeypatch.setattr(interrupts, "_GRACE_S", 0)
    # A plan remembers the callers that it was made for.
    planning.forget_all()
    held = af.zeros(3).wait()
    result, root = issue(held), ctx._session.scopes.root
    until_busy(ctx.workers[0].pid, 0.05)
    try:
        ctx._session.interrupts.interrupt()
        is_spared = root.reason is None
    finally:
        ctx._session.interrupts.interrupt()
    assert is_spared == (issue in NEEDED) == ("still queued" in capsys.readouterr().err)
    assert root.reason is not None
    del result


LOOP = f"""{HELD_OP}
    ctx = af.connect()
    u, w, step = af.zeros(2), af.zeros(2), one()
    for _ in range(100):
        u += step
        w = w - step
    for _ in range(2):
        try:
            print("waiting", ctx.workers[0].pid)
            ctx.sync()
        except KeyboardInterrupt:
            print("interrupted")
            input()
    print("w", w)
    try:
        u.wait()
    except af.CancelledError as error:
        print(error)
    print("u", u)
"""


def test_one_ctrl_c_in_a_loop_loses_nothing(daemons, tmp_path):
    script = daemons.script(LOOP, tmp_path / "go")
    script.expect("(?s)(?=.*computing)(?=.*waiting)")
    script.send_signal(signal.SIGINT)
    script.expect(r"20\d op\(s\) are still.* later wait.*afield cancel \w{16}.*\ninterrupted")
    (tmp_path / "go").touch()
    script.tell()
    assert script.wait(60) == 0
    assert "w [-100. -100.]\nu [100. 100.]" in script.log


def test_ctrl_c_in_a_later_wait_cancels(daemons, tmp_path):
    script = daemons.script(LOOP.replace("time.sleep(0.001)", "pass"), tmp_path / "go")
    pid = int(script.expect(r"(?s)(?=.*computing).*waiting (\d+)")[1])
    script.send_signal(signal.SIGINT)
    script.expect("interrupted")
    script.tell()
    script.expect("(?s)waiting.*waiting")
    until_busy(pid, 0.1)
    script.send_signal(signal.SIGINT)
    script.expect("(?s)interrupted.*interrupted")
    until_idle(pid)
    script.tell()
    assert script.wait(60) == 0
    script.expect(r"(?s)w <CancelledError.*100 writes were skipped.*u \[0. 0.\]")
