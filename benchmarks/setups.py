"""Each way to train, set up as someone who knows it well would. A setup returns a `Trainer`."""

import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, repeat
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gradloom
from benchmarks.packing import model_arguments
from benchmarks.workloads import Workload

ADAMW = {"lr": 3e-4, "fused": True}


@dataclass(frozen=True)
class Trainer:
    step: Callable[[list[Tensor]], Tensor]
    """Trains on a step's micro-batches, and returns this rank's or the global mean loss."""
    model: nn.Module
    optimizer: torch.optim.Optimizer
    engine: Any = None


def cross_entropy(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def plain_loss(model: nn.Module, ids: Tensor, score: Callable[..., Tensor] = cross_entropy, **packing: Any) -> Tensor:
    labels = ids.masked_fill(packing["position_ids"] == 0, -100) if packing else ids
    return score(model(input_ids=ids, **packing).logits, labels)


def _packed(loss: Callable[..., Tensor], arguments: Iterator[dict[str, Any]], model: nn.Module, ids: Tensor) -> Tensor:
    return loss(model, ids, **next(arguments))


def ours(
    workload: Workload,
    device: torch.device,
    layout: dict[str, int],
    fused_loss: bool = True,
    muon: bool = False,
    **options: Any,
) -> Trainer:
    if device.type != "cuda":
        options |= {"cuda_graph": False, "kernels": False}
    model = workload.model(device)
    engine = gradloom.parallelize(model, gradloom.Layout(**layout), dtype=workload.dtype, device=device, **options)
    matrices, rest = gradloom.matrix_groups(model) if muon else ([], None)
    optimizer = engine.optimizer(torch.optim.AdamW, rest, **ADAMW)
    more = [engine.optimizer(torch.optim.Muon, matrices)] if muon else []
    packing = [{"position_ids": x} for x in workload.positions()] if workload.document else repeat({})

    def step(batches: list[Tensor]) -> Tensor:
        if fused_loss:
            microbatches = [{"input_ids": ids, **extra} for ids, extra in zip(batches, packing, strict=False)]
            result = engine.forward_backward(gradloom.causal_lm_loss, microbatches)
        else:
            result = engine.forward_backward(plain_loss, batches)
        engine.clip_grad_norm_(1.0)
        engine.step(optimizer, *more)
        engine.zero_grad()
        return result.loss

    return Trainer(step, model, optimizer, engine)


def plain_loop(workload: Workload, device: torch.device, layout: dict[str, int]) -> Trainer:
    """`ours`, in the loop that DDP has."""
    model = workload.model(device)
    engine = gradloom.parallelize(model, gradloom.Layout(**layout), dtype=workload.dtype, device=device)

    def loss(ids: Tensor) -> Tensor:
        total, count, _ = gradloom.causal_lm_loss(model, {"input_ids": ids})
        return total / count

    loop = _loop(model, loss, device, around=lambda last: nullcontext() if last else engine.no_sync())
    return Trainer(loop.step, model, loop.optimizer, engine)


def single(
    workload: Workload, device: torch.device, compile: bool | str = False, graph: bool = False, seed: int = 0
) -> Trainer:
    """Plain PyTorch in one process, with autocast for bf16. `compile` may name a mode for the whole model."""
    model = workload.model(device, "unmasked_sdpa", seed)
    mixed = workload.dtype != torch.float32
    whole = isinstance(compile, str)
    loss_fn = torch.compile(plain_loss, mode=compile) if whole else _loss(model, compile)

    def loss(ids: Tensor) -> Tensor:
        if whole:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device.type, workload.dtype, cache_enabled=not graph) if mixed else nullcontext():
            return loss_fn(model, ids)

    if whole:
        # Gradients accumulate, so they must not be the graph's own outputs, which each replay overwrites.
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
    return _loop(model, loss, device, graph=graph, keep_gradients=whole)


def ddp(workload: Workload, device: torch.device) -> Trainer:
    wrap = nn.parallel.DistributedDataParallel
    renamed = "forward_sync_buffers" in inspect.signature(wrap).parameters
    buffers = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    model = wrap(workload.model(device), gradient_as_bucket_view=True, **buffers)
    return _loop(
        model,
        lambda ids: plain_loss(model, ids),
        device,
        around=lambda last: nullcontext() if last else model.no_sync(),
    )


def fsdp2(
    workload: Workload,
    device: torch.device,
    compile: bool = False,
    graph: bool = False,
    liger: bool = False,
    reduce_once: bool = False,
    fp8: str | None = None,
    attention: str = "unmasked_sdpa",
) -> Trainer:
    """`reduce_once` keeps whole gradients between micro-batches, which trades ZeRO-3's memory for less traffic. `fp8`
    names a recipe of torchao's. A packed workload needs an `attention` of `packing.py`."""
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = workload.model(device, attention)
    after_step = _with_torchao(model, fp8) if fp8 else None
    loss_fn = (lambda model, ids: model(input_ids=ids, labels=ids).loss) if liger else _loss(model, compile)
    if workload.document:
        arguments = cycle([model_arguments(attention, positions, device) for positions in workload.positions()])
        loss_fn = partial(_packed, loss_fn, arguments)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=workload.dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)

    def around(last: bool) -> AbstractContextManager[None]:
        if reduce_once:
            model.set_requires_gradient_sync(last)
        return nullcontext()

    trainer = _loop(model, lambda ids: loss_fn(model, ids), device, graph=graph, around=around)
    if after_step is not None:
        trainer.optimizer.register_step_post_hook(lambda *_: after_step(model))
    return trainer


def _with_torchao(model: Any, recipe: str) -> Callable[[nn.Module], None] | None:
    """As torchtitan sets it up. Returns what is to follow each update."""
    from torchao import float8

    gathers = recipe == "tensorwise"
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), enable_fsdp_float8_all_gather=gathers)
    float8.convert_to_float8_training(model.model.layers, config=config)
    return float8.precompute_float8_dynamic_scale_for_fsdp if gathers else None


def transformers_ep(workload: Workload, device: torch.device) -> Trainer:
    """transformers' own expert parallelism over all ranks, with its FSDP2 for the rest."""
    from transformers.distributed import DistributedConfig

    size, whole = dist.get_world_size(), workload.model(device)
    with tempfile.TemporaryDirectory() as folder:
        whole.config.to_json_file(f"{folder}/config.json")
        save_file(whole.state_dict(), f"{folder}/model.safetensors")
        spread = DistributedConfig(fsdp_size=size, ep_size=size)
        model = type(whole).from_pretrained(folder, distributed_config=spread, dtype=workload.dtype).train()

    def clip(params: list[Tensor]) -> None:
        """As its Trainer does: torch's own clipping takes only one mesh."""
        meshes = dict.fromkeys(param.device_mesh for param in params)
        parts = [[param for param in params if param.device_mesh == mesh] for mesh in meshes]
        norms = [nn.utils.get_total_norm([param.grad for param in part]).full_tensor() for part in parts]
        for part in parts:
            nn.utils.clip_grads_with_norm_(part, 1.0, torch.stack(norms).norm())

    return _loop(model, lambda ids: plain_loss(model, ids), device, clip=clip)


def megatron_fsdp(workload: Workload, device: torch.device) -> Trainer:
    import megatron_fsdp

    inner = workload.model(device, "unmasked_sdpa")
    for param in inner.parameters():
        param.data = param.data.to(workload.dtype)
    loss_fn = _loss(inner, compile=True)
    model, optimizer = megatron_fsdp.fully_shard(
        inner,
        torch.optim.AdamW(inner.parameters(), **ADAMW),
        fsdp_unit_modules=[type(inner.model.layers[0])],
        device=device,
        mixed_precision_policy=megatron_fsdp.MixedPrecisionPolicy(main_grads_dtype=torch.float32),
        sync_model_each_microbatch=False,
    )

    def around(last: bool) -> AbstractContextManager[None]:
        return model.sync() if last else nullcontext()

    return _loop(model, lambda ids: loss_fn(model, ids), device, around=around, optimizer=optimizer)


def _loss(model: Any, compile: bool) -> Callable[[nn.Module, Tensor], Tensor]:
    """With `compile`, also compiles each of the model's blocks."""
    if not compile:
        return plain_loss
    for block in model.model.layers:
        block.compile()
    return partial(plain_loss, score=torch.compile(cross_entropy))


def _loop(
    model: nn.Module,
    loss: Callable[[Tensor], Tensor],
    device: torch.device,
    *,
    graph: bool = False,
    around: Callable[[bool], AbstractContextManager[None]] = lambda last: nullcontext(),
    optimizer: torch.optim.Optimizer | None = None,
    keep_gradients: bool = False,
    clip: Callable[[list[Tensor]], object] = lambda params: nn.utils.clip_grad_norm_(params, 1.0, foreach=True),
) -> Trainer:
    graph = graph and device.type == "cuda"
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), **ADAMW, capturable=graph)
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def step(batches: list[Tensor]) -> Tensor:
        total = torch.zeros((), device=device)
        for number, ids in enumerate(batches, 1):
            with around(number == len(batches)):
                share = loss(ids) / len(batches)
                share.backward()
            total += share.detach()
        clip(params)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not keep_gradients)
        return total

    return Trainer(_Graphed(step) if graph else step, model, optimizer)


class _Graphed:
    """A whole step, with clipping and the optimizer, as one CUDA graph."""

    def __init__(self, step: Callable[[list[Tensor]], Tensor]) -> None:
        self._step, self._graph = step, None

    def __call__(self, batches: list[Tensor]) -> Tensor:
        if self._graph is None:
            self._inputs, side = [ids.clone() for ids in batches], torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    self._step(self._inputs)
            torch.cuda.current_stream().wait_stream(side)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=side):
                self._loss = self._step(self._inputs)
        torch._foreach_copy_(self._inputs, batches)
        self._graph.replay()
        return self._loss
