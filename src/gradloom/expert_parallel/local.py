"""Running the experts that this rank holds on the tokens that it has, with one grouped GEMM for each projection."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.core import compiler_compat
from gradloom.core.transformers_compat import experts_activation, experts_norm
from gradloom.grads.grouped import Copies, Grouped, Groups
from gradloom.grads.ledger import cast
from gradloom.model.adapters import active_factors
from gradloom.model.experts import projections

_RANK_MULTIPLE = 8
"""torch's grouped GEMM needs rows that are multiples of 16 bytes."""


class Permutation(NamedTuple):
    """The pairs of a token and one of its experts, sorted by expert. Each pair is one row of the grouped GEMMs."""

    choices: Tensor
    """Each pair's index in the flattened [tokens, k] choices."""
    expert_ids: Tensor
    tokens: Copies
    groups: Groups
    """Where each expert's rows end."""

    @classmethod
    def of(cls, expert_ids: Tensor, num_experts: int, tokens_per_expert: Sequence[int] | None = None) -> "Permutation":
        """Sort these [tokens, k] choices. With `tokens_per_expert`, the id `num_experts` may stand for no expert."""
        sorted_ids, choices = expert_ids.flatten().sort(stable=True)
        if tokens_per_expert is not None:
            sorted_ids = sorted_ids[: sum(tokens_per_expert)]
            choices = choices[: sum(tokens_per_expert)]
        all_ids = torch.arange(num_experts, device=expert_ids.device, dtype=expert_ids.dtype)
        ends = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)
        tokens = Copies.of(choices // expert_ids.shape[1], len(expert_ids))
        return cls(choices, sorted_ids, tokens, Groups(ends, tokens_per_expert))


def activation(experts: Any, inner: Tensor, bias: Tensor | None, weights: Tensor | None) -> Tensor:
    """Compute all that lies between an expert's two GEMMs."""
    if bias is not None:
        inner = inner + cast(bias, inner.dtype)
    if weights is not None and getattr(experts, "weighs_inputs", False):
        return cast(experts_activation(experts, inner * weights), inner.dtype)
    active = experts_activation(experts, inner)
    return cast(active if weights is None else active * weights, inner.dtype)


class LocalExperts:
    def __init__(
        self, experts: Any, adapters: Sequence[Any], grouped: Grouped, first_expert: int, compiling: Callable[[], bool]
    ) -> None:
        """`adapters` are the LoRA wrappers whose updates are computed here. `first_expert` is the id that this rank's
        first expert has in the full layer."""
        self._adapters = adapters
        self._experts = experts
        self._grouped = grouped
        self._first_expert = first_expert
        self._compiling = compiling
        self._compiled: Any = None

    def __call__(self, x: Tensor, weights: Tensor, permutation: Permutation, may_compile: bool = True) -> Tensor:
        """Return, for each token, the weighted sum of its experts' results."""
        experts = self._experts
        up, down = projections(experts)
        norm = experts_norm(experts)
        weights = weights.reshape(-1, 1).index_select(0, permutation.choices)
        inner = self._project(x, up, permutation.groups, permutation.tokens)
        # The compiler would make a graph of its own for no row, and for one.
        activate = self._compiled_activation if may_compile and len(inner) > 1 and self._compiling() else activation
        # The weights come ahead of the second GEMM, so that backward doesn't need that GEMM's much wider result.
        active = activate(experts, inner, self._bias(up, permutation), None if norm else weights)
        out = self._project(active, down, permutation.groups)
        if (bias := self._bias(down, permutation)) is not None:
            out = out + cast(bias if norm else bias * weights, out.dtype)
        if norm:
            normed = norm(out, permutation.expert_ids + self._first_expert)
            out = cast(normed * weights, out.dtype)
        return permutation.tokens.unpermute(out)

    def _project(self, x: Tensor, projection: str, groups: Groups, copies: Copies | None = None) -> Tensor:
        """LoRA adds two narrow grouped GEMMs, so that no tensor of the weight's size is made or gets a gradient."""
        grouped = self._grouped
        out = grouped.linear(x, getattr(self._experts, projection), groups, copies)
        for wrapper in self._adapters:
            for left, right, scale in active_factors(wrapper) if wrapper.parameter_name == projection else ():
                padding = -left.shape[-1] % _RANK_MULTIPLE
                left = F.pad(left, (0, padding)).contiguous()
                right = F.pad(right, (0, 0, 0, padding)).contiguous()
                first, second = (left, right) if grouped.transposed else (right, left)
                out = out + grouped.linear(grouped.linear(x, first, groups, copies) * scale, second, groups)
        return out

    def _bias(self, projection: str, permutation: Permutation) -> Tensor | None:
        if not self._experts.has_bias:
            return None
        return self._grouped.biases(getattr(self._experts, f"{projection}_bias"), permutation.expert_ids)

    def _compiled_activation(self, experts: Any, *tensors: Tensor | None) -> Tensor:
        if self._compiled is None:
            self._compiled = torch.compile(activation)
        for tensor in tensors:
            if tensor is not None:
                compiler_compat.mark_dynamic(tensor, 0)
        return self._compiled(experts, *tensors)
