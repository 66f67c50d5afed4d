"""Where a GEMM finds its FP8 weight.

Weights that stay whole are cast at their first use in a step, and kept. Sharded ones are cast on their shards after
each update, and gathered in FP8, while the parameters themselves stay away. If anything else asks for those parameters
it gets them in full, and may change them, so until the next update they are cast at each use.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.comm.group import Group
from gradloom.comm.mesh import Mesh
from gradloom.core import torch_compat
from gradloom.core.axes import STAGE
from gradloom.core.fast_paths import FastPaths
from gradloom.core.param_state import ParamState
from gradloom.fp8.casts import ALIGNMENT, E4M3, fused, largest, scale_for, with_scale
from gradloom.model.patches import is_ours
from gradloom.model.using import using
from gradloom.sharding.sharder import Sharder
from gradloom.sharding.unit import Bucket, Unit


class Moment(NamedTuple):
    """Numbers of what is running. The user's code has control between a model's calls, and may edit weights there."""

    engine_call: int | None
    micro_batch: int
    model_call: int | None


def cut_group(entry: ParamState, mesh: Mesh) -> Group:
    """The ranks among which a linear layer may be cut."""
    return mesh.group(tuple(cut.axis for cut in entry.spec.cuts))


class ScaledWeights:
    """The weights of one set of layers."""

    def __init__(
        self,
        layers: Sequence[Any],
        entries: Sequence[ParamState],
        sharder: Sharder,
        fast: FastPaths,
        moment: Callable[[], Moment],
    ) -> None:
        self.layers, self.entries, self._sharder, self._fast, self._moment = layers, entries, sharder, fast, moment
        mesh, self._params = sharder.mesh, [entry.param for entry in entries]
        self.units = [sharder.scopes.unit_of[id(param)] for param in self._params]
        self._peers = cut_group(entries[0], mesh) if any(entry.spec.is_cut for entry in entries) else None
        shapes = [entry.spec.local_shape for entry in entries]
        longest = max(sum(shape[0] for shape in shapes), shapes[0][1])
        self.scales = torch.ones(1, longest + ALIGNMENT, device=mesh.device)
        """The one scale, for each column of a GEMM's result."""
        self.is_sharded = any(unit.plan.transient for unit in self.units)
        self.is_narrow = all(unit in sharder.quantized for unit in self.units)
        """Whether they travel as FP8."""
        kept = torch.empty(
            0 if self.is_sharded else sum(s[0] for s in shapes), shapes[0][1], dtype=E4M3, device=mesh.device
        )
        self._kept = [] if self.is_sharded else list(kept.split([shape[0] for shape in shapes]))
        self.nbytes = kept.nbytes
        self._cast_at: Hashable = None
        self._last_forward, self._called_twice = Moment(None, -1, None), False

    @property
    def fuses_casts(self) -> bool:
        return self._fast.compile and self.scales.is_cuda

    @property
    def has_ready_shards(self) -> bool:
        return self.is_narrow and self._cast_at == self._uses()

    def get(self, members: Sequence[int]) -> list[Tensor]:
        """Some of the weights, with `scales` to match."""
        if self.has_ready_shards:
            return [self._gathered(member) for member in members]
        if self.is_sharded:
            self._cast_at = None
            with using(*self._params):
                return self._cast([self._params[member] for member in members])
        if (now := self._now()) is None or now != self._cast_at:
            for kept, cast in zip(self._kept, self._cast(self._params), strict=True):
                kept.copy_(cast)
            self._cast_at = now
        return [self._kept[member] for member in members]

    def _now(self) -> Hashable:
        """A cast holds for as long as this stays the same, unless it is None. An edit through `.data` leaves no sign,
        and a hook may make one in any call. So may a loss that calls the model twice, to swap a teacher in."""
        now, task = self._moment(), torch_compat.graph_task_id()
        if task == -1 and now.engine_call is not None:
            last, self._last_forward = self._last_forward, now
            self._called_twice |= last.micro_batch == now.micro_batch and last != now
        hooked = not all(is_ours(hook) for layer in self.layers for hook in torch_compat.input_hooks(layer).values())
        if now.engine_call is not None and not (self._called_twice or hooked):
            span = "engine", now.engine_call
        elif task != -1:
            span = "backward", task
        elif now.model_call is not None and not hooked:
            span = "forward", now.model_call
        else:
            return None
        with torch_compat.no_torch_function():
            return span, *map(torch_compat.version, self._params)

    def _cast(self, params: Sequence[Tensor]) -> list[Tensor]:
        amax = torch.stack([largest(param.detach()) for param in self._params]).amax().float()
        if self._peers is not None:
            self._peers.all_reduce(amax, f"the scale of {self.entries[0].spec.name}", "max").wait()
        self.scales.copy_(scale := scale_for(amax, E4M3))
        return [fused(with_scale, self.fuses_casts)(param.detach(), scale, E4M3) for param in params]

    def _uses(self) -> tuple[int, ...]:
        return tuple(unit.unshard_count for unit in self.units)

    def _gathered(self, member: int) -> Tensor:
        unit = self.units[member]
        slot = self._sharder.scopes.gather(self._sharder.quantized[unit])
        # A new alias, by which the pool knows that the slot is in use.
        return unit.views.of(slot)[unit.members[id(self._params[member])]].view(E4M3)

    def shards(self) -> list[tuple[Tensor, Tensor]]:
        """This rank's part of each weight, and the place for its cast."""
        spans = ((unit, unit.range_in_shard(param)) for unit, param in zip(self.units, self._params, strict=True))
        narrow = self._sharder.quantized
        return [(unit.shard[own], narrow[unit].shard[own].view(E4M3)) for unit, own in spans if own.start < own.stop]

    def cast_shards(self, scale: Tensor) -> None:
        self.scales.copy_(scale)
        for shard, target in self.shards():
            target.copy_(fused(with_scale, self.fuses_casts)(shard, scale, E4M3))
        self._cast_at = self._uses()


@torch.no_grad()
def cast_shards(sets: Sequence[ScaledWeights], changed: Collection[Bucket], mesh: Mesh) -> None:
    """With one reduction for all their scales. Collective."""
    stale = [each for each in sets if each.is_narrow and any(unit.bucket in changed for unit in each.units)]
    if not stale:
        return
    units: set[Unit] = {unit for each in stale for unit in each.units}
    for unit in sorted(units, key=lambda unit: unit.index):
        unit.bucket.wait_for_weights()
    amaxes = torch.zeros(len(stale), device=mesh.device)
    for amax, each in zip(amaxes, stale, strict=True):
        for shard, _ in each.shards():
            amax.clamp_(min=largest(shard))
    mesh.group(STAGE, "step").all_reduce(amaxes, "the weights' scales", "max").wait()
    for scale, each in zip(scale_for(amaxes, E4M3), stale, strict=True):
        each.cast_shards(scale)
