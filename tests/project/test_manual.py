"""The manual's code runs, its links resolve, and its reference is true."""

import itertools
import re
import shlex

import pytest

import reference
from afield_service.cli import main
from manual import has_python, program_of, run_page

ROOT = reference.PAGE.parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITHOUT_PYTHON = {
    "architecture.md",
    "networks.md",
    "performance.md",
    "protocol.md",
    "reference.md",
    "scale.md",
}
# Each of their blocks is marked `not run`.
WITH_EXCUSED_PYTHON = {"platforms.md", "security.md", "ssh.md"}
# tests/remote follows it, with its commands.
OVER_SSH = {"guide-laptop.md"}
RUNNABLE = [x for x in PAGES if x.name not in WITHOUT_PYTHON | WITH_EXCUSED_PYTHON | OVER_SSH]
# These pages' readers have been told to start a cluster, and to set its variables.
NEED_A_CLUSTER = {"guide-compose.md", "guide-daemons.md"}
PRINTED = {
    "names-and-runs.md": "10000.0",
    "checkpoints.md": "100 (3, 2)",
    "many-machines.md": "[5., 5., 5.]",
}
WRITTEN = {"training.md": "model.safetensors", "watching.md": "trace.json"}


@pytest.mark.script
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, daemons, state, tmp_path):
    env = {}
    if page.name in NEED_A_CLUSTER:
        env["AFIELD_TOKEN"] = "a token that is for tests"
        env["AFIELD_ADDRESS"] = daemons.up(workers=2, env=env).address
    printed = run_page(page, tmp_path, env)
    if page.name in PRINTED:
        assert PRINTED[page.name] in printed
    if page.name in WRITTEN:
        assert (tmp_path / WRITTEN[page.name]).exists()


def test_the_lists_of_pages_are_right():
    assert {page.name for page in PAGES if not has_python(page)} == WITHOUT_PYTHON
    excused = {page.name for page in PAGES if has_python(page) and not program_of(page)}
    assert excused == WITH_EXCUSED_PYTHON
    assert {*NEED_A_CLUSTER, *PRINTED, *WRITTEN} <= {page.name for page in RUNNABLE}


@pytest.mark.parametrize(
    "text",
    [
        "Only text.\n",
        "```sh\ntrue\n```\n",
        "```python\n\n```\n",
        "<!-- not run: it needs a GPU -->\n```python\nx = 1\n```\n",
    ],
    ids=["text", "shell", "empty", "excused"],
)
def test_a_page_with_nothing_to_run_fails(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(AssertionError, match="has no Python block to run"):
        run_page(page, tmp_path, {})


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
        # What follows a script is its own.
        words = list(itertools.takewhile(lambda word: not word.endswith(".py"), words))
        known = {flag for option in main.commands[name].params for flag in option.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known


def prose_of(page):
    return "".join(page.read_text().split("```")[::2])


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.+)", prose_of(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_links_in_the_manual_resolve():
    links = [
        (link, page)
        for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    ]
    assert links
    assert not [f"{page.name}: {link}" for link, page in links if not resolves(link, page)]


def test_the_pages_that_the_source_names_exist():
    links = {
        link
        for folder in ("client", "core", "protos", "service", "deploy", "docker", "examples")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in {".py", ".proto", ".yaml", ".conf", ".service"}
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert links
    assert not {link for link in links if not resolves(link, ROOT / "README.md")}


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"


def test_the_reference_has_exactly_the_variables_that_the_source_reads():
    source = "".join(
        path.read_text()
        for folder in ("client", "core", "protos", "service")
        for path in (ROOT / folder).rglob("*.py")
    )
    connect = (ROOT / "client/afield/_connect/connect.py").read_text()
    read_by_connect = re.findall(r'\b_(?:variable|duration|switch)\("(\w+)"', connect)
    read_by_connect += re.findall(r'"(tls_\w+)": ', connect)
    assert {f"AFIELD_{name.upper()}" for name in read_by_connect} == {*reference.CLIENT_VARIABLES}
    named = set(re.findall(r"\bAFIELD_[A-Z_]*[A-Z]\b", source))
    assert named >= {*reference.OTHER_VARIABLES}
    assert not {name for name in named if f"`{name}`" not in reference.page()}
