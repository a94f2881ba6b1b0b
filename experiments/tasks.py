"""Small tasks on real data: scikit-learn's digits, and the text of Python's own manual."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import data
import torch
import torch.nn.functional as F
from architectures import Built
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
        mean = sum(self._exact) / batches
        self._variance = sum((x - mean).square().sum().item() for x in self._exact) / (batches - 1)
        self._plain = self._held()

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


def _on_digits(model: nn.Module, batch: int, side: int, device: torch.device) -> Task:
    x, labels = (each.to(device) for each in digits())

    def loss(model: nn.Module, number: int) -> Tensor:
        rows = _rows(number, batch, len(x))
        images = F.interpolate(x[rows].view(-1, 1, 8, 8), side, mode="bicubic").repeat(1, 3, 1, 1)
        output = model(images)
        return F.cross_entropy(getattr(output, "logits", output), labels[rows])

    return Task(model.to(device).train(), loss)


def resnet(name: str, device: torch.device) -> Task:
    import timm

    return _on_digits(timm.create_model(name, pretrained=True, num_classes=10), 16, 96, device)


def dinov2(device: torch.device) -> Task:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10)
    return _on_digits(model, 4, 112, device)


def language_model(name: str, rank: int, device: torch.device) -> Task:
    """With a rank, only LoRA adapters train."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if rank:
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
        for key, weight in model.named_parameters():
            if "lora_B" in key:  # at zero, half of the gradients would be zero too
                nn.init.normal_(weight, std=0.002)
    passages = data.manual(name, 64).to(device)

    def loss(model: nn.Module, number: int) -> Tensor:
        tokens = passages[_rows(number, 2, len(passages))]
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return Task(model.to(device).train(), loss)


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


def on_random_data(make: Callable[[], Built], device: torch.device) -> Task:
    """An architecture of the sweep, with new features, tokens and targets in each batch."""
    with device:
        model, inputs = make()

    def loss(model: nn.Module, number: int) -> Tensor:
        torch.manual_seed(number)
        words = torch.randperm(997, device=device) + 3  # those before are special

        def redrawn(name: str, x: Tensor) -> Tensor:
            if name in ("input_ids", "labels"):
                return torch.where(x < 3, x, words[x - 3])
            is_feature = x.is_floating_point() and x.layout is torch.strided
            return torch.randn_like(x) if is_feature else x

        if isinstance(inputs, dict):
            output = model(**{name: redrawn(name, x) for name, x in inputs.items()})
        else:
            output = model(*(redrawn("", x) for x in inputs))
        output = output if isinstance(output, Tensor) else output[0]
        if output.dim() == 2:
            return F.cross_entropy(output, torch.randint_like(output[:, 0], output.shape[1]).long())
        return F.mse_loss(output, torch.randn_like(output)) if output.dim() else output

    return Task(model.train(), loss)


TASKS: dict[str, Callable[[torch.device], Task]] = {
    "resnet18": partial(resnet, "resnet18.a1_in1k"),
    "resnet50": partial(resnet, "resnet50.a1_in1k"),
    "dinov2": dinov2,
    "distilbert": distilbert,
    "distilgpt2": partial(language_model, "distilbert/distilgpt2", 0),
    "smollm2-lora": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 16),
    "graphsage": graphsage,
}
