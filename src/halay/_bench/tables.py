"""Figures as text, and tables of them that are also Markdown."""

from collections.abc import Iterable, Sequence

from halay._bench.figures import Figure

Cell = tuple[str, str, str]  # row, column, text


def number(value: float) -> str:
    if 0 < value < 0.1:
        return f"{value:.2g}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def with_range(figure: Figure) -> str:
    return f"{number(figure.median)} ({number(min(figure.repeats))}-{number(max(figure.repeats))})"


def with_spread(figure: Figure, scale: float = 1) -> str:
    """The spread is half the range, as a share of the median."""
    return f"{number(figure.median * scale)} ±{(max(figure.repeats) - min(figure.repeats)) / 2 / figure.median:.0%}"


def table(cells: Iterable[Cell]) -> str:
    texts = {(row, column): text for row, column, text in cells}
    rows = list(dict.fromkeys(row for row, _ in texts))
    columns = list(dict.fromkeys(column for _, column in texts))
    grid = [["", *columns], *([row, *(texts.get((row, column), "") for column in columns)] for row in rows)]
    widths = [max(len(line[index]) for line in grid) for index in range(len(columns) + 1)]

    def render(line: Sequence[str]) -> str:
        figures = (text.rjust(width) for text, width in zip(line[1:], widths[1:], strict=True))
        return f"| {' | '.join([line[0].ljust(widths[0]), *figures])} |"

    rule = render(["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join([render(grid[0]), rule, *map(render, grid[1:])])
