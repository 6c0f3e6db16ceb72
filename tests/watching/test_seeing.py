"""`afield status`, the metrics and the logs, and who may see the page."""

import base64
import json
import re
import ssl
import urllib.error
import urllib.request

import numpy as np
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

import afield as af
from daemons import afield, free_address, status, until

TOKEN = "pâss:word-of-some-length"
ENV = {"AFIELD_TOKEN": TOKEN}
BEARER = {"Authorization": f"Bearer {TOKEN}".encode()}
ODD_NAME = 'w"\\{}'
ODD_TEXT = "<b>odd</b>\x1b[2J\n2026-01-01 00:00:00,000 ERROR forged"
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
    cluster.worker = module_daemons.worker(cluster.address, ODD_NAME, "--allow-code", env=ENV)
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
    lingering = af.py_function(linger, shape=(), dtype="int64")()
    [work] = until(lambda: [work for work in data(cluster)["running"] if work["site"]])
    assert (work["op"], work["context"]) == ("py_function", str(client.id))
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
