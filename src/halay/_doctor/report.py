"""The table, and below it each problem with its fix."""

from collections import Counter

from halay._doctor.chart import Chart, Problem
from halay._doctor.diagnosis import as_rate, usual_packages
from halay._doctor.reachability import name_some

_CHECKS = ("login", "Python", "Halay", "packages", "files", "GPUs", "network", "receives")
_NOT_CHECKED = "-"


def render(charts: list[Chart]) -> str:
    rows = [["host", *_CHECKS], *([chart.name, *(_cell(chart, check) for check in _CHECKS)] for chart in charts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if packages := usual_packages(charts):
        lines += ["", f"Packages: {', '.join(f'{name} {version}' for name, version in packages.items())}"]
    sufferers: dict[Problem, list[str]] = {}
    for chart in charts:
        for problem in chart.problems:
            sufferers.setdefault(problem, []).append(chart.name)
    for title, stops_a_job in (("Problems:", True), ("Warnings:", False)):
        if found := [problem for problem in sufferers if problem.stops_a_job == stops_a_job]:
            lines += ["", title, *(_entry(sufferers[problem], problem) for problem in found)]
    return "\n".join([*lines, "", _verdict(charts)])


def count_unfit(charts: list[Chart]) -> int:
    return sum(any(problem.stops_a_job for problem in chart.problems) for chart in charts)


def _entry(names: list[str], problem: Problem) -> str:
    is_named = len(names) == 1 and problem.text.startswith(f"{names[0]} ")
    return f"  {problem.text}" if is_named else f"  {name_some(names)}: {problem.text}"


def _verdict(charts: list[Chart]) -> str:
    if len(charts) == 1:
        return f"{charts[0].name} is {'not ' * count_unfit(charts)}ready."
    if unfit := count_unfit(charts):
        return f"{unfit} of {len(charts)} hosts {'is' if unfit == 1 else 'are'} not ready."
    return f"All {len(charts)} hosts are ready."


def _cell(chart: Chart, check: str) -> str:
    problems = [problem for problem in chart.problems if problem.check == check]
    value = _value(chart, check)
    if not problems:
        return value
    mark = "FAILED" if any(problem.stops_a_job for problem in problems) else "WARNING"
    return mark if value in ("ok", _NOT_CHECKED) else f"{value} {mark}"


def _value(chart: Chart, check: str) -> str:
    if check == "login" and chart.greeting is not None:
        return "ok"
    if check in ("Python", "Halay") and chart.greeting:
        return str(chart.greeting.get(check.lower(), _NOT_CHECKED))
    if check in ("packages", "files") and chart.facts:
        return "ok"
    if check == "GPUs" and chart.facts and not chart.facts.gpu_error:
        return ", ".join(f"{count} x {model}" for model, count in Counter(chart.facts.gpus).items()) or "none"
    if check == "network" and chart.address:
        return f"{chart.address.ip} on {chart.address.interface}"
    if check == "receives" and chart.stream:
        return as_rate(chart.stream.bits_a_second)
    return _NOT_CHECKED
