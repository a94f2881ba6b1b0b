"""Three things to learn, on none of which the controller's bounds were chosen."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import data
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NOT_A_TARGET = -100
_STORIES = (
    "A shelf holds {} books. {} are added, {} taken. How many now?",
    "A bus has {} riders. {} get on, {} get off. How many now?",
    "We have {} coins, earn {} and spend {}. How many are left?",
)


class Lesson(NamedTuple):
    model: nn.Module
    steps: int
    learning_rate: float
    loss: Callable[[nn.Module], Tensor]  # of the model or a copy, on the next batch
    held_out: Callable[[], tuple[Tensor, Tensor]]  # the mean loss, and the share that is right


def _batches(count: int, size: int) -> Callable[[], Tensor]:
    epochs = (torch.randperm(count)[: count // size * size].split(size) for _ in itertools.count())
    return itertools.chain.from_iterable(epochs).__next__


def _graded(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return F.cross_entropy(logits.float(), labels), (logits.argmax(1) == labels).float().mean()


def _word_problems(count: int) -> list[tuple[str, str]]:
    """Each with its worked answer, and no two with the same numbers."""
    draw, problems = random.Random(0), {}
    while len(problems) < count:
        a, b, c = draw.randrange(35, 60), draw.randrange(10, 40), draw.randrange(10, 35)
        answer = f"\n{a}+{b}={a + b}, -{c}={a + b - c}."
        problems[a, b, c] = draw.choice(_STORIES).format(a, b, c), answer
    return list(problems.values())


def word_problems(device: torch.device) -> Lesson:
    """LoRA on SmolLM2-135M in bfloat16. An answer is right if its generated result is."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    # Given a slice of the tokens, a CPU would copy the head's weight for each item of the batch.
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].contiguous(),))
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    questions, answers = zip(*_word_problems(2300), strict=True)
    asked, told = (
        tokenizer(list(texts), padding=True, return_tensors="pt").to(device)
        for texts in (questions, answers)
    )
    whole = {key: torch.cat([asked[key], told[key]], 1) for key in ("input_ids", "attention_mask")}
    whole["labels"] = F.pad(told.input_ids, (1, 0), value=_NOT_A_TARGET)
    rows, tests = _batches(2000, 6), torch.arange(2000, 2300).split(100)
    length = told.input_ids.shape[1]

    def loss_on(model: nn.Module, batch: Tensor) -> Tensor:
        inputs = {key: x[batch] for key, x in whole.items()}
        return model(**inputs, logits_to_keep=length + 1, use_cache=False).loss

    def result(text: str) -> list[str]:
        return re.findall(r"=(\d+)\.", text)[:1]

    def held_out() -> tuple[Tensor, Tensor]:
        right = []
        for batch in tests:
            prompts = {key: x[batch] for key, x in asked.items()}
            written = model.generate(**prompts, max_new_tokens=length, do_sample=False)
            texts = tokenizer.batch_decode(written[:, asked.input_ids.shape[1] :])
            right += [result(a) == result(answers[n]) for a, n in zip(texts, batch, strict=True)]
        losses = [loss_on(model, batch) for batch in tests]
        return torch.stack(losses).mean(), torch.tensor(right).float().mean()

    return Lesson(model.to(device), 80, 1e-3, lambda model: loss_on(model, rows()), held_out)


def from_scratch(device: torch.device) -> Lesson:
    """A Llama of four layers learns the next byte of Python's standard library, in float32."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=4, use_cache=False, **sizes)
    model, passages = LlamaForCausalLM(config).to(device), data.standard_library(96).to(device)
    is_held_out = torch.arange(len(passages)) % 40 == 0
    train, test = passages[~is_held_out], passages[is_held_out]
    rows = _batches(len(train), 8)

    def loss(model: nn.Module) -> Tensor:
        tokens = train[rows()]
        return model(tokens, labels=tokens).loss

    def held_out() -> tuple[Tensor, Tensor]:
        logits = torch.cat([model(some[:, :-1]).logits for some in test.split(64)])
        return _graded(logits.flatten(0, 1), test[:, 1:].flatten())

    return Lesson(model, 2000, 3e-3, loss, held_out)


def encoder(device: torch.device) -> Lesson:
    """All of pretrained DINOv2-small learns Fashion-MNIST, under bfloat16 autocast."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10)
    (x, y), test = ([each.to(device) for each in data.fashion_mnist(n)] for n in (True, False))
    rows = _batches(len(x), 24)

    def logits(model: nn.Module, images: Tensor) -> Tensor:
        images = F.interpolate(images, 56, mode="bilinear").repeat(1, 3, 1, 1)
        with torch.autocast(device.type, torch.bfloat16):
            return model(images).logits.float()

    def loss(model: nn.Module) -> Tensor:
        batch = rows()
        return F.cross_entropy(logits(model, x[batch]), y[batch])

    def held_out() -> tuple[Tensor, Tensor]:
        images, labels = (each[:4000] for each in test)
        return _graded(torch.cat([logits(model, some) for some in images.split(100)]), labels)

    return Lesson(model.to(device), 200, 5e-5, loss, held_out)


LESSONS = {"word-problems": word_problems, "from-scratch": from_scratch, "encoder": encoder}
