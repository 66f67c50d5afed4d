"""The source of the frozen weights that a checkpoint leaves out: naming it, and reading them from it again."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gradloom.checkpoint.export.destination import read_mark
from gradloom.checkpoint.folders import RECIPE_FILE
from gradloom.checkpoint.frozen import (
    FrozenWeights,
    NamedSource,
    SourceWeight,
    add_over_ranks,
    checksum,
    full_checksum,
    stamp,
)
from gradloom.comm.mesh import Mesh
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError
from gradloom.core.packing import Packing
from gradloom.core.param_state import ParamState
from gradloom.hf import quantised
from gradloom.hf.lazy import FileTensor, LazyTensor, open_weights
from gradloom.hf.rearranged import Rearranged
from gradloom.hf.shards import dtype_name


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The stored tensor that a frozen weight should equal."""

    lazy: FileTensor
    was_read: bool
    """Whether the engine has filled the weight from it, so that the two do equal each other."""


def name_source(
    entries: Sequence[ParamState], origins: Mapping[str, Origin], has_adapters: bool, mesh: Mesh
) -> NamedSource | None:
    """Returns what checkpoints may leave out. `entries` have just been filled, and have exact values. Collective.

    A model that mostly trains would save little by that, so its checkpoints stay complete.
    """
    if all(entry.trainable for entry in entries) or not any(entry.trainable for entry in entries):
        return None
    readable = [entry for entry in entries if entry.spec.name in origins and _can_name(entry, origins)]
    files = set().union(*(origins[entry.spec.name].lazy.files for entry in readable))
    is_worth_it = has_adapters or 2 * _elements(readable) > _elements(entries)
    mine = {entry.spec.name for entry in readable} if is_worth_it and is_lasting(files) else set()
    names = mesh.host.combine(mine, set.intersection, "the source of the frozen weights")
    if not names:
        return None
    chosen = [entry for entry in readable if entry.spec.name in names]
    partial = {}
    for entry in chosen:
        origin = origins[entry.spec.name]
        parts: Iterable[tuple[Box, Tensor]] = [(piece.box, piece.tensor) for piece in entry.spec.owned(entry.master)]
        if not origin.was_read:
            parts = _read(origin.lazy, entry.spec.packing, parts, mesh.device)
        partial[entry.spec.name] = checksum(parts, mesh.device)
    checksums = add_over_ranks(partial, mesh)
    weights = {
        entry.spec.name: SourceWeight(
            shape=entry.spec.shape,
            dtype=dtype_name(entry.master.dtype),
            checksum=checksums[entry.spec.name],
            conversion=origins[entry.spec.name].lazy.conversion,
        )
        for entry in chosen
    }
    return NamedSource(folder=min(files).parent, stamps={file: stamp(file) for file in files}, weights=weights)


def _elements(entries: Iterable[ParamState]) -> int:
    return sum(math.prod((entry.spec.packing or entry.spec).shape) for entry in entries)


def _can_name(entry: ParamState, origins: Mapping[str, Origin]) -> bool:
    lazy = origins[entry.spec.name].lazy
    if entry.trainable or not lazy.files or torch.float64 in (entry.master.dtype, lazy.dtype):
        return False
    packing = entry.spec.packing
    return quantised.can_read_as(lazy, packing) if packing else tuple(lazy.shape) == entry.spec.shape


def is_lasting(files: set[Path]) -> bool:
    """A later export replaces an earlier one without asking, and a run deletes its older checkpoints."""
    folders = {file.parent for file in files}
    if len(folders) != 1 or any((min(folders) / name).exists() for name in ("trainer_state.json", RECIPE_FILE)):
        return False
    return not any(map(read_mark, files))


def _read(
    lazy: LazyTensor, packing: Packing | None, targets: Iterable[tuple[Box, Tensor]], device: torch.device
) -> Iterator[tuple[Box, Tensor]]:
    """Yields the stored values of the targets' boxes, a small part at a time."""
    for outer, target in targets:
        for box, _ in quantised.in_chunks(lazy, packing, outer, target):
            yield box, quantised.read_box(lazy, packing, box, device)


class SourceReader:
    """Reads what a checkpoint has left out. The source is opened on first use, in `folder` if it has moved."""

    def __init__(self, checkpoint: Path, frozen: FrozenWeights, folder: Path | None = None) -> None:
        self._checkpoint = checkpoint
        self._frozen = frozen
        self.folder = folder or Path(frozen.folder or "")
        self._cache: dict[str, Tensor] = {}
        self._verified: set[str] = set()

    @cached_property
    def _files(self) -> Mapping[str, FileTensor]:
        return self.open(self._frozen.files)

    def open(self, file_names: Sequence[str]) -> Mapping[str, FileTensor]:
        """Returns the decoded tensors of some of the source's files."""
        paths = [self.folder / name for name in file_names]
        try:
            if all(path.is_file() for path in paths):
                files = {name: lazy for path in paths for name, lazy in open_weights(path).items()}
            else:  # A copy may have other shards.
                files = dict(open_weights(self.folder))
            return quantised.decoded(str(self.folder), files)  # type: ignore[return-value]
        except UsageError as error:
            raise self.error(f"which can't be read. {str(error).partition('. ')[0].rstrip('.')}") from None

    def error(self, problem: str) -> UsageError:
        return UsageError(
            f"{self._checkpoint} leaves its frozen weights in {self.folder}, {problem}. Put the original model back "
            "there, or name its new place: with --model for `gradloom export`, with --base-model where --model is this "
            "checkpoint, and in Python by building the model from it. An adapter can be exported without it."
        )

    def changed(self, name: str) -> UsageError:
        return self.error(f"which has changed: its {name} is not the one that was trained with")

    def _lazy(self, name: str) -> FileTensor:
        weight = self._frozen.left_out[name]
        conversion = weight.conversion
        if not all(key in self._files for key in conversion["inputs"]):
            raise self.changed(name)
        lazy = self._files[conversion["inputs"][0]]
        if conversion["steps"]:
            lazy = Rearranged(min(conversion["outputs"]), conversion, self._files, self._cache)
        packing = self._frozen.packed.get(name)
        try:
            fits = quantised.can_read_as(lazy, packing) if packing else tuple(lazy.shape) == tuple(weight.shape)
        except RuntimeError:  # The conversion doesn't take these shapes.
            fits = False
        if not fits:
            raise self.changed(name)
        return lazy

    def parts(
        self, name: str, targets: Sequence[tuple[Box, Tensor]], device: torch.device
    ) -> Iterator[tuple[Box, Tensor]]:
        """Yields the source's values in the targets' boxes, unchecked, and in parts."""
        return _read(self._lazy(name), self._frozen.packed.get(name), targets, device)

    def read(self, name: str, box: Box) -> Tensor:
        """Returns a box of a weight, all of which has been checked."""
        weight = self._frozen.left_out[name]
        full = Box.full(weight.shape)
        cpu = torch.device("cpu")
        dtype = getattr(torch, weight.dtype)
        if box != full:
            self._verify(name)
        values = torch.empty(box.size, dtype=dtype, device=cpu)

        def copied() -> Iterator[tuple[Box, Tensor]]:
            for part, stored in self.parts(name, [(box, values)], cpu):
                values[part.within(box)] = stored
                yield part, stored

        if box == full:
            self._check(name, copied())
        else:
            list(copied())
        return values

    def check_unchanged(self) -> None:
        """Raises if the source has other weights.

        Quantising a large model on the CPU takes too long, so of the weights of `quantize`, one of each kind is read.
        """
        names = {}
        for name in self._frozen.left_out:
            packing = self._frozen.packed.get(name)
            names[re.sub(r"\d+", "", name) if packing and packing.on_load else name] = name
        for name in names.values():
            self._verify(name)

    def _verify(self, name: str) -> None:
        if name not in self._verified:
            weight = self._frozen.left_out[name]
            target = torch.empty(tuple(weight.shape), dtype=getattr(torch, weight.dtype), device="meta")
            self._check(name, self.parts(name, [(Box.full(weight.shape), target)], torch.device("cpu")))

    def _check(self, name: str, parts: Iterable[tuple[Box, Tensor]]) -> None:
        if full_checksum(parts) != self._frozen.left_out[name].checksum:
            raise self.changed(name)
        self._verified.add(name)

    def check_not_replaced_by(self, export: Path) -> None:
        if self._frozen.left_out:
            check_not_source(export, self.folder)


def check_not_source(export: Path, source: Path) -> None:
    if export.resolve() == source.resolve():
        raise UsageError(
            f"Checkpoints leave their frozen weights in {source}, and an export there would replace them. Export to "
            "another folder."
        )
