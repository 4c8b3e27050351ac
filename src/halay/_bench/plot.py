"""The results as a picture: each contestant's time relative to Halay's, and the efficiency of training."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture
from matplotlib.ticker import LogLocator, NullFormatter

from halay._bench.contestants import NEW_OUTPUT, Role
from halay._bench.figures import Figure
from halay._bench.results import Measurements, Results
from halay._bench.sizes import format_size
from halay._bench.training import STYLES, WRAPPERS, TrainingResult

_Curves = dict[str, dict[int, Figure]]  # by name, then by size
_Colours = Mapping[str, object]
_Panel = tuple[str, Callable[[Axes, _Colours], None]]
_PANEL_INCHES, _MOST_COLUMNS = (5.2, 4.0), 3


def write_plot(results: Results, path: Path) -> bool:
    """Returns False if there is nothing to draw."""
    panels = [panel for where, contest in results.contests().items() for panel in _panels(contest, where)]
    if not panels:
        return False
    columns = 2 if len(panels) == 4 else min(len(panels), _MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    picture = Picture(figsize=(max(columns, 1.5) * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]), layout="constrained")
    hosts = results.plan.hosts
    where = ", ".join(hosts.names[:4]) + ", ..." * (len(hosts.names) > 4) if hosts else results.machine.describe()
    picture.suptitle(
        f"{results.plan.ranks} ranks on {where}\nMedians of {results.plan.repeats} repeats, and their range"
    )
    colours = _colours(results)
    for number, (title, draw) in enumerate(panels, 1):
        axes = picture.add_subplot(rows, columns, number, title=title)
        draw(axes, colours)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
        axes.legend(fontsize="x-small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.09), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "halay"}):  # small, and the same for the same results
        picture.savefig(path, dpi=120)
    return True


def _panels(contest: Measurements, where: str) -> Iterator[_Panel]:
    ratios = [("allreduce", row.compared_with, row.contestant, row.size, row.ratio) for row in contest.allreduce_ratios]
    ratios += [
        (row.collective, row.compared_with, row.contestant, row.size, row.ratio)
        for row in contest.collective_ratios
        if row.size
    ]
    ratios += [
        ("16-bit allreduce", "float32", f"{row.contestant}, {row.dtype}", row.size, row.of_float32)
        for row in contest.dtypes
        if row.dtype != "float32"
    ]
    by_call: dict[tuple[str, str], _Curves] = {}
    for call, base, name, size, ratio in ratios:
        by_call.setdefault((call, base), {}).setdefault(name, {})[size] = ratio
    for (call, base), curves in by_call.items():
        yield call + where, partial(_draw_ratios, curves, base)
    for part, style in (STYLES | WRAPPERS).items():
        if rows := [row for row in contest.training if row.part == part]:
            yield f"training {style}{where}", partial(_draw_efficiency, rows)


def _draw_ratios(curves: _Curves, base: str, axes: Axes, colours: _Colours) -> None:
    sizes = sorted({size for curve in curves.values() for size in curve})
    axes.axhline(1, color=colours.get(base, "black"), linewidth=2, label=base)
    for name, curve in curves.items():
        places, figures = [sizes.index(size) for size in curve], list(curve.values())
        colour = colours[name.partition(", ")[0].removesuffix(f" ({NEW_OUTPUT})")]
        line = "--" if NEW_OUTPUT in name or "bfloat16" in name else "-"
        axes.plot(places, [each.median for each in figures], line, marker="o", markersize=3, color=colour, label=name)
        lowest, highest = ([end(each.repeats) for each in figures] for end in (min, max))
        axes.fill_between(places, lowest, highest, color=colour, alpha=0.12, linewidth=0)
    axes.set_yscale("log")
    bottom, top = axes.get_ylim()
    axes.set_ylim(min(bottom, 0.5), max(top, 2))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_ylabel(f"time / time of {base}")
    axes.set_xticks(range(len(sizes)), map(format_size, sizes))


def _draw_efficiency(rows: Sequence[TrainingResult], axes: Axes, colours: _Colours) -> None:
    models, names = list(dict.fromkeys(row.model for row in rows)), list(dict.fromkeys(row.contestant for row in rows))
    width = 0.8 / len(names)
    for number, name in enumerate(names):
        own = [row for row in rows if row.contestant == name]
        places = [models.index(row.model) + (number + 0.5) * width - 0.4 for row in own]
        errors = [[abs(row.efficiency.median - end(row.efficiency.repeats)) for row in own] for end in (min, max)]
        heights = [row.efficiency.median for row in own]
        axes.bar(places, heights, width, yerr=errors, color=colours[name], label=name, error_kw={"linewidth": 0.7})
    axes.axhline(1, color="black", linewidth=0.7)
    axes.set_ylabel("efficiency (1: communication is free)")
    axes.set_xticks(range(len(models)), models)


def _colours(results: Results) -> _Colours:
    """One for each contestant in all panels. References are grey."""
    roles = {each.name: each.role for contest in results.contests().values() for each in contest.contestants}
    palette = itertools.cycle([colormaps["tab10"](number) for number in range(10) if number != 7])
    return {
        name: "0.6" if role is Role.REFERENCE else next(palette)
        for name, role in roles.items()
        if NEW_OUTPUT not in name
    }
