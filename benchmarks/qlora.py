"""QLoRA: its step beside LoRA's, and its memory on the largest models."""

import gc
import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.measure import Place, on_ranks, time_steps
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import ADAMW, Trainer
from benchmarks.workloads import Workload
from gradloom.hf import shards
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import find_model
from gradloom.hf.lora import add_lora

RANK = 16
LORA, QLORA = "LoRA", "QLoRA"
_GIB = 2**30


def trainer_of(engine: gradloom.Engine) -> Trainer:
    optimizer = engine.optimizer(torch.optim.AdamW, **ADAMW)

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        result = engine.forward_backward(gradloom.causal_lm_loss, [{"input_ids": ids} for ids in batches])
        engine.clip_grad_norm_(1.0)
        engine.step(optimizer)
        engine.zero_grad()
        return result.loss

    return Trainer(step, engine.model, optimizer, engine)


def _with_lora(model: Any) -> Any:
    return add_lora(model, base="", rank=RANK, alpha=2.0 * RANK, dropout=0.0, targets=())


def lora_setup(workload: Workload, device: torch.device, **options: Any) -> Trainer:
    model = _with_lora(workload.model(device).to(workload.dtype)).to(workload.dtype)
    return trainer_of(gradloom.parallelize(model, device=device, **options))


def _at_4096_tokens(size: str, options: Options) -> Workload:
    workload = workload_for(size, options)
    return workload if options.tiny else replace(workload, sequence=4096, micro_batch=1, count=1)


def measured(options: Options) -> Report:
    report = Report("qlora: 1b on one rank, 4,096 tokens a step, uncompiled, in turns")
    setups = options.choose({LORA: lora_setup, QLORA: partial(lora_setup, quantize="nf4")})
    place = Place(device="cuda" if torch.cuda.is_available() else "cpu")
    (timings,) = on_ranks(place, time_steps, _at_4096_tokens("1b", options), setups, options.warmup, options.steps)
    for name, timing in timings.items():
        report.rows[name] = {"ms/step": 1e3 * timing.median, "first loss": timing.first_loss}
        if not timing.finite:
            report.failures[name] = "a loss or a gradient is not finite"
    report.compare("ms/step", QLORA, LORA)
    return report


def modelled(options: Options) -> Report:
    from benchmarks.modelled import model_step

    report = Report("qlora-modelled: MODELLED time and real memory, Llama 3 8B on one rank, 4,096 tokens a step")
    workload = _at_4096_tokens("8b", options)
    ways = {"uncompiled": {}} | ({} if options.tiny else {"compiled": {"compile": True}})
    for way, more in ways.items():
        rows = {f"{QLORA}, {way}": "nf4", f"{LORA}, {way}": None}
        for name, quantize in options.choose(rows).items():
            figures = model_step(partial(lora_setup, quantize=quantize, **more), workload, 1)
            report.rows[name] = {column: figures[column] for column in ("ms/step", "allocated GiB")}
        report.compare("ms/step", *rows)
    return report


# The largest models, from files that are all holes


def write_empty_source(folder: Path, config: Any) -> int:
    """Writes the model as it is published, in a sparse file. Returns the bytes of its largest stored tensor."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    infos = []
    for name, param in model.named_parameters():
        if param.ndim == 3 and config.model_type == "gpt_oss":  # Its experts are in MXFP4.
            groups = len(param), param.shape[2], param.shape[1] // 32
            infos.append(shards.TensorInfo(f"{name}_blocks", (*groups, 16), torch.uint8))
            infos.append(shards.TensorInfo(f"{name}_scales", groups, torch.uint8))
        else:
            infos.append(shards.TensorInfo(name, tuple(param.shape), torch.bfloat16))
    config.save_pretrained(folder)
    files = shards.model_files(infos, shards.parse_size("5GB"))
    for name, in_file in files.items():
        with (folder / name).open("wb") as file:
            file.write(shards.header(shards.in_file_order(in_file), {"format": "pt"}))
            file.truncate(file.tell() + sum(info.nbytes for info in in_file))
    places = {info.name: name for name, in_file in files.items() for info in in_file}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return max(info.nbytes for info in infos)


def _anonymous_bytes() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return 1024 * int(line.split()[1])


@contextmanager
def _host_growth() -> Iterator[list[int]]:
    """Samples this process's memory, without mapped files, every millisecond. Yields how far it has grown."""
    start = _anonymous_bytes()
    peak = [0]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1e-3):
            peak[0] = max(peak[0], _anonymous_bytes() - start)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def memory(options: Options) -> Report:
    from tests.cuda import null
    from tests.cuda.routing import even_routing

    report = Report(f"qlora-memory: real memory on one GPU, rank {RANK}, 2,048 tokens, recompute, uncompiled")
    llama = workload_for("70b", options).config()
    sizes = (
        {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 288, "num_local_experts": 4} if options.tiny else {}
    )
    gpt_oss = transformers.GptOssConfig(num_hidden_layers=options.layers or (2 if options.tiny else 36), **sizes)
    rows = {
        "Llama 3 70B, NF4": (llama, "nf4", True),
        "Llama 3 70B, NF4, offloaded inputs": (llama, "nf4", "offload"),
        "gpt-oss-120b, MXFP4": (gpt_oss, None, True),
    }
    for name, (config, quantize, recompute) in options.choose(rows).items():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder, null.first_rank_of(1), even_routing():
            largest = write_empty_source(Path(folder), config)
            model, stored = assemble(find_model(folder), lora=Lora(rank=RANK))
            with _host_growth() as grown:
                engine = gradloom.parallelize(
                    model, weights=stored.tensors, dtype=torch.bfloat16, quantize=quantize, recompute=recompute
                )
            trainer = trainer_of(engine)
            for _ in range(2):
                trainer.step([torch.arange(8 if options.tiny else 2048)[None].pin_memory()])
            report.rows[name] = {
                "weights GiB": engine.memory()["weights"] / _GIB,
                "allocated GiB": torch.cuda.max_memory_allocated() / _GIB,
                "reserved GiB": torch.cuda.max_memory_reserved() / _GIB,
                "host GiB": grown[0] / _GIB,
                "largest tensor GiB": largest / _GIB,
            }
            report.ratios[f"host / largest tensor: {name}"] = grown[0] / largest
            engine.close()
        del model, stored, engine, trainer
    return report
