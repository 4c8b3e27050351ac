"""An elastic job that cannot go on says why, and is not retried for ever."""

import signal

import pytest

from tests.elastic.jobs import TRAINER, HostList, elastic_job
from tests.elastic.outcomes import await_steps, finish
from tests.launch.jobs import last_line, living, run, wait_until

REFILL = ["--blacklist-cooldown-range", 0, 0]


def test_an_error_on_every_rank_ends_the_job_with_its_traceback(tmp_path):
    step = "step=if step == 3: raise ValueError('bad batch')"
    with elastic_job("-np", 2, "--min-np", 1, *REFILL, *TRAINER, tmp_path, step) as job:
        assert job.wait() == 1
    assert "the last error output of worker" in job.output
    assert "exited with code 1, after ValueError: bad batch." in job.lines[-1]


@pytest.mark.parametrize(("size", "before"), [(3, ""), (2, "state.commit()")], ids=["survivor", "newcomer"])
def test_an_error_that_comes_again_is_not_retried(tmp_path, size, before):
    step = f"step={before}\nif step == 3 and hvd.rank() == 1: raise ValueError('bad batch')"
    with elastic_job("-np", size, "--min-np", 2, *REFILL, *TRAINER, tmp_path, step) as job:
        assert job.wait() == 1
    assert "ValueError: bad batch" in job.lines[-2] and "second error with no progress" in job.lines[-1]


def test_an_error_on_one_worker_alone_is_survived(tmp_path):
    step = "step=if step == 3 and worker == 1: raise RuntimeError('ECC error')"
    with elastic_job("-np", 3, "--min-np", 2, *TRAINER, tmp_path, step) as job:
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([0, 2], [3, 2])
    assert "exited with code 1, after RuntimeError: ECC error." in job.output


@pytest.mark.parametrize("error", ["ValueError", "SystemExit"])
def test_after_an_error_the_job_does_not_wait_for_workers_that_cannot_come(tmp_path, error):
    step = f"step=if step == 3 and worker == 1: raise {error}('bad batch')"
    with elastic_job("-np", 2, "--min-np", 2, *TRAINER, tmp_path, step) as job:
        assert job.wait() == 1
    assert "bad batch" in job.lines[-2] and "no other worker can come" in job.lines[-1]


def test_a_mismatch_is_not_retried(tmp_path):
    with elastic_job("-np", 2, "--min-np", 1, *TRAINER, tmp_path, "step=hvd.allreduce(np.ones(1 + worker))") as job:
        assert job.wait() == 1
    assert "MismatchError" in job.lines[-1] and not job.matching(event="reset")


def test_a_failure_that_loses_no_worker_is_retried_only_a_few_times(tmp_path):
    step = "step=if step == 3 and worker == 1: raise hvd.HorovodInternalError('again')"
    with elastic_job("-np", 2, "--min-np", 1, *TRAINER, tmp_path, step) as job:
        assert job.wait() == 1
    assert "in a row with no progress" in job.lines[-1] and 2 <= len(job.matching(event="reset", worker=0)) <= 4


def test_below_the_minimum_the_job_fails_at_the_time_out_and_resumes_later(tmp_path):
    saving = ["--checkpoint-dir", tmp_path / "saved", "--checkpoint-seconds", 3600]
    with elastic_job("-np", 2, "--min-np", 2, "--elastic-timeout", 1, *saving, *TRAINER, tmp_path) as job:
        await_steps(job, 2)
        job.signal(0)
        assert job.wait() == 128 + signal.SIGKILL
    assert "Waiting up to 1 s" in job.output and "--elastic-timeout" in job.lines[-1]
    last = job.matching(event="step", worker=1)[-1]["step"]
    with elastic_job("-np", 3, "--min-np", 2, *saving, *TRAINER, tmp_path) as job:
        assert job.event(event="train")["step"] in (last, last + 1)
        assert finish(job, tmp_path) == ([0, 1, 2], [2, 3])


@pytest.mark.parametrize("flags", [["--min-np", 1], []], ids=["elastic", "fixed"])
def test_sigterm_to_the_launcher_saves_the_last_step(tmp_path, flags):
    flags = ["-np", 2, *flags, "--checkpoint-dir", tmp_path, "--checkpoint-seconds", 3600]
    with elastic_job(*flags, *TRAINER, tmp_path) as job:
        await_steps(job, 2)
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert "Traceback" not in job.output
    last = job.matching(event="step")[-1]["step"]
    with elastic_job(*flags, *TRAINER, tmp_path) as job:
        assert job.event(event="train")["step"] == last + 1
        assert finish(job, tmp_path) == ([0, 1], [2])


def test_the_job_never_goes_on_from_a_newcomer_s_state(tmp_path):
    hosts = HostList(tmp_path, "localhost:1")
    with elastic_job("-np", 1, *hosts.flags, *TRAINER, tmp_path, "setup=if worker: time.sleep(600)") as job:
        await_steps(job, 1)
        hosts.set("localhost:2")
        newcomer = job.process_of(1)
        job.signal(0)
        assert job.wait() == 128 + signal.SIGKILL
    assert not living([newcomer]) and not job.matching(event="train", worker=1)


def test_the_reset_limit(tmp_path):
    with elastic_job("-np", 3, "--min-np", 1, "--reset-limit", 1, *TRAINER, tmp_path) as job:
        for size in (3, 2):
            await_steps(job, size)
            job.signal(size - 1)
        assert job.wait() != 0
    assert "--reset-limit 1" in job.lines[-1]


@pytest.mark.slow
def test_the_stall_limit_drops_a_worker_that_is_stuck(tmp_path):
    flags = ["-np", 2, "--min-np", 1, "--stall-check-shutdown-time-seconds", 3]
    with elastic_job(*flags, *TRAINER, tmp_path, "step=if step == 3 and worker == 0: time.sleep(600)") as job:
        await_steps(job, 1)
        assert finish(job, tmp_path) == ([1], [2, 1])
    assert "dropping worker 0" in job.output


@pytest.mark.parametrize(
    ("hook", "code"),
    [("end=if worker == 1: sys.exit(5)", 5), ("step=sys.exit(0)", 0), ("step=if worker: sys.exit(0)", 1)],
    ids=["after training", "all from the loop", "one from the loop"],
)
def test_exits_of_the_script_itself(tmp_path, hook, code):
    (tmp_path / "stop").touch()
    with elastic_job("-np", 2, "--min-np", 2, *TRAINER, tmp_path, hook) as job:
        assert job.wait() == code, job.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_launcher(tmp_path, number):
    with elastic_job("-np", 2, "--min-np", 1, *REFILL, *TRAINER, tmp_path) as job:
        await_steps(job, 2)
        workers = [job.process_of(worker) for worker in (0, 1)]
        job.process.send_signal(number)
        assert job.wait() in (-number, 128 + number)
    wait_until(lambda: not living(workers))


def test_a_script_without_elastic_run_works_or_fails_as_in_any_job():
    assert run("-np", "2", "--min-np", "1", "true").returncode == 0
    failed = run("-np", "2", "--min-np", "1", "--blacklist-cooldown-range", "5", "5", "sh", "-c", "echo no >&2; exit 4")
    assert failed.returncode == 4 and "exited with code 4" in last_line(failed.stderr)
    missing = run("-np", "2", "--min-np", "1", "no-such-program")
    assert missing.returncode == 127 and "no-such-program" in last_line(missing.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("leaving", ["raise ValueError", "os.kill(os.getpid(), 15)"])
def test_a_worker_whose_threads_outlast_its_script_is_killed(tmp_path, leaving):
    step = f"""step=if step == 3 and worker == 1:
    import threading; threading.Thread(target=time.sleep, args=(600,)).start(); {leaving}"""
    with elastic_job("-np", 2, "--min-np", 1, *TRAINER, tmp_path, step) as job:
        job.wait_for("killing worker 1")
        await_steps(job, 1)
        assert finish(job, tmp_path) == ([0], [2, 1])


def test_a_worker_that_swallows_its_error_does_not_end_the_training(tmp_path):
    setup = "setup=if worker == 1:\n try: train(state)\n except ValueError: sys.exit(0)"
    step = "step=if step == 3 and worker == 1: raise ValueError"
    with elastic_job("-np", 2, "--min-np", 2, *REFILL, *TRAINER, tmp_path, setup, step) as job:
        job.event(event="step", worker=2)
        assert finish(job, tmp_path) == ([0, 2], [2])
    assert "exited with code 0 while the job still needed it" in job.output


def test_a_crash_at_the_start_is_not_retried_for_ever():
    crash = 'sleep "0.$((HALAY_WORKER % 2 * 3))"; kill -KILL $$'
    assert run("-np", "2", "--min-np", "1", *map(str, REFILL), "sh", "-c", crash).returncode == 128 + signal.SIGKILL


def test_a_worker_s_child_cannot_take_its_place(tmp_path):
    (tmp_path / "stop").touch()
    setup = "setup=import subprocess; subprocess.run([sys.executable, '-c', 'import halay.numpy as h; h.init()'])"
    with elastic_job("-np", 1, "--min-np", 1, *TRAINER, tmp_path, setup) as job:
        assert finish(job, tmp_path) == ([0], [1])
    assert "not in its children" in job.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-np 2 --min-np 3", "--min-np is 3, which is more than the 2 of -np"),
        ("-np 3 --max-np 2", "-np is 3, which is more than the 2 of --max-np"),
        ("-np 3 --min-np 2 -H localhost:2", "the host list has only 2 slots"),
        ("-np 2 --min-np 1 --mpi", "cannot be elastic"),
        ("-np 2 -H localhost:2 --host-discovery-script true", "Give one of them"),
        ("-np 2 --min-np 1 --blacklist-cooldown-range 9 1", "the least and the most"),
        ("-np 2 --host-discovery-script ./no-such-script", "exited with code 127"),
        ("-np 2 --host-discovery-script date", "which is not HOST or HOST:SLOTS"),
    ],
)
def test_bad_flags(line, message):
    result = run(*line.split(), "true")
    assert result.returncode == 2 and message in result.stderr.decode()


def test_the_start_waits_for_np_slots():
    result = run("-np", "3", "--elastic-timeout", "0.5", "--host-discovery-script", "echo localhost:2", "true")
    assert result.returncode == 1 and "the hosts have 2 slots, but -np asks for 3" in last_line(result.stderr)
