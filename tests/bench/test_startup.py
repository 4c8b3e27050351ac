"""The part of the benchmark that times a job's start."""

import pytest

from halay._bench.figures import median_interval
from halay._bench.startup import phases
from tests.bench.test_command import at_start_up, bench


def test_a_phase_ends_with_its_last_rank():
    assert phases(10, [(11, 15, 16), (12, 14, 17)], 21) == [2, 3, 2, 4, 8, 11]


@pytest.mark.parametrize(("count", "interval"), [(1, (1, 1)), (8, (1, 8)), (9, (2, 8)), (15, (4, 12)), (100, (40, 61))])
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, interval):
    assert median_interval(range(count, 0, -1)) == interval


@pytest.mark.slow
def test_a_slow_init_shows_in_its_own_phase(tmp_path):
    slow = "import time, halay.numpy as hvd\nreal = hvd.init\nhvd.init = lambda: (time.sleep(0.2), real())\n"
    arguments = "--parts=startup --frameworks=numpy --repeats=1"
    finished, results = bench(tmp_path, arguments, environment=at_start_up(tmp_path, slow))
    assert finished.returncode == 0, finished.stdout
    rows = {row["phase"]: row for row in results["startup"]}
    assert rows["whole"]["job_seconds"]["median"] > rows["init and allreduce"]["job_seconds"]["median"] > 0.2
    assert f"{rows['whole']['added_seconds']['median']:.2f} (" in finished.stdout.splitlines()[-1]


def test_a_job_with_a_wrong_sum_gets_no_figure(tmp_path):
    wrong = "import halay.numpy as hvd\nhvd.allreduce = lambda values, op: values\n"
    finished, results = bench(tmp_path, "--parts=startup --frameworks=numpy", environment=at_start_up(tmp_path, wrong))
    assert (finished.returncode, results["startup"]) == (1, [])
    assert "wrong result" in results["failures"]["start-up with numpy"]
