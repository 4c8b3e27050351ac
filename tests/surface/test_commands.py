"""The commands, their flags and their JSON are those of docs/commands.md, no more and no fewer."""

import argparse
import json
import subprocess
import sys

import pytest

from halay._cli import bench, cluster_arguments, console, demo, doctor, main, status
from halay._launch.flags import FLAGS
from tests.launch.jobs import python, run
from tests.surface import pages

HELP = {"-h": 0, "--help": 0}


def flags_in(cells):
    """With the number of values that each takes."""
    words = [span.split() for cell in cells for span in pages.spans(cell)]
    return {name: len(values) for name, *values in words if name.startswith("-")}


def listed_for(title):
    return flags_in(row[0] for row in pages.rows(pages.section("commands.md", title), "Flag", "Flags"))


def launchers_flags(flags):
    return {name: flag.kind.arity for flag in flags for name in f"{flag.names} {flag.off}".split()}


def flags_of(parser):
    return {name: int(action.nargs != 0) for action in parser._actions for name in action.option_strings}


def actions_of(parser, path=()):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, own in action.choices.items():
                yield (*path, name), own
                yield from actions_of(own, (*path, name))


def test_the_commands():
    lines = pages.section("commands.md", "Commands").splitlines()
    assert [line.split()[2] for line in lines if line.startswith("## halay ")] == list(main.COMMANDS)


def test_run():
    assert launchers_flags(FLAGS.values()) == listed_for("halay run") | HELP
    assert launchers_flags(flag for flag in FLAGS.values() if flag.ignored) == listed_for("Without effect")
    assert launchers_flags(flag for flag in FLAGS.values() if flag.refused) == listed_for("Refused")


def test_the_config_file():
    listed = {
        ".".join([*pages.spans(section), key])
        for section, keys in pages.rows(pages.section("commands.md", "The config file"))
        for key in pages.spans(keys)
    }
    assert {flag.config for flag in FLAGS.values() if flag.config} | {"controller"} == listed


def test_doctor():
    assert launchers_flags(FLAGS[key] for key in doctor.KEYS) == listed_for("halay doctor") | HELP


@pytest.mark.parametrize("command", [status, console, demo, bench], ids=lambda module: module.__name__)
def test_a_command(command):
    parser = command.make_parser()
    assert flags_of(parser) == listed_for(parser.prog) | HELP


def test_cluster():
    listed = {}
    for action, flags, _ in pages.rows(pages.section("commands.md", "halay cluster"), "Action"):
        listed[action.strip("`").removesuffix(" -- COMMAND")] = flags_in([flags]) | HELP
    listed["create NAME"] |= listed_for("halay cluster create")
    found = {}
    for path, parser in actions_of(cluster_arguments.make_parser()):
        operands = [each.metavar for each in parser._actions if not each.option_strings and not each.choices]
        found[" ".join([*path, *operands])] = flags_of(parser)
    assert found == listed


def test_the_keys_of_status():
    code = """
    import halay.numpy as hvd
    hvd.init()
    subprocess.run([sys.executable, "-m", "halay", "status", "--json"], check=True)
    # surface
    """
    lines = run("-np", "1", *python(code)).stdout.decode().splitlines()
    output = json.loads("".join(line.removeprefix("[0]<stdout>:") for line in lines))
    job = next(job for job in output["jobs"] if "# surface" in job["command"][-1])
    found = [output, job, job["launcher"], job["ranks"][0], job["ranks"][0]["stack"][0]]
    listed = pages.rows(pages.section("commands.md", "halay status"), "Object")
    assert [set(each) for each in found] == [set(pages.spans(keys)) for _, keys in listed]


def test_horovods_module_is_the_launcher():
    command = [sys.executable, "-m", "horovod.runner.launch", "-np", "1", "sh", "-c"]
    assert [subprocess.run([*command, f"exit {code}"]).returncode for code in (0, 3)] == [0, 3]
