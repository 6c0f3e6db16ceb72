"""The coordinator's page, in headless Chromium."""

import os
import re
import shlex
import shutil
import signal
from urllib.parse import quote

import pytest

import afield as af
from daemons import AFIELD, afield, until
from rig import frozen

pytestmark = pytest.mark.page
TOKEN = "the token for the page's tests: @/"
ENV = {"AFIELD_TOKEN": TOKEN}
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
# Chromium looks up no name, and so reaches nothing but the test's own server.
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CLIPBOARD = "navigator.clipboard.readText()"
WIDEST = """Math.max(
    ...[...document.querySelectorAll("body *")].map((each) => each.getBoundingClientRect().right)
)"""


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    path = shutil.which(os.environ.get("AFIELD_TEST_BROWSER", "chromium"))
    assert path, "Install Chromium, or name it in AFIELD_TEST_BROWSER."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield browser.new_page(permissions=["clipboard-read", "clipboard-write"])


def test_the_page_follows_a_cluster_from_its_start_to_its_end(daemons, page):
    def shows(selector, pattern):
        until(lambda: re.search(pattern, page.inner_text(selector)), 60)

    def fits_a_phone():
        page.set_viewport_size({"width": 390, "height": 800})
        widest = page.evaluate(WIDEST)
        page.set_viewport_size({"width": 1200, "height": 800})
        return widest <= 390

    def copy_and_run(verb, *more):
        page.click(f"#holders .command:has-text('afield {verb}') button")
        command = until(lambda: re.match(f"afield ({verb} .*)", page.evaluate(CLIPBOARD)))[1]
        assert afield(*shlex.split(command), *more, env=ENV).returncode == 0

    def linger():
        while not af.is_cancelled():
            __import__("time").sleep(0.01)

    coordinator = daemons.coordinator("--http", ":0", "--liveness-timeout", "60s", env=ENV)
    url, requested, problems = coordinator.expect(r"the page is at (\S+)")[1], [], []
    page.on("request", lambda request: requested.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.goto(url.replace("//", f"//anyone:{quote(TOKEN, '')}@"))
    shows("body", "(?s)Degraded.*No worker has joined")

    worker = daemons.worker(coordinator.address, MARKUP, "--allow-code", env=ENV)
    context = daemons.connect(coordinator.address, workers=1, token=TOKEN)
    x = af.zeros(2**17).wait()
    af.Variable(af.zeros(58 * 2**17), MARKUP, MARKUP)
    shows("#workers", re.escape(MARKUP) + rf"\nprocess {worker.pid} on (?s:.*)59\.0 MiB of")
    shows("#holders", rf"(?s)Container <img.*58\.0 MiB.*discard.*{context.id}.*1\.0 MiB")
    shows("#total-memory", r"^59\.0 MiB$")
    shows("#state", "Healthy")

    def is_seen_at_work():
        for _ in range(100):
            (x + 1).wait()
        pattern = r"second\n[1-9](?s:.*)(small ops|add)\nat test_page\.py"
        return re.search(pattern, page.inner_text("main"))

    until(is_seen_at_work, 60)
    shows("#total-rate", "^0$")

    lingering = af.py_function(linger, shape=(), dtype="int64")()
    shows("#running", r"py_function(?s:.*)test_page\.py:\d+")
    page.dblclick("#running .client code")
    selected = page.evaluate("getSelection().toString()")
    seen = len(requested)
    until(lambda: page.title() and len(requested) > seen + 1)
    assert page.evaluate("getSelection().toString()") == selected == str(context.id)
    assert fits_a_phone()
    copy_and_run("cancel", "--reason", MARKUP)
    with pytest.raises(af.CancelledError):
        lingering.wait()
    shows("#failures", f"(?s)CancelledError.*{re.escape(MARKUP)}.*process {os.getpid()}")
    shows("#running", "Nothing is running")

    worker.send_signal(signal.SIGSTOP)
    shows("#workers", r"No answer for [\d.]+ s\s+It held 59\.0 MiB [\d.]+ s ago")
    shows("#state", "Degraded")
    shows("#total-memory", "^Unknown$")
    assert not re.search("Nothing is running|\\b0 B", page.inner_text("main")) and fits_a_phone()
    copy_and_run("close")
    shows("#failures", f"(?s)an operator closed it.*{context.id}, ended")
    worker.kill()
    shows("#problems", "was lost .* ago: its process has ended")
    shows("#holders", "1 lost variable")
    assert not problems and not page.query_selector("main img, main script")
    assert all(
        re.sub("//.*@", "//", each).startswith(url) and "?" not in each for each in requested
    )
    assert not any("@" in each for each in requested if "status.json" in each)

    with frozen(coordinator.pid):
        shows("body", r"(?s)does not answer.*as of [\d.]+ s ago")
    shows("#state", "Degraded")
    coordinator.terminate()
    shows("#state", "does not answer")
    assert coordinator.wait() == 0 and "Traceback" not in coordinator.log


def test_the_page_shows_names_and_runs_and_its_command_frees_one(daemons, page, tmp_path):
    cluster = daemons.up("--allow-code", env=ENV)
    there, name = ENV | {"AFIELD_ADDRESS": cluster.address}, f"it's $& {MARKUP}"
    (script := tmp_path / "heat.py").write_text("import numpy; u = numpy.ones((512, 256))")
    assert afield("run", "--name", name, script, env=there).returncode == 0
    served = daemons.start([*AFIELD, "page", "--no-browser"], there)
    url, password = served.expect(r"is at (\S+) (?s:.*), is (\S+)\n").groups()
    page.goto(url.replace("//", f"//anyone:{password}@"))
    until(lambda: "exited with status 0" in page.inner_text("body"))
    assert name in page.inner_text("#names") and "u: float64 [512, 256]" in page.inner_text(
        "#names"
    )
    assert "1.0 MiB" in page.inner_text("#holders")
    page.click("#names .command button")
    command = until(lambda: re.match("afield (close .*)", page.evaluate(CLIPBOARD)))[1]
    assert afield(*shlex.split(command), env=ENV).returncode == 0
    until(lambda: page.is_hidden("#names"))
