"""Each of Halay's commands in the manual and in the examples gets past the real parser."""

import ast
import itertools
import os
import shlex

import pytest

from halay._cli import bench, cluster_arguments, console, demo, doctor, status
from halay._launch import command_line
from halay._launch.hosts import parse_hosts
from halay._launch.job import LaunchError
from tests.docs.pages import PAGES
from tests.pool import ROOT

PROGRAMS = ("halay", "horovodrun")


def parse_run(arguments):
    choices, _ = command_line.parse(arguments)
    if "--hosts" in choices:
        parse_hosts(choices["--hosts"].value)


PARSERS = {
    "run": parse_run,
    "doctor": doctor._read_arguments,
    "cluster": cluster_arguments.parse,
    "status": status.make_parser().parse_args,
    "console": console.make_parser().parse_args,
    "demo": demo.make_parser().parse_args,
    "bench": bench.make_parser().parse_args,
    "--version": list,
    "--help": list,
}


def parse(command):
    program, *arguments = command
    name = "run" if program == "horovodrun" else arguments.pop(0)
    PARSERS[name]([os.path.expanduser(word) for word in arguments])


def commands_in(line):
    """Also those that another command runs, as `ssh`, `sh -c` and `halay cluster exec` do."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for is_operator, group in itertools.groupby(lexer, lambda word: word != "" and not word.strip("();<>|&")):
        words = [] if is_operator else list(group)
        if words[:1] == ["pip"]:
            continue
        for index, (word, following) in enumerate(itertools.pairwise(words)):
            if word in PROGRAMS:
                yield words[index:]
            elif (word, words[index - 1]) == ("-c", "sh"):
                yield from commands_in(following)


def lines_of(page):
    for block in page.blocks("sh", "console"):
        lines = block.text.replace("\\\n", "").splitlines()
        yield from (line for line in lines if block.language == "sh" or line.startswith("$ "))
    # In the text, only those with a script are whole. The others name a flag, or have placeholders.
    yield from (span for span in page.code_spans() if ".py" in span)


def find_commands():
    lines = {name: lines_of(page) for name, page in PAGES.items()}
    for path in sorted(ROOT.glob("examples/*.py")):
        lines[f"examples/{path.name}"] = ast.get_docstring(ast.parse(path.read_text())).splitlines()[1:]
    for name, own in lines.items():
        for line in own:
            if any(program in line for program in PROGRAMS):
                yield from (pytest.param(command, id=f"{name}: {shlex.join(command)}") for command in commands_in(line))


@pytest.fixture
def home_with_horovod(tmp_path, monkeypatch):
    """`halay bench --horovod` looks for the program that it is given."""
    (tmp_path / "horovod/bin").mkdir(parents=True)
    (tmp_path / "horovod/bin/python").touch(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", list(find_commands()))
def test_the_parser_accepts(command, home_with_horovod):
    parse(command)
    assert [word for word in command if word.startswith("examples/") and not (ROOT / word).exists()] == []


@pytest.mark.parametrize(
    "line",
    [
        "SEED=1 horovodrun --nproc 2 python train.py",
        "halay run -H node1:two python train.py  # a comment",
        "halay cluster exec demo -- halay run -np none python train.py &",
        "unshare --net sh -c 'ip link set lo up && exec halay bench --parts nothing'",
        "halay cluster scale demo --size 4",
        "halay doctor --auto",
    ],
)
def test_a_wrong_command_would_show(line):
    with pytest.raises((LaunchError, SystemExit)):
        for command in commands_in(line):
            parse(command)
