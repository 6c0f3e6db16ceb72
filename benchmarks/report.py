"""The tables that compare.py prints. Figures come as {line: {system: value}}."""

import math


def speedup(line, ours, theirs):
    """Above 1 where ours is better, for a rate as for a time."""
    return ours / theirs if line.endswith("_gb_s") else theirs / ours


def ratios(figures, rivals_of):
    """For each system in `rivals_of` and each timed line: its speed over its best rival's."""
    table = {}
    for line, values in figures.items():
        for system, rivals in rivals_of.items():
            present = [rival for rival in rivals if rival in values]
            if system in values and present and not line.startswith("peak_mib"):
                ratio, rival = min((speedup(line, values[system], values[r]), r) for r in present)
                table.setdefault(line, {})[system] = {"speedup": ratio, "over": rival}
    return table


def number(value):
    """Three significant digits or the whole integer part, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def ratio(cell):
    return f"{number(cell['speedup'])}x {cell['over']}"


def table(title, cells, show):
    """Markdown that also reads well in a terminal."""
    columns = list(dict.fromkeys(system for row in cells.values() for system in row))
    rows = [["", *columns]] + [
        [line, *(show(row[system]) if system in row else "" for system in columns)]
        for line, row in cells.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return "\n".join(["", title, "", *lines])
