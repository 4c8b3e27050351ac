"""Each command's help, and what it does when its output goes nowhere."""

import errno
import os
import shlex
import subprocess
import sys

import pytest

from halay._cli import bench, cluster_arguments, console, demo, doctor, status
from halay._cli.main import COMMANDS, main
from halay._launch import command_line
from tests.launch.jobs import clean_environment, run
from tests.surface.test_commands import actions_of

HELPS = ["", *COMMANDS, *(" ".join(["cluster", *path]) for path, _ in actions_of(cluster_arguments.make_parser()))]
PARSERS = {
    "run": command_line.parse,
    "doctor": doctor._read_arguments,
    "cluster": cluster_arguments.parse,
    **{each.__name__.split(".")[-1]: each.make_parser().parse_args for each in (status, console, demo, bench)},
}


@pytest.mark.parametrize("command", HELPS)
def test_help_is_short_and_its_example_is_right(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    try:
        code = main([*command.split(), "--help"])
    except SystemExit as ending:
        code = ending.code
    text = capsys.readouterr().out
    assert code == 0 and len(text.splitlines()) <= 42
    examples = text.split("example:\n")[1].split("\n\n")[0].replace("horovodrun", "halay run").splitlines()
    for example in examples:
        assert example.strip().startswith(f"halay {command}")
        _, name, *arguments = shlex.split(example)
        PARSERS[name](arguments)


def halay(line, stdout, home):
    environment = clean_environment(HALAY_HOME=str(home))
    command = [sys.executable, "-m", "halay", *line.split()]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment, timeout=120)


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "--version",
        "run --help",
        "run -np 2 --dry-run",
        "status",
        "doctor --help",
        "cluster create --help",
        "cluster list",
        "console --port 0",
        *(pytest.param(line, marks=pytest.mark.slow) for line in ("run --check-build", "doctor", "demo")),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(line, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        result = halay(line, closed, tmp_path)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.slow
def test_a_closed_pipe_loses_no_measurement(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    line = f"bench --parts allreduce --peers none --sizes 4 --repeats 1 --turn-seconds 0.01 --json {tmp_path}/b.json"
    with open(writer, "wb") as closed:
        result = halay(line, closed, tmp_path)
    assert result.returncode == 141 and "Error" not in result.stderr
    assert '"allreduce"' in (tmp_path / "b.json").read_text()


def test_a_full_disk_is_reported(tmp_path):
    with open("/dev/full", "wb") as full:
        result = halay("run -np 2 --dry-run", full, tmp_path)
    assert (result.returncode, result.stderr) == (1, "halay: cannot write the output: No space left on device.\n")


def test_a_failed_write_leaves_the_older_results(tmp_path):
    def fill_the_disk(draft):
        draft.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "b.json"
    assert bench._write(path, "--json", lambda draft: bool(draft.write_text("older")))
    assert not bench._write(path, "--json", fill_the_disk)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "older")


def test_a_notice_that_cannot_be_written_leaves_the_exit_code_alone():
    with open("/dev/full", "wb") as full:
        assert run("-np", "1", "--cycle-time-ms", "1", "true", stderr=full).returncode == 0
