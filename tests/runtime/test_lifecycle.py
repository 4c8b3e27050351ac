import math
import os

import numpy as np
import pytest

import halay.numpy as hvd
from halay._config import Launcher, Patience, read_settings, usable_cores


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


@pytest.mark.ranks(3)
def test_a_bad_list_of_ranks_is_refused():
    rank = hvd.rank()
    hvd.shutdown()
    for comm, message in [
        ([0, 3], "distinct ranks from 0 to 2"),
        ([rank, rank], "distinct ranks"),
        ([(rank + 1) % 3], "leaves it out"),
        ("world", "a list of ranks or an mpi4py communicator"),
        (2, "a list of ranks or an mpi4py communicator"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.init(comm=comm)
    hvd.init(comm=[rank])
    assert (hvd.rank(), hvd.size()) == (0, 1)


STEP = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"
STORE = "MASTER_ADDR=node1.test MASTER_PORT=29500"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("text", "launcher", "rank", "size"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=4", Launcher.NONE, 0, 1),
        ("SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", Launcher.NONE, 0, 1),
        ("RANK=0 WORLD_SIZE=1 PMIX_RANK=0", Launcher.NONE, 0, 1),
        (f"{STEP} PMI_RANK=3 PMI_SIZE=4 PMIX_RANK=3", Launcher.SRUN, 3, 4),
        (f"{STEP} {STORE} RANK=0 WORLD_SIZE=4", Launcher.SRUN, 3, 4),
        (f"{STEP} {STORE} RANK=0 WORLD_SIZE=1", Launcher.SRUN, 3, 4),
        (f"{STEP} {STORE} RANK=7 WORLD_SIZE=8", Launcher.TORCHRUN, 7, 8),
        (f"{STEP} {STORE} RANK=1 WORLD_SIZE=4 TORCHELASTIC_RUN_ID=x", Launcher.TORCHRUN, 1, 4),
        (f"{STEP} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", Launcher.MPICH, 1, 2),
        (f"{STEP} {STORE} RANK=0 WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", Launcher.OPEN_MPI, 1, 2),
    ],
)
def test_the_innermost_launcher_counts(text, launcher, rank, size):
    settings = read_settings(variables(text))
    assert (settings.launcher, settings.placement.rank, settings.placement.size) == (launcher, rank, size)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("HOROVOD_RANK=0 HOROVOD_SIZE=2", "old Horovod's launcher"),
        ("RANK=0 WORLD_SIZE=2", "without MASTER_ADDR"),
        (f"{STORE} RANK=2 WORLD_SIZE=2", "WORLD_SIZE is only 2"),
        ("PMIX_RANK=1", "comm=MPI.COMM_WORLD"),
        ("MV2_COMM_WORLD_RANK=1", "comm=MPI.COMM_WORLD"),
    ],
)
def test_part_of_a_job_is_not_taken_for_a_whole_one(text, message):
    with pytest.raises(ValueError, match=message):
        read_settings(variables(text))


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
