"""parallelize(): from a plain model to an Engine."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from os import PathLike
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.engine.assembly import Assembly
from gradloom.engine.engine import Engine
from gradloom.engine.options import ModelOptions, Options
from gradloom.engine.survey import survey
from gradloom.hf.held import unpacked
from gradloom.model.names import Modules
from gradloom.tensor_parallel.overlap import OverlapArgument


def parallelize(
    model: nn.Module,
    layout: Layout = Layout(),  # noqa: B008 - it is frozen
    *,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    units: Modules | None = None,
    conditional: Modules = (),
    bucket_mib: float | None = None,
    prefetch_mib: float = 0.0,
    keep_gathered: bool = False,
    negotiate: bool | None = None,
    fuse_wgrad: bool = True,
    merge_gemms: bool | None = None,
    tp_plan: Mapping[str, str] | None = None,
    tp_overlap: OverlapArgument = None,
    pp_schedule: Literal["1f1b", "interleaved", "zbv"] = "1f1b",
    pp_cuts: Sequence[int | str] | None = None,
    pp_shared: Modules = (),
    recompute: bool | Literal["selective", "offload"] = False,
    recompute_blocks: int | None = None,
    tile_tokens: int | None = None,
    offload_optimizer: bool | float = False,
    offload_weights: bool = False,
    fp8: bool | Literal["rowwise", "tensorwise"] = False,
    fp8_include: Modules = (),
    fp8_exclude: Modules = (),
    quantize: Literal["nf4"] | None = None,
    compile: bool | None = None,
    cuda_graph: bool | Literal["auto"] | None = None,
    kernels: bool | None = None,
    tune: bool = False,
    unpad: bool = True,
    share_prefixes: bool = True,
    balance: Literal["global", "bias"] | None = None,
    balance_rate: float | None = None,
    broadcast_buffers: bool = True,
    deterministic: bool = False,
    weights: str | PathLike[str] | Mapping[str, Any] | None = None,
    seed: int = 0,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    timeout: float = 600.0,
) -> Engine:
    """Shard or replicate `model` over all ranks, in place, and return the engine that trains it. Collective.

    Args:
        dtype: The compute dtype; by default the model's. Masters start from the values before the cast.
        reduce_dtype: `torch.bfloat16` sends gradients in bf16 and sums them in fp32.
        units: Modules, classes or name patterns that are gathered together; by default the repeated blocks.
        conditional: Modules that some ranks may skip. Their parameters join the unit around them.
        bucket_mib: How much gradient one reduction carries.
        prefetch_mib: How far ahead weights are gathered. The next unit always is.
        keep_gathered: Keep weights unsharded from forward to backward.
        negotiate: Whether ranks agree on each gather first, which lets them run different modules. By default they
            do on a CPU, and on a GPU until they have run alike for two steps.
        fuse_wgrad: Have weight-gradient GEMMs write straight into the fp32 buffers.
        merge_gemms: Run q, k and v, and gate and up, as one GEMM each.
        tp_plan, tp_overlap: See docs/tensor-parallel.md.
        pp_schedule, pp_cuts, pp_shared: See docs/pipeline.md.
        recompute: Recompute each block in backward. "selective" keeps GEMM and attention outputs, and
            "offload" keeps each block's input on the host.
        recompute_blocks: Apply `recompute` to only the first this many of a stage's decoder blocks.
        tile_tokens: A recomputed block runs its MLP, experts and norms on this many tokens at a time. By default it
            does where its activations would take a quarter of the GPU. 0 for never. See docs/memory.md.
        offload_optimizer: Keep masters and optimizer state on the host: all, or this share of them.
        offload_weights: Keep the blocks' frozen weights on the host, and prefetch them block by block.
        fp8, fp8_include, fp8_exclude: Run the large linear layers' GEMMs in FP8. See docs/fp8.md.
        quantize: Store the frozen linear and expert weights in 4 bits. See docs/quantization.md.
        compile: Compile each block.
        cuda_graph: Capture `forward_backward`. With "auto", a model that can't be captured runs without.
        kernels: Use gradloom's Triton kernels.
        tune: Before the first step, try each of `compile`, `merge_gemms`, `kernels`, `tp_overlap` and `cuda_graph`
            that is left at None, and turn on those that pass their checks and pay. Without it, None is off.
        unpad: The decoder computes no padding, wherever that is exact. See docs/skipping.md.
        share_prefixes: Sequences of a micro-batch that start alike compute that start once, wherever that is exact.
        balance, balance_rate: How an MoE's experts are kept evenly loaded. See docs/experts.md.
        broadcast_buffers: With each update and evaluation, give all data ranks the first one's persistent buffers.
        deterministic: Use only deterministic kernels.
        weights: A safetensors file or folder, or a mapping, of which each rank reads its own part.
        seed: For initialising parameters that are on the meta device.
        group: By default the default group, else one started from torchrun's variables, else one process.
        timeout: Seconds after which a dead or stalled rank is an error.
    """
    arguments = locals()
    options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
    model_options = ModelOptions(**{field.name: arguments[field.name] for field in fields(ModelOptions)})
    options.check(layout)
    _check_model(model)
    mesh = Mesh(layout, group, device, timeout)
    with unpacked(model) as held:
        return Assembly(model, mesh, options, model_options, survey(model, mesh, options, model_options, held)).engine()


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"parallelize takes an nn.Module, not a {type(model).__name__}.")
    if Engine.of(model) is not None:
        raise UsageError(
            "This model, or a part of it, already has an engine. Close that first, inside `with engine.gathered():` "
            "if its weights are sharded. Under tp, ep or pp, export the model and load it again."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UsageError(f"Pass the model itself, not its {type(model).__name__} wrapper.")
