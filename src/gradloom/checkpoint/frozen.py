"""`frozen.json`: which of a checkpoint's weights are packed, and which it leaves in the files that they came from.

A weight is left out only while every rank still finds those files as they were, and its checksum shows that nothing
has changed its values. The checksum is a sum over the elements, so ranks add up their parts under any layout.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.core.boxes import Box, split_box
from gradloom.core.packing import Packing
from gradloom.core.param_state import ParamState

FROZEN_FILE = "frozen.json"
_ELEMENTS_AT_ONCE = 1 << 21
_MODULUS = 1 << 64


@dataclass(frozen=True, kw_only=True)
class SourceWeight:
    """A weight that can be read from the source."""

    shape: Sequence[int]
    dtype: str
    """The dtype that holds all its bits. For a packed weight, this and the shape are those of its bytes."""
    checksum: int
    conversion: Any
    """How it is made from the source's tensors. Only `hf` interprets this."""


@dataclass(frozen=True, kw_only=True)
class FrozenWeights:
    """The contents of the file. Each weight goes by its first name."""

    packed: Mapping[str, Packing] = field(default_factory=dict)
    folder: str | None = None
    """Where the source was."""
    files: Sequence[str] = ()
    left_out: Mapping[str, SourceWeight] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.packed or self.left_out)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "FrozenWeights":
        fields = json.loads(data)
        fields["packed"] = {name: Packing.from_json(packing) for name, packing in fields["packed"].items()}
        fields["left_out"] = {name: SourceWeight(**weight) for name, weight in fields["left_out"].items()}
        return cls(**fields)


@dataclass(kw_only=True)
class NamedSource:
    """The files from which a running engine's frozen weights can be read again."""

    folder: Path
    stamps: dict[Path, tuple[int, int] | None]
    weights: dict[str, SourceWeight]
    is_needed: bool = False
    """Whether a checkpoint that this engine has saved or loaded depends on it."""

    @property
    def is_intact(self) -> bool:
        return all(known is not None and stamp(file) == known for file, known in self.stamps.items())


def stamp(file: Path) -> tuple[int, int] | None:
    """Returns a file's size and time of change, or None if it has gone."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def describe_frozen(entries: Sequence[ParamState], source: NamedSource | None, mesh: Mesh) -> FrozenWeights:
    """Decides what a save leaves out. `entries` have the exact values. Collective."""
    packed = {entry.spec.name: entry.spec.packing for entry in entries if entry.spec.packing is not None}
    if source is None or not mesh.host.combine(source.is_intact, min, "the source of the frozen weights"):
        return FrozenWeights(packed=packed)
    now = held_checksums([entry for entry in entries if entry.spec.name in source.weights], mesh)
    left_out = {name: weight for name, weight in source.weights.items() if now[name] == weight.checksum}
    source.is_needed |= bool(left_out)
    files = sorted(file.name for file in source.stamps)
    return FrozenWeights(packed=packed, folder=str(source.folder), files=files, left_out=left_out)


def held_checksums(entries: Iterable[ParamState], mesh: Mesh) -> dict[str, int]:
    """Returns the checksums of these weights' present values. Collective."""
    partial = {}
    for entry in entries:
        pieces = ((piece.box, piece.tensor) for piece in entry.spec.owned(entry.master))
        partial[entry.spec.name] = checksum(pieces, mesh.device)
    return add_over_ranks(partial, mesh)


def add_over_ranks(partial: Mapping[str, Tensor], mesh: Mesh) -> dict[str, int]:
    """Returns the full checksums from each rank's part. All ranks give the same names. Collective."""
    mine = torch.stack(list(partial.values())).tolist() if partial else []
    totals = mesh.host.combine(mine, lambda a, b: [x + y for x, y in zip(a, b, strict=True)], "the weights' checksums")
    return {name: total % _MODULUS for name, total in zip(partial, totals, strict=True)}


def checksum(parts: Iterable[tuple[Box, Tensor]], device: torch.device) -> Tensor:
    """Returns the sum, modulo 2**64, of each element's bits times an odd number that depends on its position.

    Floats count as fp32, so the dtype that holds them doesn't matter. Stored checkpoints depend on this formula.
    """
    total = torch.zeros((), dtype=torch.int64, device=device)
    for outer, values in parts:
        for box in split_box(outer, _ELEMENTS_AT_ONCE):
            part = values[box.within(outer)].to(device)
            bits = (part.float().view(torch.int32) if part.is_floating_point() else part).long()
            for dim in reversed(range(len(box.size))):
                bits = (bits * _multipliers(dim, box.slices[dim], device)).sum(-1)
            total += bits
    return total


def full_checksum(parts: Iterable[tuple[Box, Tensor]]) -> int:
    """Returns the checksum of a weight from all its parts, in one process."""
    return int(checksum(parts, torch.device("cpu"))) % _MODULUS


def _multipliers(dim: int, span: slice, device: torch.device) -> Tensor:
    mixed = (torch.arange(span.start, span.stop, device=device) + (dim << 48) + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ mixed >> 29) * 0x5851F42D4C957F2D
    return mixed ^ mixed >> 32 | 1
