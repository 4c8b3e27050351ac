"""Standard output that nobody reads, that is closed, or that is on a full disk."""

import os
import signal

import pytest

from tests.hardening.scripts import HALAY, SHORT_BENCH, ranks, training
from tests.launch.jobs import clean_environment, output_of, run


def halay(*arguments, redirection="", **options):
    """Unless it is redirected, the output goes into a pipe whose reader has left."""
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        launcher = ["sh", "-c", f'exec "$@" {redirection}', "sh", *HALAY]
        return run(*arguments, launcher=launcher, stdout=pipe, **options)


@pytest.mark.parametrize("redirection", ["", ">&-", ">/dev/full"])
@pytest.mark.parametrize(
    "command",
    [
        "run --dry-run -np 2",
        *(
            pytest.param(command, marks=pytest.mark.slow)
            for command in ("--help", "run --help", "run -cb", "status --json", "doctor", "cluster list", "demo --help")
        ),
    ],
)
def test_a_command_that_prints_an_answer(tmp_path, command, redirection):
    result = halay(*command.split(), redirection=redirection, env=clean_environment(HALAY_HOME=str(tmp_path)))
    full = (1, b"halay: cannot write the output: No space left on device.\n")
    expected = {"": (128 + signal.SIGPIPE, b""), ">&-": (0, b""), ">/dev/full": full}
    assert (result.returncode, result.stderr) == expected[redirection]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [[], ["--min-np", "1"]])
def test_a_job_whose_reader_leaves_writes_its_checkpoint_and_ends(tmp_path, kind):
    flags = ["-np", "2", *kind, "--checkpoint-dir", tmp_path]
    *python, code = training(10**9, "state.step += 1; state.weights += 1; state.commit(); os.write(1, b'loud\\n')")
    result = halay("run", *flags, *python, "print = lambda *words: None\n" + code)
    assert result.returncode == 128 + signal.SIGPIPE and b"the output was closed" in result.stderr, result.stderr
    assert int(output_of(0, run(*flags, *training(0)).stdout)[-1].split()[1]) > 0


@pytest.mark.parametrize("redirection", [">&- 2>&-", ">/dev/full 2>&1"])
def test_a_failure_keeps_its_code_with_nowhere_to_report_it(redirection):
    assert halay("run", "-np", "2", *ranks("sys.exit(7)"), redirection=redirection).returncode == 7


@pytest.mark.slow
def test_the_benchmark_still_writes_its_file(tmp_path):
    result = halay(*SHORT_BENCH, "--json", tmp_path / "results.json")
    assert b"Traceback" not in result.stderr and b"allreduce" in (tmp_path / "results.json").read_bytes()
