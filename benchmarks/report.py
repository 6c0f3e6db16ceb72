"""The tables that the benchmarks print. Figures come as {line: {system: value}}."""

import math


def is_rate(line):
    return line.endswith("_gb_s")


def over_best(line, values, system, rivals):
    """The best rival, and the system's speed over it. Both are None if either side did not run."""
    present = [rival for rival in rivals if rival in values]
    if system not in values or not present:
        return None, None
    if is_rate(line):
        best = max(present, key=values.get)
        return best, values[system] / values[best]
    best = min(present, key=values.get)
    return best, values[best] / values[system]


def ratios(figures, rivals_of):
    """For each system in `rivals_of` and each timed line: its speed over its best rival's."""
    table = {}
    for line, values in figures.items():
        for system, rivals in rivals_of.items() if not line.startswith("peak_mib") else ():
            rival, speed = over_best(line, values, system, rivals)
            if rival:
                table.setdefault(line, {})[system] = {"speedup": speed, "over": rival}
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
