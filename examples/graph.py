"""Trains GraphSAGE on a graph of scikit-learn's digits, each joined to the five most like it.

Needs torch_geometric and scikit-learn.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch_geometric.nn import GraphSAGE

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

x, labels = (torch.tensor(each, device=device) for each in load_digits(return_X_y=True))
x = x.float() / 16
sources = torch.cdist(x, x).argsort(1)[:, 1:6].flatten()
edges = torch.stack([sources, torch.arange(len(x), device=device).repeat_interleave(5)])
known, unknown = torch.randperm(len(x)).chunk(2)

model = GraphSAGE(64, 128, 3, 10, dropout=0.3, norm="batch_norm").to(device)
actnn.compress(model)

optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
for step in range(args.steps):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x, edges)[known], labels[known])
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
print(actnn.report(model))

with torch.no_grad():
    is_right = model.eval()(x, edges).argmax(1) == labels
print(f"accuracy on the other nodes: {is_right[unknown].float().mean():.1%}")
