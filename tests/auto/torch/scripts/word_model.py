"""An LSTM that isn't batch-first. It carries its state, ties weights, flattens time and rows, and steps by hand."""

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
WORDS, WIDTH, ROWS = 20, 12, 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.embed = nn.Dropout(0.2), nn.Embedding(WORDS, WIDTH)
        self.lstm, self.decode = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.2), nn.Linear(WIDTH, WORDS)
        self.decode.weight = self.embed.weight

    def forward(self, words, state):
        outputs, state = self.lstm(self.drop(self.embed(words)), state)
        return self.decode(self.drop(outputs.view(-1, WIDTH))), state


text, model = torch.randint(WORDS, (6 * 24 + 4, ROWS)), Model()
state = (torch.zeros(2, ROWS, WIDTH), torch.zeros(2, ROWS, WIDTH))
for start in range(0, len(text) - 1, 6):  # As many steps as rows, so that the shapes don't tell which is which.
    targets = text[start + 1 : start + 7]
    model.zero_grad()
    scores, state = model(text[start : start + len(targets)], state)
    nn.functional.cross_entropy(scores, targets.reshape(-1)).backward()
    for each in state:
        each.detach_()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-1.0)
result = [model.state_dict(), state]
