import math
import os

import numpy as np
import pytest

import halay.numpy as hvd
from halay._config import Patience, read_settings, usable_cores


def test_plain_python_is_a_job_of_one_rank():
    with pytest.raises(ValueError, match=r"use hvd.init\(\)"):
        hvd.rank()
    hvd.init()
    hvd.init()
    assert (hvd.rank(), hvd.size(), hvd.local_size(), hvd.cross_size(), hvd.is_homogeneous()) == (0, 1, 1, 1, True)
    assert hvd.allreduce(np.arange(3), postscale_factor=2).tolist() == [0, 2, 4]
    assert hvd.join() == 0
    hvd.shutdown()
    hvd.shutdown()


@pytest.mark.ranks(3)
def test_a_rank_knows_its_place():
    rank = int(os.environ["HOROVOD_RANK"])
    assert (hvd.rank(), hvd.local_rank(), hvd.cross_rank()) == (rank, rank, 0)
    assert (hvd.size(), hvd.local_size(), hvd.cross_size()) == (3, 3, 1)


def test_some_of_the_ranks_cannot_be_the_job_yet():
    with pytest.raises(NotImplementedError, match="use a process set"):
        hvd.init(comm=[0, 1])


@pytest.mark.parametrize(
    "environment",
    [
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"},
        {"PMI_RANK": "0", "PMI_SIZE": "2"},
        {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"},
        {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"},
    ],
)
def test_another_launcher_is_refused_and_not_taken_for_separate_jobs(environment):
    with pytest.raises(NotImplementedError, match="horovodrun -np 2"):
        read_settings(environment)


def test_stall_settings():
    assert read_settings({"SLURM_NTASKS": "8"}).stall == Patience(60, math.inf)
    assert read_settings({"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0"}).stall == Patience(60, math.inf)
    assert read_settings({"HOROVOD_STALL_CHECK_DISABLE": "1"}).stall == Patience(math.inf, math.inf)
    for text in ("soon", "-1", "nan"):
        with pytest.raises(ValueError, match=f"HOROVOD_START_TIMEOUT is '{text}'"):
            read_settings({"HOROVOD_START_TIMEOUT": text})


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("", {}, 16),
    ],
)
def test_a_quota_limits_the_usable_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == cores
