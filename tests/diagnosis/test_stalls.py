"""Stall reports of real jobs."""

import re

import pytest

from tests.diagnosis.scripts import IN_CRUNCH, IN_LOAD_BATCH, NO_HEARTBEAT, await_states, entries, script
from tests.launch import jobs
from tests.launch.remote import run_on

WARN, FAIL = "--stall-check-warning-time-seconds", "--stall-check-shutdown-time-seconds"
# Ranks 1 to 5 go astray. Only rank 0 has a limit, and begins to wait when the test says so.
ASTRAY = """
    if os.environ['HOROVOD_RANK'] != '0':
        os.environ['HOROVOD_STALL_CHECK_DISABLE'] = '1'
    hvd.init()
    rank, pair = hvd.rank(), hvd.add_process_set([1, 2])
    rank == 0 and await_file('go')
    rank == 1 and hvd.broadcast(np.ones(1), 1, name='other', process_set=pair)
    rank == 2 and load_batch()
    rank == 3 and crunch()
    rank == 4 and freeze()
    if rank == 5:
        threading.Thread(target=load_batch).start()
    else:
        hvd.allreduce(np.ones(1), name='w')
"""


@pytest.mark.parametrize(
    "hosts", [None, pytest.param("node1.test:3,node2.test:1,node3.test:3", marks=pytest.mark.slow)]
)
def test_the_error_tells_apart_why_each_rank_is_missing(request, tmp_path, hosts):
    prefix = request.getfixturevalue("cluster").prefix() if hosts else []
    flags = [*(["-H", hosts] if hosts else ["-np", "7"]), FAIL, "1", *NO_HEARTBEAT]
    with jobs.started(*flags, *script(tmp_path, ASTRAY), launcher=[*prefix, *jobs.HALAY_RUN]) as job:
        await_states(tmp_path, ["running", "waiting", "running", "busy", "frozen", "finished", "waiting"], prefix)
        (tmp_path / "go").touch()
        error = b"\n".join(jobs.output_of(0, job.communicate(timeout=jobs.DEADLINE_SECONDS)[1], "stderr")).decode()
    assert job.returncode == 1
    assert re.search(r'StallError: allreduce "w": rank 0 has waited \d+ s for ranks 1-5 ', error)
    told = entries(error)
    assert 'in a different collective: broadcast "other" of process set 1 (ranks 1, 2)' in told["rank 1"]
    assert "slow: in no collective" in told["rank 2"] and told["rank 2"].endswith(IN_LOAD_BATCH)
    assert "holds the GIL" in told["rank 3"] and told["rank 3"].endswith(IN_CRUNCH)
    assert "frozen" in told["rank 4"] and "finished" in told["rank 5"]
    assert 'waiting in allreduce "w"' in told["ranks 0, 6"]
    assert not hosts or "(node3.test)" in told["rank 4"]


def test_one_rank_warns_for_all_and_the_job_goes_on(tmp_path):
    code = """
        hvd.init()
        hvd.rank() in (1, 2) and await_file('wait too')
        hvd.rank() == 3 and await_file('go')
        print(hvd.allreduce(np.ones(1)))
    """
    with jobs.started("-np", "4", WARN, "0.5", *script(tmp_path, code)) as job:
        jobs.read_until(job.stderr.fileno(), b"has waited")
        (tmp_path / "wait too").touch()
        warnings = jobs.read_until(job.stderr.fileno(), b"ranks 0-2 (", 3)
        (tmp_path / "go").touch()
        output, _ = job.communicate(timeout=jobs.DEADLINE_SECONDS)
    assert b"[1]" not in warnings and b"[2]" not in warnings
    assert job.returncode == 0 and output.count(b"[1.]") == 4


def test_a_wait_in_init_says_where_the_others_are(tmp_path):
    command = script(tmp_path, "os.environ['HOROVOD_RANK'] == '1' and load_batch()\nhvd.init()")
    without_halay = ["sh", "-c", '[ "$HOROVOD_RANK" = 2 ] && exec sleep 600; exec "$@"', "sh"]
    with jobs.started("-np", "3", WARN, "0.5", *without_halay, *command) as job:
        told = entries(jobs.read_until(job.stderr.fileno(), b"in load_batch", 2))
    assert "has not called init()" in told["rank 1"] and "has not imported Halay" in told["rank 2"]
    assert "waiting in init()" in told["rank 0"]


def test_the_process_that_calls_init_answers_and_not_its_parent_or_child(tmp_path):
    code = """
        if os.fork():
            os.wait()
        hvd.init()
        if os.fork() == 0:
            crunch()
        hvd.rank() and load_batch()
        hvd.barrier()
    """
    with jobs.started("-np", "2", WARN, "0.5", *script(tmp_path, code)) as job:
        told = entries(jobs.read_until(job.stderr.fileno(), b"in load_batch"))
    assert "slow: in no collective" in told["rank 1"]


@pytest.mark.slow
def test_one_report_covers_every_host(cluster, tmp_path):
    code = """
        os.environ['HOROVOD_RANK'] == '0' or os.environ.update(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS='0')
        hvd.init()
        hvd.rank() == 2 and load_batch()
        hvd.allreduce(np.ones(1), name='w')
    """
    result = run_on(cluster, "-H", "node1.test:1,node2.test:2", FAIL, "3", *script(tmp_path, code))
    assert result.returncode == 1 and b"s for rank 2 (node2.test)." in result.stderr
    told = entries(result.stderr)
    assert told["rank 2"].endswith(IN_LOAD_BATCH) and "(node1.test, node2.test): waiting in" in told["ranks 0, 1"]


@pytest.mark.slow
def test_a_host_that_is_stuck_while_the_hosts_connect_is_named(cluster, tmp_path):
    (tmp_path / "torch.py").write_text("import time\ntime.sleep(600)")
    code = "os.environ['HOROVOD_RANK'] == '0' and sys.path.pop(0)\nhvd.init()"
    flags = ["-H", "node1.test,node2.test", WARN, "1"]
    with jobs.started(*flags, *script(tmp_path, code), launcher=[*cluster.prefix(), *jobs.HALAY_RUN]) as job:
        warnings = jobs.read_until(job.stderr.fileno(), f'{tmp_path}/torch.py", line 2'.encode())
    assert b"for the hosts to connect" in warnings and "torch.py" in entries(warnings)["rank 1"]
