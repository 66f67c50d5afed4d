"""Shards a layer with a state by heads, as attention is: its input projections are column layers, its output is a row
layer, and its convolution and recurrence run on each rank's own heads in between."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradloom.core.errors import UsageError
from gradloom.core.spec import Slicing
from gradloom.model.names import join
from gradloom.model.patches import Patches
from gradloom.model.recurrent_heads import RecurrentHeads, Sections, norm_epsilon, recurrent_heads
from gradloom.tensor_parallel.collectives import Site, redistribute
from gradloom.tensor_parallel.placements import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATE,
    SHARD_HEADS,
    can_shard_heads,
    head_slicing,
)
from gradloom.tensor_parallel.structure import Region
from gradloom.tensor_parallel.styles import Style, Styles


def style_recurrent_layers(modules: dict[str, nn.Module], styles: Styles) -> dict[str, RecurrentHeads]:
    """Add the styles of the layers inside each "recurrent" module, and return those modules' heads."""
    layers = {}
    for name in [name for name in styles if styles[name] is Style.RECURRENT]:
        if name not in modules or (heads := recurrent_heads(modules[name])) is None:
            raise UsageError(
                f"The tensor-parallel plan shards {name!r} as {Style.RECURRENT.value!r}, which needs one of "
                "transformers' layers with the delta rule, Mamba-2 or a short convolution. Leave it out of tp_plan."
            )
        layers[name] = heads
        styles |= {join(name, key): Style.PACKED_COLUMN for key in heads.inputs} | {join(name, heads.output): Style.ROW}
        if heads.norm_of_each_head:
            styles[join(name, heads.norm_of_each_head)] = Style.PER_HEAD
    return layers


def _slicing(sections: Sections, tp: int, rank: int) -> Slicing:
    return Slicing.packed([(count * size, head_slicing(count, size, tp, rank)) for count, size in sections])


def shard_region(region: Region, heads: RecurrentHeads, tp: int, rank: int) -> dict[str, Slicing]:
    """Set the slicings of the region's layers, and return those of its other parameters by name."""
    if not can_shard_heads(heads.heads, heads.groups, tp):
        able = ", ".join(str(n) for n in range(1, heads.heads + 1) if can_shard_heads(heads.heads, heads.groups, n))
        raise UsageError(f"tp={tp} can't split the {heads.heads} heads of {region.name}. Sizes that can: {able}.")
    sharded = heads.inputs | heads.parameters
    slicings = {join(region.name, key): _slicing(sections, tp, rank) for key, sections in sharded.items()}
    for layer in region.layers():
        layer.shard = SHARD_HEADS
        layer.slicing = slicings.pop(layer.name) if layer.is_column else Slicing.even(layer.total, tp, rank)
    return slicings


def set_local_heads(region: Region, heads: RecurrentHeads, site: Site, patches: Patches) -> None:
    for name, sections in heads.attributes.items():
        patches.set(region.module, name, _slicing(sections, site.size, site.rank).size)
    if heads.gated_norm and heads.norm_groups % site.size:
        norm = region.module.get_submodule(heads.gated_norm)
        patches.forward(norm, _NormAcrossRanks(norm, heads.norm_groups, site).forward)


class _NormAcrossRanks:
    """Mamba-2's gated RMSNorm, where several ranks share each of its groups. They all-reduce their mean squares."""

    def __init__(self, norm: Any, groups: int, site: Site) -> None:
        self.norm = norm
        self.site = site
        self.groups = groups
        self.ranks_in_group = site.size // groups
        self.group = site.rank // self.ranks_in_group

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        x = hidden_states.to(torch.float32)
        if gate is not None:
            x = x * F.silu(gate.to(torch.float32))
        own = x.square().mean(-1, keepdim=True) / self.ranks_in_group
        partial = F.pad(own, (self.group, self.groups - 1 - self.group))
        variances = redistribute(partial, PARTIAL, REPLICATE, self.site, check_input=False)
        variance = redistribute(variances, REPLICATE, PARTIAL_GRAD, self.site)[..., self.group, None]
        return self.norm.weight * (x * torch.rsqrt(variance + norm_epsilon(self.norm))).to(hidden_states.dtype)
