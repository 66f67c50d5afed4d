"""What `parallelize` finds out about a model before it changes it. Most refusals come from here."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import OFFLOAD_ON_CPU
from gradloom.core.errors import Option, OptionError, RankError, UsageError
from gradloom.core.packing import Packing
from gradloom.engine import prepare
from gradloom.engine.fill import Filler
from gradloom.engine.options import ModelOptions, Options, idle_options
from gradloom.expert_parallel.apply import check_ep
from gradloom.expert_parallel.balancing import check_method, widen_biases
from gradloom.fp8 import choice
from gradloom.hf.lazy import SourceTensor
from gradloom.hf.quantised import choose_packed
from gradloom.hf.quantization.apply import Candidate
from gradloom.kernels import runtime
from gradloom.model.dtypes import compute_dtypes, main_dtype
from gradloom.model.info import ModelInfo
from gradloom.model.names import select
from gradloom.pipeline.stages import PipelinePlan, plan_pipeline


@dataclass(frozen=True, kw_only=True)
class Survey:
    info: ModelInfo
    names: dict[nn.Parameter, tuple[str, ...]]
    """Each parameter's names. A tied parameter has several."""
    state_names: list[str]
    """The keys of the plain model's `state_dict`, in their order."""
    compute: torch.dtype
    dtypes: Mapping[nn.Parameter, torch.dtype]
    plan: PipelinePlan | None
    """The pipeline's plan, under `pp`."""
    stages: dict[nn.Parameter, tuple[int, ...]]
    """The pipeline stages that hold each parameter."""
    fp8_layers: list[choice.LayerSet]
    packed: dict[nn.Parameter, tuple[Candidate, Packing]]
    """The frozen weights that stay quantised."""
    filler: Filler


def survey(
    model: nn.Module, mesh: Mesh, options: Options, model_options: ModelOptions, held: Mapping[str, SourceTensor]
) -> Survey:
    """Check the options against the model, and the ranks against each other. `held` is as for `Filler`. Collective."""
    layout = mesh.layout
    if options.kernels:
        runtime.require(mesh.device)
    names = prepare.find_ties(model)
    units = select(model, model_options.units, "units") if model_options.units is not None else {}
    conditional = list(select(model, model_options.conditional, "conditional"))
    arguments = vars(options) | vars(model_options) | {"conditional": conditional}
    for text in idle_options(layout, layout.data_shards(mesh.size), arguments):
        warnings.warn(text, stacklevel=3)
    offloads = options.offload_optimizer or options.offload_weights or options.recompute == "offload"
    if mesh.device.type == "cpu" and offloads:
        warnings.warn(OFFLOAD_ON_CPU, stacklevel=3)
    info = ModelInfo.of(model, units)
    plan = None
    if layout.pp > 1:
        plan = plan_pipeline(info, layout, options.pp_schedule, model_options.pp_cuts, model_options.pp_shared)
    stages = {param: plan.stages_of(param) if plan else (0,) for param in names}
    placed = [f"{names[param][0]} on the stages {owners}" for param, owners in stages.items()] if plan else []
    _agree(model, mesh, options, plan, [*placed, f"units={list(units)}", f"conditional={conditional}"])
    prepare.check_modules(model, mesh)
    dtypes = compute_dtypes(model, options.dtype)
    compute = options.dtype or main_dtype(model)
    fp8_layers = _fp8_layers(model, mesh, dtypes, compute, options.fp8_recipe, model_options) if options.fp8 else []
    if options.reduce_dtype == torch.float64 and compute != torch.float64:
        raise UsageError("reduce_dtype=torch.float64 needs an fp64 model: gradients are otherwise summed in fp32.")
    if layout.ep > 1:
        check_ep(info)
    if layout.cp > 1:
        check_cp(info)
    check_method(model, info.moe_layers, options.balance)
    if options.balance == "bias":
        widen_biases(info.moe_layers, dtypes)
    elsewhere = [names[param][0] for param, owners in stages.items() if mesh.stage not in owners]
    seed = mesh.host.broadcast_object(options.seed, "parallelize")
    filler = Filler(model, names, model_options.weights, seed, elsewhere, held)
    precise = {param for param, dtype in dtypes.items() if dtype.itemsize > compute.itemsize}
    packed = choose_packed(info, {param: filler.stored(names[param][0]) for param in names}, options.quantize, precise)
    if packed and options.fp8:
        raise OptionError(Option("fp8"), " does not work with frozen weights that stay quantised. Leave it out.")
    if packed or not all(param.requires_grad for param in names):
        _agree_on_packings({names[param][0]: packing for param, (_, packing) in packed.items()}, mesh)
    filler.originals.given_dtypes = {aliases[0]: param.dtype for param, aliases in names.items()}
    return Survey(
        info=info,
        names=names,
        compute=compute,
        dtypes=dtypes,
        plan=plan,
        stages=stages,
        fp8_layers=fp8_layers,
        packed=packed,
        filler=filler,
        state_names=list(model.state_dict(keep_vars=True)),
    )


def _agree(model: nn.Module, mesh: Mesh, options: Options, plan: PipelinePlan | None, more: Sequence[str]) -> None:
    settings = [f"{name}={value}" for name, value in vars(options).items() if name not in ("seed", "timeout")]
    chunks = [f"{part.name} in the chunks {part.chunks}" for part in plan.parts] if plan else []
    prepare.agree(model, [str(mesh.layout), *settings, *chunks, *more], mesh)


def _agree_on_packings(packings: dict[str, Packing], mesh: Mesh) -> None:
    if mesh.host.first_to_differ(repr(packings), "parallelize") is not None:
        raise RankError("The ranks' weights are quantised in different ways. Give all of them the same files.")


def _fp8_layers(
    model: nn.Module,
    mesh: Mesh,
    dtypes: Mapping[nn.Parameter, torch.dtype],
    compute: torch.dtype,
    recipe: str,
    model_options: ModelOptions,
) -> list[choice.LayerSet]:
    if lacking := choice.unavailable(mesh.device):
        raise UsageError(f"fp8 needs {lacking}. Turn it off.")
    if mesh.device.type == "cuda" and compute != torch.bfloat16:
        raise UsageError("On a GPU, fp8 needs dtype=torch.bfloat16.")
    if failure := mesh.host.combine(choice.gemm_failure(mesh.device, recipe), lambda a, b: a or b, "FP8's GEMM"):
        raise UsageError(f'The GEMM of fp8="{recipe}" fails on this {failure}. Use the other recipe, or turn fp8 off.')
    layer_sets = choice.choose(model, dtypes, compute, model_options.fp8_include, model_options.fp8_exclude)
    if mesh.device.type == "cpu":
        warnings.warn(choice.ON_CPU, stacklevel=4)
    if mesh.host.first_to_differ(repr([[*layers] for layers in layer_sets]), "FP8's layers") is not None:
        raise UsageError("fp8_include or fp8_exclude differs between ranks.")
    return layer_sets
