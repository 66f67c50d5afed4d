"""Steps of a small Llama under a layout, and each kernel alone, against plain PyTorch on the same device.

The steps are judged by `verify`'s reference. Here every rank has one and judges its own copy of the result, so that
each device is checked, and nodes need no shared folder. A rank goes through all steps whatever it finds, so the ranks
stay in step and the workers can be kept.
"""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradloom.attention.checks import Case
from gradloom.attention.function import check_attention
from gradloom.audit.compare.compare import NORM
from gradloom.audit.compare.findings import StepDiff
from gradloom.audit.dump.names import NameFilter
from gradloom.audit.render.text import describe_size, describe_tensor
from gradloom.audit.verify.plain import OptimizerFactory, plain_causal_lm_loss
from gradloom.audit.verify.verify import VerifySteps, engine_step, judge_step, start_reference
from gradloom.core.comparison import SMALL_MODEL
from gradloom.core.config import Layout
from gradloom.doctor.report import Answer
from gradloom.doctor.worker import Rank
from gradloom.engine.build import parallelize
from gradloom.engine.cuda_graph.graphs import WARM_UP_STEPS
from gradloom.engine.engine import Engine
from gradloom.kernels import checks
from gradloom.loss.causal_lm import causal_lm_loss
from gradloom.model.copies import deep_copy
from gradloom.model.recurrences import take_over
from gradloom.recurrent.checks import check_recurrence
from gradloom.recurrent.function import Use

_ADAMW: dict[str, Any] = {"lr": 3e-3, "weight_decay": 0.1}  # Large, so that stale weights show in bf16 too.
_MICROBATCHES = 2
_SEQUENCES = 2
_MAX_NORM = 0.5

# At the sizes of Llama 3 8B.
KERNELS: dict[str, Callable[[torch.device, torch.dtype], str | None]] = {
    "rms-norm": partial(checks.check_rms_norm, rows=4096, width=4096),
    "swiglu": partial(checks.check_swiglu, rows=2048, width=14336),
    "cross-entropy": partial(checks.check_cross_entropy, rows=256, columns=128256),
    "grouped-wgrad": partial(checks.check_grouped_wgrad, rows=4096, height=1536, width=2048),
    "adamw": partial(checks.check_adamw, sizes=(1, 4096, 4096 * 1024 + 3)),
}
# One batch for each kernel, and for each way in which a batch is fitted to it.
ATTENTION = {
    "causal": Case(),
    "left-padded": Case(padding="left"),
    "cp": Case(length=1536, queries=512),
    "packed": Case(mean_document=200, padding="left"),
    "prefixes": Case(shared_prefix=300),
    "prefixes-window": Case(shared_prefix=300, window=200),
    "prefixes-softcap": Case(shared_prefix=300, width=256, softcap=2.0),
    "window": Case(window=300),
    "masked": Case(padding="anywhere"),
    "softcap": Case(width=256, softcap=2.0, mean_document=400, padding="left"),
    "wide": Case(width=512),
    "flash4": Case(mean_document=200, flash4=True),
}
# flash-linear-attention's kernels, at the head sizes of Qwen3.5 and Granite 4.
_QWEN = "transformers.models.qwen3_5.modeling_qwen3_5"
_GRANITE = "transformers.models.granitemoehybrid.modeling_granitemoehybrid"
_HEADS = torch.bfloat16, (4, 128)
_GATES = torch.bfloat16, (4,)
_DECAYS = torch.float32, (4,)
_GROUP = torch.bfloat16, (1, 128)
RECURRENCES = {
    "convolution": Use(
        f"{_QWEN}.causal_conv1d_fn", "silu", 1, ((torch.bfloat16, (512,)),), ((torch.bfloat16, (512, 4)),)
    ),
    "delta-rule": Use(f"{_QWEN}.torch_chunk_gated_delta_rule", "", 1, (_HEADS, _HEADS, _HEADS, _DECAYS, _GATES), ()),
    "mamba2": Use(
        f"{_GRANITE}.mamba2_chunk_scan", "", 256, ((torch.bfloat16, (4, 64)), _GATES, _GROUP, _GROUP), (_DECAYS,)
    ),
}


def kernel(rank: Rank, name: str, dtype: torch.dtype) -> Answer:
    try:
        fault = KERNELS[name](rank.device, dtype)
    except ZeroDivisionError:  # AdamW's reference divides by what it reads back.
        fault = "the reference read a step count of 0 from the device, where it had put another"
    return Answer("wrong", fault) if fault else Answer("passed", "equals its PyTorch reference")


def recurrence(rank: Rank, use: Use) -> Answer:
    home = use.function.rpartition(".")[0]
    import_module(home)
    take_over(frozenset([home]))
    fault = check_recurrence(use, rank.device)
    return Answer("wrong", fault) if fault else Answer("passed", "equals the model's own function")


def attention(rank: Rank, case: Case) -> Answer:
    name, fault = check_attention(rank.device, torch.bfloat16, case)
    if not torch.ones((), device=rank.device).item():
        fault = "the device reads as zeros, so nothing was compared"
    if fault:
        return Answer("wrong", f"{name}: {fault}", {"kernel": name})
    return Answer("passed", f"{name} equals fp32 attention with a dense mask", {"kernel": name})


def small_model(device: torch.device, kind: str = "llama", **settings: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(kind, use_cache=False, **settings)
        return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


def steps(rank: Rank, layout: Layout, dtype: torch.dtype, packed: bool = False, **options: Any) -> Answer:
    ways = max(layout.tp, 2)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    settings: dict[str, Any] = {name: ways * size for name, size in sizes.items()}
    settings |= {"vocab_size": 128 * ways, "num_hidden_layers": max(3, 2 * layout.pp), "tie_word_embeddings": True}
    if layout.ep > 1:
        # In bf16 a near tie would go either way, so there each token takes all experts.
        top_k = 2 if dtype == torch.float32 else 2 * layout.ep
        settings |= {"kind": "mixtral", "num_local_experts": 2 * layout.ep, "num_experts_per_tok": top_k}
    model = small_model(rank.device, **settings)
    plain = deep_copy(model)
    forwards: list[None] = []
    model.register_forward_pre_hook(lambda *_: forwards.append(None))

    def own_batches(engine: Engine, step: int) -> list[dict[str, Tensor]]:
        share = _split(_tokens(step, engine.data_size, ways, packed), _MICROBATCHES * _SEQUENCES)[engine.data_rank]
        return _split(share, _SEQUENCES)

    config = VerifySteps(
        loss_fn=causal_lm_loss,
        plain_loss_fn=plain_causal_lm_loss,
        batches=own_batches,
        optimizers=lambda factory: [factory.optimizer(torch.optim.AdamW, [*factory.model.parameters()], **_ADAMW)],
        max_norm=_MAX_NORM,
        names=NameFilter(exclude=("*/*",)),  # That leaves the weights' gradients.
    )
    # On a GPU the schedule settles in the third step, which is also when a graph is captured.
    count = WARM_UP_STEPS + (3 if options.get("cuda_graph") else 1)
    replays = 0
    results = []
    with closing(parallelize(model, layout, dtype=dtype, device=rank.device, **options)) as engine:
        optimizers = config.optimizers(OptimizerFactory(engine))
        reference = replace(start_reference(engine, plain, config), fp32_tolerance=SMALL_MODEL.relative)
        for step in range(1, count + 1):
            forwards.clear()
            outcome = engine_step(engine, optimizers, config, step, None, rank0_only=False)
            replays += not forwards  # A replay runs no Python, but the capture before the first one does.
            # Larger micro-batches are quicker, but an FP8 tensor's scale depends on how the batch is split.
            batches = _split(_tokens(step, engine.data_size, ways, packed), 64 if engine.fp8 is None else _SEQUENCES)
            with tempfile.TemporaryDirectory(prefix="gradloom-doctor-") as folder:
                results.append(judge_step(reference, replace(outcome, batches=batches), Path(folder)))
    values = {"layout": asdict(layout), "steps": count, "replays": replays}
    # The first is the cause, and the rest may only follow from it.
    if fault := next(filter(None, map(_fault, results)), None):
        return Answer("wrong", fault, values)
    if options.get("cuda_graph") and replays < count - WARM_UP_STEPS - 1:
        return Answer("wrong", "the steps after the warm-up did not replay a graph", values)
    if options.get("compile") and not torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")():
        return Answer("wrong", "torch.compile is turned off in this environment, so nothing was compiled", values)
    worst = max(tensor.excess for result in results for tensor in result.tensors)
    axes = "replicas", "weight_shards", "tp", "cp", "ep", "pp"
    shape = "".join(f"{name}={n}, " for name in axes if (n := getattr(layout, name)) > 1)
    return Answer("passed", f"{shape}largest error {worst:.0%} of its tolerance", values | {"error": worst})


def _fault(result: StepDiff) -> str | None:
    # A device that returns only zeros agrees with itself.
    norm = next(tensor.norm_a for tensor in result.tensors if tensor.name == NORM)
    if not norm:
        return "plain PyTorch's own gradient has a norm of 0: the device computes wrongly"
    if not result.different:
        return None
    first = result.different[0]
    size = "" if first.error is None else f": {describe_size(first)}"
    return f"in step {result.step}, {describe_tensor(first)} differs from plain PyTorch's{size}"


def _tokens(step: int, data_size: int, ways: int, packed: bool) -> dict[str, Tensor]:
    """All data ranks' sequences. Each has its own number of scored tokens."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(128 * ways, (data_size * _MICROBATCHES * _SEQUENCES, 16 * ways), generator=generator)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.25, -100)}
    if packed:
        lengths = torch.randint(3, ids.shape[1], (len(ids), 1), generator=generator)
        batch["position_ids"] = torch.arange(ids.shape[1]) % lengths
    return batch


def _split(batch: Mapping[str, Tensor], size: int) -> list[dict[str, Tensor]]:
    starts = range(0, len(batch["input_ids"]), size)
    return [{name: tensor[start : start + size] for name, tensor in batch.items()} for start in starts]
