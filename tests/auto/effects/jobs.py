"""Runs a script by itself and under --auto, each in a folder of its own."""

import sys
import textwrap
from pathlib import Path

from tests.launch.jobs import clean_environment, run

_PRELUDE = """\
import glob, json, os, pathlib, shutil, subprocess, sys, tempfile, time
from tests.auto.effects.probe import attempt, lockstep, rank, see, step
"""
_ROOT = str(Path(__file__).parents[3])


def write_script(folder, code):
    script = folder / "script.py"
    script.write_text(f"import sys; sys.path.append({_ROOT!r})\n{_PRELUDE}{textwrap.dedent(code)}\nstep()\n")
    return [sys.executable, str(script)]


def start(tmp_path, code, size=2, variables=None, flags=(), **options):
    """With a `size` of 0 it is the plain script. Returns its outcome and its working folder."""
    folder, scratch = tmp_path / f"np{size}", tmp_path / f"tmp{size}"
    folder.mkdir(exist_ok=True)
    scratch.mkdir(exist_ok=True)
    command = write_script(tmp_path, code)
    options |= {"cwd": folder, "env": clean_environment(TMPDIR=str(scratch), **variables or {})}
    if size:
        return run("--auto", "-np", str(size), *flags, *command, **options), folder
    return run(*command, launcher=[], **options), folder


def printed(job, stays_together=True):
    assert job.returncode == 0, job.stderr.decode()
    assert (b"goes on alone" not in job.stderr) == stays_together, job.stderr.decode()
    return job.stdout.decode().splitlines()


def auto(tmp_path, code, size=2, **options):
    job, folder = start(tmp_path, code, size, **options)
    return printed(job), folder


def tree(folder, texts=(".txt", ".log", ".csv", ".json")):
    return {
        str(path.relative_to(folder)): path.read_text() if path.suffix in texts and path.is_file() else None
        for path in folder.rglob("*")
    }


def assert_as_plain(tmp_path, code, size=2, late=None, variables=None, **options):
    """The rank that is `late` sleeps before each line of the script."""
    expected, plain = auto(tmp_path, code, 0, variables=variables, **options)
    lines, folder = auto(tmp_path, code, size, variables={"LATE_RANK": str(late), **(variables or {})}, **options)
    assert expected
    assert lines == expected
    assert tree(folder) == tree(plain)
    assert tree(tmp_path / f"tmp{size}").keys() == tree(tmp_path / "tmp0").keys()
    return folder
