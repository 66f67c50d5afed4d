"""Gives a model the forwards that its plan calls for. The engine's models and a trial's get the same ones."""

from collections.abc import Callable, Sequence

from torch import nn

from gradloom.model.adapters import lora_parts
from gradloom.model.layers import is_conv1d
from gradloom.model.names import parent, within
from gradloom.model.patches import Patches
from gradloom.tensor_parallel import recurrent
from gradloom.tensor_parallel.collectives import SharedState, Site
from gradloom.tensor_parallel.dropout import LoraDropoutForward
from gradloom.tensor_parallel.heads import set_local_heads
from gradloom.tensor_parallel.layers import ColumnForward, ColumnGroup, EmbeddingForward, RegionForward, RowForward
from gradloom.tensor_parallel.linear import MAX_SIBLINGS, LinearSite
from gradloom.tensor_parallel.moe import ExpertsForward
from gradloom.tensor_parallel.overlap import OverlapSchedule
from gradloom.tensor_parallel.placements import Shard
from gradloom.tensor_parallel.sequence import BlockForward, SequenceSharding
from gradloom.tensor_parallel.structure import Region, ShardedLayer, TpPlan
from gradloom.tensor_parallel.styles import EMBEDDINGS, Style

ScheduleOf = Callable[[str, Sequence[ShardedLayer]], OverlapSchedule]
"""Returns a schedule with this name, and with the overlap setting of these layers."""


def column_groups(region: Region) -> list[list[ShardedLayer]]:
    """Group the column layers that may read the same input."""
    groups = []
    most = 1 if region.is_latent else MAX_SIBLINGS
    for pair in region.pairs:
        alike: dict[tuple[int, bool], list[ShardedLayer]] = {}
        for column in pair.columns:
            alike.setdefault((column.width, is_conv1d(column.module)), []).append(column)
        groups += [columns[at : at + most] for columns in alike.values() for at in range(0, len(columns), most)]
    return groups


class Installation:
    """Making one patches the model from the inside out: layers and experts, regions, blocks, and their callers."""

    def __init__(
        self, model: nn.Module, plan: TpPlan, state: SharedState, schedule_of: ScheduleOf, patches: Patches
    ) -> None:
        self._plan = plan
        self._state = state
        self._schedule_of = schedule_of
        self._patches = patches
        self.sequence = SequenceSharding(state)
        self.groups: dict[nn.Module, ColumnGroup] = {}
        """The group of each column layer in a pair."""
        self.callers = _callers(model, plan)
        for layer in plan.standalone:
            if layer.style in EMBEDDINGS:
                patches.forward(layer.module, EmbeddingForward(layer, Site(layer.name, state)).forward)
            else:
                self._install_layer(layer, [layer])
        for experts in plan.experts:
            patches.forward(experts.module, ExpertsForward(experts, Site(experts.name, state)).forward)
        if plan.sequence_parallel:
            for block in plan.blocks:
                self.sequence.attach_to_block(block, patches)
        for region in plan.regions:
            self._install_region(region)
        for block in plan.blocks:
            patches.forward(block.module, BlockForward(block.module, state).forward)
        if plan.sequence_parallel:
            for module in self.callers:
                self.sequence.attach_to_caller(module, patches)

    def _install_region(self, region: Region) -> None:
        plan, patches = self._plan, self._patches
        groups = []
        for columns in column_groups(region):
            name = "+".join([columns[0].name, *(column.name.rpartition(".")[2] for column in columns[1:])])
            modules = [column.module for column in columns]
            groups.append(
                ColumnGroup(LinearSite(self._schedule_of(name, columns), self._state, modules), columns[0].shard)
            )
            self.groups |= dict.fromkeys(modules, groups[-1])
            for column in columns:
                self._install_layer(column, columns)
        for row in (row for pair in region.pairs for row in pair.rows):
            self._install_layer(row, [row])
        is_in_block = any(within(parent(region.name), block.name) for block in plan.blocks)
        set_local_heads(region, plan.tp, is_in_block, patches)
        if region.recurrent is not None:
            recurrent.set_local_heads(region, region.recurrent, Site(region.name, self._state), patches)
        if region.is_latent:  # All ranks draw alike for its replicated layers, also after a column layer.
            sharded = {layer.module for layer in region.layers()}
            for lora in filter(None, map(lora_parts, region.module.modules())):
                for dropout in () if lora.base in sharded else lora.dropouts:
                    patches.forward(dropout, LoraDropoutForward(dropout, self._state.rng, False, restores=True).forward)
        # A "replicate" module in a region, such as a norm of its input, may come before the column layers.
        names = (name for name, _ in region.module.named_modules(prefix=region.name))
        hides_gather = region.gathers_for_columns and not any(plan.styles.get(n) is Style.REPLICATED for n in names)
        first_width = region.pairs[0].columns[0].width if hides_gather else None
        forward = RegionForward(region, Site(region.name, self._state), groups, first_width)
        patches.forward(region.module, forward.forward)

    def _install_layer(self, layer: ShardedLayer, siblings: list[ShardedLayer]) -> None:
        for name, module in layer.sharded_modules.items():
            site = LinearSite(self._schedule_of(name, siblings), self._state, [module])
            forward = (
                ColumnForward(layer, site, self.groups.get(module)) if layer.is_column else RowForward(layer, site)
            )
            self._patches.forward(module, forward.forward)
        for dropout in layer.lora.dropouts if layer.lora else ():
            own = isinstance(layer.input, Shard)
            self._patches.forward(dropout, LoraDropoutForward(dropout, self._state.rng, own).forward)


def _callers(model: nn.Module, plan: TpPlan) -> list[nn.Module]:
    """Return the model, and the modules in it that call blocks."""
    stacks = {parent(block.name) for block in plan.blocks}
    names = sorted({"", *stacks, *map(parent, stacks)})
    outside = [model.get_submodule(name) for name in names if not any(within(name, b.name) for b in plan.blocks)]
    return [module for module in outside if type(module).forward is not nn.Module.forward]
