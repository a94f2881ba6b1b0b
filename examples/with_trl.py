"""Fine-tunes a language model with TRL and QLoRA, on Python's own manual.

Needs trl, peft and bitsandbytes. The first run downloads the model.
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--budget", default="auto")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="trained")
args = parser.parse_args()
has_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if has_gpu else torch.float32

nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, quantization_config=nf4),
    SFTConfig(
        args.output,
        max_steps=args.steps,
        max_length=128,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        bf16=has_gpu,
    ),
    train_dataset=Dataset.from_dict({"text": [*topics.values()]}),
    peft_config=LoraConfig(r=16, target_modules="all-linear"),
)
actnn.compress(trainer.model, peak_budget=args.budget)  # it takes TRL's checkpointing over
trainer.train()
print(actnn.report(trainer.model))
