"""Is a budget kept in the scripts that people run? Each gets 1.0 and 0.7 of its checkpointed peak.

    python experiments/kept_budgets.py [scripts...] [--device cuda] [--output FILE]

The models are small, with random weights. The trainers have their default settings, and actnn is
added after they are built. A peak is the allocator's count over the worst of the steps, the first
and the measured ones among them, with the gradients in place.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import tasks
import torch
from architectures import ARCHITECTURES
from arguments import add_some_of, parser_for
from measuring import peak_during, read_results, write_results
from methods import checkpoint_blocks
from torch import nn
from tqdm import tqdm

import actnn

SHARES, STEPS, _WORDS = (1.0, 0.7), 5, 4096


def _peak_beside_gradients(model: nn.Module, step: Callable[[], object]) -> int:
    trained = [x for x in model.parameters() if x.requires_grad]
    for weight in trained:
        weight.grad = torch.zeros_like(weight)
    return peak_during(step, trained[0].device)


def own_loop(name: str, device: torch.device, budget: int | None) -> list[int]:
    """Return the peak of each step. With no budget, every block has a checkpoint."""
    model, loss = tasks.on_random_data(ARCHITECTURES[name], device)[:2]
    if budget:
        actnn.compress(model, peak_budget=budget)
    elif getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable()
    else:
        checkpoint_blocks(model)
    optimizer, peaks = torch.optim.AdamW(model.parameters(), 1e-4), []
    for step in range(STEPS if budget else 1):
        peaks.append(_peak_beside_gradients(model, lambda step=step: loss(model, step).backward()))
        optimizer.step()
    return peaks


def _text(least: int, most: int) -> str:
    words = torch.randint(3, _WORDS, (int(torch.randint(least, most, ())),))
    return "".join(f"{each} " for each in words.tolist())


def _trainer(kind: str, folder: str, device: torch.device) -> Any:
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(x): x for x in range(_WORDS)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="2", pad_token="1"
    )
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=_WORDS, num_hidden_layers=8, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    nf4 = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, **(nf4 if kind == "QLoRA" else {})
    )
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 4, "save_strategy": "no"}
    settings |= {"use_cpu": device.type == "cpu", "bf16": device.type != "cpu"}
    settings |= {"report_to": [], "disable_tqdm": True}
    if kind == "Trainer":
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, **settings),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(_text(100, 256)) for _ in range(20)],
        )
    kind, extra = kind.replace("QLoRA", "SFT"), {}
    columns = {"SFT": {"text": (100, 256)}, "GRPO": {"prompt": (100, 200)}}.get(
        kind, dict.fromkeys(("prompt", "chosen", "rejected"), (40, 80))
    )
    if kind == "GRPO":
        settings |= {"num_generations": 4, "max_completion_length": 16}
        extra = {"reward_funcs": lambda completions, **_: [float(len(x)) for x in completions]}
    rows = [{key: _text(*lengths) for key, lengths in columns.items()} for _ in range(20)]
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(folder, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
        **extra,
    )


def with_trainer(kind: str, device: torch.device, budget: int | None) -> list[int]:
    """Return the peak of each of a trainer's steps. With no budget, it has its checkpoints on."""
    from transformers import PrinterCallback

    with tempfile.TemporaryDirectory() as folder:
        trainer, peaks = _trainer(kind, folder, device), []
        trainer.remove_callback(PrinterCallback)
        if budget:
            actnn.compress(trainer.model, peak_budget=budget)
        elif kind == "Trainer":  # TRL's have them by default
            trainer.model.gradient_checkpointing_enable()
        training_step = trainer.training_step

        def measured(*arguments: Any) -> Any:
            losses: list[Any] = []
            peaks.append(
                _peak_beside_gradients(
                    trainer.model, lambda: losses.append(training_step(*arguments))
                )
            )
            return losses[0]

        trainer.training_step = measured
        trainer.train()
    return peaks


SCRIPTS = {x: partial(with_trainer, x) for x in ("Trainer", "SFT", "QLoRA", "DPO", "GRPO")}
SCRIPTS |= {
    x: partial(own_loop, x)
    for x in ("BERT", "T5", "Whisper", "Mixtral", "ResNet-18", "DeiT", "Diffusion U-Net")
}


def measure(script: str, device: torch.device) -> dict[str, Any]:
    """A share's figure is the worst peak over the budget, or None if the budget was refused."""

    def peak(budget: int | None) -> int:
        torch.manual_seed(0)
        return max(SCRIPTS[script](device, budget))

    checkpointed, ratios = peak(None), list[float | None]()
    for budget in (round(share * checkpointed) for share in SHARES):
        try:
            ratios.append(peak(budget) / budget)
        except RuntimeError as error:
            if "cannot be kept" not in str(error):
                raise
            ratios.append(None)
    return {"script": script, "checkpointed": checkpointed, "ratios": ratios}


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    yield f"| budget | {' | '.join(run['script'] for run in runs)} |"
    yield "|---" * (1 + len(runs)) + "|"
    for at, share in enumerate(SHARES):
        cells = ("refused" if (x := run["ratios"][at]) is None else f"{x:.2f}" for run in runs)
        yield f"| {share} | {' | '.join(cells)} |"


def main() -> None:
    parser = parser_for(__doc__)
    add_some_of(parser, "scripts", SCRIPTS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    runs = read_results(args.output, args.device) if args.output else []
    done = {run["script"] for run in runs}
    for script in tqdm([x for x in args.scripts if x not in done], disable=None):
        runs.append(measure(script, args.device))
        write_results(args.output, args.device, runs)
    print(*table(runs), sep="\n")


if __name__ == "__main__":
    main()
