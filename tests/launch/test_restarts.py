"""`--max-restarts`."""

import signal
import sys

import pytest

from halay._launch.command_line import parse
from halay._launch.config_file import add_config_file
from halay._launch.job import LaunchError
from halay._launch.options import make_job
from tests.launch.jobs import DEADLINE_SECONDS, last_line, output_of, python, read_until, run, started
from tests.launch.remote import everywhere, run_on, running_on, sorted_lines
from tests.launch.test_mpirun import environment  # noqa: F401
from tests.launch.test_options import job_for
from tests.launch.test_torch_variables import DISTRIBUTED, trained

TWICE = ["--max-restarts", "2"]
RESTARTING = b"halay: restarting the job after a rank's failure: attempt %d of 3.\n"
FAIL_ONCE = ["sh", "-c", "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] && echo $TORCHELASTIC_RESTART_COUNT"]


def test_an_attempt_starts_afresh_and_the_logs_keep_the_last(tmp_path):
    code = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        daemon = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
        open("daemon", "w").write(str(daemon.pid))
    else:
        assert not os.path.exists("/proc/" + open("daemon").read())
    names = "TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID HALAY_SECRET"
    print(*map(os.environ.get, names.split()), end="")
    sys.exit(5 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else 0)
    """
    result = run("-np", "1", *TWICE, "--output-filename", "logs", *python(code), cwd=tmp_path)
    assert result.returncode == 0
    assert result.stderr.endswith(b"exited with code 5.\n" + RESTARTING % 2)
    first, second = (line.split() for line in output_of(0, result.stdout))
    assert (first[:2], second[:2]) == ([b"0", b"2"], [b"1", b"2"])
    assert first[2] == second[2] and first[3] != second[3]
    before, after = result.stdout.splitlines(keepends=True)
    assert (tmp_path / "logs/rank.0/stdout").read_bytes() == before + RESTARTING % 2 + after


def test_the_last_attempt_gives_the_verdict():
    result = run("-np", "1", *TWICE, "sh", "-c", "exit $((5 + TORCHELASTIC_RESTART_COUNT))")
    assert (result.returncode, result.stderr.count(b"restarting")) == (7, 2)
    assert b"the job ends with attempt 3 of 3: no restart is left.\nhalay: rank 0" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job_for_good(number):
    with started("-np", "1", *TWICE, "sh", "-c", "trap 'exit 5' INT TERM; echo ready; sleep 600 & wait") as job:
        read_until(job.stdout.fileno(), b"ready\n")
        job.send_signal(number)
        _, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    assert (job.returncode, b"restart" in stderr) == (128 + number, False)


@pytest.mark.parametrize(("command", "code"), [(["no-such-program"], 127), ([sys.executable, "missing.py"], 2)])
def test_a_command_that_cannot_run_is_not_tried_again(command, code):
    result = run("-np", "1", *TWICE, *command)
    assert (result.returncode, b"restarting" in result.stderr) == (code, False)
    assert b"the job ends with attempt 1 of 3" in result.stderr


def test_the_config_file_and_elastic_flags(tmp_path):
    (tmp_path / "job.yaml").write_text("max_restarts: 4\nvisible_devices_env: NPUS\n")
    choices, notices = add_config_file(parse(["-np", "2", "--config-file", str(tmp_path / "job.yaml")])[0])
    job, _ = make_job(choices, ["x"], {})
    assert (job.max_restarts, job.devices.variable, notices) == (4, "NPUS", [])
    with pytest.raises(LaunchError, match="--max-restarts restarts a whole job, but an elastic one"):
        job_for("-np 2 --min-np 1 --max-restarts 1 x")
    with pytest.raises(LaunchError, match="whole number of 0 or more"):
        job_for("-np 2 --max-restarts -1 x")


def test_a_job_on_several_hosts(cluster):
    result = run_on(cluster, "-H", "node1.test,node2.test", *TWICE, *FAIL_ONCE)
    assert result.stderr == b"halay: rank 1 (node2.test) exited with code 1.\n" + RESTARTING % 2
    assert (result.returncode, output_of(1, result.stdout), everywhere(cluster)) == (0, [b"1"], [])


@pytest.mark.slow
def test_training_resumes_and_equals_a_single_process(cluster, tmp_path):
    result = run_on(cluster, "-H", "node1.test,node2.test:2", *TWICE, *DISTRIBUTED, tmp_path / "checkpoint")
    assert (result.returncode, sorted_lines(result.stdout)) == (0, trained(3, first=2)), result.stderr.decode()
    assert result.stderr.count(b"restarting") == 1


@pytest.mark.slow
def test_in_a_slurm_allocation(slurm):
    result = run_on(slurm, *TWICE, *FAIL_ONCE, before=["salloc", "--quiet", "--nodes=2", "--ntasks=2"])
    assert (result.returncode, output_of(1, result.stdout)) == (0, [b"1"])


@pytest.mark.slow
def test_through_mpirun(cluster, environment):  # noqa: F811
    result = run_on(cluster, "--mpi", "-H", "node1.test,node2.test", *TWICE, *FAIL_ONCE, env=environment)
    assert (result.returncode, output_of(1, result.stdout)) == (0, [b"1"])


@pytest.mark.slow
def test_a_lost_host_may_still_have_ranks_so_the_job_ends(cluster):
    command = ["sh", "-c", "echo ready; exec sleep 600"]
    with running_on(cluster, "-H", "node1.test,node2.test", *TWICE, *command, ranks=2) as job:
        cluster.cut("node2.test")
        _, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    assert (job.returncode, b"restarting" in stderr, "node2.test" in last_line(stderr)) == (1, False, True)
