"""What a real kernel shows of errors, and what a long wait leaves in a cell's saved outputs."""

import os
import re
import textwrap
from types import SimpleNamespace

import pytest
from jupyter_client.manager import start_new_kernel


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("notebook"))
    manager, kernel = start_new_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": folder})

    def run(code, on_display=lambda text: None):
        """Keeps the outputs as a notebook does."""
        cell = SimpleNamespace(printed="", error="", displays={})

        def hook(message):
            content = message["content"]
            assert message["msg_type"] != "clear_output"
            cell.printed += content.get("text", "")
            cell.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content.get("traceback", [])))
            if "display_data" in message["msg_type"]:
                cell.displays[content["transient"]["display_id"]] = content["data"]
                on_display(content["data"]["text/plain"])

        code = textwrap.dedent(code).strip()
        reply = kernel.execute_interactive(code, timeout=60, output_hook=hook)
        cell.name = f"Cell In[{reply['content']['execution_count']}]"
        assert cell.error or reply["content"]["status"] == "ok"
        return cell

    try:
        assert not run("import afield as af; ctx = af.connect(); x = af.arange(3)").error
        yield run
        run("ctx.close()")
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()


def test_an_error_at_the_call_shows_the_users_frames_alone(run):
    cell = run("def f(a):\n    return a @ af.ones(7)\naf.grad(f)(af.ones(3))")
    assert f"{cell.name}, line 3" in cell.error and f"{cell.name}, line 2, in f" in cell.error
    assert "ValueError: matmul" in cell.error and "File " not in cell.error
    assert "_dispatch" in run("%tb").error


def test_an_error_at_a_read_names_the_issuing_cell_and_keeps_its_attributes(run):
    issuing = run("index = af.asarray([7])\ny = af.take(x, index)")
    error = run("y.numpy()").error
    assert error.endswith(f"issued at {issuing.name}, line 2") and "File " not in error
    printed = run("import sys; e = sys.last_value; print(e.op, e.site, e.remote_traceback)").printed
    assert printed.startswith(f"take {issuing.name}, line 2 Traceback")


@pytest.mark.parametrize(
    "call", ["af.py_function(f, shape=(), dtype='int64')().item()", "af.resource('r', f)"]
)
def test_the_workers_traceback_of_the_users_function_stays(run, call):
    defining = run("def f():\n    raise KeyError('mine')")
    here, _, there = run(call).error.partition("On the worker:")
    assert f"{defining.name}, line 2 in f\n    raise KeyError('mine')" in there
    assert "File " not in here + there


def test_a_cause_loses_afields_frames_too(run):
    error = run("try:\n    x + af.ones(4)\nexcept ValueError as e:\n    raise OSError from e").error
    assert "direct cause" in error and "File " not in error


def test_other_errors_show_as_they_did(run):
    assert "decoder.py" in run("import json; json.loads('')").error
    error = run("1 +").error
    assert "SyntaxError" in error and "File " not in error


def test_long_waits_leave_one_line_for_each_cell_and_all_that_it_printed(run, tmp_path):
    for flag in (tmp_path / "first", tmp_path / "second"):
        cell = run(
            f"""
            import os, time
            af._runtime.progress.PATIENCE_S = 0.05
            af._runtime.progress._ERASING_S = af._runtime.progress._ABANDONED_S = 60

            def wait():
                while not os.path.exists({str(flag)!r}):
                    time.sleep(0.01)
                return 1

            print("before", end="")
            for _ in range(2):
                af.py_function(wait, shape=(), dtype="int64")().item()
                os.remove({str(flag)!r})
            print(" and after")
            """,
            lambda text, flag=flag: "py_function" in text and flag.touch(),
        )
        assert cell.printed == "before and after\n"
        (left,) = cell.displays.values()
        assert re.fullmatch(r"afield: waited \d+ s", left.pop("text/plain")) and not left
