import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from gradloom import Layout
from gradloom.core.axes import ALL, Grid
from gradloom.core.boxes import flat_boxes
from gradloom.core.spec import AxisShard, ParamSpec, Slicing, Strip

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@given(shapes, st.data())
def test_flat_boxes_tile_the_slice_in_order(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    boxes = flat_boxes(shape, start, stop)
    assert [int(x) for box in boxes for x in whole[box.slices].flatten()] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@given(shapes.filter(len), st.integers(1, 3), st.integers(1, 4), st.data())
def test_owned_pieces_tile_a_parameter_once(shape, tp, shards, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    size, seen = -(-shape[dim] // tp), torch.zeros(shape)
    for rank in range(tp):
        length = max(0, min(size, shape[dim] - rank * size))
        slicing = Slicing(dim=dim, size=size, strips=(Strip(local=0, full=rank * size, length=length),))
        numel = math.prod(slicing.local_shape(shape))
        for shard in range(shards):
            span = (numel * shard // shards, numel * (shard + 1) // shards)
            spec = ParamSpec(names=("w",), shape=shape, axis_shards=(AxisShard("tp", rank, slicing),), span=span)
            for piece in spec.owned(torch.ones(span[1] - span[0])):
                seen[piece.box.slices] += piece.tensor
    assert torch.equal(seen, torch.ones(shape))


def test_rank_order_is_tp_then_cp_then_weight_then_shard_then_replica_then_pp():
    grid = Grid(Layout(tp=2, cp=2, weight_shards=3, replicas=2, pp=2), 96)
    peers = [list(grid.peers((axis,), 19)) for axis in ALL]
    assert peers == [[18, 19], [17, 19], [15, 19, 23], [7, 19], [19, 43], [19, 67]]


@given(st.lists(st.integers(1, 3), min_size=5, max_size=5), st.sets(st.sampled_from(ALL)))
def test_groups_along_any_axes_partition_the_ranks(sizes, chosen):
    grid = Grid(Layout(tp=sizes[0], cp=sizes[1], weight_shards=sizes[2], replicas=sizes[4]), math.prod(sizes))
    axes = tuple(axis for axis in ALL if axis in chosen)
    groups = grid.groups(axes)
    assert sorted(rank for group in groups for rank in group) == list(range(grid.world_size))
    for group in groups:
        assert list(group) == sorted(group) and len(group) == grid.ways(axes)
        assert [(grid.index(axes, rank), grid.peers(axes, rank)) for rank in group] == [
            *enumerate([group] * len(group))
        ]


def _even(dim, total, ways, rank):
    size = -(-total // ways)
    strip = Strip(local=0, full=rank * size, length=max(0, min(size, total - rank * size)))
    return Slicing(dim=dim, size=size, strips=(strip,))


@given(shapes.filter(len), st.integers(1, 3), st.integers(1, 3), st.data())
def test_a_parameter_may_be_cut_along_two_axes(shape, outer, inner, data):
    dims = [data.draw(st.integers(0, len(shape) - 1)) for _ in range(2)]
    whole = torch.arange(1.0, 1 + math.prod(shape)).view(shape)
    found = torch.zeros(shape)
    for ranks in itertools.product(range(outer), range(inner)):
        local, cuts = whole, []
        for axis, dim, ways, rank in zip("ab", dims, (outer, inner), ranks, strict=True):
            cuts.append(AxisShard(axis, rank, slicing := _even(dim, local.shape[dim], ways, rank)))
            padded = torch.cat(
                [local, local.new_zeros(slicing.local_shape(local.shape)).repeat_interleave(ways, dim)], dim
            )
            local = padded.narrow(dim, rank * slicing.size, slicing.size)
        spec = ParamSpec(names=("w",), shape=shape, axis_shards=tuple(cuts), span=(0, local.numel()))
        for piece in spec.owned(local.contiguous()):
            found[piece.box.slices] += piece.tensor
    assert torch.equal(found, whole)
