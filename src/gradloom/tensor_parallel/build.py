"""From the styles, gives each module and parameter its placements. This changes nothing and needs no ranks.

1. The styles are grouped into blocks, regions and pairs.
2. From the outside in, each region takes the placements of its surroundings, and chooses those of its inside.
3. Column layers, row layers and experts take their placements from their region.
4. Every other module or parameter acts on one kind of activation, which its style and its region name. A replicated
   parameter has a partial gradient unless that activation is plainly replicated.
"""

from dataclasses import replace

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.attention import AttentionHeads
from gradloom.model.experts import find_moe_layers, holds_experts, routers_in
from gradloom.model.layers import is_norm
from gradloom.model.names import ancestors, join, nearest, parent, within
from gradloom.model.parts import declared_columns
from gradloom.tensor_parallel import heads, placements, recurrent, structure
from gradloom.tensor_parallel.moe import TpExperts
from gradloom.tensor_parallel.placements import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    SHARD_HEADS,
    SHARD_TOKENS,
    MaskedPartial,
    ModulePlacement,
    Placement,
    Replicate,
    Shard,
)
from gradloom.tensor_parallel.structure import PlanOptions, Region, StackedBlock, TpPlan
from gradloom.tensor_parallel.styles import UNSHARDED, Style, Styles


def build_plan(model: nn.Module, styles: Styles, options: PlanOptions, rank: int) -> TpPlan:
    return _PlanBuilder(model, dict(styles), options, rank).plan


class _PlanBuilder:
    def __init__(self, model: nn.Module, styles: Styles, options: PlanOptions, rank: int) -> None:
        self.modules = modules = dict(model.named_modules())
        self.styles = styles
        self.recurrent = recurrent.style_recurrent_layers(modules, styles)
        self.by_head: dict[str, Slicing] = {}
        """The slicings of the other parameters of recurrent layers."""
        self.blocks = structure.find_blocks(modules, styles)
        opted_out = bool(self.blocks) and all(styles.get(parent(name)) is Style.REPLICATED for name in self.blocks)
        for name in structure.style_copies(self.blocks, modules, styles):
            self.blocks[name] = StackedBlock(name, modules[name])
        self.regions, standalone = structure.find_pairs(modules, styles)
        if not self.regions and not standalone and Style.EXPERTS not in styles.values():
            raise UsageError(
                "tp_plan shards no layer. Give some layers the styles 'colwise' and 'rowwise', or use tp=1."
            )
        self.plan = TpPlan(
            tp=options.tp,
            rank=rank,
            sequence_parallel=options.sequence_parallel and not opted_out,
            styles=styles,
            blocks=list(self.blocks.values()),
            regions=[],
            standalone=standalone,
        )
        self.moe_layers: dict[str, Region] = {}
        self._shard_experts(model, options.experts_by_token)
        self._find_moe_layers()
        self._shard_layers(model)
        if self.plan.sequence_parallel:
            self._prepare_sequence_parallel()
        self._place_regions()
        self._place_modules()
        self._place_parameters()

    def _styled(self, style: Style) -> list[str]:
        return [name for name in self.styles if self.styles[name] is style]

    def _is_in_block(self, name: str) -> bool:
        """Whether `name` lies in a block, and isn't a block itself."""
        return name not in self.blocks and nearest(name, self.blocks) is not None

    def _shard_experts(self, model: nn.Module, by_token: bool) -> None:
        if by_token:  # The caller sums all experts' gradients over the ranks, whatever the styles say.
            self.styles |= {layer.name: Style.EXPERTS for layer in find_moe_layers(model)}
        for name in self._styled(Style.EXPERTS):
            if name not in self.modules or not holds_experts(self.modules[name]):
                raise UsageError(
                    f"The tensor-parallel plan shards {name!r} as {Style.EXPERTS.value!r}, which needs a module of "
                    "transformers' experts interface. Leave it out of tp_plan."
                )
            experts = TpExperts(name, self.modules[name], by_token)
            if experts.shard(self.plan.tp, self.plan.rank):
                self.plan.experts.append(experts)

    def _experts_in(self, name: str) -> list[TpExperts]:
        return [experts for experts in self.plan.experts if parent(experts.name) == name]

    def _find_moe_layers(self) -> None:
        """Make a region of each MoE layer that can reduce once for all its experts. The others are "replicate"."""
        for name in self._styled(Style.MOE):
            shared = [x for region in self.regions.values() if within(region.name, name) for x in region.layers()]
            # The bias of a row layer's LoRA factor would be added once for each rank.
            biased = any(f.bias is not None for x in shared if not x.is_column for f in x.replicated_factors)
            if not self._experts_in(name) or biased or name in self.regions:
                self.styles[name] = Style.REPLICATED
                continue
            self.moe_layers[name] = self.regions[name] = Region(name, self.modules[name], pairs=[])
            for key, router in routers_in(self.modules[name]).items():
                self.regions[join(name, key)] = Region(join(name, key), router, pairs=[], is_router=True)

    def _shard_layers(self, model: nn.Module) -> None:
        for name in self._styled(Style.LATENT):
            region = nearest(name, self.regions)
            if region is None or not self._is_in_block(region.name) or not region.shards_activations:
                raise UsageError(
                    f"{name!r} is {Style.LATENT.value!r}, so it must lie in a block's attention module, beside "
                    "'colwise' and 'rowwise' layers. Add those to tp_plan, or leave it out."
                )
            region.is_latent = True
        trusted = declared_columns(model, self.styles)
        for name, region in self.regions.items():
            region.recurrent = self.recurrent.get(name)
            if region.recurrent is not None:
                self.by_head |= recurrent.shard_region(region, region.recurrent, self.plan.tp, self.plan.rank)
        others = [region for region in self.regions.values() if region.recurrent is None]
        heads.shard_pairs(others, trusted, self.plan.tp, self.plan.rank)
        for layer in self.plan.standalone:
            layer.slicing = placements.vocabulary_slicing(layer.total, self.plan.tp, self.plan.rank)

    def _prepare_sequence_parallel(self) -> None:
        for name in self.blocks:
            if (outer := nearest(parent(name), self.blocks)) is not None:
                raise UsageError(
                    f"sequence_parallel can't shard {name!r}, which lies inside {outer.name!r}, another block with "
                    "sharded layers. Leave the layers of one of them out of tp_plan, or turn sequence_parallel off."
                )
        # A router gets all tokens, so that every rank has the same router loss.
        for name in self._styled(Style.EXPERTS):
            if parent(name) in self.blocks:
                raise UsageError(
                    f"{parent(name)!r} routes tokens to {name!r} by itself, so sequence_parallel can't give the router "
                    "all of them. Turn sequence_parallel off."
                )
            if self._is_in_block(parent(name)) and parent(name) not in self.moe_layers:
                self.styles[parent(name)] = Style.REPLICATED

    def _around(self, name: str) -> tuple[Placement, Placement]:
        """Return the placements of the input that a module gets, and of the output that its caller expects."""
        outer = nearest(parent(name), self.regions) if name else None
        in_block = self.plan.sequence_parallel and nearest(name, self.blocks) is not None
        if in_block and (outer is None or not self._is_in_block(outer.name)):
            return SHARD_TOKENS, SHARD_TOKENS
        return (REPLICATE, REPLICATE) if outer is None else (outer.inner_input, outer.inner_output)

    def _place_regions(self) -> None:
        for name in sorted({*self.regions, *self._styled(Style.REPLICATED)}, key=lambda name: (len(name), name)):
            input, output = self._around(name)
            needs_all_tokens = input == SHARD_TOKENS and self.styles.get(name) is Style.REPLICATED
            if needs_all_tokens and (name not in self.modules or name in self.blocks):
                raise UsageError(
                    f"{name!r} sees only this rank's tokens under sequence_parallel, so it can't be 'replicate'. "
                    "Call it 'sequence_parallel' in tp_plan."
                )
            if needs_all_tokens and name not in self.regions:
                self.regions[name] = Region(name, self.modules[name], pairs=[])
            if name not in self.regions:
                continue
            if output == SHARD_TOKENS and input != SHARD_TOKENS:
                raise UsageError(
                    f"sequence_parallel can't shard {name!r}, which lies inside another module with sharded layers. "
                    "In tp_plan, call the outer one 'replicate', or turn sequence_parallel off."
                )
            region = self.regions[name]
            region.input = region.inner_input = input
            region.output = region.inner_output = output
            if needs_all_tokens:
                region.inner_output = REPLICATE
            if region.is_latent:  # Its replicated layers feed all heads, so their gradients are reduced at its entry.
                region.inner_input = PARTIAL_GRAD
            elif region.is_router:  # Its loss is replicated, so inside it all gradients are.
                region.inner_input = region.inner_output = REPLICATE
                # Dense experts take their input already scaled by the router's first result.
                region.output = REPLICATE if self._experts_in(parent(name))[0].weights.routed else input
            elif name in self.moe_layers:
                self._place_moe_layer(region)
            elif input == SHARD_TOKENS and name not in self.blocks:
                region.inner_input = REPLICATE
        self.plan.regions = list(self.regions.values())
        for layer in self.plan.standalone:
            if self._around(layer.name)[0] == SHARD_TOKENS:
                raise UsageError(
                    f"{layer.name!r} stands alone as {layer.style.value!r} in a block, where sequence_parallel shards "
                    "its input. Call it 'sequence_parallel' in tp_plan, or turn sequence_parallel off."
                )

    def _place_moe_layer(self, region: Region) -> None:
        all_experts = self._experts_in(region.name)
        has_shared_experts = any(other.pairs and within(other.name, region.name) for other in self.regions.values())
        only_own_tokens = region.input == SHARD_TOKENS and all_experts[0].by_token and not has_shared_experts
        summed = MaskedPartial() if only_own_tokens else PARTIAL
        region.inner_input = Replicate(partial_grad=summed)
        region.inner_output = summed
        for experts in all_experts:
            experts.input = region.inner_input
            experts.output = region.inner_output

    def _style_in_block(self, name: str) -> Style | None:
        """Return the style of the nearest unsharded module around `name`, as far as that lies inside its block."""
        block = nearest(name, self.blocks)
        inside = [above for above in ancestors(name) if len(above) > len(block.name if block else "")]
        return next((self.styles[above] for above in inside if self.styles.get(above) in UNSHARDED), None)

    def _acts_on(self, name: str) -> Placement | None:
        """Return the placement of the activations that an unsharded module or parameter acts on, if it is known."""
        region = nearest(name, self.regions)
        style = self._style_in_block(name)
        if region is None or (self._around(name)[0] == SHARD_TOKENS and nearest(region.name, self.blocks) is None):
            return self._around(name)[0]
        # An MoE layer's own parameter, such as a bias for choosing experts, is its router's.
        if parent(name) in self.moe_layers and name not in self.modules:
            return REPLICATE
        if style is Style.PER_HEAD and region.shards_activations:
            return SHARD_HEADS
        if style is Style.SEQUENCE:
            return region.inner_output
        if style is Style.REPLICATED or not region.shards_activations or region.inner_input != REPLICATE:
            return region.inner_input
        return None

    def _place_modules(self) -> None:
        plan = self.plan
        own = {layer.name: layer for layer in plan.layers()} | {experts.name: experts for experts in plan.experts}
        holders = {above for name in own for above in ancestors(name)}
        for name, module in self.modules.items():
            region = nearest(name, self.regions)
            if nearest(name, own) is not None:
                continue
            # Among a pair's layers, a module without a style or weights could be on either side of them.
            has_role = name in self.styles or next(module.parameters(), None) is not None
            if region is not None and region.pairs and name not in self.blocks and (name in holders or not has_role):
                if self.styles.get(name) is Style.SEQUENCE and within(region.pairs[-1].rows[-1].name, name):
                    plan.modules[module] = ModulePlacement(None, region.inner_output)  # As BERT's `output` is.
                continue
            placement = self._acts_on(name)
            if placement == SHARD_HEADS:
                plan.modules |= self._place_per_head(name)
            elif placement is not None:
                plan.modules[module] = ModulePlacement(placement, placement)
        for region in plan.regions:
            is_mixed = region.is_router and region.output != REPLICATE  # Only the first of its results is like that.
            plan.modules[region.module] = ModulePlacement(region.input, None if is_mixed else region.output)
            for layer in region.layers():
                inner_side = layer.shard if region.shards_activations else REPLICATE
                layer.input = region.inner_input if layer.is_column else inner_side
                layer.output = inner_side if layer.is_column else region.inner_output
        for layer in plan.layers():
            sharded = ModulePlacement(layer.input, layer.output, layer.slicing, layer.total)
            outer_side = layer.input if layer.is_column else layer.output
            plan.modules |= dict.fromkeys(layer.sharded_modules.values(), sharded)
            plan.modules |= dict.fromkeys(layer.replicated_factors, ModulePlacement(outer_side, outer_side))
        for experts in plan.experts:
            placed = ModulePlacement(experts.input, experts.output, input_width=experts.weights.hidden)
            plan.modules |= dict.fromkeys([experts.module, *experts.wrappers], placed)

    def _place_per_head(self, name: str) -> dict[nn.Module, ModulePlacement]:
        """Place a norm of each query, key or value head."""
        region = nearest(name, self.regions)
        assert region is not None
        pair = region.pairs[0]
        count = AttentionHeads(pair.heads, pair.kv_heads).seen_by(name)
        if not count or len(region.pairs) > 1:
            return {}
        slicing = placements.head_slicing(count, 1, self.plan.tp, self.plan.rank)
        return {self.modules[name]: ModulePlacement(SHARD_HEADS, SHARD_HEADS, slicing, count, pair.head_size)}

    def _place_parameters(self) -> None:
        plan = self.plan
        known: dict[tuple[nn.Module, str], tuple[Placement, Slicing | None]] = {}
        for layer in plan.layers():
            outer_side = layer.input if layer.is_column else layer.output
            for module in layer.replicated_factors:
                known[module, "weight"] = known[module, "bias"] = _replicated(outer_side), None
            for module in layer.sharded_modules.values():
                dim = layer.dim_of(module)
                known[module, "weight"] = Shard(dim), replace(layer.slicing, dim=dim)
                known[module, "bias"] = (
                    (Shard(0), layer.slicing) if layer.is_column else (_replicated(outer_side), None)
                )
        experts: dict[str, TpExperts | None] = dict.fromkeys(self._styled(Style.EXPERTS))
        experts |= {sharded.name: sharded for sharded in plan.experts}
        first_use: dict[nn.Parameter, tuple[str, Slicing | None]] = {}
        for prefix, module in self.modules.items():
            for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
                name = join(prefix, key)
                if (module, key) in known:
                    placement, slicing = known[module, key]
                elif not experts.keys().isdisjoint(ancestors(prefix)):
                    placement, slicing = _place_in_experts(nearest(prefix, experts), module, param)
                elif name in self.by_head:
                    placement = SHARD_HEADS
                    slicing = self.by_head[name]
                elif self.styles.get(name) in structure.BY_HEAD:
                    placement = SHARD_HEADS
                    slicing = heads.parameter_slicing(name, param, nearest(name, self.regions), plan.tp, plan.rank)
                else:
                    placement = self._place_unsharded(name, module, param)
                    slicing = None
                if placement == PARTIAL_GRAD:
                    slicing = Slicing.replicated(tuple(param.shape), plan.tp, partial=True)
                other, expected = first_use.setdefault(param, (name, slicing))
                if slicing != expected:
                    raise UsageError(
                        f"{other!r} and {name!r} are one tied parameter, but tensor parallelism would shard or reduce "
                        "them differently. Give them matching styles in tp_plan ('embedding_rowwise' goes with "
                        "'colwise_gather_output'), or leave both out."
                    )
                plan.parameters[param] = placement
                if slicing is not None:
                    plan.slicings[param] = slicing

    def _place_unsharded(self, name: str, module: nn.Module, param: nn.Parameter) -> Placement:
        activation = self._acts_on(name)
        region = nearest(name, self.regions)
        if activation == SHARD_TOKENS and self._style_in_block(name) is None and not is_norm(module):
            raise UsageError(
                f"{name!r} would see only this rank's tokens under sequence_parallel, and the plan doesn't say that "
                "this is right. In tp_plan, call its module 'sequence_parallel' if it treats each token by itself, "
                "or 'replicate' to run it on the full sequence."
            )
        if activation is None and region is not None and self._is_in_block(region.name):
            raise UsageError(
                f"{name!r} lies inside {region.name!r}, whose activations are sharded, and the plan doesn't say how "
                "it is used. In tp_plan, call it 'replicated_with_grad_allreduce' if it acts on each head alike, "
                "'replicate' if it acts on the full input, or 'sequence_parallel' if it acts on the output."
            )
        if activation is None:
            self.plan.assumed.add(param)
        return _replicated(activation or REPLICATE)


def _replicated(activation: Placement) -> Placement:
    """Return the placement of a replicated parameter that acts on such an activation."""
    return REPLICATE if activation == REPLICATE else PARTIAL_GRAD


def _place_in_experts(
    experts: TpExperts | None, module: nn.Module, param: nn.Parameter
) -> tuple[Placement, Slicing | None]:
    if experts is None:
        return REPLICATE, None
    if param in experts.slicings:
        return Shard(experts.slicings[param].dim), experts.slicings[param]
    if experts.by_token and module in experts.module.modules():
        return Shard(0), None  # The caller may shard these by expert.
    return PARTIAL_GRAD, None
