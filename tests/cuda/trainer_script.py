"""A Trainer script, for torchrun: FOLDER STEPS AXIS. It resumes if it can, trains, evaluates and saves."""

import sys

import torch
import transformers

import gradloom
from tests.cuda.models import batch, deep
from tests.cuda.races import checking_races

folder, steps, axis = sys.argv[1], int(sys.argv[2]), sys.argv[3]
layout = gradloom.Layout(**{axis: 3 if axis == "zero" else 2})
settings = {"max_steps": steps, "save_steps": 2, "gradient_accumulation_steps": 4 // layout.data_size(2)}
args = transformers.TrainingArguments(
    folder, **settings, per_device_train_batch_size=2, bf16=True, gradient_checkpointing=True
)
rows = [{"input_ids": row, "labels": row} for row in batch()["input_ids"]] * 16
model = deep()
model.model.layers[1].mlp.requires_grad_(False)
options = {"recompute": True, "recompute_blocks": 5, "tile_tokens": 48} if axis == "zero" else {}
trainer_class = gradloom.parallel_trainer(transformers.Trainer, layout, offload_weights=True, **options)
trainer = trainer_class(model, args, train_dataset=rows)
with checking_races():
    steps = trainer.train(resume_from_checkpoint=steps > 2).global_step
    trainer.evaluate(rows[:4])
trainer.save_model()
print(f"{steps} steps in {trainer.engine.dtype} on {trainer.engine.device}")
trainer.engine.close()
torch.distributed.destroy_process_group()
