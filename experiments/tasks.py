"""Small tasks on real data: scikit-learn's digits, and the text of Python's own manual."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from measuring import step_memory
from torch import Tensor, nn

import actnn

TRAINING_NODES = 900


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module, int], Tensor]  # of a model, on the batch with that number


def gradient(task: Task, number: int) -> Tensor:
    torch.manual_seed(number)
    task.model.zero_grad()
    task.loss(task.model, number).backward()
    return torch.cat([p.grad.flatten() for p in task.model.parameters() if p.grad is not None])


class Baseline:
    """A task's exact gradients and plain memory, taken before it is compressed."""

    def __init__(self, task: Task, device: torch.device, batches: int) -> None:
        self.task, self._device = task, device
        self._exact = [gradient(task, number) for number in range(batches)]
        distances = [(a - b).square().sum().item() for a, b in pairwise(self._exact)]
        self._variance, self._plain = sum(distances) / len(distances) / 2, self._held()

    def compare(self) -> dict[str, Any]:
        errors = [(gradient(self.task, n) - x).square().sum() for n, x in enumerate(self._exact)]
        report = actnn.report(self.task.model)
        return {
            "bits": report.average_bits,
            "held": self._plain / self._held(),
            "noise": torch.stack(errors).mean().item() / self._variance,
            "reported": report.noise,
        }

    def _held(self) -> int:
        return step_memory(partial(self.task.loss, self.task.model, 0), self._device).held


def _rows(number: int, count: int, among: int) -> Tensor:
    return torch.randperm(among, generator=torch.Generator().manual_seed(number))[:count]


def digits() -> tuple[Tensor, Tensor]:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)


def digit_graph(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each image is a node, with edges from the four most like it."""
    x, labels = digits()
    sources = torch.cdist(x, x).argsort(1)[:, 1:5]
    edges = torch.stack([sources, torch.arange(len(x))[:, None].expand_as(sources)]).flatten(1)
    return x.to(device), edges.to(device), labels.to(device)


def graphsage(device: torch.device) -> Task:
    from torch_geometric.nn import GraphSAGE

    x, edges, labels = digit_graph(device)

    def loss(model: nn.Module, number: int) -> Tensor:
        nodes = _rows(number, 128, TRAINING_NODES)
        return F.cross_entropy(model(x, edges)[nodes], labels[nodes])

    return Task(GraphSAGE(64, 128, 4, 10, dropout=0.3, norm="batch_norm").to(device), loss)


def resnet18(device: torch.device) -> Task:
    import timm

    x, labels = (each.to(device) for each in digits())

    def loss(model: nn.Module, number: int) -> Tensor:
        rows = _rows(number, 16, len(x))
        images = F.interpolate(x[rows].view(-1, 1, 8, 8), 96, mode="bicubic").repeat(1, 3, 1, 1)
        return F.cross_entropy(model(images), labels[rows])

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    return Task(model.to(device), loss)


def distilbert(device: torch.device) -> Task:
    """It guesses which quarter of the manual a passage comes from."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, text = "distilbert/distilbert-base-uncased", "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    passages = torch.tensor(ids, device=device).unfold(0, 64, 64)

    def loss(model: nn.Module, number: int) -> Tensor:
        rows = _rows(number, 4, len(passages)).to(device)
        return model(passages[rows], labels=4 * rows // len(passages)).loss

    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=4)
    return Task(model.to(device).train(), loss)


TASKS = {task.__name__: task for task in (resnet18, distilbert, graphsage)}
