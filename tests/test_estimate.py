"""`estimate`, held against the allocator."""

import re
from importlib.util import find_spec

import pytest
import torch
from budgets import BATCH, budgeted, deep, with_checkpoints
from small_models import Transformer, memory, whole_gradient
from test_recomputing import routed, stack
from torch import nn

import actnn
from actnn.__main__ import main


@pytest.mark.cpu
def test_an_estimate_needs_no_memory_and_leaves_no_trace(tmp_path):
    plain, batch = deep(), BATCH(0, size=32)
    with torch.device("meta"):
        hollow, tokens = Transformer(depth=8), torch.zeros(32, 64, dtype=torch.int64)
    attributes = [{*vars(module)} for module in hollow.modules()]
    found = actnn.estimate(hollow, lambda: hollow(tokens), plan_for="cpu")
    assert attributes == [{*vars(module)} for module in hollow.modules()]
    assert found.bytes_optimizer == 2 * sum(p.nbytes for p in plain.parameters())
    rivals = [memory(model, batch).peak for model in (plain, with_checkpoints(plain))]
    assert [row["peak"] for row in found.rows[:2]] == pytest.approx(rivals, rel=0.05)
    row = next(x for x in found.rows if x["method"] == "actnn, 4 bits" and x["peak"] < rivals[1])
    assert row["seconds"] < found.rows[1]["seconds"]
    model = budgeted(plain, row["peak_budget"], bits=4, adaptive=False)
    actnn.compressor_of(model).freeze()
    peaks = [memory(model, batch).peak for _ in range(2)]
    assert peaks[1] == pytest.approx(row["peak"], rel=0.05)
    again = actnn.estimate(model, lambda m: m(batch)).rows[:2]
    assert again == found.rows[:2]
    assert memory(model, batch).peak == pytest.approx(peaks[1], rel=0.02)
    if find_spec("matplotlib"):
        found.plot(tmp_path / "estimate.png")
        assert (tmp_path / "estimate.png").stat().st_size > 10_000
    with pytest.raises(ValueError, match="depend on values"):
        actnn.estimate(experts := stack(routed), lambda: experts(torch.randn(64, 32)).sum())


@pytest.mark.cpu
def test_an_estimate_knows_what_whole_and_lazy_logits_cost():
    plain, batch = Transformer(depth=1), BATCH(0)
    plain.head = nn.Linear(64, 16000)
    kept, *_, least = actnn.estimate(plain, lambda: plain(batch)).rows
    whole_gradient(plain, batch)
    assert kept["peak"] == pytest.approx(memory(plain, batch).peak, rel=0.05)
    model = budgeted(plain, least["peak_budget"], max_noise=0)
    assert (
        max(memory(model, batch).peak for _ in range(2)) < least["peak_budget"] < kept["peak"] / 3
    )


@pytest.mark.cpu
@pytest.mark.slow
def test_an_estimate_from_the_shell(tmp_path, capsys):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    main(
        [
            "estimate",
            str(tmp_path),
            "--batch",
            "4",
            "--length",
            "512",
            "--lora-rank",
            "8",
            "--memory",
            "2GiB",
        ]
    )
    assert re.search(
        r"(?s)fits.*checkpointing .*offloaded checkpoints .*exact .* 736.0 KiB of gradients",
        capsys.readouterr().out,
    )
    with pytest.raises(SystemExit):
        main(["estimate", str(tmp_path), "--batch", "0"])
    assert "at least 1" in capsys.readouterr().err
