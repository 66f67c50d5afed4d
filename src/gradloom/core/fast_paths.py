"""The switches of an engine's optional fast paths.

Each path is installed once and reads its switch at every call, so that tuning can try it and turn it off again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

KERNELS = ("attention_kernel", "layer_kernels", "state_kernels", "cross_entropy_kernel", "adamw_kernel")


@dataclass(kw_only=True)
class FastPaths:
    compile: bool = False
    cuda_graph: bool = False
    merge_gemms: bool = False
    tp_overlap: bool = False
    attention_kernel: bool = False
    """Use FlashAttention 4, if it is installed and supports the model's head size."""
    layer_kernels: bool = False
    """Use the kernels for RMSNorm, SwiGLU and the experts' weight gradients."""
    state_kernels: bool = False
    """Use flash-linear-attention's kernels for short convolutions, the delta rule and Mamba-2."""
    chooses_state_kernels: bool = False
    """Tuning decides on those. Where it leaves them off, transformers must not use them by itself either."""
    cross_entropy_kernel: bool = False
    adamw_kernel: bool = False
    heads: set[tuple[int, torch.dtype]] = field(default_factory=set)
    """The vocabulary size and dtype of each LM head that the chunked loss has run. Tuning checks the kernel there."""
    head_dims: set[int] = field(default_factory=set)
    """The head sizes of the layers that can use gradloom's attention. Tuning checks the kernel there."""

    def switches(self) -> tuple[bool, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, bool))

    def switch(self, path: str, on: bool) -> None:
        setattr(self, path, on)

    @contextmanager
    def as_in(self, other: "FastPaths") -> Iterator[None]:
        """Use the switches of `other` inside a block."""
        before = dict(vars(self))
        vars(self).update(vars(other), heads=self.heads, head_dims=self.head_dims)
        try:
            yield
        finally:
            vars(self).update(before)
