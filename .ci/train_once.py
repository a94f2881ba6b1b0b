"""Trains with an installed actnn. Any warning of its own, such as of the slow path, is an error."""

import warnings

import torch
from torch import nn

import actnn

warnings.filterwarnings("error", category=UserWarning)
torch.manual_seed(0)
layers = nn.Linear(64, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 10)
model = actnn.compress(nn.Sequential(*layers))
optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
for _ in range(40):
    x = torch.randn(512, 64)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
report = actnn.report(model)
print(f"{actnn.__file__}: loss {losses[0]:.2f} to {losses[-1]:.2f}", report, sep="\n")
assert losses[-1] < losses[0] / 2
assert report.bytes_before > 5 * report.bytes_after
