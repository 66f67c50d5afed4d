"""A sharded training loop that goes on from its last checkpoint, also on another number of ranks.

torchrun --nproc-per-node 2 examples/train_and_resume.py runs/example
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import gradloom

STEPS, BATCH, LENGTH = 20, 8, 64
out = Path(sys.argv[1])
text = torch.tensor(list(topics["execmodel"].encode()))

config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
# On the meta device, so that no rank ever holds the whole model. Pass weights=folder to start from trained ones.
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config)
engine = gradloom.parallelize(model, gradloom.Layout(zero=3))
optimizer = engine.optimizer(torch.optim.AdamW, lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

done = 0
if checkpoints := gradloom.list_checkpoints(out / "checkpoints"):
    extra = engine.load(checkpoints[-1], optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    done = extra["step"]

for step in range(done + 1, STEPS + 1):
    # The global batch depends only on the step. Each data rank takes its slice, in micro-batches of two.
    starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    mine = text[starts + torch.arange(LENGTH)].tensor_split(engine.data_size)[engine.data_rank]
    result = engine.forward_backward(gradloom.causal_lm_loss, [{"input_ids": ids} for ids in mine.split(2)])
    norm = engine.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % 5 == 0:
        extra = {"step": step, "scheduler": scheduler.state_dict()}
        engine.save(out / "checkpoints" / f"step_{step:07}", optimizer, extra, background=True, keep=2)
        if engine.rank == 0:
            print(f"step {step}: loss {result.loss:.4f}, gradient norm {norm:.4f}")

engine.export(out / "model")
engine.close()
