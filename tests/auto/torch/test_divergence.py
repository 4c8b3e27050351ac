"""Ranks that don't hold the same fall back on rank 0's run, which equals that of a plain process with its data."""

import sys
import textwrap

import pytest
import torch

from tests.auto.torch.jobs import launch
from tests.launch.jobs import HALAY_RUN, run

# `other` stands for whatever differs between processes. It is 0 on rank 0, and in a plain process.
PRELUDE = """
import sys, torch
from torch import nn
other = int(b"HOROVOD_RANK=1\\0" in open("/proc/self/environ", "rb").read())
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
first, second = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), nn.Linear(4, 1)
weights = [*first.parameters(), *second.parameters()]
for step in range(6):
    x, y, odd = torch.randn(8, 4), torch.randn(8, 1), other * (step >= 3)
"""
ENDING = """
    (loss + first[0].weight.square().sum()).backward()
    for weight in weights:
        weight.data -= 0.05 * weight.grad
        weight.grad = None
torch.save([first.state_dict(), second.state_dict()], sys.argv[1])
"""
LOSS = "loss = (second(first(x)) - y).square().mean()"
slow = pytest.mark.slow


def write_script(folder, body):
    (folder / "train.py").write_text(PRELUDE + textwrap.indent(body, "    ") + ENDING)
    return [sys.executable, "train.py"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        pytest.param(f"x = x.roll(odd, 0)\n{LOSS}", "rank 1 has another batch for Sequential", marks=slow),
        (f"y = y + odd\n{LOSS}", "rank 1 has another loss than rank 0"),
        pytest.param(
            "hidden = first(x)\nloss = second(hidden).sum() + second(x[odd:] + odd).square().mean()",
            "rank 1 has another batch for Linear",
            marks=slow,
        ),
        pytest.param(f"second.bias.data += other\n{LOSS}", "rank 1 has other weights in Linear", marks=slow),
        pytest.param(f"if odd: second(x)\n{LOSS}", "but rank 1 has reached a call of Linear", marks=slow),
        pytest.param(f"if odd: torch.rand(1)\n{LOSS}", "Split: Sequential (6 calls)", marks=slow),
    ],
    ids=["batch", "labels", "shape with a gradient pending", "weights", "call", "generator"],
)
def test_the_result_is_rank_zeros(body, said, tmp_path):
    script = write_script(tmp_path, body)
    launch([*script, "plain.pt"], tmp_path)
    errors = launch([*HALAY_RUN, "--auto", "-np", "2", *script, "auto.pt"], tmp_path).stderr
    assert said in errors
    assert ("Rank 0 goes on alone" in errors) == ("Split:" not in said)
    torch.testing.assert_close(torch.load(tmp_path / "auto.pt"), torch.load(tmp_path / "plain.pt"))


@slow
def test_a_gradient_that_needs_a_departed_rank_is_an_error(tmp_path):
    script = write_script(tmp_path, "hidden = first(x)\nif odd: sys.exit()\nloss = second(hidden).sum()")
    finished = run("--auto", "-np", "2", *script, "auto.pt", cwd=tmp_path)
    assert finished.returncode == 1
    assert b"backward() needs rows that other ranks computed" in finished.stderr


def test_an_unseeded_script_is_split_and_its_errors_are_its_own(tmp_path):
    code = """
import numpy as np, pytest, torch
from torch import nn
model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
for step in range(4):
    words = torch.from_numpy(np.random.default_rng().integers(9, size=8))
    model(words).sum().backward()
words[-1] = 9  # Only the last rank meets it, while the others wait in the batch norm.
with pytest.raises(IndexError):
    model(words)
assert model[1].num_batches_tracked == 4
model(torch.arange(8)).sum().backward()
with pytest.raises(RuntimeError, match="distributes itself.*Start it without --auto"):
    torch.distributed.init_process_group("gloo")
"""
    errors = launch([*HALAY_RUN, "--auto", "-np", "2", sys.executable, "-c", code], tmp_path).stderr
    assert "Split: Sequential (5 calls).\n  Rank 0's time:" in errors
    assert "Distribution didn't pay" in errors
