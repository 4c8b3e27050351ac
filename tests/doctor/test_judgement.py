"""What doctor concludes from given facts. nvidia-smi's output is made up in its usual form."""

import pytest

from halay._control.addresses import Address
from halay._control.discovery import Endpoint
from halay._doctor.chart import Chart, Expectations, Stream
from halay._doctor.diagnosis import diagnose
from halay._doctor.facts import Facts, visible_gpus
from halay._doctor.reachability import judge_network
from halay._doctor.report import count_unfit, render
from halay._launch.job import Destination, Way

TORCH = {"torch": "2.9"}
LISTING = """\
GPU 0: NVIDIA A100 (UUID: GPU-aa11)
  MIG 3g.20gb     Device  0: (UUID: MIG-cc33)
GPU 1: Tesla T4 (UUID: GPU-bb22)
"""


def host(name, slots=1):
    return Destination(name, Way.SSH, list(range(slots)))


def charts_for(*facts, slots=1):
    charts = [Chart(host(f"n{number}", slots), facts=each) for number, each in enumerate(facts)]
    diagnose(charts, Expectations("python", "/job", "train.py"))
    return charts


def verdicts(charts):
    return [[(problem.check, problem.stops_a_job) for problem in chart.problems] for chart in charts]


def probed(count, is_lost):
    def ip(number):
        return f"10.0.0.{number}"

    charts = [Chart(host(f"n{number}")) for number in range(count)]
    for number, chart in enumerate(charts):
        chart.endpoint = Endpoint(number, chart.name, 1, [Address("eth0", ip(number), "10.0.0.0/24")])
        others = set(range(count)) - {number}
        chart.findings = {other: {ip(other): "no answer" * is_lost(number, other)} for other in others}
    judge_network(charts)
    return charts


@pytest.mark.parametrize(
    ("visible", "models"),
    [
        (None, ("NVIDIA A100", "Tesla T4")),
        ("", ()),
        ("-1", ()),
        ("1", ("Tesla T4",)),
        ("0,7,1", ("NVIDIA A100",)),
        ("GPU-bb", ("Tesla T4",)),
        ("MIG-cc33", ("MIG 3g.20gb",)),
    ],
)
def test_visible_gpus(visible, models):
    assert visible_gpus(LISTING, visible) == models


def test_the_odd_one_out_is_named_even_if_it_comes_first():
    old, new = Facts({"torch": "2.1"}, script_digest="a"), Facts({"torch": "2.9", "jax": "1"}, script_digest="b")
    charts = charts_for(old, new, new)
    assert verdicts(charts) == [[("packages", True), ("packages", False), ("files", True)], [], []]
    assert "n0: it has torch 2.1, but other hosts have 2.9. Run `python -m pip install torch==2.9`" in render(charts)


def test_several_hosts_need_a_transport():
    assert verdicts(charts_for(Facts({}))) == [[]]
    assert verdicts(charts_for(*[Facts({})] * 2)) == [[("packages", True)]] * 2
    assert verdicts(charts_for(*[Facts({"mpi4py": "4"})] * 2)) == [[("packages", False)]] * 2


def test_gpus():
    two, broken = Facts(TORCH, gpus=("T4", "T4")), Facts(TORCH, gpu_error="version mismatch")
    assert verdicts(charts_for(two, Facts(TORCH), broken, slots=2)) == [[], [("GPUs", False)], [("GPUs", True)]]
    assert "3 slots but only 2 GPUs" in render(charts_for(two, slots=3))
    assert "built for CPUs" in render(charts_for(two._replace(packages={"torch": "2.9+cpu"})))
    assert not count_unfit(charts_for(broken))


def test_a_link_is_slow_beside_the_others():
    charts = [Chart(host("n"), facts=Facts(TORCH), stream=Stream("m", rate)) for rate in (24e9, 20e9, 0.94e9)]
    diagnose(charts, Expectations("python", "/job"))
    assert verdicts(charts) == [[], [], [("receives", False)]]


@pytest.mark.parametrize(
    ("is_lost", "text"),
    [
        (lambda caller, target: target == 3, "n0, n1, n2 and 4 others cannot reach it (10.0.0.3 on eth0: no answer)"),
        (lambda caller, target: caller == 3, "it cannot reach n0, n1, n2 and 4 others ("),
        (lambda caller, target: (caller, target) == (0, 3), "n0 cannot reach it ("),
    ],
)
def test_one_firewall_is_one_hosts_problem(is_lost, text):
    charts = probed(8, is_lost)
    assert [chart.name for chart in charts if chart.problems] == ["n3"]
    assert charts[3].problems[0].text.startswith(text)
    assert [chart.address.ip for chart in charts if chart.address] == [f"10.0.0.{n}" for n in range(8) if n != 3]


def test_the_smaller_side_of_a_partition_is_blamed():
    charts = probed(5, lambda caller, target: (caller < 3) != (target < 3))
    assert [chart.name for chart in charts if chart.problems] == ["n3", "n4"]
