"""From what each host reached, to the hosts at fault and the addresses that the others would use."""

from collections import defaultdict

from halay._control.discovery import Endpoint, Findings, choose_addresses
from halay._doctor.chart import Chart, Problem

_MAX_NAMED = 4
_FIX = (
    "The hosts need a network on which they can open TCP connections to each other, on any port. "
    "Check the firewalls and routes, or choose another network with --network-interface."
)


def judge_network(charts: list[Chart]) -> None:
    """Give each chart a problem or an address. All have an endpoint and findings."""
    by_number = {_endpoint(chart).host: chart for chart in charts}
    # For each caller and host that it cannot reach: what happened at each address.
    failures = {
        (chart, by_number[number]): outcomes
        for chart in charts
        for number, outcomes in (chart.findings or {}).items()
        if number in by_number and all(outcomes.values())
    }
    blamed = _blame(charts, list(failures))
    for chart, pairs in blamed.items():
        chart.problems.append(Problem("network", _describe(chart, {pair: failures[pair] for pair in pairs})))
    if len(rest := [chart for chart in charts if chart not in blamed]) > 1:
        _give_addresses(rest)


def name_some(names: list[str]) -> str:
    if len(names) > _MAX_NAMED:
        return f"{', '.join(names[: _MAX_NAMED - 1])} and {len(names) - _MAX_NAMED + 1} others"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _blame(charts: list[Chart], pairs: list[tuple[Chart, Chart]]) -> dict[Chart, list[tuple[Chart, Chart]]]:
    """Few hosts that account for all failures, so that one firewall doesn't make every host look broken."""
    involving: dict[Chart, list[tuple[Chart, Chart]]] = defaultdict(list)
    for pair in pairs:
        for chart in pair:
            involving[chart].append(pair)
    blamed: dict[Chart, list[tuple[Chart, Chart]]] = {}
    # Of two that are involved equally, the one that is not reached is the likelier to have a firewall.
    for chart in sorted(charts, key=lambda c: (-len(involving[c]), -sum(c is target for _, target in involving[c]))):
        if any(caller not in blamed and target not in blamed for caller, target in involving[chart]):
            blamed[chart] = involving[chart]
    return blamed


def _describe(chart: Chart, failures: dict[tuple[Chart, Chart], dict[str, str]]) -> str:
    targets = [target.name for caller, target in failures if caller is chart]
    callers = [caller.name for caller, target in failures if target is chart]
    parts = [f"it cannot reach {name_some(targets)}"] if targets else []
    parts += [f"{name_some(callers)} cannot reach it"] if callers else []
    (_, target), outcomes = min(failures.items(), key=lambda failure: failure[0][1] is not chart)
    tried = "; ".join(f"{a.ip} on {a.interface}: {outcomes[a.ip]}" for a in _endpoint(target).addresses)
    return f"{', and '.join(parts)} ({tried or f'{target.name} has no address'}). {_FIX}"


def _give_addresses(charts: list[Chart]) -> None:
    """As a job of just these hosts would choose them."""
    positions = {_endpoint(chart).host: position for position, chart in enumerate(charts)}
    findings: list[Findings] = [
        {positions[number]: outcomes for number, outcomes in (chart.findings or {}).items() if number in positions}
        for chart in charts
    ]
    try:
        addresses = choose_addresses([_endpoint(c)._replace(host=n) for n, c in enumerate(charts)], findings)
    except ConnectionError as error:
        for chart in charts:
            chart.problems.append(Problem("network", str(error)))
        return
    for chart, address in zip(charts, addresses, strict=True):
        chart.address = address


def _endpoint(chart: Chart) -> Endpoint:
    assert chart.endpoint is not None
    return chart.endpoint
