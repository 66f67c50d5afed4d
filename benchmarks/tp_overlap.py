"""How much of tensor parallelism's communication the overlap switches hide.

python -m benchmarks.tp_overlap                              # one process, over a SIMULATED link
torchrun --nproc-per-node 8 -m benchmarks.tp_overlap         # real ranks, beside PyTorch's tensor parallelism
python -m benchmarks.tp_overlap --kernel                     # one GPU: the atomic GEMM against cuBLAS
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn

import gradloom
from gradloom.comm.group import Group
from gradloom.kernels import atomic_gemm

PLAN = {"mlp.up": "colwise", "mlp.down": "rowwise"}
FREE, NONE, DEFAULT = "transfers skipped", "no overlap", "Overlap()"

Step = Callable[[], object]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Times a training step of MLP blocks under sequence parallelism, with each overlap switch."""

    tp: int = 8
    """The ranks that the simulated link joins. Under torchrun, all ranks are used."""
    tokens: int | None = None
    """Default: 16,384 on GPUs, 4,096 on a CPU."""
    hidden: int | None = None
    """Default: 4,096 on GPUs, 256 on a CPU."""
    inner: int | None = None
    """The MLP's width. Default: 14,336 on GPUs, 8,192 on a CPU."""
    blocks: int = 2
    rounds: int = 9
    """The setups take turns, one step a round, and the median counts."""
    kernel: bool = False
    """Time the atomic GEMM alone, with all chunks present."""


class MLP(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(hidden, inner, bias=False), nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu())


class Block(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(hidden), MLP(hidden, inner)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x))


@contextmanager
def simulated_link(seconds_per_byte: float) -> Iterator[None]:
    """Nothing moves. The layers' transfers queue on one wire, and waiting for one sleeps until it would have ended."""
    real, free_at = Group._start, 0.0

    def start(group: Group, key: int, kind: str, tag: str, nbytes: int, args: tuple[Any, ...]) -> Callable[[], None]:
        nonlocal free_at
        if kind not in ("send_recv", "all_gather", "reduce_scatter") or group.name != "tp":
            return real(group, key, kind, tag, nbytes, args)
        # Zeros, because stale memory may hold denormal numbers, which slow a GEMM down.
        (args[1][0][0] if kind == "send_recv" else args[0]).zero_()
        sent = nbytes if kind == "send_recv" else nbytes * (group.size - 1) / group.size
        free_at = ends = max(free_at, time.perf_counter()) + sent * seconds_per_byte * (".mlp." in tag)

        def wait() -> None:
            if (left := ends - time.perf_counter()) > 0:
                time.sleep(left)

        return wait

    with patch.object(Group, "_start", start):
        yield


def seconds(step: Step, device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    if dist.is_initialized():
        dist.barrier()
    synchronize()
    started = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - started


def medians(steps: dict[str, Step], rounds: int, device: torch.device) -> dict[str, float]:
    times = [{name: seconds(step, device) for name, step in steps.items()} for _ in range(rounds + 2)]
    return {name: statistics.median(found[name] for found in times[2:]) for name in steps}


def ours(model: nn.Module, x: Tensor, overlap: gradloom.Overlap | None, link: Callable[[], Any]) -> Step:
    layout = gradloom.Layout(tp=dist.get_world_size(), sequence_parallel=True)
    engine = gradloom.parallelize(model, layout, tp_plan=PLAN, tp_overlap=overlap, dtype=x.dtype, device=x.device)

    def step() -> None:
        with link():
            engine.forward_backward(lambda model, x: model(x).mean(), [x])
        model.zero_grad()

    return step


def pytorch(model: nn.Module, x: Tensor) -> Step:
    """Its input and output stay split, and the norms' gradients are left unreduced, both in its favour."""
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh(x.device.type, (dist.get_world_size(),))
    for block in model.to(x).children():
        plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
        parallelize_module(block.get_submodule("mlp"), mesh, plan)
    part = x[0].chunk(mesh.size())[dist.get_rank()]
    return lambda: (model(part).mean().backward(), model.zero_grad())


def start_ranks(options: Options, real: bool) -> torch.device:
    if not real:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.set_num_threads(1)
        dist.init_process_group("fake", rank=0, world_size=options.tp, store=FakeStore())
    elif torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl")
        return torch.device("cuda", torch.cuda.current_device())
    else:
        dist.init_process_group("gloo")
    return torch.device("cpu")


def overlap(options: Options) -> None:
    real = int(os.environ.get("WORLD_SIZE", "1")) > 1
    device = start_ranks(options, real)
    gpu, tp = device.type == "cuda", dist.get_world_size()
    given, defaults = (
        (options.tokens, options.hidden, options.inner),
        (16384, 4096, 14336) if gpu else (4096, 256, 8192),
    )
    tokens, hidden, inner = (size or default for size, default in zip(given, defaults, strict=True))
    torch.manual_seed(0)
    x = torch.randn(1, tokens, hidden, device=device, dtype=torch.bfloat16 if gpu else torch.float32)

    def model() -> nn.Module:
        return nn.Sequential(*(Block(hidden, inner) for _ in range(options.blocks)))

    link: Callable[[], Any] = nullcontext
    title = f"{tp} ranks on {torch.cuda.get_device_name() if gpu else 'CPUs'}"
    if not real:
        weight, out = x.new_ones(hidden, inner // tp), x.new_empty(tokens, inner // tp)
        gemm = medians({"": lambda: torch.mm(x[0], weight, out=out)}, 15, device)[""]
        link = partial(simulated_link, gemm / (x.nbytes * (tp - 1) / tp))
        title = f"SIMULATED link, rank 0 of {tp} on a CPU: a transfer takes as long as its GEMM, {1e3 * gemm:.1f} ms"
    off = {field.name: False for field in fields(gradloom.Overlap)}
    settings = {name: gradloom.Overlap(**{**off, name: True}) for name in off if gpu or "atomic" not in name}
    settings[DEFAULT] = gradloom.Overlap()
    if gpu:
        settings["Overlap(), atomic"] = gradloom.Overlap(atomic_gemm_ag=True, atomic_gemm_rs=True)
    steps = {FREE: ours(model(), x, None, partial(simulated_link, 0.0)), NONE: ours(model(), x, None, link)}
    steps |= {name: ours(model(), x, setting, link) for name, setting in settings.items()}
    if real:
        steps["PyTorch's tensor parallelism"] = pytorch(model(), x)
    found = medians(steps, options.rounds, device)
    if dist.get_rank() == 0:
        print(f"{title}\n{options.blocks} blocks, {tokens} tokens, hidden {hidden}, MLP {inner}")
        print(f"{'':30}{'ms/step':>10}{'hidden':>9}")
        for name, taken in found.items():
            print(f"{name:30}{1e3 * taken:10.1f}{(found[NONE] - taken) / (found[NONE] - found[FREE]):9.0%}")
        print(f"Hidden: the share of the time between '{NONE}' and '{FREE}'.")
    dist.destroy_process_group()


def kernel(options: Options) -> None:
    """The GEMMs of the `1b` workload's blocks on one of `tp` ranks."""
    device, tp, tokens = torch.device("cuda"), options.tp, options.tokens or 8192
    if reason := atomic_gemm.unavailable(device if torch.cuda.is_available() else torch.device("cpu")):
        raise SystemExit(f"The atomic GEMM can't run here: {reason}.")
    shapes = {
        "q, k, v": (2048, [2048 // tp, max(512 // tp, 64), max(512 // tp, 64)], True),
        "o": (2048 // tp, [2048], False),
        "gate, up": (2048, [8192 // tp] * 2, True),
        "down": (8192 // tp, [2048], False),
    }
    print(f"{torch.cuda.get_device_name()}, bf16, {tokens} tokens, tp={tp}.")
    for name, (depth, widths, waits) in shapes.items():
        x = torch.randn(tokens, depth, device=device, dtype=torch.bfloat16)
        matrices = [x.new_empty(width, depth).normal_().t() for width in widths]
        outs = [x.new_empty(tokens, width) for width in widths]
        counters = torch.ones(tp, dtype=torch.int32, device=device)
        chunks = atomic_gemm.Chunks(
            counters=counters, failed=counters.new_zeros(1), rows=-(-tokens // tp), first=0, step=1, spins=1000
        )
        cublas = [partial(torch.mm, x, matrix, out=out) for matrix, out in zip(matrices, outs, strict=True)]
        atomic = [partial(atomic_gemm.matmul, x, matrices, outs, chunks, waits=waits)]
        found = medians({"cuBLAS": replayed(cublas), "atomic": replayed(atomic)}, options.rounds, device)
        print(f"{name:10}{found['cuBLAS'] / found['atomic']:6.0%} of cuBLAS")


def replayed(calls: list[Any], times: int = 50) -> Step:
    """Many launches as one CUDA graph, so that Python's share of each is not timed."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls * times:
            call()
    return graph.replay


if __name__ == "__main__":
    chosen = tyro.cli(Options)
    (kernel if chosen.kernel else overlap)(chosen)
