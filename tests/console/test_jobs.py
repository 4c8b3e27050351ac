"""A cluster's job, through the API."""

import pytest

from tests.rig.cluster import wait_until

JOB = "clusters/demo/job"
RANKS = """
import time
import halay.numpy as hvd

hvd.init()
while True:
    hvd.allreduce(1)
    print("250 samples/s")
    time.sleep(0.1)
"""


def has_ended(job):
    return job["state"] not in ("Running", "Stopping")


def run(console, command):
    console.call("POST", JOB, {"command": command})
    return console.wait_for_job(has_ended)


def test_how_jobs_end(console):
    console.create()
    assert console.call("GET", JOB) == {"job": None}
    assert console.refusal("POST", f"{JOB}/stop")[0] == 409
    failed = run(console, "pwd; echo 'it'\"'\"'s $HOME' >&2; printf '12.5 it/s'; exit 3")
    assert (failed["state"], failed["exit_code"], failed["log"]) == ("Failed", 3, "/workspace\nit's $HOME\n12.5 it/s")
    assert [(series["unit"], series["points"][0][1]) for series in failed["throughput"]] == [("it/s", 12.5)]

    command = "trap 'echo saving' TERM; echo ready; while :; do sleep 0.1; done"
    assert console.call("POST", JOB, {"command": command})["job"]["id"] != failed["id"]
    assert console.refusal("POST", JOB, {"command": "true"})[0] == 409
    console.wait_for_job(lambda job: "ready" in job["log"])
    assert console.call("POST", f"{JOB}/stop")["job"]["state"] == "Stopping"
    assert console.wait_for_job(lambda job: "saving" in job["log"])["state"] == "Stopping"
    console.call("POST", f"{JOB}/stop")
    killed = console.wait_for_job(has_ended)
    assert (killed["state"], killed["exit_code"], killed["throughput"]) == ("Stopped", 137, [])
    wait_until(lambda: not console.processes("saving") and not console.processes("/job"), "the job's processes to end")


@pytest.mark.slow
def test_ranks_and_throughput(console):
    (console.storage / "train.py").write_text(RANKS)
    console.call("POST", JOB, {"command": console.create(nodes=2)["example_command"]})
    job = console.wait_for_job(lambda job: has_ended(job) or len(job["throughput"]) == 2)
    assert [(rank["rank"], rank["host"]) for rank in job["ranks"]] == [(0, "demo-0"), (1, "demo-1")], job["log"]
    printed, counted = job["throughput"]
    assert printed["unit"] == "samples/s" and {rate for _, rate in printed["points"]} == {250}
    assert counted["unit"] == "collectives/s"
    console.call("POST", f"{JOB}/stop")
    job = console.wait_for_job(has_ended)
    assert (job["state"], job["ranks"]) == ("Stopped", []) and job["throughput"]
    wait_until(lambda: not console.processes("train.py"), "the ranks to end")


@pytest.mark.slow
def test_the_ranks_of_torchrun(console):
    (console.storage / "train.py").write_text(RANKS)
    console.call("POST", JOB, {"command": console.create(nodes=2, framework="pytorch")["example_command"]})
    job = console.wait_for_job(lambda job: has_ended(job) or len(job["throughput"]) == 2)
    assert (0, "demo-0") in [(rank["rank"], rank["host"]) for rank in job["ranks"]], job["log"]
    console.call("POST", f"{JOB}/stop")
    wait_until(lambda: not console.processes("train.py"), "the ranks to end")


@pytest.mark.slow
def test_a_log_is_read_in_pieces_of_whole_characters(console):
    console.create()
    text = "€" * 200_000
    end = run(console, """python -c 'print("€" * 200_000, end="")'""")
    assert end["log_end"] == end["log_size"] == 600_000 and end["log"] == text.encode()[end["log_start"] :].decode()
    pieces, offset = [], 0
    while offset < 600_000:
        job = console.call("GET", f"{JOB}?offset={offset}")["job"]
        assert job["log_start"] == offset
        pieces.append(job["log"])
        offset = job["log_end"]
    assert len(pieces) == 3 and "".join(pieces) == text
    assert console.call("GET", f"{JOB}?offset={10**30}")["job"]["log"] == ""

    command = r"printf 'a\342\202'; until [ -e go ]; do sleep 0.1; done; printf '\254\377\342'"
    console.call("POST", JOB, {"command": command})
    assert console.wait_for_job(lambda job: job["log_size"] == 3)["log_end"] == 1
    (console.storage / "go").touch()
    assert console.wait_for_job(has_ended)["log"] == "a€\ufffd\ufffd"


@pytest.mark.slow
def test_a_job_survives_its_watch_but_not_its_keeper_or_its_cluster(console):
    def kill(word):
        (process,) = wait_until(lambda: console.processes(word), word)
        process.kill()

    console.create()
    console.call("POST", JOB, {"command": "until [ -e go ]; do sleep 0.1; done"})
    kill("job_watch.py")
    (console.storage / "go").touch()
    assert console.wait_for_job(has_ended)["state"] == "Succeeded"

    console.call("POST", JOB, {"command": "echo ready; sleep 98765"})
    console.wait_for_job(lambda job: job["log"])
    kill("/job.py")
    assert console.wait_for_job(has_ended)["state"] == "Lost"
    wait_until(lambda: not console.processes("98765") and not console.processes("job_watch.py"), "the job to end")

    console.call("POST", JOB, {"command": "trap 'echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"})
    console.wait_for_job(lambda job: job["log"])
    console.call("POST", "clusters/demo/stop")
    console.call("POST", "clusters/demo/start")
    job = console.call("GET", JOB)["job"]
    assert job["state"] == "Stopped" and job["log"].endswith("saved\n")


@pytest.mark.slow
def test_of_simultaneous_starts_one_wins(console):
    console.create()
    calls = [console.begin("POST", JOB, {"command": "sleep 1000"}) for _ in range(4)]
    assert sorted(call.result().status_code for call in calls) == [201, 409, 409, 409]


@pytest.mark.slow
def test_a_job_that_fills_the_disk_still_has_an_end(console):
    console.home.joinpath("clusters").mkdir()
    console.rig.run(["mount", "-t", "tmpfs", "-o", "size=2m", "small", str(console.home / "clusters")])
    try:
        console.create()
        job = run(console, "cat /dev/zero > ~/all")
        assert (job["state"], job["exit_code"]) == ("Failed", 1)
    finally:
        console.rig.run(["umount", "--lazy", str(console.home / "clusters")])
