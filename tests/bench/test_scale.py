"""The part of the benchmark that measures growth."""

from types import SimpleNamespace

import pytest

from halay._bench.rank import WrongResult
from halay._bench.rank.loads import Load
from halay._bench.rank.lockstep import Lockstep
from halay._bench.scale import Growth, Size, growths, measure_growth
from tests.bench.test_command import at_start_up, bench

MIB = 1 << 20


@pytest.mark.slow
def test_memory_that_a_call_takes_and_gives_back_is_seen_and_the_tensor_is_not(tmp_path, monkeypatch):
    copying = (
        "import halay.numpy as hvd\n"
        "real = hvd.allreduce_\n"
        f"hvd.allreduce_ = lambda values, op: (values.nbytes > {50 * MIB} and values.copy(), real(values, op=op))\n"
    )
    monkeypatch.setenv("PYTHONPATH", at_start_up(tmp_path, copying)["PYTHONPATH"])
    growth = Growth("sum", "numpy", "allreduce", Size("usual", 2, 40 * MIB), Size("large", 3, 60 * MIB))
    result = measure_growth(growth, 1, 0.001, 120, lambda _: None)
    assert result.work_growth == 2.25
    assert 0 < result.memory[0] < 20 * MIB and 170 * MIB < result.memory[1] < 210 * MIB


@pytest.mark.parametrize("way", ["optimizer", "grouped", "named"])
def test_tensors_that_are_not_averaged_are_caught(tmp_path, way):
    def idle(first, *_, **__):
        return first

    hvd = SimpleNamespace(DistributedOptimizer=idle, grouped_allreduce_=idle, allreduce_async_=idle, synchronize=idle)
    meeting = Lockstep(tmp_path / "counters", 0, 1)
    Load(way, 3, SimpleNamespace(hvd=hvd, rank=0, size=1), meeting).conclude()
    with pytest.raises(WrongResult, match="tensor 0 of 3"):
        Load(way, 3, SimpleNamespace(hvd=hvd, rank=0, size=2), meeting).conclude()


@pytest.mark.slow
def test_measures_every_growth(tmp_path):
    finished, results = bench(tmp_path, "--parts=scale --repeats=1")
    assert finished.returncode == 0, finished.stdout
    assert [row["title"] for row in results["scale"]] == [growth.title for growth in growths(2)]
    assert [row["work_growth"] for row in results["scale"]] == [10, 10, 10, 8, 8, 8]
