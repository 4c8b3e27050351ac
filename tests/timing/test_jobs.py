"""The timeline and --profile in whole jobs, also such as end badly."""

import signal
import sys
import textwrap

import psutil
import pytest

from tests.launch.jobs import HALAY_RUN, clean_environment, last_line, python, read_until, run, started, wait_until
from tests.launch.remote import run_on
from tests.requirements import require_programs
from tests.rig.layout import HOME
from tests.runtime.launchers import launch
from tests.timing.traces import Timeline, is_unfinished, profile_rows

slow = pytest.mark.slow
BEGIN = "import numpy as np, halay.numpy as hvd\nhvd.init()\nx = np.ones(4)\nhvd.allreduce(x, name='first')\n"
# Rank 1 sleeps for a second between its calls. Rank 0 does so before the first and after the last.
UNEVEN = """
import time, numpy as np, halay.numpy as hvd
hvd.init()
time.sleep(1.0 * (hvd.rank() == 0))
for step in range(5):
    hvd.allreduce(np.ones(2**18), name="large")
    hvd.allreduce(np.ones((2, 3), "float32"))
    time.sleep(0.2 * (hvd.rank() == 1))
hvd.barrier()
time.sleep(1.0 * (hvd.rank() == 0))
"""
PLAIN = [sys.executable, "-c", BEGIN]


def script(code):
    return python(BEGIN + textwrap.dedent(code))


def check_uneven(result, size):
    errors = result.stderr.decode()
    assert result.returncode == 0, errors
    rows = profile_rows(errors)
    assert sorted(rows) == list(range(size))
    assert "The slowest is rank 1 " in errors
    assert rows[1][0] >= 1.0
    assert all(rows[rank][2] > 0.5 > rows[rank][0] for rank in rows if rank != 1), errors
    assert rows[0][3] >= 2.0
    assert [line.split()[:5] for line in errors.splitlines() if "large" in line] == [
        ["allreduce", "large", "5", "10.0", "MiB"]
    ]
    assert "allreduce float32 [2, 3] " in errors


def test_the_profile_names_the_rank_that_sleeps(tmp_path):
    flags = ["-np", "2", "--profile", "--timeline-filename", "t.json", "--timeline-mark-cycles"]
    check_uneven(run(*flags, sys.executable, "-c", UNEVEN, cwd=tmp_path), 2)
    timeline = Timeline(tmp_path / "t.json")
    assert [len(timeline.calls[f"rank {rank}"]) for rank in range(2)] == [11, 11]
    assert timeline.marks["rank 1"] == ["rank 1 of 2", *["CYCLE_START"] * 11]


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=slow)])
def test_a_hang_and_a_kill_stay_visible(tmp_path, victim):
    path = tmp_path / "t.json"
    code = f"""
    if rank == {victim}:
        print(os.getpid(), "is ready")
    time.sleep(600) if rank == 2 else hvd.allreduce(x, name="stuck")
    """
    with started("-np", "3", "--profile", "--timeline-filename", path, *script(code)) as job:
        pid = int(read_until(job.stdout.fileno(), b"ready\n").split(b":")[1].split()[0])
        wait_until(lambda: all(is_unfinished(path, f"rank {rank}", "allreduce.stuck") for rank in (0, 1)))
        psutil.Process(pid).kill()
        errors = job.communicate(timeout=60)[1]
    timeline = Timeline(path)
    stuck = timeline.call(f"rank {victim}", "allreduce.stuck")
    assert (stuck.end, [phase.name for phase in stuck.phases]) == (None, ["NEGOTIATE_ALLREDUCE"])
    assert "ENDED_ABRUPTLY" in timeline.marks[f"rank {victim}"]
    assert f"rank {victim}" in timeline.call(f"rank {1 - victim}", "allreduce.stuck").args["error"]
    assert timeline.names("rank 2") == ["allreduce.first"]
    assert sorted(profile_rows(errors.decode())) == [0, 1, 2]
    assert "SIGKILL" in last_line(errors)


def test_an_interrupted_job_names_the_rank_that_never_came():
    code = """
    if rank == 1:
        time.sleep(1)
        print("ready")
        time.sleep(600)
    hvd.barrier()
    """
    with started("-np", "2", "--profile", *script(code)) as job:
        read_until(job.stdout.fileno(), b"ready\n")
        job.send_signal(signal.SIGINT)
        errors = job.communicate(timeout=60)[1].decode()
    assert "profile until the job stopped" in errors
    assert "The slowest is rank 1 " in errors
    assert profile_rows(errors)[0][2] > 0.5


def test_a_killed_writer_ends_the_timeline_and_not_the_job(tmp_path):
    code = """
    import psutil
    from halay._runtime import current
    while "first" not in open("t.json").read():
        time.sleep(0.01)
    hvd.barrier()
    for each in psutil.Process().parent().children() if rank == 0 else ():
        if "halay._timing.scribe" in each.cmdline():
            each.kill()
    while current.session.engines[0].recorder:
        time.sleep(0.01)
    hvd.barrier()
    hvd.stop_timeline()
    """
    result = run("-np", "2", "--timeline-filename", "t.json", *script(code), cwd=tmp_path)
    assert result.returncode == 0
    assert result.stderr.count(b"timeline ends here") == 2
    assert "allreduce.first" in Timeline(tmp_path / "t.json").text


@pytest.mark.parametrize(
    "launcher", [pytest.param([*HALAY_RUN, "-np", "2"], marks=slow), []], ids=["launcher", "scribe"]
)
def test_a_file_that_cannot_grow_gets_one_warning(tmp_path, launcher):
    code = "for _ in range(10000): hvd.allreduce(x, name='n' * 100)\nprint('done')"
    command, limited = [sys.executable, "-c", BEGIN + code], ["prlimit", f"--fsize={2**22}", *launcher]
    result = run(*command, launcher=limited, cwd=tmp_path, env=clean_environment(HOROVOD_TIMELINE="t.json"))
    assert (result.returncode, result.stdout.count(b"done")) == (0, 2 if launcher else 1), result.stderr
    assert [b"the timeline ends here" in line for line in result.stderr.splitlines()] == [True]
    assert Timeline(tmp_path / "t.json").calls["rank 0"]


def test_a_bad_path_is_refused_before_any_rank_starts(tmp_path):
    result = run("-np", "2", "--timeline-filename", tmp_path / "no" / "t.json", "echo", "started")
    assert (result.returncode, result.stdout) == (2, b"")
    assert f"cannot write the timeline to {tmp_path}/no/t.json" in last_line(result.stderr)


def test_nothing_of_it_is_imported_when_it_is_off():
    code = "import halay._cli.run, halay._launch.agent\nprint([name for name in sys.modules if 'timing' in name])"
    assert run("-np", "1", *script(code)).stdout == b"[0]<stdout>:[]\n"


@slow
def test_a_restart_adds_to_the_timeline(tmp_path):
    code = "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    run("-np", "2", "--max-restarts", "1", "--timeline-filename", "t.json", *script(code), cwd=tmp_path)
    timeline = Timeline(tmp_path / "t.json")
    assert timeline.call("rank 1", "allreduce.first").end < timeline.call("rank 1, attempt 2", "allreduce.first").start


def test_an_elastic_job_has_one_timeline_and_one_profile(tmp_path):
    code = """
    import numpy as np, halay.numpy as hvd
    hvd.init()

    @hvd.elastic.run
    def train(state):
        while state.step < 6:
            if state.step == 3 and os.environ["HALAY_WORKER"] == "0":
                while "step2" not in open("t.json").read():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.2 * (os.environ["HALAY_WORKER"] == "2"))
            hvd.allreduce(np.ones(2), name=f"step{state.step}")
            state.step += 1
            state.commit()

    train(hvd.elastic.ObjectState(step=0))
    """
    flags = ["-np", "3", "--min-np", "2", "--profile", "--timeline-filename", "t.json"]
    result = run(*flags, *python(code), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert b"The slowest is worker 2 " in result.stderr
    timeline = Timeline(tmp_path / "t.json")
    assert timeline.marks["worker 2"][:2] == ["rank 2 of 3", "rank 1 of 2"]
    steps = [call for call in timeline.calls["worker 2"] if ".step" in call.name and "error" not in call.args]
    assert [call.name for call in steps] == [f"allreduce.step{step}" for step in range(6)]
    assert timeline.call("worker 0", "allreduce.step0").end


@slow
def test_hosts_whose_clocks_differ(cluster):
    shifted = 'test $HOROVOD_RANK = 2 && exec unshare --map-current-user --time --monotonic 5000 "$@"; exec "$@"'
    flags = ["-H", "node1.test:2,node2.test", "--profile", "--timeline-filename", f"{HOME}/t.json"]
    check_uneven(run_on(cluster, *flags, "sh", "-c", shifted, "sh", sys.executable, "-c", UNEVEN), 3)
    timeline = Timeline(cluster.home / "t.json")
    assert timeline.titles[3] == "rank 2 (node2.test)"
    for calls in zip(*timeline.calls.values(), strict=True):  # None can end before all have begun.
        assert max(call.start for call in calls) < min(call.end for call in calls) + 0.05


@slow
def test_through_mpirun(cluster):
    require_programs("mpirun.openmpi")
    flags = ["--mpi", "-H", "node1.test,node2.test", "--profile"]
    result = run_on(cluster, *flags, sys.executable, "-c", UNEVEN)
    check_uneven(result, 2)
    assert b"halay-result" not in result.stderr


@slow
@pytest.mark.parametrize("launcher", ["mpirun", "srun", "torchrun"])
def test_under_other_launchers(request, launcher):
    rig = request.getfixturevalue("slurm" if launcher == "srun" else "cluster")
    command = {
        "mpirun": ["mpirun.openmpi", "--allow-run-as-root", "-np", "2", "-H", "node1.test,node2.test", "-x", "PATH"],
        "srun": ["srun", "-N2", "-n2"],
        "torchrun": [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--no-python",
            "--standalone",
            "--nproc-per-node=2",
        ],
    }[launcher]
    pytest.importorskip("torch")
    path = f"{HOME}/{launcher}.json"
    result = launch(rig, *command, *PLAIN, host="node1", HOROVOD_TIMELINE=path, HOME=HOME, XDG_STATE_HOME="")
    assert result.returncode == 0
    timeline = Timeline(getattr(rig, "cluster", rig).home / f"{launcher}.json")
    assert [timeline.names(f"rank {rank}") for rank in range(2)] == [["allreduce.first"]] * 2
