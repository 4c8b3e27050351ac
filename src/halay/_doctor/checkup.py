"""Takes all hosts through the checks together. A host that fails one drops out of those that depend on it."""

import os
import sys
import threading
from collections.abc import Callable, Iterable

from halay._control.addresses import Address, rank_candidates
from halay._control.discovery import Endpoint, hosts_to_probe
from halay._doctor.chart import Chart, Expectations, Problem, Stream
from halay._doctor.facts import Facts
from halay._doctor.reachability import judge_network
from halay._doctor.visit import CheckError, LostError, Visit, end_visits
from halay._launch.environment import belongs_to_host
from halay._launch.job import Route
from halay._launch.login import agent_script, judge_greeting
from halay._launch.processes import raise_file_limit

_ALL_PAIRS_UP_TO = 64
_LOGINS_AT_ONCE = 128
# Those of a job's variables that change what is found.
_VARIABLES = ("PATH", "CUDA_VISIBLE_DEVICES")


def examine(route: Route, expected: Expectations) -> list[Chart]:
    raise_file_limit()  # Each host takes three.
    charts = [Chart(host) for host in route.destinations]
    checkup = _Checkup(route, expected)
    try:
        checkup.run(charts)
    finally:
        end_visits(list(checkup.visits.values()))
    return charts


class _Checkup:
    def __init__(self, route: Route, expected: Expectations) -> None:
        self.visits: dict[Chart, Visit] = {}
        self._route = route
        self._logins = threading.Semaphore(_LOGINS_AT_ONCE)
        self._expected = expected
        self._secret = os.urandom(32).hex()
        self._doors: dict[Chart, tuple[str, int, list[Address]]] = {}
        self._endpoints: list[Endpoint] = []
        self._sources: dict[Chart, Chart] = {}

    def run(self, charts: list[Chart]) -> None:
        present = [chart for chart in _for_each(charts, "login", self._log_in) if chart.facts]
        numbers = {chart: number for number, chart in enumerate(present)}
        listening = _for_each(present, "network", lambda chart: self._listen(chart, numbers[chart]))
        if len(listening) < 2:
            return
        candidates = rank_candidates([(self._doors[chart][0], self._doors[chart][2]) for chart in listening])
        for chart, addresses in zip(listening, candidates, strict=True):
            chart.endpoint = Endpoint(numbers[chart], chart.name, self._doors[chart][1], addresses)
            self._endpoints.append(chart.endpoint)
        positions = {chart: position for position, chart in enumerate(listening)}
        judge_network(_for_each(listening, "network", lambda chart: self._probe(chart, positions[chart])))
        # Each receives from the one before it while it sends to the next, as in an allreduce.
        ring = [chart for chart in listening if chart.address]
        self._sources = {chart: ring[position - 1] for position, chart in enumerate(ring)}
        _for_each(ring, "receives", self._measure)

    def _log_in(self, chart: Chart) -> None:
        python, folder, script, _, _ = self._expected
        opening = agent_script(python, folder, os.environ, module="halay._doctor.examiner")
        visit = self.visits[chart] = Visit(chart.host)
        with self._logins:
            visit.start(self._route.identity)
            chart.greeting = visit.greet(opening, self._route.start_seconds)
        if verdict := judge_greeting(chart.name, python, chart.greeting):
            is_python_right = chart.greeting.get("python") == f"{sys.version_info.major}.{sys.version_info.minor}"
            chart.problems.append(Problem("Halay" if is_python_right else "Python", verdict))
            return
        passed_on = (name for name in _VARIABLES if not belongs_to_host(name, scheduled=bool(self._route.scheduler)))
        variables = {name: os.environ[name] for name in passed_on if name in os.environ}
        facts = Facts(*visit.ask("facts", folder=folder, script=script, variables=variables))
        chart.facts = facts._replace(gpus=tuple(facts.gpus))

    def _listen(self, chart: Chart, number: int) -> None:
        arguments = {"interfaces": self._expected.interfaces, "secret": self._secret, "name": str(number)}
        network, port, addresses = self.visits[chart].ask("listen", **arguments)
        self._doors[chart] = network, port, [Address(*address) for address in addresses]

    def _probe(self, chart: Chart, position: int) -> None:
        count = len(self._endpoints)
        others = set(range(count)) - {position} if count <= _ALL_PAIRS_UP_TO else hosts_to_probe(position, count)
        endpoints = [self._endpoints[other] for other in others]
        chart.findings = dict(self.visits[chart].ask("probe", endpoints=endpoints, secret=self._secret))

    def _measure(self, chart: Chart) -> None:
        source = self._sources[chart]
        assert source.address and source.endpoint
        door = {"ip": source.address.ip, "port": source.endpoint.port, "name": str(source.endpoint.host)}
        try:
            chart.stream = Stream(source.name, self.visits[chart].ask("measure", **door, secret=self._secret))
        except CheckError as error:
            raise CheckError(
                f"it reaches {source.name}, but a large transfer from there fails ({error}). "
                "Check with `ip link` that the hosts and their switch agree on the MTU."
            ) from None


def _for_each(charts: Iterable[Chart], check: str, work: Callable[[Chart], None]) -> list[Chart]:
    """Do `work` for all at once, and return those for which it ended without an error."""
    passed: set[Chart] = set()

    def attempt(chart: Chart) -> None:
        try:
            work(chart)
        except LostError as error:
            chart.problems.append(Problem("login", str(error)))
        except CheckError as error:
            chart.problems.append(Problem(check, str(error)))
        except Exception as error:  # Whatever one host answers, the others get their results.
            chart.problems.append(Problem(check, f"the check broke off with {error!r}. Run it again."))
        else:
            passed.add(chart)

    # Daemons, so that Ctrl-C need not wait for them.
    threads = {chart: threading.Thread(target=attempt, args=(chart,), daemon=True) for chart in charts}
    for thread in threads.values():
        thread.start()
    for thread in threads.values():
        thread.join()
    return [chart for chart in threads if chart in passed]
