"""Teaches actnn an operator of your own, checks its gradient, and trains a network of sines."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        actnn.save_for_backward(ctx, x, lossy=[x])  # safe, because backward is smooth in x
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = actnn.saved_tensors(ctx)
        return grad * x.cos()


class Wave(nn.Linear):
    def forward(self, x):
        return Sine.apply(super().forward(x))


model = nn.Sequential(Wave(2, 128), Wave(128, 128), Wave(128, 128), nn.Linear(128, 1)).to(device)
actnn.compress(model)


def next_loss():
    points = 4 * torch.rand(2048, 2, device=device) - 2
    return F.mse_loss(model(points), points.prod(1, keepdim=True).sin())


optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for step in range(args.steps):
    optimizer.zero_grad()
    loss = next_loss()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
print(actnn.report(model))
print(actnn.audit(model, next_loss))
