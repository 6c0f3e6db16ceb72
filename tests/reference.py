"""Writes docs/reference.md from the commands themselves: `make reference`."""

import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

import click

import afield as af
from afield_service.cli import main

PAGE = Path(__file__).parents[1] / "docs/reference.md"

# What `af.connect` reads. A test compares these two tables with the source.
CLIENT_VARIABLES = {
    "AFIELD_ADDRESS": ("none", "`address`. It also goes before `reuse=True`."),
    "AFIELD_REMOTE_PYTHON": ("the one on that machine's PATH", "`remote_python`."),
    "AFIELD_SPREAD": ("`false`", "`spread`. `afield run` passes it on to its script."),
    "AFIELD_RAY": ("none", "`ray`."),
    "AFIELD_TOKEN": ("the one in your state folder", "`token`."),
    "AFIELD_TOKEN_FILE": ("none", "A file that holds the token. It goes before `AFIELD_TOKEN`."),
    "AFIELD_NO_TLS": ("`false`", "With `true`, `tls=False`."),
    "AFIELD_TLS_CA": ("none", "`tls_ca`."),
    "AFIELD_TLS_CERT": ("none", "`tls_cert`, for mutual TLS."),
    "AFIELD_TLS_KEY": ("none", "`tls_key`, for mutual TLS."),
    "AFIELD_LEASE": ("the coordinator's", "`lease`. A private cluster's never expires."),
    "AFIELD_TIMEOUT": (
        "5s, 30s, 120s",
        "`timeout`: for the coordinator to answer, for workers to join, for a cluster to start.",
    ),
    "AFIELD_CLUSTER_DEADLINE": (
        "30s; 5m over SSH; 1h in a run",
        "`cluster_deadline`: how long a context outlives an unreachable coordinator.",
    ),
    "AFIELD_TRANSPORT_DEADLINE": (
        "30s",
        "`transport_deadline`: how long nothing may reach a worker before it is given up.",
    ),
}
OTHER_VARIABLES = {
    "AFIELD_TOKEN": (
        "the one in your state folder",
        "The cluster's token, of 20 characters or more. It has no flag, since `ps` would show it.",
    ),
    "AFIELD_PROGRESS": ("`true`", "With `false`, a client shows no progress bars."),
    "AFIELD_STATE_DIR": (
        "`$XDG_STATE_HOME/afield`, or `~/.local/state/afield`",
        "Your state folder. It holds your `token`, and for each host the warm cluster's files.",
    ),
}

INTRODUCTION = """\
<!-- Written by `make reference`. -->
# Commands, flags and variables

A flag goes before its variable. Sizes are written `4GiB` or `500 MB`, durations `500ms`, `30s` or
`2m`, and addresses `HOST:PORT` or `[::1]:PORT`. The variable of a switch is `true` or `false`.
A mistyped value gives one line that names it. The exit status is 2 for a malformed value, and 1
for any other failure."""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = (
        [" ".join((cell or "").replace("|", r"\|").split()) for cell in line] for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def command_rows():
    for name, command in main.commands.items():
        arguments = [p.name.upper() for p in command.params if isinstance(p, click.Argument)]
        yield f"`{' '.join(['afield', name, *arguments])}`", command.help


def flag_sections():
    """Each flag once, under the commands that share it."""
    commands_of, sections = defaultdict(list), defaultdict(list)
    for name, command in main.commands.items():
        for flag in command.params:
            if isinstance(flag, click.Option):
                usage = flag.opts[0] if flag.is_flag else f"{flag.opts[0]} {flag.type.name}"
                default = f"`{flag.default}`" if isinstance(flag.default, str) else ""
                commands_of[
                    f"`{usage}`", flag.envvar and f"`{flag.envvar}`", default, flag.help
                ].append(name)
    for row, names in commands_of.items():
        sections[", ".join(f"`{name}`" for name in names)].append(row)
    for title, rows in sections.items():
        yield f"## Flags of {title}"
        yield table(["Flag", "Variable", "Default", "Meaning"], rows)


def variable_table(variables):
    rows = [(f"`{name}`", *details) for name, details in variables.items()]
    return table(["Variable", "Default", "Meaning"], rows)


def page():
    parameters = inspect.signature(af.connect).parameters.values()
    arguments = ", ".join(f"{each.name}={each.default!r}" for each in parameters)
    arguments = arguments.replace(", ", ", *, ", 1)
    parts = [
        INTRODUCTION,
        table(["Command", "What it does"], command_rows()),
        *flag_sections(),
        "## Variables without a flag",
        variable_table(OTHER_VARIABLES),
        "## `af.connect`",
        f"```\n{textwrap.fill(f'af.connect({arguments})', 100, subsequent_indent=' ' * 11)}\n```",
        inspect.getdoc(af.connect).partition("\n\n")[2],
        "An argument goes before its variable. A cluster that `connect` starts also reads the "
        "daemons' variables, such as `AFIELD_MEMORY_LIMIT`.",
        variable_table(CLIENT_VARIABLES),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
