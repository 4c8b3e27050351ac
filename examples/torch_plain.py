"""An ordinary PyTorch script that knows nothing of ranks. These commands print the same accuracy, up to rounding.

python examples/torch_plain.py
halay run --auto -np 2 python examples/torch_plain.py
halay run --shard -np 2 python examples/torch_plain.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
held_out = torch.arange(len(labels)) % 5 == 0
batches = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), batch_size=64, shuffle=True)

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for _epoch in range(5):
    for batch_images, batch_labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch_images.to(device)), batch_labels.to(device)).backward()
        optimizer.step()

with torch.no_grad():
    guesses = model(images[held_out].to(device)).argmax(dim=1).cpu()
print(f"accuracy {(guesses == labels[held_out]).float().mean():.3f}")
