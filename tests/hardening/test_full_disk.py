"""A disk that is really full. Nothing that was stored is lost, and the message names the cause."""

import json
import sys

import pytest

from tests.cluster.site import Site, require_local_clusters
from tests.hardening.scripts import HALAY, SHORT_BENCH, ranks, training
from tests.launch.jobs import HALAY_RUN, clean_environment, output_of, run

FULL = b"No space left on device"


def run_on(disk, *arguments, **options):
    return run("-np", "2", *arguments, launcher=[*disk.prefix, *HALAY_RUN], **options)


def filling(disk):
    return f"rank or os.system('cat /dev/zero > {disk.path}/filler 2>/dev/null'); hvd.barrier()"


def test_checkpoints(disk):
    flags = ["--checkpoint-dir", disk.path / "runs"]
    assert run_on(disk, *flags, *training(3)).returncode == 0
    stored = disk.contents("state*")

    result = run_on(disk, *flags, "--checkpoint-seconds", "0", *training(9, filling(disk)))
    assert result.returncode == 0 and FULL + b". Training goes on" in result.stderr, result.stderr
    assert disk.contents("state*") == stored

    result = run_on(disk, *flags, *training(9))
    assert result.returncode == 1 and FULL in result.stderr and b"has room" in result.stderr
    disk.make_room()
    assert output_of(1, run_on(disk, *flags, *training(9)).stdout) == [b"sum 2", b"from 3"]


def test_output_files_and_the_timeline(disk):
    flags = ["--output-filename", disk.path / "out", "--timeline-filename", disk.path / "trace.json"]
    code = f"""
while not all(b'NEGOTIATE' in open(path, 'rb').read() for path in ['{disk.path}/trace.json']):
    time.sleep(0.01)
{filling(disk)}
for step in range(100):
    print(step, hvd.allreduce(np.ones(1)), 'x' * 100)
"""
    result = run_on(disk, *flags, *ranks(code))
    assert result.returncode == 0 and len(output_of(1, result.stdout)) == 101, result.stderr
    for name in ("rank.0/stdout", "trace.json"):
        assert sum(name.encode() in line and FULL in line for line in result.stderr.splitlines()) == 1
    assert (disk.view / "out/rank.0/stdout").read_bytes().startswith(b"[0]<stdout>:sum 2\n")
    assert any(event.get("cat") == "call" for event in json.loads((disk.view / "trace.json").read_bytes()))

    result = run_on(disk, "--timeline-filename", disk.path / "new.json", *ranks())
    assert (result.returncode, result.stdout) == (2, b"") and FULL in result.stderr and b"has room" in result.stderr


@pytest.mark.slow
def test_a_job_needs_no_room_in_tmpdir_or_home(disk):
    disk.fill()
    environment = clean_environment(TMPDIR=str(disk.path), HOME=str(disk.path))
    result = run_on(disk, "--min-np", "2", "--profile", *training(2), env=environment)
    assert result.returncode == 0 and FULL not in result.stderr, result.stderr


@pytest.mark.slow
def test_the_benchmark_keeps_older_results(disk):
    (disk.view / "results.json").write_text("{}")
    disk.fill()
    arguments = [
        *SHORT_BENCH,
        "--sizes",
        ",".join(str(4 << n) for n in range(12)),
        "--json",
        disk.path / "results.json",
    ]
    result = run(*arguments, launcher=[*disk.prefix, *HALAY], env=clean_environment(TMPDIR=str(disk.path)))
    assert result.returncode == 1 and FULL in result.stderr and b"allreduce" in result.stdout.lower(), result.stderr
    assert disk.contents("*json*") == {disk.view / "results.json": b"{}"}


@pytest.mark.slow
def test_a_cluster_outlasts_it_and_can_be_deleted(disk, tmp_path):
    require_local_clusters()
    with Site(tmp_path, disk.prefix) as site:
        site.home = disk.path / "state"
        site.create("old", "--nodes", "1")
        site.shell("old", "echo kept > ~/notes")
        stored = disk.contents("cluster.json") | disk.contents("id_*")
        disk.fill()
        for command in (["create", "new"], ["scale", "old", "--nodes", 2], ["images", "add", "lab", sys.prefix]):
            result = site.run(*command)
            assert result.returncode == 1 and FULL.decode() in result.stderr and "make room" in result.stderr
        assert disk.contents("cluster.json") | disk.contents("id_*") == stored
        assert (site.show("old")["state"], site.shell("old", "cat ~/notes")) == ("Running", "kept\n")
        site.output("delete", "old", "--yes")
        assert not list(disk.view.glob("state/clusters/*")) and not site.processes()
