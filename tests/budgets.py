"""A model to keep within a budget, and a way to force one of the planner's choices."""

import copy
from functools import partial

import torch
from small_models import Transformer, gradients
from torch.utils.checkpoint import checkpoint

import actnn
from actnn.runtime.budget import Budget


def deep():
    """With its gradients in place, which a peak leaves out."""
    model = Transformer(depth=8)
    gradients(model, model.batch(0))
    return model


def budgeted(plain, limit, **options):
    model = copy.deepcopy(plain)
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    return actnn.compress(model, peak_budget=limit, **options)


def with_checkpoints(plain):
    model = copy.deepcopy(plain)
    model.call = partial(checkpoint, use_reentrant=False)
    gradients(model, model.batch(0))
    return model


BATCH = partial(Transformer.batch, size=16, length=64)


def force(monkeypatch, *names):
    """Make each block take the first of these ways that it has, in every step."""

    def safest(self, block, ways, position):
        return next(way for name in names for way in ways if way.name == name)

    monkeypatch.setattr(Budget, "safest", safest)
    monkeypatch.setattr(Budget, "plan_for", lambda *_: (None, None))
