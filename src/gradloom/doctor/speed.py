"""Measuring GEMMs, links and a training step. Each also checks its values: a wrong result has no speed."""

import math
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradloom.audit.verify.quantised import quantised
from gradloom.core import distributed_compat
from gradloom.core.clock import timed
from gradloom.core.comparison import SMALL_MODEL, Tolerance, compare
from gradloom.core.config import Layout
from gradloom.doctor.gradients import small_model
from gradloom.doctor.report import Answer
from gradloom.doctor.worker import Rank
from gradloom.engine.build import parallelize
from gradloom.engine.engine import Engine
from gradloom.kernels import runtime
from gradloom.model.copies import deep_copy

COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce")

# Healthy cards of one model differ by a tenth, and a core that shares its units with another by far more.
_SLOW_BELOW = {"cuda": 0.8, "cpu": 0.5}
_GEMM_ROUNDS = 5
_ROUND_SECONDS = 1.0
_WARM_UP = 3
_TIMED = 5
_ADAMW: dict[str, Any] = {"lr": 1e-4, "fused": True}
_FP8_LAYER = {"cuda": (8192, 8192), "cpu": (40, 64)}
_FP8_TOLERANCE = Tolerance(8e-3)  # Rounding to FP8 moves a result by 4e-2.
_MODELS: dict[str, dict[str, Any]] = {
    "cuda": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16},
    "cpu": {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2, "num_attention_heads": 4},
}
# The vocabulary, and the micro-batches, rows and tokens of a rank's step.
_BATCHES = {"cuda": (32768, (2, 4, 1024)), "cpu": (1024, (2, 2, 64))}


def _dtype(rank: Rank) -> tuple[str, torch.dtype]:
    """The dtype that training would use, and its name."""
    has_bf16 = rank.device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    return ("bf16", torch.bfloat16) if all(rank.gather(has_bf16)) else ("fp32", torch.float32)


def _seconds(rank: Rank, work: Callable[[], object], repeats: int = 1) -> float:
    def repeated() -> None:
        for _ in range(repeats):
            work()

    return max(timed(rank.device, repeated).seconds, 1e-9) / repeats


def _together(rank: Rank, work: Callable[[], object], repeats: int = 1) -> float:
    """The slowest rank's time, from a common start."""
    rank.gather(None)
    return max(rank.gather(_seconds(rank, work, repeats)))


def _fault(pairs: dict[str, tuple[Tensor, Tensor]], tolerance: Tolerance) -> str | None:
    """Compares results with their references on the host, since a broken device would get the distance wrong too."""
    ours = {name: result.cpu() for name, (result, _) in pairs.items()}
    references = {name: reference.cpu() for name, (_, reference) in pairs.items()}
    for difference in compare(ours, references, tolerance):
        if not difference.ok or not difference.norm:
            return f"{difference.name} is off by {difference.error:.2g}, of a norm of {difference.norm:.2g}"
    return None


def slow_ranks(rates: Sequence[float], below: float) -> list[int]:
    """Against the upper quartile, which is a healthy rank even when one node of two is slow."""
    healthy = sorted(rates)[3 * len(rates) // 4]
    return [rank for rank, rate in enumerate(rates) if rate < below * healthy]


def gemm(rank: Rank) -> Answer:
    """All ranks at once, as in training. A rank is only called slow if it is so in each of several rounds."""
    label, dtype = _dtype(rank)
    on_gpu = rank.device.type == "cuda"
    size, repeats = (4096, 20) if on_gpu else (384, 1)
    a, b = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    product = torch.empty_like(a, device=rank.device)
    work = partial(torch.mm, a.to(rank.device), b.to(rank.device), out=product)
    work()
    best = 0.0
    for _ in range(_GEMM_ROUNDS):
        rank.gather(None)
        end = time.monotonic() + _ROUND_SECONDS
        samples = [_seconds(rank, work, repeats)]
        while time.monotonic() < end:
            samples.append(_seconds(rank, work, repeats))
        # A hot GPU slows down only after a burst. On a CPU, other processes disturb all but the fastest samples.
        best = max(best, 2 * size**3 / (statistics.median(samples) if on_gpu else min(samples)) / 1e12)
        rates = rank.gather(best)
        if not (slow := slow_ranks(rates, _SLOW_BELOW[rank.device.type])):
            break
    values = {"dtype": label, "size": size, "tflops": rates, "slow_ranks": slow}
    rounding = Tolerance(max(2 * torch.finfo(dtype).eps, SMALL_MODEL.relative))
    if fault := _fault({f"a {label} product": (product[::64], a[::64].double() @ b.double())}, rounding):
        return Answer("wrong", fault, values)
    detail = f"{label}, {min(rates):.3g} to {max(rates):.3g} TFLOP/s"
    if rank.index in slow:
        return Answer("wrong", f"slow, on {socket.gethostname()} (all ranks: {detail})", values)
    return Answer("passed", detail, values)


def fp8_gemm(rank: Rank, recipe: str) -> Answer:
    """A wide layer's forward and backward, with its casts, compiled if the machine can."""
    tokens, width = _FP8_LAYER[rank.device.type]
    seconds = {}
    on_gpu = rank.device.type == "cuda"
    compiled = on_gpu and runtime.unavailable(rank.device) is None
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(width, width, bias=False)).to(rank.device, torch.bfloat16)
    x, dy = torch.randn(2, tokens, width, device=rank.device, dtype=torch.bfloat16)
    recorded: list[Tensor] = []
    sides: dict[str, Any] = {"bf16": {}, "fp8": {"fp8": recipe, "fp8_include": "0"}}
    for name, options in sides.items():
        model = deep_copy(plain)
        with closing(parallelize(model, Layout(zero=0), device=rank.device, compile=compiled, **options)) as engine:

            def passes(count: int, engine: Engine = engine) -> None:
                engine.forward_backward(partial(_layer_loss, dy, recorded), [x] * count, last=False)

            passes(_WARM_UP)
            seconds[name] = statistics.median(_together(rank, partial(passes, 8)) for _ in range(_TIMED))
            engine.zero_grad()
    expected: list[Tensor] = []
    _layer_loss(dy, expected, quantised(plain, [["0"]], recipe).float(), x.float()).backward()
    pairs = zip(recorded, expected, strict=True)
    if fault := _fault(dict(zip(("forward", "dgrad"), pairs, strict=True)), _FP8_TOLERANCE):
        return Answer("wrong", fault)
    ratio = seconds["bf16"] / seconds["fp8"]
    detail = f"{ratio:.2f} times bf16's speed, for {tokens:,} tokens through {width:,} x {width:,} and back"
    return Answer("passed", detail, {"seconds": seconds, "compiled": compiled})


def _layer_loss(dy: Tensor, recorded: list[Tensor], model: nn.Module, x: Tensor) -> Tensor:
    """Leaves in `recorded` the output, and later the input's gradient. The loss costs next to nothing."""
    x = x.detach().requires_grad_()
    x.register_hook(recorded.append)
    y = model(x)
    recorded[:] = [y.detach()]
    y.register_hook(lambda grad: dy.to(grad.dtype))
    return y.flatten()[0]


def link(rank: Rank, kind: str) -> Answer:
    """Bus bandwidth as nccl-tests defines it, which can be held against a link's own rate at any number of ranks."""
    size = rank.size
    mib, repeats = (256, 4) if rank.device.type == "cuda" else (16, 1)
    # Small whole numbers, whose sums are exact in any order.
    shares = torch.arange(1.0, size + 1, device=rank.device)[:, None] % 61
    pattern = torch.arange((mib << 18) // size, device=rank.device) % 7 + 1
    full = (shares + rank.index % 61 * pattern).flatten()
    shard = shares[rank.index] * pattern
    total = sum(index % 61 for index in range(size)) * pattern
    work: Callable[[], object]
    if kind == "all-gather":
        work = partial(distributed_compat.all_gather_single, full, shard, dist.group.WORLD)
        output = full
        expected = shares * pattern
    elif kind == "reduce-scatter":
        work = partial(distributed_compat.reduce_scatter_single, shard, full, dist.group.WORLD)
        output = shard
        expected = size * shares[rank.index] + total
    else:
        work = partial(dist.all_reduce, full)
        output = full
        expected = size * shares + total
    work()
    right = torch.equal(output, expected.flatten())
    seconds = statistics.median(_together(rank, work, repeats) for _ in range(_TIMED))
    rate = full.nbytes / seconds * (size - 1) / size * (2 if kind == "all-reduce" else 1) / 1e9
    if not right:
        return Answer("wrong", "it delivered wrong values")
    values = {"bytes": full.nbytes, "bus_gb_per_second": rate}
    return Answer("passed", f"{rate:.3g} GB/s of bus bandwidth, on {mib} MiB", values)


def step(rank: Rank) -> Answer:
    """Times `zero=3` beside FSDP2, uncompiled, with the same model, tokens, loss, precision, clipping and optimizer."""
    label, dtype = _dtype(rank)
    vocabulary, shape = _BATCHES[rank.device.type]
    build = partial(small_model, rank.device, vocab_size=vocabulary, **_MODELS[rank.device.type])
    generator = torch.Generator().manual_seed(rank.index)
    batches = list(torch.randint(vocabulary, shape, generator=generator).to(rank.device))
    times: dict[str, list[float]] = {"gradloom": [], "fsdp2": []}
    with closing(parallelize(build(), Layout(zero=3), dtype=dtype, device=rank.device)) as engine:
        sides = {"gradloom": _our_step(engine, batches), "fsdp2": _fsdp2_step(build(), dtype, batches)}
        for _ in range(_WARM_UP + _TIMED):
            for name, side in sides.items():  # In turn, so that noise falls on both.
                times[name].append(_together(rank, side))
        ours, theirs = (statistics.fmean(rank.gather(float(side()))) for side in sides.values())
    if not (ours > 0 and math.isclose(ours, theirs, rel_tol=1e-4 if dtype == torch.float32 else 1e-2)):
        return Answer("wrong", f"after {_WARM_UP + _TIMED} steps the loss is {ours:.6g}, and FSDP2's is {theirs:.6g}")
    rates = {name: rank.size * math.prod(shape) / statistics.median(t[_WARM_UP:]) for name, t in times.items()}
    ratio = rates["gradloom"] / rates["fsdp2"]
    detail = f"{label}, zero=3: {rates['gradloom']:,.0f} tokens/s, {ratio:.2f} times FSDP2's {rates['fsdp2']:,.0f}"
    return Answer("passed", detail, {"dtype": label, "tokens_per_second": rates})


def _loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids).loss


def _our_step(engine: Engine, batches: list[Tensor]) -> Callable[[], Tensor]:
    optimizer = engine.optimizer(torch.optim.AdamW, **_ADAMW)

    def run() -> Tensor:
        loss = engine.forward_backward(_loss, batches).loss
        engine.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return run


def _fsdp2_step(model: Any, dtype: torch.dtype, batches: list[Tensor]) -> Callable[[], Tensor]:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, batches[0].device.type)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), **_ADAMW)

    def run() -> Tensor:
        total = batches[0].new_zeros((), dtype=torch.float32)
        for ids in batches:
            share = _loss(model, ids) / len(batches)
            share.backward()
            total += share.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return run
