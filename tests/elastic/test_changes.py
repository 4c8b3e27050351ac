"""Workers die, leave and join on one host."""

import re
import signal
import socket

import psutil
import pytest

import halay
from tests.elastic.jobs import TRAINER, HostList, elastic_job
from tests.elastic.outcomes import assert_no_step_was_repeated, await_steps, finish
from tests.launch.jobs import living, wait_until

REFILL = ["--blacklist-cooldown-range", 0, 0]
THREE = ["-np", 3, "--min-np", 2, "-H", "localhost:3"]


@pytest.mark.parametrize(("victim", "survivors"), [(0, [1, 2]), pytest.param(1, [0, 2], marks=pytest.mark.slow)])
def test_only_the_dead_worker_is_dropped(tmp_path, victim, survivors):
    with elastic_job(*THREE, *TRAINER, tmp_path, "setup=import subprocess; subprocess.Popen(['sleep', '600'])") as job:
        await_steps(job, 3)
        children = job.process_of(victim).children()
        job.signal(victim)
        await_steps(job, 2)
        wait_until(lambda: children and not living(children))
        assert finish(job, tmp_path) == (survivors, [3, 2])
    assert f"worker {victim} (rank {victim}, {socket.gethostname()}) was killed by SIGKILL" in job.output
    assert sorted(event["worker"] for event in job.matching(event="reset")) == survivors
    assert "Traceback" not in job.output


def test_the_state_comes_from_the_survivor_with_the_newest_commit(tmp_path):
    """Worker 1 dies in step 5, and worker 0 fails before it commits that step. Only worker 2 has."""
    commit = """commit=
if step == 5 and hvd.size() == 3 and worker == 1: os._exit(9)
if step == 5 and hvd.size() == 3 and worker == 0: hvd.barrier()
state.commit()"""
    with elastic_job(*THREE, *TRAINER, tmp_path, commit) as job:
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([2, 0], [3, 2])
    assert job.event(event="train", size=2, worker=0)["step"] == 6


def test_a_newcomer_sets_up_while_the_others_train(tmp_path):
    hosts = HostList(tmp_path, "localhost:2")
    setup = """setup=
assert hvd.allreduce(np.ones(2)).tolist() == [1, 1] and hvd.allreduce(np.ones(1, int), op=hvd.Sum) == hvd.size()
assert hvd.broadcast(np.ones(2), 0).tolist() == [1, 1] and hvd.allgather(np.ones(1)).tolist() == [1] * hvd.size()
while worker == 2 and not (folder / 'go').exists(): time.sleep(0.01)"""
    with elastic_job("-np", 2, *hosts.flags, *TRAINER, tmp_path, setup) as job:
        await_steps(job, 2)
        hosts.set("localhost:3")
        assert job.event(event="init", worker=2).items() >= {"rank": 2, "size": 3, "local_rank": 2}.items()
        job.wait_for("has used only its own data")
        await_steps(job, 2)
        (tmp_path / "go").touch()
        await_steps(job, 3)
        assert finish(job, tmp_path) == ([0, 1, 2], [2, 3])
    assert_no_step_was_repeated(job, 0)


def test_a_replacement_gets_the_free_slot_and_never_gives_the_state(tmp_path):
    with elastic_job(*THREE, *REFILL, *TRAINER, tmp_path) as job:
        await_steps(job, 3)
        job.signal(0)
        assert job.event(event="init", worker=3)["local_rank"] == 0
        joined = job.event(event="step", worker=3)
        assert (joined["rank"], joined["local_rank"]) == (2, 0) and joined["step"] > 0
        assert finish(job, tmp_path)[0][2] == 3


@pytest.mark.parametrize(
    "commit", ["state.commit()", pytest.param("state.check_host_updates()", marks=pytest.mark.slow)]
)
def test_a_preempted_worker_leaves_and_no_step_is_lost(tmp_path, commit):
    with elastic_job(*THREE, *TRAINER, tmp_path, f"commit={commit}") as job:
        await_steps(job, 3)
        job.signal(0, signal.SIGTERM)
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([1, 2], [3, 2])
    assert_no_step_was_repeated(job, 1)
    assert re.search(r"worker 0 .* leaves: it got SIGTERM", job.output)


def test_a_withdrawn_slot_s_worker_leaves_at_a_commit(tmp_path):
    hosts = HostList(tmp_path, "localhost:3")
    with elastic_job("-np", 2, *hosts.flags, *TRAINER, tmp_path) as job:
        await_steps(job, 3)
        hosts.set("localhost:2")
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([0, 1], [3, 2])
    assert_no_step_was_repeated(job, 0)


def test_too_few_survivors_wait_for_a_new_host(tmp_path):
    """Horovod's report 3494."""
    hosts = HostList(tmp_path, "localhost:2")
    with elastic_job("-np", 2, *hosts.flags, *TRAINER, tmp_path) as job:
        await_steps(job, 2)
        job.signal(0)
        job.wait_for("the job has 1 worker, but --min-np is 2. Waiting up to 600 s")
        last = job.matching(event="step", worker=1)[-1]["step"]
        hosts.set("localhost:3")
        assert job.event(event="train", worker=2)["step"] in (last, last + 1)
        assert finish(job, tmp_path) == ([1, 2], [2])


def test_a_discovery_script_that_fails_or_prints_nothing_changes_nothing(tmp_path):
    """Horovod's report 3490."""
    hosts = HostList(tmp_path, "localhost")
    with elastic_job("-np", 2, "--slots-per-host", 2, *hosts.flags, *TRAINER, tmp_path) as job:
        await_steps(job, 2)
        hosts.set()
        job.wait_for("keeping the last hosts: the host discovery script printed no host")
        hosts.fail()
        job.wait_for(r"keeping the last hosts: .* exited with code 1.\n.*No such file")
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([0, 1], [2])
    assert not job.matching(event="reset")


@pytest.mark.parametrize("victim_dies", ["in a reset callback", "in the sync"])
def test_a_second_death_during_the_recovery_is_survived(tmp_path, victim_dies):
    dying = "lambda: os._exit(9)"
    setup = f"state.register_reset_callbacks([{dying}])"
    if victim_dies == "in the sync":
        setup = f"state.register_reset_callbacks([lambda: setattr(state, 'sync', {dying})])"
    flags = ["-np", 4, "--min-np", 2]
    with elastic_job(*flags, *TRAINER, tmp_path, f"setup=if worker == 1: {setup}") as job:
        await_steps(job, 4)
        job.signal(0)
        await_steps(job, 2)
        assert finish(job, tmp_path)[1] == [4, 2]


@pytest.mark.slow
def test_a_frozen_worker_is_dropped_and_cannot_come_back(tmp_path):
    with elastic_job(*THREE, "--heartbeat-timeout-seconds", 3, *TRAINER, tmp_path) as job:
        await_steps(job, 3)
        frozen = job.process_of(0)
        frozen.suspend()
        await_steps(job, 2)
        wait_until(lambda: not living([frozen]))
        assert finish(job, tmp_path) == ([1, 2], [3, 2])
    assert re.search(r"worker 0 .* was frozen for 3 s", job.output)


def test_the_job_says_where_a_worker_is_that_keeps_the_recovery_waiting(tmp_path):
    step = (
        "step=if step == 3 and worker == 1:\n"
        "    report('busy')\n"
        "    while not (folder / 'go').exists(): time.sleep(0.01)"
    )
    with elastic_job(*THREE, "--stall-check-warning-time-seconds", 1, *TRAINER, tmp_path, step) as job:
        job.event(event="busy")
        job.signal(2)
        job.wait_for(r"(?s)has waited \d+ s for worker 1 .* to notice that the job is regrouping.*trainer.py")
        (tmp_path / "go").touch()
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([0, 1], [3, 2])


def test_a_death_before_the_first_sync_keeps_what_the_script_has_loaded(tmp_path):
    setup = "setup=state.sizes = [1]; state.weights += share(state.weights, 0, 0); worker == 2 and os._exit(9)"
    with elastic_job(*THREE, *TRAINER, tmp_path, setup) as job:
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([0, 1], [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "error"),
    [
        ("train(hvd.elastic.ObjectState(weights=0, sizes=[], is_done=True))", "number 1, but .* number 2"),
        (
            "for n in 0, 1: hvd.elastic.run(lambda state, n: n and train.__wrapped__(state))(state, n)",
            r"\(state, 0\) .* but .*\(state, 1\)",
        ),
    ],
    ids=["state", "argument"],
)
def test_newcomers_that_are_behind_in_the_script_fail_alone(tmp_path, setup, error):
    hosts = HostList(tmp_path, "localhost:1")
    with elastic_job("-np", 1, *hosts.flags, *REFILL, *TRAINER, tmp_path, f"setup={setup}") as job:
        await_steps(job, 1)
        hosts.set("localhost:2")
        job.wait_for(f"worker 3 .* exited with code 1, after RuntimeError: .*{error}")
        await_steps(job, 1)
        assert finish(job, tmp_path) == ([0], [1])


def test_a_newcomer_does_not_train_beyond_the_job_s_last_call(tmp_path):
    hosts = HostList(tmp_path, "localhost:1")
    setup = """setup=
@hvd.elastic.run
def epoch(state):
    if state.sizes:
        train.__wrapped__(state)
    state.sizes = state.sizes or [0]
epoch(state); epoch(state); report('done'); sys.exit()"""
    with elastic_job("-np", 1, *hosts.flags, *TRAINER, tmp_path, setup) as job:
        await_steps(job, 1)
        hosts.set("localhost:2")
        await_steps(job, 2)
        (tmp_path / "stop").touch()
        assert job.wait() == 0
    assert [event["worker"] for event in job.matching(event="done")] == [0]
    assert "has called epoch() 1 times, and rank 0 2 times" in job.output


def test_a_replacement_s_set_up_does_not_meet_the_first_sync(tmp_path):
    setup = """setup=
hvd.broadcast(np.ones(1), 0)
if worker == 1: os._exit(9)
if worker == 0: time.sleep(1.5)"""
    with elastic_job("-np", 2, "--min-np", 1, *REFILL, *TRAINER, tmp_path, setup) as job:
        await_steps(job, 2)
        assert finish(job, tmp_path)[0] == [0, 2]


def test_a_newcomer_that_cannot_be_started_costs_only_its_slot(tmp_path):
    hosts, wrapper = HostList(tmp_path, "localhost:1"), tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\nexec "$@"\n')
    wrapper.chmod(0o755)
    with elastic_job("-np", 1, *hosts.flags, wrapper, *TRAINER, tmp_path) as job:
        await_steps(job, 1)
        wrapper.unlink()
        hosts.set("localhost:2")
        job.wait_for("worker 1 .* exited with code 127")
        assert finish(job, tmp_path) == ([0], [1])


def test_a_commit_outside_the_function_is_not_interrupted(tmp_path):
    hosts = HostList(tmp_path, "localhost:1")
    (tmp_path / "stop").touch()
    end = "end=from halay._runtime import membership\nwhile not membership.is_change_pending(): time.sleep(0.01)"
    with elastic_job("-np", 1, *hosts.flags, *TRAINER, tmp_path, f"{end}\nstate.commit()") as job:
        job.event(event="done")
        hosts.set("localhost:2")
        assert finish(job, tmp_path) == ([0], [1])


def test_a_preemption_that_also_ends_the_data_loader_is_no_error(tmp_path):
    step = "step=if step == 3 and worker == 1: os.kill(os.getpid(), 15); time.sleep(0.01); raise OSError('loader')"
    with elastic_job("-np", 2, "--min-np", 1, *TRAINER, tmp_path, step) as job:
        await_steps(job, 1)
        assert finish(job, tmp_path) == ([0], [2, 1])
    assert "Traceback" not in job.output


def test_a_worker_that_dies_before_init_is_left_out(tmp_path):
    die = '[ "$HALAY_WORKER" = 0 ] && exit 3; exec "$@"'
    with elastic_job(*THREE, "sh", "-c", die, "sh", *TRAINER, tmp_path) as job:
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([1, 2], [2])


def test_a_job_on_one_host_opens_no_port(tmp_path):
    with elastic_job(*THREE, *TRAINER, tmp_path) as job:
        await_steps(job, 3)
        job.signal(2)
        job.signal(1)
        job.wait_for("Waiting up to")
        processes = living(psutil.Process(job.process.pid).children(recursive=True))
        assert job.process_of(0) in processes and not any(each.net_connections("inet") for each in processes)


def test_a_newcomer_s_output_gets_files_and_a_late_one_is_ended(tmp_path):
    hosts = HostList(tmp_path, "localhost:1")
    flags = ["-np", 1, *hosts.flags, "--output-filename", tmp_path / "logs"]
    with elastic_job(*flags, *TRAINER, tmp_path, "setup=if worker: time.sleep(600)") as job:
        await_steps(job, 1)
        hosts.set("localhost:2")
        late = job.process_of(1)
        assert finish(job, tmp_path) == ([0], [1])
    assert not living([late]) and '"init"' in (tmp_path / "logs/rank.1/stdout").read_text()


def test_a_function_returns_the_results_of_the_last_ranks():
    def train():
        import os

        import halay.numpy as hvd

        @hvd.elastic.run
        def loop(state):
            if os.environ["HALAY_WORKER"] == "0":
                os._exit(1)
            return hvd.allgather_object(os.environ["HALAY_WORKER"]), hvd.rank()

        hvd.init()
        result = loop(hvd.elastic.ObjectState())
        if hvd.rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    assert halay.run(train, num_proc=4, min_num_proc=2) == [(["1", "2", "3"], 0), (["1", "2", "3"], 1)]
