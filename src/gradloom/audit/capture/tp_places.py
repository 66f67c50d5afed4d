"""From tensor parallelism's placements, finds where a rank's part of an activation lies in the unsharded one."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from gradloom.audit.capture.sources import ActivationPlace
from gradloom.core.boxes import Box, flat_boxes
from gradloom.core.spec import Slicing
from gradloom.tensor_parallel.apply import TensorParallel
from gradloom.tensor_parallel.placements import PARTIAL, REPLICATE, SHARD_TOKENS, ModulePlacement, Partial, Shard


def tp_place(tp: TensorParallel, module: nn.Module, side: str, x: Tensor, is_value: bool) -> ActivationPlace | None:
    """Locate a module's input or output `x`, or its gradient. None means that the ranks' tensors can't be merged.

    Call this from a forward hook.
    """
    placed = tp.placement_of(module)
    placement = placed.input if side == "input" else placed.output
    if placement is None or (is_value and isinstance(placement, Partial)):
        return None
    if placement == REPLICATE and tp.sharding_of(x) is not None:  # A module between two blocks gets their token shard.
        placement = SHARD_TOKENS
    elif side == "input" and placed.input_width not in (None, x.shape[-1]):
        placement = REPLICATE
    # A block's own hooks may see the sequence before it is sharded, or after it is gathered.
    tokens = (tp.block_tokens or tp.sharding_of(x)) if placement == SHARD_TOKENS else None
    if placement == SHARD_TOKENS and tokens is None:
        placement = REPLICATE
    if not is_value:
        placement = PARTIAL if side == "input" and tp.is_column(module) else placement.grad

    shape = view = tuple(x.shape) if tokens is None else (*tokens, x.shape[-1])
    if placement == SHARD_TOKENS:
        view = math.prod(shape[:-1]), shape[-1]
        slicing = Slicing.even(view[0], tp.group.size, tp.group.rank)
        if x.shape[:-1] != (1, slicing.size):
            return None
    elif isinstance(placement, Shard):
        if placed.slicing is None or (dim := _sharded_dim(placed, placed.slicing, x)) is None:
            return None
        shape = view = (*shape[:dim], placed.total, *shape[dim + 1 :])
        slicing = replace(placed.slicing, dim=dim)
    else:
        slicing = Slicing.replicated(shape, tp.group.size, partial=isinstance(placement, Partial))
    # Copies of a KV head have partial gradients, but equal values. One rank reports what several hold alike.
    summed = not is_value and any(strip.partial for strip in slicing.strips)
    strips = [s for s in slicing.strips if (summed and s.partial) or tp.group.rank % s.copies == 0]
    pieces = partial(_pieces, shape, view, replace(slicing, strips=tuple(strips)))
    return ActivationPlace(shape=shape, pieces=pieces, summed=summed)


def _sharded_dim(placed: ModulePlacement, slicing: Slicing, x: Tensor) -> int | None:
    if not placed.head_size:
        return x.dim() - 1
    if x.dim() != 4 or x.shape[-1] != placed.head_size:
        return None
    # The shape is (batch, sequence, heads, size), or that transposed.
    dims = [dim for dim in (1, 2) if x.shape[dim] == slicing.size]
    if len(dims) == 2:
        dims = [dim for dim in dims if x.stride(dim) == placed.head_size]
    return dims[0] if len(dims) == 1 else None


def _pieces(shape: tuple[int, ...], view: tuple[int, ...], slicing: Slicing, local: Tensor) -> list[tuple[Box, Tensor]]:
    """Return the boxes of `shape` that `local` holds. `slicing` applies to the full tensor when viewed as `view`."""
    local = local.reshape(slicing.local_shape(view))
    pieces = []
    for strip in slicing.strips:
        values = local.narrow(slicing.dim, strip.local, strip.length)
        if view == shape:
            pieces.append((Box.full(shape).along(slicing.dim, strip.full, strip.length), values))
        else:  # A run of the flattened tokens may span samples.
            boxes = flat_boxes(shape, strip.full * shape[-1], (strip.full + strip.length) * shape[-1])
            runs = values.reshape(-1).split([box.numel for box in boxes]) if boxes else []
            pieces += [(box, run.view(box.size)) for box, run in zip(boxes, runs, strict=True)]
    return pieces
