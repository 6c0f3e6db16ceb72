"""Who holds a name, and what it keeps, while clients, workers and coordinators fail."""

import contextlib
import os
import re
import signal

import pytest

import afield as af
from afield_proto import warm, warm_state
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.commands import running
from daemons import afield, status, until
from rig import ENV, TOKEN, Rig, frozen
from scenes import HELD_OP, in_thread, minutes_of_work

CONNECT = """
    ctx = af.connect(sys.argv[2], name="heat", workers=2)
    here, there = ctx.devices
"""
HOLDER = (
    HELD_OP
    + CONNECT
    + """
    ctx.kept["x"] = x = af.ones(2)
    print("holding")
    input()
    try:
        x += 10
        ctx.kept["late"] = x
    except af.ContextLostError as error:
        print("lost:", error)
        print("then:", list(af.connect(sys.argv[2], name="heat").kept))
"""
)


@pytest.fixture
def rig(daemons):
    flags = "--allow-code", "--transport-deadline", "3s"
    return Rig(daemons, "--liveness-timeout", "3s", worker_flags=flags)


def start(daemons, rig, source):
    return daemons.script(source, daemons.folder / "go", rig.front.address, env=ENV)


def named(rig):
    return {each["name"]: each for each in status(rig.address, ENV)["named_contexts"]}


def beside(daemons, rig, **options):
    """Past the proxy, which is the other client's."""
    return daemons.connect(rig.address, name="heat", token=TOKEN, **options)


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "os.kill(os.getpid(), signal.SIGKILL)",
        "raise ValueError('a bug')",
        "raise KeyboardInterrupt",
    ],
    ids=["exit", "kill", "error", "ctrl-c"],
)
def test_what_is_kept_outlives_its_client_and_its_work_runs_on(daemons, rig, ending):
    source = f"""
    import os
    ctx.kept["far"] = one().to_device(there) + af.asarray([1.0] * 100_000, device=there)
    {ending}
    """
    start(daemons, rig, HELD_OP + CONNECT + source).wait(60)
    far = beside(daemons, rig).kept["far"]
    (daemons.folder / "go").touch()
    assert float(far.sum()) == 200_000


def test_a_client_that_comes_and_goes_behind_left_work_has_its_writes_made(daemons, rig):
    first = """
    others = [af.ones(1) for _ in range(30)]
    ctx.kept.update(w=af.ones(1), slow=one())
    """
    second = """
    w = ctx.kept["w"]
    w += af.ones(1) * 10
    endless = af.broadcast_to(af.ones(10**5), (10**7, 10**5)).sum()
    """
    for source in (first, second):
        assert start(daemons, rig, HELD_OP + CONNECT + source).wait(60) == 0
    (daemons.folder / "go").touch()
    assert beside(daemons, rig).kept["w"].wait(timeout=20).tolist() == [11]


def test_a_connected_client_holds_its_name_and_the_error_says_who(daemons, rig):
    holder = start(daemons, rig, HOLDER)
    holder.expect("holding")
    with pytest.raises(af.NameInUseError, match=f"'heat' is held by .*process {holder.pid}"):
        beside(daemons, rig)
    holder.tell()
    assert holder.wait(60) == 0 and "lost" not in holder.log
    assert beside(daemons, rig).kept["late"].tolist() == [11, 11]


def test_of_clients_that_ask_at_once_one_gets_the_name(daemons, rig):
    source = """
    import sys
    import afield as af
    print("ready")
    input()
    try:
        af.connect(sys.argv[2], name="heat")
        print("mine")
    except af.NameInUseError:
        print("refused")
    input()
    """
    clients = [start(daemons, rig, source) for _ in range(3)]
    for client in clients:
        client.expect("ready")
    for client in clients:
        client.tell()
    assert sorted(each.expect("mine|refused")[0] for each in clients) == ["mine", *["refused"] * 2]


@pytest.mark.parametrize("how", ["silent", "cut off", "silent over a restart"])
def test_a_newcomer_takes_the_name_of_a_client_that_is(daemons, rig, how):
    holder = start(daemons, rig, HOLDER)
    holder.expect("holding")
    with frozen(holder.pid):
        if how == "cut off":
            rig.front.cut_all()
        with beside(daemons, rig) as newcomer:
            assert newcomer.kept["x"].tolist() == [1, 1]
            newcomer.kept["new"] = 1
        if "restart" in how:
            rig.kill_coordinator()
            rig.start_coordinator()
    holder.tell()
    assert holder.wait(60) == 0
    assert "lost: " in holder.log and "then: ['x', 'new']" in holder.log
    assert "restart" in how or "took its name" in holder.log
    assert beside(daemons, rig).kept["x"].tolist() == [1, 1]


def test_names_holders_and_left_work_survive_a_restart_of_the_coordinator(daemons, rig):
    source = (
        HELD_OP + CONNECT.replace("heat", "left") + '    ctx.kept["y"] = one().to_device(there)'
    )
    assert start(daemons, rig, source).wait(60) == 0
    holder = start(daemons, rig, HOLDER)
    holder.expect("holding")
    rig.kill_coordinator()
    rig.start_coordinator()
    with pytest.raises(af.NameInUseError, match=f"process {holder.pid}"):
        beside(daemons, rig)
    names = named(rig)
    assert names["left"]["is_busy"] and names["left"]["client"] is None
    assert [x["key"] for x in names["heat"]["kept"]] == ["x"]
    (daemons.folder / "go").touch()
    assert rig.connect(name="left").kept["y"].item() == 1
    holder.tell()
    assert holder.wait(60) == 0
    assert beside(daemons, rig).kept["late"].tolist() == [11, 11]


def test_a_lease_that_ends_frees_all_but_what_is_kept(daemons, rig):
    source = HELD_OP + CONNECT.replace("workers=2", "workers=2, lease=3")
    source += """
    ctx.kept["x"], other = af.ones(10), af.ones(2**20).wait()
    print("holding")
    input()
    """
    holder = start(daemons, rig, source)
    holder.expect("holding")
    with frozen(holder.pid):
        until(lambda: status(rig.address, ENV)["memory"]["held_bytes"] == 80)
        assert beside(daemons, rig).kept["x"].sum().item() == 10


def test_a_silent_client_gives_way_to_one_that_needs_memory_but_for_what_it_keeps(daemons):
    rig = Rig(daemons, "--silent-after", "1s", worker_flags=["--memory-limit", "64MiB"])
    source = """
    ctx.kept["x"], other = af.ones(10), af.ones(5 * 2**20).wait()
    print("holding")
    input()
    """
    holder = start(daemons, rig, HELD_OP + CONNECT + source)
    holder.expect("holding")
    with frozen(holder.pid):
        until(lambda: named(rig)["heat"]["silent_s"])
        with rig.connect():
            assert af.ones(5 * 2**20).sum().item() == 5 * 2**20
        assert beside(daemons, rig).kept["x"].sum().item() == 10


def test_a_silent_clients_work_for_a_kept_tensor_is_not_cancelled(daemons):
    rig = Rig(daemons, "--silent-after", "1s", worker_flags=["--allow-code"])
    source = """
    ctx.kept["y"] = one() + 1
    print("holding")
    input()
    """
    holder = start(daemons, rig, HELD_OP + CONNECT + source)
    holder.expect("holding")
    with frozen(holder.pid):
        until(lambda: (named(rig)["heat"]["silent_s"] or 0) > 2)
        (daemons.folder / "go").touch()
        assert beside(daemons, rig).kept["y"].item() == 2


def test_a_tensor_on_a_lost_worker_is_lost_aloud_until_it_is_deleted(daemons, rig):
    with rig.connect(name="heat") as context:
        context.kept.update(a=af.ones(1), b=af.ones(1, device=context.devices[1]))
        context.kept["c"] = context.kept["b"] * 2
    rig.workers["b"].process.kill()
    until(lambda: [x["key"] for x in named(rig)["heat"]["kept"] if x["loss"]] == ["b", "c"])
    with beside(daemons, rig) as context:
        with pytest.raises(af.WorkerLostError, match="'b' was on worker b, which is lost"):
            context.kept["b"]
        del context.kept["b"]
        context.kept["c"] = 3
    assert {k: x.sum().item() for k, x in beside(daemons, rig).kept.items()} == {"a": 1, "c": 3}


class TestAWorkerThatReportsLate:
    """The coordinator must know what a call has done by the time that it returns."""

    @pytest.fixture(autouse=True)
    def set_up(self, daemons):
        self.rig = Rig(daemons, workers=0, worker_flags=["--allow-code"])
        self.rig.add_workers("slow", outward_delay_s=0.1)
        self.stub, self.script = self.rig.coordinator_stub(), daemons.folder / "run" / "script.py"

    def after_its_death(self):
        worker = self.rig.workers["slow"]
        worker.process.kill()
        worker.outward.cut_all()
        until(lambda: not self.rig.status().workers)
        return list(self.rig.status().lost_named_contexts)

    def start_run(self, source):
        self.script.parent.mkdir()
        self.script.write_text(source)
        request = running.request_for(str(self.script), [], "heat", detach=True)
        return self.stub.call("StartRun", request, 30)

    def test_and_dies_leaves_the_keys_that_a_closed_context_had(self):
        with self.rig.connect(name="heat") as context:
            context.kept["deleted"] = 1
        with self.rig.connect(name="heat") as context:
            context.kept["x"] = 1
            del context.kept["deleted"]
        assert [x.key for part in self.after_its_death() for x in part.tensors] == ["x"]

    def test_and_dies_does_not_bring_back_a_closed_name(self):
        with self.rig.connect(name="heat") as context:
            context.kept["x"] = 1
        self.stub.call("Order", pb.NameOrder(name="heat", action=pb.NameOrder.DISCARD), 30)
        assert not self.after_its_death()

    def test_obeys_a_cancel_that_overtakes_a_close(self):
        with self.rig.connect(name="heat") as context:
            context.kept["x"] = minutes_of_work()
            with self.rig.workers["slow"].outward.stalled():
                context.close()
                done = afield("cancel", "heat", "--address", self.rig.address, env=ENV)
        assert done.stdout == "Cancelled the work of context 'heat'.\n"
        with pytest.raises(af.CancelledError):
            self.rig.connect(name="heat").kept["x"].wait(timeout=20)

    def test_and_dies_loses_a_started_run_aloud(self):
        self.start_run("import time; time.sleep(600)")
        assert [part.run.state for part in self.after_its_death()] == [pb.Run.LOST]

    def test_and_dies_leaves_an_ended_run_as_it_ended(self):
        run = self.start_run("")
        query = pb.RunQuery(name=run.name, run=run.id, worker=run.worker, wait_s=5)
        until(lambda: not self.stub.call("ReadRun", query, 30).has_more, 60)
        assert [part.run.state for part in self.after_its_death()] == [pb.Run.EXITED]


def test_left_work_does_not_wait_for_ever_for_a_peer_that_dies(daemons, rig):
    source = "    ctx.kept.update(far=one().to_device(there), near=af.ones(1, device=there))"
    assert start(daemons, rig, HELD_OP + CONNECT + source).wait(60) == 0
    rig.workers["a"].process.kill()
    until(lambda: not named(rig)["heat"]["is_busy"], 60)
    kept = beside(daemons, rig).kept
    with pytest.raises(af.WorkerLostError):
        kept["far"].numpy()
    assert kept["near"].tolist() == [1]


def test_a_crash_between_the_halves_of_a_copy_fails_only_that_copy(daemons, rig):
    source = """
    import os
    from afield._runtime.stream.entries import Instruction
    ctx.kept["whole"] = af.ones(1, device=there)
    x = af.ones(1, device=here).wait()
    # The first worker hears nothing more, as if the client had died before it could send.
    here._stream.put = lambda entry: None
    here._stream.ask_receipt = there._stream.ask_receipt
    ctx.kept["half"] = x.to_device(there)
    os._exit(0)
    """
    assert start(daemons, rig, HELD_OP + CONNECT + source).wait(60) == 0
    kept = beside(daemons, rig).kept
    with pytest.raises(af.WorkerLostError):
        kept["half"].wait(timeout=20)
    assert kept["whole"].tolist() == [1]


def test_a_second_ctrl_c_cancels_the_work_that_an_earlier_client_has_left(daemons, rig):
    assert start(daemons, rig, HELD_OP + CONNECT + '    ctx.kept["y"] = one()').wait(60) == 0
    source = """
    import threading

    def tell_of_the_wait():
        frames, main = sys._current_frames, threading.main_thread().ident
        while frames()[main].f_code.co_name != "block":
            time.sleep(0.001)
        print("waiting")

    for _ in range(3):
        try:
            threading.Thread(target=tell_of_the_wait, daemon=True).start()
            ctx.kept["y"].wait()
        except (KeyboardInterrupt, af.CancelledError) as error:
            print(type(error).__name__)
    """
    client = start(daemons, rig, HELD_OP + CONNECT + source)
    client.expect("waiting")
    client.send_signal(signal.SIGINT)
    client.expect(r"still queued and go on(?s:.*)waiting")
    client.send_signal(signal.SIGINT)
    client.expect("CancelledError")


def test_a_name_with_no_address_is_on_the_warm_cluster_which_saves_it(state, tmp_path):
    with af.connect(name="a/b") as context:
        x = af.arange(6.0)
        context.kept.update(x=x, view=x[::-2], w=af.Variable([1, 2]))
        context.kept["bad"] = x[af.asarray([9])]
        with pytest.raises(IndexError):
            context.sync()
        refused = in_thread(afield, "down", "--save", tmp_path / "file").result(60)
        assert "is held by" in refused.stderr and "It was not ended" in refused.stderr
    done = afield("down", "--save", tmp_path / "file")
    assert "the context 'a/b': x float64[6]" in done.stdout and "Saved 3 " in done.stdout
    with af.connect():
        loaded = {key: x.tolist() for key, x in af.load(tmp_path / "file").items()}
    assert loaded == {"/a%2Fb/x": [0, 1, 2, 3, 4, 5], "/a%2Fb/view": [5, 3, 1], "/a%2Fb/w": [1, 2]}


def test_a_warm_cluster_that_keeps_a_tensor_is_neither_idle_nor_replaced(state, daemons):
    assert afield("up", "--detach", "--idle-timeout", "1ms").returncode == 0
    with af.connect(name="heat") as context:
        until(lambda: "'heat': in use" in warm_state.foreign_refusal())
        context.kept["x"] = 1
    with pytest.raises(ValueError, match=r"(?s)not replaced.*the context 'heat': x int64"):
        af.connect(name="heat", workers=2)
    address, access = Address.parse(warm.find().address), warm.find().access
    with contextlib.closing(rpc.Stub(rpc.COORDINATOR, address, access)) as stub:
        stub.call("Order", pb.NameOrder(name="heat", action=pb.NameOrder.DISCARD), 30)
        assert not warm_state.foreign_refusal()
    until(lambda: not (state / "cluster.json").exists())


def test_a_warm_cluster_is_not_replaced_while_its_first_name_is_taken(state, daemons):
    with af.connect(reuse=True) as context:
        [worker], pid = context.workers, warm.find().pid
    with frozen(worker.pid):
        taking = in_thread(lambda: af.connect(name="heat"))
        until(warm_state.foreign_refusal)
        # It lists what it holds just before it answers.
        warm_state.StateFile.SAVE_REQUEST.write(pid, path=str(daemons.folder / "file"))
        until(lambda: warm_state.StateFile.SAVE_REPLY.read(pid))
        refusal = warm_state.foreign_refusal()
    taking.result(60).close()
    assert "not replaced" in refusal


def test_a_warm_cluster_that_keeps_a_name_starts_a_killed_worker_again(state):
    with af.connect(name="heat") as context:
        context.kept["x"], [worker] = 1, context.workers
    os.kill(worker.pid, signal.SIGKILL)
    until(lambda: re.search(r"(?s)is healthy: 1 of 1.*\(lost\)", afield("status").stdout))
    with af.connect(name="heat") as context:
        with pytest.raises(af.WorkerLostError):
            context.kept["x"]
        assert af.ones(1).item() == 1 and context.workers[0].pid != worker.pid
    assert afield("close", "heat").returncode == 0
