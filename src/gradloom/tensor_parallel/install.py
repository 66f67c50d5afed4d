"""Gives a model the forwards that its plan calls for. The engine's models and the probe's get the same ones."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from gradloom.model.layers import is_conv1d
from gradloom.model.names import within
from gradloom.model.patches import Patches
from gradloom.tensor_parallel import heads
from gradloom.tensor_parallel.dropout import has_dropout
from gradloom.tensor_parallel.functions import MAX_SIBLINGS, Site
from gradloom.tensor_parallel.graph_check import FEATURES, HEADS
from gradloom.tensor_parallel.layers import (
    BlockForward,
    ColumnForward,
    Columns,
    Context,
    EmbeddingForward,
    OnRngStream,
    RegionForward,
    RowForward,
)
from gradloom.tensor_parallel.mixtures import ExpertsForward, OnSharedStream, RouterForward, SummingForward
from gradloom.tensor_parallel.resolved import Plan
from gradloom.tensor_parallel.schedules import OverlapSchedule
from gradloom.tensor_parallel.sequence import Stacks
from gradloom.tensor_parallel.structure import ColumnRowPair, Layer, Region, parent
from gradloom.tensor_parallel.styles import COLUMNS, EMBEDDINGS, Style, is_lora

Forward = Callable[..., Any]


class Schedules(Protocol):
    def __call__(self, name: str, like: Sequence[Layer], sums: bool) -> OverlapSchedule:
        """One with the switches of the layers in `like`."""


def families(region: Region, pair: ColumnRowPair) -> list[list[Layer]]:
    """The columns that may read the same input."""
    if region.latent:
        return [[column] for column in pair.columns]
    alike: dict[tuple[int, bool], list[Layer]] = {}
    for column in pair.columns:
        alike.setdefault((column.other, is_conv1d(column.module)), []).append(column)
    return [found[at : at + MAX_SIBLINGS] for found in alike.values() for at in range(0, len(found), MAX_SIBLINGS)]


class Installation:
    def __init__(self, plan: Plan, context: Context, schedules: Schedules, patches: Patches) -> None:
        self._plan, self._context, self._schedules, self._patches = plan, context, schedules, patches
        self.stacks = Stacks(context, self._site("the hidden states"))
        self.columns: dict[nn.Module, ColumnForward] = {}

    def install(self, model: nn.Module, entry: Callable[[nn.Module], Forward]) -> None:
        """`entry` wraps the forward of the model, and of each part of it that calls blocks."""
        plan, context, patch, modules = self._plan, self._context, self._patches.forward, dict(model.named_modules())
        holders = [block.module for block in plan.blocks] + [region.module for region in plan.regions]
        random = {module: has_dropout(module) for module in holders}
        for layer in plan.alone:
            if layer.style in EMBEDDINGS:
                patch(layer.module, EmbeddingForward(layer, self._site(layer.name), context).forward)
            else:
                self._install_layer(layer, [layer], FEATURES, split=False)
        for experts in plan.experts:
            patch(experts.module, ExpertsForward(experts, self._site(experts.name), context).forward)
        if plan.sequence_parallel:
            for block in plan.blocks:
                self.stacks.attach(block, self._site(block.name), self._patches)
        for region in plan.regions:
            self._install_region(region, random[region.module], modules)
        for block in plan.blocks:
            patch(block.module, BlockForward(block.module, context, random[block.module]).forward)
        callers = {""} | {parent(b.name) for b in plan.blocks} | {parent(parent(b.name)) for b in plan.blocks}
        for name in callers:
            inside = any(within(name, block.name) for block in plan.blocks)
            if not inside and type(modules[name]).forward is not nn.Module.forward:
                patch(modules[name], entry(modules[name]))

    def _site(self, name: str, layers: Sequence[Layer] = (), like: Sequence[Layer] = (), sums: bool = True) -> Site:
        schedule = self._schedules(name or "the model", like, sums)
        return Site(schedule, [layer.module for layer in layers], bool(layers) and is_conv1d(layers[0].module))

    def _install_pairs(self, region: Region) -> list[Columns]:
        split, sums, found = self._plan.splits_sequence(region), not region.gradients_in_terms, []
        for pair in region.pairs:
            state = HEADS if pair.heads else FEATURES
            for layers in families(region, pair):
                site = self._site(layers[0].name if len(layers) == 1 else _family_name(layers), layers, layers, sums)
                found.append(Columns(site, self._context, state, shared=True))
                for layer in layers:
                    self._install_layer(layer, layers, state, split and not region.closed, found[-1], sums)
            for row in pair.rows:
                self._install_layer(row, [row], state, split, sums=not region.in_mixture)
        return found

    def _install_region(self, region: Region, random: bool, modules: dict[str, nn.Module]) -> None:
        plan, context, columns = self._plan, self._context, self._install_pairs(region)
        for module, name, value in heads.local_attributes(region, plan.tp):
            self._patches.set(module, name, value)
        for name in region.routers:
            router = RouterForward(modules[name], self._site(name), context, region.dense)
            self._patches.forward(modules[name], router.forward)
        if region.latent:
            cut = {layer.lora for pair in region.pairs for layer in (*pair.columns, *pair.rows)}
            uncut: list[Any] = [module for module in region.module.modules() if is_lora(module) and module not in cut]
            for dropout in (dropout for lora in uncut for dropout in lora.lora_dropout.values()):
                self._patches.forward(dropout, OnSharedStream(dropout, context).forward)
        forward: RegionForward
        if region.latent or region.mixture:
            forward = SummingForward(
                region.module,
                context,
                random,
                columns,
                self._site(region.name),
                split=plan.gathers_sequence(region),
                mixture=region.mixture,
                own_tokens=region.own_tokens,
            )
        else:
            inner = [name for name, _ in region.module.named_modules(prefix=region.name)]
            prepares = any(plan.styles.get(name) is Style.REPLICATED for name in inner)
            width = region.pairs[0].columns[0].other if region.pairs and not prepares else -1
            gathers = self._site(region.name) if plan.gathers_sequence(region) else None
            forward = RegionForward(region.module, context, random, columns, gathers, width, region.whole)
        self._patches.forward(region.module, forward.forward)

    def _install_layer(
        self, layer: Layer, like: list[Layer], state: str, split: bool, family: Columns | None = None, sums: bool = True
    ) -> None:
        for part in (layer, *layer.adapters()):
            site = self._site(part.name, [part], like, sums)
            if layer.style in COLUMNS:
                shared = family if part is layer else None
                column = ColumnForward(part, Columns(site, self._context, state), shared, like.index(layer), split)
                self._patches.forward(part.module, column.forward)
                if shared is not None:
                    self.columns[part.module] = column
            else:
                self._patches.forward(part.module, RowForward(part, site, self._context, state, split).forward)
        if layer.lora is not None:
            own = split if layer.style in COLUMNS else layer.style is Style.ROW
            for dropout in layer.lora.lora_dropout.values():
                self._patches.forward(dropout, OnRngStream(dropout, self._context.rng, own).forward)


def _family_name(layers: list[Layer]) -> str:
    return "+".join([layers[0].name, *(layer.name.rpartition(".")[2] for layer in layers[1:])])
