"""Two jobs of one user at once, in one folder."""

import contextlib
import errno
import json
import subprocess
from unittest import mock

import pytest

from halay._elastic import checkpoint_claim
from tests.hardening.scripts import ranks, training
from tests.launch.jobs import DEADLINE_SECONDS, output_of, read_until, run, started

WAIT = "rank or sys.stdin.readline()"
IMPATIENT = "from halay._elastic import checkpoint_claim; checkpoint_claim._PATIENCE_SECONDS = 0\n"


@contextlib.contextmanager
def meanwhile(*arguments, once, **options):
    """The block runs while this job waits for its input, and the job must then end well."""
    with started("-np", "2", *arguments, stdin=subprocess.PIPE, **options) as job:
        read_until(job.stdout.fileno(), once, 2)
        yield
        _, errors = job.communicate(b"\n", DEADLINE_SECONDS)
        assert (job.returncode, errors) == (0, b"")


@pytest.mark.slow
def test_they_keep_their_sums_and_each_others_files(tmp_path):
    flags = ["--output-filename", "out", "--timeline-filename", "trace.json"]
    first = ranks(f"{WAIT}\nassert hvd.allreduce(np.ones(1), op=hvd.Sum, name='first') == 2")
    with meanwhile(*flags, *first, once=b"sum 2", cwd=tmp_path):
        second = run("-np", "3", *flags, *ranks("hvd.allreduce(np.ones(1), name='second')"), cwd=tmp_path)
    assert second.returncode == 0 and second.stderr.count(b"another job is writing to") == 2
    assert output_of(0, (tmp_path / "out/rank.0/stdout").read_bytes()) == [b"sum 2", b"sum 3"]
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_bytes())}
    assert {"allreduce.first", "allreduce.second"} <= names

    assert run("-np", "1", *flags, "echo", "alone", cwd=tmp_path).stderr == b""
    assert output_of(0, (tmp_path / "out/rank.0/stdout").read_bytes()) == [b"alone"]


@pytest.mark.parametrize(
    "kind", [[], pytest.param(["--min-np", "1", "--blacklist-cooldown-range", "0", "0"], marks=pytest.mark.slow)]
)
def test_a_checkpoint_folder_takes_one_job_at_a_time(tmp_path, kind):
    flags = [*kind, "--checkpoint-dir", tmp_path]
    *python, code = training(100)
    with meanwhile(*flags, *training(3, WAIT), once=b"from 0"):
        second = run("-np", "2", *flags, *python, IMPATIENT + code)
    assert second.returncode == 1 and b"Another job is using --checkpoint-dir" in second.stderr
    assert b"from" not in second.stdout
    assert output_of(0, run("-np", "2", *flags, *training(3)).stdout)[-1] == b"from 3"


def test_a_job_waits_for_one_that_is_ending_and_needs_no_locks(tmp_path):
    claim = checkpoint_claim.Claim(tmp_path, 1)
    for answers in ([BlockingIOError(errno.EAGAIN, ""), None, None], [OSError(errno.ENOLCK, "")] * 2):
        with mock.patch("fcntl.lockf", side_effect=answers) as lockf:
            assert claim.take_first() and lockf.call_count == len(answers)
    claim.close()
