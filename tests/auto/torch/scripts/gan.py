"""Two models and optimizers, gradients through one into the other, spectral norm, and a gradient penalty."""

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 6))
critic = nn.Sequential(
    nn.utils.spectral_norm(nn.Linear(6, 16)), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1)
)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.02, momentum=0.5) for each in (generator, critic)]
for _ in range(20):
    real, fake = torch.randn(14, 6) + 2, generator(torch.randn(14, 4))
    critic.zero_grad()
    (-critic(real).mean()).backward()
    critic(fake.detach()).mean().backward()
    between = torch.lerp(real, fake.detach(), torch.rand(14, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward()
    optimizers[1].step()
    generator.zero_grad()
    (-critic(fake).mean()).backward()
    optimizers[0].step()
result = [generator.state_dict(), critic.state_dict()]
