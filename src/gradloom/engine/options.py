"""The settings of an engine. `parallelize` documents them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from gradloom.core.config import Layout
from gradloom.core.errors import UsageError

_COMPUTE = (torch.float32, torch.bfloat16, torch.float64)


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    bucket_mib: float | None
    prefetch_mib: float
    keep_gathered: bool
    negotiate: bool | None
    fuse_wgrad: bool
    merge_gemms: bool
    tp_overlap: Any
    recompute: bool | Literal["selective"]
    compile: bool
    cuda_graph: bool | Literal["auto"]
    kernels: bool
    deterministic: bool
    seed: int
    timeout: float

    def check(self, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise UsageError(f"layout must be a gradloom.Layout, not {layout!r}.")
        if self.dtype == torch.float16:
            raise UsageError("fp16 compute needs loss scaling, which gradloom lacks. Use dtype=torch.bfloat16.")
        allowed: dict[str, tuple[object, ...]] = {
            "dtype": (None, *_COMPUTE),
            "reduce_dtype": (None, *_COMPUTE),
            "recompute": (False, True, "selective"),
            "cuda_graph": (False, True, "auto"),
            "negotiate": (None, False, True),
            **dict.fromkeys(
                ("keep_gathered", "fuse_wgrad", "merge_gemms", "compile", "kernels", "deterministic"), (False, True)
            ),
        }
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                raise UsageError(f"{name} must be one of {', '.join(map(repr, values))}, not {getattr(self, name)!r}.")
        for name in ("bucket_mib", "prefetch_mib", "timeout"):
            value = getattr(self, name)
            number = isinstance(value, int | float) and (value > 0 if name == "timeout" else value >= 0)
            if not number and (name, value) != ("bucket_mib", None):
                raise UsageError(f"{name} must be a positive number, not {value!r}.")
        if self.tp_overlap and layout.tp == 1:
            raise UsageError("tp_overlap hides tensor-parallel transfers, and there are none: set tp to 2 or more.")
        cut = layout.tp > 1 or layout.weight_shards > 1
        if self.merge_gemms and (cut or not self.fuse_wgrad):
            raise UsageError("merge_gemms needs fuse_wgrad=True, and does not work with tp or weight_shards.")
        if self.recompute == "selective" and self.compile and (cut or self.merge_gemms):
            raise UsageError(
                'recompute="selective" with compile=True does not work with tp, weight_shards or merge_gemms. '
                "Use recompute=True, or one of the two."
            )
