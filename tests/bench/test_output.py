"""The benchmark's progress and its plot."""

import os
import pty
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from halay._bench.progress import Progress
from tests.bench.test_command import BENCH, NO_FRAMEWORK, at_start_up, bench, without


def walk_through():
    progress = Progress({"short": 1, "long": 3}, repeats=2)
    for part, share in (("short", 1), ("long", 0.5), ("long", 0.5)):
        progress.stage(part, share, part)(1)
    progress.clear()


def test_progress_in_a_file_is_a_line_for_each_stage(capsys):
    walk_through()
    lines = capsys.readouterr().err.splitlines()
    assert [(line[:4], line.split()[-1]) for line in lines] == [("[ 0%", "short"), ("[25%", "long"), ("[62%", "long")]


def test_progress_on_a_terminal_is_one_line_that_is_gone_at_the_end(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", writer)
        walk_through()
        print("end", file=writer, flush=True)
        *lines, last = reader.readline().decode().split("\r\x1b[K")
    assert lines[-1].startswith("[81%") and lines[-1].endswith("long, repeat 2 of 2")
    assert last == "end\r\n"


def test_the_plot_names_the_contestants_and_the_sizes(tmp_path):
    pytest.importorskip("matplotlib")
    arguments = f"--peers=none --sizes=4,4KiB --plot={tmp_path}/plot.svg"
    finished, _ = bench(tmp_path, f"--parts=allreduce {arguments}", environment=at_start_up(tmp_path, NO_FRAMEWORK))
    assert finished.returncode == 0, finished.stderr
    assert {"allreduce", "halay.numpy", "copy", "4 B", "4 KiB"} <= set(
        ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()
    )


def test_a_plot_without_matplotlib_is_refused_before_anything_is_measured(tmp_path):
    environment = os.environ | at_start_up(tmp_path, without("matplotlib"))
    finished = subprocess.run([*BENCH, f"--plot={tmp_path}/a.png"], env=environment, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert "pip install matplotlib" in finished.stderr
