"""Fine-tunes all of a language model with transformers' Trainer, on Python's own manual.

Needs transformers and accelerate. The first run downloads the model.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--budget", default="auto")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="trained")
args = parser.parse_args()

ids = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False).input_ids
passages = [{"input_ids": x, "labels": x} for x in torch.tensor(ids).unfold(0, 128, 128)]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
actnn.compress(model, peak_budget=args.budget)

settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
# The callback lets a resumed run go on bit for bit.
Trainer(model, settings, train_dataset=passages, callbacks=[actnn.ResumeCallback()]).train()
print(actnn.report(model))
