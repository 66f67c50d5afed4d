"""The forwards that replace those of cut layers, and of the regions and blocks around them.

All of this may be traced by torch.compile. Names are read only in eager mode, or each block would get its own graph.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.grads.linear import can_join, gemm_of
from gradloom.grads.merged import own_values
from gradloom.grads.siblings import Siblings
from gradloom.model.using import using
from gradloom.tensor_parallel.cuts import ceil_div, real_length
from gradloom.tensor_parallel.dropout import RngTracker
from gradloom.tensor_parallel.functions import MAX_SIBLINGS, Column, Gather, Lookup, Row, Site, Split
from gradloom.tensor_parallel.graph_check import FEATURES, TERMS, TOKENS, WHOLE, is_eager, mark
from gradloom.tensor_parallel.structure import Layer
from gradloom.tensor_parallel.styles import Style

_CHECKPOINT = "_gradient_checkpointing_func"


class Context:
    """What the layers of one model share."""

    def __init__(self, rng: RngTracker, sharded_weights: bool) -> None:
        self.rng, self.sharded_weights = rng, sharded_weights
        self.tokens: tuple[int, ...] | None = None
        """The whole leading shape of the running block's input, while that is split."""

    def with_tokens(self, tokens: tuple[int, ...] | None, fn: Callable[..., Any], *args: Any) -> Any:
        outer, self.tokens = self.tokens, tokens
        try:
            return fn(*args)
        finally:
            self.tokens = outer

    def need_tokens(self, site: Site) -> tuple[int, ...]:
        if self.tokens is None:
            raise GradloomError(
                f"{site.schedule.name} ran outside its block's call, where sequence_parallel can't tell how its input "
                "is split. Call the whole model, and checkpoint whole blocks (recompute=True), not parts of them."
            )
        return self.tokens


def _autocast(x: Tensor) -> Tensor:
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _outside(site: Site, split: bool) -> str:
    """The state of a column layer's input, or of a row layer's output."""
    return TOKENS if split else WHOLE if site.schedule.sums else TERMS


def split_tokens(whole: Tensor, site: Site, context: Context) -> Tensor:
    tokens = math.prod(whole.shape[:-1])
    part = Split.apply(whole.reshape(1, tokens, whole.shape[-1]), site, 1, ceil_div(tokens, site.size))
    if is_eager():
        mark(part, context, site.schedule.name, WHOLE, [TOKENS])
    return part


def gather_tokens(part: Tensor, tokens: Sequence[int], site: Site, context: Context) -> Tensor:
    whole = Gather.apply(part, site, 1, math.prod(tokens))
    if is_eager():
        mark(whole, context, site.schedule.name, TOKENS, [WHOLE])
    return whole.view(*tokens, part.shape[-1])


def is_split(x: Any, tokens: Sequence[int], size: int) -> bool:
    return (
        isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] == 1 and x.shape[1] == ceil_div(math.prod(tokens), size)
    )


def has_all_tokens(x: Any, tokens: tuple[int, ...]) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and tuple(x.shape[:-1]) in (tokens, (math.prod(tokens),))


def _gather_features(part: Tensor, total: int, site: Site, context: Context) -> Tensor:
    whole = Gather.apply(part, site, part.dim() - 1, total)
    if is_eager():
        mark(whole, context, site.schedule.name, FEATURES, [WHOLE])
    return whole


class Columns(Siblings):
    """Column layers that read one input. While their region runs, the first call computes all, with one transfer."""

    def __init__(self, site: Site, context: Context, state: str, shared: bool = False) -> None:
        super().__init__(site.modules)
        self.site, self.context, self.state, self._shared = site, context, state, shared
        self.can_merge = len(site.modules) > 1 and not (site.transposed or context.sharded_weights)
        self._due = False
        self._held: ExitStack | None = None

    def open(self) -> None:
        self._due = self.may_share()

    def close(self) -> None:
        self._due = False
        self.drop()

    def output(self, x: Tensor, index: int, split: bool) -> Tensor | None:
        if self._due:
            self._due = False
            self.keep(x, self.project(x, split)[: len(self.layers)])
        return self.take(x, index)

    def gather_input(self, part: Tensor) -> Tensor | None:
        """The whole of a split input, gathered behind these layers' GEMMs, whose outputs then wait for their calls."""
        if not self._due:
            return None
        self._due = False
        *outs, whole = self.project(part, True)
        self.keep(whole, outs)
        return whole

    def project(self, x: Tensor, split: bool) -> tuple[Tensor, ...]:
        if self.context.sharded_weights or is_eager():
            return _project_eagerly(self, x, split)
        return self._compute(x, split)

    def _compute(self, x: Tensor, split: bool) -> tuple[Tensor, ...]:
        site, weights = self.site, self.site.weights()
        tokens = self.context.need_tokens(site) if split else None
        merged = self.can_merge and site.schedule.fast.merge_gemms and all(w.requires_grad for w in weights)
        merged = merged and can_join(site.modules)
        outs = Column.apply(_autocast(x), *weights, *[None] * (MAX_SIBLINGS - len(weights)), site, tokens, merged)
        return (*own_values(outs[: len(weights)]), *outs[len(weights) :]) if merged else outs

    def _project_eagerly(self, x: Tensor, split: bool) -> tuple[Tensor, ...]:
        site = self.site
        with ExitStack() as stack:
            stack.enter_context(using(*(x.weight for x in site.modules if not gemm_of(x).replaces_forward)))
            outs = self._compute(x, split)
            if self._shared and self.context.sharded_weights:
                # Until each layer has had its own call, which would otherwise gather its weight again.
                self._held = stack.pop_all()
        states = [self.state] * len(site.modules) + [WHOLE]
        mark(outs[0], self.context, site.schedule.name, _outside(site, split), states)
        return outs

    def drop(self) -> None:
        super().drop()
        if self._held is not None:
            _let_go(self)

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.close()


_project_eagerly = compiler_compat.never_compiled(Columns._project_eagerly)
_let_go = compiler_compat.never_compiled(Columns._let_go)


class ColumnForward:
    def __init__(self, layer: Layer, alone: Columns, family: Columns | None, index: int, split: bool) -> None:
        self.module, self.total, self.gathers = layer.module, layer.total, layer.style is Style.GATHERED_COLUMN
        self.alone, self.family, self.index, self.split = alone, family, index, split

    def forward(self, input: Tensor) -> Tensor:
        family, context, site = self.family, self.alone.context, self.alone.site
        out = None if family is None else family.output(input, self.index, self.split)
        if out is None:
            out = self.alone.project(input, self.split)[0]
        if self.module.bias is not None:
            out = out + self.module.bias.to(out.dtype)
            if is_eager():
                mark(out, context, site.schedule.name, self.alone.state, [self.alone.state])
        context.rng.use(not self.gathers)
        return _gather_features(out, self.total, site, context) if self.gathers else out


class RowForward:
    def __init__(self, layer: Layer, site: Site, context: Context, state: str, split: bool) -> None:
        self.module, self.site, self.context, self.state, self.split = layer.module, site, context, state, split
        self.size, self.length, self.splits_input = layer.cut.size, real_length(layer.cut), layer.style is not Style.ROW
        self.width = layer.total if self.splits_input else self.size
        self.padded, self.sums = self.size * site.size != layer.total, site.schedule.sums

    def forward(self, input: Tensor) -> Tensor:
        x, site, context = _autocast(input), self.site, self.context
        if x.shape[-1] != self.width or (
            self.split and math.prod(x.shape[:-1]) != math.prod(context.need_tokens(site))
        ):
            raise GradloomError(
                f"{site.schedule.name} got an input of shape {tuple(x.shape)}, but on this rank it takes "
                f"{self.width} features of every token. Its module must take shapes from its column layers' outputs."
            )
        if self.splits_input:
            x = Split.apply(x, site, x.dim() - 1, self.size)
            if is_eager():
                mark(x, context, site.schedule.name, WHOLE, [self.state])
        elif self.padded:
            # Not every activation maps 0 to 0, and the padding of the weights must get no gradient.
            x = F.pad(x[..., : self.length], (0, self.size - self.length))
        context.rng.use(self.split)
        out = Row.apply(x, *site.weights(), site, self.split)
        if is_eager():
            mark(out, context, site.schedule.name, self.state, [_outside(site, self.split)])
        if self.module.bias is None:
            return out
        # In a term of a sum over ranks, only the first adds the bias.
        return out + (self.module.bias if self.sums else self.module.bias * int(site.rank == 0)).to(out.dtype)


class EmbeddingForward:
    def __init__(self, layer: Layer, site: Site, context: Context) -> None:
        self.layer, self.site, self.context, self.inner = layer, site, context, layer.module.forward

    @compiler_compat.never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A subclass may do more than look up rows. Gemma's scales them.
        with _Lookups(self):
            return self.inner(*args, **kwargs)

    def lookup(self, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        layer = self.layer
        trains = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
        if layer.style is Style.EMBEDDING_COLUMN:
            out = Lookup.apply(ids, weight, self.site, None, trains)
            mark(out, self.context, layer.name, WHOLE, [FEATURES])
            return _gather_features(out, layer.total, self.site, self.context)
        local = ids - (layer.cut.strips[0].whole if layer.cut.strips else 0)
        mine = (local >= 0) & (local < real_length(layer.cut))
        # An id outside the vocabulary stays out of range, and fails on every rank as it would in one process.
        index = (local * mine).masked_fill_((ids < 0) | (ids >= layer.total), -1)
        out = Lookup.apply(index, weight, self.site, mine, trains & mine)
        mark(out, self.context, layer.name, WHOLE, [WHOLE])
        return out


class _Lookups(TorchFunctionMode):
    def __init__(self, embedding: EmbeddingForward) -> None:
        super().__init__()
        self._embedding = embedding

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._embedding.layer.module.weight:
            return self._embedding.lookup(args[0], args[1], kwargs["padding_idx"])
        return func(*args, **kwargs or {})


class OnRngStream:
    """For LoRA's dropout, which runs after its base layer has chosen the stream for what follows that."""

    def __init__(self, module: nn.Module, rng: RngTracker, own: bool) -> None:
        self.inner, self.rng, self.own = module.forward, rng, own

    def forward(self, input: Tensor) -> Tensor:
        self.rng.use(self.own)
        return self.inner(input)


def input_name(module: nn.Module) -> str:
    return next(iter(inspect.signature(module.forward).parameters), "")


class Enclosure:
    """The forward of a block or a region. It leaves the random stream as it found it, whatever happens inside."""

    def __init__(self, module: nn.Module, context: Context, random: bool) -> None:
        self.module: Any = module
        self.inner, self.context, self.random = module.forward, context, random

    def enclose(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Reseeding breaks a compiled graph, so there it is done only for dropout that we know of.
        return self.context.rng.enclose(is_eager() or (self.random and self.module.training), fn, args, kwargs)


class RegionForward(Enclosure):
    """With a `site`, the region gets a split input, but its own code sees the whole one."""

    def __init__(
        self,
        module: nn.Module,
        context: Context,
        random: bool,
        families: list[Columns],
        site: Site | None,
        width: int,
        whole: bool = False,
    ) -> None:
        super().__init__(module, context, random)
        self.whole = whole
        """Whether its own code also returns the whole sequence."""
        self.families, self.site, self.input_name = families, site, input_name(module)
        self.width = width
        """The input width of the first family, if it reads the region's input so that its GEMMs can hide the gather."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for family in self.families:
            family.open()
        try:
            return self.enclose(self.inner if self.site is None else self._on_whole, args, kwargs)
        finally:
            for family in self.families:
                family.close()

    def split_input(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        assert self.site is not None
        tokens, part = self.context.need_tokens(self.site), args[0] if args else kwargs.get(self.input_name)
        if not isinstance(part, Tensor) or not is_split(part, tokens, self.site.size):
            raise GradloomError(
                f"sequence_parallel needs the first argument of {self.site.schedule.name} to be its block's hidden "
                "state, with the tokens left as they are. Turn sequence_parallel off."
            )
        return part

    def bad_output(self) -> GradloomError:
        assert self.site is not None
        return GradloomError(
            f"sequence_parallel needs {self.site.schedule.name} to return its last layer's output, alone or first in "
            "a tuple, without reshaping it or adding the module's input. Turn sequence_parallel off."
        )

    def _on_whole(self, *args: Any, **kwargs: Any) -> Any:
        site, context = self.site, self.context
        assert site is not None
        part, tokens = self.split_input(args, kwargs), context.need_tokens(site)
        context.rng.use(False)
        whole = self.families[0].gather_input(part) if part.shape[-1] == self.width else None
        if whole is None:
            whole = gather_tokens(part, tokens, site, context)
        result = self.inner(
            *[whole if arg is part else arg for arg in args],
            **{name: whole if arg is part else arg for name, arg in kwargs.items()},
        )
        out = result[0] if isinstance(result, tuple) else result
        if self.whole and has_all_tokens(out, tokens):
            out = split_tokens(out, site, context)
            return (out, *result[1:]) if isinstance(result, tuple) else out
        if not is_split(out, tokens, site.size):
            raise self.bad_output()
        return result


class BlockForward(Enclosure):
    """The whole shape of a split input comes as an argument, so that recompute sees the right one."""

    def forward(self, *args: Any, gradloom_tokens: tuple[int, ...] | None = None, **kwargs: Any) -> Any:
        block = self.module
        if gradloom_tokens is None or not (getattr(block, "gradient_checkpointing", False) and block.training):
            return self._with_tokens(gradloom_tokens, self.inner, *args, **kwargs)
        # Hugging Face's own checkpointing would recompute only what lies below us.
        checkpoint = getattr(block, _CHECKPOINT, None)
        setattr(block, _CHECKPOINT, partial(self._checkpoint, checkpoint, gradloom_tokens))
        try:
            return self._with_tokens(gradloom_tokens, self.inner, *args, **kwargs)
        finally:
            setattr(block, _CHECKPOINT, checkpoint)

    def _checkpoint(self, checkpoint: Any, tokens: tuple[int, ...], fn: Any, *args: Any, **kwargs: Any) -> Any:
        self.context.rng.use(False)
        return checkpoint(partial(self._with_tokens, tokens, fn), *args, **kwargs)

    def _with_tokens(self, tokens: tuple[int, ...] | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.context.with_tokens(tokens, self.enclose, self._run, (fn, args, kwargs), {})

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.context.tokens is not None:
            self.context.rng.use(True)
        return fn(*args, **kwargs)
