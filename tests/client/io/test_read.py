import io
import itertools
import os
import threading

import numpy as np
import pytest
import safetensors.numpy

import afield as af
from afield_service.worker.stateful_ops.data.stores.local import LocalFile
from daemons import Daemons, afield, free_address
from web_server import WebServer

MiB = 2**20


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def server():
    with WebServer() as started:
        yield started


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [None, slice(2, 5), (-3, None), range(4, 4), [5, 99]])
def test_a_npy_file_is_read_whole_or_by_rows(ctx, tmp_path, order, rows):
    array = np.arange(7 * 3 * 2, dtype=">i4").reshape((7, 3, 2), order=order)
    np.save(tmp_path / "a.npy", array)
    x = af.read(tmp_path / "a.npy", rows=rows, device=ctx.devices[1])
    key = slice(*rows) if isinstance(rows, tuple | list) else slice(None) if rows is None else rows
    np.testing.assert_array_equal(x.numpy(), array[key].astype("int32"), strict=True)
    assert x.device is ctx.devices[1]
    x += 1


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3, 700_001), (700_001, 3), (1000, 700, 2)])
def test_rows_come_out_the_same_from_many_blocks(ctx, tmp_path, order, shape):
    array = np.arange(np.prod(shape), dtype=float).reshape(shape, order=order)
    np.save(tmp_path / "a.npy", array)
    for rows in slice(None), slice(1, None), slice(1, 2), slice(shape[0] // 3, -1):
        assert np.array_equal(af.read(tmp_path / "a.npy", rows=rows).numpy(), array[rows])


@pytest.mark.parametrize("space", [b" ", b"\n\t"])
def test_a_safetensors_header_may_start_with_whitespace(ctx, tmp_path, space):
    whole = safetensors.numpy.save({"w": np.arange(3.0)})
    length = int.from_bytes(whole[:8], "little") + len(space)
    (path := tmp_path / "a.safetensors").write_bytes(
        length.to_bytes(8, "little") + space + whole[8:]
    )
    assert af.read(path).tolist() == af.load(path)["w"].tolist() == [0, 1, 2]


def test_a_tensor_of_a_safetensors_file_never_passes_the_client(ctx, tmp_path):
    table = np.arange(200_000, dtype=np.float32).reshape(-1, 100)
    safetensors.numpy.save_file({"table": table, "other": table[0]}, tmp_path / "a.safetensors")
    before = ctx.stats()
    x = af.read(tmp_path / "a.safetensors", name="table", rows=(10, 1900))
    after = ctx.stats()
    assert (
        after.bytes_sent + after.bytes_received < before.bytes_sent + before.bytes_received + 5000
    )
    np.testing.assert_array_equal(x.numpy(), table[10:1900], strict=True)
    af.save(tmp_path / "ours", af.asarray(2j))
    assert af.read(tmp_path / "ours").item() == 2j


def test_a_private_cluster_finds_a_path_as_its_client_would(ctx, tmp_path, monkeypatch):
    np.save(tmp_path / "größe 1.npy", 5)
    monkeypatch.chdir(tmp_path)
    for typed in ("größe 1.npy", " ./größe 1.npy\n", f"FILE://{tmp_path}/größe 1.npy"):
        assert af.read(typed).item() == 5


def test_bad_input_is_named_at_the_call(ctx, tmp_path, server):
    whole = npy(np.ones((4, 4)))
    files = {"a": whole, "cut": whole[:-1], "header": whole[:40], "image": b"\x89PNG\r\n\x1a\n\0\0"}
    files |= {"objects": npy(np.array([{}])), "one": npy(1), "empty": b""}
    files["two"] = safetensors.numpy.save({"w": np.ones(1), "b": np.ones(1)})
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    for name, options, error, message in [
        ("absent", {}, FileNotFoundError, "absent"),
        ("", {}, IsADirectoryError, "directory"),
        ("pipe", {}, ValueError, "not a regular file"),
        ("cut", {}, ValueError, "is truncated"),
        ("header", {}, ValueError, "truncated or damaged .npy header"),
        ("empty", {}, ValueError, "is empty"),
        ("image", {}, ValueError, "in some other format. A worker reads"),
        ("a", {"columns": [0]}, ValueError, "is no table"),
        ("a", {"columns": []}, ValueError, "one or more names or places"),
        ("a", {"dtype": str}, TypeError, "cannot hold dtype"),
        ("objects", {}, TypeError, "cannot hold dtype object"),
        ("one", {"rows": (0, 1)}, IndexError, "no rows"),
        ("a", {"rows": slice(0, 4, 2)}, ValueError, "one run of rows"),
        ("a", {"rows": 3}, ValueError, "one run of rows"),
        ("a", {"name": "w"}, ValueError, "Leave out `name`"),
        ("two", {}, ValueError, r"Choose one with `name`: \['b', 'w'\]"),
        ("two", {"name": "W"}, KeyError, "no tensor 'W'"),
    ]:
        with pytest.raises(error, match=message):
            af.read(tmp_path / name, **options)
    with pytest.raises(FileNotFoundError, match="no file at http"):
        af.read(f"{server.url}/absent.npy")


def test_rows_over_http_fetch_little_else(ctx, server):
    array = np.arange(3 * MiB, dtype=np.float64).reshape(-1, 1024)
    server.files["/a.npy"] = npy(array)
    x = af.read(f"{server.url}/a.npy", rows=(2000, 2100))
    np.testing.assert_array_equal(x.numpy(), array[2000:2100])
    assert server.bytes_served <= x.nbytes + MiB // 4


def test_ranges_are_fetched_side_by_side(ctx, server):
    server.files["/a.npy"] = npy(np.ones(2 * MiB - 16))
    gets, four = itertools.count(), threading.Barrier(4, timeout=20)
    server.before_get = lambda: next(gets) and four.wait()
    assert af.read(f"{server.url}/a.npy").all()


@pytest.mark.parametrize("failing", range(4))
def test_one_503_fails_no_read(ctx, server, failing):
    server.files["/a.npy"] = npy(np.arange(100_000))
    server.statuses = [None] * failing + [503]
    assert af.read(f"{server.url}/a.npy")[-1].item() == 99_999
    assert not server.statuses


def test_a_server_that_refuses_is_named(ctx, server):
    server.files["/a.npy"], server.statuses = npy([1]), [403] * 2
    with pytest.raises(PermissionError, match=r"cannot read http://127.*403") as caught:
        af.read(server.url.replace("//", "//ann:secret@") + "/a.npy")
    assert "secret" not in str(caught.value)


def test_http_proxy_is_used(server, monkeypatch):
    # Nothing listens at this port, and a proxy is asked for the whole URL.
    server.files[url := f"http://{free_address()}/a.npy"] = npy([7])
    monkeypatch.setenv("http_proxy", server.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    with af.connect():
        assert af.read(url).tolist() == [7]


def test_a_server_without_ranges_is_read_as_a_stream(ctx, server):
    array = np.arange(MiB, dtype=np.float64).reshape(-1, 1024)
    server.files["/a.npy"], server.has_ranges = npy(array), False
    for rows in (slice(None), slice(900, 910)):
        np.testing.assert_array_equal(
            af.read(f"{server.url}/a.npy", rows=rows).numpy(), array[rows]
        )


@pytest.mark.parametrize("validators", [None, {}, {"ETag": '"same"'}])
def test_a_changed_file_of_the_same_size_is_never_served_stale(ctx, server, validators):
    if validators is not None:
        server.validators = lambda content: validators
    for value in (1, 2):
        server.files["/a.npy"] = npy([value])
        assert af.read(f"{server.url}/a.npy").tolist() == [value]


def test_a_file_that_changes_during_a_read_is_refused(ctx, server):
    versions = iter(npy(np.full(MiB // 2, value)) for value in range(9))
    server.before_get = lambda: server.files.update({"/a.npy": next(versions)})
    server.before_get()
    with pytest.raises(OSError, match="changed while it was being read"):
        af.read(f"{server.url}/a.npy")
    server.before_get = lambda: None
    assert af.unique_values(af.read(f"{server.url}/a.npy")).size == 1


def test_a_cancel_frees_the_worker_from_a_server_that_does_not_answer(ctx, server):
    manager, test_is_over = af.CancellationManager(), threading.Event()
    server.files["/a.npy"] = npy([1])
    server.before_get = lambda: (manager.cancel(), test_is_over.wait())
    try:
        with manager, pytest.raises(af.CancelledError):
            af.read(f"{server.url}/a.npy")
        x = af.zeros(3)
        # A write waits for any kernel that is still winding down.
        x += 1
        x.wait(timeout=20)
    finally:
        test_is_over.set()


class TestADaemon:
    @pytest.fixture(scope="class")
    @classmethod
    def scene(cls, tmp_path_factory):
        top = tmp_path_factory.mktemp("roots")
        (top / "my data/deep").mkdir(parents=True)
        (top / "my data-2").mkdir()
        for name in ("secret", "my data/deep/a", "my data-2/secret"):
            np.save(top / name, [7])
        (top / "my data/out.npy").symlink_to(top / "secret.npy")
        (top / "my data/up").symlink_to(top)
        (top / "my data/in.npy").symlink_to(top / "my data/deep/a.npy")
        with WebServer() as server, Daemons(top) as daemons:
            server.files = dict.fromkeys(["/pub/a.npy", "/secret.npy", "/public.npy"], npy([7]))
            server.redirects["/pub/away.npy"] = "/secret.npy"
            roots = "--data-root", top / "my data", "--data-root", f"{server.url}/pub"
            limits = "--memory-limit", "32MiB", "--transport-deadline", "3s"
            daemons.connect(daemons.up(*roots, *limits).address)
            yield top, server

    def test_reads_under_its_roots(self, scene):
        top, server = scene
        for url in ("deep/a.npy", top / "my data/in.npy", f"{server.url}/pub/a.npy"):
            assert af.read(url).tolist() == [7]

    def test_reads_nothing_else(self, scene):
        top, server = scene
        paths = ["../secret.npy", "out.npy", "up/secret.npy", "deep/../../absent.npy"]
        paths += [top / "secret.npy", top / "my data-2/secret.npy", f"file://{top}/secret.npy"]
        tails = ["/secret.npy", "/public.npy", "/pub/../secret.npy", "/pub/%2e%2E/secret.npy"]
        tails += ["/pub/%252e%252e%252fsecret.npy", "/pub/a.npy?file=secret", "/pub/away.npy"]
        urls = [server.url + tail for tail in tails] + ["memory://secret.npy"]
        for url in [*paths, *urls, f"{server.url}/pub/a.npy::file://{top}/secret.npy"]:
            with pytest.raises(PermissionError, match="data roots"):
                af.read(url)
        assert set(server.asked) <= {"/pub/a.npy", "/pub/away.npy"}

    def test_keeps_to_its_memory_limit(self, scene):
        np.save(scene[0] / "my data/large.npy", np.ones((40, MiB), np.uint8))
        with pytest.raises(af.ResourceExhaustedError, match="--memory-limit"):
            af.read("large.npy")
        assert af.read("large.npy", rows=(0, 24)).shape == (24, MiB)

    def test_gives_up_on_a_silent_server(self, scene):
        _, server = scene
        test_is_over = threading.Event()
        server.files["/pub/slow.npy"], server.before_get = npy([1]), test_is_over.wait
        try:
            with pytest.raises(TimeoutError, match="no progress for 3 s"):
                af.read(f"{server.url}/pub/slow.npy")
        finally:
            test_is_over.set()


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path):
    np.save(tmp_path / "a.npy", 1)
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(NotADirectoryError):
        LocalFile(f"{tmp_path.resolve()}/link/a.npy")


def test_a_daemon_without_a_root_reads_nothing(daemons, tmp_path):
    np.save(tmp_path / "a.npy", 1)
    daemons.connect(daemons.up().address)
    with pytest.raises(PermissionError, match="Start it with --data-root"):
        af.read(tmp_path / "a.npy")


def test_a_root_that_is_no_folder_is_refused_at_the_start(tmp_path):
    done = afield("worker", env={"AFIELD_DATA_ROOT": f"{tmp_path},{tmp_path}/no such"})
    assert done.returncode and f"'{tmp_path}/no such' is neither a folder nor a URL" in done.stderr
