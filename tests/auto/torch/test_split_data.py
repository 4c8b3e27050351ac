"""`--split-data` deals out the samples, and keeps the meaning of the batch size and the learning rate."""

import json
import sys

import pytest
import torch

from tests.auto.torch.jobs import launch
from tests.launch.jobs import HALAY_RUN, output_of

SCRIPT = """
import json, sys, numpy, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
SAMPLES, WORKERS = map(int, sys.argv[2:])
inputs, targets, loaded, seen = torch.randn(SAMPLES, 4), torch.randn(SAMPLES, 1), [], []

class Samples(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        loaded.append(index)
        numpy.random.seed(index)
        return index, inputs[index] + numpy.random.rand(), targets[index]

peek = iter(DataLoader(range(8), 4))
assert len(next(peek)) == 4
torch.manual_seed(2)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
scale, table = torch.ones(1, requires_grad=True), nn.Embedding(3, 1)
optimizer = torch.optim.SGD([*model.parameters(), scale, table.weight], lr=0.1, momentum=0.5)
order = torch.Generator().manual_seed(1)
loader = DataLoader(Samples(), 250, shuffle=True, generator=order, num_workers=WORKERS)
for index, x, y in loader:
    seen += index.tolist()
    noise = torch.rand(len(x))[0].item()
    optimizer.zero_grad()
    nn.functional.mse_loss(scale * model(x.requires_grad_()) + table(index % 3), y).backward()
    optimizer.step()
loads, part = len(loaded), random_split(range(10), [5, 5])[0].indices
with torch.no_grad():
    error = sum((model(x) - y).square().sum() for _, x, y in DataLoader(Samples(), 999)) / SAMPLES
for batch in DataLoader(range(8), 4):
    pass
model.eval()
assert sum(len(batch) for batch in DataLoader(range(8), 4)) == 8
print(json.dumps({"seen": seen, "loads": loads, "noise": noise, "part": part, "steps": len(loader)}))
torch.save([model.state_dict(), error, scale, table.weight], sys.argv[1])
"""


@pytest.mark.parametrize(
    ("size", "samples", "workers"), [(2, 10_000, 0), pytest.param(3, 1002, 2, marks=pytest.mark.slow)]
)
def test_each_rank_loads_its_share(size, samples, workers, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    sizes = [str(samples), str(workers)]
    launch([sys.executable, "train.py", "plain.pt", *sizes], tmp_path)
    flags = ["--split-data", "-np", str(size), "--output-filename", "out"]
    errors = launch([*HALAY_RUN, *flags, sys.executable, "train.py", "split.pt", *sizes], tmp_path).stderr
    torch.testing.assert_close(torch.load(tmp_path / "split.pt"), torch.load(tmp_path / "plain.pt"))
    said = [json.loads(output_of(rank, (tmp_path / f"out/rank.{rank}/stdout").read_bytes())[0]) for rank in range(size)]
    if workers:  # The last batch has fewer rows than there are ranks, so each takes all of it.
        assert [len(each["seen"]) for each in said] == [4 * 84 + 2, 4 * 83 + 2, 4 * 83 + 2]
    else:
        assert [(len(each["seen"]), each["loads"], each["steps"]) for each in said] == [(5000, 5000, 40)] * 2
    assert {index for each in said for index in each["seen"]} == set(range(samples))
    assert len({each["noise"] for each in said}) == size, "augmentations differ between the shares"
    assert len({str(each["part"]) for each in said}) == 1, "and afterwards the ranks agree again"
    assert "halay: A loop over a DataLoader trained nothing" in errors
    assert "the DataLoader of Samples" in errors
    assert "alone" not in errors.replace("one rank alone", "").replace("One rank alone", "")
    assert "try --split-data" not in errors


def test_a_short_last_batch_leaves_no_rank_a_single_row(tmp_path):
    code = """
import torch
from torch.utils.data import DataLoader
model, sizes = torch.nn.BatchNorm1d(3), []
for samples in (2, 10, 11, 12):
    for x in DataLoader(torch.arange(samples * 3.0).reshape(-1, 3), 8):
        model(x).mean().backward()
        sizes.append(len(x))
print(sizes)
"""
    result = launch([*HALAY_RUN, "--split-data", "-np", "2", sys.executable, "-c", code], tmp_path)
    assert "[2, 4, 2, 4, 3, 4, 2]" in result.stdout
    assert "ran alone" not in result.stderr
