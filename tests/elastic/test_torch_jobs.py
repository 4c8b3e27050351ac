"""Elastic PyTorch jobs, against one process that trains on the batches which they have logged."""

import itertools
import json
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from halay._elastic import checkpoint_contents, checkpoint_file
from halay.torch.elastic import ElasticSampler, TorchState
from tests.elastic import torch_trainer
from tests.elastic.jobs import HostList, elastic_job
from tests.elastic.torch_trainer import SAMPLES, build, run_pass

FIXTURES = Path(__file__).with_name("fixtures")
EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_elastic.py"


def trainer(folder):
    return sys.executable, torch_trainer.__file__, folder


def check_results(folder, size):
    """Returns the job's size in each pass."""
    results = [torch.load(folder / f"rank{rank}.pt") for rank in range(size)]
    weights, log = results[0]
    for theirs, their_log in results:
        torch.testing.assert_close(theirs, weights, rtol=0, atol=0)
        assert their_log == log
    passes = list(map(json.loads, log.splitlines()))
    for number, (epoch, entries) in enumerate(itertools.groupby(passes, lambda entry: entry[0])):
        turns = [turn for _, shares in entries for turn in zip(*shares, strict=True)]
        samples = list(itertools.chain(*turns))
        assert (epoch, sorted(samples[:SAMPLES])) == (number, list(range(SAMPLES)))
        assert len(samples) - SAMPLES < len(turns[-1])
    model, optimizer, scheduler = build(nn.BatchNorm1d, 0)
    for number, (_, shares) in enumerate(passes, 1):
        run_pass(model, optimizer, scheduler, list(itertools.chain(*shares)), number)
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-9, atol=1e-9)
    return [len(shares) for _, shares in passes]


def test_rank_0_is_killed(tmp_path):
    with elastic_job("-np", 3, "--min-np", 2, *trainer(tmp_path)) as job:
        job.signal(job.event(size=3, rank=0)["worker"])
        job.event(size=2)
        (tmp_path / "stop").touch()
        assert job.wait() == 0, job.output
    sizes = check_results(tmp_path, 2)
    assert (sizes[0], sizes[-1]) == (3, 2)


@pytest.mark.slow
def test_a_newcomer_outlives_rank_0_and_the_lost_job_resumes_at_another_size(tmp_path):
    hosts, folder = HostList(tmp_path, "localhost:2"), tmp_path / "checkpoints"
    saving = ["--checkpoint-dir", folder, "--checkpoint-seconds", 0]
    with elastic_job("-np", 2, "--min-np", 2, "--max-np", 3, *hosts.flags, *saving, *trainer(tmp_path)) as job:
        job.event(size=2)
        hosts.set("localhost:3")
        job.signal(job.event(size=3, rank=0)["worker"])
        job.next_event(size=2)
        before = max(job.wait_until(lambda: list(folder.glob("*.ckpt")), "a checkpoint"))
        job.wait_until(lambda: max(folder.glob("*.ckpt")) > before, "a newer checkpoint")
        processes = psutil.Process(job.process.pid).children(recursive=True)
        job.process.kill()
        psutil.wait_procs(processes, 60)
    (tmp_path / "stop").touch()
    with elastic_job("-np", 4, *saving, *trainer(tmp_path)) as job:
        assert job.wait() == 0, job.output
    assert "resuming from commit" in job.output
    assert set(check_results(tmp_path, 4)) >= {2, 3}


@pytest.mark.slow
def test_on_hosts_of_their_own(tmp_path, cluster):
    hosts = ",".join(f"{host}:1" for host in cluster.hosts)
    with elastic_job("-np", 3, "--min-np", 2, "-H", hosts, *trainer(tmp_path), rig=cluster) as job:
        job.signal(job.event(size=3, rank=0)["worker"])
        job.event(size=2)
        (tmp_path / "stop").touch()
        assert job.wait() == 0, job.output
    check_results(tmp_path, 2)


@pytest.mark.slow
def test_the_example_learns_the_digits(tmp_path):
    with elastic_job("-np", 2, "--min-np", 1, "--checkpoint-dir", tmp_path, sys.executable, EXAMPLE) as job:
        assert job.wait() == 0, job.output
    first, second = re.findall(r"accuracy (\S+), weights (\w+)", job.output)
    assert first == second
    assert float(first[0]) > 0.93
    assert list(tmp_path.glob("*.ckpt"))


def fixture_state():
    model, optimizer, scheduler = build(nn.BatchNorm1d, 1)
    return TorchState(model, optimizer, scheduler=scheduler, sampler=ElasticSampler(range(SAMPLES)), best=None)


@pytest.mark.ranks(1)
def test_version_1_stays_readable():
    """The fixture is `fixture_state` after two passes over the samples 0 to 7, and one `record_batch` of 8."""
    state, expected = fixture_state(), fixture_state()
    assert checkpoint_contents.put(state, checkpoint_file.read(next((FIXTURES / "torch").iterdir()))) is None
    assert (len(state.sampler), state.best.tolist()) == (SAMPLES - 8, [0.5])
    for trained, first in [(state, 3), (expected, 1)]:
        for number in range(first, 7):
            run_pass(trained.model, trained.optimizer, trained.scheduler, list(range(8)), number)
    torch.testing.assert_close(state.model.state_dict(), expected.model.state_dict(), rtol=1e-9, atol=1e-9)
