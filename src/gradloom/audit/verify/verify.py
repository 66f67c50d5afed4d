"""`verify`: check a layout against plain PyTorch in one process."""

import contextlib
import gc
import math
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradloom.audit.capture.capture import capture_all
from gradloom.audit.compare.compare import NORM
from gradloom.audit.compare.findings import StepDiff
from gradloom.audit.diff import Report
from gradloom.audit.dump.gradients import Gradients, Origin, Saved
from gradloom.audit.dump.load import load_gradients
from gradloom.audit.dump.names import EVERYTHING, ROUTING, NameFilter, Patterns, activation_name, is_routing
from gradloom.audit.dump.statistics import host_threads
from gradloom.audit.verify.dropout import check_dropout
from gradloom.audit.verify.gemms import checked_gemms
from gradloom.audit.verify.memory import OnDisk, check_memory
from gradloom.audit.verify.plain import LossFn, OptimizerFactory, cast_inputs, plain_causal_lm_loss, without_dropout
from gradloom.audit.verify.quantised import quantised
from gradloom.audit.verify.reference import LABELS, EngineOutcome, ReferenceRun
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.boxes import Box
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, counted
from gradloom.core.trees import map_tensors
from gradloom.engine.build import parallelize
from gradloom.engine.engine import Engine
from gradloom.hf.held import decode_in_place
from gradloom.hf.quantised import read_box
from gradloom.hf.quantization.encode import unpack
from gradloom.loss.causal_lm import causal_lm_loss
from gradloom.model.copies import deep_copy
from gradloom.model.dtypes import main_dtype
from gradloom.model.experts import with_fp64_experts
from gradloom.model.layers import dropout_rates
from gradloom.optim.matrices.groups import matrix_groups

T = TypeVar("T")
STEPS = 2
GRAPH_STEPS = 4
"""Saved steps never replay a CUDA graph. These follow them, unsaved: the warm-up, the capture and the replays."""
_DEFAULT_LAYOUT = Layout()
Variant = Literal["as asked", "fp32", "dropout"]
"""How an engine is built. Only the last has dropout on. It computes in at least fp32, with `FOR_DROPOUT`."""
FOR_DROPOUT: dict[str, Any] = {
    "fp8": False,
    "fp8_include": (),
    "fp8_exclude": (),
    "cuda_graph": False,
    "offload_optimizer": False,
}


def verify(
    model: nn.Module,
    loss_fn: LossFn,
    microbatches: Iterable[Any],
    layout: Layout = _DEFAULT_LAYOUT,
    *,
    optimizer: type[torch.optim.Optimizer] = torch.optim.AdamW,
    lr: float = 1e-3,
    max_norm: float | None = 1.0,
    plain_loss_fn: LossFn | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    keep: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Run two steps under `layout` and in plain PyTorch, and compare activations, loss, gradients and new weights.

    Collective; every rank gets the report. It works on copies, and leaves `model` as it is. If bf16's rounding is too
    large to show a fault, it repeats the layout in fp32 and reports that. Those steps run with dropout off. If the
    model has dropout, one more step with it is checked by finite differences.

    Args:
        model: A model with real weights that no engine has changed. Besides that and its part of the engine, rank 0
            holds 16 bytes a parameter with AdamW, and writes about as many to temporary files.
        loss_fn: As for `engine.forward_backward`.
        microbatches: This rank's micro-batches, which both steps use.
        layout: The layout to check.
        optimizer: An optimizer class, built with `lr` on both sides. Unless all parameters are matrices,
            `torch.optim.Muon` gets those of `matrix_groups`, and AdamW the rest.
        lr: Its learning rate.
        max_norm: The gradient norm to clip to, or None.
        plain_loss_fn: The reference's loss, if `loss_fn` needs an engine or is what you want to check.
        include: Compare only the activations and gradients whose names match one of these globs.
        exclude: Skip those that match one of these.
        keep: A folder in which to keep both sides' dumps. On several machines, give one that they share.
        **options: Any of `parallelize`'s, such as `dtype`, `recompute` or `compile`.
    """
    if not isinstance(model, nn.Module) or Engine.of(model) is not None:
        raise UsageError("verify needs the model as it was before parallelize, which it calls itself on a copy.")
    if any(param.is_meta for param in model.parameters()) or options.get("weights") is not None:
        raise UsageError("verify's reference runs the model as it is. Load its weights first, and leave out weights=.")
    if isinstance(microbatches, torch.Tensor | Mapping):
        raise UsageError(f"Pass a list of micro-batches, not a {type(microbatches).__name__}: for just one, [batch].")
    if options.get("balance") is not None:
        warnings.warn("Plain PyTorch has no balance=, so verify runs without.", stacklevel=2)
        options |= {"balance": None, "balance_rate": None}
    device = options.get("device")
    check_memory(
        sum(param.numel() for param in model.parameters()),
        sum(param.numel() for param in model.parameters() if param.requires_grad),
        on_gpu=torch.cuda.is_available() and (device is None or torch.device(device).type == "cuda"),
        world_size=dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1)),
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )
    batches = list(microbatches)
    config = VerifySteps(
        loss_fn=loss_fn,
        plain_loss_fn=plain_loss_fn or (plain_causal_lm_loss if loss_fn is causal_lm_loss else loss_fn),
        batches=lambda engine, step: batches,
        optimizers=partial(_optimizers, optimizer, lr),
        max_norm=max_norm,
        names=NameFilter.of(include, exclude),
        keep=None if keep is None else Path(keep),
        has_dropout=model.training and any(dropout_rates(model)),
    )

    def make_engine(variant: Variant) -> Engine:
        if variant == "dropout":
            is_fp64 = (options.get("dtype") or main_dtype(model)) == torch.float64
            exact: dict[str, Any] = {"dtype": torch.float64 if is_fp64 else torch.float32}
            return parallelize(deep_copy(model), layout, **(options | exact | FOR_DROPOUT))
        settings = options | {"dtype": torch.float32} if variant == "fp32" else options
        return parallelize(without_dropout(deep_copy(model)), layout, **settings)

    def make_plain(engine: Engine) -> nn.Module | None:
        if engine.rank != 0:
            return None
        plain = deep_copy(model)
        decode_in_place(plain)
        return without_dropout(plain)

    return check(Sides(make_engine, make_plain), config)


def _optimizers(cls: type[torch.optim.Optimizer], lr: float, factory: OptimizerFactory) -> list[torch.optim.Optimizer]:
    trainable = [param for param in factory.model.parameters() if param.requires_grad]
    if cls is not torch.optim.Muon or all(param.ndim == 2 for param in trainable):
        return [factory.optimizer(cls, [{"params": trainable}], lr=lr)]
    matrices, rest = matrix_groups(factory.model)
    if not matrices:
        raise UsageError("Muon found no trainable matrix in the model's blocks. Verify with another optimizer.")
    others = [factory.optimizer(torch.optim.AdamW, rest, lr=lr)] if rest else []
    return [factory.optimizer(cls, matrices, lr=lr), *others]


@dataclass(frozen=True, kw_only=True)
class VerifySteps:
    """What both sides run."""

    loss_fn: LossFn
    plain_loss_fn: LossFn
    batches: Callable[[Engine, int], Sequence[Any]]
    """This rank's micro-batches of a step, counted from 1."""
    optimizers: Callable[[OptimizerFactory], list[torch.optim.Optimizer]]
    max_norm: float | None
    names: NameFilter = EVERYTHING
    keep: Path | None = None
    threads: int | None = None
    """For the reference, while the other ranks wait."""
    has_dropout: bool = False


@dataclass(frozen=True)
class Sides:
    """Builds what is compared. Both functions are collective."""

    make_engine: Callable[[Variant], Engine]
    make_plain: Callable[[Engine], nn.Module | None]
    """On rank 0, the plain model with that engine's weights."""


def check(sides: Sides, config: VerifySteps) -> Report:
    """Collective. Checks the layout against plain PyTorch, and then with dropout on if the model has some."""
    report = _against_plain(sides, config)
    if report.differs or not config.has_dropout:
        return report
    gc.collect()  # One engine's buffers must go before the next one's are allocated.
    try:
        with contextlib.closing(sides.make_engine("dropout")) as engine:
            batches = config.batches(engine, 1)
            if engine.options.tune:
                engine.tune(config.loss_fn, batches, report=lambda text: None)
            slopes = check_dropout(engine, config.loss_fn, batches)
    except UsageError as error:
        raise UsageError(f"verify checks dropout in fp32. {error} Or set the model's dropout rates to 0.") from None
    last = replace(report.steps[-1], tensors=(*report.steps[-1].tensors, *slopes))
    note = "The comparison with plain PyTorch has dropout off. The slopes are of one more step with it on, in fp32."
    return replace(report, steps=(*report.steps[:-1], last), notes=(*report.notes, note))


def _against_plain(sides: Sides, config: VerifySteps) -> Report:
    """Checks the layout as it was asked for, and again in fp32 if bf16 leaves tensors unchecked."""
    with contextlib.closing(sides.make_engine("as asked")) as engine:
        first = _check_steps(engine, sides.make_plain(engine), config)
        # A run in fp32 would say nothing about FP8's gradients.
        can_repeat = engine.fp8 is None and any(entry.param.dtype == torch.bfloat16 for entry in engine.entries)
    if first.verdict != "unchecked" or not can_repeat:
        return first
    del engine
    gc.collect()
    keep = None if config.keep is None else config.keep / "fp32"
    try:
        with contextlib.closing(sides.make_engine("fp32")) as engine:
            second = _check_steps(engine, sides.make_plain(engine), replace(config, keep=keep))
    except UsageError as error:
        return replace(first, notes=(*first.notes, f"This layout can't be repeated in fp32. {error}"))
    note = (
        f"In bf16 nothing differed, but the tolerance of {counted(len(first.unchecked), 'tensor')} was too wide to "
        "show a fault. This report is of the same layout in fp32."
    )
    return replace(second, notes=(note, *second.notes))


def _check_steps(engine: Engine, plain: nn.Module | None, config: VerifySteps) -> Report:
    if config.names.include and engine.balancing is not None:  # The reference replays it.
        config = replace(
            config, names=replace(config.names, include=(*config.names.include, activation_name("*", ROUTING)))
        )
    optimizers = config.optimizers(OptimizerFactory(engine))
    reference = None if plain is None else start_reference(engine, plain, config)
    if engine.options.tune:
        engine.tune(config.loss_fn, config.batches(engine, 1), report=partial(print, file=sys.stderr))
    steps: list[StepDiff] = []
    for step in range(1, 1 + STEPS + (GRAPH_STEPS if engine.fast.cuda_graph else 0)):
        with _folder(engine, config.keep) as folder:
            dump = folder / "ours" / f"step_{step:07d}" if step <= STEPS else None
            outcome = engine_step(engine, optimizers, config, step, dump, rank0_only=True)
            steps.append(_on_rank_zero(engine, judge_step, reference, outcome, folder))
            del outcome  # Its full gradients would stay beside the next step's.
        if steps[-1].differs:
            break
    notes = [f"The dumps are in {config.keep}."] if config.keep else []
    if any(is_routing(tensor.name) for tensor in steps[0].tensors):
        notes.append(
            "Where a router's top-k is nearly tied, the reference follows the engine, and its dump shows that."
        )
    if any(isinstance(optimizer, torch.optim.Muon) for optimizer in optimizers):
        notes.append("Muon iterates in fp32 on both sides, since in bf16 it magnifies rounding.")
    if any(entry.spec.packing for entry in engine.entries):
        notes.append("The reference has the decoded values of the weights that stay quantised.")
    if engine.fp8 is not None:
        notes.append(
            "The reference rounds to FP8 too. Each GEMM is checked from its own input, and each gradient's tolerance "
            "follows from the reference's distance between bf16 and fp32."
        )
    elif any(param.dtype == torch.bfloat16 for param in engine.model.parameters()):
        notes.append("Each tolerance follows from that tensor's distance between plain bf16 and plain fp32.")
    return Report(a="PyTorch in one process", b=_described(engine), steps=tuple(steps), notes=(*notes,), labels=LABELS)


def judge_step(reference: ReferenceRun, outcome: EngineOutcome, folder: Path) -> StepDiff:
    if outcome.saved.saved and all(is_routing(saved.name) for saved in outcome.saved.saved):
        example = next(iter(outcome.gradients), "model.norm.weight")
        raise UsageError(f"include matched nothing but routing. Patterns are globs on names such as {example}.")
    before = _random_state()
    with contextlib.closing(outcome.weights), host_threads(1):
        result = reference.judge(outcome, folder)
    if result.differs and not all(map(torch.equal, before, _random_state())):
        hint = "The model or its loss draws random numbers, which differ between the sides. Turn that off."
        return replace(result, hint=hint)
    return result


def _random_state() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def start_reference(engine: Engine, plain: nn.Module, config: VerifySteps) -> ReferenceRun:
    """Prepares `plain`, which has the engine's weights, to repeat and judge the engine's steps."""
    dtypes = {entry.spec.name: entry.param.dtype for entry in engine.entries if entry.param.is_floating_point()}
    for entry in engine.entries:
        if (packing := entry.spec.packing) is not None:
            dtypes[entry.spec.name] = engine.dtype
            if packing.on_load:
                weight = plain.get_parameter(entry.spec.name).detach()
                weight.copy_(unpack(read_box(weight, packing, Box.full(packing.packed_shape), weight.device), packing))
    exact = torch.float64 if torch.float64 in dtypes.values() else torch.float32
    cast_inputs(plain.to(engine.device, exact), exact)
    if exact == torch.float64:
        with_fp64_experts(plain)
    if engine.fp8 is not None:
        quantised(plain, engine.fp8.sets, engine.fp8.recipe)
    return ReferenceRun(
        model=plain,
        optimizers=config.optimizers(OptimizerFactory(plain)),
        loss_fn=config.plain_loss_fn,
        max_norm=config.max_norm,
        names=config.names,
        dtypes=dtypes,
        fp8=engine.fp8 is not None,
        threads=config.threads or torch.get_num_threads(),
    )


def engine_step(
    engine: Engine,
    optimizers: Sequence[torch.optim.Optimizer],
    config: VerifySteps,
    step: int,
    dump: Path | None,
    *,
    rank0_only: bool,
) -> EngineOutcome:
    """Collective. Without a `dump` folder, only the weights' gradients are kept. Only rank 0 gets the batches."""
    batches = config.batches(engine, step)
    saving = contextlib.nullcontext() if dump is None else capture_all(engine, dump, config.names)
    with checked_gemms(engine) as gemms, saving:
        result = engine.forward_backward(config.loss_fn, batches)
    gradients = dict(engine.iter_gradients(rank0_only=rank0_only))
    norm = engine.clip_grad_norm_(config.max_norm or math.inf)
    engine.step(*optimizers)
    for optimizer in optimizers:
        optimizer.zero_grad()
    names = {name for entry in engine.entries for name in entry.spec.names}
    state = engine.iter_state_dict(rank0_only=rank0_only)
    weights = OnDisk((name, weight) for name, weight in state if name in names)
    # Ranks that read the same samples send them once.
    sends = engine.mesh.grid.is_first(engine.layout.batch_axes, engine.rank)
    own = map_tensors(batches, torch.Tensor.cpu) if sends else ()
    shares = engine.mesh.host.gather(own, "verify's batches")
    return EngineOutcome(
        step=step,
        batches=[batch for share in shares for batch in share],
        saved=load_gradients(dump) if dump is not None and engine.rank == 0 else _unsaved(engine, gradients, step),
        scalars={"count": float(result.count), "loss": float(result.loss), NORM: float(norm)},
        gradients=gradients,
        weights=weights,
        gemms=gemms,
    )


def _unsaved(engine: Engine, gradients: dict[str, torch.Tensor], step: int) -> Gradients:
    names = {entry.spec.name: entry.spec.names for entry in engine.entries}
    saved = [
        Saved(name=name, kind="wgrad", shape=tuple(tensor.shape), read=tensor.clone, aliases=names[name][1:])
        for name, tensor in gradients.items()
    ]
    wire = "bfloat16" if engine.options.reduce_dtype == torch.bfloat16 else None
    origin = Origin(source="gradloom", precision=str(engine.dtype).removeprefix("torch."), wire=wire, kinds=("wgrad",))
    return Gradients(path="the engine", step=step, origin=origin, saved=saved)


def _on_rank_zero(engine: Engine, work: Callable[..., T], *args: Any) -> T:
    """Runs `work` on rank 0. Every rank gets its result, or raises its error."""
    return AllRanks(group=engine.mesh.host, task="").first("verify's reference", partial(work, *args))


@contextlib.contextmanager
def _folder(engine: Engine, keep: Path | None) -> Iterator[Path]:
    folder = keep or Path(_on_rank_zero(engine, lambda: tempfile.mkdtemp(prefix="gradloom-verify-")))
    try:
        yield folder
    finally:
        if keep is None:
            shutil.rmtree(folder, ignore_errors=True)


def _described(engine: Engine) -> str:
    settings = {key: value for key, value in vars(engine.layout).items() if value != getattr(_DEFAULT_LAYOUT, key)}
    settings = {"zero": engine.layout.zero} | settings
    options = ["tp_overlap", "recompute", "tile_tokens", "offload_optimizer", "offload_weights", "fp8", "quantize"]
    options += ["compile", "cuda_graph", "kernels"]
    words = [f"{key}={value}" for key, value in settings.items()]
    words += [key for key in options if getattr(engine.options, key)]
    words += [path for path, on in (engine.tuned or {}).items() if on]
    return f"gradloom on {counted(engine.world_size, 'rank')}, {', '.join(words)}"
