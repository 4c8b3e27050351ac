"""How `halay run --auto` starts a plain script, and what that script sees."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from halay._config import usable_cores
from halay._launch import visible_devices
from halay._launch.command_line import parse
from halay._launch.job import LaunchError, VisibleDevices
from halay._launch.options import make_job
from halay._launch.visible_devices import HostDevices
from tests.launch.jobs import clean_environment, output_of, run

GPUS = "CUDA_VISIBLE_DEVICES"
PROBE = """
import os, sys
print(sys.argv, sys.path[0], __name__, globals().get("__file__"), sys.flags.optimize, sys.warnoptions)
print([name for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "HOROVOD_RANK", "HALAY_SECRET") if name in os.environ])
"""


def job_for(line, **environment):
    return make_job(*parse(line.split()), {GPUS: "", **environment})[0]


@pytest.mark.parametrize(
    "words",
    [["sub/probe.py", "-m", "a b"], ["-OW", "error", "-m", "sub.probe", "x"], ["-c", PROBE, "x"], ["sub"]],
    ids=["script", "module", "code", "folder"],
)
def test_the_script_sees_what_it_sees_by_itself_and_prints_once(words, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("probe", "__main__"):
        (tmp_path / f"sub/{name}.py").write_text(PROBE)
    finished = run("--auto", "-np", "2", sys.executable, *words, cwd=tmp_path)
    assert finished.stdout == subprocess.check_output([sys.executable, *words], cwd=tmp_path), finished.stderr
    assert finished.stderr.startswith(b"halay: --auto on 2 ranks took")


@pytest.mark.parametrize("flag", ["--auto", "--split-data"])
def test_a_framework_that_is_too_old_leaves_rank_0_alone(flag, tmp_path):
    (tmp_path / "tensorflow.py").write_text("__version__ = '2.0.1'")
    script = "import tensorflow as old; open('log', 'a').write(old.__version__)"
    finished = run(flag, "-np", "2", sys.executable, "-c", script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "log").read_text() == "2.0.1"
    assert b"is 2.0.1. Run `pip install --upgrade tensorflow`. Rank 0 goes on alone" in finished.stderr


def test_shard_refuses_a_framework_that_is_too_old(tmp_path):
    (tmp_path / "tensorflow.py").write_text("__version__ = '2.0.1'")
    script = "try: import tensorflow\nexcept ImportError: pass\nprint('went on')"
    finished = run("--shard", "-np", "2", sys.executable, "-c", script, cwd=tmp_path)
    assert finished.returncode and not finished.stdout
    assert b"needs TensorFlow 2.22 or later" in finished.stderr


def test_an_executable_script_runs_with_its_own_interpreter(tmp_path):
    (script := tmp_path / "train").write_text("#!/usr/bin/env python3 -u\n")
    script.chmod(0o755)
    assert job_for(f"--shard {script} 1").command == ["python3", "-u", "-m", "halay._auto", "shard", str(script), "1"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--auto bash train.sh", "runs a Python script, which bash is not"),
        ("--auto train.py", "halay run --auto python train.py"),
        ("--auto python", "needs a script"),
        ("--auto python -", "cannot run `python -`"),
        ("--auto python -m", "-m takes a value"),
        ("--shard --split-data python a.py", "exclude each other"),
        ("--auto -np 2 --min-np 1 python a.py", "Remove --min-np"),
    ],
)
def test_what_cannot_work_is_refused(line, said):
    with pytest.raises(LaunchError, match=re.escape(said)):
        job_for(line)


def test_a_missing_script_and_one_that_distributes_itself_are_named():
    missing = run("--auto", "-np", "2", sys.executable, "nowhere.py")
    assert (missing.returncode, missing.stderr.count(b"can't open file")) == (2, 1)
    own = run("--auto", "-np", "2", sys.executable, "-c", "import halay.numpy as hvd; hvd.init()")
    assert (own.returncode, own.stderr.count(b"Start it without --auto")) == (1, 1)


def test_without_np_there_is_a_rank_for_each_gpu_or_else_each_core(monkeypatch):
    assert len(job_for("--auto python a.py", **{GPUS: "4,5,7"}).placements) == 3
    for hidden in ("", "-1"):
        assert len(job_for("--auto python a.py", **{GPUS: hidden}).placements) == usable_cores()
    assert len(job_for("--auto -H localhost:5 python a.py").placements) == 5
    # A device that this user cannot open is another job's.
    monkeypatch.setattr(visible_devices.glob, "glob", lambda pattern: [os.devnull, os.devnull, "/dev/no such device"])
    devices = HostDevices(VisibleDevices(GPUS, if_any=True), "here", {})
    assert devices.variables(2) == [{GPUS: "0"}, {GPUS: "1"}]
    with pytest.raises(LaunchError, match="here has 2 GPUs for 3 ranks"):
        devices.variables(3)


def test_each_rank_keeps_its_own_gpu_when_the_script_chooses_the_first(tmp_path):
    code = f"""
import os
for choice in ("0", ""):
    os.environ["{GPUS}"] = choice
    print(repr(os.environ["{GPUS}"]))
"""
    run("--auto", "--output-filename", tmp_path, sys.executable, "-c", code, env=clean_environment(**{GPUS: "4,6"}))
    said = [output_of(rank, (tmp_path / f"rank.{rank}/stdout").read_bytes()) for rank in (0, 1)]
    assert said == [[b"'4'", b"''"], [b"'6'", b"''"]]


def test_the_manuals_way_to_make_it_a_teams_default_works(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/auto.md").read_text()
    (tmp_path / "halay.sh").write_text(re.search(r"```sh\n(# /etc/profile\.d/halay\.sh.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "train.py").write_text("if False:\n    import torch\nprint('trained')")
    (tmp_path / "own.py").write_text("if False:\n    import torch\n    import horovod.torch\nprint('own')")
    (tmp_path / "tool.py").write_text("print('tool')")
    environment = clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", **{GPUS: "0,1"})
    commands = ". ./halay.sh; python train.py; python own.py; python tool.py; python -c 'print(1)'"
    finished = subprocess.run(["sh", "-c", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert finished.stdout.split() == ["trained", "own", "tool", "1"]
    assert finished.stderr.count("--auto on 2 ranks") == 1
