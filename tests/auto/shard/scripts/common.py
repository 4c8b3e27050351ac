"""What the plain scripts share. `python SCRIPT FOLDER [CASE ...]` saves the result of each case in the folder."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

WIDE = 130  # The weights of such layers are spread, and do not divide evenly by three.
CASES = {}
folder = Path(sys.argv[1])
_shares = []


def case(function):
    CASES[function.__name__] = function
    return function


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(WIDE, WIDE), nn.Tanh(), nn.Linear(WIDE, WIDE), nn.Tanh(), nn.Linear(WIDE, outputs))


def batches(*sizes):
    for size in sizes or (7, 6, 1):
        yield torch.randn(size, WIDE), torch.randint(3, (size,))


def train(model, optimizer, data=None):
    losses = []
    for x, y in data or batches():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(next(model.parameters()).dtype)), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    note_shares(model, optimizer)
    return losses


def note_shares(model, optimizer=None):
    """How much of each large parameter, gradient and optimizer state is in this process's memory."""
    tensors = [tensor for parameter in model.parameters() for tensor in (parameter, parameter.grad)]
    tensors += [value for state in (optimizer.state.values() if optimizer else ()) for value in state.values()]
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.numel() >= 2**14:
            held = tensor._halay_store.piece if hasattr(tensor, "_halay_store") else tensor
            _shares.append(held.untyped_storage().nbytes() / tensor.nbytes)


def main():
    for name in sys.argv[2:] or CASES:
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        _shares.clear()
        result = CASES[name]()
        torch.save({"result": result, "next random number": torch.rand(())}, folder / f"{name}.pt")
        (folder / f"{name}.json").write_text(json.dumps(_shares))
