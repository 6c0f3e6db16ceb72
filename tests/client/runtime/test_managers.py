"""CancellationManager."""

import copy
import gc
import threading
import time
import weakref

import pytest

import afield as af
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.state.scopes import Scopes
from daemons import until
from rig import frozen
from scenes import failing, in_thread, minutes_of_work


def test_a_cancel_skips_queued_work_on_every_worker_and_keeps_what_is_finished(routed):
    with af.CancellationManager() as manager:
        finished = [af.arange(3, device=device).wait() for device in routed.devices]
        queued = [minutes_of_work(device) for device in routed.devices]
    unrelated = finished[0] + 1
    manager.cancel("enough")
    for wait in [*(x.numpy for x in queued), (queued[0] + 1).wait, manager.wait]:
        with pytest.raises(af.CancelledError, match="enough"):
            wait()
    assert [x.tolist() for x in [*finished, unrelated]] == [[0, 1, 2], [0, 1, 2], [1, 2, 3]]
    routed.sync()


def test_a_cancel_skips_kernels_and_writes_but_not_views_and_releases(routed):
    x, target, dropped = af.arange(4), af.zeros(2), af.ones(1000)
    with af.CancellationManager() as manager:
        minutes_of_work()
        view, result = x[1:], x + 1
        target += 1
        del dropped
    manager.cancel()
    assert view.tolist() == [1, 2, 3]
    for skipped in (result, target):
        with pytest.raises(af.CancelledError):
            skipped.numpy()
    assert routed.stats().live_bytes == x.nbytes + target.nbytes
    target[...] = 5
    assert target.tolist() == [5, 5]


def test_a_cancel_that_overtakes_its_ops_is_remembered(routed):
    with af.CancellationManager() as ahead:
        minutes_of_work()
    with af.CancellationManager() as behind:
        x = af.ones(2)
    behind.cancel("second in line")
    ahead.cancel()
    with pytest.raises(af.CancelledError, match="second in line"):
        x.numpy()


def test_a_cancel_reaches_a_worker_that_has_not_heard_of_the_context(routed):
    with frozen(routed.workers[0].pid):
        with af.CancellationManager() as manager:
            x = minutes_of_work(products=500)
        manager.cancel()
    with pytest.raises(af.CancelledError):
        x.numpy()


def test_results_stay_valid_after_a_late_cancel(client):
    with af.CancellationManager() as manager:
        x = af.ones(2)
        x += 1
    manager.wait()
    manager.cancel()
    assert (x * 2).tolist() == [4, 4]


def test_issuing_or_waiting_under_a_cancelled_manager_raises_at_once(client):
    x = af.ones(2).wait()
    with af.CancellationManager() as manager, frozen(client.workers[0].pid):
        x + 1
        manager.cancel("stop")
        for action in [
            lambda: x + 1,
            lambda: af.asarray([1]),
            lambda: x.to_device(client.devices[1]),
            x.numpy,
            x.wait,
            client.sync,
        ]:
            with pytest.raises(af.CancelledError, match="stop"):
                action()
    assert x.tolist() == [1, 1]


def test_a_context_as_parent_escapes_a_cancelled_block(client):
    with af.CancellationManager() as manager:
        manager.cancel("outer")
        assert af.CancellationManager().reason is manager.reason
        with af.CancellationManager(parent=client):
            assert af.ones(1).tolist() == [1]


def test_cancels_flow_to_descendants_only(client):
    with af.CancellationManager() as top:
        sibling = af.CancellationManager()
        with af.CancellationManager() as middle, af.CancellationManager() as bottom:
            doomed = minutes_of_work()
        with sibling:
            spared = af.ones(1)
    adopted = af.CancellationManager(parent=middle)
    middle.cancel("middle")
    assert bottom.is_cancelled and adopted.is_cancelled
    assert not top.is_cancelled and not sibling.is_cancelled
    with pytest.raises(af.CancelledError, match="middle"):
        doomed.wait()
    assert spared.tolist() == [1]


def test_a_parent_cancels_the_work_of_a_child_that_was_dropped(client):
    with af.CancellationManager() as parent, af.CancellationManager():
        x = minutes_of_work()
    gc.collect()
    parent.cancel()
    with pytest.raises(af.CancelledError):
        x.wait()


def test_a_block_holds_only_its_own_threads_ops(client):
    with af.CancellationManager() as manager:
        manager.cancel()
        assert in_thread(lambda: af.ones(1).tolist()).result() == [1]


def test_a_cancel_leaves_another_context_on_the_worker_running(cluster, client):
    with af.CancellationManager() as manager:
        doomed = minutes_of_work()
    with af.connect(cluster.address):
        x = af.ones(1)
        for _ in range(500):
            x = x + 1
        manager.cancel()
        assert x.tolist() == [501]
    with pytest.raises(af.CancelledError):
        doomed.wait()


def test_a_receive_wakes_when_its_sender_is_cancelled(client):
    with af.CancellationManager() as manager:
        x = minutes_of_work()
    waiting = in_thread(x.to_device(client.devices[1]).numpy)
    manager.cancel("sender")
    with pytest.raises(af.CancelledError, match="sender"):
        waiting.result()


def test_a_cancelled_receive_frees_its_worker_while_the_sender_is_still_busy(client):
    with af.CancellationManager() as sender:
        small = af.ones(2)
        minutes_of_work()
    with af.CancellationManager() as receiver:
        copied = small.to_device(client.devices[1])
    receiver.cancel()
    with pytest.raises(af.CancelledError):
        copied.wait()
    sender.cancel()
    assert small.to_device(client.devices[1]).tolist() == [1, 1]


def test_a_cancel_frees_a_producer_that_waits_on_a_full_stream(routed):
    manager, issued = af.CancellationManager(), [0]

    def produce():
        with manager:
            x = minutes_of_work()
            for issued[0] in range(10**7):
                x + 1

    def has_stalled():
        before = issued[0]
        time.sleep(0.3)
        return 0 < before == issued[0]

    producer = in_thread(produce)
    until(has_stalled)
    assert not producer.done()
    manager.cancel("full")
    with pytest.raises(af.CancelledError, match="full"):
        producer.result()
    assert af.ones(1).tolist() == [1]


@pytest.mark.parametrize("timeout", [1, "1000ms"])
def test_a_timeout_cancels_the_work_and_the_children(client, timeout):
    manager = af.CancellationManager(timeout=timeout)
    child = af.CancellationManager(timeout=3600, parent=manager)
    with pytest.raises(af.DeadlineExceededError), child:
        minutes_of_work().wait()
    client.sync()
    assert isinstance(manager.reason, af.DeadlineExceededError)


def test_timeouts_of_zero_and_infinity_mean_now_and_never(client):
    assert af.CancellationManager(timeout=0).is_cancelled
    with af.CancellationManager(timeout=float("inf")):
        assert af.ones(1).tolist() == [1]
    alarmed = af.CancellationManager(timeout=0.01)
    until(lambda: alarmed.is_cancelled)


@pytest.mark.parametrize(
    "options", [{"timeout": "soon"}, {"timeout": float("nan")}, {"parent": 3}], ids=str
)
def test_bad_arguments_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"soon|NaN|parent"):
        af.CancellationManager(**options)


def test_wait_times_out_without_cancelling(client):
    with frozen(client.workers[0].pid):
        with af.CancellationManager() as manager:
            x = af.ones(1)
        with pytest.raises(TimeoutError):
            manager.wait(timeout=0.02)
    manager.wait()
    assert manager.reason is None and x.tolist() == [1]


def test_wait_does_not_wait_for_work_issued_after_its_block(client):
    with af.CancellationManager() as parent, af.CancellationManager() as child:
        af.ones(1)
    with af.CancellationManager() as slow:
        minutes_of_work()
    parent.wait()
    child.wait()
    with pytest.raises(TimeoutError):
        slow.wait(timeout=0)
    slow.cancel()


def test_wait_covers_what_a_child_issues_after_the_parents_block(client):
    with af.CancellationManager() as parent:
        af.ones(1).wait()
    parent.wait()
    with af.CancellationManager(parent=parent):
        minutes_of_work()
    with pytest.raises(TimeoutError):
        parent.wait(timeout=0.05)
    parent.cancel()


def test_wait_raises_the_first_failure_of_a_descendant_and_cancels_nothing(client):
    with af.CancellationManager() as manager:
        with af.CancellationManager():
            failing()
        later = af.ones(1)
    with pytest.raises(IndexError):
        manager.wait()
    assert manager.reason is None and later.tolist() == [1]
    client.sync()


def test_fail_fast_cancels_the_work_on_every_worker_with_the_failure_as_cause(routed):
    with af.CancellationManager(fail_fast=True) as manager:
        elsewhere = minutes_of_work(routed.devices[1])
        failing(routed.devices[0])
    with pytest.raises(af.CancelledError, match="IndexError"):
        elsewhere.wait()
    with pytest.raises(IndexError):
        manager.wait()
    assert isinstance(manager.reason.__cause__, IndexError)
    routed.sync()


def test_a_worker_tells_of_a_cancel_once_however_many_managers_it_reaches():
    told = []
    scopes = Scopes(lambda: None, told.append)
    for scope_id in range(1, 100):
        scopes.update(pb.Scope(id=scope_id, parent=scope_id // 2))
    scopes[3].cancel(af.CancelledError("first"))
    scopes.cancel_all(af.CancelledError("second"))
    heard = [(x.id, x.reason.message) for envelope in told for x in envelope.scopes]
    assert heard == [(3, "first"), (1, "second")]


def test_of_two_cancels_at_once_one_reason_wins_everywhere(client):
    def cancel(manager, gate, reason):
        gate.wait()
        manager.cancel(reason)

    with af.CancellationManager() as blocker:
        minutes_of_work()
    rounds = []
    for _ in range(30):
        gate, heard = threading.Barrier(2), []
        with af.CancellationManager() as manager:
            rounds.append((manager, af.ones(1), heard))
        manager.register_callback(heard.append)
        for future in [in_thread(cancel, manager, gate, text) for text in ("left", "right")]:
            future.result()
    blocker.cancel()
    for manager, x, heard in rounds:
        assert heard == [manager.reason]
        with pytest.raises(af.CancelledError, match=str(manager.reason)):
            x.wait()


def test_a_manager_is_live_then_cancelling_then_cancelled():
    manager, states = af.CancellationManager(), []

    def note(reason=None):
        states.append((manager.is_cancelling, manager.is_cancelled, reason))

    manager.register_callback(note)
    note(manager.reason)
    manager.cancel("first")
    manager.cancel("second")
    note()
    assert states == [(False, False, None), (True, False, manager.reason), (False, True, None)]
    assert isinstance(manager.reason, af.CancelledError) and str(manager.reason) == "first"


def test_removed_and_late_callbacks_are_never_called():
    manager, heard = af.CancellationManager(), []
    assert manager.deregister_callback(manager.register_callback(heard.append))
    assert manager.try_deregister_callback(manager.register_callback(heard.append))
    manager.cancel()
    assert manager.register_callback(heard.append) is None
    assert not heard


def test_a_callback_that_raises_or_deregisters_itself_does_not_stop_the_rest(caplog):
    manager, heard = af.CancellationManager(), []
    manager.register_callback(lambda reason: 1 / 0)
    token = manager.register_callback(lambda reason: manager.deregister_callback(token))
    manager.register_callback(heard.append)
    manager.cancel()
    assert heard == [manager.reason] and manager.is_cancelled
    assert "ZeroDivisionError" in caplog.text


def test_a_running_callback_holds_up_deregister_and_nothing_else(client):
    may_return = threading.Event()
    with af.CancellationManager() as manager:
        x = minutes_of_work()
    token = manager.register_callback(lambda reason: may_return.wait())
    in_thread(manager.cancel)
    until(lambda: manager.is_cancelling)
    deregistering = in_thread(manager.deregister_callback, token)
    assert not manager.try_deregister_callback(token)
    with pytest.raises(af.CancelledError):
        x.wait()
    assert not deregistering.done()
    may_return.set()
    assert not deregistering.result()
    assert manager.is_cancelled


def test_a_timeouts_callback_may_use_the_context(client):
    heard = []
    manager = af.CancellationManager(timeout=0.2)
    if manager.register_callback(lambda reason: heard.append(af.ones(1).tolist())):
        assert until(lambda: heard) == [[1]]
    assert isinstance(manager.reason, af.DeadlineExceededError)


def test_a_subclass_keeps_its_attributes_and_a_copy_is_the_same_manager(client):
    class Named(af.CancellationManager):
        def __init__(self, name):
            self.name = name
            super().__init__()

    manager = Named("mine")
    copy.copy(manager).cancel()
    assert (manager.name, manager.is_cancelled) == ("mine", True)


def test_a_users_attributes_on_a_manager_do_not_reach_its_work(client):
    manager = af.CancellationManager()
    names = {name for name in dir(manager._scope) if not hasattr(manager, name)}
    assert {"describe", "lineage", "id"} <= names
    vars(manager).update(dict.fromkeys(names, "mine"))
    with manager:
        done, endless = af.ones(1).wait(), minutes_of_work(client.devices[0])
    manager.cancel("enough")
    with pytest.raises(af.CancelledError, match="enough"):
        endless.wait()
    assert done.tolist() == [1]
    assert {getattr(manager, name) for name in names} == {"mine"}


@pytest.mark.parametrize("asks", [lambda m: m.reason is not None, lambda m: m.is_cancelled])
def test_a_traced_function_sees_that_a_manager_has_been_cancelled(client, asks):
    manager, x = af.CancellationManager(), af.zeros(())
    step = af.function(lambda x: x + asks(manager))
    assert step(x).item() == 0
    manager.cancel()
    assert step(x).item() == 1


def test_a_dropped_manager_is_collected_before_its_timeout(client):
    with af.CancellationManager(timeout=3600) as manager:
        af.ones(1)
    client.sync()
    watch = weakref.ref(manager._scope)
    del manager
    client.sync()
    gc.collect()
    assert watch() is None


def test_closing_a_context_wakes_a_waiting_thread_and_stops_its_work(client):
    waiting = in_thread(minutes_of_work().wait)
    client.close()
    with pytest.raises(af.ContextLostError, match="closed"):
        waiting.result()
