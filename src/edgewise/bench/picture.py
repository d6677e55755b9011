"""A survey as a picture: a map of the winners, or bars for a single graph."""

import math
from pathlib import Path
from typing import Any

from edgewise.bench.results import CONTENDERS, Case, Survey, milliseconds, percent
from edgewise.report.plots import new_figure, png

_MARK = "edgewise bench"
# From Okabe and Ito's palette, which the colour-blind can tell apart.
_COLOURS = {"masked": "#E69F00", "dense": "#E69F00", "scatter": "#009E73", "kernels": "#0072B2"}
_NAMES = {
    "masked": "dense attention",
    "scatter": "gather and scatter",
    "kernels": "edgewise kernels",
}
_PANELS = {"Plain PyTorch": ("masked", "scatter"), "With edgewise's kernels": tuple(_NAMES)}
_DEEPEST = 12
"""The lead at which a cell has its full colour."""
_GREY = "0.4"


def draw(survey: Survey) -> bytes:
    """The picture as PNG."""
    figure = _map(survey) if len(survey.cases) > 1 else _bars(survey)
    return png(figure, dpi=170, metadata={"Software": _MARK})


def is_our_picture(path: Path) -> bool:
    with path.open("rb") as file:
        return f"Software\0{_MARK}".encode() in file.read(1024)


def _map(survey: Survey) -> Any:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    sizes = sorted({case.nodes for case in survey.cases})
    densities = sorted({case.density for case in survey.cases})
    figure = new_figure(max(9.6, 1.2 * len(densities)), 1.75 + 0.42 * len(sizes))
    panels = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.05})
    for axes, (title, among) in zip(panels, _PANELS.items(), strict=True):
        for case in survey.cases:
            _cell(axes, densities.index(case.density), sizes.index(case.nodes), case, among)
        axes.set(xlim=(-0.5, len(densities) - 0.5), ylim=(-0.5, len(sizes) - 0.5))
        axes.set_xticks(range(len(densities)), map(percent, densities))
        axes.set_yticks(range(len(sizes)), [f"{size:,}" for size in sizes])
        axes.set_xlabel("Share of pairs that are edges")
        axes.set_title(title, loc="left", weight="bold", size=12)
        _without_frame(axes)
    panels[0].set_ylabel("Nodes")
    keys: list[Any] = [Patch(color=_COLOURS[name], label=label) for name, label in _NAMES.items()]
    keys.append(
        Line2D([], [], color="0.1", marker="o", ms=4, ls="", label="edgewise chooses dense")
    )
    figure.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False, fontsize=10.5)
    figure.supxlabel(
        "Colour: the fastest. Number: its lead over the next, unless that was too slow or large "
        f"to run. Blank: under one edge a node.\n{survey.workload}. {survey.machine}",
        size=8.5,
        color=_GREY,
    )
    return figure


def _cell(axes: Any, column: int, row: int, case: Case, among: tuple[str, ...]) -> None:
    from matplotlib.patches import Rectangle

    square = (column - 0.47, row - 0.46), 0.94, 0.92
    winner = case.fastest(*among)
    if winner is None:
        axes.add_patch(Rectangle(*square, color="0.95", linewidth=0))
        axes.text(column, row, "not\nrun", ha="center", va="center", size=7.5, color=_GREY)
        return
    best, *others = sorted(case.seconds[name] for name in among if name in case.seconds)
    lead = others[0] / best if others else _DEEPEST
    depth = 0.3 + 0.7 * min(math.log(lead, _DEEPEST), 1)
    axes.add_patch(Rectangle(*square, color=_COLOURS[winner], alpha=depth, linewidth=0))
    ink = "white" if depth > 0.75 and winner != "masked" else "0.1"
    if others:
        text = f"{lead:.1f}×" if lead < 9.95 else f"{lead:.0f}×"
        axes.text(column, row, text, ha="center", va="center", size=10, color=ink)
    if "kernels" in among and case.automatic == "dense":
        axes.plot(column, row - 0.32, "o", color="0.1", ms=3)


def _bars(survey: Survey) -> Any:
    (case,), figure = survey.cases, new_figure(7.5, 2.9)
    axes = figure.subplots()
    times = [case.seconds.get(name, 0) for name in CONTENDERS]
    bars = axes.barh(list(CONTENDERS.values()), times, color=[_COLOURS[n] for n in CONTENDERS])
    labels = [
        f"{milliseconds(case.seconds[name])} ms" + " (automatic)" * (name == case.automatic)
        if name in case.seconds
        else f"skipped: too much {case.skipped[name]}"
        for name in CONTENDERS
    ]
    axes.bar_label(bars, labels, padding=4)
    axes.set(xticks=[], xlim=(0, 1.35 * max(times) or 1))
    axes.invert_yaxis()
    title = f"{survey.source or 'Random graph'}: {case.nodes:,} nodes, {case.edges:,} edges"
    axes.set_title(title, loc="left", weight="bold", parse_math=False)
    _without_frame(axes)
    figure.supxlabel(f"{survey.workload}. {survey.machine}", size=8.5, color=_GREY)
    return figure


def _without_frame(axes: Any) -> None:
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
