"""Holds activations under a budget while the batch grows. The bits fall as the room runs out."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", default="2MiB")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

layers = [each for _ in range(4) for each in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())]
model = nn.Sequential(*layers, nn.Linear(256, 10)).to(device)
actnn.compress(model, activation_budget=args.budget)

optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
for step in range(args.steps):
    x = torch.randn(256 * (1 + 8 * step // args.steps), 256, device=device)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), x[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    report = actnn.report(model)
    print(
        f"step {step}: loss {loss.item():.3f}, batch {len(x)}, {report.bytes_peak / 2**20:.2f} MiB "
        f"in place of {report.bytes_before / 2**20:.2f}, {report.average_bits or 32:.1f} bits"
    )
print(report)
