"""Trains a small CNN on several processes, under DDP or FSDP2.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start it with torchrun, as --help shows")
device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)

blocks = [nn.Sequential(nn.Conv2d(n, 32, 3), nn.BatchNorm2d(32), nn.ReLU()) for n in (4, 32, 32)]
model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)).to(device)
actnn.compress(model)
if args.fsdp:
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
else:
    model = DistributedDataParallel(model)

torch.manual_seed(1 + dist.get_rank())  # each process has its own data
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(args.steps):
    brightest = torch.randint(4, (32,), device=device)
    images = torch.randn(32, 4, 24, 24, device=device) + F.one_hot(brightest, 4)[..., None, None]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), brightest)
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
if dist.get_rank() == 0:
    print(actnn.report(model))
dist.destroy_process_group()
