"""Draw the figures that `compare.py --json` wrote."""

import argparse
import json
import math
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import report
from catalogue import OURS, OVER_GRPC, PEERS, RELAYS, SYSTEMS

ON_ONE_HOST = ["afield", *PEERS, "numpy"]
WITH_TLS = ["afield-direct-tls", "afield-relayed-tls"]
OVER_TCP = [*OVER_GRPC, "torch-tcp", "grpc-direct", *RELAYS]
PANELS = [
    ("An op in a chain, µs", "chain_us_per_op", [*ON_ONE_HOST, *WITH_TLS]),
    ("A training step, op by op, µs", "train_step_us", [*ON_ONE_HOST, *WITH_TLS]),
    ("One op and a read, µs", "roundtrip_us", ["afield", *WITH_TLS, *PEERS, "grpc-direct"]),
    ("Put on one host, GB/s", "put_gb_s", ON_ONE_HOST),
    ("Get on one host, GB/s", "get_gb_s", ON_ONE_HOST),
    ("Copy between workers, GB/s", "copy_gb_s", ON_ONE_HOST),
    ("Put over TCP, GB/s", "put_gb_s", OVER_TCP),
    ("Get over TCP, GB/s", "get_gb_s", OVER_TCP),
    ("Six large arithmetic ops, ms", "six_ops_ms", ON_ONE_HOST),
    ("Start to first result, s", "start_s", ["afield", *PEERS]),
]
COLOURS = {"afield": "#0b6bcb", "peers": "#9aa0a6", "floors: bare grpcio, local NumPy": "#e69f00"}
STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    # Text stays text, and ids are the same in every run.
    "svg.fonttype": "none",
    "svg.hashsalt": "afield",
}
# A time past this many medians is cut short, or the slowest peer would flatten every other bar.
LONGEST_IN_MEDIANS = 3
BAR_INCHES = 0.19


def colour_of(system):
    ours, peers, floors = COLOURS.values()
    return ours if system in OURS else peers if system in PEERS else floors


def draw_panel(axes, title, line, values, slots):
    is_rate = report.is_rate(line)
    systems = sorted(values, key=values.get, reverse=is_rate)
    longest = max(values.values())
    if not is_rate:
        longest = min(longest, LONGEST_IN_MEDIANS * statistics.median(values.values()))
    lengths = [min(values[system], longest) for system in systems]
    labels = [SYSTEMS[system].label for system in systems]
    bars = axes.barh(labels, lengths, height=0.72, color=list(map(colour_of, systems)))
    axes.bar_label(bars, [report.number(values[system]) for system in systems], padding=3)
    for row, system in enumerate(systems):
        if values[system] > longest:
            for at in (0.88, 0.92):
                slant = [(at - 0.012) * longest, (at + 0.012) * longest]
                axes.plot(slant, [row + 0.4, row - 0.4], color="white", linewidth=2)
    better = "higher" if is_rate else "lower"
    axes.set_title(f"{title} ({better} is better)", fontsize=9, fontweight="bold", loc="right")
    axes.set(xlim=(0, 1.25 * longest), ylim=(slots - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results):
    medians = results["medians"]
    panels = [
        (title, line, values)
        for title, line, systems in PANELS
        if (values := {s: medians[line][s] for s in systems if s in medians.get(line, {})})
    ]
    if not panels:
        raise ValueError("it has none of the charted figures")
    slots = [max(len(panel[2]) for panel in panels[at : at + 2]) for at in range(0, len(panels), 2)]
    inches = 0.7 + sum(0.45 + BAR_INCHES * count for count in slots)
    # Its own white ground keeps it legible on a dark page.
    figure = Figure((9.5, inches), facecolor="white")
    figure.set_layout_engine("constrained", w_pad=0.12, h_pad=0.07)
    grid = figure.add_gridspec(math.ceil(len(panels) / 2), 2, height_ratios=slots)
    for index, panel in enumerate(panels):
        draw_panel(figure.add_subplot(grid[index]), *panel, slots[index // 2])
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    setting = results["setting"].partition(",")[0]
    figure.supxlabel(f"Median of {setting}. A broken bar runs off its scale.", fontsize=8)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON of a run")
    parser.add_argument("chart", type=Path, help="an .svg or a .png to write")
    options = parser.parse_args(arguments)
    with matplotlib.rc_context(STYLE):
        try:
            figure = draw(json.loads(options.figures.read_text()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{options.figures} is not what `compare.py --json` writes: {error!r}")
        figure.savefig(options.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
