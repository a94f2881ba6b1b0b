"""Other people's trainers, each with the one line and no more, beside the same run without it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from checking import activation, decibels, weight
from measuring import bytes_left_by, peak_during, step_memory
from small_models import Transformer

import actnn

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::UserWarning:(?!actnn)")]
compress = partial(actnn.compress, bits=8, adaptive=False)
TOKENS = torch.randint(3, 256, (24, 64), generator=torch.Generator().manual_seed(0))
WORDS = 4096
QUIET = {
    "max_steps": 3,
    "per_device_train_batch_size": 8,
    "learning_rate": 0.1,
    "optim": "sgd",
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
    "save_steps": 3,
}


def llama(words=256, layers=4):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=words, num_hidden_layers=layers, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).train()


def lora(**options):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(
        r=8, init_lora_weights=False, **{"target_modules": "all-linear"} | options
    )


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="1")


def trainable(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).float()


def language_loss(model):
    return model(input_ids=TOKENS[:8], labels=TOKENS[:8]).loss


def names_actnn(folder):
    """Whether loading any file in it would import actnn, or meet its name."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return any(b"actnn" in path.read_bytes() for path in files)


def compare(train, loss, tmp_path, floor=30, saves=3):
    """`train(line, folder)` returns its model, and the trainable weights that it began with."""
    outcomes = []
    for name, line in (("plain", lambda model: model), ("ours", compress)):
        torch.manual_seed(0)
        model, start = train(line, tmp_path / name)
        held = step_memory(partial(loss, model.train())).held
        outcomes.append((trainable(model) - start, held))
    (exact, before), (found, after) = outcomes
    assert floor < decibels(found, exact) < 80
    assert saves * after < before
    assert not names_actnn(tmp_path / "ours")


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    """Relative, because trainers write paths into their files and this one may name actnn."""
    monkeypatch.chdir(tmp_path_factory.mktemp("run"))
    return type(tmp_path_factory.getbasetemp())(".")


def test_trainer(folder):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    def train(line, folder):
        model = line(llama())
        start, rows = trainable(model), [{"input_ids": x, "labels": x, "unused": 0} for x in TOKENS]
        arguments = transformers.TrainingArguments(folder, **QUIET)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        again = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-3")
        assert type(again) is transformers.LlamaForCausalLM
        assert torch.equal(trainable(again), trainable(model))
        return model, start

    compare(train, language_loss, folder, saves=4)


@pytest.mark.slow
def test_a_trainer_resumes_bit_for_bit_or_says_that_it_will_not(folder):
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": x, "labels": x} for x in TOKENS]

    def train(callbacks, checkpoint=None):
        model = actnn.compress(llama())
        options = QUIET | {"max_steps": 7, "save_steps": 5, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(folder / str(bool(checkpoint)), **options)
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train(
            checkpoint
        )
        return trainable(model)

    unbroken, checkpoint = train([actnn.ResumeCallback()]), "False/checkpoint-5"
    assert torch.equal(train([actnn.ResumeCallback()], checkpoint), unbroken)
    with pytest.warns(UserWarning, match="actnn.ResumeCallback"):
        assert not torch.equal(train([], checkpoint), unbroken)


@pytest.mark.parametrize("compress_first", [True, False])
@pytest.mark.slow
def test_accelerate(compress_first, folder):
    accelerate = pytest.importorskip("accelerate")

    def train(line, folder):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = line(llama()) if compress_first else llama()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        model, start = model if compress_first else line(model), trainable(model)
        accelerator.backward(language_loss(model))
        optimizer.step()
        accelerator.save_state(folder)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        return model, start

    compare(train, language_loss, folder, saves=3.5)


@pytest.mark.parametrize("compress_first", [True, False])
def test_peft(compress_first, folder):
    peft = pytest.importorskip("peft")

    def train(line, folder):
        model = peft.get_peft_model(line(llama()) if compress_first else llama(), lora())
        model, start = model if compress_first else line(model), trainable(model)
        language_loss(model).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.save_pretrained(folder)
        again = peft.PeftModel.from_pretrained(llama(), folder, is_trainable=True)
        assert torch.equal(trainable(again), trainable(model))
        if line is compress:
            names = actnn.report(model).layers
            assert any(name.endswith("layers.3.self_attn.q_proj.lora_A.default") for name in names)
        return model, start

    compare(train, language_loss, folder, saves=4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_budget_takes_over_checkpointing_says_so_once_and_gives_it_back(reentrant, recwarn):
    plain, ours = llama(), llama()
    for model in (plain, ours):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        language_loss(model).backward()
    limit = step_memory(partial(language_loss, plain)).peak
    compress(ours, peak_budget=limit)
    assert max(step_memory(partial(language_loss, ours)).peak for _ in range(3)) <= limit
    for model in (plain, ours):
        model.zero_grad()
        language_loss(model).backward()
    assert (
        30
        < decibels(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, plain)))
        < 80
    )
    assert sum("checkpointing off" in str(each.message) for each in recwarn) == 1
    assert not ours.is_gradient_checkpointing
    assert actnn.remove(ours).is_gradient_checkpointing


def test_under_a_budget_a_cache_costs_nothing_unless_it_is_read():
    plain, ours = llama(), compress(llama(), peak_budget="1GB")
    ours(TOKENS[:8]).logits.sum().backward()
    held = []
    for use_cache in (False, True):
        plain.config.use_cache = ours.config.use_cache = use_cache
        held.append(bytes_left_by(partial(ours, TOKENS[:8]), TOKENS.device)[1])
    assert held[1] < held[0] + 8 * 64 * 64 * 4
    found, expected = (
        getattr(out, "cache", None) or out.past_key_values
        for out in (ours(TOKENS[:8]), plain(TOKENS[:8]))
    )
    assert torch.equal(found.layers[3].keys, expected.layers[3].keys)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_sft_trainer_with_nf4_weights(checkpointing, folder, recwarn):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pytest.importorskip("bitsandbytes")
    import transformers

    llama().save_pretrained("base")

    def train(line, folder):
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "base", quantization_config=nf4, device_map="cpu"
        )
        options = QUIET | {"learning_rate": 3.0, "gradient_checkpointing": checkpointing}
        trainer = trl.SFTTrainer(
            line(model),
            trl.SFTConfig(folder, **options),
            train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
            processing_class=tokenizer(),
            peft_config=lora(),
        )
        start = trainable(trainer.model)
        trainer.train()
        return trainer.model, start

    # Its adapters are in bfloat16, so each step is rounded.
    compare(train, language_loss, folder, floor=20, saves=1 if checkpointing else 2.5)
    assert sum("are checkpointed" in str(each.message) for each in recwarn) == checkpointing


def with_trainer(model, folder, options):
    import transformers

    rows = [{"input_ids": x, "labels": x} for x in TOKENS]
    arguments = transformers.TrainingArguments(folder, **options)
    return transformers.Trainer(model, arguments, train_dataset=rows)


def with_sft(model, folder, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
    config = trl.SFTConfig(folder, gradient_checkpointing=False, **options)
    return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer())


def with_dpo(model, folder, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = [" ".join(map(str, x[:32])) + " " for x in TOKENS.tolist()]
    rows = {"prompt": texts[:4], "chosen": texts[4:8], "rejected": texts[8:12]}
    options |= {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
    return trl.DPOTrainer(
        model,
        llama(WORDS, 1),
        trl.DPOConfig(folder, **options),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer(),
    )


@pytest.mark.parametrize(
    ("make", "options", "has_own_head"),
    [
        (with_trainer, {}, False),
        (with_trainer, {"bf16": True, "label_smoothing_factor": 0.1}, False),  # Accelerate casts
        (with_sft, {"label_smoothing_factor": 0.1}, False),
        (with_sft, {}, True),
        (with_dpo, {}, True),
    ],
)
@pytest.mark.slow
def test_lazy_logits_in_trainers(make, options, has_own_head, folder):
    pytest.importorskip("accelerate")
    options, outcomes = QUIET | {"max_steps": 1, "save_strategy": "no"} | options, []
    for line in (lambda model: model, partial(compress, lazy_logits=True)):
        model = line(llama(WORDS, 1))
        start, trainer = trainable(model), make(model, folder, options)
        trainer.train()
        change, batch = trainable(model) - start, next(iter(trainer.get_train_dataloader()))
        peak = step_memory(partial(trainer.compute_loss, model.train(), batch)).peak
        outcomes.append((change, peak))
    (exact, before), (found, after) = outcomes
    assert 30 < decibels(found, exact) < 80
    # TRL's own head always runs, for its metrics at least, and takes 100 MB however few the rows.
    assert before - after > (0 if has_own_head else 2 * 4 * 8 * 64 * WORDS)
    assert make is not with_trainer or 2.5 * after < before
    assert "computed whole" not in str(actnn.report(model))


@pytest.mark.parametrize(("make", "compress_first"), [(with_sft, True), (with_dpo, False)])
def test_trls_own_head_is_made_to_fit(make, compress_first, folder):
    sft = pytest.importorskip("trl.trainer.sft_trainer")
    if make is with_sft and hasattr(sft, "_chunked_cross_entropy_loss"):
        pytest.skip("this older TRL's SFT head is counted, but its chunks cannot be resized")
    options, changes, limit = QUIET | {"max_steps": 2, "save_strategy": "no"}, [], 16 * 2**20
    for line in (lambda model: model, partial(actnn.compress, peak_budget=limit, max_noise=0)):
        model = line(llama(WORDS, 2)) if compress_first else llama(WORDS, 2)
        start, trainer = trainable(model), make(model, folder, dict(options))
        if not compress_first:
            line(trainer.model)
        trainer.train()
        changes.append(trainable(model) - start)
    assert decibels(*changes) > 70
    step = partial(trainer.compute_loss, model.train(), next(iter(trainer.get_train_dataloader())))
    step().backward()
    assert step_memory(step).peak <= 1.02 * limit
    assert actnn.report(model).step_peak <= 1.02 * limit


def peaks_of(trainer):
    """Train, and return the allocator's peak in each step, with the gradients in place."""
    peaks, training_step = [], trainer.training_step

    def measured(*arguments):
        losses = []
        for p in (p for p in trainer.model.parameters() if p.requires_grad):
            p.grad = torch.zeros_like(p)
        peaks.append(peak_during(lambda: losses.append(training_step(*arguments)), "cpu"))
        return losses[0]

    trainer.training_step = measured
    trainer.train()
    return peaks


def with_grpo(folder, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = {"prompt": [" ".join(map(str, x)) for x in TOKENS.tolist()]}
    options |= {"num_generations": 4, "max_completion_length": 4, "gradient_checkpointing": False}
    return trl.GRPOTrainer(
        llama(),
        lambda completion_ids, **_: [float(x[0]) for x in completion_ids],
        trl.GRPOConfig(folder, **options),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer(),
    )


def with_sentence_transformers(folder, options, loss="MultipleNegativesRankingLoss", **more):
    library, datasets = (pytest.importorskip(x) for x in ("sentence_transformers", "datasets"))
    from sentence_transformers.sentence_transformer import losses
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    torch.manual_seed(0)
    for part in (BertModel(BertConfig(vocab_size=256, num_hidden_layers=4, **sizes)), tokenizer()):
        part.save_pretrained(folder / "bert")
    model = library.SentenceTransformer(str(folder / "bert"), device="cpu")
    texts = [" ".join(map(str, x)) for x in TOKENS.tolist()]
    rows = datasets.Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
    arguments = library.SentenceTransformerTrainingArguments(str(folder), **options)
    return library.SentenceTransformerTrainer(
        model, arguments, train_dataset=rows, loss=getattr(losses, loss)(model, **more)
    )


with_cached_gradients = partial(
    with_sentence_transformers, loss="CachedMultipleNegativesRankingLoss", mini_batch_size=4
)


@pytest.mark.slow
@pytest.mark.parametrize("make", [with_grpo, with_sentence_transformers, with_cached_gradients])
def test_a_budget_holds_in_trainers_that_call_the_model_several_times(make, folder, recwarn):
    options, changes, peaks = QUIET | {"save_strategy": "no"}, [], []
    for is_ours in (False, True):
        trainer = make(folder, dict(options))
        start = trainable(trainer.model)
        if is_ours:
            actnn.compress(trainer.model, peak_budget=0.6 * max(peaks[0]), max_noise=0)
        peaks.append(peaks_of(trainer))
        changes.append(trainable(trainer.model) - start)
    assert max(peaks[1]) <= 1.02 * 0.6 * max(peaks[0])
    assert decibels(*changes) > 70
    assert not [x for x in recwarn if "peak_budget" in str(x.message)]


def test_lazy_logits_leave_generation_and_a_quantized_head_alone():
    plain, model = llama(WORDS, 1), compress(llama(WORDS, 1), lazy_logits=True)
    assert type(model(TOKENS[:8]).logits) is not torch.Tensor
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.generate(TOKENS[:8], **options).logits for m in (model, plain))
    assert {type(x) for x in found} == {torch.Tensor}
    assert all(map(torch.equal, found, expected))
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model.lm_head = bitsandbytes.nn.Linear4bit(64, WORDS, False, quant_type="nf4").to("cpu")
    assert type(model(TOKENS[:8]).logits) is torch.Tensor
    assert "no head was found" in str(actnn.report(model))


@pytest.mark.slow
def test_a_diffusers_unet_with_lora(folder):
    diffusers = pytest.importorskip("diffusers")
    noise, text = torch.randn(2, 4, 16, 16), torch.randn(2, 16, 32)

    def loss(model):
        return F.mse_loss(model(noise, 10, text).sample, noise)

    def train(line, folder):
        model = diffusers.UNet2DConditionModel(
            block_out_channels=(32, 64),
            layers_per_block=1,
            cross_attention_dim=32,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            norm_num_groups=8,
        ).requires_grad_(False)
        line(model).add_adapter(lora(target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        start = trainable(model)
        loss(model).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        model.save_lora_adapter(folder)
        return model, start

    compare(train, loss, folder, saves=4)


def test_lightning(folder):
    lightning = pytest.importorskip("lightning")

    class Lesson(lightning.LightningModule):
        """It has no forward, and its layers and its loss are called from training_step."""

        def __init__(self):
            super().__init__()
            self.save_hyperparameters()
            self.body, self.head = (
                torch.nn.Sequential(*Transformer(depth=2).blocks),
                torch.nn.Linear(64, 256),
            )
            self.embedding = torch.nn.Embedding(256, 64)

        def training_step(self, tokens):
            logits = self.head(self.body(self.embedding(tokens)))
            return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train(line, folder):
        model = line(Lesson())
        start, quiet = trainable(model), {"logger": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", default_root_dir=folder, **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(TOKENS, 8))
        again = Lesson.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        assert torch.equal(trainable(again), trainable(model))
        return model, start

    compare(train, lambda model: model.training_step(TOKENS[:8]), folder, saves=4)


class Fused(torch.autograd.Function):
    """Like Liger's and flash-attn's, it reads raw memory and overwrites what it saved."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        assert gate.data_ptr()
        return torch.from_numpy((F.silu(gate) * up).numpy())

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        up.detach().numpy()[:] = (grad * F.silu(gate)).detach().numpy()
        return grad_gate, up


def test_what_a_fused_function_keeps_is_not_also_packed():
    x, w = activation(512, 64), weight(64, 64)

    def loss():
        gate, up = x.sin() * 1, x.cos() * 1
        return Fused.apply(gate, up).sum() + F.linear(gate, w).sum()

    exact, before = torch.autograd.grad(loss(), (x, w)), step_memory(loss).held
    with actnn.Compressor(bits=2):
        found, after = torch.autograd.grad(loss(), (x, w)), step_memory(loss).held
    assert min(map(decibels, found, exact)) > 100
    assert after <= before
