"""The coordinator's page, in headless Chromium."""

import os
import re
import shutil
import signal

import pytest

import afield as af
from daemons import afield, until

pytestmark = pytest.mark.page
TOKEN = "a token that is for tests"
ENV = {"AFIELD_TOKEN": TOKEN}
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
# Chromium looks up no name, and so reaches nothing but the test's own server.
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    path = shutil.which(os.environ.get("AFIELD_TEST_BROWSER", "chromium"))
    assert path, "Install Chromium, or name it in AFIELD_TEST_BROWSER."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield browser.new_page(http_credentials={"username": "anyone", "password": TOKEN})


def test_the_page_follows_a_cluster_from_its_start_to_its_end(daemons, page):
    def shows(selector, pattern):
        until(lambda: re.search(pattern, page.inner_text(selector)), 60)

    def linger():
        while not af.is_cancelled():
            __import__("time").sleep(0.01)

    coordinator = daemons.coordinator("--http", ":0", "--liveness-timeout", "60s", env=ENV)
    url, requested, problems = coordinator.expect(r"the page is at (\S+)")[1], [], []
    page.on("request", lambda request: requested.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.goto(url)
    shows("#workers", "No worker has joined")

    worker = daemons.worker(coordinator.address, MARKUP, "--allow-code", env=ENV)
    context = daemons.connect(coordinator.address, workers=1, token=TOKEN)
    x = af.zeros(2**17).wait()
    shows("#workers", re.escape(MARKUP) + r"(?s:.*)1\.0 MiB of")
    shows("#contexts", f"{context.id}")

    def is_seen_at_work():
        for _ in range(100):
            (x + 1).wait()
        return re.search(r"second\n[1-9](?s:.*)(small ops|add)\t", page.inner_text("main"))

    until(is_seen_at_work, 60)
    shows("#total-rate", "^0$")

    lingering = af.py_function(linger, shape=(), dtype="int64")()
    shows("#running", r"py_function(?s:.*)test_page\.py:\d+")
    page.dblclick("#running code")
    selected = page.evaluate("getSelection().toString()")
    seen = len(requested)
    until(lambda: page.title() and len(requested) > seen + 1)
    assert page.evaluate("getSelection().toString()") == selected == str(context.id)
    afield("cancel", selected, "--address", coordinator.address, "--reason", MARKUP, env=ENV)
    with pytest.raises(af.CancelledError):
        lingering.wait()
    shows("#failures", "CancelledError.*" + re.escape(MARKUP))
    shows("#running", "Nothing is running")

    worker.send_signal(signal.SIGSTOP)
    shows("#workers", "No answer")
    context.close()
    worker.kill()
    shows("#failures", "WorkerLostError")
    assert not problems and not page.query_selector("main img, main script")
    assert all(each.startswith(url) and "?" not in each for each in requested)

    coordinator.terminate()
    shows("#state", "does not answer")
    assert coordinator.wait() == 0 and "Traceback" not in coordinator.log
