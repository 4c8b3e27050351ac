"""Compiled, scripted and transformed models give their own results, split or not."""

import sys

import pytest
import torch

from tests.auto.torch.jobs import launch
from tests.launch.jobs import HALAY_RUN

SCRIPT = """
import pickle, sys, torch
from torch import nn
from torch.autograd import forward_ad, functional
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
results = []

def build(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 2))

def descend(loss, optimizer):
    loss.backward()
    optimizer.step()

def train(model, descend=descend):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        descend(model(torch.randn(8, 4)).square().mean(), optimizer)
    results.append([each.data for each in model.parameters()])

train(torch.compile(build(), backend="aot_eager"))
train(torch.compile(build(0.3), backend="aot_eager"))
train(build(), torch.compile(descend, backend="aot_eager"))
train(torch.jit.script(build(0.3)))
train(nn.DataParallel(model := build(0.3)))
model.eval()
x = torch.randn(4, 4)
with forward_ad.dual_level():
    results.append(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent)
results += [
    torch.jit.trace(model, x)(torch.ones(5, 4)),
    torch.export.export(model, (x,)).module()(x),
    torch.fx.symbolic_trace(model)(x),
    torch.func.jacrev(model)(x),
    torch.func.functional_call(model, {name: 2 * each for name, each in model.named_parameters()}, x),
    functional.jacobian(model, x, vectorize=True),
    functional.hessian(lambda x: model(x).square().sum(), x),
]
assert b"halay" not in pickle.dumps(model)
torch.save(results, sys.argv[1])
"""


@pytest.mark.slow
def test_the_results_are_the_scripts_own(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch([sys.executable, "train.py", "plain.pt"], tmp_path)
    errors = launch([*HALAY_RUN, "--auto", "-np", "2", sys.executable, "train.py", "auto.pt"], tmp_path).stderr
    torch.testing.assert_close(torch.load(tmp_path / "auto.pt"), torch.load(tmp_path / "plain.pt"))
    assert "OptimizedModule (3 calls)" in errors
    assert "compiled code draws its random numbers in a way that a share cannot repeat. Every rank" in errors
