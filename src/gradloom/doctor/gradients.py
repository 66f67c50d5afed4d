"""Steps of a small Llama under a layout, and each kernel alone, against plain PyTorch on the same device.

Every rank computes the whole job's step by itself and judges its own copy of the result. It goes through all steps
whatever it finds, so the ranks stay in step and the workers can be kept.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.attention.checks import Case
from gradloom.attention.function import check_attention
from gradloom.audit.verify.gemms import checked_gemms
from gradloom.audit.verify.plain import in_dtypes, plain_causal_lm_loss, plain_update
from gradloom.audit.verify.quantised import quantised
from gradloom.core import comparison
from gradloom.core.comparison import BESIDE_PLAIN_BF16, SMALL_MODEL, Difference, compare, norm_of
from gradloom.core.config import Layout
from gradloom.doctor.report import Answer
from gradloom.doctor.worker import Rank
from gradloom.engine.build import parallelize
from gradloom.engine.cuda_graph.graphs import WARM_UP_STEPS
from gradloom.engine.engine import Engine
from gradloom.kernels import checks
from gradloom.loss.causal_lm import causal_lm_loss
from gradloom.testing import plain_gradients

_ADAMW: dict[str, Any] = {"lr": 3e-3, "weight_decay": 0.1}  # Large, so that stale weights show in bf16 too.
_MICROBATCHES = 2
_ROWS = 2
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
    "window": Case(window=300),
    "masked": Case(padding="anywhere"),
    "softcap": Case(width=256, softcap=2.0, mean_document=400, padding="left"),
    "wide": Case(width=512),
    "flash4": Case(mean_document=200, flash4=True),
}


class _Error(NamedTuple):
    share: float
    """Of the tolerance."""
    text: str


def kernel(rank: Rank, name: str, dtype: torch.dtype) -> Answer:
    try:
        fault = KERNELS[name](rank.device, dtype)
    except ZeroDivisionError:  # AdamW's reference divides by what it reads back.
        fault = "the reference read a step count of 0 from the device, where it had put another"
    return Answer("wrong", fault) if fault else Answer("passed", "equals its PyTorch reference")


def attention(rank: Rank, case: Case) -> Answer:
    name, fault = check_attention(rank.device, torch.bfloat16, case)
    if not torch.ones((), device=rank.device).item():
        fault = "the device reads as zeros, so nothing was compared"
    if fault:
        return Answer("wrong", f"{name}: {fault}", {"kernel": name})
    return Answer("passed", f"{name} equals fp32 attention with a dense mask", {"kernel": name})


def llama(device: torch.device, **sizes: Any) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with device:
        return LlamaForCausalLM(LlamaConfig(use_cache=False, attn_implementation="sdpa", **sizes))


def _moe(device: torch.device, experts: int, dtype: torch.dtype, **sizes: Any) -> Any:
    from transformers import MixtralConfig, MixtralForCausalLM

    # In bf16 a near tie would go either way, so there each token takes all experts.
    routing = {"num_local_experts": experts, "num_experts_per_tok": 2 if dtype == torch.float32 else experts}
    torch.manual_seed(0)
    with device:
        return MixtralForCausalLM(MixtralConfig(use_cache=False, attn_implementation="sdpa", **routing, **sizes))


def steps(rank: Rank, layout: Layout, dtype: torch.dtype, packed: bool = False, **options: Any) -> Answer:
    ways = max(layout.tp, 2)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {name: ways * size for name, size in sizes.items()}
    build: Callable[..., Any] = partial(_moe, experts=2 * layout.ep, dtype=dtype) if layout.ep > 1 else llama
    model = build(
        rank.device, **sizes, vocab_size=128 * ways, num_hidden_layers=max(3, 2 * layout.pp), tie_word_embeddings=True
    )
    plain = copy.deepcopy(model)
    errors = []
    forwards: list[None] = []
    model.register_forward_pre_hook(lambda *_: forwards.append(None))
    # On a GPU the schedule settles in the third step, which is also when a graph is captured.
    count = WARM_UP_STEPS + (3 if options.get("cuda_graph") else 1)
    replays = 0
    with closing(parallelize(model, layout, dtype=dtype, device=rank.device, **options)) as engine:
        optimizers = engine.optimizer(torch.optim.AdamW, **_ADAMW), torch.optim.AdamW(plain.parameters(), **_ADAMW)
        if engine.fp8 is not None:
            quantised(plain, engine.fp8.sets, engine.fp8.recipe)
        for step in range(1, count + 1):
            forwards.clear()
            step_errors = _step(engine, plain, *optimizers, _tokens(step, engine.data_size, ways, packed))
            errors += [_Error(share, f"in step {step}, {text}") for share, text in step_errors]
            replays += not forwards  # A replay runs no Python, but the capture before the first one does.
    values = {"layout": asdict(layout), "steps": count, "replays": replays}
    # The first is the cause, and the rest may only follow from it.
    if wrong := next((error for error in errors if error.share > 1), None):
        return Answer("wrong", wrong.text, values)
    if options.get("cuda_graph") and replays < count - WARM_UP_STEPS - 1:
        return Answer("wrong", "the steps after the warm-up did not replay a graph", values)
    if options.get("compile") and not torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")():
        return Answer("wrong", "torch.compile is turned off in this environment, so nothing was compiled", values)
    worst = max(errors).share
    axes = "replicas", "weight_shards", "tp", "cp", "ep", "pp"
    shape = "".join(f"{name}={n}, " for name in axes if (n := getattr(layout, name)) > 1)
    return Answer("passed", f"{shape}largest error {worst:.0%} of its tolerance", values | {"error": worst})


def _tokens(step: int, data_size: int, ways: int, packed: bool) -> dict[str, Tensor]:
    """All data ranks' rows. Each has its own number of scored tokens."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(128 * ways, (data_size * _MICROBATCHES * _ROWS, 16 * ways), generator=generator)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.25, -100)}
    if packed:
        lengths = torch.randint(3, ids.shape[1], (len(ids), 1), generator=generator)
        batch["position_ids"] = torch.arange(ids.shape[1]) % lengths
    return batch


def _split(batch: Mapping[str, Tensor], rows: int, device: torch.device | None = None) -> list[dict[str, Tensor]]:
    starts = range(0, len(batch["input_ids"]), rows)
    return [{name: tensor[start : start + rows].to(device) for name, tensor in batch.items()} for start in starts]


def _step(
    engine: Engine,
    plain: nn.Module,
    optimizer: torch.optim.Optimizer,
    plain_optimizer: torch.optim.Optimizer,
    batch: Mapping[str, Tensor],
) -> list[_Error]:
    mine = _split(batch, _MICROBATCHES * _ROWS)[engine.data_rank]
    with checked_gemms(engine) as gemms:
        loss = engine.forward_backward(causal_lm_loss, _split(mine, _ROWS)).loss
    gradients = engine.full_gradients()
    norm = engine.clip_grad_norm_(_MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    weights = engine.full_state_dict()

    errors = [_Error(x.excess if x.ok else math.inf, f"{x.name} is off by {x.error:.3g} of its norm") for x in gemms]
    # A tensor's one scale depends on how the batch is split.
    rows = 64 if engine.fp8 is None else _ROWS
    errors += _judge_gradients(loss, gradients, plain, _split(batch, rows, engine.device), engine.dtype)
    name = "the gradient's norm"
    expected_norm = math.hypot(*map(norm_of, gradients.values()))
    errors += map(_error, compare({name: norm}, {name: torch.tensor(expected_norm)}, SMALL_MODEL, scale=0.0))
    # Both optimizers get the engine's gradients: Adam turns the rounding of one near zero into a full-size step.
    before = {name: param.detach().to("cpu", copy=True) for name, param in plain.named_parameters()}
    plain_update(plain, plain_optimizer, gradients, _MAX_NORM)
    for name, param in plain.named_parameters():
        label = f"the update of {name}"
        old = before[name].double()
        tolerance = comparison.update_tolerance(SMALL_MODEL.relative, param.dtype)
        ours = {label: weights[name] - old}
        expected = {label: param.detach().cpu() - old}
        errors += map(_error, compare(ours, expected, tolerance, scale=norm_of(old)))
    plain.load_state_dict(weights)
    return errors


def _judge_gradients(
    loss: Tensor, gradients: Mapping[str, Tensor], plain: nn.Module, batches: list[Any], dtype: torch.dtype
) -> Iterator[_Error]:
    """By the tolerances of `assert_gradients_equal` in fp32, and of `verify` in bf16."""

    def labelled(loss: Tensor, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # In the order in which a step computes them.
        return {"the loss": loss} | {f"the gradient of {name}": gradients[name] for name in reversed(list(gradients))}

    exact_loss, exact = plain_gradients(plain, plain_causal_lm_loss, batches)
    total_norm = math.hypot(*map(norm_of, exact.values()))
    if not 0 < total_norm < math.inf:
        yield _Error(math.inf, f"plain PyTorch's own gradient has a norm of {total_norm}: the device computes wrongly")
    ours = labelled(loss, gradients)
    expected = labelled(exact_loss, exact)
    if dtype == torch.float32:
        differences = compare(ours, expected, SMALL_MODEL, scale=total_norm)
    else:
        in_bf16 = in_dtypes(plain, dict.fromkeys(exact, dtype), dtype)
        noisy = labelled(*plain_gradients(in_bf16, plain_causal_lm_loss, batches))
        differences = compare(ours, expected, BESIDE_PLAIN_BF16, noisy=noisy)
    for difference in differences:
        yield _error(difference) if difference.name in ours else _Error(math.inf, f"{difference.name} is absent")


def _error(difference: Difference) -> _Error:
    name, error, _, allowed = difference
    # A device that returns only zeros agrees with itself, and nothing is allowed there.
    share = difference.share if allowed else math.inf
    return _Error(share, f"{name} differs from plain PyTorch's by {error:.3g}, and {allowed:.3g} is allowed")
