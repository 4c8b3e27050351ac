"""The part of the benchmark that compares torch.distributed's back ends."""

import time

import pytest
import torch

from halay._bench.collectives import CollectiveResult, cases, compare_collectives
from halay._bench.figures import Figure
from halay._bench.rank import WrongResult, collectives
from halay._bench.rank.collectives import Call, Calls, TimedCall, check_values
from tests.bench.test_command import at_start_up, bench, names


class Idle:
    """A torch.distributed whose calls do nothing."""

    def __getattr__(self, name):
        return lambda *arguments: None


@pytest.mark.parametrize(("name", "size"), cases([4, 80_000])[:-1])
def test_a_call_that_does_nothing_is_caught(monkeypatch, name, size):
    monkeypatch.setattr(collectives, "dist", Idle())
    rank = 0 if name in ("reduce", "gather") else 1
    with pytest.raises(WrongResult, match=f"element 0 of output 0 of {name} "):
        check_values(name, getattr(Calls(size, rank, 2), name)())


@pytest.mark.parametrize("index", [8191, 19_999])
def test_every_element_is_checked(index):
    source, target = torch.empty(20_000), torch.empty(20_000)
    check_values("copy", Call(lambda: target.copy_(source), [(source, 3)], [(target, [3])]))
    with pytest.raises(WrongResult, match=f"element {index} "):
        check_values("copy", Call(lambda: target.copy_(source)[index].zero_(), [(source, 3)], [(target, [3])]))


def test_a_barrier_that_does_not_wait_is_caught(monkeypatch):
    class WithLatePeer:
        def wait(self):
            pass

        def gather(self, value):
            return [value, time.monotonic_ns() + 1]

    monkeypatch.setattr(collectives, "dist", Idle())
    with pytest.raises(WrongResult, match="before every rank"):
        TimedCall("barrier", 0, 0, 2, WithLatePeer()).time(1, 1)


def test_each_call_is_compared_with_the_same_call():
    times = {("ours", "gather"): [1, 2], ("ours", "reduce"): [4, 4], ("theirs", "gather"): [3, 10]}
    rows = [CollectiveResult(*key, 4, Figure.of(repeats)) for key, repeats in times.items()]
    (row,) = compare_collectives(rows, "ours")
    assert (row.contestant, row.collective, row.ratio) == ("theirs", "gather", Figure(4, (3, 5)))
    assert compare_collectives(rows[2:], "ours") == []


@pytest.mark.slow
def test_measures_both_back_ends(tmp_path):
    finished, results = bench(tmp_path, "-np 3 --parts=torch-distributed --sizes=4,100KiB --models=conv")
    assert finished.returncode == 0, finished.stdout
    part = results["torch_distributed"]
    assert [(row["collective"], row["size"]) for row in part["collective_ratios"]] == cases([4, 100 << 10])
    assert [(row["part"], row["contestant"]) for row in part["training"]] == [
        *(("ddp", name) for name in ("halay", "Gloo", "control")),
        *(("fsdp2", name) for name in ("halay", "Gloo")),
    ]
    assert f"{part['fsdp2_step_ratios'][0]['ratio']['median']:.2f} (" in finished.stdout


@pytest.mark.slow
def test_a_back_end_with_one_wrong_call_gets_no_figure(tmp_path):
    sabotage = (
        "import sys\n"
        "if 'gloo' in sys.orig_argv and 'run' not in sys.orig_argv:\n"
        "    import torch.distributed as dist\n"
        "    dist.scatter = lambda *arguments: None\n"
    )
    arguments = "--parts=torch-distributed --sizes=4 --models=conv"
    finished, results = bench(tmp_path, arguments, (), at_start_up(tmp_path, sabotage))
    assert finished.returncode == 1
    assert "Failed: Gloo in torch.distributed: wrong result" in finished.stdout
    assert names(results["torch_distributed"]["collectives"]) == {"halay"}
