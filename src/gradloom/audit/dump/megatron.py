"""Megatron-LM's dumps: `<save>/{wgrads,dgrads}/iter_0000001/mp_rank_<tp>[_<pp>][_<ep>].pth`.

The files don't say how a tensor was sharded, so it is told from Megatron's layer names and checked against the shapes.
A tensor that no rule covers is kept as its shards, `<name>@<rank>`, and listed as left out.
"""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gradloom.audit.dump.gradients import Gradients, Origin, OwnedBox, Saved
from gradloom.audit.dump.names import TensorKind, module_of
from gradloom.audit.dump.statistics import widened
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError

RANK_FILE = re.compile(r"mp_rank_(\d+)((?:_\d+){0,2})\.pth")
_LAYER = re.compile(r"^(decoder\.layers\.)(\d+)")
_SHARDED_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
_SHARDED_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight$")
_SHARDED_BY_FEATURES = re.compile(r"((output_layer|linear_qkv|linear_fc1)/output0|(linear_proj|linear_fc2)/input0)$")
_REPLICATED_WEIGHT = re.compile(r"(norm[._](weight|bias)|(linear_proj|linear_fc2)\.bias|position_embeddings\.weight)$")
_REPLICATED_ACTIVATION = re.compile(
    r"((output_layer|linear_qkv|linear_fc1)/input0|(linear_proj|linear_fc2)/output0"
    r"|(input|pre_mlp|final)_layernorm/(in|out)put0)$"
)
_REMAP_BYTES = 32 << 20


class _RankFiles:
    """Memory-mapped rank files, mapped afresh now and then so that the pages read don't pile up."""

    def __init__(self) -> None:
        self._open: dict[Path, dict[str, dict[str, Tensor]]] = {}
        self._bytes = 0

    def chunks(self, file: Path) -> dict[str, dict[str, Tensor]]:
        if (chunks := self._open.get(file)) is None:
            chunks = self._open[file] = _load(file)
        return chunks

    def tensor(self, shard: "_FileShard") -> Tensor:
        tensor = self.chunks(shard.file)[shard.chunk][shard.key]
        self._bytes += tensor.nbytes
        if self._bytes > _REMAP_BYTES:
            self._open = {}
            self._bytes = 0
        return tensor


def _load(file: Path) -> dict[str, dict[str, Tensor]]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{file} holds objects other than tensors, and loading those could run code. Save plain tensors."
        ) from None
    except Exception as error:
        raise UsageError(
            f"{file} is truncated or damaged ({str(error).partition('. ')[0]}). Copy or save the step again."
        ) from None
    if not isinstance(content, dict) or not all(
        re.fullmatch(r"model_chunk\d+", str(name)) and isinstance(chunk, dict) for name, chunk in content.items()
    ):
        raise UsageError(f"{file} is not a Megatron-LM gradient dump: it has no model_chunk0 with tensors by name.")
    return {
        name: {str(key): value.detach() for key, value in chunk.items() if isinstance(value, Tensor)}
        for name, chunk in content.items()
    }


@dataclass(frozen=True, kw_only=True)
class _FileShard:
    file: Path
    chunk: str
    key: str
    outer: str
    """The end of the file's name, which has its pipeline and expert ranks, as in "_001_000"."""
    shape: tuple[int, ...]
    dtype: torch.dtype


def read_megatron(folders: Mapping[TensorKind, Path], path: str, step: int | None) -> Gradients:
    files = _RankFiles()
    notes = []
    grids = {kind: _rank_files(folder) for kind, folder in folders.items()}
    degrees = {len(row) for grid in grids.values() for row in grid.values()}
    if len(degrees) > 1:
        raise UsageError(f"Some mp_rank files of {path} are missing: its folders hold {sorted(degrees)} ranks.")
    shards = {kind: _shards(files, grid) for kind, grid in grids.items()}
    merger = _ShardMerger(files, {name: group for named in shards.values() for name, group in named.items()})
    merged = {kind: [s for name in named for s in merger.merge(name, kind)] for kind, named in shards.items()}
    if merger.left_out:
        notes.append(f"{len(merger.left_out)} tensors of {path} can't be merged with certainty and stay as shards.")
    if "dgrad" in folders:
        notes.append("Megatron-LM saves the dgrads of one replica's last micro-batch only, as (sequence, batch, ...).")
    dtypes = {shard.dtype for group in merger.shards.values() for shard in group}
    precision = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    if "dgrad" not in folders and precision == torch.float32:
        notes.append("Megatron-LM's wgrads are fp32 in a bf16 run too. If this was one, set the precision to bf16.")
    origin = Origin(
        source="megatron",
        precision=str(precision).removeprefix("torch."),
        sizes={"tensor-parallel size": degrees.pop()},
        kinds=tuple(folders),
    )
    saved = _backward_order(_tie(merged.get("wgrad", [])), merged.get("dgrad", []))
    return Gradients(path=path, step=step, origin=origin, saved=saved, left_out=merger.left_out, notes=tuple(notes))


def _rank_files(folder: Path) -> dict[str, list[Path]]:
    """For each pipeline and expert rank, its files in tensor-parallel order."""
    grid: dict[str, list[Path]] = defaultdict(list)
    for file in sorted(folder.absolute().iterdir()):
        if match := RANK_FILE.fullmatch(file.name):
            if int(match[1]) != len(grid[match[2]]):
                raise UsageError(f"{folder} has {file.name} but not the ranks before it. Copy every rank's file.")
            grid[match[2]].append(file)
    if not grid:
        raise UsageError(f"{folder} holds no mp_rank_*.pth file. Copy or save the step again.")
    return grid


def _shards(files: _RankFiles, grid: dict[str, list[Path]]) -> dict[str, list[_FileShard]]:
    """Each tensor's shards, under its name in the full model. Every pipeline stage numbers its layers from 0."""
    named: dict[str, list[_FileShard]] = defaultdict(list)
    content = {outer: files.chunks(row[0]) for outer, row in grid.items()}
    keys = {outer: {key for chunk in chunks.values() for key in chunk} for outer, chunks in content.items()}
    # A lone suffix is the expert rank if those files all hold the same experts, and else the pipeline rank.
    alike = len({frozenset(names) for names in keys.values()}) == 1
    experts_only = len(grid) == 1 or (alike and any(".experts." in key for names in keys.values() for key in names))
    stages = {outer: "" if experts_only else outer.split("_")[1] for outer in grid}
    chunk_names = {name for chunks in content.values() for name in chunks}
    first_layer = 0
    # With interleaving, the layers go through every stage's first chunk, then through every stage's second, and so on.
    for chunk in sorted(chunk_names, key=lambda name: int(name.removeprefix("model_chunk"))):
        for stage in sorted(set(stages.values())):
            layers = 0
            for outer, file in ((key, file) for key in grid if stages[key] == stage for file in grid[key]):
                for key, tensor in files.chunks(file).get(chunk, {}).items():
                    name = key
                    if match := _LAYER.match(key):
                        layers = max(layers, int(match[2]) + 1)
                        name = f"{match[1]}{first_layer + int(match[2])}{key[match.end() :]}"
                    shape = tuple(tensor.shape)
                    dtype = tensor.dtype
                    named[name].append(
                        _FileShard(file=file, chunk=chunk, key=key, outer=outer, shape=shape, dtype=dtype)
                    )
            first_layer += layers
    return named


class _ShardMerger:
    """Joins the tensor-parallel ranks' shards of each tensor, by the rule that its name matches."""

    def __init__(self, files: _RankFiles, shards: dict[str, list[_FileShard]]) -> None:
        self.files = files
        self.shards = shards
        self.left_out: dict[str, str] = {}
        lengths = (
            group[0].shape[0] for name, group in shards.items() if _SHARDED_BY_FEATURES.search(name) and group[0].shape
        )
        self.sequence = max(lengths, default=None)
        """The full sequence length. Under sequence parallelism, only activations sharded by features have it."""

    def merge(self, name: str, kind: TensorKind) -> list[Saved]:
        shards = self.shards[name]
        if len(shards) > 1 and ".experts." in name:
            return self._unmerged(name, kind, "the files don't say how experts were split")
        shards = [shard for shard in shards if shard.outer == shards[0].outer]
        if len(shards) == 1:
            return [self._joined(name, kind, shards)]
        if len({shard.shape for shard in shards}) > 1:
            return self._unmerged(name, kind, "its shards differ in shape")
        shape = shards[0].shape
        if _SHARDED_BY_ROWS.search(name) or _SHARDED_BY_FEATURES.search(name):
            parts = self._parts(name)
            if parts is None:
                return self._unmerged(name, kind, "without linear_fc2 it is unknown whether the MLP is gated")
            return [self._joined(name, kind, shards, 0 if kind == "wgrad" else len(shape) - 1, parts)]
        if _SHARDED_BY_COLUMNS.search(name):
            return [self._joined(name, kind, shards, 1)]
        if _REPLICATED_ACTIVATION.search(name) and shape[0] * len(shards) == self.sequence:
            return [self._joined(name, kind, shards, 0)]  # Sequence parallelism has sharded its tokens.
        first = self.files.tensor(shards[0])
        if all(torch.allclose(first, self.files.tensor(shard), 0, 0, equal_nan=True) for shard in shards[1:]):
            return [self._joined(name, kind, shards[:1])]
        if _REPLICATED_WEIGHT.search(name) or (_REPLICATED_ACTIVATION.search(name) and shape[0] == self.sequence):
            warning = "the tensor-parallel ranks should hold equal copies but don't; this is rank 0's"
            return [replace(self._joined(name, kind, shards[:1]), warning=warning)]
        return self._unmerged(name, kind, "it differs between ranks, and no rule says how it was sharded")

    def _parts(self, name: str) -> int | None:
        """2 if each shard is a gate half and then an up half, 1 if it is one piece, None if that is unknown."""
        module = module_of(name)
        if not module.endswith("linear_fc1"):
            return 1
        width = self.shards[name][0].shape[-1 if "/" in name else 0]
        fc2 = module.removesuffix("1") + "2"
        other = self.shards.get(f"{fc2}.weight") or self.shards.get(f"{fc2}/input0")
        if not other or width not in (other[0].shape[-1], 2 * other[0].shape[-1]):
            return None
        return 1 if width == other[0].shape[-1] else 2

    def _unmerged(self, name: str, kind: TensorKind, reason: str) -> list[Saved]:
        self.left_out[name] = f"can't be merged with certainty: {reason}"
        labels = [f"{name}@{shard.file.stem}" for shard in self.shards[name]]
        return [self._joined(label, kind, [shard]) for label, shard in zip(labels, self.shards[name], strict=True)]

    def _joined(self, name: str, kind: TensorKind, shards: Sequence[_FileShard], dim: int = 0, parts: int = 1) -> Saved:
        full = Box.full(shards[0].shape)
        regions = []
        if len(shards) > 1:
            length = full.size[dim] // parts
            full = full.along(dim, 0, full.size[dim] * len(shards))
            regions = [
                OwnedBox(
                    owner=f"tensor-parallel rank {at % len(shards)}'s shard", box=full.along(dim, at * length, length)
                )
                for at in range(parts * len(shards))
            ]
        read: Callable[[], Tensor] = partial(_read, self.files, shards, dim, parts)
        batch_dim = 1 if len(full.size) > 2 else 0
        return Saved(name=name, kind=kind, shape=full.size, read=read, regions=tuple(regions), batch_dim=batch_dim)


def _read(files: _RankFiles, shards: Sequence[_FileShard], dim: int, parts: int) -> Tensor:
    if len(shards) == 1:
        return widened(files.tensor(shards[0]).clone())
    halves = [files.tensor(shard).chunk(parts, dim) for shard in shards]
    return widened(torch.cat([half[part] for part in range(parts) for half in halves], dim))


def _tie(wgrads: list[Saved]) -> list[Saved]:
    """The last pipeline stage holds a copy of a tied embedding, under the head's name."""
    named = {entry.name: entry for entry in wgrads}
    embedding = named.get("embedding.word_embeddings.weight")
    head = named.get("output_layer.weight")
    if embedding and head and embedding.read and head.read and torch.equal(embedding.read(), head.read()):
        named[embedding.name] = replace(embedding, aliases=(head.name,))
        del named[head.name]
    return list(named.values())


def _backward_order(wgrads: list[Saved], dgrads: list[Saved]) -> list[Saved]:
    """Dgrads were saved in backward order within each stage. A wgrad follows its module's output."""

    def depth(entry: Saved) -> float:
        if match := _LAYER.match(entry.name):
            return int(match[2])
        return -1 if entry.name.startswith("embedding") else float("inf")

    order = list(dgrads)
    stages = ("mlp", "self_attention.linear_proj", "self_attention", "input_layernorm")
    for entry in reversed(wgrads):
        output = f"{module_of(entry.name)}/output0"
        order.insert(next((at + 1 for at, other in enumerate(order) if other.name == output), len(order)), entry)

    def place(entry: Saved) -> tuple[float, int]:
        return -depth(entry), next((at for at, part in enumerate(stages) if part in entry.name), 0)

    return sorted(order, key=place)
