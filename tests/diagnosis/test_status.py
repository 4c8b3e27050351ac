"""`halay status`."""

import os
import signal
import sys

import psutil
import pytest

from tests.diagnosis.scripts import NO_HEARTBEAT, await_states, jobs_in, script, status
from tests.elastic.jobs import HostList, elastic_job
from tests.launch import jobs

MIXED = """
    hvd.init()
    pair = hvd.add_process_set([0, 1])
    hvd.rank() == 0 and hvd.allreduce(np.ones(1), name='grads', process_set=pair)
    hvd.rank() == 1 and load_batch()
    hvd.rank() == 2 and freeze()
    hvd.synchronize(hvd.allgather_async(np.ones(1), name='rows'))
"""
STATES = ["waiting", "running", "frozen", "waiting"]


def test_it_shows_each_rank_and_nothing_once_the_launcher_is_killed(tmp_path):
    with jobs.started("-np", "4", *NO_HEARTBEAT, *script(tmp_path, MIXED)) as job:
        shown = await_states(tmp_path, STATES)
        assert shown["launcher"] == {"host": os.uname().nodename, "pid": job.pid} and not shown["elastic"]
        assert [rank["operation"] for rank in shown["ranks"]] == ['allreduce "grads"', None, None, 'allgather "rows"']
        assert shown["ranks"][1]["stack"][-1] == {
            "file": str(tmp_path / "train.py"),
            "line": 3,
            "function": "load_batch",
        }

        def shares_tell_who_waits():
            direct, working, frozen, general = (rank["waiting_share"] for rank in jobs_in(tmp_path)[0]["ranks"])
            return min(direct, general) > 0.6 and working < 0.4 and frozen is None

        jobs.wait_until(shares_tell_who_waits)
        (table,) = [text for text in status().split("\n\n") if text.startswith(f"job {shown['id']} ")]
        _, heading, *rows = table.splitlines()
        assert heading.split() == ["RANK", "HOST", "PID", "STATE", "WAITING", "OPERATION", "WHERE"]
        assert [row.split()[3] for row in rows] == STATES
        assert 'allreduce "grads" of process set 1' in rows[0] and rows[1].endswith("train.py:3 in load_batch")
        job.kill()
        jobs.wait_until(lambda: not jobs_in(tmp_path))


@pytest.mark.slow
def test_it_does_not_hang_on_a_frozen_agent(tmp_path):
    with jobs.started("-np", "4", *NO_HEARTBEAT, *script(tmp_path, MIXED)) as job:
        await_states(tmp_path, STATES)
        (agent,) = psutil.Process(job.pid).children()
        agent.suspend()
        try:
            assert await_states(tmp_path, STATES)["launcher"] is None
        finally:
            agent.resume()


def test_another_user_sees_no_job_and_gets_no_answer(tmp_path):
    if os.geteuid():
        pytest.skip("only root can become another user")
    stranger = """
import os, re, socket
from halay._cli.status import find_jobs
import concurrent.futures.thread
names = re.findall(r'@(halay-0-(?:desk|rank)-%s\\S*)', open('/proc/net/unix').read())
os.setuid(54321)
answers = []
for name in set(names):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect('\\0' + name)
        answers.append(connection.recv(1))
print(find_jobs(), answers)
"""
    code = (
        "from halay._diagnosis.presence import presence\nhvd.init()\nprint(presence.address.job, 'ready')\nload_batch()"
    )
    with jobs.started("-np", "1", *script(tmp_path, code)) as job:
        name = jobs.output_of(0, jobs.read_until(job.stdout.fileno(), b"ready\n"))[0].split()[0].decode()
        result = jobs.run("-c", stranger % name, launcher=[sys.executable])
    assert result.stdout == b"[] [b'', b'', b'']\n", result.stderr


def test_an_elastic_job_shows_workers_and_newcomers(tmp_path):
    code = """
        import json
        os.environ['HALAY_WORKER'] == '2' and load_batch()
        hvd.init()
        @hvd.elastic.run
        def train(state):
            print(json.dumps({'size': hvd.size(), 'pid': os.getpid()}))
            hvd.size() == 1 and load_batch()
            while True:
                hvd.barrier()
                time.sleep(0.01)
        train(hvd.elastic.ObjectState(step=0))
    """
    hosts = HostList(tmp_path, "localhost:2")
    with elastic_job("-np", 2, "--min-np", 1, "--max-np", 3, *hosts.flags, *script(tmp_path, code)) as job:
        job.process_of(1)
        hosts.set("localhost:3")
        jobs.wait_until(lambda: len(jobs_in(tmp_path)[0]["ranks"]) == 3)
        job.signal(0)
        job.event(size=1)
        (shown,) = jobs_in(tmp_path)
    seen = [(rank["rank"], rank["worker"], rank["state"]) for rank in shown["ranks"]]
    assert shown["elastic"] and seen[:2] == [(0, 1, "running"), (None, 2, "starting")]


@pytest.mark.slow
def test_every_host_shows_the_whole_job_even_if_one_is_silent(cluster, tmp_path):
    flags = ["-H", "node1.test:2,node2.test:2", *NO_HEARTBEAT, "--gloo-timeout-seconds", "300"]
    with jobs.started(*flags, *script(tmp_path, MIXED), launcher=[*cluster.prefix(), *jobs.HALAY_RUN]):
        for host in (None, "node2.test"):
            shown = await_states(tmp_path, STATES, cluster.prefix(host))
            assert [rank["host"] for rank in shown["ranks"]] == ["node1.test"] * 2 + ["node2.test"] * 2
        assert status(prefix=cluster.prefix("node3.test")) == "No job of yours is running on this host.\n"
        agent = cluster.process(shown["ranks"][3]["pid"]).parent()
        agent.send_signal(signal.SIGSTOP)
        try:
            await_states(tmp_path, [*STATES[:2], "unreachable", "unreachable"], cluster.prefix())
        finally:
            agent.send_signal(signal.SIGCONT)
