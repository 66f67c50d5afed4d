"""A model's tensor that transformers makes from stored ones by moving their rows, as when it stacks an MoE's experts.

Where each row comes from is found by replaying the conversion on tiny tensors that hold row numbers. A slice then
costs only its own rows, and quantised rows can be moved without being decoded.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial, reduce
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from gradloom.core.packing import Packing, swapped
from gradloom.hf import tracing
from gradloom.hf.lazy import Computed, FileTensor, read_full
from gradloom.hf.tracing import Conversion

_COLUMNS = 3
"""The width of the numbered tensors. It is odd, so that no conversion can split it evenly."""


class Rearranged(FileTensor):
    """The output `name` of `conversion`. `cache` is as for `Computed`, which serves if more than rows have moved."""

    def __init__(
        self, name: str, conversion: Conversion, files: Mapping[str, FileTensor], cache: dict[str, Tensor]
    ) -> None:
        self.name = name
        self._conversion = conversion
        self.inputs = [files[key] for key in conversion["inputs"]]
        self.dtype = reduce(torch.promote_types, {lazy.dtype for lazy in self.inputs})
        self._cache = cache

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        inputs = [torch.empty(lazy.shape, device="meta") for lazy in self.inputs]
        return tuple(tracing.replay(self._conversion, inputs)[self.name].shape)

    @property
    def files(self) -> set[Path]:
        return set().union(*(lazy.files for lazy in self.inputs))

    @property
    def conversion(self) -> Conversion:
        return self._conversion | {"outputs": {self.name: self._conversion["outputs"][self.name]}}

    def packing(self) -> Packing | None:
        return self._packing

    @cached_property
    def _packing(self) -> Packing | None:
        packings = [lazy.packing() for lazy in self.inputs]
        first = packings[0]
        if first is None or any(other is None or other.transposed or other.codec != first.codec for other in packings):
            return None
        rows = _row_numbers(self)
        return None if rows is None else replace(first, shape=self.shape, transposed=rows[1])

    def packed(self, rows: tuple[slice, ...], device: torch.device) -> Tensor:
        return self._gather(rows, lambda lazy, part: lazy.packed(part, device))

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        rows = _row_numbers(self)
        if rows is None:
            return Computed(self.name, self.shape, self.dtype, self._compute, self._cache)[slices]
        slices = (*slices, *[slice(None)] * (len(self.shape) - len(slices)))
        *leading, columns = swapped(slices) if rows[1] else slices
        values = self._gather(tuple(leading), partial(_read_columns, columns))
        return values.mT if rows[1] else values

    def _compute(self) -> dict[str, Tensor]:
        return tracing.replay(self._conversion, [read_full(lazy) for lazy in self.inputs])

    @cached_property
    def _starts(self) -> list[int]:
        """The number of each input's first row."""
        return list(accumulate((math.prod(lazy.shape[:-1]) for lazy in self.inputs), initial=0))

    def _gather(self, rows: tuple[slice, ...], read: Callable[[FileTensor, tuple[slice, ...]], Tensor]) -> Tensor:
        """Reads from each input the smallest box that has its rows, and puts those in their places."""
        numbers = _row_numbers(self)[0][rows]  # type: ignore[index]
        flat = numbers.flatten()
        owners = torch.bucketize(flat, flat.new_tensor(self._starts), right=True) - 1
        parts = []
        for owner in owners.unique().tolist() or [0]:
            lazy = self.inputs[owner]
            index = torch.unravel_index(flat[owners == owner] - self._starts[owner], lazy.shape[:-1])
            box = tuple(slice(int(at.min()), int(at.max()) + 1) if len(at) else slice(0, 0) for at in index)
            parts.append(read(lazy, box)[tuple(at - span.start for at, span in zip(index, box, strict=True))])
        gathered = parts[0] if len(parts) == 1 else torch.cat(parts)[owners.argsort(stable=True).argsort()]
        return gathered.view(*numbers.shape, gathered.shape[-1])

    def find_rows(self) -> tuple[Tensor, bool] | None:
        """Returns the number of the stored row in each row of the result, and whether those are its columns instead.

        Returns None if the conversion does more than move full rows.
        """
        widths = {lazy.shape[-1] if len(lazy.shape) > 1 else None for lazy in self.inputs}
        if len(widths) > 1 or None in widths or len(self.shape) < 2:
            return None
        numbered = [
            torch.arange(start * _COLUMNS, stop * _COLUMNS, device="cpu").view(*lazy.shape[:-1], _COLUMNS)
            for lazy, start, stop in zip(self.inputs, self._starts, self._starts[1:], strict=False)
        ]
        try:
            result = tracing.replay(self._conversion, numbered)[self.name]
        except (RuntimeError, IndexError):  # It has a row's length among its arguments.
            return None
        for transposed in (False, True):
            shape = swapped(self.shape) if transposed else self.shape
            if result.ndim == len(shape) and _has_full_rows(rows := result.mT if transposed else result, shape, widths):
                return rows[..., 0] // _COLUMNS, transposed
        return None


_row_numbers = lru_cache(maxsize=2)(Rearranged.find_rows)


def _has_full_rows(numbered: Tensor, shape: Sequence[int], widths: set[int | None]) -> bool:
    if numbered.shape != (*shape[:-1], _COLUMNS) or {shape[-1]} != widths:
        return False
    first = numbered[..., :1] // _COLUMNS * _COLUMNS
    return torch.equal(numbered, first + torch.arange(_COLUMNS, device="cpu"))


def _read_columns(columns: slice, lazy: FileTensor, rows: tuple[slice, ...]) -> Tensor:
    return lazy[(*rows, columns)]
