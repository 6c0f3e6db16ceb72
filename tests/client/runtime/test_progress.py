"""Progress bars on a real terminal, in a pipe and in a real kernel, and the HTML of a context."""

import os
import re
import sys
import textwrap

import pexpect
import pytest
from jupyter_client.manager import start_new_kernel

TOKEN = {"AFIELD_TOKEN": "a token that is for tests"}
SLOW_WORKER = """
import sys, time
from afield_proto.stream.inbox import Inbox
from afield_service import cli

read_chunk = Inbox._read_chunk
Inbox._read_chunk = lambda self, chunk: time.sleep(len(chunk) / 5e6) or read_chunk(self, chunk)
cli.main(["worker", "--coordinator", sys.argv[1], "--name", "worker-slow"])
"""
PRELUDE = """
import os, sys, time
import numpy as np
import afield as af

af._runtime.progress.PATIENCE_S = 0.2
# On a loaded machine, drawing can take seconds.
af._runtime.progress._ERASING_S = af._runtime.progress._ABANDONED_S = 60
ctx = af.connect({address!r}, workers=2, shared_memory=False)

def until_told(step):
    def wait():
        print("from afar")
        while not os.path.exists(f"{folder}/{{step}}"):
            time.sleep(0.01)
        return 1
    return af.py_function(wait, shape=(), dtype="int64")()
"""


@pytest.fixture(scope="module")
def cluster(module_daemons):
    cluster = module_daemons.up("--allow-code", env=TOKEN)
    module_daemons.script(SLOW_WORKER, cluster.address, env=TOKEN)
    return cluster


@pytest.fixture
def prelude(cluster, tmp_path):
    return PRELUDE.format(address=cluster.address, folder=tmp_path)


@pytest.fixture
def on_terminal(prelude, tmp_path):
    children = []

    def start(source, **env):
        (script := tmp_path / "job.py").write_text(prelude + textwrap.dedent(source))
        env = os.environ | TOKEN | {"LC_ALL": "C.UTF-8"} | env
        child = pexpect.spawn(sys.executable, [str(script)], 60, env=env, encoding="utf-8")
        children.append(child)
        return child

    yield start
    for child in children:
        child.close(force=True)


def last_line(output):
    """What a terminal shows of it."""
    shown = ""
    for part in output.rpartition("\n")[2].split("\r"):
        shown = part + shown[len(part) :]
    return shown.strip()


def test_a_terminal_shows_the_op_and_the_count_and_is_clean_after_ctrl_c(on_terminal, tmp_path):
    child = on_terminal(
        """
        kept = af.arange(3)
        try:
            (until_told("first") + until_told("never")).item()
        except KeyboardInterrupt:
            print("<stopped>", kept + 1)
        """
    )
    child.expect(r"afield: py_function on worker-0 \(job.py:\d+\) +\d+%.* \d+/\d+ ops")
    (tmp_path / "first").touch()
    child.expect(r"[1-9]\d*%[^\r]* ops")
    bar = child.after
    child.sendintr()
    child.expect_exact("<stopped> [1 2 3]")
    assert last_line(bar + child.before) == ""
    child.expect(pexpect.EOF)
    assert "Traceback" not in child.before and child.wait() == 0


def test_a_terminal_shows_the_bytes_of_an_upload_a_read_and_a_copy(on_terminal, tmp_path):
    child = on_terminal(
        f"""
        from afield_proto.stream.inbox import Inbox
        from afield_proto.stream.outbox import Outbox

        def slowed(method, step, size):
            def call(self, argument):
                time.sleep(0 if os.path.exists(f"{tmp_path}/{{step}}") else size(argument) / 5e6)
                return method(self, argument)
            return call

        Outbox.poll = slowed(Outbox.poll, "up", int)
        Inbox._read_chunk = slowed(Inbox._read_chunk, "down", len)
        print("<sum>", af.asarray(np.ones(2**23)).numpy().sum())
        af.ones(2**23).to_device(ctx.devices[1]).wait()
        """
    )
    for step, label in {"up": "sending to", "down": "reading from"}.items():
        child.expect(rf"afield: {label} worker-0 +[1-9]\d?%[^\r]*/64.0MiB")
        (tmp_path / step).touch()
    child.expect_exact(f"<sum> {2.0**23}")
    child.expect(r"afield: copying to worker-slow +[1-9]\d?%[^\r]*/64.0MiB")


QUIET = """
try:
    until_told("never").wait(timeout=0.8)
except TimeoutError:
    print("<tqdm>", "tqdm" in sys.modules, flush=True)
    ctx._session.scopes.root.cancel(af.CancelledError("the work was cancelled"))
"""


def test_a_pipe_gets_no_bar(daemons, prelude):
    script = daemons.script(prelude + QUIET, env=TOKEN)
    assert script.wait(60) == 0
    assert script.log.replace("from afar\n", "") == "<tqdm> False\n"


@pytest.mark.parametrize(
    ("setup", "env"),
    [
        ("", {"AFIELD_PROGRESS": " Off"}),
        ("", {"TQDM_DISABLE": "1"}),
        ("af._runtime.progress.PATIENCE_S = 60", {}),
    ],
)
def test_a_terminal_gets_none_when_told_so_or_for_a_short_wait(on_terminal, setup, env):
    child = on_terminal(setup + QUIET, **env)
    child.expect_exact("<tqdm> False")
    assert "afield:" not in child.before


def test_the_variables_for_a_programs_own_bars_neither_break_it_nor_leave_it_behind(on_terminal):
    settings = (
        "ASCII=1 BAR_FORMAT={x} COLOUR=dull DELAY=99 DISABLE=0 FILE=log GUI=1 INITIAL=3 LEAVE=1 "
        "LOCK_ARGS=no NCOLS=0 NROWS=1 POSITION=2 POSTFIX=x TOTAL=1 UNIT_SCALE=1 WRITE_BYTES=1"
    )
    child = on_terminal(
        """
        try:
            (until_told("never") + 1).item()
        except KeyboardInterrupt:
            print("<stopped>")
        """,
        **dict(f"TQDM_{each}".split("=") for each in settings.split()),
    )
    assert child.expect([r"afield: py_function on worker-0 [^\r]* ops", "Traceback"], 30) == 0
    shown = child.before + child.after
    child.sendintr()
    child.expect_exact("<stopped>")
    assert last_line((shown + child.before).replace("^C", "")) == ""
    assert not re.search("Traceback|Warning", shown + child.before)


@pytest.mark.script
def test_a_notebook_shows_the_context_and_a_bar_that_an_interrupt_removes(prelude, tmp_path):
    env = os.environ | TOKEN | {"IPYTHONDIR": str(tmp_path)}
    manager, kernel = start_new_kernel(cwd=str(tmp_path), env=env)
    shown = []

    def run(code, on_markup=lambda markup: None):
        def hook(message):
            if "data" in message["content"]:
                shown.append(message["content"]["data"].get("text/html", ""))
                on_markup(shown[-1])

        return kernel.execute_interactive(code, timeout=60, output_hook=hook)["content"]

    def interrupt_once(markup):
        if "py_function on worker-0" in markup and sum("py_function" in s for s in shown) == 1:
            manager.interrupt_kernel()

    try:
        assert run(prelude).get("evalue") is None
        reply = run("until_told('never').item()", interrupt_once)
        assert reply["ename"] == "KeyboardInterrupt"
        assert any(markup.startswith("<progress") for markup in shown) and shown[-1] == ""
        assert run("assert af.ones(1).item() == 1\nctx").get("evalue") is None
        assert re.search(r"afield context <code>[0-9a-f]{16}<.*<td>worker-0</td>", shown[-1])
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()


def test_the_html_of_a_context_keeps_names_as_text(daemons):
    address = daemons.coordinator().address
    daemons.worker(address, "<b>&")
    context = daemons.connect(address, workers=1)
    assert "<td>&lt;b&gt;&amp;</td>" in context._repr_html_()
    context.close()
    assert "was closed" in context._repr_html_()
