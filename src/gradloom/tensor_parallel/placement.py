"""Where a rank's part of an activation, and so of its gradient, lies in the whole one."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from gradloom.core.boxes import Box
from gradloom.core.spec import Slicing
from gradloom.model.names import within
from gradloom.tensor_parallel import cuts
from gradloom.tensor_parallel.experts import Experts
from gradloom.tensor_parallel.layers import is_split
from gradloom.tensor_parallel.resolved import Plan
from gradloom.tensor_parallel.structure import ColumnRowPair, Layer, Region, ancestors
from gradloom.tensor_parallel.styles import COLUMNS, Style

Side = Literal["input", "output"]


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The whole gradient is zeros of shape `view`, plus all tensor-parallel ranks' pieces, reshaped to `shape`."""

    kind: Literal["replicated", "features", "sequence", "partial"]
    shape: tuple[int, ...]
    """The activation's shape in one process."""
    slicing: Slicing
    """This rank's part of `view`."""
    rank: int

    @property
    def view(self) -> tuple[int, ...]:
        return (math.prod(self.shape[:-1]), self.shape[-1]) if self.kind == "sequence" else self.shape

    @property
    def summed(self) -> bool:
        """Whether the pieces of different ranks overlap."""
        return any(strip.partial for strip in self.slicing.strips)

    def pieces(self, local: Tensor) -> list[tuple[Box, Tensor]]:
        """Views of a local gradient, without padding and without copies that another rank answers for."""
        dim, whole = self.slicing.dim, Box.whole(self.view)
        local = local.reshape(self.slicing.local_shape(self.view))
        strips = [strip for strip in self.slicing.strips if strip.partial or self.rank % strip.copies == 0]
        if not self.view:
            return [(whole, local) for _ in strips]
        return [(whole.along(dim, s.whole, s.length), local.narrow(dim, s.local, s.length)) for s in strips]


class Locator:
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._plan = plan
        self._names = {module: name for name, module in model.named_modules()}
        self._regions = {region.name: region for region in plan.regions}
        self._blocks = {block.name for block in plan.blocks}
        self._experts = {experts.name: experts for experts in plan.experts}
        self._layers: dict[nn.Module, Layer] = {}
        self._halves: dict[nn.Module, Layer] = {}
        for layer in (x for region in plan.regions for pair in region.pairs for x in (*pair.columns, *pair.rows)):
            self._layers |= {part.module: part for part in (layer, *layer.adapters())}
            if layer.lora is not None:
                uncut = layer.lora.lora_A if layer.style in COLUMNS else layer.lora.lora_B
                self._halves |= dict.fromkeys(uncut.values(), layer)

    def locate(
        self, module: nn.Module, side: Side, x: Tensor, tokens: tuple[int, ...] | None, shares_input: bool
    ) -> Placement | None:
        """`tokens` is the whole leading shape of the running block's input, if that is split."""
        name = self._names.get(module, "")
        region = next((self._regions[above] for above in ancestors(name) if above in self._regions), None)
        if (experts := next((self._experts[n] for n in ancestors(name) if n in self._experts), None)) is not None:
            return self._at_experts(experts, region, module, side, x)
        if name in self._blocks or region is None:
            return self._outside(x, tokens)
        if module is region.module:
            if region.outer is not None and region.in_mixture and side == "input":
                return self._term(x)
            return self._outside(x, None if region.outer else tokens)
        # A closed region works on the whole sequence until its row layer, and a whole one to its end.
        entering = None if region.closed else tokens
        leaving = tokens if self._plan.splits_sequence(region) else None
        layer = self._layers.get(module)
        if layer is not None and (layer.style in COLUMNS) == (side == "output"):
            return self._outside(x, None) if region.gathered else self._cut(x, x.dim() - 1, layer.total, layer.cut)
        if layer is not None and shares_input:
            return self._term(x, entering)
        if (layer := layer or self._halves.get(module)) is not None:
            if layer.style in COLUMNS and region.gradients_in_terms:
                return self._term(x)
            return self._outside(x, entering if layer.style in COLUMNS else leaving)
        if region.mixture:
            router = next((router for router in region.routers if within(name, router)), None)
            if router == name and side == "output" and region.dense:
                return None  # Its scores have a term of their gradient, and its logits the whole.
            return self._term(x) if router is None or (router == name and side == "input") else self._outside(x, None)
        return self._within(region, name, module, x, leaving)

    def locate_value(
        self, module: nn.Module, side: Side, x: Tensor, tokens: tuple[int, ...] | None
    ) -> Placement | None:
        """What has a gradient in terms is itself whole, and what is a term is left out."""
        if module in self._halves or (side == "output" and self._gives_term(module)):
            return None
        if (found := self.locate(module, side, x, tokens, shares_input=False)) is None:
            return None
        strips = tuple(replace(strip, partial=False) for strip in found.slicing.strips)
        return replace(found, slicing=replace(found.slicing, strips=strips))

    def _gives_term(self, module: nn.Module) -> bool:
        """In a mixture, the experts' and the shared experts' outputs are summed over the ranks only at its end."""
        name = self._names.get(module, "")
        if name in self._experts:
            return self._experts[name].summed_later
        region = next((self._regions[above] for above in ancestors(name) if above in self._regions), None)
        if region is None or not region.in_mixture:
            return False
        if module is region.module:
            return not region.mixture
        layer = self._layers.get(module)
        return layer is not None and layer.style not in COLUMNS

    def _at_experts(
        self, experts: Experts, region: Region | None, module: nn.Module, side: Side, x: Tensor
    ) -> Placement | None:
        if module is not experts.module and module not in experts.wrappers:
            return None
        if side == "input":  # The other input is the routing weights.
            partial = experts.summed_later and x.shape[-1] == experts.hidden
        else:
            partial = region is not None and region.own_tokens and self._plan.gathers_sequence(region)
        return self._term(x) if partial else self._outside(x, None)

    def _within(
        self, region: Region, name: str, module: nn.Module, x: Tensor, tokens: tuple[int, ...] | None
    ) -> Placement | None:
        below = (n for n in ancestors(name) if len(n) > len(region.name))
        style = next((self._plan.styles[n] for n in below if n in self._plan.styles), None)
        weighted = next(module.parameters(), None) is not None
        if region.latent and style in (Style.LATENT, Style.REPLICATED, None):
            return self._term(x) if weighted and x.dim() < 4 else None
        if not region.closed or style is Style.SEQUENCE:
            if style is not Style.PARTIAL:
                return self._outside(x, tokens) if weighted else None
        elif style is Style.REPLICATED or not region.pairs or (region.gathered and weighted):
            return self._outside(x, None)
        if style is Style.PARTIAL and len(region.pairs) == 1 and region.pairs[0].heads:
            return self._heads(region.pairs[0], name.rpartition(".")[2], x)
        return None

    def _term(self, x: Tensor, tokens: tuple[int, ...] | None = None) -> Placement:
        shape = (*(tokens or x.shape[:-1]), x.shape[-1])
        return Placement(kind="partial", shape=shape, slicing=cuts.partial(shape, self._plan.tp), rank=self._plan.rank)

    def _outside(self, x: Tensor, tokens: tuple[int, ...] | None) -> Placement | None:
        tp, rank = self._plan.tp, self._plan.rank
        if tokens is None:
            return Placement(
                kind="replicated", shape=tuple(x.shape), slicing=Slicing.replicated(x.shape, tp), rank=rank
            )
        if not is_split(x, tokens, tp):
            return None
        slicing = cuts.even_cut(math.prod(tokens), tp, rank)
        return Placement(kind="sequence", shape=(*tokens, x.shape[-1]), slicing=slicing, rank=rank)

    def _cut(self, x: Tensor, dim: int, total: int, cut: Slicing) -> Placement:
        shape = (*x.shape[:dim], total, *x.shape[dim + 1 :])
        return Placement(kind="features", shape=shape, slicing=replace(cut, dim=dim), rank=self._plan.rank)

    def _heads(self, pair: ColumnRowPair, name: str, x: Tensor) -> Placement | None:
        """For a norm of each query or key head, whose input is (batch, sequence, heads, size) or that transposed."""
        heads = {"q": pair.heads, "k": pair.kv_heads, "v": pair.kv_heads}.get(name[:1])
        if heads is None or x.dim() != 4 or x.shape[-1] != pair.head_size:
            return None
        cut = cuts.head_cut(heads, 1, self._plan.tp, self._plan.rank)
        dims = [dim for dim in (1, 2) if x.shape[dim] == cut.size]
        if len(dims) == 2:
            dims = [dim for dim in dims if x.stride(dim) == pair.head_size]
        return self._cut(x, dims[0], heads, cut) if len(dims) == 1 else None
