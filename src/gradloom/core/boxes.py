"""Rectangular regions of tensors. This is pure arithmetic."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A region of a tensor: its first index and its extent in each dimension."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def full(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size, strict=True))

    def overlap(self, other: "Box") -> "Box":
        """Return the intersection of two boxes, which may be empty."""
        offset = tuple(map(max, self.offset, other.offset))
        ends = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices, strict=True))
        return Box(offset, tuple(max(0, end - start) for start, end in zip(offset, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the slices that select this box from a tensor that holds only `outer`."""
        offset = tuple(start - outer_start for start, outer_start in zip(self.offset, outer.offset, strict=True))
        return Box(offset, self.size).slices

    def along(self, dim: int, offset: int, size: int) -> "Box":
        """Return this box with another offset and size in one dimension."""
        return Box(
            (*self.offset[:dim], offset, *self.offset[dim + 1 :]), (*self.size[:dim], size, *self.size[dim + 1 :])
        )


def split_box(box: Box, most: int) -> Iterator[Box]:
    """Split a box into ones of at most `most` elements, along its outermost dimensions. An empty box has none."""
    if box.numel <= most:
        yield from [box] if box.numel else []
        return
    dim = next(dim for dim, size in enumerate(box.size) if size > 1)
    rows = max(1, most // (box.numel // box.size[dim]))
    for start in range(0, box.size[dim], rows):
        yield from split_box(box.along(dim, box.offset[dim] + start, min(rows, box.size[dim] - start)), most)


def flat_boxes(shape: Sequence[int], start: int, stop: int) -> list[Box]:
    """Return the contiguous boxes that tile elements `start:stop` of a flattened tensor, in memory order.

    Along the first dimension, the range is the end of one row, then some full rows, then the start of another. The
    full rows are one box, and each incomplete row is tiled recursively. So a matrix takes at most three boxes.
    """
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    row_size = math.prod(shape[1:])

    def in_row(row: int, first: int, last: int) -> list[Box]:
        return [Box((row, *box.offset), (1, *box.size)) for box in flat_boxes(shape[1:], first, last)]

    full_start = -(-start // row_size)
    full_stop = stop // row_size
    if full_start > full_stop:  # The range lies inside one row.
        return in_row(full_stop, start % row_size, stop % row_size)
    boxes = []
    if start % row_size:
        boxes += in_row(full_start - 1, start % row_size, row_size)
    if full_stop > full_start:
        boxes.append(Box.full(shape).along(0, full_start, full_stop - full_start))
    return boxes + in_row(full_stop, 0, stop % row_size)
