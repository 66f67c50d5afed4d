"""From the style of each module, decides how each parameter is cut. Changes nothing, and needs no ranks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.experts import find_experts
from gradloom.model.names import join, within
from gradloom.tensor_parallel import cuts, heads, structure
from gradloom.tensor_parallel.experts import Experts, holds_experts, plan_experts
from gradloom.tensor_parallel.structure import BY_HEAD, Block, Layer, Region, ancestors, parent
from gradloom.tensor_parallel.styles import COLUMNS, UNCUT, Style, declared_styles, is_lora

_ROUTER = re.compile("gate|.*router.*")


@dataclass(eq=False, kw_only=True)
class Plan:
    tp: int
    rank: int
    sequence_parallel: bool
    styles: dict[str, Style]
    regions: list[Region]
    blocks: list[Block]
    alone: list[Layer]
    """Layers outside any pair, with whole inputs and outputs: the embedding and the head."""
    experts: list[Experts] = field(default_factory=list)
    """Those that are cut or spread."""
    by_head: set[nn.Parameter] = field(default_factory=set)
    """Cut parameters of an attention itself, such as sinks."""
    slicings: dict[nn.Parameter, Slicing] = field(default_factory=dict)
    """Parameters that are absent are replicated, and each rank gets their whole gradient."""
    assumed: set[nn.Parameter] = field(default_factory=set)
    """Parameters beside cut layers that the plan doesn't name. The check of the autograd graph must confirm them."""

    def layers(self) -> list[Layer]:
        pairs = [pair for region in self.regions for pair in region.pairs]
        return self.alone + [layer for pair in pairs for layer in (*pair.columns, *pair.rows)]

    def is_whole(self, param: nn.Parameter) -> bool:
        """Whether every rank holds all of it, and no other axis spreads it."""
        if param in self.slicings:
            return self.slicings[param] == _partial(param, self)
        return not any(x.spread and any(param is own for own in x.module.parameters()) for x in self.experts)

    def splits_sequence(self, region: Region) -> bool:
        """Whether its row layers scatter the tokens."""
        return self.sequence_parallel and region.block is not None and not region.whole and region.outer is None

    def gathers_sequence(self, region: Region) -> bool:
        """Whether it is given split tokens, and gathers them as it begins."""
        return self.sequence_parallel and region.closed and region.outer is None


def build_plan(
    model: nn.Module, given: Mapping[str, Style], tp: int, rank: int, *, sequence_parallel: bool, spread_experts: bool
) -> Plan:
    modules, styles = dict(model.named_modules()), dict(given)
    found, _ = structure.group_layers(structure.find_moe_layers(modules, styles), modules)
    holders = [*found, *(parent(name) for name, style in styles.items() if style is Style.EXPERTS)]
    named = (structure.block_name(name, modules, styles) for name in holders)
    stacked = list(dict.fromkeys(filter(None, named)))
    blocks = structure.link_blocks(stacked, modules, styles)
    for name in structure.spread_to_copies(stacked, modules, styles):
        blocks[name] = Block(name=name, module=modules[name], chained=False)
    found, alone = structure.group_layers(structure.find_moe_layers(modules, styles), modules)
    if not found and not alone and Style.EXPERTS not in styles.values():
        raise UsageError("tp_plan cuts no layer. Give some layers the styles 'colwise' and 'rowwise', or use tp=1.")
    unsplit = bool(stacked) and all(styles.get(parent(name)) is Style.REPLICATED for name in stacked)
    resolved = Plan(
        tp=tp,
        rank=rank,
        sequence_parallel=sequence_parallel and not unsplit,
        styles=styles,
        regions=[Region(name=n, module=modules[n], pairs=found[n], block=_nearest(n, blocks)) for n in found],
        blocks=list(blocks.values()),
        alone=alone,
    )
    _cut_experts(resolved, model, modules, spread_experts)
    _find_summing_regions(resolved, modules, blocks)
    _cut_layers(resolved, model)
    if resolved.sequence_parallel:
        _enclose_experts(resolved, blocks)
        _prepare_sequence(resolved, modules, blocks)
    _slice_parameters(resolved, model, blocks)
    return resolved


def _cut_experts(plan: Plan, model: nn.Module, modules: dict[str, nn.Module], spread: bool) -> None:
    if spread:  # Their gradients will be summed over the ranks, whatever the plan says.
        for name in find_experts(model):
            plan.styles[re.sub(r"(\.base_layer)+$", "", name)] = Style.EXPERTS
    for name in (name for name, style in plan.styles.items() if style is Style.EXPERTS):
        if name not in modules or not holds_experts(modules[name]):
            raise UsageError(
                f"The tensor-parallel plan cuts {name!r} as {Style.EXPERTS.value!r}, which needs a module of "
                "transformers' experts interface. Leave it out of tp_plan."
            )
        if (experts := plan_experts(name, modules[name], plan.tp, plan.rank, spread)) is not None:
            plan.experts.append(experts)


def _find_summing_regions(plan: Plan, modules: dict[str, nn.Module], blocks: dict[str, Block]) -> None:
    regions = {region.name: region for region in plan.regions}
    for name in (name for name, style in plan.styles.items() if style is Style.LATENT):
        region = _nearest(name, regions)
        if region is None or not region.closed or region.gathered:
            raise UsageError(
                f"{name!r} is {Style.LATENT.value!r}, so it must lie in a block's attention module, beside 'colwise' "
                "and 'rowwise' layers. Add those to tp_plan, or leave it out."
            )
        region.latent = True
    for name in [name for name, style in plan.styles.items() if style is Style.MIXTURE]:
        experts = [x for x in plan.experts if parent(x.name) == name]
        inner = [region for region in plan.regions if within(region.name, name)]
        rows = [row for region in inner for pair in region.pairs for row in pair.rows]
        # Each of these would be added once for each rank.
        biases = [b.bias for row in rows if is_lora(row.lora) for b in row.lora.lora_B.values() if b.bias is not None]
        if not experts or biases or name in regions:
            plan.styles[name] = Style.REPLICATED
            continue
        children = {join(name, key): child for key, child in modules[name].named_children()}
        routers = [n for n in children if _ROUTER.fullmatch(n.rpartition(".")[2])]
        mixture = Region(
            name=name,
            module=modules[name],
            pairs=[],
            block=_nearest(name, blocks),
            whole=True,
            mixture=True,
            routers=routers,
            dense=not experts[0].routed,
            own_tokens=experts[0].spread and not inner,
        )
        plan.regions.append(mixture)
        for region in inner:
            region.outer = mixture
        for x in experts:
            x.summed_later = True


def _enclose_experts(plan: Plan, blocks: dict[str, Block]) -> None:
    """The module that routes tokens to experts gets all of them, so that every rank has the same router loss."""
    for name in [name for name, style in plan.styles.items() if style is Style.EXPERTS]:
        block = _nearest(name, blocks)
        if block is not None and block.name == parent(name):
            raise UsageError(
                f"{block.name!r} routes tokens to {name!r} by itself, so sequence_parallel can't give the router all "
                "of them. Turn sequence_parallel off."
            )
        if block is not None and plan.styles.get(parent(name)) is not Style.MIXTURE:
            plan.styles[parent(name)] = Style.REPLICATED


def _nearest(name: str, named: Mapping[str, Any]) -> Any:
    return next((named[above] for above in ancestors(name) if above in named), None)


def _cut_layers(plan: Plan, model: nn.Module) -> None:
    own = [name for name, style in declared_styles(model).items() if style in ("colwise", "unit_colwise")]
    tails = {_tail(name) for name in own}
    for region in plan.regions:
        for pair in region.pairs:
            heads.measure(region, pair, {column.name for column in pair.columns if _tail(column.name) in tails})
    heads.check_sizes(plan.regions, plan.tp)
    for region in plan.regions:
        for pair in region.pairs:
            heads.cut_stage(region, pair, plan.tp, plan.rank)
    for layer in plan.alone:
        layer.cut = cuts.vocabulary_cut(layer.total, plan.tp, plan.rank)


def _tail(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _prepare_sequence(plan: Plan, modules: dict[str, nn.Module], blocks: dict[str, Block]) -> None:
    """Refuse what can't take a split sequence, and run each "replicate" module of a block on the whole one."""
    for block in plan.blocks:
        outer = _nearest(parent(block.name), blocks)
        if outer is not None:
            raise UsageError(
                f"sequence_parallel can't split {block.name!r}, which lies inside {outer.name!r}, another block with "
                "cut layers. Leave the layers of one of them out of tp_plan, or turn sequence_parallel off."
            )
    closed = {region.name: region for region in plan.regions if region.closed}
    whole = {region.name: region for region in plan.regions if region.whole}
    # Outer modules first: what lies in a closed region already has the whole sequence.
    for name in sorted((name for name, style in plan.styles.items() if style is Style.REPLICATED), key=len):
        block = _nearest(name, blocks)
        if block is None or _nearest(parent(name), closed):
            continue
        if name not in modules or name == block.name:
            raise UsageError(
                f"{name!r} sees only this rank's tokens under sequence_parallel, so it can't be 'replicate'. "
                "Call it 'sequence_parallel' in tp_plan."
            )
        if name not in closed:
            closed[name] = Region(name=name, module=modules[name], pairs=[], block=block)
            plan.regions.append(closed[name])
        closed[name].whole, whole[name] = True, closed[name]
    for region in plan.regions:
        region.outer = region.outer or (_nearest(parent(region.name), whole) if region.name else None)
        outer = _nearest(parent(region.name), closed) if region.name else None
        if outer is not None and region.outer is None:
            raise UsageError(
                f"sequence_parallel can't split {region.name!r}, which lies inside {outer.name!r}, another module "
                "with cut layers. In tp_plan, call the outer one 'replicate', or turn sequence_parallel off."
            )
    for layer in plan.alone:
        if _nearest(layer.name, blocks) and not _nearest(layer.name, closed):
            raise UsageError(
                f"{layer.name!r} stands alone as {layer.style.value!r} in a block, where sequence_parallel splits its "
                "input. Call it 'sequence_parallel' in tp_plan, or turn sequence_parallel off."
            )


def _layer_slicings(plan: Plan, layer: Layer, region: Region | None) -> Iterator[tuple[nn.Module, str, Slicing | None]]:
    split = region is not None and plan.splits_sequence(region)
    column = layer.style in COLUMNS
    # Whether the whole side of the layer sees only some tokens, or one term of a sum.
    partial = split
    if region is not None and column:
        partial = region.gradients_in_terms or (split and not region.closed)
    elif region is not None:
        partial = split or region.in_mixture
    for part in (layer, *layer.adapters()):
        yield part.module, "weight", replace(layer.cut, dim=part.dim)
        if getattr(part.module, "bias", None) is not None:
            yield part.module, "bias", layer.cut if column else _partial(part.module.bias, plan) if partial else None
    if layer.lora is not None:
        for module in (layer.lora.lora_A if column else layer.lora.lora_B).values():
            for name, param in module.named_parameters():
                yield module, name, _partial(param, plan) if partial else None


def _partial(param: nn.Parameter, plan: Plan) -> Slicing:
    return cuts.partial(param.shape, plan.tp)


def _slice_parameters(plan: Plan, model: nn.Module, blocks: dict[str, Block]) -> None:
    layers: list[tuple[Layer, Region | None]] = [(layer, None) for layer in plan.alone]
    layers += [(x, region) for region in plan.regions for s in region.pairs for x in (*s.columns, *s.rows)]
    of_layers = {(m, name): cut for layer, region in layers for m, name, cut in _layer_slicings(plan, layer, region)}
    regions = {region.name: region for region in plan.regions}
    experts: dict[str, dict[nn.Parameter, Slicing]] = {n: {} for n, s in plan.styles.items() if s is Style.EXPERTS}
    experts |= {x.name: x.slicings for x in plan.experts}
    first: dict[nn.Parameter, tuple[str, Slicing | None]] = {}
    for prefix, module in model.named_modules():
        for own, param in module.named_parameters(recurse=False, remove_duplicate=False):
            name = join(prefix, own)
            if (module, own) in of_layers:
                slicing = of_layers[module, own]
            elif (of_experts := _nearest(prefix, experts)) is not None:
                slicing = of_experts.get(param)
            elif plan.styles.get(name) in BY_HEAD:
                slicing = heads.parameter_cut(name, param, _nearest(prefix, regions), plan.tp, plan.rank)
                plan.by_head.add(param)
            else:
                partial = _is_partial(plan, name, module, param, _nearest(prefix, regions), _nearest(prefix, blocks))
                slicing = _partial(param, plan) if partial else None
            other, expected = first.setdefault(param, (name, slicing))
            if slicing != expected:
                raise UsageError(
                    f"{other!r} and {name!r} are one tied parameter, but tensor parallelism would cut or reduce them "
                    "differently. Give them matching styles in tp_plan ('embedding_rowwise' goes with "
                    "'colwise_gather_output'), or leave both out."
                )
            if slicing is not None:
                plan.slicings[param] = slicing


def is_norm(module: nn.Module) -> bool:
    """A norm over the features of each token."""
    name = type(module).__name__
    vectors = all(param.dim() == 1 for param in module.parameters())
    return vectors and "norm" in name.lower() and not re.search("Batch|Group|Instance", name)


def _is_partial(
    plan: Plan, name: str, module: nn.Module, param: nn.Parameter, region: Region | None, block: Block | None
) -> bool:
    """Whether a parameter that is not cut sees only some heads or tokens, and so gets a part of its gradient."""
    limit = len(block.name) if block else 0
    named = [plan.styles[n] for n in ancestors(name) if len(n) > limit and plan.styles.get(n) in UNCUT]
    style = named[0] if named else None
    split = plan.sequence_parallel and block is not None
    if region is not None and region.in_mixture:
        # A parameter of the mixture itself, such as a bias for choosing experts, goes to its router.
        mixture = region if region.mixture else region.outer
        assert mixture is not None
        return parent(name) != mixture.name and not any(within(name, router) for router in mixture.routers)
    if region is not None and region.latent:
        return style is not Style.SEQUENCE or plan.splits_sequence(region)
    if region is not None and region.closed:
        if style is None and not region.gathered:
            raise UsageError(
                f"{name!r} lies inside {region.name!r}, whose activations are cut, and the plan doesn't say how it "
                "is used. In tp_plan, call it 'replicated_with_grad_allreduce' if it acts on each head alike, "
                "'replicate' if it acts on the whole input, or 'sequence_parallel' if it acts on the output."
            )
        return (style is Style.PARTIAL and not region.gathered) or (
            style is Style.SEQUENCE and plan.splits_sequence(region)
        )
    if split:
        if style is None and not is_norm(module):
            raise UsageError(
                f"{name!r} would see only this rank's tokens under sequence_parallel, and the plan doesn't say that "
                "this is right. In tp_plan, call its module 'sequence_parallel' if it treats each token by itself, "
                "or 'replicate' to run it on the whole sequence."
            )
        return True
    if style is None and region is not None and not region.gathered:
        plan.assumed.add(param)
    return style is Style.PARTIAL and region is not None and not region.gathered
