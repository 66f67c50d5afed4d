"""The settings of an engine. `parallelize` documents them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import torch

from gradloom.core.config import Layout, Overlap
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import KERNELS, FastPaths
from gradloom.fp8.choice import RECIPES
from gradloom.model.names import Modules
from gradloom.pipeline import schedules
from gradloom.tensor_parallel.overlap import OverlapArgument

_COMPUTE = (torch.float32, torch.bfloat16, torch.float64)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Those that name parts of one model, or give its values. The engine doesn't keep them."""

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
    dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    bucket_mib: float | None
    prefetch_mib: float
    keep_gathered: bool
    negotiate: bool | None
    fuse_wgrad: bool
    merge_gemms: bool | None
    tp_overlap: OverlapArgument
    pp_schedule: schedules.Name
    recompute: bool | Literal["selective", "offload"]
    offload_optimizer: bool | float
    fp8: bool | Literal["rowwise", "tensorwise"]
    compile: bool | None
    cuda_graph: bool | Literal["auto"] | None
    kernels: bool | None
    tune: bool
    balance: Literal["global", "bias"] | None
    balance_rate: float | None
    broadcast_buffers: bool
    deterministic: bool
    seed: int
    timeout: float

    def is_open(self, name: str) -> bool:
        """Whether the user has left an option to tuning."""
        return self.tune and getattr(self, name) is None

    def may(self, name: str) -> bool:
        """Whether a fast path must be installed, because it is on or tuning may turn it on."""
        return bool(getattr(self, name)) or self.is_open(name)

    @property
    def fp8_recipe(self) -> str:
        return self.fp8 if isinstance(self.fp8, str) else "rowwise"

    def fast_paths(self) -> FastPaths:
        """Before any tuning."""
        own = {name: bool(getattr(self, name)) for name in ("compile", "cuda_graph", "merge_gemms", "tp_overlap")}
        return FastPaths(**own, **dict.fromkeys(KERNELS, bool(self.kernels)))  # type: ignore[arg-type]

    def graph_blocker(self, layout: Layout) -> str | None:
        """What rules out a CUDA graph for any model."""
        if self.recompute == "offload":
            return 'recompute="offload" takes host memory in every step'
        if layout.ep > 1:
            return "under ep, the host reads how many tokens each expert gets"
        return "under pp, the stages' hosts tell each other what they send" if layout.pp > 1 else None

    def check(self, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise UsageError(f"layout must be a gradloom.Layout, not {layout!r}.")
        if self.dtype == torch.float16:
            raise UsageError("fp16 compute needs loss scaling, which gradloom lacks. Use dtype=torch.bfloat16.")
        allowed: dict[str, tuple[object, ...]] = {
            "dtype": (None, *_COMPUTE),
            "reduce_dtype": (None, *_COMPUTE),
            "recompute": (False, True, "selective", "offload"),
            "fp8": (False, True, *RECIPES),
            "pp_schedule": schedules.NAMES,
            "balance": (None, "global", "bias"),
            "cuda_graph": (None, False, True, "auto"),
            **dict.fromkeys(("negotiate", "merge_gemms", "compile", "kernels"), (None, False, True)),
            **dict.fromkeys(("keep_gathered", "fuse_wgrad", "deterministic", "tune"), (False, True)),
        }
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                raise UsageError(f"{name} must be one of {', '.join(map(repr, values))}, not {getattr(self, name)!r}.")
        for name in ("bucket_mib", "prefetch_mib", "timeout"):
            value = getattr(self, name)
            number = isinstance(value, int | float) and (value > 0 if name == "timeout" else value >= 0)
            if not number and (name, value) != ("bucket_mib", None):
                raise UsageError(f"{name} must be a positive number, not {value!r}.")
        if not (isinstance(self.offload_optimizer, int | float) and 0 <= self.offload_optimizer <= 1):
            raise UsageError(
                f"offload_optimizer must be True, False or a share from 0 to 1, not {self.offload_optimizer!r}."
            )
        if self.cuda_graph is True and (blocker := self.graph_blocker(layout)):
            raise UsageError(f"cuda_graph can't be True: {blocker}.")
        if self.balance_rate is not None and not (
            isinstance(self.balance_rate, int | float) and 0 <= self.balance_rate < math.inf
        ):
            raise UsageError(f"balance_rate must be a number that isn't negative, not {self.balance_rate!r}.")
        if self.balance_rate is not None and self.balance is None:
            raise UsageError('balance_rate has no effect without balance="global" or "bias".')
        if self.tp_overlap and layout.tp == 1:
            raise UsageError("tp_overlap hides tensor-parallel transfers, and there are none: set tp to 2 or more.")
        if self.fp8 and not self.fuse_wgrad:
            raise UsageError("fp8 needs fuse_wgrad=True.")
        overlaps = self.tp_overlap.values() if isinstance(self.tp_overlap, Mapping) else [self.tp_overlap]
        if self.fp8 and any(isinstance(x, Overlap) and (x.atomic_gemm_ag or x.atomic_gemm_rs) for x in overlaps):
            raise UsageError("The atomic GEMM has no FP8 form. With fp8, use the split overlaps.")
        if self.merge_gemms and (layout.weight_shards > 1 or not self.fuse_wgrad):
            raise UsageError("merge_gemms needs fuse_wgrad=True, and does not work with weight_shards.")
        if self.recompute == "selective" and self.compile and not traces_whole_blocks(layout):
            raise UsageError(
                'recompute="selective" with compile=True does not work with tp, cp or weight_shards. '
                "Use recompute=True, or one of the two."
            )


def traces_whole_blocks(layout: Layout) -> bool:
    """Whether a block has no transfers inside it, so that the compiler may recompute it."""
    return layout.tp == layout.cp == layout.weight_shards == 1


def idle_options(layout: Layout, data_shards: int, given: Mapping[str, Any]) -> Iterator[str]:
    """What to say of each option that is set and changes nothing. A job too small to shard is no reason."""
    by_weight = layout.weight_shards > 1
    gathers, splits = layout.gathers_weights, layout.splits_gradients
    rules = [
        ("tp_plan", given["tp_plan"] is not None and layout.tp == 1, "with tp=1"),
        *((name, given[name] != () and not given["fp8"], "without fp8") for name in ("fp8_include", "fp8_exclude")),
        ("pp_schedule", given["pp_schedule"] != "1f1b" and layout.pp == 1, "with pp=1"),
        ("pp_cuts", given["pp_cuts"] is not None and layout.pp == 1, "with pp=1"),
        ("pp_shared", given["pp_shared"] != () and layout.pp == 1, "with pp=1"),
        ("keep_gathered", given["keep_gathered"] and not gathers, "where weights stay whole"),
        ("prefetch_mib", given["prefetch_mib"] and not gathers, "where weights stay whole"),
        (
            "negotiate",
            given["negotiate"] is not None and not splits and layout.ep == 1,
            "where ranks may always differ",
        ),
        ("conditional", given["conditional"] and not splits, "where ranks may always differ"),
        (
            "bucket_mib",
            given["bucket_mib"] is not None and layout.zero > 1 and data_shards * layout.cp > 1,
            "where units are buckets",
        ),
        ("units", given["units"] is not None and (by_weight or not splits), "on sharding here, and only marks blocks"),
    ]
    for name, idle, where in rules:
        if idle:
            yield f"{name} has no effect {where} ({layout})."
    if layout.pp > 1 and given["pp_schedule"] == "zbv" and splits:
        yield (
            "zbv can't put off weight gradients that are reduced in every micro-batch, so its stages idle more. "
            "Use zero=1 without weight_shards."
        )
