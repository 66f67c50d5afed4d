"""Writing a Hugging Face folder, from a running engine or from a checkpoint.

The recipe gives every tensor's name, shape and dtype, so each file's header is known before any value is read. The
ranks then gather one group of tensors at a time on rank 0, which converts it and appends it to the file. All files
are written in a staging folder, and `Destination` puts them in place at the end.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from gradloom.checkpoint.contents import raw_bytes
from gradloom.checkpoint.export.destination import Destination, mark
from gradloom.checkpoint.export.switch import files_in
from gradloom.checkpoint.folders import StrPath, local_folder
from gradloom.checkpoint.manifest import is_inside
from gradloom.checkpoint.state import ModelState
from gradloom.comm.all_ranks import AllRanks
from gradloom.comm.full_tensors import FullTensors
from gradloom.core.errors import UsageError
from gradloom.core.files import sync
from gradloom.hf import shards
from gradloom.hf.adapters.merging import check_not_unloaded
from gradloom.hf.adapters.saving import ADAPTER_CONFIG
from gradloom.hf.companions import write_companions
from gradloom.hf.export.configs import CONFIG
from gradloom.hf.export.recipe import Recipe, check_tokenizer, recipe
from gradloom.hf.export.saved import SavedModel
from gradloom.hf.export.tensor_groups import TensorGroup, WeightReader, cast_for_export, tensor_groups
from gradloom.hf.frozen import check_not_source
from gradloom.hf.lazy import INDEX, LazyTensor
from gradloom.hf.loading import find_model
from gradloom.hf.quantization.encode import unpack
from gradloom.hf.shards import TensorInfo
from gradloom.hf.source import source_of

_AFTERMATH = "An earlier export there is untouched."
_FileContents = dict[str, list[tuple[TensorGroup, TensorInfo]]]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The keyword arguments of `engine.export` and `export_checkpoint`."""

    tokenizer: Any = None
    """Saved beside the model. By default the checkpoint's, or the source's."""
    dtype: torch.dtype | None = None
    """Casts the parameters. By default each has its dtype in the source, or with no source, its full precision."""
    max_shard_size: int | str = "5GB"
    lora: Literal["merged", "adapter"] = "merged"
    """For a model with peft adapters: add them into the weights, or write the adapter alone."""
    exclude: Collection[str] = ()
    """Shell-style patterns of exported names to leave out."""
    overwrite: bool = False
    """Replace the model in a folder that is not an earlier export."""

    def __post_init__(self) -> None:
        check_tokenizer(self.tokenizer)
        shards.parse_size(self.max_shard_size)
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise UsageError(f"dtype must be a floating-point torch.dtype, not {self.dtype!r}.")
        if self.lora not in ("merged", "adapter"):
            raise UsageError(f"lora must be 'merged' or 'adapter', not {self.lora!r}.")


@dataclass(kw_only=True)
class _ExportExtras:
    """What rank 0 writes besides the model's tensors."""

    tokenizer: Any
    companions: Mapping[str, bytes] = field(default_factory=dict)
    carried: Mapping[str, LazyTensor] = field(default_factory=dict)


def export(state: ModelState, path: StrPath, **options: Any) -> None:
    """Writes the engine's model as a Hugging Face folder, with the options of `ExportOptions`. Collective."""
    ranks = AllRanks(group=state.mesh.host, task=f"Exporting to {path}", aftermath=_AFTERMATH)
    folder, chosen = ranks.each("an export", lambda: (local_folder(path), ExportOptions(**options)))
    extras = _ExportExtras(tokenizer=chosen.tokenizer)

    def plan() -> ExportPlan:
        check_not_unloaded(state)
        if (named := state.originals.source) is not None and named.is_needed:
            check_not_source(folder, named.folder)
        if source := source_of(state.model):
            extras.companions = source.companions
            extras.carried = source.carried
        return ExportPlan(recipe(state, chosen.lora), chosen)

    _write(ranks, LiveWeights(state), ranks.first("an export's plan", plan), folder, extras)


def check_export(state: ModelState, **options: Any) -> None:
    """Raises now if `export` would refuse this model. Collective."""
    ranks = AllRanks(group=state.mesh.host, task="Preparing to export")
    ranks.first("an export's plan", lambda: bool(recipe(state, ExportOptions(**options).lora)))


def export_checkpoint(
    checkpoint: StrPath, path: StrPath, *, model: str | None = None, **options: Any
) -> dict[str, int]:
    """Writes a checkpoint's model as a Hugging Face folder, in one process. Returns the size of each file written.

    `model` is the folder or the hub name of the model that training started from, if that has moved.
    """
    ranks = AllRanks(group=None, task=f"Exporting {checkpoint} to {path}", aftermath=_AFTERMATH)
    folder = local_folder(path)
    chosen = ExportOptions(**options)
    moved = None if model is None else find_model(model)
    saved = ranks.each("opening", partial(SavedModel, checkpoint, moved.companion_folder if moved else None))
    saved.source.check_not_replaced_by(folder)
    if folder.resolve().is_relative_to(saved.reader.folder.resolve()):
        raise UsageError(f"{path} is in the checkpoint, and would be deleted with it. Export to another folder.")
    ranks.rounds("checksums", [partial(saved.reader.verify, name) for name in saved.files], 4)
    extras = _ExportExtras(tokenizer=chosen.tokenizer, companions=saved.companions(), carried=saved.carried)
    plan = ranks.each("a plan", lambda: ExportPlan(saved.recipe(chosen.lora), chosen))
    for name, document in plan.recipe["documents"].items():
        if moved is not None and name.endswith(ADAPTER_CONFIG):
            document["base_model_name_or_path"] = moved.from_hub or str(moved.companion_folder)
    return _write(ranks, saved, plan, folder, extras)


class ExportPlan:
    """Decides which tensor goes in which file. Rank 0 makes it, and every rank gets a copy."""

    def __init__(self, recipe: Recipe, options: ExportOptions) -> None:
        self.recipe = recipe
        self.dtype = options.dtype
        self.overwrite = options.overwrite
        self.limit = shards.parse_size(options.max_shard_size)
        self.exclude = [options.exclude] if isinstance(options.exclude, str) else list(options.exclude)
        for name in (*recipe["documents"], *(out["file"] for out in recipe["outputs"] if out["file"] is not None)):
            if not is_inside(name) or not name.endswith((".json", ".safetensors")):
                raise UsageError(f"An exported file needs a plain name that ends in .safetensors, not {name!r}.")

    def files(self, weights: WeightReader) -> _FileContents:
        """Returns each file's tensors in the order that they are written, each with the group that computes it."""
        by_side_file: dict[str | None, dict[TensorInfo, TensorGroup]] = {}
        for group in self.groups(weights):
            by_side_file.setdefault(group.file, {}).update(dict.fromkeys(group.infos, group))
        files: _FileContents = {}
        for side_file, group_of in by_side_file.items():
            by_file = {side_file: list(group_of)} if side_file else shards.model_files(list(group_of), self.limit)
            for name, infos in by_file.items():
                files[name] = [(group_of[info], info) for info in shards.in_file_order(infos)]
        return files

    def groups(self, weights: WeightReader) -> list[TensorGroup]:
        """Returns all that isn't excluded. A pattern may also match the name that a tensor has in memory."""
        everything = tensor_groups(self.recipe, weights, self.dtype)
        unused = set(self.exclude)
        chosen = []
        for group in everything:
            infos = []
            for info in group.infos:
                names = (info.name, *(output["name"] for output in group.outputs))
                matched = {pattern for pattern in self.exclude if any(fnmatchcase(name, pattern) for name in names)}
                unused -= matched
                if not matched:
                    infos.append(info)
            if infos:
                chosen.append(replace(group, infos=infos))
        if unused and everything:
            example = everything[0].infos[0].name
            raise UsageError(f"exclude={min(unused)!r} matches no tensor. Names look like {example!r}.")
        if not chosen:
            raise UsageError("There is no tensor to export.")
        return chosen


def _write(
    ranks: AllRanks, weights: WeightReader, plan: ExportPlan, path: Path, extras: _ExportExtras
) -> dict[str, int]:
    files = ranks.each("an export's files", partial(plan.files, weights))
    with ExitStack() as cleanup:
        writer = _ExportWriter(cleanup, extras)
        current = None
        ranks.first("an export's folder", partial(writer.begin, path, plan, files))
        for name, tensors in files.items():
            metadata = plan.recipe["metadata"].get(name, {})
            ranks.first("starting a file", partial(writer.start_file, name, [info for _, info in tensors], metadata))
            for group, members in groupby(tensors, itemgetter(0)):
                if group is not current:  # A group may go on in the next file, and is then not gathered again.
                    current = group
                    writer.values.clear()
                    # No variable holds the gathered tensors, so that they are freed before the next ones arrive.
                    ranks.first("making a tensor", partial(writer.compute, group, [*map(weights.read, group.sources)]))
                ranks.first("writing a tensor", partial(writer.append, [info for _, info in members]))
            ranks.first("syncing a file", writer.sync_file)
        return ranks.first("publishing an export", writer.publish)


class _ExportWriter:
    """Writes the files. Only rank 0 calls its methods."""

    def __init__(self, cleanup: ExitStack, extras: _ExportExtras) -> None:
        self._cleanup = cleanup
        self._extras = extras
        self.values: dict[str, Tensor] = {}

    def begin(self, path: Path, plan: ExportPlan, files: _FileContents) -> None:
        """Makes the staging folder, and writes every file that holds no tensors."""
        self._destination = Destination(path, plan.overwrite)
        self._cleanup.callback(self._destination.close)
        self._destination.open()
        staging = self._destination.staging
        write_companions(staging, self._extras.companions, self._extras.tokenizer)
        main = {info: name for name, tensors in files.items() for group, info in tensors if group.file is None}
        documents = dict(plan.recipe["documents"])
        if CONFIG in documents:
            own = [
                info for tensors in files.values() for group, info in tensors if group.outputs and group.file is None
            ]
            documents[CONFIG] = _with_dtype(documents[CONFIG], own)
        if len(set(main.values())) > 1:
            places = {info.name: name for info, name in main.items()}
            documents[INDEX] = {"metadata": {"total_size": sum(info.nbytes for info in main)}, "weight_map": places}
        for name in (*documents, *files):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
        for name, document in documents.items():
            (staging / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
        self._mark = mark(sorted({*files_in(staging), *(name for name in files if "/" in name)}))

    def start_file(self, name: str, infos: list[TensorInfo], metadata: dict[str, str]) -> None:
        self._file = self._destination.staging / name
        with self._file.open("xb") as stream:
            stream.write(shards.header(infos, metadata | self._mark))

    def compute(self, group: TensorGroup, sources: list[Any]) -> None:
        self.values = group.compute(sources, self._extras.carried)

    def append(self, infos: list[TensorInfo]) -> None:
        with self._file.open("ab") as stream:
            for info in infos:
                stream.write(raw_bytes(cast_for_export(self.values[info.name], info)))

    def sync_file(self) -> None:
        sync(self._file)

    def publish(self) -> dict[str, int]:
        staging = self._destination.staging
        sizes = {name: (staging / name).stat().st_size for name in files_in(staging)}
        self._destination.publish()
        self._cleanup.close()  # Here, so that no rank goes on while the folder holds links.
        return sizes


def _with_dtype(config: dict[str, Any], infos: Collection[TensorInfo]) -> dict[str, Any]:
    """Returns the config with the dtype of most of the weights, to which from_pretrained casts them all."""
    if (commonest := shards.commonest_dtype(infos)) is None:
        return config
    dtype = {"dtype": shards.dtype_name(commonest)}
    parts = {key: part | dtype for key, part in config.items() if isinstance(part, dict) and "dtype" in part}
    return config | parts | dtype


class ModelWeights:
    """A running model's masters, frozen weights and rank 0's buffers."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._exact = state.exact_entries()
        self._entries = {name: entry for entry in self._exact for name in entry.spec.names}

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        if entry := self._entries.get(name):
            packing = entry.spec.packing
            return (packing.shape, torch.float32) if packing else (tuple(entry.spec.shape), entry.master.dtype)
        return tuple(self._state.buffers[name].shape), self._state.buffers[name].dtype


class LiveWeights(ModelWeights):
    """Reads them on rank 0's host. Creating it and reading are collective."""

    def __init__(self, state: ModelState) -> None:
        super().__init__(state)
        self._full = FullTensors(self._exact, state.mesh)

    def read(self, name: str) -> Tensor | None:
        mesh = self._state.mesh
        if not (entry := self._entries.get(name)):
            return self._state.buffers[name].detach().cpu() if mesh.rank == 0 else None
        return next((unpack(full, entry.spec.packing) for full in self._full.read([entry])), None)
