"""`gradloom plan` against the null driver's allocator, and against others' published speeds."""

import gc
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import DeepseekV3Config, GptOssConfig, PretrainedConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig

import gradloom
from benchmarks.cpu import workload_for
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.workloads import WORKLOADS, Workload
from gradloom.planner.config import PlanConfig
from gradloom.planner.plan import Shortlist, make_plan
from gradloom.planner.remedies import SEARCHED

_PLAIN = {"zero": 3, "replicas": 1, "tp": 1, "cp": 1, "ep": 1, "pp": 1, "weight_shards": 1, "recompute": "none"}
_SPLIT = {"tp": 8, "sequence_parallel": True}
_CHOSEN = dict.fromkeys(SEARCHED)

# The model, the GPUs, a rank's rows in a step, and plan's flags.
MEMORY: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "8B, zero=3": ("8b", 8, 2, {}),
    "8B, kernels": ("8b", 8, 2, {"kernels": True}),
    "8B, rowwise FP8": ("8b", 8, 2, {"fp8": "rowwise"}),
    "8B, tensorwise FP8": ("8b", 8, 2, {"fp8": "tensorwise"}),
    "1B, offloaded": ("1b", 4, 2, {"offload_optimizer": True, "recompute": "offload", "seq_len": 8192}),
    "8B at 128k, cp=8": ("8b", 8, 2, {"cp": 8, "seq_len": 1 << 17, "recompute": "full"}),
    "70B, zero=3": ("70b", 64, 2, {"recompute": "full"}),
    "70B, tp=8, pp=4": ("70b", 32, 8, {**_SPLIT, "zero": 0, "pp": 4, "pp_schedule": "1f1b"}),
    "30B mixture, ep=8": ("30b-a3b", 64, 2, {"zero": 1, "ep": 8}),
}


def _plan(model: PretrainedConfig, **flags: Any) -> Shortlist:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        usual = {"micro_batch_size": 1, "offload_optimizer": False, "sequence_parallel": False}
        return make_plan(PlanConfig(model=folder, **_PLAIN | usual | flags))


def memory(options: Options) -> Report:
    report = Report("plan-memory: plan's GiB against the real allocator's peak, compiled")
    rows = {name: row for name, row in MEMORY.items() if not options.tiny or row[3].keys() <= {"recompute"}}
    for name, (size, gpus, count, flags) in options.choose(rows).items():
        workload = replace(workload_for(size, options), count=count, micro_batch=1)
        workload = replace(workload, sequence=flags.get("seq_len", workload.sequence))
        streams = gpus // (flags.get("tp", 1) * flags.get("cp", 1) * flags.get("pp", 1))
        sizes = {"gpus": gpus, "seq_len": workload.sequence, "global_batch_size": streams * count}
        (planned,) = _plan(workload.config(), **flags | sizes).estimates
        allocated, reserved = _peaks(workload, gpus, planned.layout, flags)
        report.rows[name] = {"planned": planned.total_memory / 2**30, "allocated": allocated, "reserved": reserved}
        report.ratios[f"planned / allocated: {name}"] = report.rows[name]["planned"] / allocated
    return report


def _peaks(workload: Workload, gpus: int, layout: gradloom.Layout, flags: dict[str, Any]) -> tuple[float, float]:
    from tests.cuda import null
    from tests.cuda.neighbours import simulated_neighbours
    from tests.cuda.routing import even_routing

    gc.collect()
    torch.compiler.reset()
    with ExitStack() as stack:
        for context in (null.first_rank_of(gpus, max(1, gpus // 8)), even_routing()):
            stack.enter_context(context)
        if layout.pp > 1:
            stack.enter_context(simulated_neighbours(workload.micro_batch, workload.sequence))
        model = workload.model(torch.device("meta"))
        blank = {name: torch.zeros((), device="cuda").expand(param.shape) for name, param in model.named_parameters()}
        settings: dict[str, Any] = {"compile": True, "merge_gemms": not workload.experts}
        settings |= {name: flags[name] for name in ("fp8", "kernels", "offload_optimizer") if name in flags}
        settings["recompute"] = {"full": True, "offload": "offload"}.get(flags.get("recompute", ""), False)
        engine = gradloom.parallelize(model, layout, dtype=workload.dtype, weights=blank, **settings)
        stack.callback(engine.close)
        optimizer = engine.optimizer(torch.optim.AdamW)
        batches = [{"input_ids": ids.pin_memory()} for ids in workload.batches(torch.device("cpu"), 0)]
        for _ in range(3):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            engine.forward_backward(gradloom.causal_lm_loss, batches)
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30


def _published() -> dict[str, tuple[PretrainedConfig, float, dict[str, Any]]]:
    """Tokens per second and GPU on H100s, and the flags nearest to each run. docs/performance.md has the sources.

    Where a run's layout is not known, `plan` chooses it.
    """
    models = configs()
    titan = {"gpus": 8, "seq_len": 8192, "global_batch_size": 8, "recompute": "selective"}
    staged = {**_SPLIT, "gpus": 512, "seq_len": 8192, "global_batch_size": 256, "pp": 8, "recompute": "full"}
    staged |= {"fp8": "tensorwise", "zero": 2}
    meta = {**_SPLIT, "gpus": 16384, "pp": 16, "pp_schedule": "interleaved", "zero": 1}
    nemo = {"gpus": 8, "seq_len": 4096}
    ring = {"gpus": 64, "seq_len": 8192, "global_batch_size": 128, "cp": 2, "recompute": "full"}
    mixture = {**nemo, "global_batch_size": 512, "micro_batch_size": 4, "ep": 8}
    bridge = {**_CHOSEN, "seq_len": 8192, "global_batch_size": 128, "fp8": "tensorwise"}
    lora = {**_CHOSEN, "seq_len": 4096, "global_batch_size": 32, "lora_rank": 16}
    million = {**_CHOSEN, "gpus": 8, "seq_len": 1 << 20, "global_batch_size": 1, "cp": 8, "compile": False}
    small, large, largest = models["8B"], models["70B"], models["405B"]
    return {
        "Llama 3 8B": (small, 6150, titan),
        "Llama 3 8B, rowwise": (small, 6768, titan | {"fp8": "rowwise"}),
        "Llama 3 8B, tensorwise": (small, 7689.5, titan | {"fp8": "tensorwise"}),
        "Llama 3 8B, FP8, Megatron": (small, 14451, bridge | {"gpus": 8}),
        "Llama 3 70B, FP8, Megatron": (large, 1664, bridge | {"gpus": 64}),
        "Llama 3 70B, cp=2": (large, 866.8, ring),
        "Llama 3 405B on 512, 1F1B": (largest, 100, staged | {"pp_schedule": "1f1b"}),
        "Llama 3 405B on 512, interleaved": (largest, 128, staged | {"pp_schedule": "interleaved"}),
        "Llama 3 405B on 16,384": (largest, 0.41, meta | {"seq_len": 8192, "global_batch_size": 2048}),
        "The same at 128k": (largest, 0.38, meta | {"seq_len": 1 << 17, "global_batch_size": 128, "cp": 16}),
        "Qwen3-30B-A3B": (models["30B-A3B"], 12040, mixture),
        "Qwen3-235B, FP8": (
            models["235B-A22B"],
            1712,
            bridge | {"gpus": 256, "seq_len": 4096, "global_batch_size": 2048},
        ),
        "gpt-oss-20b": (models["gpt-oss-20b"], 13058, nemo | {"global_batch_size": 256, "micro_batch_size": 2}),
        "Qwen3-8B, a million tokens": (models["Qwen3-8B"], (1 << 20) / 380 / 8, million),
        "LoRA, Llama 3 8B": (small, 12473, lora | {"gpus": 1}),
        "LoRA, Qwen2.5 7B": (models["Qwen2.5-7B"], 14110, lora | {"gpus": 1}),
        "LoRA, Llama 3 70B": (large, 1092, lora | {"gpus": 8}),
        "LoRA, Llama 3 70B, FP8": (large, 2643, lora | {"gpus": 8, "fp8": "tensorwise"}),
    }


def configs() -> dict[str, PretrainedConfig]:
    small, large, moe = (replace(WORKLOADS[size], sequence=1 << 17) for size in ("8b", "70b", "30b-a3b"))
    qwen: dict[str, Any] = {"num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 1 << 20}
    return {
        "8B": small.config(),
        "70B": large.config(),
        "405B": replace(large, hidden=16384, ffn=53248, layers=126, heads=128).config(),
        "30B-A3B": moe.config(),
        "235B-A22B": Qwen3MoeConfig(
            **qwen, hidden_size=4096, num_hidden_layers=94, num_attention_heads=64, moe_intermediate_size=1536
        ),
        "671B": DeepseekV3Config(),
        "gpt-oss-20b": GptOssConfig(num_hidden_layers=24, num_local_experts=32),
        "Qwen3-8B": Qwen3Config(**qwen | {"num_key_value_heads": 8}, intermediate_size=12288, num_hidden_layers=36),
        "Qwen2.5-7B": Qwen2Config(
            **qwen, hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, num_attention_heads=28
        ),
    }


def speed(options: Options) -> Report:
    report = Report("plan-speed: plan's tokens/s on each H100, or its MFU, against other trainers' published figures")
    rows = list(options.choose(_published()).items())
    for name, (model, published, flags) in rows[: 2 if options.tiny else None]:
        plan = _plan(model, **flags)
        planned = plan.estimates[0]
        rate = flags["global_batch_size"] * flags["seq_len"] / flags["gpus"] / planned.step_seconds
        report.rows[name] = {"planned": rate if published > 1 else plan.mfu(planned), "published": published}
        report.ratios[f"planned / published: {name}"] = report.rows[name]["planned"] / published
    return report


def answer_time(options: Options) -> Report:
    """The first plan also imports what the probes need, so it is not timed."""
    report = Report("plan-time: seconds of one core for a plan, and its choice against the fastest of --all")
    models = configs()
    rows = {"8B on 8": 8, "70B on 64": 64, "30B-A3B on 16": 16, "235B-A22B on 256": 256, "671B on 1,024": 1024}
    rows |= {"405B on 16,384": 16384}
    _plan(workload_for("8b", replace(options, layers=2)).config(), **_CHOSEN, gpus=2)
    for name, gpus in list(options.choose(rows).items())[: 2 if options.tiny else None]:
        model = workload_for("8b", options).config() if options.tiny else models[name.split()[0]]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        start = time.process_time()
        chosen = _plan(model, **_CHOSEN, gpus=gpus).estimates[0]
        seconds = time.process_time() - start
        torch.set_num_threads(threads)
        everything = _plan(model, **_CHOSEN, gpus=gpus, all=True).estimates
        fastest = min(estimate.step_seconds for estimate in everything if estimate.fits)
        report.rows[name] = {"seconds": seconds}
        report.ratios[f"chosen / fastest: {name}"] = chosen.step_seconds / fastest
    return report
