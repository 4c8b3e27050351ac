"""The part of the benchmark that kills a rank."""

import pytest

from halay._bench.job import JobFailure
from halay._bench.recovery import Step, time_recovery
from halay._bench.tables import number
from tests.bench.test_command import bench
from tests.bench.test_hosts import can_make_hosts  # noqa: F401


def recovery(*later):
    """Rank 1 is killed at the time 5, after step 10. A step that was under way still ends on rank 0."""
    killed = []
    before = [Step(4, 0, rank, 3, number, 0, 100 + rank) for number in (9, 10) for rank in (2, 1, 0)]
    seconds = time_recovery(iter([*before, *later]), 1, lambda pid: killed.append(pid) or 5)
    assert killed == [101]
    return seconds


def test_the_time_ends_when_the_last_rank_has_finished_its_first_step():
    assert recovery(Step(6, 1, 0, 2, 11, 7, 0), Step(7, 1, 0, 2, 12, 8, 0), Step(8, 1, 1, 2, 11, 7, 0)) == 3


@pytest.mark.parametrize(("numbers", "digests"), [((1, 1), (7, 7)), ((11, 11), (7, 8)), ((11, 12), (7, 7))])
def test_a_job_that_starts_again_or_falls_apart_gets_no_figure(numbers, digests):
    with pytest.raises(JobFailure, match="wrong result"):
        recovery(*(Step(6, 1, rank, 2, numbers[rank], digests[rank], 0) for rank in (0, 1)))


@pytest.mark.slow
@pytest.mark.usefixtures("can_make_hosts")
def test_measures_recovery_beside_torchrun(tmp_path):
    finished, results = bench(tmp_path, "--parts=recovery --repeats=1")
    assert finished.returncode == 0, finished.stdout
    rows = results["recovery"]
    assert [(row["contestant"], row["hosts"], row["ranks"]) for row in rows] == [
        (name, *shape) for shape in ((1, 3), (2, 4)) for name in ("halay", "torchrun")
    ]
    assert rows[3]["ratio"]["median"] == rows[3]["seconds"]["median"] / rows[2]["seconds"]["median"]
    assert f"{number(rows[3]['ratio']['median'])} (" in finished.stdout
