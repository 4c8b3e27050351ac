"""The part of the benchmark that runs a plain script."""

import pytest

from halay._bench.job import JobFailure
from halay._bench.plain import _run, check_losses
from tests.bench.test_command import bench


@pytest.mark.parametrize("losses", [[2.0, 1.6, 1.0], [2.0, 1.5]])
def test_a_run_with_other_losses_gets_no_figure(losses):
    check_losses("--auto", [2.0, 1.5001, 1.0], [2.0, 1.5, 1.0])
    with pytest.raises(JobFailure, match="wrong result"):
        check_losses("--auto", losses, [2.0, 1.5, 1.0])


def test_what_a_library_prints_is_passed_over():
    printed = 'A banner {\nLoading...halay-bench: {"seconds": 2.0, "losses": [1.5]}\nGoodbye'
    run = _run("--auto", ["echo", printed], 1, 60)
    assert (run.training_seconds, run.losses) == (2.0, [1.5])
    with pytest.raises(JobFailure, match="--auto did not reach its end"):
        _run("--auto", ["echo", "A banner"], 1, 60)


@pytest.mark.slow
def test_measures_a_plain_script_three_ways(tmp_path):
    finished, results = bench(tmp_path, "--parts=auto --repeats=1")
    assert finished.returncode == 0, finished.stdout
    one, threads, auto = results["auto"]
    assert (threads["contestant"], auto["contestant"]) == ("plain, 2 threads", "--auto, 2 ranks")
    assert auto["training_speedup"]["median"] == one["training_seconds"]["median"] / auto["training_seconds"]["median"]
    assert f"{auto['command_speedup']['median']:.2f} (" in finished.stdout
