"""The results as text, whose tables are also Markdown, and as JSON."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence

from halay._bench.contestants import Role
from halay._bench.figures import Figure
from halay._bench.plain import PlainResult
from halay._bench.recovery import RecoveryResult
from halay._bench.run import BackEnds, BetweenHosts, Plan, Results
from halay._bench.sizes import format_size
from halay._bench.training import STYLES, TrainingResult

_Cell = tuple[str, str, str]  # row, column, text


def as_json(results: Results) -> str:
    return json.dumps(dataclasses.asdict(results), indent=2) + "\n"


def as_text(results: Results) -> str:
    plan, machine = results.plan, results.machine
    contests = [each for each in (results, results.torch_distributed, results.hosts) if each is not None]
    versions = dict.fromkeys(
        f"{each.name} ({each.version})" if each.version not in each.name else each.name
        for contest in contests
        for each in contest.contestants
        if each.role is not Role.REFERENCE
    )
    versions |= dict.fromkeys(f"{name} ({version})" for name, version in results.recovery_versions.items())
    paragraphs = [
        f"{plan.ranks} ranks on {machine.cores} cores of {machine.processor}, {machine.system}, "
        f"Python {machine.python}. Medians of {plan.repeats} repeats.\n{', '.join(versions)}".rstrip(),
        *_allreduce_paragraphs(results),
        *_training_paragraphs(results),
        *(_back_end_paragraphs(results.torch_distributed) if results.torch_distributed else []),
        *(_hosts_paragraphs(results.hosts, plan) if results.hosts else []),
        *_recovery_paragraphs(results.recovery),
        *_plain_paragraphs(results.auto),
        "\n".join(f"Not measured: {absence.key}: {absence.reason}" for absence in results.absent),
        "\n".join(f"Failed: {name}: {reason}" for name, reason in results.all_failures().items()),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _allreduce_paragraphs(results: Results) -> Iterator[str]:
    rows = results.allreduce
    if not rows:
        return
    yield 'Allreduce, in-place float32 sum, in microseconds. In "copy" every rank copies that much at once.'
    yield _table((row.contestant, format_size(row.size), _number(row.seconds.median * 1e6)) for row in rows)
    if ratios := results.allreduce_ratios:
        yield f"Each one's time divided by that of {ratios[0].compared_with}, which is the faster above 1."
        yield _table((row.contestant, format_size(row.size), _number(row.ratio.median)) for row in ratios)


def _training_paragraphs(results: Results) -> Iterator[str]:
    if not results.training:
        return
    yield (
        "Training efficiency: the step time without communication divided by that with it, and its range.\n"
        "A control exchanges nothing, so its distance from 1 is noise."
    )
    for part, style in STYLES.items():
        if rows := [row for row in results.training if row.part == part]:
            remarks = dict.fromkeys(f"{row.contestant} {row.remark}" for row in rows if row.remark)
            yield "\n".join([f"Training {style}.", *remarks])
            yield _training_table(rows)


def _back_end_paragraphs(results: BackEnds) -> Iterator[str]:
    def column(size: int) -> str:
        # The barrier has no size, and stands with the smallest.
        return format_size(size or results.collectives[0].size)

    if rows := results.collectives:
        times: dict[tuple[str, str], list[str]] = {}
        for row in rows:
            times.setdefault((row.collective, column(row.size)), []).append(_number(row.seconds.median * 1e6))
        names = " / ".join(dict.fromkeys(row.contestant for row in rows))
        yield f"torch.distributed's calls on float32, in microseconds: {names}."
        yield _table((*place, " / ".join(texts)) for place, texts in times.items())
    if ratios := results.collective_ratios:
        closest = min(ratios, key=lambda row: row.ratio.median)
        case = f"{closest.collective} of {format_size(closest.size)}" if closest.size else closest.collective
        yield (
            f"{closest.contestant}'s time divided by that of {closest.compared_with}, which is the faster above 1.\n"
            f"The lowest, with its range, is {_with_range(closest.ratio)}, for {case}."
        )
        yield _table((row.collective, column(row.size), _number(row.ratio.median)) for row in ratios)
    if ddp := [row for row in results.training if row.part == "ddp"]:
        yield "DDP's efficiency on each back end, and its range. The control's distance from 1 is noise."
        yield _training_table(ddp)
    if fsdp2 := [row for row in results.training if row.part == "fsdp2"]:
        yield "A training step with FSDP2 on each back end, in milliseconds."
        yield _table(
            _step_cells(fsdp2)
            + [
                (f"{row.contestant} / {row.compared_with}", row.model, _with_range(row.ratio))
                for row in results.fsdp2_step_ratios
            ]
        )


def _hosts_paragraphs(results: BetweenHosts, plan: Plan) -> Iterator[str]:
    yield f"Two hosts of {plan.ranks} ranks each on this machine, over a link of {plan.link_megabits:,} Mbit/s."
    if rows := results.allreduce:
        yield 'Allreduce, in milliseconds. "TCP" only sends that much in both directions at once: the link\'s limit.'
        yield _table((row.contestant, format_size(row.size), _number(row.seconds.median * 1e3)) for row in rows)
    if ratios := results.allreduce_ratios:
        yield f"Each one's time divided by that of {ratios[0].compared_with}, which is the faster above 1."
        yield _table((row.contestant, format_size(row.size), _with_range(row.ratio)) for row in ratios)
    if shares := [row for row in results.link_shares if row.size == max(plan.link_sizes)]:
        yield f"The share of the link that each one reaches at {format_size(shares[0].size)}."
        yield _table(
            (row.contestant, column, f"{figure.median:.1%}")
            for row in shares
            for column, figure in (("of the limit", row.of_limit), ("of the nominal rate", row.of_nominal_rate))
        )
    if steps := results.training:
        remarks = dict.fromkeys(f"{row.contestant} {row.remark}" for row in steps if row.remark)
        yield "\n".join(["A training step in PyTorch, in milliseconds.", *remarks])
        yield _table(_step_cells(steps))
    if slower := results.step_ratios:
        yield f"Each one's step time divided by that of {slower[0].compared_with}, which is the faster above 1."
        yield _table((row.contestant, row.model, _with_range(row.ratio)) for row in slower)


def _recovery_paragraphs(rows: Sequence[RecoveryResult]) -> Iterator[str]:
    def where(row: RecoveryResult) -> str:
        return f"{row.ranks} ranks on {'one host' if row.hosts == 1 else 'two hosts'}"

    if rows:
        yield "From SIGKILL of a rank to the next finished step, in seconds, and its range."
        yield _table((row.contestant, where(row), _with_range(row.seconds)) for row in rows)
    if ratios := [(row.contestant, where(row), _with_range(row.ratio)) for row in rows if row.ratio]:
        yield "Each one's time divided by that of halay, which is the faster above 1."
        yield _table(ratios)


def _plain_paragraphs(rows: Sequence[PlainResult]) -> Iterator[str]:
    if rows:
        yield f"A plain script of {rows[0].steps} steps: seconds, and how many times as fast as on one thread."
        yield _table(
            (row.contestant, column, text)
            for row in rows
            for column, text in (
                ("training", _number(row.training_seconds.median)),
                ("speed-up", _with_range(row.training_speedup)),
                ("whole command", _number(row.command_seconds.median)),
                ("its speed-up", _with_range(row.command_speedup)),
            )
        )


def _training_table(rows: Sequence[TrainingResult]) -> str:
    cells = [(row.contestant, row.model, _with_range(row.efficiency)) for row in rows]
    cells += [("step alone", model, f"{_number(time * 1e3)} ms") for model, time in _times_alone(rows).items()]
    return _table(cells)


def _step_cells(rows: Sequence[TrainingResult]) -> list[_Cell]:
    cells = [(row.contestant, row.model, _number(row.seconds_together.median * 1e3)) for row in rows]
    return cells + [("step alone", model, _number(time * 1e3)) for model, time in _times_alone(rows).items()]


def _times_alone(rows: Sequence[TrainingResult]) -> dict[str, float]:
    models = dict.fromkeys(row.model for row in rows)
    return {each: Figure.of([row.seconds_alone.median for row in rows if row.model == each]).median for each in models}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _with_range(figure: Figure) -> str:
    return f"{figure.median:.2f} ({min(figure.repeats):.2f}-{max(figure.repeats):.2f})"


def _table(cells: Iterable[_Cell]) -> str:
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
