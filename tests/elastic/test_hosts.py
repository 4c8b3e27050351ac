"""Elastic jobs on real SSH hosts, with kills, freezes and partitions."""

import signal
import sys

import pytest

from tests.elastic.jobs import TRAINER, HostList, elastic_job
from tests.elastic.outcomes import assert_no_step_was_repeated, await_steps, finish
from tests.launch.jobs import living, wait_until
from tests.launch.remote import THREE, matching, wait_until_empty

# Large enough to go through Gloo, and not only along the leaders' tree.
BULK = "step=hvd.allreduce(np.ones(100_000))"


def test_a_leader_dies_and_then_a_host_is_cut_off(cluster, tmp_path):
    hosts = ["-H", "node1.test:2,node2.test"]
    with elastic_job(*hosts, "--min-np", 1, *TRAINER, tmp_path, BULK, rig=cluster) as job:
        await_steps(job, 3)
        job.signal(0)
        await_steps(job, 2)
        stale = job.process_of(2)
        cluster.cut("node2.test")
        await_steps(job, 1)
        cluster.heal()
        wait_until(lambda: not living([stale]))
        await_steps(job, 1)
        assert finish(job, tmp_path) == ([1], [3, 2, 1])
    assert "lost node2.test: it has been silent" in job.output
    wait_until_empty(cluster)


@pytest.mark.slow
@pytest.mark.parametrize("pair", [("node1.test", "node2.test"), ("node2.test", "node3.test")], ids="-".join)
def test_a_partition_that_the_launcher_does_not_see(cluster, tmp_path, pair):
    flags = ["-H", THREE, "--min-np", 2, "--gloo-timeout-seconds", 5]
    with elastic_job(*flags, *TRAINER, tmp_path, BULK, rig=cluster) as job:
        await_steps(job, 3)
        cluster.cut(*pair)
        await_steps(job, 2)
        assert finish(job, tmp_path)[1] == [3, 2]
    assert job.wait_for(r"dropping (\S+): it and other hosts")[1] in pair


@pytest.mark.slow
def test_a_frozen_leader_is_dropped_alone(cluster, tmp_path):
    flags = ["-H", "node1.test:2,node2.test", "--min-np", 2, "--heartbeat-timeout-seconds", 3]
    with elastic_job(*flags, *TRAINER, tmp_path, BULK, rig=cluster) as job:
        await_steps(job, 3)
        job.signal(0, signal.SIGSTOP)
        await_steps(job, 2)
        assert finish(job, tmp_path) == ([1, 2], [3, 2])
    assert "was frozen for 3 s" in job.output


@pytest.mark.slow
def test_a_whole_host_freezes_and_thaws(cluster, tmp_path):
    with elastic_job("-H", THREE, "--min-np", 2, *TRAINER, tmp_path, BULK, rig=cluster) as job:
        await_steps(job, 3)
        frozen = cluster.processes("node1.test")
        for process in frozen:
            process.suspend()
        await_steps(job, 2)
        for process in living(frozen):
            process.resume()
        wait_until(lambda: not living(frozen))
        assert finish(job, tmp_path) == ([1, 2], [3, 2])


@pytest.mark.slow
def test_every_host_is_swapped_and_no_step_is_lost(cluster, tmp_path):
    hosts = HostList(tmp_path, "node1.test:2")
    with elastic_job("-np", 2, *hosts.flags, *TRAINER, tmp_path, rig=cluster) as job:
        await_steps(job, 2)
        hosts.set("node2.test", "node3.test")
        for worker in (2, 3):
            job.event(event="step", worker=worker)
        wait_until(lambda: not cluster.processes("node1.test"))
        assert sorted(finish(job, tmp_path)[0]) == [2, 3]
    steps = [event["step"] for event in job.matching(event="step", rank=0)]
    assert sorted(steps) == list(range(len(steps)))


@pytest.mark.slow
def test_too_few_survivors_wait_while_discovery_fails_and_a_bad_host_is_offered(cluster, tmp_path):
    """Horovod's reports 3490 and 3494."""
    hosts = HostList(tmp_path, "node1.test", "node2.test")
    with elastic_job("-np", 2, *hosts.flags, *TRAINER, tmp_path, rig=cluster) as job:
        await_steps(job, 2)
        job.signal(0)
        job.wait_for("but --min-np is 2. Waiting")
        hosts.fail()
        job.wait_for("keeping the last hosts")
        hosts.set("node2.test", "nowhere.test")
        job.wait_for("cannot start on nowhere.test")
        hosts.set("node2.test", "node3.test")
        assert job.event(event="train", host="node3.test")["step"] > 0
        assert finish(job, tmp_path) == ([1, 3], [2])


@pytest.mark.slow
def test_a_host_that_shuts_down_loses_no_step_and_comes_back(cluster, tmp_path):
    flags = ["-H", "node1.test,node2.test", "--min-np", 1, "--blacklist-cooldown-range", 2, 2]
    with elastic_job(*flags, *TRAINER, tmp_path, rig=cluster) as job:
        await_steps(job, 2)
        for process in matching(cluster, "node1.test", sys.executable):
            process.send_signal(signal.SIGTERM)
        job.event(event="step", worker=2)
        assert finish(job, tmp_path) == ([1, 2], [2, 1, 2])
    assert_no_step_was_repeated(job, 1)


@pytest.mark.slow
def test_inside_a_slurm_allocation(slurm, tmp_path):
    class Allocation:
        process = slurm.cluster.process

        @staticmethod
        def prefix():
            return [*slurm.prefix(), "salloc", "--quiet", "--nodes=2", "--ntasks=2"]

    with elastic_job("--min-np", 1, "--blacklist-cooldown-range", 1, 1, *TRAINER, tmp_path, rig=Allocation) as job:
        await_steps(job, 2)
        job.signal(0)
        job.event(event="step", worker=2)
        assert finish(job, tmp_path) == ([1, 2], [2, 1, 2])
