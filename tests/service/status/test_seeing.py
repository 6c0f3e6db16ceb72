"""`afield status`, the metrics and the logs, and who may see the page."""

import base64
import json
import os
import re
import shlex
import socket
import ssl
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_service.status import stop_commands
from daemons import afield, free_address, status, until
from watchers import status_now

TOKEN = "pâss:word-of-some-length"
ENV = {"AFIELD_TOKEN": TOKEN}
BEARER = {"Authorization": f"Bearer {TOKEN}".encode()}
ODD_NAME = 'w"\\{}'
ODD_TEXT = "<b>odd</b>\x1b[2J\n2026-01-01 00:00:00,000 ERROR forged"
LIMIT_BYTES = 2**27
PAGE_AT = r"the page is at (\S+)/ "


def get(url, headers=None, tls=None, method="GET"):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )
    try:
        answer = opener.open(
            urllib.request.Request(url, None, headers or {}, method=method), None, 30
        )
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.read().decode()


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


@pytest.fixture(scope="module")
def cluster(module_daemons):
    cluster = module_daemons.coordinator("--http", ":0", "--log-format", " JSON", env=ENV)
    cluster.page = cluster.expect(PAGE_AT)[1]
    flags = "--allow-code", "--memory-limit", LIMIT_BYTES
    cluster.worker = module_daemons.worker(cluster.address, ODD_NAME, *flags, env=ENV)
    return cluster


@pytest.fixture
def client(cluster):
    with af.connect(cluster.address, workers=1, token=TOKEN) as context:
        yield context


def data(cluster):
    return json.loads(get(f"{cluster.page}/status.json", BEARER)[1])


def metrics(cluster):
    families = text_string_to_metric_families(get(f"{cluster.page}/metrics", BEARER)[1])
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.labels in ({}, {"worker": ODD_NAME}) for sample in samples)
    return {sample.name.removeprefix("afield_"): sample.value for sample in samples}


def test_metrics_count_exactly_and_keep_the_counts_of_a_closed_context(cluster, client):
    before = until(lambda: "worker_up" in (found := metrics(cluster)) and found)
    x, large = af.asarray(np.zeros(1000)), af.zeros(2**20)
    for _ in range(500):
        x = x + 1
    x += (large * 2 + 1).min()
    assert x.numpy()[0] == 501
    del large
    with pytest.raises(IndexError):
        x[af.asarray([1000])].wait()
    stats = client.stats()
    grown = {
        "worker_ops_total": stats.ops,
        "worker_failures_total": 1,
        "worker_received_bytes_total": stats.bytes_sent,
        "worker_sent_bytes_total": 8000,
    }
    counts = {name: before[name] + more for name, more in grown.items()} | {"worker_up": 1}
    held = {"contexts": 1, "worker_memory_bytes": stats.live_bytes}
    until(lambda: (counts | held).items() <= metrics(cluster).items())
    client.close()
    until(lambda: (counts | dict.fromkeys(held, 0)).items() <= metrics(cluster).items())


def test_status_shows_what_runs_and_what_failed_and_logs_name_the_context(cluster, client):
    def fail():
        raise ValueError(ODD_TEXT)

    def linger():
        while not af.is_cancelled():
            __import__("time").sleep(0.01)

    for _ in range(3):
        with pytest.raises(ValueError, match="odd"):
            af.py_function(fail, shape=(), dtype="int64")().wait()
    lingering = af.py_function(linger, shape=(2**20,), dtype="int64")()
    [work] = until(lambda: [work for work in data(cluster)["running"] if work["site"]])
    assert (work["op"], work["context"]) == ("py_function", str(client.id))
    assert data(cluster)["holders"][0]["held_bytes"] >= lingering.nbytes
    text = afield("status", "--address", cluster.address, env=ENV).stdout
    assert re.search(rf"\npy_function +[\d.]+ s +\S+ +{client.id} +test_seeing.py:\d+", text)
    assert re.search(rf"\nValueError \(x3\) .*{client.id} +test_seeing.py:\d+ .*<b>odd", text)
    assert "\x1b" not in text

    afield("cancel", client.id, "--address", cluster.address, "--reason", ODD_TEXT, env=ENV)
    with pytest.raises(af.CancelledError):
        lingering.wait()
    newest = status(cluster.address, ENV)["failures"][0]
    assert newest["kind"] == "CancelledError" and newest["message"].endswith(ODD_TEXT)

    records = [json.loads(line) for line in cluster.log.splitlines()]
    opened, cancelled = [r for r in records if r.get("context") == str(client.id)]
    assert "opened" in opened["message"] and cancelled["message"].endswith(ODD_TEXT)
    [line] = [line for line in cluster.worker.log.splitlines() if "forged" in line]
    assert f"context {client.id}: py_function failed" in line and r"</b>\x1b[2J\n2026" in line


def next_line():
    return f"test_seeing.py:{sys._getframe(1).f_lineno + 1} "


def test_contexts_and_containers_hold_the_memory_and_add_up_to_it(cluster, client):
    container = "it's \x1b[2J odd"
    af.Variable(af.zeros(58 * 2**17), "weights", container)
    af.Variable(af.zeros(1), "step", container)
    x, named = af.zeros(2**17).wait(), 58 * 2**20 + 8
    held = named + x.nbytes
    seen = until(lambda: (now := data(cluster))["memory"]["held_bytes"] == held and now)
    [worker] = seen["workers"]
    holders = [(h.get("container", h["context"]), h["by_worker"]) for h in seen["holders"]]
    assert holders == [(container, {ODD_NAME: named}), (str(client.id), {ODD_NAME: x.nbytes})]
    assert sum(holder["held_bytes"] for holder in seen["holders"]) == worker["held_bytes"] == held
    free = seen["memory"]["limit_bytes"] - held
    assert seen["memory"]["free_bytes"] == worker["free_bytes"] == free
    expected = {"memory_bytes": held, "memory_free_bytes": free}
    expected |= {f"worker_{name}": value for name, value in expected.items()}
    expected |= {"worker_container_bytes": named, "worker_context_bytes": x.nbytes, "healthy": 1}
    assert expected.items() <= metrics(cluster).items()

    text = afield("status", "--address", cluster.address, env=ENV).stdout
    assert "is healthy" in text and "Memory: 59 MiB held" in text and "\x1b" not in text
    assert re.search(r"\ncontainer .* 2 variable\(s\) +58 MiB", text)
    eval(text.splitlines()[-1].strip())
    until(lambda: metrics(cluster)["worker_container_bytes"] == 8)
    af.Variable.discard("step", container)


@pytest.mark.parametrize("step", ["x = x + 1", "x += 1", "x = x + 1; x[0].item()"])
def test_a_loop_of_small_ops_shows_its_line_and_its_client(cluster, client, step):
    loop = compile(f"for _ in range(200):\n    {step}\nx.wait()", "loop.py", "exec")
    names = {"x": af.zeros(4)}

    def work_seen():
        exec(loop, names)
        running = status_now(cluster.address, TOKEN)["running"]
        return [work for work in running if not work["op"] and work["context"] == str(client.id)]

    [work] = until(work_seen)
    assert work["site"] == "loop.py:2 in <module>" and f"process {os.getpid()}" in work["client"]


def test_a_failed_upload_has_its_line_and_keeps_its_client_after_the_context_ends(cluster, client):
    af.asarray(np.zeros(1)).wait()
    line = next_line()
    too_large = af.asarray(np.zeros(LIMIT_BYTES + 1, np.uint8))
    af.asarray(np.zeros(1)).wait()
    with pytest.raises(af.ResourceExhaustedError, match=f"issued at .*{line}"):
        too_large.wait()
    client.close()
    failure = status_now(cluster.address, TOKEN)["failures"][0]
    assert line in failure["site"] and not failure["context_is_open"]
    assert failure["context"] == str(client.id) and f"process {os.getpid()}" in failure["client"]


@pytest.mark.parametrize(
    ("called", "host"),
    [("hub.example:80", "hub.example"), ("[::1]", "[::1]"), ("0.0.0.0:1", None), ("a';b", None)],
)
def test_the_pages_commands_name_the_host_that_the_browser_called(called, host):
    told = stop_commands.for_page(Address("0.0.0.0", 7410), Access(TOKEN, tls=False), called)
    address = f"{host or socket.gethostname()}:7410"
    words = ["afield", "close", "CONTEXT", "--address", address, "--no-tls"]
    assert shlex.split(told["commands"]["close"]) == words
    assert "[" not in re.sub("'.*'", "", told["commands"]["cancel"])


@pytest.mark.parametrize("path", ["/", "/page.js", "/status.json", "/metrics"])
def test_everything_needs_the_token_which_is_never_taken_from_a_url_or_logged(cluster, path):
    url = cluster.page + path
    wrong = [{}, basic("pâss"), {"Authorization": "Basic %"}, {"Authorization": "Bearer"}]
    for headers in wrong:
        code, body = get(f"{url}?token=p%C3%A2ss:word-of-some-length", headers)
        assert code == 401 and "needs the cluster's token" in body
    assert get(url, BEARER)[0] == get(url, basic(f"{TOKEN} "))[0] == 200
    assert get(url, BEARER, method="POST")[0] == 405
    assert "ss:word" not in cluster.log


def test_up_passes_on_the_log_format_and_says_where_the_pages_password_is(daemons):
    up = daemons.up("--http", "127.0.0.1:0", "--log-format", "json")
    page = up.expect(PAGE_AT)[1]
    with open(up.expect(r'password is the token in ([^"]+)')[1]) as file:
        password = basic(file.read().strip())
    assert (get(f"{page}/metrics")[0], get(f"{page}/metrics", password)[0]) == (401, 200)
    assert get(f"{page}/../server.py", password)[0] == 404
    records = [json.loads(line) for line in up.log.splitlines() if "is ready at" not in line]
    assert "afield.worker" in {record["logger"] for record in records}


def test_the_page_keeps_to_the_clusters_mutual_tls(daemons, tmp_path):
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.1")
    files = {"ca": authority.cert_pem, "cert": identity.cert_chain_pems[0]}
    flags = ["--http", ":0", "--mutual-tls"]
    for name, blob in (files | {"key": identity.private_key_pem}).items():
        blob.write_to_path(tmp_path / name)
        flags += [f"--tls-{name}", tmp_path / name]
    page = daemons.coordinator(*flags, env=ENV).expect(PAGE_AT)[1]
    tls = ssl.create_default_context(cafile=tmp_path / "ca")
    for url in (page, page.replace("https:", "http:")):
        with pytest.raises(OSError):
            get(url, BEARER, tls)
    identity.configure_cert(tls)
    assert page.startswith("https:") and (get(page, BEARER, tls)[0], get(page, {}, tls)[0]) == (
        200,
        401,
    )


def test_a_page_that_cannot_be_served_stops_the_coordinator_with_one_line(cluster):
    taken = cluster.page.removeprefix("http://")
    for address, cause in {
        taken: "--http",
        "0.0.0.0:0": "--tls-cert and --tls-key, or --no-tls",
    }.items():
        done = afield("coordinator", "--listen", free_address(), "--http", address)
        [line] = done.stderr.splitlines()
        assert done.returncode == 1 and address in line and cause in line
