"""An ordinary TRL script with one more line. It runs three steps of DPO on pairs that share a long system prompt.

python examples/trl_dpo.py runs/dpo
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import gradloom

DPOTrainer = gradloom.parallel_trainer(DPOTrainer, gradloom.Layout(zero=3))

chats = [json.loads(line)["messages"] for line in Path("examples/chats.jsonl").read_text().splitlines()]
facts = sorted({answer["content"] for _, answer in chats})
system = {"role": "system", "content": "You work at a library's help desk. " + " ".join(facts)}
shrug = {"role": "assistant", "content": "I don't know."}
pairs = [{"prompt": [system, question], "chosen": [answer], "rejected": [shrug]} for question, answer in chats]

on_gpus = torch.cuda.is_available()
args = DPOConfig(
    sys.argv[1],
    per_device_train_batch_size=4,
    max_steps=3,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not on_gpus,
    bf16=on_gpus,
)
trainer = DPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", args=args, train_dataset=Dataset.from_list(pairs))
trainer.train()
trainer.save_model()
trainer.save_state()
