"""Shared segments: bounded, closed to others, and gone with their processes."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import afield as af
from afield_core import blocks
from afield_proto import limits
from afield_proto.shm.pool import Pool, adopt_segment
from afield_proto.shm.segments import REUSABLE_SEGMENTS, SEAL_SHRINK, Segment, memory_file
from afield_proto.v1 import stream_pb2 as pb
from daemons import until
from raw import SLOT, RawClient, batch, envelope
from rig import ENV, TOKEN, Rig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lends segments")
MiB = 2**20


@pytest.fixture(scope="module")
def rig(module_daemons):
    return Rig(module_daemons)


@pytest.fixture
def raw(rig):
    with contextlib.closing(RawClient(rig.address, TOKEN, shared_memory=True)) as client:
        yield client


def segments_of(pid):
    """The status of each segment of a mebibyte or more that the process has open, by name."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:afield-" in (name := os.readlink(path)) and path.stat().st_size >= MiB:
                found[name] = path.stat()
    return found


def test_arrays_go_round_the_network_in_segments_that_only_their_user_can_open(rig):
    values = np.arange(4 * MiB)
    with rig.connect() as context:
        before = sum(worker.inward.carried_bytes for worker in rig.workers.values())
        af.zeros(1).wait()
        copy = af.asarray(values).to_device(context.devices[1]).wait()
        held = segments_of(context.workers[1].pid)
        np.testing.assert_array_equal(copy.numpy(), values)
    assert sum(worker.inward.carried_bytes for worker in rig.workers.values()) - before < MiB
    assert held
    assert all(stat.S_IMODE(each.st_mode) == 0o600 and not each.st_nlink for each in held.values())


def test_a_client_in_a_container_uses_grpc_although_it_calls_loopback(rig, daemons):
    contained = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"]).returncode:
        pytest.skip("no process namespace can be made here")
    source = (
        "import sys, numpy, afield as af; af.connect(sys.argv[1]); af.zeros(1).wait(); "
        "print('sum', af.asarray(numpy.ones(2**20)).numpy().sum())"
    )
    before = rig.workers["a"].inward.carried_bytes
    client = daemons.start([*contained, sys.executable, "-c", source, rig.address], ENV)
    client.expect(f"sum {2**20}")
    assert client.wait(60) == 0, client.log
    assert rig.workers["a"].inward.carried_bytes - before > 16 * MiB


def test_no_array_or_tensor_changes_while_segments_are_used_again(rig):
    with rig.connect() as context:
        sizes = [MiB, limits.ADOPTED_BYTES] * 4
        tensors = [af.asarray(np.full(size, n, np.uint8)).wait() for n, size in enumerate(sizes)]
        copies = [x.to_device(context.devices[1]) for x in tensors]
        arrays = [x.numpy() for x in copies]
        for x in tensors:
            x += 100
            x.to_device(context.devices[1]).numpy()
        assert all(af.all(copy == n) for n, copy in enumerate(copies))
    rig.until_empty()
    assert [np.unique(array[::4096]).tolist() for array in arrays] == [[n] for n in range(8)]


def test_a_client_that_keeps_its_arrays_still_reads_through_shared_memory(rig):
    with rig.connect():
        x = af.zeros(limits.ADOPTED_BYTES, dtype=af.uint8).wait()
        before = rig.workers["a"].inward.carried_bytes
        arrays = [(x + n).numpy() for n in range(limits.LENT_TO_CLIENT + 2)]
        assert rig.workers["a"].inward.carried_bytes - before < MiB
    assert [(array.min(), array.max()) for array in arrays] == [(n, n) for n in range(len(arrays))]


def test_descriptors_do_not_grow_with_the_large_tensors_that_are_held(daemons):
    source = """
        import glob, os, resource, numpy as np, afield as af
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

        def segments_open_in(pid):
            # Not all descriptors, since the worker opens some for its helpers meanwhile.
            links = (os.path.realpath(each) for each in glob.glob(f"/proc/{pid}/fd/*"))
            return sum("memfd:" in link for link in links)

        def count(stage):
            context.sync()
            pids = os.getpid(), context.workers[0].pid
            print(stage, *map(segments_open_in, pids))

        with af.connect() as context:
            held = []
            for n in range(40):
                held.append(af.asarray(np.full(2**24, n, np.uint8)).wait())
                if n in (19, 39):
                    count("uploads")
            print("kept", [int(x[-1]) for x in held] == list(range(40)))
            held = [af.asarray(np.full(2**19, n, np.uint8)) for n in range(200)]
            files = [open(os.devnull) for _ in range(50)]
            print("queued", [x.numpy()[-1] for x in held] == list(range(200)))
    """
    client = daemons.script(source)
    assert client.wait(100) == 0, client.log
    early, late = np.array(re.findall(r"uploads (\d+) (\d+)", client.log), int)
    assert early.min() > 0 and (late - early).max() < 5
    assert "kept True\nqueued True" in client.log


def test_only_the_newest_results_of_kernels_keep_their_descriptors():
    segments, pool = [Segment.create(8) for _ in range(2 * REUSABLE_SEGMENTS)], Pool(Segment.create)
    arrays = [adopt_segment(each, pool, np.dtype(np.int64), 1) for each in segments]
    for n, array in enumerate(arrays):
        array[0] = n
    assert np.concatenate(arrays).tolist() == list(range(len(arrays)))
    assert [each for each in segments if each.descriptor >= 0] == segments[REUSABLE_SEGMENTS:]
    del array, arrays
    taken = [pool.take(8) for _ in segments]
    assert set(taken) & set(segments) == set(segments[REUSABLE_SEGMENTS:])


@pytest.mark.script
def test_a_client_frees_what_was_on_its_way_to_a_lost_worker(rig):
    values = np.ones(32 * MiB, np.uint8)
    with rig.connect(shared_memory=False) as context:
        device = context.devices[1]
        af.zeros(1, device=device).wait()
        tracemalloc.start()
        try:
            with rig.workers["b"].inward.stalled():
                x = af.asarray(values, device=device)
                until(lambda: any(device._stream.transfers()["sending to"]))
                rig.workers["b"].process.kill()
                with pytest.raises(af.WorkerLostError):
                    x.wait()
            until(lambda: tracemalloc.get_traced_memory()[0] < MiB, 10)
        finally:
            tracemalloc.stop()
            rig.add_workers("b")


def test_after_a_fork_nobody_elses_write_reaches_an_array_that_was_read(rig, daemons):
    source = """
        import os, sys, afield as af
        with af.connect(sys.argv[1]):
            of_a_closed_context = af.ones(2**22).numpy()
        af.connect(sys.argv[1])
        x = af.ones(2**22)
        written, freed = x.numpy(), x.numpy()
        go, ready = os.pipe()
        if not (child := os.fork()):
            os.read(go, 1)
            print("child", written.sum(), freed.sum(), of_a_closed_context.sum(), flush=True)
            written[:] = of_a_closed_context[:] = 7
            os._exit(0)
        written[0] = of_a_closed_context[0] = 3
        del freed
        assert all((x + n).numpy().min() == 1 + n for n in range(4))
        os.write(ready, b"!")
        os.waitpid(child, 0)
        print("parent", written.sum(), of_a_closed_context.sum())
    """
    client = daemons.script(source, rig.address, env=ENV)
    client.expect(f"child {2.0**22} {2.0**22} {2.0**22}")
    client.expect(f"parent {2.0**22 + 2} {2.0**22 + 2}")
    assert client.wait(60) == 0, client.log


def test_an_array_that_is_read_while_a_fork_is_under_way_is_private_too(rig, daemons):
    source = """
        import os, sys
        read = []
        # Those that are registered first are called last.
        os.register_at_fork(before=lambda: read.append(x.numpy()))
        import afield as af
        af.connect(sys.argv[1])
        x = af.ones(2**22)
        if not os.fork():
            read[0][:] = 7
            os._exit(0)
        os.wait()
        print("parent", read[0].max())
    """
    client = daemons.script(source, rig.address, env=ENV)
    client.expect("parent 1.0")
    assert client.wait(60) == 0, client.log


def test_a_copy_outlives_the_worker_whose_segment_it_is(rig):
    with rig.connect() as context:
        a, b = context.devices
        copy = af.ones(limits.ADOPTED_BYTES, dtype=af.uint8, device=b).to_device(a).wait()
        rig.workers["b"].process.kill()
        rig.add_workers("b")
        with pytest.raises(af.WorkerLostError):
            until(context.sync)
        assert int(af.sum(copy)) == limits.ADOPTED_BYTES


def test_a_killed_client_leaves_no_segment(rig, daemons):
    source = """
        import sys, numpy, afield as af
        context = af.connect(sys.argv[1], lease="2s")
        af.zeros(1).wait()
        x = af.asarray(numpy.ones(2**22))
        y = x.to_device(context.devices[1])
        y.numpy()
        input("ready")
    """
    client = daemons.script(source, rig.address, env=ENV)
    client.expect("ready")
    pids = [worker.process.pid for worker in rig.workers.values()]
    assert all(map(segments_of, pids))
    client.kill()
    until(lambda: not any(map(segments_of, pids)))
    assert not list(Path("/dev/shm").glob("*afield*"))


def test_a_cancelled_upload_leaves_no_pages_in_a_segment_that_the_worker_has_mapped(
    rig, monkeypatch
):
    values, copy = np.ones(8 * MiB), blocks.copy
    with rig.connect() as context:
        pid, manager = context.workers[0].pid, af.CancellationManager()
        af.asarray(values).wait()
        until(lambda: not context.devices[0]._stream.sharing.lent_sizes)
        assert any(each.st_blocks for each in segments_of(pid).values())
        monkeypatch.setattr(blocks, "copy", lambda *given: (manager.cancel(), copy(*given)))
        with pytest.raises(af.CancelledError), manager:
            af.asarray(values)
        until(lambda: not any(each.st_blocks for each in segments_of(pid).values()), 10)


def test_an_array_larger_than_the_hosts_memory_is_refused_before_it_is_written_out(rig):
    with rig.connect(), pytest.raises(MemoryError), af.CancellationManager(timeout=1):
        af.asarray(np.broadcast_to(1.0, (10**7, 10**7 // 8)))


def test_a_client_that_returns_no_segment_is_lent_only_a_few(rig, raw):
    zeros = pb.Definition(op="zeros", results=1)
    zeros.attributes["shape"].tuple.items.add(integer=MiB)
    zeros.attributes["dtype"].dtype = "uint8"
    reads = [word for request in range(12) for word in (pb.READ, request, 1)]
    work = batch(pb.DEFINE, SLOT, 0, SLOT, 1, *reads, number=2, definitions=[zeros])
    ways = []
    for reply in raw.dial(envelope(verdicts=[True]), work):
        ways += [payload.WhichOneof("content") for payload in reply.payloads]
        if len(ways) == 12:
            break
    assert ways == ["segment"] * 8 + [None] * 4


@pytest.fixture
def references(tmp_path):
    """References to memory of this process that holds ones, all but the first of them forged."""
    segment = Segment.create(MiB)
    segment.memory[:] = b"\1" * MiB
    (tmp_path / "afield-file").write_bytes(b"\1" * MiB)
    unsealed = memory_file("afield-unsealed", MiB, seals=0)
    foreign = memory_file("foreign", MiB, SEAL_SHRINK)
    for descriptor in (unsealed, foreign):
        os.write(descriptor, b"\1" * MiB)
    with open(tmp_path / "afield-file", "r+b") as file:
        named = {
            "true": (segment.descriptor, segment.name),
            "a guessed name": (segment.descriptor, "afield-" + "0" * 32),
            "a file": (file.fileno(), "afield-file"),
            "memory that can shrink": (unsealed, "afield-unsealed"),
            "another program's memory": (foreign, "foreign"),
            "no descriptor": (2**20, "afield-" + "1" * 32),
        }
        yield {
            what: pb.Segment(pid=os.getpid(), descriptor=descriptor, name=name)
            for what, (descriptor, name) in named.items()
        }
    os.close(unsealed)
    os.close(foreign)


def test_a_forged_reference_reaches_nothing(raw, references):
    spec, names = {"dtype": "uint8", "shape": [8]}, dict(enumerate(references, 1))
    payloads = [pb.Payload(id=n, spec=spec, segment=references[what]) for n, what in names.items()]
    words = [word for n in names for word in (pb.RECEIVE, n, 0, pb.READ, n, n)]
    read = {}
    for reply in raw.dial(envelope(payloads=payloads), batch(*words, number=2)):
        read |= {names[payload.id]: payload.data for payload in reply.payloads}
        if len(read) == len(names):
            break
    assert read == dict.fromkeys(references, b"") | {"true": b"\1" * 8}
