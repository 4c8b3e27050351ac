"""The examples, run as their docstrings say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
ON_THE_CORES = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def run_example(name, arguments=""):
    """Its output on two ranks, which draw different weights and data and must end with the same weights."""
    command = [sys.executable, "-m", "halay", "run", "-np", "2", sys.executable, EXAMPLES / name, *arguments.split()]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    assert "FutureWarning: `torch.distributed" not in finished.stderr
    checksums = dict(re.findall(r"rank (\d): .*weights ([0-9a-f]{8})", finished.stdout))
    assert checksums["0"] == checksums["1"]
    return finished.stdout


@pytest.mark.parametrize(
    "name",
    [
        "torch_digits.py",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "tensorflow_tape.py",
                "tensorflow_session.py",
                "torch_ddp.py",
                "deepspeed_zero.py",
                "megatron_linear.py",
            )
        ),
    ],
)
def test_learns_the_digits(name):
    first, second = map(float, re.findall(r"accuracy ([\d.]+)", run_example(name)))
    assert first == second > 0.93


@pytest.mark.parametrize(
    "name", ["torch_synthetic.py", pytest.param("tensorflow_synthetic.py", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("arguments", "images"),
    [
        pytest.param("--batch-size=4 --image-size=8 --width=4 --blocks=1 --iterations=3", 2 * 4 * 3, id="small"),
        pytest.param("", 2 * 32 * 20, id="defaults", marks=pytest.mark.slow),
    ],
)
def test_reports_the_rate_of_the_whole_job(name, arguments, images):
    output = run_example(name, arguments)
    ((count, seconds, rate),) = re.findall(r"(\d+) images on 2 ranks in (\S+) s: (\S+) images/s", output)
    assert int(count) == images
    assert float(rate) == pytest.approx(images / float(seconds), rel=0.01, abs=0.1)


def test_the_readme_lists_every_example():
    listed = re.findall(r"^\| \[(\S+)\]", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    assert set(listed) >= {path.name for path in EXAMPLES.glob("*.py")}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "modes"), [("torch_plain.py", ["--auto", "--shard"]), ("keras_plain.py", ["--auto"])])
def test_a_plain_script_has_the_accuracy_of_one_process(name, modes):
    def run(*launcher):
        command = [*launcher, sys.executable, EXAMPLES / name]
        finished = subprocess.run(command, env=ON_THE_CORES, capture_output=True, text=True, timeout=300)
        assert finished.returncode == 0, finished.stderr
        (accuracy,) = re.findall(r"^accuracy ([\d.]+)$", finished.stdout, re.MULTILINE)
        return float(accuracy), finished.stderr

    expected, _ = run()
    assert expected > 0.85
    for mode in modes:
        accuracy, report = run(sys.executable, "-m", "halay", "run", mode, "-np", "2")
        assert accuracy == pytest.approx(expected, abs=0.004)  # Rounding may turn one image.
        assert "Split: " in report
        assert "alone after" not in report
