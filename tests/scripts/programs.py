"""Training scripts that save and resume in their libraries' own ways. `one_line(model)` is all that gradloom adds.

Each trains up to step `last`, from the checkpoint in `folder` if there is one, and returns the weights that it saved.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

from tests.tiny import text, tiny

ADAMW = {"lr": 0.05, "eps": 0.05}


def _loss(model, *seeds):
    ids = text(hash((dist.get_rank(), *seeds)) % 1000)["input_ids"]
    return model(ids, labels=ids).loss


def nanogpt(folder, last, one_line):
    model = tiny("gpt2")
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    first = 0
    if (folder / "ckpt.pt").exists():
        checkpoint = torch.load(folder / "ckpt.pt")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first = checkpoint["iter_num"]
    one_line(model)
    model = DistributedDataParallel(model)
    for step in range(first, last):
        for micro_step in range(2):
            model.require_backward_grad_sync = micro_step == 1
            (_loss(model, step, micro_step) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if dist.get_rank() == 0:
            checkpoint = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": step + 1}
            torch.save(checkpoint, folder / "ckpt.pt")
    dist.barrier()
    return torch.load(folder / "ckpt.pt")["model"]


def accelerate_state(folder, last, one_line):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = tiny(tie_word_embeddings=True)
    one_line(model)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))
    if resumes := (folder / "state").exists():
        accelerator.load_state(folder / "state")
    for step in range(last if resumes else 0, 2 * last):
        with accelerator.accumulate(model):
            accelerator.backward(_loss(model, step))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder / "state")
    accelerator.wait_for_everyone()
    return load_file(folder / "state" / "model.safetensors")


def diffusers_ema(folder, last, one_line):
    from accelerate import Accelerator
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)

    def save_hook(models, weights, output_dir):
        if accelerator.is_main_process:
            ema.save_pretrained(os.path.join(output_dir, "unet_ema"))
            models[0].save_pretrained(os.path.join(output_dir, "unet"))
            weights.pop()

    def load_hook(models, input_dir):
        ema.load_state_dict(EMAModel.from_pretrained(os.path.join(input_dir, "unet_ema"), UNet2DModel).state_dict())
        models.pop().load_state_dict(UNet2DModel.from_pretrained(input_dir, subfolder="unet").state_dict())

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    one_line(unet)
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), **ADAMW))
    if resumes := (folder / "state").exists():
        accelerator.load_state(folder / "state")
    for step in range(last // 2 if resumes else 0, last):
        noise = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(2 * step + accelerator.process_index))
        accelerator.backward(F.mse_loss(unet(noise, step).sample, noise))
        optimizer.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
    if accelerator.is_main_process:
        accelerator.save_state(folder / "state")
        unet = accelerator.unwrap_model(unet)
        ema.copy_to(unet.parameters())
        unet.save_pretrained(folder / "final")
    accelerator.wait_for_everyone()
    return load_file(folder / "final" / "diffusion_pytorch_model.safetensors")


def lightning_fit(folder, last, one_line):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny()

        def configure_model(self):
            one_line(self)

        def training_step(self, batch, index):
            return _loss(self.model, self.global_step, index)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), **ADAMW)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp",
        max_epochs=last,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=False,
        enable_progress_bar=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "last", enable_version_counter=False)],
    )
    checkpoint = folder / "last.ckpt"
    trainer.fit(Module(), torch.utils.data.DataLoader(range(4)), ckpt_path=checkpoint if checkpoint.exists() else None)
    return torch.load(checkpoint)["state_dict"]


def sentence_transformers_trainer(folder, last, one_line):
    """Here the one line is given the trainer's class."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from tests.hf.trainers import tokenizer

    if dist.get_rank() == 0:
        tiny().model.save_pretrained(folder / "start")
        tokenizer().save_pretrained(folder / "start")
    dist.barrier()
    model = st.SentenceTransformer(str(folder / "start"), device="cpu")
    pairs = Dataset.from_list([{"anchor": f"w{i} w{i + 1}", "positive": f"w{i + 2} w{i + 3}"} for i in range(16)])
    settings = {"learning_rate": 0.05, "adam_epsilon": 0.05, "lr_scheduler_type": "constant", "save_steps": 2}
    args = st.SentenceTransformerTrainingArguments(
        str(folder), use_cpu=True, max_steps=last, per_device_train_batch_size=2, report_to=[], **settings
    )
    trainer = one_line(st.SentenceTransformerTrainer)(model, args, pairs, loss=MultipleNegativesRankingLoss(model))
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    dist.barrier()
    return load_file(folder / f"checkpoint-{last}" / "model.safetensors")
