"""A machine on which nothing can be written: not the home folder, the working folder, /tmp or the installation."""

import pytest

from tests.hardening.scripts import HALAY, SHORT_BENCH, ranks, training
from tests.launch.jobs import clean_environment, output_of, run
from tests.requirements import require_command

READ_ONLY = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--remount-ro", "/dev", "--die-with-parent"]
HOMES = {"read-only": {}, "missing": {"HOME": "/nonexistent"}, "unset": {"HOME": None}}


def halay(home, *arguments):
    require_command([*READ_ONLY, "true"], "bubblewrap cannot make a sandbox here")
    given = clean_environment() | {"XDG_STATE_HOME": None, "HALAY_HOME": None} | HOMES[home]
    environment = {name: value for name, value in given.items() if value is not None}
    return run(*arguments, launcher=[*READ_ONLY, *HALAY], env=environment)


def test_a_job_runs():
    result = halay("missing", "run", "-np", "2", *ranks())
    assert (result.returncode, output_of(1, result.stdout), result.stderr) == (0, [b"sum 2"], b"")


@pytest.mark.slow
@pytest.mark.parametrize("home", HOMES)
def test_commands_that_store_nothing_work(home):
    for arguments in (["run", "-np", "2", "--min-np", "1", "--profile", *training(2)], ["status"], ["cluster", "list"]):
        result = halay(home, *arguments)
        assert result.returncode == 0 and b"Read-only" not in result.stderr, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["cluster", "create", "demo"], b"HALAY_HOME"),
        (["console", "--port", "0"], b"HALAY_HOME"),
        (SHORT_BENCH, b"TMPDIR"),
        (["run", "-np", "1", "--output-filename", "~/out", "true"], b"takes a writable folder"),
    ],
)
def test_the_others_say_where_they_need_to_write(arguments, fix):
    result = halay("missing", *arguments)
    assert result.returncode and fix in result.stderr + result.stdout and b"Traceback" not in result.stderr
