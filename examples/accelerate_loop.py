"""An accelerate script, with one line added.

torchrun --nproc-per-node 2 examples/accelerate_loop.py
"""

import torch
import transformers
from accelerate import Accelerator

import gradloom

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
counting = (torch.randint(32, (160, 1)) + torch.arange(12)) % 32
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

engine = gradloom.parallelize(model, gradloom.Layout(zero=3))
loader = torch.utils.data.DataLoader(counting, 2)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

for ids in loader:
    with accelerator.accumulate(model):
        loss = model(ids, labels=ids).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}")
engine.close()
