"""Fine-tunes a pretrained language model with LoRA, under a budget, on Python's own manual.

Needs transformers and peft. The first run downloads the model.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import actnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--budget", default="100MiB")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

ids = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False).input_ids
passages = torch.tensor(ids, device=device).unfold(0, 128, 128)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).to(device).train()
actnn.compress(model, peak_budget=args.budget)

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
for step in range(args.steps):
    tokens = passages[torch.randint(len(passages), (4,))]
    optimizer.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
print(actnn.report(model))
