"""Which of an engine's optional fast paths run. Each is installed once, and asks here at every call, so that tuning
can try it and turn it off again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

KERNELS = ("attention_kernel", "layer_kernels", "cross_entropy_kernel", "adamw_kernel")


@dataclass(kw_only=True)
class FastPaths:
    compile: bool = False
    cuda_graph: bool = False
    merge_gemms: bool = False
    tp_overlap: bool = False
    attention_kernel: bool = False
    """FlashAttention 4, where it is installed and takes the model's heads."""
    layer_kernels: bool = False
    """RMSNorm, SwiGLU and the experts' weight gradients."""
    cross_entropy_kernel: bool = False
    adamw_kernel: bool = False
    heads: set[tuple[int, torch.dtype]] = field(default_factory=set)
    """The columns and dtype of the logits that the chunked loss has met, at which its kernel is checked."""
    attention_widths: set[int] = field(default_factory=set)
    """The sizes of the heads to which a loss could give gradloom's attention, at which its kernel is checked."""

    def switches(self) -> tuple[bool, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, bool))

    def switch(self, path: str, on: bool) -> None:
        setattr(self, path, on)

    @contextmanager
    def as_in(self, other: "FastPaths") -> Iterator[None]:
        before = dict(vars(self))
        vars(self).update(vars(other), heads=self.heads, attention_widths=self.attention_widths)
        try:
            yield
        finally:
            vars(self).update(before)
