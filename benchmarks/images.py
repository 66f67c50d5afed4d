"""`gradloom train` on images beside TRL's SFTTrainer under FSDP2, on two CPU ranks."""

import json
import os
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.measure import Place, on_ranks
from benchmarks.options import Options
from benchmarks.report import Report
from tests.images.models import tokenizer_of

OURS = "gradloom zero=3"
PEERS = {"TRL on FSDP2, batches of 4": 4, "TRL on FSDP2, one sample at a time": 1}
_CONVERSATIONS, _A_STEP = 32, 8
Clock = list[tuple[float, float]]
"""The wall clock and the process's CPU seconds at the end of each epoch."""


def _write(folder: Path, tiny: bool) -> None:
    """A model of SmolVLM's architecture, and conversations about JPEG files of mixed sizes."""
    width, layers, tile = (32, 2, 32) if tiny else (384, 6, 128)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    tokenizer = tokenizer_of("idefics3")
    config = transformers.Idefics3Config(
        text_config=sizes | {"num_hidden_layers": layers, "num_key_value_heads": 2, "vocab_size": 8192},
        vision_config=sizes | {"num_hidden_layers": layers * 2 // 3, "image_size": tile, "patch_size": 16},
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder / "model")
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * tile}, max_image_size={"longest_edge": tile}
    )
    processor = transformers.Idefics3Processor(images, tokenizer, (tile // 32) ** 2, tokenizer.chat_template)
    processor.save_pretrained(folder / "model")

    rng = np.random.default_rng(0)

    def text(median: int) -> dict[str, str]:
        length = min(600, max(4, round(rng.lognormal(np.log(median), 0.7)))) // (8 if tiny else 1) + 1
        return {"type": "text", "text": "".join(rng.choice(list("abcdefghij"), length))}

    records = []
    for number in range(2 * _A_STEP if tiny else _CONVERSATIONS):
        # Under FSDP2 all ranks must run the tower or none, so each conversation has an image.
        names = [f"{number}-{index}.jpg" for index in range(rng.choice([1, 1, 1, 2, 3]))]
        for name in names:
            size = [(640, 480), (480, 640), (800, 300), (320, 320), (300, 900)][rng.integers(5)]
            Image.fromarray(rng.integers(0, 256, (24, 24, 3), np.uint8)).resize(size).save(folder / name)
        question = {"role": "user", "content": [*[{"type": "image"}] * len(names), text(40)]}
        answer = {"role": "assistant", "content": [text(120)]}
        records.append({"prompt": [question], "completion": [answer], "images": names})
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))


def _now() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _by_trl(folder: Path, batch_size: int, train_towers: bool) -> Clock:
    import datasets
    import trl

    clock: Clock = []

    class AtEpochs(transformers.TrainerCallback):
        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            clock.append(_now())

    records = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    rows = [record | {"images": [str(folder / name) for name in record["images"]]} for record in records]
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")
    for tower in (model.model.vision_model, model.model.connector):
        tower.requires_grad_(train_towers)
    args = trl.SFTConfig(
        str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=_A_STEP // 2 // batch_size,
        max_length=None,
        num_train_epochs=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    with patch("trl.trainer.base_trainer.send_telemetry"):
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=processor, callbacks=[AtEpochs()])
    # By hand, because accelerate has FSDP only on accelerators.
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.vision_model.encoder.layers, *model.model.text_model.layers, model):
        fully_shard(module, mesh=mesh)
    trainer.accelerator.prepare_model = lambda model, *_, **__: model
    trainer.train()
    return clock


def _by_gradloom(folder: Path, train_towers: bool) -> tuple[Clock, float]:
    """Also returns the seconds for which the second epoch waited for data."""
    from gradloom.train.config import TrainConfig
    from gradloom.train.job import prepare_job
    from gradloom.train.loop import Loop
    from gradloom.train.resume import identify
    from gradloom.train.run import train_rank

    steps = len((folder / "data.jsonl").read_text().splitlines()) // _A_STEP
    config = TrainConfig(
        model=str(folder / "model"),
        data=(str(folder / "data.jsonl"),),
        out=str(folder / f"run-{len(list(folder.glob('run-*')))}"),
        cache_dir=str(folder / "cache"),
        device="cpu",
        nproc=2,
        zero=3,
        pack=False,  # So that both sides take as many conversations in a step, and as many steps.
        global_batch_size=_A_STEP,
        steps=2 * steps + 1,  # So that each timed step also prepares the next.
        train_towers=train_towers,
        save_interval=0,
        sample_tokens=0,
    )
    dist.barrier()
    clock: Clock = []
    waits = []

    def step(loop: Loop, inner: Any = Loop.step) -> Any:
        result = inner(loop)
        waits.append(loop.prefetcher.waited)
        if loop.position.step % steps == 0:
            clock.append(_now())
        return result

    job = prepare_job(config)
    with patch.object(Loop, "step", step):
        train_rank(job, identify(job))
    return clock, sum(waits[steps : 2 * steps])


def _time(device: torch.device, folder: Path, rows: list[str], train_towers: bool, turns: int) -> dict[str, Any]:
    """In each turn each row trains for two epochs, of which the second is timed."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update(OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    epochs: dict[str, list[tuple[float, ...]]] = {row: [] for row in rows}
    for row in rows * turns:
        waited = 0.0
        with redirect_stdout(StringIO()):
            if row == OURS:
                clock, waited = _by_gradloom(folder, train_towers)
            else:
                with patch.dict(os.environ, launched, MASTER_ADDR="127.0.0.1"):
                    clock = _by_trl(folder, PEERS[row], train_towers)
        epochs[row].append((*np.subtract(*clock[::-1]), waited))
    return {row: [statistics.median(column) for column in zip(*times, strict=True)] for row, times in epochs.items()}


def throughput(options: Options) -> Report:
    report = Report("images: an epoch of conversations with images, on 2 ranks of 1 thread on gloo, fp32, in turns")
    with tempfile.TemporaryDirectory() as name:
        _write(Path(name), options.tiny)
        for train_towers, kind in ((False, "frozen tower"), (True, "trained tower")):
            rows = [row for row in (*PEERS, OURS) if options.choose({f"{row}, {kind}": None})]
            by_rank = on_ranks(Place(ranks=2), _time, Path(name), rows, train_towers, options.rounds)
            for row in rows:
                seconds, cpu_seconds, waited = zip(*(times[row] for times in by_rank), strict=True)
                figures = {"s/epoch": max(seconds), "CPU s": sum(cpu_seconds)}
                if row == OURS:
                    figures["% waiting for data"] = 100 * max(waited) / max(seconds)
                report.rows[f"{row}, {kind}"] = figures
            for peer in PEERS:
                for column in ("s/epoch", "CPU s"):
                    report.compare(column, f"{peer}, {kind}", f"{OURS}, {kind}")
    return report
