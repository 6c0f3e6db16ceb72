"""The Unix socket between processes of one user on one host: who uses it, and who may."""

import contextlib
import os
import resource
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import afield as af
from afield_proto import limits
from afield_proto.endpoint.access import Access
from afield_proto.transports import grpc_calls, local, rpc, unix_socket
from afield_proto.transports.unix_socket import SocketEnd
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import LocalSocket
from daemons import until
from raw import frame
from rig import ENV, TOKEN, Rig, frozen
from routes import HAS_SOCKETS, ROUTES, is_on_socket, needs_sockets
from scenes import in_thread

MiB = 2**20
CLIENT = """
import sys
import afield as af

with af.connect(sys.argv[1]):
    x = af.arange(4).wait()
    print("sum", int(x.sum()), type(x.device._stream.driver._transport).__name__)
"""


@pytest.fixture(scope="module")
def rig(module_daemons):
    rig = Rig(module_daemons, is_local=True, worker_flags=["--max-message-size", "4MiB"])
    yield rig
    assert not any("Traceback" in worker.process.log for worker in rig.workers.values())


@pytest.fixture
def reference(rig):
    return rig.workers["a"].status().info.socket


def dial(reference, token=TOKEN):
    return local.dial(reference, Access(token), 3, lambda: False)


def path_of(reference):
    return f"/proc/{reference.pid}/fd/{reference.descriptor}"


def stranger(reference):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(path_of(reference))
    return connection


def local_connections(worker):
    """Those that the worker has accepted carry its socket's name, as the listening one does."""
    named = psutil.Process(worker.process.pid).net_connections("unix")
    return sum("afield-" in each.laddr for each in named) - 1


def carried_bytes(rig):
    proxies = [rig.front, *(worker.inward for worker in rig.workers.values())]
    return sum(proxy.carried_bytes for proxy in proxies)


def copy_small_arrays_around(context):
    """A megabyte on each leg, in arrays that are too small for shared memory."""
    values = np.arange(limits.INLINE_BYTES // 8)
    for _ in range(4):
        moved = af.asarray(values, device=context.devices[0]).to_device(context.devices[1])
        np.testing.assert_array_equal(moved.numpy(), values)


@pytest.mark.parametrize("route", ROUTES)
def test_clients_and_peers_pass_no_port_unless_shared_memory_is_off(rig, route):
    with rig.connect(**ROUTES[route]) as context:
        before = carried_bytes(rig)
        copy_small_arrays_around(context)
        is_local = HAS_SOCKETS and route == "local"
        assert list(map(is_on_socket, context.devices)) == [is_local] * 2
        carried = carried_bytes(rig) - before
        assert carried < MiB // 8 if is_local else carried > 3 * MiB


def test_the_suites_own_contexts_are_on_the_transport_that_this_pass_is_for(ctx, client):
    for device in [*ctx.devices, *client.devices]:
        af.ones(1, device=device).wait()
        assert is_on_socket(device) == HAS_SOCKETS


@needs_sockets
class TestWithSockets:
    def test_the_warm_cluster_is_reached_by_its_socket(self, state):
        with af.connect(reuse=True):
            assert is_on_socket(af.ones(1).wait().device)

    def test_a_worker_can_be_told_to_have_none(self, daemons):
        daemons.connect(daemons.up("--no-local-socket").address)
        assert not is_on_socket(af.ones(1).wait().device)

    def test_a_long_temporary_folder_will_do_and_a_killed_worker_leaves_nothing_in_it(
        self, daemons, tmp_path
    ):
        (folder := tmp_path / ("long" * 40)).mkdir()
        cluster = daemons.up(env={"TMPDIR": str(folder)})
        context = daemons.connect(cluster.address)
        assert is_on_socket(af.ones(1).wait().device)
        psutil.Process(context.workers[0].pid).kill()
        assert not list(folder.iterdir())

    def test_a_worker_with_nowhere_to_make_one_serves_over_grpc(self, daemons):
        address = daemons.coordinator().address
        source = "import tempfile; tempfile.tempdir = '/no/such/folder'\n"
        source += "from afield_service.cli import main; main()"
        worker = daemons.script(source, "worker", "--coordinator", address)
        daemons.connect(address, timeout=60)
        assert not is_on_socket(af.ones(1).wait().device) and "Traceback" not in worker.log

    def test_a_client_in_a_container_goes_over_grpc_although_it_calls_loopback(self, rig, daemons):
        contained = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if not shutil.which("unshare") or subprocess.run([*contained, "true"]).returncode:
            pytest.skip("no PID namespace can be made here")
        client = daemons.start([*contained, sys.executable, "-c", CLIENT, rig.address], ENV)
        assert (client.wait(60), client.log) == (0, "sum 6 CallingEnd\n")

    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
    def test_another_user_cannot_reach_it_and_is_dropped_if_handed_a_way(self, reference, daemons):
        source = """
            import os, socket, sys
            way = os.open(sys.argv[1], os.O_PATH)
            os.chmod(sys.argv[1], 0o666)
            os.setuid(65534)
            try:
                socket.socket(socket.AF_UNIX).connect(sys.argv[1])
            except PermissionError:
                print("denied")
            (connection := socket.socket(socket.AF_UNIX)).connect(f"/proc/self/fd/{way}")
            connection.settimeout(3)
            print(connection.recv(1))
        """
        assert os.stat(path_of(reference)).st_mode & 0o777 == 0o600
        daemons.callback(os.chmod, path_of(reference), 0o600)
        other = daemons.script(source, path_of(reference))
        assert (other.wait(60), other.log) == (0, "denied\nb''\n")

    def test_a_reference_that_leads_elsewhere_is_not_followed(self, rig, reference):
        other = rig.workers["b"].status().info.socket
        for wrong in ({"name": other.name}, {"pid": other.pid}, {"descriptor": 0}, {"name": ""}):
            false = LocalSocket()
            false.CopyFrom(reference)
            for field, value in wrong.items():
                setattr(false, field, value)
            assert dial(false) is None
        dial(reference).release()

    def test_another_token_or_version_gets_no_connection(self, reference, monkeypatch):
        assert dial(reference, "another token of enough length") is None
        monkeypatch.setattr(rpc, "PROTOCOL_VERSION", 999)
        assert dial(reference) is None

    def test_an_end_that_has_not_proved_itself_is_sent_nothing_but_a_random_challenge(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as impostor:
            impostor.bind(path := f"{folder}/afield-false")
            impostor.listen()
            descriptor = os.open(path, os.O_PATH)
            os.unlink(path)
            false = LocalSocket(pid=os.getpid(), descriptor=descriptor, name="afield-false")
            heard = set()
            for _ in range(2):
                dialled = in_thread(dial, false)
                with impostor.accept()[0] as connection:
                    heard.add(challenge := connection.recv(1000))
                    connection.sendall(bytes(64))
                    assert (len(challenge), connection.recv(1000)) == (32, b"")
                assert dialled.result(30) is None
            os.close(descriptor)
        assert len(heard) == 2

    def test_the_workers_own_proof_does_not_admit_whoever_sends_it_back(self, reference):
        with stranger(reference) as connection:
            connection.sendall(bytes(32))
            connection.sendall(connection.recv(64)[32:])
            # One that had been admitted would be kept, for its Hello.
            assert connection.recv(1) == b""

    def test_connections_that_prove_nothing_are_bounded_and_keep_nobody_out(self, rig, reference):
        worker = rig.workers["a"]
        with contextlib.ExitStack() as stack:
            silent = [stack.enter_context(stranger(reference)) for _ in range(200)]
            assert all(each.recv(1) == b"" for each in silent[:-64])
            until(lambda: 0 < local_connections(worker) <= 64, 3)
            with rig.connect():
                assert is_on_socket(af.ones(1).wait().device)
        until(lambda: not local_connections(worker))

    @pytest.mark.script
    def test_a_connection_that_proves_nothing_is_ended_in_time(self, reference):
        with stranger(reference) as connection:
            assert connection.recv(1) == b""

    @pytest.mark.parametrize(
        ("data", "error", "told"),
        [
            (struct.pack("<i", 4 * MiB + 1), af.ResourceExhaustedError, "passes the limit"),
            (struct.pack("<i", -(2**31)), af.ResourceExhaustedError, "passes the limit"),
            (struct.pack("<i", 0), af.ProtocolError, "shorter than its header"),
            (struct.pack("<i", 17) + frame(pb.ACK, 0), af.ProtocolError, "begin with a Hello"),
            (struct.pack("<i", 17) + frame(pb.HELLO, 0), af.WorkerLostError, "restarted"),
        ],
    )
    def test_a_bad_first_frame_is_refused_with_the_reason(self, reference, data, error, told):
        end = dial(reference)
        end._socket.sendall(data)
        with pytest.raises(error, match=told):
            end.read()
        end.release()

    def test_a_stream_that_is_cut_resumes_on_either_transport_and_runs_each_op_once(
        self, rig, monkeypatch
    ):
        with rig.connect() as context:
            counter, possible, taken = af.zeros((), dtype=af.int64).wait(), local.dial, []
            driver = context.devices[0]._stream.driver
            for is_possible in (True, False, True, False, False, True):
                monkeypatch.setattr(local, "dial", possible if is_possible else lambda *_: None)
                cut = driver._transport
                for step in range(1000):
                    counter += af.asarray(np.ones(5000, np.int64))[0] if step % 100 else 1
                    if step == 500:
                        cut.close()
                until(lambda cut=cut: driver._transport not in (cut, None))
                counter.wait()
                taken.append(is_on_socket(counter.device))
            assert (int(counter), taken) == (6000, [True, False, True, False, False, True])

    def test_large_arrays_go_in_chunks_where_no_segment_is_to_be_had(self, rig):
        values = np.random.default_rng(0).integers(2**63, size=5 * MiB)
        with rig.connect() as context:
            af.ones(1).wait()
            context.devices[0]._stream.sharing.can_lend = False
            with frozen(context.workers[0].pid):
                x = af.asarray(values[: 2 * MiB])
            assert is_on_socket(x.device)
            np.testing.assert_array_equal(x.numpy(), values[: 2 * MiB])
            np.testing.assert_array_equal(af.asarray(values).numpy(), values)

    def test_streams_take_the_workers_slots(self, daemons):
        address = daemons.up("--max-requests", "1", "--queue-timeout", "200ms").address
        holder, other = daemons.connect(address), daemons.connect(address)
        assert is_on_socket(af.ones(1, device=holder.devices[0]).wait().device)
        with pytest.raises(af.ResourceExhaustedError, match=r"slot.* a worker's streams"):
            af.ones(1, device=other.devices[0]).wait()

    def test_a_stopped_client_gives_up_its_slot_and_keeps_its_tensors(self, daemons):
        address = daemons.up("--max-requests", "1", "--queue-timeout", "30s").address
        source = """
            import sys
            import afield as af

            with af.connect(sys.argv[1]):
                x = af.arange(3).wait()
                print("ready")
                input()
                print("kept", (x + 1).tolist())
        """
        holder = daemons.script(source, address)
        holder.expect("ready")
        with frozen(holder.pid), daemons.connect(address):
            assert is_on_socket(af.ones(1).wait().device)
        holder.tell()
        holder.expect(r"kept \[1, 2, 3\]")

    def test_contexts_that_end_leave_no_descriptor_or_thread_at_either_end(self, rig):
        def visit():
            with rig.connect() as context:
                copy_small_arrays_around(context)

        def own_sockets():
            return len(psutil.Process().net_connections("unix"))

        def threads():
            return sum(psutil.Process(x.process.pid).num_threads() for x in rig.workers.values())

        visit()
        sockets_before, threads_before = own_sockets(), threads()
        for _ in range(20):
            visit()
        until(lambda: own_sockets() <= sockets_before and threads() < threads_before + 20)
        until(lambda: not any(map(local_connections, rig.workers.values())))

    def test_a_forked_child_keeps_no_connection_open_and_does_not_end_its_parents(
        self, rig, daemons
    ):
        source = """
            import os, signal, sys
            import afield as af

            af.connect(sys.argv[1])
            x = af.arange(4).wait()
            transport = x.device._stream.driver._transport
            if (child := os.fork()) == 0:
                print("forked")
                signal.pause()
            input()
            print("sum", int(x.sum()), transport is x.device._stream.driver._transport, child)
            input()
        """
        client, worker = daemons.script(source, rig.address, env=ENV), rig.workers["a"]
        client.expect("forked")
        client.tell()
        child = psutil.Process(int(client.expect(r"sum 6 True (\d+)\n")[1]))
        daemons.callback(child.kill)
        assert local_connections(worker) == 1
        # Or the coordinator, which sees the exit, would have the worker end the connection.
        with frozen(rig.coordinator.pid):
            client.kill()
            until(lambda: not local_connections(worker))

    def test_a_helper_process_has_no_descriptor_of_the_socket(self, ctx):
        def descriptors():
            paths = list(Path("/proc/self/fd").iterdir())
            return np.array([os.stat(path).st_ino for path in paths if path.exists()])

        inodes = set(af.py_function(descriptors)().tolist())
        reference = ctx.devices[0]._stream.info.socket
        table = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        own = {int(fields[6]) for fields in table if fields[-1].endswith(reference.name)}
        assert len(own) >= 2 and not inodes & {*own, os.stat(path_of(reference)).st_ino}


def test_a_programs_own_sigpipe_and_default_timeout_do_not_touch_a_socket(daemons):
    source = """
        import signal, socket
        from afield_proto.transports.unix_socket import SocketEnd

        socket.setdefaulttimeout(0.001)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        near, far = socket.socketpair()
        end = SocketEnd(near, 100)
        far.close()
        print(near.gettimeout(), end.write(b"too late"), end.read())
    """
    program = daemons.script(source)
    assert (program.wait(60), program.log) == (0, "None False None\n")


def no_thread(*arguments):
    raise RuntimeError("can't create new thread at interpreter shutdown")


@pytest.mark.parametrize("has_threads", [True, False])
def test_frames_of_any_size_arrive_whole_through_a_socket_with_little_room(
    monkeypatch, has_threads
):
    if not has_threads:
        monkeypatch.setattr(unix_socket, "_thread", SimpleNamespace(start_new_thread=no_thread))
    near, far = socket.socketpair()
    writer, reader = SocketEnd(near, MiB), SocketEnd(far, MiB)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    draw = np.random.default_rng(0)
    sizes = [0, 1, 2**16 - 5, 2**16 - 4, 2**16 - 3, MiB, *draw.integers(9000, size=300)]
    frames, heard = [draw.bytes(size) for size in sizes], []
    unsent = frames[::-1]

    def write_on():
        while unsent:
            if not writer.write(unsent.pop()):
                return
        writer.release()

    writer.on_written = write_on
    in_thread(write_on)
    reader.listen(heard.append)
    reader.release()
    assert heard == frames


def test_a_dial_over_grpc_that_can_start_no_thread_fails_and_says_so(cluster, monkeypatch):
    monkeypatch.setattr(grpc_calls, "_thread", SimpleNamespace(start_new_thread=no_thread))
    context = af.connect(cluster.address, shared_memory=False, transport_deadline="1s")
    with context, pytest.raises(af.WorkerLostError, match="needs a thread"):
        af.ones(1).wait(30)


@needs_sockets
def test_a_worker_that_is_out_of_descriptors_is_reached_over_grpc(daemons, monkeypatch):
    monkeypatch.setattr(local, "_PROOF_TIMEOUT_S", 0)
    address = daemons.up(workers=1).address
    with af.connect(address, shared_memory=False) as first:
        af.ones(1).wait()
        resource.prlimit(first.workers[0].pid, resource.RLIMIT_NOFILE, (3, 3))
        # The listener has set a descriptor aside for the next connection.
        with af.connect(address) as second, af.connect(address) as third:
            for context in (second, third):
                assert af.ones(1, device=context.devices[0]).wait(60).tolist() == [1]
            assert not is_on_socket(third.devices[0])
