"""The experts of MoE layers: how their weights are sharded, and their forward.

Either each rank has a slice of every expert's features, as of an MLP, and runs it on all tokens. Or the experts are
left unsharded here, and each rank hands them only its own tokens. The router always sees all tokens.
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.core.overrides import overridden
from gradloom.core.spec import Slicing
from gradloom.model.experts import is_experts
from gradloom.model.patches import foreign_forward
from gradloom.tensor_parallel import inspection, placements
from gradloom.tensor_parallel.collectives import Site, identity, redistribute
from gradloom.tensor_parallel.placements import PARTIAL, PARTIAL_GRAD, REPLICATE, SHARD_TOKENS, Placement, even_slicing

_DOWN = "down_proj"
_DOWN_BIAS = "down_proj_bias"
_ALIGNMENT = 8
_verdicts: dict[tuple[Any, ...], bool] = {}


class ShardedExperts:
    """An experts module. As a region does, it redistributes its input and output around its own code."""

    def __init__(self, name: str, outermost: nn.Module, by_token: bool) -> None:
        self.name = name
        self.wrappers = inspection.peft_wrappers(outermost)
        self.module = module = inspection.unwrap(outermost)
        self.routed = is_experts(module)
        """False for dense experts, which take every token for every expert, and no routing arguments."""
        self.by_token = by_token and self.routed
        self.input: Placement = REPLICATE
        self.inner_input: Placement = SHARD_TOKENS if self.by_token else PARTIAL_GRAD
        self.inner_output: Placement = SHARD_TOKENS if self.by_token else PARTIAL
        self.output: Placement = REPLICATE
        self.has_bias = self.routed and module.has_bias
        self.transposed = not self.routed or module.is_transposed
        self.up = "up_proj" if self.routed and not module.has_gate else "gate_up_proj"
        down = getattr(module, _DOWN)
        self.count, self.hidden, self.width = (down.mT if self.transposed else down).shape
        self.slicings: dict[nn.Parameter, Slicing] = {}
        """The slicings of the sharded parameters. The output bias and LoRA's other factors have partial gradients."""
        self.share = 1.0
        """This rank's part of the experts' arithmetic."""

    def shard(self, tp: int, rank: int) -> bool:
        """Set `slicings` and `share`. Return False if the experts have to stay replicated."""
        if self.by_token:
            self.share = 1 / tp
            return True
        features = even_slicing(self.width, tp, rank)
        if self.width % 4 == 0:  # Grouped GEMMs need rows that are multiples of 16 bytes, as this width gives in fp32.
            features = replace(features, size=placements.ceil_div(features.size, _ALIGNMENT) * _ALIGNMENT)
        by_name = self.weight_slicings(features, self.width)
        params = dict(self.module.named_parameters())
        expected = {*by_name, _DOWN_BIAS} if self.has_bias else set(by_name)
        if params.keys() != expected or not _shards_add_up(self, padded=features.size * tp != self.width):
            return False
        self.slicings = {params[name]: slicing for name, slicing in by_name.items()}
        self.share = features.size / self.width
        for lora in map(inspection.expert_lora_factors, self.wrappers):
            if lora is None or lora[0] not in (self.up, _DOWN):
                return False
            name, spanning = lora
            slicing = by_name[name]
            factors, dim = spanning[slicing.dim]
            if any(factor.shape[dim] != params[name].shape[slicing.dim] for factor in factors):
                return False
            self.slicings |= dict.fromkeys(factors, replace(slicing, dim=dim))
        return True

    def weight_slicings(self, features: Slicing, width: int) -> dict[str, Slicing]:
        """Return the slicings by parameter name, given a rank's part of each expert's `width` features."""
        up = features
        if self.up == "gate_up_proj" and getattr(self.module, "is_concatenated", True):
            up = placements.packed_slicing([(width, features)] * 2)
        elif self.up == "gate_up_proj":
            up = placements.interleaved_slicing(features, 2)
        outputs, inputs = (2, 1) if self.transposed else (1, 2)
        slicings = {self.up: replace(up, dim=outputs), _DOWN: replace(features, dim=inputs)}
        if self.has_bias:
            slicings[f"{self.up}_bias"] = replace(up, dim=1)
        return slicings


def _shards_add_up(experts: ShardedExperts, padded: bool) -> bool:
    """Whether the shards' outputs sum to the unsharded experts' output. They don't if each expert ends in a norm."""
    module = experts.module
    if foreign_forward(module) or getattr(module, "has_post_expert_norm", False):
        return False
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    activation = type(getattr(module, "act_fn", None))
    key = type(module).forward, type(module), repr(module), activation, repr(settings), padded
    if key not in _verdicts:
        try:
            _verdicts[key] = inspection.on_new_thread(lambda: _try_two_shards(experts, padded))
        except Exception:  # A forward that can't take small weights may raise anything.
            _verdicts[key] = False
    return _verdicts[key]


def _try_two_shards(experts: ShardedExperts, padded: bool) -> bool:
    """Run the class's own forward on small random weights, with one token for each expert."""
    module = experts.module
    generator = torch.Generator().manual_seed(0)
    count = experts.count
    hidden = 4
    width = 5 if padded else 6

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    up_width = width if experts.up == "up_proj" else 2 * width
    full = {experts.up: draw(count, up_width, hidden), _DOWN: draw(count, hidden, width)}
    full = {name: weight.mT if experts.transposed else weight for name, weight in full.items()}
    if experts.has_bias:
        full |= {f"{experts.up}_bias": draw(count, up_width), _DOWN_BIAS: draw(count, hidden)}
    # Some models have further experts without weights, which return their input.
    counts = (value for name, value in vars(module).items() if "experts" in name and type(value) is int)
    tokens = max([count, *counts]) if experts.routed else count
    inputs = [draw(tokens, hidden)]
    if experts.routed:
        inputs += [torch.arange(tokens, device="cpu")[:, None], draw(tokens, 1)]
    sizes = {name: hidden for name in ("hidden_size", "hidden_dim") if name in vars(module)}

    def run(weights: dict[str, Tensor]) -> Tensor:
        return inspect.unwrap(type(module).forward)(inspection.copy_with(module, weights | sizes), *inputs)

    error = -run(full)
    for rank in range(2):
        shards = {_DOWN_BIAS: full[_DOWN_BIAS] / 2} if experts.has_bias else {}
        for name, slicing in experts.weight_slicings(even_slicing(width, 2, rank), width).items():
            # Ones in the padding of the second weight expose an activation that doesn't map 0 to 0.
            shards[name] = placements.local_shard(full[name], slicing, padding=float(name == _DOWN))
        error += run(shards)
    return bool(error.abs().max() < 1e-3)


class ExpertsForward:
    """Takes and returns all tokens. The routing weights are replicated, as is their gradient."""

    def __init__(self, experts: ShardedExperts, site: Site) -> None:
        self.experts = experts
        self.site = site
        self.inner = experts.module.forward
        names = list(inspect.signature(type(experts.module).forward).parameters)
        self.names = names[1:4] if experts.routed else names[1:2]
        self.params = list((experts.wrappers or [experts.module])[0].parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        experts, site = self.experts, self.site
        hidden, *routing = self._arguments(args, kwargs)
        x = redistribute(hidden, experts.input, experts.inner_input, site)
        if routing:
            index, weights, *more = routing
            routing = [index, redistribute(weights, REPLICATE, experts.inner_input, site), *more]
        if experts.by_token:
            out = self._on_own_tokens(math.prod(hidden.shape[:-1]), x.squeeze(0), routing, kwargs)[None]
        elif experts.has_bias:
            out = _with_one_bias(self, x.flatten(0, -2), *routing, **kwargs)
        else:
            out = self.inner(x.flatten(0, -2), *routing, **kwargs)
        out = redistribute(out, experts.inner_output, experts.output, site, tokens=hidden.shape[:-1], check_input=False)
        return out.view(hidden.shape)

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the hidden state, the experts' indices and the routing weights. Those that were passed by keyword are
        taken out of `kwargs`, by the class's names for them or else by what they hold."""
        values = list(args)
        for position in range(len(args), len(self.names)):
            name = self.names[position]
            fitting = [name] if name in kwargs else [key for key in kwargs if _may_be(position, key, kwargs[key])]
            if len(fitting) != 1:
                raise GradloomError(
                    f"{self.site.name} was called without {name!r}. Under tensor parallelism, pass it "
                    f"{', '.join(self.names)}, by position or by these names."
                )
            values.append(kwargs.pop(fitting[0]))
        return values

    def _with_one_bias(self, *args: Any, **kwargs: Any) -> Tensor:
        """The ranks' outputs are summed, so only the first rank adds the bias."""
        module = self.experts.module
        with overridden(module, _DOWN_BIAS, getattr(module, _DOWN_BIAS) * int(self.site.rank == 0)):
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


def _may_be(position: int, name: str, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    if position == 1:
        return not value.is_floating_point()
    return value.is_floating_point() and ("weight" in name or "score" in name) == (position == 2)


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
