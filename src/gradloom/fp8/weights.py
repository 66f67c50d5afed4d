"""Where a GEMM finds its FP8 weight.

Unsharded weights are cast at their first use in a step, and the cast is kept. Sharded ones are cast on their shards
after each update, and all-gathered in FP8. Their parameters stay guarded meanwhile, and autograd sees a *placeholder*
with the weight's shape and no memory. If anything else uses such a parameter, it is unsharded in the compute dtype and
may be changed, so until the next update it is cast at each use.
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
from gradloom.grads.ledger import gradient_sink, share_sink
from gradloom.model.patches import is_ours
from gradloom.model.using import using
from gradloom.sharding.scopes import modified_error
from gradloom.sharding.sharder import Sharder
from gradloom.sharding.unit import Bucket, Unit


class RunningCalls(NamedTuple):
    """The serial numbers of what is running. Between two calls, the user's code has control and may edit weights."""

    engine_call: int | None
    micro_batch: int
    model_call: int | None


def model_parallel_group(entry: ParamState, mesh: Mesh) -> Group:
    """Returns the ranks among which a linear layer may be divided."""
    return mesh.group(tuple(shard.axis for shard in entry.spec.axis_shards))


class ScaledWeights:
    """The weights of one set of layers, such as q, k and v, which have one scale."""

    def __init__(
        self,
        layers: Sequence[Any],
        entries: Sequence[ParamState],
        sharder: Sharder,
        fast: FastPaths,
        running_calls: Callable[[], RunningCalls],
    ) -> None:
        mesh = sharder.mesh
        self.layers = layers
        self.entries = entries
        self._params = [entry.param for entry in entries]
        self._sharder = sharder
        self._fast = fast
        self._running_calls = running_calls
        self._peers = (
            model_parallel_group(entries[0], mesh) if any(entry.spec.is_model_parallel for entry in entries) else None
        )
        self.units = [sharder.scopes.unit_of[id(param)] for param in self._params]
        self.is_sharded = any(unit.plan.transient for unit in self.units)
        self.gathers_in_fp8 = all(unit in sharder.quantized for unit in self.units)

        heights = [entry.spec.local_shape[0] for entry in entries]
        width = entries[0].spec.local_shape[1]
        self.scales = torch.ones(1, max(sum(heights), width) + ALIGNMENT, device=mesh.device)
        """The one scale, repeated for each column of a GEMM's result."""
        self._kept_casts: Sequence[Tensor] = ()
        if not self.is_sharded:
            self._kept_casts = torch.empty(sum(heights), width, dtype=E4M3, device=mesh.device).split(heights)
        self.nbytes = sum(cast.nbytes for cast in self._kept_casts)
        self._cast_key: Hashable = None
        """The casts are valid for as long as this equals `_cache_key()`, or for shards `_unshard_counts()`."""
        self._last_forward = RunningCalls(None, -1, None)
        self._called_twice = False

    @property
    def fuses_casts(self) -> bool:
        return self._fast.compile and self.scales.is_cuda

    @property
    def has_ready_shards(self) -> bool:
        return self.gathers_in_fp8 and self._cast_key == self._unshard_counts()

    def get(self, members: Sequence[int]) -> list[Tensor]:
        """Returns some of the weights in FP8, and sets `scales` to match."""
        if self.has_ready_shards:
            return [self._gathered(member) for member in members]
        if self.is_sharded:
            self._cast_key = None
            with using(*self._params):
                return self._cast([self._params[member] for member in members])
        key = self._cache_key()
        if key is None or key != self._cast_key:
            for kept, cast in zip(self._kept_casts, self._cast(self._params), strict=True):
                kept.copy_(cast)
            self._cast_key = key
        return [self._kept_casts[member] for member in members]

    def _cache_key(self) -> Hashable:
        """Returns a value that changes whenever the weights may have, or None if they may at any time.

        An edit through `.data` leaves no sign, so a cast lasts only while no code of the user's can have made one:
        for a step, or under a loss of the user's for a micro-batch. But a hook may edit in any call of its layer, and a
        loss that calls the model twice may swap a teacher's weights in. A cast then lasts for one backward or forward.
        """
        calls = self._running_calls()
        backward_id = torch_compat.graph_task_id()
        if backward_id == -1 and calls.engine_call is not None:
            self._called_twice |= self._last_forward.micro_batch == calls.micro_batch and self._last_forward != calls
            self._last_forward = calls
        hooked = not all(is_ours(hook) for layer in self.layers for hook in torch_compat.input_hooks(layer).values())
        if calls.engine_call is not None and not (self._called_twice or hooked):
            span = "engine", calls.engine_call
        elif backward_id != -1:
            span = "backward", backward_id
        elif calls.model_call is not None and not hooked:
            span = "forward", calls.model_call
        else:
            return None
        with torch_compat.no_torch_function():
            return span, *map(torch_compat.version, self._params)

    def _cast(self, params: Sequence[Tensor]) -> list[Tensor]:
        amax = torch.stack([largest(param.detach()) for param in self._params]).amax().float()
        if self._peers is not None:
            self._peers.all_reduce(amax, f"the scale of {self.entries[0].spec.name}", "max").wait()
        scale = scale_for(amax, E4M3)
        self.scales.copy_(scale)
        return [fused(with_scale, self.fuses_casts)(param.detach(), scale, E4M3) for param in params]

    def _unshard_counts(self) -> tuple[int, ...]:
        return tuple(unit.unshard_count for unit in self.units)

    def _gathered(self, member: int) -> Tensor:
        unit = self.units[member]
        slot = self._sharder.scopes.gather(self._sharder.quantized[unit])
        # A new alias, by which the pool knows that the slot is in use.
        return unit.views.of(slot)[unit.members[id(self._params[member])]].view(E4M3)

    def shards(self) -> list[tuple[Tensor, Tensor]]:
        """Returns this rank's shard of each weight, with the place for its cast."""
        pairs = []
        for unit, param in zip(self.units, self._params, strict=True):
            part = unit.range_in_shard(param)
            if part.start < part.stop:
                pairs.append((unit.shard[part], self._sharder.quantized[unit].shard[part].view(E4M3)))
        return pairs

    def cast_shards(self, scale: Tensor) -> None:
        self.scales.copy_(scale)
        for shard, target in self.shards():
            target.copy_(fused(with_scale, self.fuses_casts)(shard, scale, E4M3))
        self._cast_key = self._unshard_counts()


@torch.no_grad()
def cast_shards(sets: Sequence[ScaledWeights], changed: Collection[Bucket], mesh: Mesh) -> None:
    """Casts the sharded weights in the `changed` buckets, with one all-reduce for all their scales. Collective."""
    stale = [w for w in sets if w.gathers_in_fp8 and any(unit.bucket in changed for unit in w.units)]
    if not stale:
        return
    for unit in sorted({unit for weights in stale for unit in weights.units}, key=lambda unit: unit.index):
        unit.bucket.wait_for_weights()
    amaxes = torch.zeros(len(stale), device=mesh.device)
    for amax, weights in zip(amaxes, stale, strict=True):
        for shard, _ in weights.shards():
            amax.clamp_(min=largest(shard))
    mesh.group(STAGE, "step").all_reduce(amaxes, "the weights' scales", "max").wait()
    for scale, weights in zip(scale_for(amaxes, E4M3), stale, strict=True):
        weights.cast_shards(scale)


def placeholders(units: Sequence[Unit], params: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns for each sharded parameter a tensor of its shape, with no memory and an autograd edge to it."""
    with torch_compat.no_torch_function(), torch_compat.no_dispatch_modes():
        tensors = _Placeholders.apply(units, *params)
    for param, placeholder in zip(params, tensors, strict=True):
        share_sink(placeholder, gradient_sink(param))
    return tensors


class _Placeholders(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Sequence[Unit], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.versions = [(unit, unit.bucket.version) for unit in units]
        ctx.set_materialize_grads(False)
        tensors = [param.new_empty_strided(param.shape, (0, 0)) for param in params]
        ctx.mark_non_differentiable(*(x for x, param in zip(tensors, params, strict=True) if not param.requires_grad))
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        for unit, version in ctx.versions:
            if unit.bucket.version != version:
                raise modified_error(f"a weight of {unit.name}")
        # Zeros without memory mean that compiled code has sent the gradient to the sink.
        return None, *(grad if grad is not None and any(grad.stride()) else None for grad in grads)
