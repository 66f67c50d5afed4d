"""Writing a Hugging Face folder, from a running engine or from a checkpoint. One tensor at a time is ever whole."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from gradloom.checkpoint.contents import raw_bytes
from gradloom.checkpoint.export import shards
from gradloom.checkpoint.export.companions import write_companions
from gradloom.checkpoint.export.destination import Destination
from gradloom.checkpoint.export.documents import CONFIG
from gradloom.checkpoint.export.gather import LiveWeights
from gradloom.checkpoint.export.products import Product, Weights, products
from gradloom.checkpoint.export.recipe import Recipe, check_tokenizer, recipe
from gradloom.checkpoint.export.saved import SavedModel
from gradloom.checkpoint.export.shards import TensorInfo
from gradloom.checkpoint.export.switch import files_in
from gradloom.checkpoint.folders import StrPath, local_folder
from gradloom.checkpoint.lazy import INDEX, LazyTensor
from gradloom.checkpoint.manifest import is_inside
from gradloom.checkpoint.source import source_of
from gradloom.checkpoint.state import ModelState
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.errors import UsageError
from gradloom.core.files import sync
from gradloom.model.names import matching_tensors

_AFTERMATH = "An earlier export there is untouched."
_Files = dict[str, list[tuple[Product, TensorInfo]]]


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
class _Extras:
    """What rank 0 adds to the model's tensors."""

    tokenizer: Any
    companions: Mapping[str, bytes] = field(default_factory=dict)
    carried: Mapping[str, LazyTensor] = field(default_factory=dict)


def export(state: ModelState, path: StrPath, **options: Any) -> None:
    """Writes the engine's model as a Hugging Face folder, with the options of `ExportOptions`. Collective."""
    ranks = AllRanks(group=state.mesh.host, task=f"Exporting to {path}", aftermath=_AFTERMATH)
    folder, chosen = ranks.each("an export", lambda: (local_folder(path), ExportOptions(**options)))
    extras = _Extras(tokenizer=chosen.tokenizer)

    def plan() -> _Plan:
        present = set(map(id, state.model.parameters()))
        if gone := next(
            (e.spec.name for e in state.entries if id(e.param) not in present and "lora_" in e.spec.name), None
        ):
            raise UsageError(f"{gone} has been unloaded. Export before merge_and_unload(), with lora='merged'.")
        if source := source_of(state.model):
            extras.companions, extras.carried = source.companions, source.carried
        return _Plan(recipe(state, chosen.lora), chosen)

    _write(ranks, LiveWeights(state), ranks.first("an export's plan", plan), folder, extras)


def check_export(state: ModelState, **options: Any) -> None:
    ranks = AllRanks(group=state.mesh.host, task="Preparing to export")
    ranks.first("an export's plan", lambda: bool(recipe(state, ExportOptions(**options).lora)))


def export_checkpoint(checkpoint: StrPath, path: StrPath, **options: Any) -> dict[str, int]:
    """Writes a checkpoint's model as a Hugging Face folder, in one process. Returns the size of each file written."""
    ranks = AllRanks(group=None, task=f"Exporting {checkpoint} to {path}", aftermath=_AFTERMATH)
    folder, chosen = local_folder(path), ExportOptions(**options)
    saved = ranks.each("opening", partial(SavedModel, checkpoint))
    if folder.resolve().is_relative_to(saved.reader.folder.resolve()):
        raise UsageError(f"{path} is in the checkpoint, and would be deleted with it. Export to another folder.")
    ranks.rounds("checksums", [partial(saved.reader.verify, name) for name in saved.files], 4)
    extras = _Extras(tokenizer=chosen.tokenizer, companions=saved.companions(), carried=saved.carried)
    return _write(ranks, saved, ranks.each("a plan", lambda: _Plan(saved.recipe(chosen.lora), chosen)), folder, extras)


class _Plan:
    """Which tensor goes in which file."""

    def __init__(self, found: Recipe, options: ExportOptions) -> None:
        self.recipe, self.dtype, self.overwrite = found, options.dtype, options.overwrite
        self.limit = shards.parse_size(options.max_shard_size)
        self.exclude = [options.exclude] if isinstance(options.exclude, str) else list(options.exclude)
        for name in (*found["documents"], *(out["file"] for out in found["outputs"] if out["file"] is not None)):
            if not is_inside(name) or not name.endswith((".json", ".safetensors")):
                raise UsageError(f"An exported file needs a plain name that ends in .safetensors, not {name!r}.")

    def files(self, weights: Weights) -> _Files:
        groups: dict[str | None, dict[TensorInfo, Product]] = {}
        for product in self._chosen(products(self.recipe, weights, self.dtype)):
            groups.setdefault(product.file, {}).update(dict.fromkeys(product.slots, product))
        files: _Files = {}
        for side, made_by in groups.items():
            named = {side: list(made_by)} if side else shards.model_files(list(made_by), self.limit)
            files |= {name: [(made_by[slot], slot) for slot in shards.in_file_order(named[name])] for name in named}
        return files

    def _chosen(self, everything: list[Product]) -> list[Product]:
        """A pattern may also match the name that a tensor has in memory."""
        known = [slot.name for product in everything for slot in product.slots]
        known += [output["name"] for product in everything for output in product.outputs]
        excluded = {pattern: set(matching_tensors(pattern, known)) for pattern in self.exclude}
        unused, chosen = set(self.exclude), []
        for product in everything:
            slots = []
            for slot in product.slots:
                names = (slot.name, *(output["name"] for output in product.outputs))
                matched = {pattern for pattern in self.exclude if not excluded[pattern].isdisjoint(names)}
                unused -= matched
                slots += [] if matched else [slot]
            chosen += [replace(product, slots=slots)] if slots else []
        if unused and everything:
            example = everything[0].slots[0].name
            raise UsageError(f"exclude={min(unused)!r} matches no tensor. Names look like {example!r}.")
        if not chosen:
            raise UsageError("There is no tensor to export.")
        return chosen


def _write(ranks: AllRanks, weights: Weights, plan: _Plan, path: Path, extras: _Extras) -> dict[str, int]:
    files = ranks.each("an export's files", partial(plan.files, weights))
    with ExitStack() as cleanup:
        folder, current = _Folder(cleanup, extras), None
        ranks.first("an export's folder", partial(folder.begin, path, plan, files))
        for name, tensors in files.items():
            metadata = plan.recipe["metadata"].get(name, {})
            ranks.first("starting a file", partial(folder.start, name, [slot for _, slot in tensors], metadata))
            for product, run in groupby(tensors, itemgetter(0)):
                if product is not current:  # It may go on in the next file.
                    current = product
                    folder.values.clear()
                    ranks.first("making a tensor", partial(folder.make, product, [*map(weights.read, product.sources)]))
                ranks.first("writing a tensor", partial(folder.write, [slot for _, slot in run]))
            ranks.first("syncing a file", folder.sync)
        return ranks.first("publishing an export", folder.publish)


class _Folder:
    """Rank 0's side of an export."""

    def __init__(self, cleanup: ExitStack, extras: _Extras) -> None:
        self._cleanup, self._extras = cleanup, extras
        self.values: dict[str, Tensor] = {}

    def begin(self, path: Path, plan: _Plan, files: _Files) -> None:
        self._destination = Destination(path, plan.overwrite)
        self._cleanup.callback(self._destination.close)
        self._destination.open()
        staging = self._destination.staging
        write_companions(staging, self._extras.companions, self._extras.tokenizer)
        main = {slot: name for name, tensors in files.items() for product, slot in tensors if product.file is None}
        documents = dict(plan.recipe["documents"])
        if CONFIG in documents:
            own = [slot for tensors in files.values() for each, slot in tensors if each.outputs and each.file is None]
            documents[CONFIG] = _with_dtype(documents[CONFIG], own)
        if len(set(main.values())) > 1:
            places = {slot.name: name for slot, name in main.items()}
            documents[INDEX] = {"metadata": {"total_size": sum(slot.nbytes for slot in main)}, "weight_map": places}
        for name in (*documents, *files):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
        for name, document in documents.items():
            (staging / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
        self._mark = shards.mark(sorted({*files_in(staging), *(name for name in files if "/" in name)}))

    def start(self, name: str, slots: list[TensorInfo], metadata: dict[str, str]) -> None:
        self._file = self._destination.staging / name
        with self._file.open("xb") as stream:
            stream.write(shards.header(slots, metadata | self._mark))

    def make(self, product: Product, sources: list[Any]) -> None:
        self.values = product.compute(sources, self._extras.carried)

    def write(self, slots: list[TensorInfo]) -> None:
        with self._file.open("ab") as stream:
            for slot in slots:
                value = self.values[slot.name]
                cast = value.to(slot.dtype)
                if slot.dtype == torch.float16 and not torch.equal(cast.isinf(), value.isinf()):
                    raise UsageError(f"{slot.name} has values too large for fp16. Export as bf16 or fp32.")
                stream.write(raw_bytes(cast))

    def sync(self) -> None:
        sync(self._file)

    def publish(self) -> dict[str, int]:
        staging = self._destination.staging
        sizes = {name: (staging / name).stat().st_size for name in files_in(staging)}
        self._destination.publish()
        self._cleanup.close()  # Here, so that no rank goes on while the folder holds links.
        return sizes


def _with_dtype(config: dict[str, Any], slots: Collection[TensorInfo]) -> dict[str, Any]:
    """from_pretrained casts everything to the config's dtype, so it names that of most of the weights."""
    elements: Counter[torch.dtype] = Counter()
    for slot in slots:
        elements[slot.dtype] += math.prod(slot.shape) * slot.dtype.is_floating_point
    if not +elements:
        return config
    dtype = {"dtype": str(elements.most_common(1)[0][0]).removeprefix("torch.")}
    parts = {key: part | dtype for key, part in config.items() if isinstance(part, dict) and "dtype" in part}
    return config | parts | dtype
