"""Runs the Python in a page of the manual.

A page's `python` blocks run in order, as one program, in an empty folder. A block that cannot run
in a test has the comment `<!-- not run: WHY -->` on the line before it.
"""

import os
import re
import subprocess
import sys

_BLOCK = re.compile(
    r"^(?P<excuse> *<!-- not run: \S.* -->\n+)?(?P<indent> *)```py(?:thon)?\n"
    r"(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)


def has_python(page):
    return bool(_BLOCK.search(page.read_text()))


def program_of(page):
    """Its lines keep their numbers, so that a traceback points into the page."""
    text, program = page.read_text(), ""
    for block in _BLOCK.finditer(text):
        if not block["excuse"]:
            program += "\n" * (text.count("\n", 0, block.start("code")) - program.count("\n"))
            program += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return program


def run_page(page, folder, env):
    program = program_of(page)
    assert program.strip(), f"{page.name} has no Python block to run"
    script = folder / f"{page.name}.py"
    script.write_text(program)
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
