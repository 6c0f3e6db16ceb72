"""The manual's code runs, and its reference is true."""

import re
import shlex

import pytest

import reference
from afield_service.cli import main
from manual import program_of, run_page

ROOT = reference.PAGE.parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guide-*.md"))]
# These pages' readers have been told to start a cluster, and to set its variables.
NEED_A_CLUSTER = {"guide-compose.md", "guide-daemons.md"}


@pytest.mark.parametrize("page", [*filter(program_of, PAGES)], ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, daemons, state, tmp_path):
    env = {}
    if page.name in NEED_A_CLUSTER:
        env["AFIELD_TOKEN"] = "a token that is for tests"
        env["AFIELD_ADDRESS"] = daemons.up(workers=2, env=env).address
    run_page(page, tmp_path, env)


def test_a_failing_block_is_reported_at_its_line_unless_it_is_excused(tmp_path):
    page, block = tmp_path / "page.md", "```python\nassert x == 2\n```\n"
    page.write_text(f"```python\nx = 1\n```\n<!-- not run: it fails -->\n{block}")
    run_page(page, tmp_path, {})
    page.write_text(f"```python\nx = 1\n```\nText.\n{block}")
    with pytest.raises(AssertionError, match="line 6"):
        run_page(page, tmp_path, {})


def test_the_commands_in_the_manual_use_flags_that_exist():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?afield (.+)", "".join(text.split("```")[1::2]), re.MULTILINE)
    assert lines
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        known = {flag for option in main.commands[name].params for flag in option.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"


def test_the_reference_has_exactly_the_variables_that_the_source_reads():
    source = "".join(
        path.read_text()
        for folder in ("client", "core", "protos", "service")
        for path in (ROOT / folder).rglob("*.py")
    )
    connect = (ROOT / "client/afield/_connect.py").read_text()
    read_by_connect = re.findall(r'\b_(?:variable|duration)\("(\w+)"', connect)
    read_by_connect += re.findall(r'"(tls_\w+)": ', connect)
    assert {f"AFIELD_{name.upper()}" for name in read_by_connect} == {*reference.CLIENT_VARIABLES}
    named = set(re.findall(r"\bAFIELD_[A-Z_]*[A-Z]\b", source))
    assert named >= {*reference.OTHER_VARIABLES}
    assert not {name for name in named if f"`{name}`" not in reference.page()}
