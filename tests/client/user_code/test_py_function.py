import collections
import ctypes
import dataclasses
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import afield as af
from afield_core import user_code
from daemons import is_running, until

TOKEN = {"AFIELD_TOKEN": "a token that is for tests"}


def test_a_function_gets_numpy_arrays_and_gives_a_tensor(ctx):
    @af.py_function
    def describe(x, options, scale=1):
        assert type(x) is type(options["y"]) is np.ndarray
        return scale * (x + options["y"]) + len(options["text"])

    x = af.arange(3)
    assert describe(x, {"y": x * 2, "text": "ab"}, scale=10).tolist() == [2, 32, 62]


@pytest.mark.parametrize(
    "returned", [None, (), (1,), (1, 2.5, True), np.arange(10**5), np.ones((400, 300), order="F")]
)
def test_undeclared_results_keep_their_form(ctx, returned):
    got = af.py_function(lambda: returned)()
    if isinstance(returned, tuple):
        assert tuple(each.tolist() for each in got) == returned
    elif returned is None:
        assert got is None
    else:
        np.testing.assert_array_equal(got.numpy(), returned, strict=True)
        assert got.numpy().flags.f_contiguous


def test_declared_results_do_not_wait(ctx, tmp_path):
    go = tmp_path / "go"

    def patient(x):
        while not go.exists():
            time.sleep(0.005)
        return x.sum(), x * 2

    total, doubled = af.py_function(patient, shape=[(), (3,)], dtype=["float32", "int64"])(
        af.arange(3)
    )
    assert (total.dtype, doubled.shape) == (af.float32, (3,))
    go.touch()
    assert (total.item(), doubled.tolist()) == (3, [0, 2, 4])


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (np.zeros(3, int), ValueError, r"shape \(3,\), not the declared \(2,\)"),
        (np.zeros(2), TypeError, "float64, not the declared int64"),
        ((1, 2), ValueError, "2 result"),
        ("text", TypeError, "not str"),
    ],
)
def test_a_result_that_is_not_as_declared_fails(ctx, returned, error, message):
    with pytest.raises(error, match=message):
        af.py_function(lambda: returned, shape=2, dtype="int64")().numpy()


def test_a_function_is_sent_once(ctx):
    table = np.arange(10**5)
    sent = []
    for index in range(3):
        assert af.py_function(lambda i: table[i])(index).item() == index
        sent.append(ctx.stats().bytes_sent)
    assert sent[2] - sent[0] < 1000


def test_a_cancel_during_its_first_call_does_not_spoil_a_function(ctx):
    function = af.py_function(lambda: 41 + 1, shape=(), dtype="int64")
    with af.CancellationManager() as manager:
        af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))
        function()
    manager.cancel()
    assert function().item() == 42


@pytest.mark.parametrize("size", [3, 10**6])
def test_a_function_cannot_alter_its_earlier_results(ctx, size):
    @af.py_function
    def vandal(x, memory):
        for earlier in memory:
            earlier[:] = -1
        memory.append(x + 1)
        return memory[-1]

    x, memory = af.zeros(size), af.resource(f"memory {size}", list)
    first, second = vandal(x, memory), vandal(x, memory)
    assert (first.min().item(), second.min().item()) == (1, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda given: given["small"].fill(1),
        lambda given: np.add(given["large"], 1, out=given["large"]),
        lambda given: given["large"][::2].sort(),
        lambda given: given["array"].fill(1),
        lambda given: given["list"].append(1),
        lambda given: given.pop("list"),
        lambda given: np.add.at(given["small"], [0], 1),
        lambda given: given["counter"].update("a"),
        lambda given: given["deque"].append(1),
        lambda given: setattr(given["record"], "count", 1),
    ],
)
def test_a_write_to_an_argument_raises(ctx, write):
    given = {"small": af.zeros(3), "large": af.zeros(10**5), "array": np.zeros(3), "list": []}
    record = dataclasses.make_dataclass("Record", ["count"])(0)
    given |= {"counter": collections.Counter(), "deque": collections.deque(), "record": record}
    with pytest.raises(ValueError, match="read-only"):
        af.py_function(write)(given)


def test_reading_an_argument_is_no_write(ctx):
    read = af.py_function(lambda numbers, *tensors: numbers["unknown"] + len(tensors))
    tensors = af.asarray(np.nan), af.full((300, 300), complex(np.nan, 1)).T, af.zeros(0, bool)
    assert read(collections.defaultdict(int), *tensors).item() == 3


def test_an_argument_that_is_returned_gives_a_tensor_that_can_be_written(ctx):
    x = af.zeros(10**5)
    same = af.py_function(lambda x: x)(x)
    same += 1
    assert (x.max().item(), same.min().item()) == (0, 1)


def test_another_minor_version_of_python_is_refused(ctx, monkeypatch):
    here = user_code.python_version()
    monkeypatch.setattr(user_code, "python_version", lambda: "cpython 3.2")
    for attempt in (af.py_function(lambda: 1), lambda: af.resource("never", list)):
        with pytest.raises(RuntimeError, match=f"runs cpython 3.2 and this worker runs {here}"):
            attempt()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the setting")
def test_helpers_are_killed_before_their_worker_when_memory_runs_out(ctx):
    def adjustment(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    users = af.py_function(os.getpid)().item()
    fork_server = psutil.Process(users).parent()
    # One stands ready for large kernels.
    until(lambda: sum(adjustment(each.pid) == 1000 for each in fork_server.children()) > 1)
    assert adjustment(users) == 1000
    assert adjustment(ctx.workers[0].pid) <= max(adjustment(os.getpid()), 100)


def test_what_it_prints_reaches_the_client(ctx, capsys):
    @af.py_function
    def talk():
        print("naïve", end=" ")
        print("x" * 200_000)
        os.write(2, b"from C\n")

    talk()
    out, err = capsys.readouterr()
    assert (out, err) == ("naïve " + "x" * 200_000 + "\n", "from C\n")


def test_its_exception_has_the_functions_traceback_and_the_calling_line(ctx):
    class OwnError(Exception):
        pass

    def fail(error):
        raise error

    with pytest.raises(KeyError, match=r"(?s)issued at .*test_py_function.py.*in fail"):
        af.py_function(fail)(KeyError("k"))
    with pytest.raises(af.RemoteError, match="OwnError: mine"):
        af.py_function(fail)(OwnError("mine"))


@pytest.mark.parametrize(
    ("crash", "message"),
    [
        (lambda: ctypes.string_at(0), "signal 11"),
        (lambda: os._exit(3), "status 3"),
        (lambda: sys.exit(4), "SystemExit"),
    ],
)
def test_a_crash_fails_that_op_and_loses_no_tensor(ctx, crash, message):
    x = af.arange(3)
    with pytest.raises(af.RemoteError, match=message):
        af.py_function(crash)()
    assert af.py_function(np.flip)(x).tolist() == [2, 1, 0]


def _cancel_once_started(function, marker, *arguments):
    with af.CancellationManager() as manager:
        result = af.py_function(function, shape=(), dtype="int64")(marker, *arguments)
    until(marker.exists)
    manager.cancel("stop")
    with pytest.raises(af.CancelledError, match="stop"):
        result.wait()


def test_a_cancel_first_asks(ctx, tmp_path):
    def polite(marker):
        is_cancelled = af.is_cancelled
        marker.touch()
        while not is_cancelled():
            time.sleep(0.001)
        marker.unlink()
        return 0

    _cancel_once_started(polite, tmp_path / "running")
    until(lambda: not (tmp_path / "running").exists())


def test_a_cancel_then_interrupts_and_the_resources_survive(ctx, tmp_path):
    def stubborn(marker, notes):
        notes.append(1)
        marker.touch()
        while True:
            try:  # noqa: SIM105
                time.sleep(1000)
            except Exception:
                pass

    notes = af.resource("notes", list)
    _cancel_once_started(stubborn, tmp_path / "running", notes)
    assert af.py_function(len)(notes).item() == 1


def test_a_cancel_kills_at_last_and_a_handle_says_that_its_resource_is_lost(ctx, tmp_path):
    def deaf(marker, _):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        marker.touch()
        ctypes.PyDLL(None).sleep(1000)

    pid = af.resource("pid", os.getpid)
    helper = af.py_function(int)(pid).item()
    _cancel_once_started(deaf, tmp_path / "running", pid)
    until(lambda: not is_running(helper))
    with pytest.raises(af.ResourceLostError, match=r"'pid'.*killed"):
        af.py_function(int)(pid)
    assert af.py_function(int)(af.resource("pid", os.getpid)).item() != helper


def test_a_forked_child_does_not_answer_for_the_function(ctx):
    def fork():
        if not (child := os.fork()):
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert af.py_function(fork)().item() == 7


def test_a_crash_is_noticed_while_a_forked_child_lives(ctx):
    def crash():
        if not os.fork():
            time.sleep(1000)
        os._exit(3)

    with pytest.raises(af.RemoteError, match="status 3"), af.CancellationManager(timeout=30):
        af.py_function(crash)()


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_what_an_interrupted_function_started_ends_too(ctx, tmp_path, kind):
    def start(marker):
        if kind == "thread":
            threading.Thread(target=time.sleep, args=(1000,)).start()
        pid = os.getpid() if kind == "thread" else os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "1000")
        (tmp_path / "pid").write_text(str(pid))
        marker.touch()
        time.sleep(1000)

    # The first traceback is slow to format, and the function would be killed for that alone.
    with pytest.raises(ZeroDivisionError):
        af.py_function(lambda: 1 / 0)()
    _cancel_once_started(start, tmp_path / "running")
    until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_function_is_killed_even_after_its_parent_process_was(ctx, tmp_path):
    def deaf(marker):
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        marker.touch()
        time.sleep(60)

    with af.connect():
        helper = af.py_function(os.getpid)().item()
        _cancel_once_started(deaf, tmp_path / "running")
        until(lambda: not is_running(helper), 20)


def test_an_exception_that_cannot_be_printed_loses_no_resource(ctx):
    class UnprintableError(Exception):
        __str__ = None

    def fail():
        raise UnprintableError

    kept = af.resource("kept", list)
    with pytest.raises(af.RemoteError, match="UnprintableError"):
        af.py_function(fail)()
    assert af.py_function(len)(kept).item() == 0


def test_declared_integers_are_judged_by_their_values(ctx):
    as_byte = af.py_function(int, shape=(), dtype="uint8")
    assert as_byte(200).item() == 200
    with pytest.raises(OverflowError, match="uint8"):
        as_byte(300).wait()


def test_one_array_returned_twice_gives_separate_tensors(ctx):
    first, second = af.py_function(lambda: (np.zeros(2),) * 2)()
    first += 1
    assert second.tolist() == [0, 0]


def test_a_resource_in_a_container_is_made_once_shared_and_outlives_its_contexts(ctx, tmp_path):
    log = tmp_path / "made"

    def factory():
        with log.open("a") as file:
            file.write("x")
        return [os.getpid()]

    def visit(context):
        with af.device(context.devices[0]):
            shared = af.resource("table", factory, container="models")
            af.py_function(lambda table: table.append(0))(shared)

    contexts = [af.connect(ctx.address) for _ in range(4)]
    threads = [threading.Thread(target=visit, args=(context,)) for context in contexts]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for context in contexts:
        context.close()

    shared = af.resource("table", factory, container="models")
    pid, *visits = af.py_function(np.array)(shared).tolist()
    assert (log.read_text(), visits) == ("x", [0] * 4)
    shared.delete()
    until(lambda: not is_running(pid))
    with pytest.raises(af.ResourceLostError, match="deleted"):
        af.py_function(len)(shared)


def test_a_contexts_own_resources_are_its_own_and_end_with_it(ctx):
    with af.connect(ctx.address):
        theirs = af.py_function(int)(af.resource("whose", os.getpid)).item()
    until(lambda: not is_running(theirs))
    assert af.py_function(int)(af.resource("whose", os.getpid)).item() != theirs


def test_a_call_runs_where_its_resource_is(ctx):
    with af.device(ctx.devices[1]):
        offset = af.resource("offset", lambda: 10)
    result = af.py_function(lambda x: x + offset)  # It is the object once on the worker.
    assert (result(af.arange(2)).tolist(), result(1).device) == ([10, 11], ctx.devices[1])
    with pytest.raises(ValueError, match="one container on one device"):
        result(af.resource("other", list))


def test_close_waits_for_a_function(ctx, tmp_path):
    def slow():
        time.sleep(0.5)
        (tmp_path / "done").touch()

    with af.connect(ctx.address):
        af.py_function(slow, shape=[], dtype=[])()
    assert (tmp_path / "done").exists()


def test_a_function_that_closes_over_a_tensor_is_refused(ctx):
    x = af.ones(2)
    with pytest.raises(TypeError, match="as an argument"):
        af.py_function(lambda: x)()


def test_a_daemon_runs_code_only_when_told_to(daemons):
    coordinator = daemons.coordinator(env=TOKEN)
    daemons.worker(coordinator.address, "a-strict", env=TOKEN)
    daemons.worker(coordinator.address, "b-open", "--allow-code", env=TOKEN)
    ctx = daemons.connect(coordinator.address, workers=2, token="a token that is for tests")

    def touch():
        (daemons_folder / "ran").touch()
        return "AFIELD_TOKEN" in os.environ

    daemons_folder = daemons.folder
    with pytest.raises(af.AuthenticationError, match="--allow-code"):
        af.py_function(touch)()
    with pytest.raises(af.AuthenticationError, match="--allow-code"):
        af.resource("r", touch)
    assert not (daemons.folder / "ran").exists()
    with af.device(ctx.devices[1]):
        assert not af.py_function(touch)()


def test_what_a_c_library_prints_reaches_the_client(monkeypatch, capsys):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with af.connect():
        af.py_function(lambda: ctypes.CDLL(None).printf(b"from C\n"))()
    assert "from C" in capsys.readouterr().out
