"""The forwards of experts and routers, and of the regions whose gradients are summed over ranks where they begin.

A column layer sums its input's gradient over the ranks, and a row layer its output. A *summing* region does that once
for all that it holds. Latent attention is one, since layers that aren't cut feed its heads. A mixture is one too, and
it also sums its output once, for the routed and the shared experts together. Only its router gets whole gradients,
because the router's loss is whole on every rank.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.core.overrides import overridden
from gradloom.tensor_parallel.cuts import ceil_div
from gradloom.tensor_parallel.experts import DOWN_BIAS, Experts
from gradloom.tensor_parallel.functions import Site
from gradloom.tensor_parallel.graph_check import TERMS, TOKENS, UNSEEN, WHOLE, is_eager, mark
from gradloom.tensor_parallel.layers import Columns, Context, RegionForward, has_all_tokens, input_name, is_split
from gradloom.tensor_parallel.transfers import Moves, Tie, Transfer

_SUM_GRADIENT, _SUM = Moves("keep", "all_reduce"), Moves("all_reduce", "keep")
_SLICE, _GATHER = Moves("slice", "all_gather"), Moves("all_gather", "slice")
_KEEP = Moves("keep", "keep")


class _Mover:
    def __init__(self, site: Site, context: Context) -> None:
        self.site, self.context = site, context

    def __call__(self, x: Tensor, moves: Moves, before: str, after: str, tokens: int | None = None) -> Tensor:
        """Returns a matrix. The states are for the check of the autograd graph."""
        flat = x.reshape(-1, x.shape[-1])
        out = Transfer.apply(flat, self.site, moves.forward, moves.backward, len(flat) if tokens is None else tokens)
        if is_eager():
            mark(out, self.context, self.site.schedule.name, before, [after])
        return out


class ExpertsForward:
    """Takes whole tokens. What it wraps sees this rank's features of all tokens, or if `spread`, this rank's tokens."""

    def __init__(self, experts: Experts, site: Site, context: Context) -> None:
        self.module, self.inner, self.move = experts.module, experts.module.forward, _Mover(site, context)
        self.spread, self.summed_later, self.has_bias = experts.spread, experts.summed_later, experts.has_bias
        self.rank, self.size, self.count = site.rank, site.size, 3 if experts.routed else 1
        self.names = list(inspect.signature(type(self.module).forward).parameters)[1 : 1 + self.count]
        self.params = list((experts.wrappers or [self.module])[0].parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden, *routing = self._arguments(args, kwargs)
        run = self._own_tokens if self.spread else self._own_features
        return run(hidden, routing, kwargs).view(hidden.shape)

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Takes them out of `kwargs`: by the class's names, or else by what they hold."""
        found = list(args)
        for position in range(len(args), self.count):
            fitting = [key for key, value in kwargs.items() if _may_be(position, key, value)]
            if self.names[position] not in kwargs and len(fitting) != 1:
                raise GradloomError(
                    f"{self.move.site.schedule.name} was called without {self.names[position]!r}. Under tensor "
                    f"parallelism, pass it {', '.join(self.names)}, by position or by these names."
                )
            found.append(kwargs.pop(self.names[position] if self.names[position] in kwargs else fitting[0]))
        return found

    def _own_features(self, hidden: Tensor, routing: list[Tensor], kwargs: dict[str, Any]) -> Tensor:
        move, outside = self.move, TERMS if self.summed_later else WHOLE
        hidden = move(hidden, _KEEP if self.summed_later else _SUM_GRADIENT, outside, UNSEEN)
        if routing:
            routing = [routing[0], move(routing[1], _SUM_GRADIENT, WHOLE, UNSEEN), *routing[2:]]
        out = (
            _with_one_bias(self, hidden, *routing, **kwargs)
            if self.has_bias
            else self.inner(hidden, *routing, **kwargs)
        )
        return move(out, _KEEP if self.summed_later else _SUM, UNSEEN, outside)

    def _with_one_bias(self, *args: Any, **kwargs: Any) -> Tensor:
        """The ranks' outputs are summed, so only the first adds the bias."""
        with overridden(self.module, DOWN_BIAS, getattr(self.module, DOWN_BIAS) * int(self.rank == 0)):
            return self.inner(*args, **kwargs)

    def _own_tokens(self, hidden: Tensor, routing: list[Tensor], kwargs: dict[str, Any]) -> Tensor:
        move, outside, (index, weights, *more) = self.move, TERMS if self.summed_later else WHOLE, routing
        tokens = math.prod(hidden.shape[:-1])
        rows = ceil_div(tokens, self.size)
        index = index.reshape(tokens, -1)[self.rank * rows : (self.rank + 1) * rows]
        hidden = move(hidden, Moves("slice", "unslice") if self.summed_later else _SLICE, outside, UNSEEN)
        weights = move(weights, _SLICE, WHOLE, UNSEEN)
        out = self.inner(hidden[: len(index)], index, weights[: len(index)], *more, **kwargs)
        idle = torch.is_grad_enabled() and not out.requires_grad and any(p.requires_grad for p in self.params)
        out = Tie.apply(out, hidden, weights, out.new_empty(0).requires_grad_() if idle else None)
        out = F.pad(out, (0, 0, 0, rows - len(index)))
        return move(out, Moves("unslice", "slice") if self.summed_later else _GATHER, UNSEEN, outside, tokens)


_with_one_bias = compiler_compat.never_compiled(ExpertsForward._with_one_bias)


def _may_be(position: int, name: str, value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_floating_point() == (position == 1):
        return False
    return position == 1 or ("weight" in name or "score" in name) == (position == 2)


class RouterForward:
    """Its input's gradient is whole, among the experts' terms of a sum. So each rank keeps only its own tokens'."""

    def __init__(self, module: nn.Module, site: Site, context: Context, scales_tokens: bool) -> None:
        """With `scales_tokens`, its first result multiplies the experts' input, so the experts never see it."""
        self.inner, self.input_name, self.move = module.forward, input_name(module), _Mover(site, context)
        self.scales_tokens = scales_tokens

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs[self.input_name]
        masked = self.move(x, Moves("keep", "mask"), TERMS, WHOLE).view(x.shape)
        result = _call_with(self.inner, x, masked, args, kwargs)
        if not self.scales_tokens:
            return result
        return self.move(result[0], _SUM_GRADIENT, WHOLE, TERMS).view(result[0].shape), *result[1:]


def _call_with(fn: Callable[..., Any], old: Tensor, new: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return fn(*[new if arg is old else arg for arg in args], **{k: new if v is old else v for k, v in kwargs.items()})


class SummingForward(RegionForward):
    def __init__(
        self,
        module: nn.Module,
        context: Context,
        random: bool,
        families: list[Columns],
        site: Site,
        *,
        split: bool,
        mixture: bool,
        own_tokens: bool,
    ) -> None:
        """With `own_tokens`, a rank's terms are zero outside its own tokens, and there is nothing to sum."""
        super().__init__(module, context, random, families, site, -1)
        self.move, self.split, self.mixture = _Mover(site, context), split, mixture
        self.entry, self.exit = _SUM_GRADIENT, _SUM
        if split and own_tokens:
            self.entry, self.exit = _GATHER, Moves("slice", "unslice")
        elif split:
            self.entry, self.exit = Moves("all_gather", "reduce_scatter"), Moves("reduce_scatter", "all_gather")

    def _on_whole(self, *args: Any, **kwargs: Any) -> Any:
        site, outside = self.move.site, TOKENS if self.split else WHOLE
        x = self.split_input(args, kwargs) if self.split else args[0] if args else kwargs[self.input_name]
        tokens = self.context.need_tokens(site) if self.split else tuple(x.shape[:-1])
        self.context.rng.use(False)
        whole = self.move(x, self.entry, outside, TERMS, math.prod(tokens)).view(*tokens, x.shape[-1])
        result = _call_with(self.inner, x, whole, args, kwargs)
        out = result[0] if isinstance(result, tuple) else result
        if not self.mixture:
            if self.split and not is_split(out, tokens, site.size):
                raise self.bad_output()
            return result
        if not has_all_tokens(out, tokens):
            raise self.bad_output()
        summed = self.move(out, self.exit, TERMS, outside)
        out = summed[None] if self.split else summed.view(out.shape)
        return (out, *result[1:]) if isinstance(result, tuple) else out


class OnSharedStream:
    """For what isn't cut in a summing region. All ranks draw alike for it, also after a column layer."""

    def __init__(self, module: nn.Module, context: Context) -> None:
        self.inner, self.rng = module.forward, context.rng

    def forward(self, input: Tensor) -> Tensor:
        own = self.rng.own
        self.rng.use(False)
        out = self.inner(input)
        self.rng.use(own)
        return out
