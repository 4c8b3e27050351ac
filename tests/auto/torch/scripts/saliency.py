"""Gradients of the input, hooks on an inner layer, a lazy layer, L-BFGS's closure, and a copy of the model."""

import copy

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
model = nn.Sequential(nn.LazyLinear(12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3))
inputs, labels = torch.randn(15, 6), torch.randint(3, (15,))
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=8)


def closure():
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels, weight=torch.tensor([1.0, 2.0, 5.0]))
    (loss := loss + 0.01 * sum(each.square().sum() for each in model.parameters())).backward()
    return loss


closure()
for _ in range(3):
    optimizer.step(closure)
twin, seen = copy.deepcopy(model), {}
twin[2].register_forward_hook(lambda layer, inputs, output: seen.update(output=output))
twin[2].register_full_backward_hook(lambda layer, before, after: seen.update(gradient=after[0]))
for net in (model, twin) * 4:
    attack = inputs.clone().requires_grad_()
    net(attack)[:, 0].sum().backward()
    inputs = inputs + 0.1 * attack.grad
result = [model.state_dict(), inputs, seen]
