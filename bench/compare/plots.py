"""The results as pictures: `python -m compare.plots RESULTS FOLDER`."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .results import GROUPS, Outcome, Point, Results

_BLUE, _ORANGE = "#2f77b8", "#e08a2e"
_INK, _GREY, _RULE = "#1f2328", "#59636e", "#e6e8eb"
_WIDTH = 8.0


def draw(results: Results, folder: Path) -> None:
    """Write each plot that has figures, and remove an older run's if it has none."""
    # Text stays text, which keeps the files small, and the salt fixes the ids in them.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rowire"}):
        for name, figure in figures(results):
            path = folder / f"{name}.svg"
            if figure:
                figure.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})
            else:
                path.unlink(missing_ok=True)


def figures(results: Results) -> Iterator[tuple[str, Figure | None]]:
    caption = results.caption
    yield "bandwidth", _bandwidth(results.sweep, caption) if results.sweep else None
    for name, outcomes, title in [
        ("speedup", results.race, "Rowire's speed over the fastest peer's, all from Python"),
        ("arrays", results.arrays, "Rowire's speed over that of an array in the same process"),
    ]:
        yield name, _speedup(outcomes, title, caption) if outcomes else None


def _bandwidth(sweep: Sequence[Point], caption: str) -> Figure:
    figure, axes = _frame("Bandwidth of a push and a pull, beside the bare link", caption, 4.4)
    for transport, colour in [("shm", _BLUE), ("tcp", _ORANGE)]:
        points = [point for point in sweep if point.transport == transport]
        sizes = [point.bytes for point in points]
        ours = [2e-9 * point.bytes / point.rowire_s for point in points]
        bare = [2e-9 * point.bytes / point.bare_s for point in points]
        name = GROUPS[transport]
        axes.plot(sizes, bare, "--", color=colour, linewidth=1.2, label=f"bare {name}")
        axes.plot(sizes, ours, "o-", color=colour, markersize=4, label=f"Rowire on {name}")
    axes.set_xscale("log")
    axes.set_yscale("log")
    ticks = sorted({point.bytes for point in sweep})
    axes.set_xticks(ticks, map(_size, ticks), fontsize=9)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set(xlabel="message size", ylabel="GB/s, both directions counted")
    axes.grid(color=_RULE)
    axes.legend(loc="lower right", edgecolor="none", framealpha=1)
    return figure


def _speedup(outcomes: Sequence[Outcome], title: str, caption: str) -> Figure:
    order = list(GROUPS)
    ordered = sorted(outcomes, key=lambda outcome: order.index(outcome.group))
    lines: list[str | Outcome] = []
    for group, members in itertools.groupby(ordered, lambda outcome: outcome.group):
        lines += [GROUPS[group], *members]
    figure, axes = _frame(title, caption, 1.6 + 0.25 * len(lines))

    for y, line in enumerate(lines):
        if isinstance(line, Outcome):
            _bar(axes, y, line)
    names = [line if isinstance(line, str) else line.workload for line in lines]
    axes.set_yticks(range(len(lines)), names)
    for label, line in zip(axes.get_yticklabels(), lines, strict=True):
        label.set_fontweight("bold" if isinstance(line, str) else "normal")
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(lines) - 0.3, -0.6)

    low = min(1, *(outcome.ratio for outcome in outcomes)) / 1.1
    high = max(max(outcome.ratio, outcome.target) for outcome in outcomes) * 1.1
    axes.set_xscale("log")
    ticks = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2, 5)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(low, high), xlabel="times faster (log scale)")
    axes.spines["left"].set_visible(False)
    axes.axvline(1, color=_GREY, linewidth=0.8, zorder=1)

    mark = Line2D([], [], color=_INK, marker="|", markersize=11, mew=2, ls="", label="target")
    keys = [mark, Patch(color=_BLUE, label="met")]
    if not all(outcome.met for outcome in outcomes):
        keys.append(Patch(color=_ORANGE, label="missed"))
    axes.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False)
    return figure


def _bar(axes: Axes, y: int, outcome: Outcome) -> None:
    """It starts at 1, so where Rowire is the slower it points to the left."""
    axes.barh(y, outcome.ratio - 1, left=1, height=0.62, color=_BLUE if outcome.met else _ORANGE)
    axes.vlines(outcome.target, y - 0.42, y + 0.42, color=_INK, linewidth=2)
    label = f"{outcome.printed_ratio}\N{MULTIPLICATION SIGN} {outcome.peers[0].peer}"
    # In a column at the right, since next to a target's mark it would seem to be the target.
    axes.axhline(y, color=_RULE, linewidth=0.8, zorder=0)
    axes.text(1.015, y, label, transform=axes.get_yaxis_transform(), va="center")


def _frame(title: str, caption: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    figure.suptitle(title, x=0.012, ha="left", fontweight="bold")
    figure.supxlabel(caption.replace(". ", ".\n"), x=0.012, ha="left", fontsize=8.5, color=_GREY)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _size(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


if __name__ == "__main__":
    draw(Results.load(Path(sys.argv[1])), Path(sys.argv[2]))
