"""The experts of MoE layers: how their weights are sharded, and their forward.

Either each rank has a slice of every expert's features, as of an MLP, and runs it on all tokens. Or the experts are
left unsharded here, and each rank hands them only its own tokens. The router always sees all tokens.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core import compiler_compat
from gradloom.core.overrides import overridden
from gradloom.core.spec import Slicing, ceil_div
from gradloom.model.adapters import expert_lora_factors, unwrap, wrappers
from gradloom.model.experts import ExpertWeights
from gradloom.model.formulas import sums_over_features
from gradloom.tensor_parallel.collectives import Site, identity, redistribute
from gradloom.tensor_parallel.placements import PARTIAL, PARTIAL_GRAD, REPLICATE, SHARD_TOKENS, Placement

_ALIGNMENT = 8


class TpExperts:
    """An experts module. As a region does, it redistributes its input and output around its own code."""

    def __init__(self, name: str, outermost: nn.Module, by_token: bool) -> None:
        self.name = name
        self.wrappers = wrappers(outermost)
        self.module = unwrap(outermost)
        self.weights = ExpertWeights(self.module)
        self.by_token = by_token and self.weights.routed
        self.input: Placement = REPLICATE
        self.inner_input: Placement = SHARD_TOKENS if self.by_token else PARTIAL_GRAD
        self.inner_output: Placement = SHARD_TOKENS if self.by_token else PARTIAL
        self.output: Placement = REPLICATE
        self.slicings: dict[nn.Parameter, Slicing] = {}
        """The slicings of the sharded parameters. The output bias and LoRA's other factors have partial gradients."""
        self.share = 1.0
        """This rank's part of the experts' arithmetic."""

    def shard(self, tp: int, rank: int) -> bool:
        """Set `slicings` and `share`. Return False if the experts have to stay replicated."""
        if self.by_token:
            self.share = 1 / tp
            return True
        weights = self.weights
        features = Slicing.even(weights.width, tp, rank)
        if weights.width % 4 == 0:  # Grouped GEMMs need rows that are multiples of 16 bytes, as this gives in fp32.
            features = replace(features, size=ceil_div(features.size, _ALIGNMENT) * _ALIGNMENT)
        if not sums_over_features(weights, padded=features.size * tp != weights.width):
            return False
        by_name = _weight_slicings(weights, features)
        self.slicings = {getattr(self.module, name): slicing for name, slicing in by_name.items()}
        self.share = features.size / weights.width
        for lora in map(expert_lora_factors, self.wrappers):
            if lora is None or lora[0] not in (weights.up, weights.down):
                return False
            name, spanning = lora
            slicing = by_name[name]
            factors, dim = spanning[slicing.dim]
            if any(factor.shape[dim] != getattr(self.module, name).shape[slicing.dim] for factor in factors):
                return False
            self.slicings |= dict.fromkeys(factors, replace(slicing, dim=dim))
        return True


def _weight_slicings(weights: ExpertWeights, features: Slicing) -> dict[str, Slicing]:
    """Return the slicings by parameter name, given a rank's part of each expert's features."""
    up = features
    if weights.has_gate:
        up = features.interleaved(2) if weights.interleaved else Slicing.packed([(weights.width, features)] * 2)
    outputs, inputs = (2, 1) if weights.transposed else (1, 2)
    slicings = {weights.up: replace(up, dim=outputs), weights.down: replace(features, dim=inputs)}
    if weights.has_bias:
        slicings[weights.up_bias] = replace(up, dim=1)
    return slicings


class ExpertsForward:
    """Takes and returns all tokens. The routing weights are replicated, as is their gradient."""

    def __init__(self, experts: TpExperts, site: Site) -> None:
        self.experts = experts
        self.site = site
        self.inner = experts.module.forward
        self.params = list((experts.wrappers or [experts.module])[0].parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        experts, site = self.experts, self.site
        hidden, *routing = experts.weights.take_arguments(args, kwargs, site.name)
        x = redistribute(hidden, experts.input, experts.inner_input, site)
        if routing:
            index, weights, *more = routing
            routing = [index, redistribute(weights, REPLICATE, experts.inner_input, site), *more]
        if experts.by_token:
            out = self._on_own_tokens(math.prod(hidden.shape[:-1]), x.squeeze(0), routing, kwargs)[None]
        elif experts.weights.has_bias:
            out = _with_one_bias(self, x.flatten(0, -2), *routing, **kwargs)
        else:
            out = self.inner(x.flatten(0, -2), *routing, **kwargs)
        out = redistribute(out, experts.inner_output, experts.output, site, tokens=hidden.shape[:-1], check_input=False)
        return out.view(hidden.shape)

    def _with_one_bias(self, *args: Any, **kwargs: Any) -> Tensor:
        """The ranks' outputs are summed, so only the first rank adds the bias."""
        module = self.experts.module
        name = self.experts.weights.down_bias
        with overridden(module, name, getattr(module, name) * int(self.site.rank == 0)):
            return self.inner(*args, **kwargs)

    def _on_own_tokens(self, tokens: int, x: Tensor, routing: list[Tensor], kwargs: dict[str, Any]) -> Tensor:
        """Run the experts on this rank's shard of the tokens, without its padding."""
        index, weights, *more = routing
        length = len(x)
        index = index.reshape(tokens, -1)[self.site.rank * length : (self.site.rank + 1) * length]
        out = self.inner(x[: len(index)], index, weights.squeeze(0)[: len(index)], *more, **kwargs)
        is_idle = torch.is_grad_enabled() and not out.requires_grad and any(p.requires_grad for p in self.params)
        out = _DependOn.apply(out, x, weights, out.new_empty(0).requires_grad_() if is_idle else None)
        return F.pad(out, (0, 0, 0, length - len(index)))


_with_one_bias = compiler_compat.never_compiled(ExpertsForward._with_one_bias)


class _DependOn(torch.autograd.Function):
    """Makes a result depend on inputs that it may not have read, so that a rank without tokens runs the same
    collectives in backward as the others."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, first: Tensor, second: Tensor, third: Tensor | None) -> Tensor:
        # Reading this starts the block's recomputation, and so its collectives, at the same point on all ranks.
        ctx.save_for_backward(result.new_empty(0))
        return identity(result)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return dy, None, None, None
