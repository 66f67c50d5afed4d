"""The settings of an engine, and the one list of the combinations that are refused. `parallelize` documents each.

This file imports no torch, so that the commands can check their flags against the same list at once.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from gradloom.core.config import Layout, Overlap, Refusal, check_refusals
from gradloom.core.errors import NoEffectError, Option, OptionError, UsageError, spell

if TYPE_CHECKING:
    import torch

    from gradloom.core.fast_paths import FastPaths
    from gradloom.model.names import Modules
    from gradloom.tensor_parallel.overlap import OverlapArgument

_COMPUTE_DTYPES = ("torch.float32", "torch.bfloat16", "torch.float64")
_CHOICES: dict[str, tuple[object, ...]] = {
    "recompute": (False, True, "selective", "offload"),
    "fp8": (False, True, "rowwise", "tensorwise"),
    "quantize": (None, "nf4"),
    "pp_schedule": ("1f1b", "interleaved", "zbv"),
    "balance": (None, "global", "bias"),
    "cuda_graph": (None, False, True, "auto"),
    **dict.fromkeys(("negotiate", "merge_gemms", "compile", "kernels"), (None, False, True)),
    **dict.fromkeys(("keep_gathered", "fuse_wgrad", "deterministic", "tune"), (False, True)),
    **dict.fromkeys(("unpad", "share_prefixes", "offload_weights"), (False, True)),
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that name parts of one model, or give its values. The engine doesn't keep them."""

    units: Modules | None
    conditional: Modules
    tp_plan: Mapping[str, str] | None
    pp_cuts: Sequence[int | str] | None
    pp_shared: Modules
    fp8_include: Modules
    fp8_exclude: Modules
    weights: str | PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that hold for any model, with the defaults of `parallelize`."""

    dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    bucket_mib: float | None = None
    prefetch_mib: float = 0.0
    keep_gathered: bool = False
    negotiate: bool | None = None
    fuse_wgrad: bool = True
    merge_gemms: bool | None = None
    tp_overlap: OverlapArgument = None
    pp_schedule: Literal["1f1b", "interleaved", "zbv"] = "1f1b"
    recompute: bool | Literal["selective", "offload"] = False
    recompute_blocks: int | None = None
    tile_tokens: int | None = None
    offload_optimizer: bool | float = False
    offload_weights: bool = False
    fp8: bool | Literal["rowwise", "tensorwise"] = False
    quantize: Literal["nf4"] | None = None
    compile: bool | None = None
    cuda_graph: bool | Literal["auto"] | None = None
    kernels: bool | None = None
    tune: bool = False
    unpad: bool = True
    share_prefixes: bool = True
    balance: Literal["global", "bias"] | None = None
    balance_rate: float | None = None
    broadcast_buffers: bool = True
    deterministic: bool = False
    seed: int = 0
    timeout: float = 600.0

    def is_open(self, name: str) -> bool:
        """Whether the user has left an option to tuning."""
        return self.tune and getattr(self, name) is None

    def may(self, name: str) -> bool:
        """Whether a fast path must be installed, because it is on or tuning may turn it on."""
        return bool(getattr(self, name)) or self.is_open(name)

    @property
    def recomputes_in_full(self) -> bool:
        return self.recompute in (True, "offload")

    @property
    def fp8_recipe(self) -> str:
        return self.fp8 if isinstance(self.fp8, str) else "rowwise"

    def fast_paths(self) -> FastPaths:
        """The fast paths that are on before any tuning."""
        from gradloom.core.fast_paths import KERNELS, FastPaths

        own = {name: bool(getattr(self, name)) for name in ("compile", "cuda_graph", "merge_gemms", "tp_overlap")}
        return FastPaths(**own, **dict.fromkeys(KERNELS, bool(self.kernels)))  # type: ignore[arg-type]

    @property
    def uses_atomic_gemm(self) -> bool:
        overlaps = self.tp_overlap.values() if isinstance(self.tp_overlap, Mapping) else [self.tp_overlap]
        return any(
            isinstance(overlap, Overlap) and (overlap.atomic_gemm_ag or overlap.atomic_gemm_rs) for overlap in overlaps
        )

    def graph_blocker(self, layout: Layout) -> str | None:
        """What rules out a CUDA graph for any model."""
        for refusal in _GRAPH_REFUSALS:
            if refusal.applies(replace(self, cuda_graph=True), layout):
                return spell(refusal.problem, Option.as_argument)
        return None

    def check(self, layout: Layout) -> None:
        """Raises for a value that an option can't have, and for a combination that is refused."""
        if not isinstance(layout, Layout):
            raise UsageError(f"layout must be a gradloom.Layout, not {layout!r}.")
        if str(self.dtype) == "torch.float16":
            raise UsageError("fp16 compute needs loss scaling, which gradloom lacks. Use dtype=torch.bfloat16.")
        for name, is_valid, wanted in self._requirements():
            if not is_valid:
                raise OptionError(Option(name), f" must be {wanted}, not {getattr(self, name)!r}.")
        check_refusals(OPTION_REFUSALS, self, layout)

    def _requirements(self) -> Iterator[tuple[str, bool, str]]:
        """Yields an option's name, whether its value is valid, and what that must be."""
        for name in ("dtype", "reduce_dtype"):
            dtype = getattr(self, name)
            yield name, dtype is None or repr(dtype) in _COMPUTE_DTYPES, f"one of None, {', '.join(_COMPUTE_DTYPES)}"
        for name, values in _CHOICES.items():
            yield name, getattr(self, name) in values, f"one of {', '.join(map(repr, values))}"
        yield "bucket_mib", self.bucket_mib is None or _is_between(self.bucket_mib, 0, math.inf), "a positive number"
        yield "prefetch_mib", _is_between(self.prefetch_mib, 0, math.inf), "a positive number"
        yield "timeout", _is_between(self.timeout, 0, math.inf) and self.timeout > 0, "a positive number"
        yield "offload_optimizer", _is_between(self.offload_optimizer, 0, 1), "True, False or a share from 0 to 1"
        for name in ("recompute_blocks", "tile_tokens"):
            value = getattr(self, name)
            yield name, value is None or (type(value) is int and value >= 0), "a whole number that isn't negative"
        rate_is_valid = self.balance_rate is None or _is_between(self.balance_rate, 0, sys.float_info.max)
        yield "balance_rate", rate_is_valid, "a number that isn't negative"


def _is_between(value: object, lowest: float, highest: float) -> bool:
    return isinstance(value, int | float) and lowest <= value <= highest


_GRAPH = Option("cuda_graph", True)
_GRAPH_REFUSALS = (
    Refusal(
        applies=lambda options, layout: options.cuda_graph is True and options.recompute == "offload",
        problem=(_GRAPH, " does not work with ", Option("recompute", "offload"), ", which takes host memory each step"),
        remedy=("use ", Option("recompute", True)),
    ),
    Refusal(
        applies=lambda options, layout: options.cuda_graph is True and options.offload_weights,
        problem=(_GRAPH, " does not work with ", Option("offload_weights"), ", whose copies the host directs"),
        remedy=("leave the graph out",),
    ),
    Refusal(
        applies=lambda options, layout: options.cuda_graph is True and layout.ep > 1,
        problem=(_GRAPH, " does not work with ", Option("ep"), ", under which the host reads each expert's load"),
        remedy=("leave the graph out",),
    ),
    Refusal(
        applies=lambda options, layout: options.cuda_graph is True and layout.pp > 1,
        problem=(_GRAPH, " does not work with ", Option("pp"), ", whose stages' hosts tell each other what they send"),
        remedy=("leave the graph out",),
    ),
)
OPTION_REFUSALS = (
    *_GRAPH_REFUSALS,
    Refusal(
        applies=lambda options, layout: options.balance_rate is not None and options.balance is None,
        problem=(Option("balance_rate"), " has no effect without ", Option("balance")),
        remedy=("add ", Option("balance", "global"), " or ", Option("balance", "bias")),
        error=NoEffectError,
    ),
    Refusal(
        applies=lambda options, layout: options.recompute_blocks is not None and not options.recompute,
        problem=(Option("recompute_blocks"), " has no effect without ", Option("recompute")),
        remedy=("add ", Option("recompute", True)),
        error=NoEffectError,
    ),
    Refusal(
        applies=lambda options, layout: options.tile_tokens and not options.recomputes_in_full,
        problem=(Option("tile_tokens"), " needs ", Option("recompute", True), " or ", Option("recompute", "offload")),
        remedy=("add one of them",),
        error=NoEffectError,
    ),
    Refusal(
        applies=lambda options, layout: options.tile_tokens and not can_tile(layout, bool(options.fp8)),
        problem=(
            *(Option("tile_tokens"), " does not work with "),
            *(Option("tp"), ", ", Option("weight_shards"), " or ", Option("fp8")),
        ),
        remedy=("shard long sequences with ", Option("cp")),
    ),
    Refusal(
        applies=lambda options, layout: options.fp8 and options.offload_weights,
        problem=(Option("fp8"), " does not work with ", Option("offload_weights"), ", as its casts stay on the GPU"),
        remedy=("leave out one of them",),
    ),
    Refusal(
        applies=lambda options, layout: options.tp_overlap and layout.tp == 1,
        problem=(Option("tp_overlap"), " hides tensor-parallel transfers, and there are none"),
        remedy=("set ", Option("tp"), " to 2 or more"),
        error=NoEffectError,
    ),
    Refusal(
        applies=lambda options, layout: options.fp8 and not options.fuse_wgrad,
        problem=(Option("fp8"), " needs ", Option("fuse_wgrad", True)),
        remedy=("leave out ", Option("fuse_wgrad", False)),
    ),
    Refusal(
        applies=lambda options, layout: options.fp8 and options.quantize,
        problem=(Option("fp8"), " does not work with ", Option("quantize"), ", whose weights it would round again"),
        remedy=("leave out one of them",),
    ),
    Refusal(
        applies=lambda options, layout: options.fp8 and options.uses_atomic_gemm,
        problem=(Option("fp8"), " does not work with the atomic GEMM of ", Option("tp_overlap")),
        remedy=("use the split overlaps",),
    ),
    Refusal(
        applies=lambda options, layout: options.merge_gemms and not options.fuse_wgrad,
        problem=(Option("merge_gemms"), " needs ", Option("fuse_wgrad", True)),
        remedy=("leave out ", Option("fuse_wgrad", False)),
    ),
    Refusal(
        applies=lambda options, layout: options.merge_gemms and layout.weight_shards > 1,
        problem=(Option("merge_gemms"), " does not work with ", Option("weight_shards")),
        remedy=("use ", Option("zero", 3), ", or don't merge"),
    ),
    Refusal(
        applies=lambda options, layout: (
            options.recompute == "selective" and options.compile and not traces_whole_blocks(layout)
        ),
        problem=(
            *(Option("recompute", "selective"), " with ", Option("compile", True), " does not work with "),
            *(Option("tp"), ", ", Option("cp"), " or ", Option("weight_shards")),
        ),
        remedy=("use ", Option("recompute", True), " or ", Option("compile", False)),
    ),
)
HF_TRAINER_REFUSALS = (
    Refusal(
        applies=lambda options, layout: layout.pp > 1,
        problem=("A Trainer runs each backward right after its forward, so ", Option("pp"), " can't work"),
        remedy=("use gradloom train",),
    ),
    Refusal(
        applies=lambda options, layout: options.cuda_graph,
        problem=(Option("cuda_graph"), " captures only engine.forward_backward, which a Trainer doesn't call"),
        remedy=("leave it out",),
    ),
)


def recompute_argument(mode: str) -> Any:
    """The `recompute` of `parallelize` for a value of --recompute."""
    return {"none": False, "full": True}.get(mode, mode)


def traces_whole_blocks(layout: Layout) -> bool:
    """Whether a block has no transfers inside it, so that the compiler may recompute it."""
    return layout.tp == layout.cp == layout.weight_shards == 1


def can_tile(layout: Layout, fp8: bool) -> bool:
    """Whether an MLP has no transfers inside it, and no scales that would depend on the tile."""
    return layout.tp == layout.weight_shards == 1 and not fp8


def idle_options(layout: Layout, data_shards: int, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Yields a warning for each option that is set and changes nothing. A job too small to shard is no reason."""
    by_weight = layout.weight_shards > 1
    gathers = layout.gathers_weights or arguments["offload_weights"]
    splits = layout.splits_gradients
    rules = [
        ("tp_plan", arguments["tp_plan"] is not None and layout.tp == 1, "with tp=1"),
        *(
            (name, arguments[name] != () and not arguments["fp8"], "without fp8")
            for name in ("fp8_include", "fp8_exclude")
        ),
        ("pp_schedule", arguments["pp_schedule"] != "1f1b" and layout.pp == 1, "with pp=1"),
        ("pp_cuts", arguments["pp_cuts"] is not None and layout.pp == 1, "with pp=1"),
        ("pp_shared", arguments["pp_shared"] != () and layout.pp == 1, "with pp=1"),
        ("keep_gathered", arguments["keep_gathered"] and not gathers, "where weights stay unsharded"),
        ("prefetch_mib", arguments["prefetch_mib"] and not gathers, "where weights stay unsharded"),
        (
            "negotiate",
            arguments["negotiate"] is not None and not splits and layout.ep == 1,
            "where ranks may always differ",
        ),
        ("conditional", arguments["conditional"] and not splits, "where ranks may always differ"),
        (
            "bucket_mib",
            arguments["bucket_mib"] is not None and layout.zero > 1 and data_shards * layout.cp > 1,
            "where units are buckets",
        ),
        (
            "units",
            arguments["units"] is not None and (by_weight or not (splits or gathers)),
            "on sharding here, and only marks blocks",
        ),
    ]
    for name, idle, where in rules:
        if idle:
            yield f"{name} has no effect {where} ({layout})."
    if layout.pp > 1 and arguments["pp_schedule"] == "zbv" and splits:
        yield (
            "zbv can't put off weight gradients that are reduced in every micro-batch, so its stages idle more. "
            "Use zero=1 without weight_shards."
        )
