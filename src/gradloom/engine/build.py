"""parallelize(): from a plain model to an Engine."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from os import PathLike
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.context_parallel.apply import ContextParallel
from gradloom.context_parallel.checks import cuttable_decoder
from gradloom.context_parallel.route import cp_attention
from gradloom.core import torch_compat
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.spec import ParamSpec
from gradloom.engine import prepare
from gradloom.engine.block_runner import BlockRunner
from gradloom.engine.casts import cast_inputs, follow_inputs
from gradloom.engine.engine import Engine
from gradloom.engine.fill import Filler
from gradloom.engine.install_kernels import install_kernels
from gradloom.engine.options import Options, idle_options, traces_whole_blocks
from gradloom.engine.protect import protect
from gradloom.expert_parallel import apply as experts
from gradloom.expert_parallel.balancing import Balancing, check_method, widen_biases
from gradloom.expert_parallel.layers import Layer, find_layers
from gradloom.fp8 import choice
from gradloom.fp8.apply import Fp8
from gradloom.fp8.gemm import fp8_matmul
from gradloom.grads.fuse import fuse_layers
from gradloom.grads.merged import merge_layers
from gradloom.kernels import runtime
from gradloom.modules.blocks import repeated_blocks
from gradloom.modules.dtypes import compute_dtypes, main_dtype
from gradloom.modules.names import Modules, select
from gradloom.modules.patches import Patches
from gradloom.pipeline.apply import Pipeline
from gradloom.pipeline.stages import make_plan
from gradloom.sharding import owners
from gradloom.sharding.placement import default_bucket_mib
from gradloom.sharding.sharder import Sharder
from gradloom.tensor_parallel import apply as tp
from gradloom.tensor_parallel.functions import saved_ops
from gradloom.tensor_parallel.switches import OverlapArgument

_MIB = 1 << 20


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
    offload_optimizer: bool | float = False,
    fp8: bool | Literal["rowwise", "tensorwise"] = False,
    fp8_include: Modules = (),
    fp8_exclude: Modules = (),
    compile: bool | None = None,
    cuda_graph: bool | Literal["auto"] | None = None,
    kernels: bool | None = None,
    tune: bool = False,
    balance: Literal["global", "bias"] | None = None,
    balance_rate: float | None = None,
    deterministic: bool = False,
    weights: str | PathLike[str] | Mapping[str, Any] | None = None,
    seed: int = 0,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    timeout: float = 600.0,
) -> Engine:
    """Spread `model` over all ranks, in place, and return the engine that trains it. Collective.

    Args:
        dtype: The compute dtype; by default the model's. Masters start from the values before the cast.
        reduce_dtype: `torch.bfloat16` sends gradients in bf16 and sums them in fp32.
        units: Modules, classes or name patterns that are gathered together; by default the repeated blocks.
        conditional: Modules that some ranks may skip. Their parameters join the unit around them.
        bucket_mib: How much gradient one reduction carries.
        prefetch_mib: How far ahead weights are gathered. The next unit always is.
        keep_gathered: Keep weights whole from forward to backward.
        negotiate: Whether ranks agree on each gather first, which lets them run different modules. By default they
            do on a CPU, and on a GPU until they have run alike for two steps.
        fuse_wgrad: Have weight-gradient GEMMs write straight into the fp32 buffers.
        merge_gemms: Run q, k and v, and gate and up, as one GEMM each.
        tp_plan, tp_overlap: See docs/tensor-parallel.md.
        pp_schedule, pp_cuts, pp_shared: See docs/pipeline.md.
        recompute: Recompute each block in backward. "selective" keeps GEMM and attention outputs, and
            "offload" keeps each block's input on the host.
        offload_optimizer: Keep masters and optimizer state on the host: all, or this share of them.
        fp8, fp8_include, fp8_exclude: Run the large linear layers' GEMMs in FP8. See docs/fp8.md.
        compile: Compile each block.
        cuda_graph: Capture `forward_backward`. With "auto", a model that can't be captured runs without.
        kernels: Use gradloom's Triton kernels.
        tune: Before the first step, try each of `compile`, `merge_gemms`, `kernels`, `tp_overlap` and `cuda_graph`
            that is left at None, and turn on those that pass their checks and pay. Without it, None is off.
        balance, balance_rate: How a mixture's experts are kept evenly loaded. See docs/experts.md.
        deterministic: Use only deterministic kernels.
        weights: A safetensors file or folder, or a mapping, of which each rank reads its own part.
        seed: For initialising parameters that are on the meta device.
        group: By default the default group, else one started from torchrun's variables, else one process.
        timeout: Seconds after which a dead or stalled rank is an error.
    """
    arguments = locals()
    options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
    options.check(layout)
    _check_model(model)
    mesh = Mesh(layout, group, device, timeout)
    if kernels:
        runtime.require(mesh.device)
    names = prepare.find_ties(model)
    unit_names = select(model, units, "units") if units is not None else {}
    skipped = list(select(model, conditional, "conditional"))
    for text in idle_options(layout, layout.data_shards(mesh.size), arguments | {"conditional": skipped}):
        warnings.warn(text, stacklevel=2)
    if mesh.device.type == "cpu" and (offload_optimizer or recompute == "offload"):
        warnings.warn("On a CPU, offload saves no memory. It only makes its copies, for checking.", stacklevel=2)
    settings = [f"{name}={value}" for name, value in vars(options).items() if name not in ("seed", "timeout")]
    plan = (
        make_plan(model, layout, pp_schedule, pp_cuts, pp_shared, list(_outermost(unit_names)))
        if layout.pp > 1
        else None
    )
    stages = {param: plan.stages_of(param) if plan else (0,) for param in names}
    settings += [f"{part.name} in the chunks {part.chunks}" for part in plan.parts] if plan else []
    settings += [f"{names[param][0]} on the stages {found}" for param, found in stages.items()] if plan else []
    prepare.agree(model, [str(layout), *settings, f"units={list(unit_names)}", f"conditional={skipped}"], mesh)
    prepare.check_modules(model, mesh)
    dtypes, compute = compute_dtypes(model, dtype), dtype or main_dtype(model)
    narrow = _fp8_layers(model, mesh, dtypes, compute, fp8_include, fp8_exclude) if fp8 else []
    if fp8 and len(set(mesh.host.all_gather_object(repr([[*layers] for layers in narrow]), "FP8's layers"))) > 1:
        raise UsageError("fp8_include or fp8_exclude differs between ranks.")
    if reduce_dtype == torch.float64 and compute != torch.float64:
        raise UsageError("reduce_dtype=torch.float64 needs an fp64 model: gradients are otherwise summed in fp32.")
    mixture = experts.spreadable_layers(model) if layout.ep > 1 else find_layers(model)
    check_method(model, mixture, balance)
    if balance == "bias":
        widen_biases(mixture, dtypes)
    elsewhere = [names[param][0] for param, found in stages.items() if mesh.stage not in found]
    filler = Filler(model, names, weights, mesh.host.all_gather_object(seed, "parallelize")[0], elsewhere)
    blocks = repeated_blocks(model) or _outermost(unit_names)
    decoder = cuttable_decoder(model) if layout.cp > 1 else None
    state_names = list(model.state_dict(keep_vars=True))

    fast, patches = options.fast_paths(), Patches()
    runner = BlockRunner(options, fast, [*saved_ops, cp_attention, fp8_matmul], mesh)
    expert_parallel = None
    try:
        if layout.ep > 1:
            expert_parallel = experts.ExpertParallel(
                model, mixture, mesh, fast, patches, lambda: runner.compiling, fused=fuse_wgrad
            )
        elif fuse_wgrad:
            experts.group_experts(mixture, fast, patches, lambda: runner.compiling)
        if options.may("kernels") and runtime.unavailable(mesh.device) is None:
            install_kernels(model, mesh.device, fast, patches)
        overlap = options.is_open("tp_overlap") or tp_overlap
        tensor_parallel = tp.apply(
            model, mesh, fast, patches, plan=tp_plan, overlap=overlap, spread_experts=expert_parallel is not None
        )
    except UsageError:
        patches.undo()
        raise
    context_parallel = None if decoder is None else ContextParallel(decoder, mesh, patches)
    spread = expert_parallel.cuts if expert_parallel else {}
    specs = {
        param: ParamSpec(
            names=aliases,
            shape=tuple(param.shape),
            cuts=(spread.get(param) or tp.cut_of(param, mesh, tensor_parallel),),
            primary=stages[param][0] == mesh.stage,
        )
        for param, aliases in names.items()
    }
    shapes = {param: spec.local_shape for param, spec in specs.items()}
    sharder = Sharder(
        list(specs.items()),
        owners.describe(
            model,
            layout,
            shapes,
            dtypes,
            units,
            conditional,
            spread,
            stages.__getitem__,
            choice.gathered_in_fp8(model, narrow, conditional),
        ),
        mesh,
        partial(filler.fill, mesh=mesh),
        bucket_bytes=(default_bucket_mib(mesh.device.type) if bucket_mib is None else bucket_mib) * _MIB,
        prefetch_bytes=prefetch_mib * _MIB,
        keep_gathered=keep_gathered,
        comm_dtype=reduce_dtype,
        negotiate=negotiate,
        offload_share=float(offload_optimizer),
    )
    by_heads = tensor_parallel.fed_by_heads() if tensor_parallel else set()
    fp8_layers = (
        Fp8(narrow, fp8 if isinstance(fp8, str) else "rowwise", sharder, fast, patches, by_heads) if narrow else None
    )
    can_merge = fuse_wgrad and _fuse(model, options, fast, layout, tensor_parallel, patches)
    if dtype is not None:
        follow_inputs(model, dtype, lambda weight: not specs[weight].is_cut, patches)  # type: ignore[index]
    if expert_parallel is not None:
        expert_parallel.connect(sharder.schedule)
    balancing = _balancing(model, mixture, mesh, sharder, context_parallel, options, patches) if mixture else None
    _wrap_blocks(model, blocks, sharder, options, runner, layout, patches)
    if dtype is not None:
        cast_inputs(model, dtype)
    protect(model, sharder, patches)
    pipeline = Pipeline(model, plan, mesh, patches, sharder.entries, tensor_parallel, sharder.only) if plan else None
    return Engine(
        model,
        mesh,
        options,
        sharder,
        fast=fast,
        dtype=compute,
        blocks=blocks,
        runner=runner,
        tensor_parallel=tensor_parallel,
        context_parallel=context_parallel,
        expert_parallel=expert_parallel,
        pipeline=pipeline,
        balancing=balancing,
        fp8=fp8_layers,
        state_names=state_names,
        patches=patches,
        can_merge=can_merge,
    )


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


def _fp8_layers(
    model: nn.Module,
    mesh: Mesh,
    dtypes: Mapping[nn.Parameter, torch.dtype],
    compute: torch.dtype,
    include: Modules,
    exclude: Modules,
) -> list[choice.LayerSet]:
    if lacking := choice.unavailable(mesh.device):
        raise UsageError(f"fp8 needs {lacking}. Turn it off.")
    if mesh.device.type == "cuda" and compute != torch.bfloat16:
        raise UsageError("On a GPU, fp8 needs dtype=torch.bfloat16.")
    found = choice.choose(model, dtypes, compute, include, exclude)
    if mesh.device.type == "cpu":
        warnings.warn("On a CPU, fp8 is slower, and only for checking.", stacklevel=3)
    return found


def _outermost(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    return {n: m for n, m in modules.items() if n and not any(n.startswith(f"{other}.") for other in modules)}


def _fuse(
    model: nn.Module, options: Options, fast: FastPaths, layout: Layout, cut: tp.TensorParallel | None, patches: Patches
) -> bool:
    """Returns whether some layers can share a GEMM."""
    fuse_layers(model, patches)
    wanted = options.may("merge_gemms") and layout.weight_shards == 1
    can_merge = wanted and (merge_layers(model, patches, fast) or (cut is not None and cut.can_merge))
    if options.merge_gemms and not can_merge:
        warnings.warn("merge_gemms found no trainable q, k, v or gate, up layers of a known family.", stacklevel=3)
    return can_merge


def _balancing(
    model: nn.Module,
    layers: list[Layer],
    mesh: Mesh,
    sharder: Sharder,
    cut: ContextParallel | None,
    options: Options,
    patches: Patches,
) -> Balancing:
    return Balancing(
        model,
        layers,
        mesh,
        patches,
        options.balance,
        options.balance_rate,
        own_tokens=cut.own_tokens if cut else lambda mask: mask,
        in_pass=lambda: sharder.ledger.running is not None,
        add_to=sharder.add_to,
    )


def _wrap_blocks(
    model: nn.Module,
    blocks: dict[str, nn.Module],
    sharder: Sharder,
    options: Options,
    runner: BlockRunner,
    layout: Layout,
    patches: Patches,
) -> None:
    wrapped = (blocks or {"": model}) if options.recompute or options.may("compile") else {}
    if options.recompute and not blocks:
        warnings.warn("recompute saves nothing: the model has no repeated blocks. Name some in units=.", stacklevel=3)
    scoped = sharder.attach(model, blocks | wrapped, patches)
    if options.may("compile") and layout.weight_shards > 1:
        for module in scoped.keys() - {model, *wrapped.values()}:
            patches.forward(module, torch_compat.never_compiled(module.forward))
    nested = any(inner in scoped for block in wrapped.values() for inner in block.modules() if inner is not block)
    traceable = traces_whole_blocks(layout) and not nested
    for name, block in wrapped.items():
        runner.wrap(name, block, partial(sharder.scopes.holding, scoped[block]), patches, traceable=traceable)
