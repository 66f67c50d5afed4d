"""The forwards that replace those of sharded layers, and of the regions around them. torch.compile may trace them."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradloom.core import compiler_compat
from gradloom.core.errors import GradloomError
from gradloom.grads.fuse import embedding_gradient
from gradloom.grads.ledger import autocast, gradient_sink
from gradloom.grads.linear import can_join, gemm_of, rows
from gradloom.grads.merged import Siblings, own_values
from gradloom.model.layers import first_argument, has_dropout
from gradloom.model.using import using
from gradloom.tensor_parallel.collectives import Site, redistribute
from gradloom.tensor_parallel.graph_check import takes_sharded_weights
from gradloom.tensor_parallel.linear import LinearSite, column_linear, refuse_double_backward, row_linear
from gradloom.tensor_parallel.placements import REPLICATE, SHARD_FEATURES, SHARD_TOKENS, Partial, Placement, Shard
from gradloom.tensor_parallel.structure import Region, ShardedLayer
from gradloom.tensor_parallel.styles import Style


class ColumnGroup(Siblings):
    """Column layers that read one input, such as q, k and v. Between `open` and `close`, the first call of any of them
    computes them all, with one transfer."""

    def __init__(self, site: LinearSite, shard: Shard) -> None:
        super().__init__(site.modules)
        self.site = site
        self.shard = shard
        self.can_merge = len(site.modules) > 1 and not (site.transposed or site.state.gathers_weights)
        self._pending = False
        """Whether the next call of one of the layers is to compute them all."""
        self._gathered_weights: ExitStack | None = None

    def open(self) -> None:
        self._pending = self.may_share()

    def close(self) -> None:
        self._pending = False
        self.drop()

    def output(self, x: Tensor, input: Placement, index: int) -> Tensor | None:
        """Return one layer's output for `x`, or None if the layer has to compute it alone."""
        if self._pending:
            self._pending = False
            self.keep(x, self.project(x, input, for_later=True)[: len(self.layers)])
        return self.take(x, index)

    def gather_input(self, shard: Tensor) -> Tensor | None:
        """All-gather a token shard behind these layers' GEMMs, whose outputs then wait for the layers' calls."""
        if not self._pending:
            return None
        self._pending = False
        *outs, full = self.project(shard, SHARD_TOKENS, for_later=True)
        self.keep(full, outs)
        return full

    def project(self, x: Tensor, input: Placement, for_later: bool = False) -> tuple[Tensor, ...]:
        """Return what `column_linear` does. With `for_later`, the layers' own calls are still to come."""
        if self.site.state.gathers_weights or not torch.compiler.is_compiling():
            return _project_eagerly(self, x, input, for_later)
        return self._compute(x, input)

    def _compute(self, x: Tensor, input: Placement) -> tuple[Tensor, ...]:
        site = self.site
        weights = site.weights()
        merged = self.can_merge and site.schedule.fast.merge_gemms and all(w.requires_grad for w in weights)
        merged = merged and can_join(site.modules)
        outs = column_linear(site, autocast(x), weights, input, merged)
        return (*own_values(outs[: len(weights)]), *outs[len(weights) :]) if merged else outs

    def _project_eagerly(self, x: Tensor, input: Placement, for_later: bool) -> tuple[Tensor, ...]:
        site = self.site
        with ExitStack() as stack:
            stack.enter_context(using(*(x.weight for x in site.modules if not gemm_of(x).replaces_forward)))
            outs = self._compute(x, input)
            if for_later and site.state.gathers_weights:
                # Keep the weights until each layer has had its own call, which would otherwise gather them again.
                self._gathered_weights = stack.pop_all()
        site.mark(outs[0], input, *[self.shard] * len(self.layers), REPLICATE)
        return outs

    def drop(self) -> None:
        super().drop()
        if self._gathered_weights is not None:
            _release_weights(self)

    def _release_weights(self) -> None:
        stack, self._gathered_weights = self._gathered_weights, None
        if stack is not None:
            stack.close()


_project_eagerly = compiler_compat.never_compiled(ColumnGroup._project_eagerly)
_release_weights = compiler_compat.never_compiled(ColumnGroup._release_weights)


class ColumnForward:
    """Megatron's `ColumnParallelLinear`: the GEMM, perhaps shared with its `group`, and then any gather."""

    def __init__(self, layer: ShardedLayer, site: LinearSite, group: ColumnGroup | None) -> None:
        self.layer = layer
        self.site = site
        self.module = site.modules[0]
        self.alone = ColumnGroup(site, layer.shard)
        self.group = group
        self.index = 0 if group is None else group.layers.index(self.module)

    def forward(self, input: Tensor) -> Tensor:
        layer, site = self.layer, self.site
        out = None if self.group is None else self.group.output(input, layer.input, self.index)
        if out is None:
            out = self.alone.project(input, layer.input)[0]
        if self.module.bias is not None:
            out = out + self.module.bias.to(out.dtype)
            site.mark(out, layer.shard, layer.shard)
        stays_sharded = isinstance(layer.output, Shard)
        site.state.rng.use(own=stays_sharded)
        return out if stays_sharded else redistribute(out, layer.shard, layer.output, site, width=layer.total)


class RowForward:
    """Megatron's `RowParallelLinear`: any split of the input, the GEMM with its reduction, and then the bias."""

    def __init__(self, layer: ShardedLayer, site: LinearSite) -> None:
        self.layer = layer
        self.site = site
        self.module = site.modules[0]
        self.features = layer.slicing.size
        self.unpadded_features = layer.slicing.unpadded_size
        self.takes_shard = isinstance(layer.input, Shard)
        self.scatters = isinstance(layer.output, Shard)

    def forward(self, input: Tensor) -> Tensor:
        layer, site = self.layer, self.site
        x = autocast(input)
        width = self.features if self.takes_shard else layer.total
        if x.shape[-1] != width or (self.scatters and math.prod(x.shape[:-1]) != math.prod(site.block_tokens())):
            raise GradloomError(
                f"{site.name} got an input of shape {tuple(x.shape)}, but on this rank it takes {width} features of "
                "every token. Its module must take shapes from its column layers' outputs."
            )
        if not self.takes_shard:
            x = redistribute(x, layer.input, layer.shard, site, width=self.features)
        elif self.features * site.size != layer.total:
            # Not every activation function maps 0 to 0, and the padding of the weights must get no gradient.
            x = F.pad(x[..., : self.unpadded_features], (0, self.features - self.unpadded_features))
        site.state.rng.use(own=self.scatters)
        out = row_linear(site, x, layer.output)
        site.mark(out, layer.shard, layer.output)
        bias = self.module.bias
        if bias is None:
            return out
        if isinstance(layer.output, Partial):  # The ranks' outputs will be summed, so only the first adds the bias.
            bias = bias * int(site.rank == 0)
        return out + bias.to(out.dtype)


class EmbeddingForward(TorchFunctionMode):
    """Runs the module's own forward, which may do more than look up rows, and replaces only its `F.embedding`."""

    def __init__(self, layer: ShardedLayer, site: Site) -> None:
        self.layer = layer
        self.site = site
        self.own_forward = layer.module.forward

    @compiler_compat.never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self.own_forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self.layer.module.weight:
            return self._lookup(args[0], args[1], kwargs["padding_idx"])
        return func(*args, **kwargs or {})

    def _lookup(self, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        layer, site = self.layer, self.site
        trains = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
        if layer.style is Style.EMBEDDING_COLUMN:
            out = _Lookup.apply(ids, weight, site, None, trains)
            site.mark(out, REPLICATE, SHARD_FEATURES)
            return redistribute(out, SHARD_FEATURES, REPLICATE, site, width=layer.total)
        local = ids - (layer.slicing.strips[0].full if layer.slicing.strips else 0)
        is_local = (local >= 0) & (local < layer.slicing.unpadded_size)
        # An id outside the vocabulary stays out of range, and fails on every rank as it would in one process.
        index = (local * is_local).masked_fill_((ids < 0) | (ids >= layer.total), -1)
        out = _Lookup.apply(index, weight, site, is_local, trains & is_local)
        site.mark(out, REPLICATE, REPLICATE)
        return out


@takes_sharded_weights
class _Lookup(torch.autograd.Function):
    """Looks up rows of a sharded embedding. With `is_local`, the others are zeroed and the result is all-reduced."""

    @staticmethod
    def forward(ctx: Any, index: Tensor, weight: Tensor, site: Site, is_local: Tensor | None, trains: Tensor) -> Tensor:
        ctx.save_for_backward(index, trains)
        ctx.site = site
        ctx.sink = gradient_sink(weight)
        ctx.shape = weight.shape
        out = F.embedding(index, weight).detach()
        if is_local is not None:
            site.state.group.all_reduce(out.masked_fill_(~is_local[..., None], 0), site.name).wait()
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(ctx.site)
        index, trains = ctx.saved_tensors
        dy = rows(dy.masked_fill(~trains[..., None], 0))
        return None, embedding_gradient(ctx.sink, ctx.shape, index.reshape(-1), dy), None, None, None


class RegionForward:
    """Redistributes a region's first argument and first result. It leaves the random stream as it found it."""

    def __init__(self, region: Region, site: Site, groups: list[ColumnGroup], first_width: int | None) -> None:
        """With a `first_width`, the first group may read the region's input, so that its GEMMs can hide the gather."""
        self.region = region
        self.site = site
        self.groups = groups
        self.first_width = first_width
        self.input_name = first_argument(region.module)
        self.has_dropout = has_dropout(region.module)
        self.inner: Callable[..., Any] = region.module.forward
        self.moves_input = region.input != region.inner_input
        self.moves_output = region.inner_output != region.output
        self.takes_shard = region.input == SHARD_TOKENS

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for group in self.groups:
            group.open()
        try:
            body = self._redistributing if self.moves_input else self.inner
            return self.site.state.rng.enclose(self.has_dropout and self.region.module.training, body, args, kwargs)
        finally:
            for group in self.groups:
                group.close()

    def _redistributing(self, *args: Any, **kwargs: Any) -> Any:
        region, site = self.region, self.site
        x: Any = args[0] if args else kwargs.get(self.input_name)
        tokens = site.block_tokens() if self.takes_shard else tuple(x.shape[:-1])
        if self.takes_shard and not site.is_token_shard(x, tokens):
            raise GradloomError(
                f"sequence_parallel needs the first argument of {site.name} to be its block's hidden state, with the "
                "tokens left as they are. Turn sequence_parallel off."
            )
        site.state.rng.use(own=False)
        full = self.groups[0].gather_input(x) if x.shape[-1] == self.first_width else None
        if full is None:
            full = redistribute(x, region.input, region.inner_input, site, tokens=tokens)
        args = tuple(full if arg is x else arg for arg in args)
        result = self.inner(*args, **{name: full if arg is x else arg for name, arg in kwargs.items()})
        out = result[0] if isinstance(result, tuple) else result
        if self.moves_output:
            fits = isinstance(out, Tensor) and tuple(out.shape[:-1]) in (tokens, (math.prod(tokens),))
        else:
            fits = not self.takes_shard or site.is_token_shard(out, tokens)
        if not fits:
            raise GradloomError(
                f"sequence_parallel needs {site.name} to return its last layer's output, alone or first in a tuple, "
                "without reshaping it or adding the module's input. Turn sequence_parallel off."
            )
        if not self.moves_output:
            return result
        out = redistribute(out, region.inner_output, region.output, site)
        return (out, *result[1:]) if isinstance(result, tuple) else out
