"""The results as text, whose tables are also Markdown, and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence

from halay._bench.contestants import NEW_OUTPUT, Role
from halay._bench.dtypes import DtypeResult
from halay._bench.figures import Figure
from halay._bench.losses import Loss
from halay._bench.plain import PlainResult
from halay._bench.plan import Plan
from halay._bench.recovery import RecoveryResult
from halay._bench.results import BackEnds, BetweenHosts, Results
from halay._bench.scale import ScaleResult
from halay._bench.sizes import format_size
from halay._bench.startup import StartupResult
from halay._bench.tables import Cell, number, table, with_range, with_spread
from halay._bench.training import STYLES, TrainingResult
from halay._launch.job import list_hosts

_JSON_FORMAT = 1


def as_json(results: Results) -> str:
    return json.dumps({"format": _JSON_FORMAT, **dataclasses.asdict(results)}, indent=2) + "\n"


def as_text(results: Results) -> str:
    plan, machine = results.plan, results.machine
    versions = dict.fromkeys(
        f"{each.name} ({each.version})" if each.version not in each.name else each.name
        for contest in results.contests().values()
        for each in contest.contestants
        if each.role is not Role.REFERENCE and NEW_OUTPUT not in each.name
    )
    versions |= dict.fromkeys(f"{name} ({version})" for name, version in results.recovery_versions.items())
    where = list_hosts(list(plan.hosts.names)) if plan.hosts else f"{machine.describe()}, {machine.system}"
    paragraphs = [
        f"{plan.ranks} ranks on {where}, "
        f"Python {machine.python}. Medians of {plan.repeats} repeats, with their range or ± half of it.\n"
        f"{', '.join(versions)}".rstrip(),
        *_allreduce_paragraphs(results),
        *_exchange_paragraphs(results),
        *_dtype_paragraphs(results.dtypes),
        *_training_paragraphs(results),
        *_startup_paragraphs(results.startup, plan.ranks),
        *_scale_paragraphs(results.scale),
        *(_back_end_paragraphs(results.torch_distributed) if results.torch_distributed else []),
        *(_hosts_paragraphs(results.hosts, plan) if results.hosts else []),
        *_recovery_paragraphs(results.recovery),
        *_plain_paragraphs(results.auto),
        *_loss_paragraphs(results.losses),
        "\n".join(f"Not measured: {absence.key}: {absence.reason}" for absence in results.absent),
        "\n".join(f"Failed: {name}: {reason}" for name, reason in results.all_failures().items()),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _allreduce_paragraphs(results: Results) -> Iterator[str]:
    rows = results.allreduce
    if not rows:
        return
    copy = "" if results.plan.hosts else ' In "copy" every rank copies that much at once.'
    yield f"Allreduce, in-place float32 sum, in microseconds.{copy}"
    yield table((row.contestant, format_size(row.size), with_spread(row.seconds, 1e6)) for row in rows)
    if ratios := results.allreduce_ratios:
        yield f"Each one's time divided by that of {ratios[0].compared_with}, which is the faster above 1."
        yield table((row.contestant, format_size(row.size), with_range(row.ratio)) for row in ratios)


def _exchange_paragraphs(results: Results) -> Iterator[str]:
    if results.collectives:
        yield (
            "Other collectives on float32, in microseconds. The size is that of the larger side.\n"
            f'A broadcast works in place. Otherwise Halay, Gloo and "{NEW_OUTPUT}" make a new tensor in each call, '
            "and the other rows of MPI fill one that they keep."
        )
    for name in dict.fromkeys(row.collective for row in results.collectives):
        rows = [row for row in results.collectives if row.collective == name]
        ratios = [row for row in results.collective_ratios if row.collective == name]
        yield f"{name.capitalize()}."
        yield table(
            [(row.contestant, format_size(row.size), with_spread(row.seconds, 1e6)) for row in rows]
            + [
                (f"{row.contestant} / {row.compared_with}", format_size(row.size), with_range(row.ratio))
                for row in ratios
            ]
        )


def _dtype_paragraphs(rows: Sequence[DtypeResult]) -> Iterator[str]:
    if rows:
        yield "Allreduce of the same bytes in each dtype, in microseconds, and the time divided by that of float32."
        yield table(
            [(f"{row.contestant}, {row.dtype}", format_size(row.size), with_spread(row.seconds, 1e6)) for row in rows]
            + [
                (f"{row.contestant}, {row.dtype} / float32", format_size(row.size), with_range(row.of_float32))
                for row in rows
                if row.dtype != "float32"
            ]
        )


def _loss_paragraphs(losses: Sequence[Loss] | None) -> Iterator[str]:
    if losses is None:
        return
    lines: dict[tuple[str, str], dict[str, list[str]]] = {}
    for loss in losses:
        doubt = "?" * (min(loss.ratio.repeats) <= 1)
        cases = lines.setdefault((loss.what, loss.contestant), {}).setdefault(loss.peer, [])
        cases.append(f"{loss.case} ({number(loss.ratio.median)}{doubt})")
    if not lines:
        yield "No peer was faster than Halay at any size or on any model."
        return
    yield 'Where Halay loses, and how many times as long it takes. With "?", it won in some repeats.'
    yield "\n".join(
        f"- {what}, {name}: " + "; ".join(f"to {peer} at {', '.join(cases)}" for peer, cases in peers.items()) + "."
        for (what, name), peers in lines.items()
    )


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
    if results.plan.hosts:
        yield "A step with communication, in milliseconds."
        yield table(_step_cells(results.training))


def _startup_paragraphs(rows: Sequence[StartupResult], ranks: int) -> Iterator[str]:
    def span(median: float, bounds: Sequence[float]) -> str:
        return f"{median:.2f} ({min(bounds):.2f} to {max(bounds):.2f})"

    if rows:
        yield (
            f"Start-up in seconds: {ranks} bare imports at once, and horovodrun with init() and one allreduce.\n"
            "What it adds is taken within each repeat, with the median's 95% interval, or the range of under 9 repeats."
        )
        yield table(
            (f"{row.framework}: {row.phase}", column, text)
            for row in rows
            for column, text in (
                ("bare", span(row.bare_seconds.median, row.bare_seconds.repeats)),
                ("horovodrun", span(row.job_seconds.median, row.job_seconds.repeats)),
                ("added", span(row.added_seconds.median, row.added_interval)),
            )
        )


def _scale_paragraphs(rows: Sequence[ScaleResult]) -> Iterator[str]:
    if rows:
        yield "Halay's growth with the work. Memory is the peak of all ranks together, beyond their tensors."
        yield table(
            (f"{row.title}: {' → '.join(row.labels)}", column, text)
            for row in rows
            for column, text in (
                ("milliseconds", " → ".join(with_spread(seconds, 1e3) for seconds in row.seconds)),
                ("MiB", " → ".join(number(memory / 2**20) for memory in row.memory)),
                ("work grows", f"{row.work_growth:g}"),
                ("time grows", with_range(row.time_growth)),
                ("memory grows", number(row.memory[1] / row.memory[0]) if row.memory[0] else ""),
            )
        )


def _back_end_paragraphs(results: BackEnds) -> Iterator[str]:
    def column(size: int) -> str:
        # The barrier has no size, and stands with the smallest.
        return format_size(size or results.collectives[0].size)

    if rows := results.collectives:
        times: dict[tuple[str, str], list[str]] = {}
        for row in rows:
            times.setdefault((row.collective, column(row.size)), []).append(with_spread(row.seconds, 1e6))
        names = " / ".join(dict.fromkeys(row.contestant for row in rows))
        yield f"torch.distributed's calls on float32, in microseconds: {names}."
        yield table((*place, " / ".join(texts)) for place, texts in times.items())
    if ratios := results.collective_ratios:
        closest = min(ratios, key=lambda row: row.ratio.median)
        case = f"{closest.collective} of {format_size(closest.size)}" if closest.size else closest.collective
        yield (
            f"{closest.contestant}'s time divided by that of {closest.compared_with}, which is the faster above 1.\n"
            f"The lowest, with its range, is {with_range(closest.ratio)}, for {case}."
        )
        yield table((row.collective, column(row.size), with_range(row.ratio)) for row in ratios)
    if ddp := [row for row in results.training if row.part == "ddp"]:
        yield "DDP's efficiency on each back end, and its range. The control's distance from 1 is noise."
        yield _training_table(ddp)
    if fsdp2 := [row for row in results.training if row.part == "fsdp2"]:
        yield "A training step with FSDP2 on each back end, in milliseconds."
        yield table(
            _step_cells(fsdp2)
            + [
                (f"{row.contestant} / {row.compared_with}", row.model, with_range(row.ratio))
                for row in results.fsdp2_step_ratios
            ]
        )


def _hosts_paragraphs(results: BetweenHosts, plan: Plan) -> Iterator[str]:
    yield f"Two hosts of {plan.ranks} ranks each on this machine, over a link of {plan.link_megabits:,} Mbit/s."
    if rows := results.allreduce:
        yield 'Allreduce, in milliseconds. "TCP" only sends that much in both directions at once: the link\'s limit.'
        yield table((row.contestant, format_size(row.size), with_spread(row.seconds, 1e3)) for row in rows)
    if ratios := results.allreduce_ratios:
        yield f"Each one's time divided by that of {ratios[0].compared_with}, which is the faster above 1."
        yield table((row.contestant, format_size(row.size), with_range(row.ratio)) for row in ratios)
    if shares := [row for row in results.link_shares if row.size == max(plan.link_sizes)]:
        yield f"The share of the link that each one reaches at {format_size(shares[0].size)}."
        yield table(
            (row.contestant, column, f"{figure.median:.1%} ({min(figure.repeats):.1%}-{max(figure.repeats):.1%})")
            for row in shares
            for column, figure in (("of the limit", row.of_limit), ("of the nominal rate", row.of_nominal_rate))
        )
    if steps := results.training:
        remarks = dict.fromkeys(f"{row.contestant} {row.remark}" for row in steps if row.remark)
        yield "\n".join(["A training step in PyTorch, in milliseconds.", *remarks])
        yield table(_step_cells(steps))
    if slower := results.step_ratios:
        yield f"Each one's step time divided by that of {slower[0].compared_with}, which is the faster above 1."
        yield table((row.contestant, row.model, with_range(row.ratio)) for row in slower)


def _recovery_paragraphs(rows: Sequence[RecoveryResult]) -> Iterator[str]:
    def where(row: RecoveryResult) -> str:
        return f"{row.ranks} ranks on {'one host' if row.hosts == 1 else 'two hosts'}"

    if rows:
        yield "From SIGKILL of a rank to the next finished step, in seconds, and its range."
        yield table((row.contestant, where(row), with_range(row.seconds)) for row in rows)
    if ratios := [(row.contestant, where(row), with_range(row.ratio)) for row in rows if row.ratio]:
        yield "Each one's time divided by that of halay, which is the faster above 1."
        yield table(ratios)


def _plain_paragraphs(rows: Sequence[PlainResult]) -> Iterator[str]:
    if rows:
        yield f"A plain script of {rows[0].steps} steps: seconds, and how many times as fast as on one thread."
        yield table(
            (row.contestant, column, text)
            for row in rows
            for column, text in (
                ("training", with_spread(row.training_seconds)),
                ("speed-up", with_range(row.training_speedup)),
                ("whole command", with_spread(row.command_seconds)),
                ("its speed-up", with_range(row.command_speedup)),
            )
        )


def _training_table(rows: Sequence[TrainingResult]) -> str:
    cells = [(row.contestant, row.model, with_range(row.efficiency)) for row in rows]
    cells += [("step alone, ms", model, with_spread(time, 1e3)) for model, time in _times_alone(rows).items()]
    return table(cells)


def _step_cells(rows: Sequence[TrainingResult]) -> list[Cell]:
    cells = [(row.contestant, row.model, with_spread(row.seconds_together, 1e3)) for row in rows]
    return cells + [("step alone", model, with_spread(time, 1e3)) for model, time in _times_alone(rows).items()]


def _times_alone(rows: Sequence[TrainingResult]) -> dict[str, Figure]:
    """In each repeat, the median over the contestants."""
    repeats: dict[str, list[Sequence[float]]] = {}
    for row in rows:
        repeats.setdefault(row.model, []).append(row.seconds_alone.repeats)
    return {model: Figure.of(list(map(statistics.median, zip(*each, strict=True)))) for model, each in repeats.items()}
