"""What a checkpoint holds for its export, and the checkpoint's model read as the folder that the export would be.

A save attaches the recipes, the tokenizer with the source's companions, and the source's unused tensors. If it
leaves frozen weights in the source, the large ones among those stay there too.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradloom.checkpoint.folders import (
    CARRIED_FILE,
    RECIPE_FILE,
    TOKENIZER_FOLDER,
    StrPath,
    list_checkpoints,
    newest_checkpoint,
)
from gradloom.checkpoint.frozen import FrozenWeights
from gradloom.checkpoint.manifest import fingerprint
from gradloom.checkpoint.reader import CheckpointReader
from gradloom.checkpoint.save import Attachment
from gradloom.checkpoint.state import ModelState
from gradloom.checkpoint.writer import write_file
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError
from gradloom.core.files import sync
from gradloom.hf import carried, quantised
from gradloom.hf.adapters.saving import ADAPTER_FILE
from gradloom.hf.companions import write_companions
from gradloom.hf.export.configs import CONFIG, parse_config
from gradloom.hf.export.recipe import VERSION, Recipe, check_tokenizer, conversions, recipes
from gradloom.hf.export.tensor_groups import TensorGroup, tensor_groups
from gradloom.hf.frozen import SourceReader
from gradloom.hf.lazy import WEIGHT_FILES, Computed, LazyTensor, SourceTensor, open_weights, read_in_parts
from gradloom.hf.quantization.encode import unpack
from gradloom.hf.source import Source, source_of
from gradloom.hf.tracing import Conversion

_LEFT_IN_SOURCE = "carried_in_source"
_COMPARED_ROWS = 16
_log = logging.getLogger("gradloom")


def export_attachment(state: ModelState, tokenizer: Any, frozen: FrozenWeights) -> Attachment:
    """Collects what `gradloom export` needs, so that it needs neither the model's code nor its source's other files."""
    check_tokenizer(tokenizer)
    source = source_of(state.model)
    by_kind: dict[str, Any] = recipes(state)
    exported = {} if isinstance(by_kind["merged"], str) else by_kind["merged"]["carried"]
    stored = {name: source.carried[name] for name in exported} if source else {}
    if frozen.left_out and frozen.folder and (left := carried.left_in(Path(frozen.folder), stored))["checksums"]:
        by_kind[_LEFT_IN_SOURCE] = left
        stored = {name: lazy for name, lazy in stored.items() if name not in left["checksums"]}
    return partial(_write_attachment, by_kind, source, stored, tokenizer)


def _write_attachment(
    recipes: dict[str, Any], source: Source | None, stored: Mapping[str, SourceTensor], tokenizer: Any, staging: Path
) -> dict[str, dict[str, Any]]:
    files = {RECIPE_FILE: write_file(staging / RECIPE_FILE, [json.dumps(recipes).encode()])}
    companions = source.companions if source else {}
    if tokenizer is not None or companions:
        folder = staging / TOKENIZER_FOLDER
        write_companions(folder, companions, tokenizer)
        for file in (*sorted(folder.rglob("*")), folder):
            sync(file)
            if file.is_file():
                files[file.relative_to(staging).as_posix()] = fingerprint(file)
    try:
        if stored:
            files[CARRIED_FILE] = write_file(staging / CARRIED_FILE, carried.as_file(stored))
    except UsageError as error:  # That must not cost the run its checkpoint.
        (staging / CARRIED_FILE).unlink(missing_ok=True)
        _log.warning("The checkpoint is saved without the source's unused tensors. %s", error)
    return files


class SavedModel:
    """An open checkpoint, as a `WeightReader`. Verify `files` with its `reader` before trusting any tensor."""

    def __init__(self, path: StrPath, source: Path | None = None) -> None:
        """`source` is the new place of the model in which the checkpoint has left its frozen weights."""
        self.reader = CheckpointReader(path)
        self.source = SourceReader(self.reader.folder, self.reader.frozen, source)
        self.reader.verify(RECIPE_FILE)
        self.recipes = json.loads((self.reader.folder / RECIPE_FILE).read_bytes())
        if (version := self.recipes.get("version", 1)) > VERSION:
            raise UsageError(
                f"{self.reader.folder / RECIPE_FILE} has version {version}, and this gradloom reads up to {VERSION}. "
                "Upgrade gradloom."
            )
        self._listed = self.reader.manifest.files

    @property
    def files(self) -> list[str]:
        """The checkpoint's files that an export reads."""
        index = self.reader.index
        weights = {index.files[n] for key in index if key[0] == "model" for n in set(index[key].places[:, 0].tolist())}
        others = [name for name in self._listed if name.startswith(f"{TOKENIZER_FOLDER}/") or name == CARRIED_FILE]
        return [*others, *sorted(weights)]

    def documents(self, kind: str) -> dict[str, Any]:
        """Returns the JSON files of the "merged" or the "adapter" export, or none if there can't be one."""
        recipe = self.recipes[kind]
        return {} if isinstance(recipe, str) else recipe["documents"]

    def recipe(self, kind: str) -> Recipe:
        recipe = self.recipes[kind]
        if isinstance(recipe, str):
            raise UsageError(recipe)
        return self._upgraded(recipe)

    def _upgraded(self, recipe: Any) -> Recipe:
        """Version 1 recorded no dtypes, and at first neither conversions nor carried tensors."""
        recipe = recipe | {"outputs": [{"dtype": None} | output for output in recipe["outputs"]]}
        if "conversions" not in recipe:
            recipe |= {"conversions": self._usual_conversions(recipe), "carried": {}}
        return recipe

    def _usual_conversions(self, recipe: Recipe) -> list[Conversion]:
        """Returns the conversions of `save_pretrained`, for a recipe that has none of its own."""
        if CONFIG not in recipe["documents"]:
            return []
        import transformers

        config = recipe["documents"][CONFIG]
        cls = getattr(transformers, config["architectures"][0], None)
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
            return []
        build: Any = cls
        with torch.device("meta"):
            model = build(parse_config(build.config_class, config))
        main = [output for output in recipe["outputs"] if output["file"] is None]
        return conversions(model, {output["name"]: self.describe(output["source"])[0] for output in main}, None)

    def companions(self) -> dict[str, bytes]:
        prefix = f"{TOKENIZER_FOLDER}/"
        names = [name for name in self._listed if name.startswith(prefix)]
        return {name.removeprefix(prefix): (self.reader.folder / name).read_bytes() for name in names}

    @cached_property
    def carried(self) -> Mapping[str, SourceTensor]:
        tensors = dict(open_weights(self.reader.folder / CARRIED_FILE)) if CARRIED_FILE in self._listed else {}
        for name, checksum in self.recipes.get(_LEFT_IN_SOURCE, {}).get("checksums", {}).items():
            shape, dtype = self.recipe("merged")["carried"][name]
            tensors[name] = carried.Checked(
                shape=tuple(shape),
                dtype=getattr(torch, dtype),
                checksum=checksum,
                open=partial(self._in_source, name),
                error=partial(self.source.changed, name),
            )
        return tensors

    @cached_property
    def _carried_files(self) -> Mapping[str, SourceTensor]:
        return self.source.open(self.recipes[_LEFT_IN_SOURCE]["files"])

    def _in_source(self, name: str) -> SourceTensor | None:
        return self._carried_files.get(name)

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        if packing := self.reader.frozen.packed.get(name):
            return packing.shape, torch.float32
        if weight := self.reader.frozen.left_out.get(self.reader.first_name(name)):
            return tuple(weight.shape), getattr(torch, weight.dtype)
        stored = self.reader.index["model", name]
        assert stored.dtype is not None
        return stored.shape, stored.dtype

    def read(self, name: str) -> Tensor:
        packing = self.reader.frozen.packed.get(name)
        shape, dtype = (packing.packed_shape, torch.uint8) if packing else self.describe(name)
        return unpack(self.read_stored(name, Box.full(shape), dtype), packing)

    def read_stored(self, name: str, box: Box, dtype: torch.dtype) -> Tensor:
        """Returns a box of a weight, or of a packed one's bytes, from the checkpoint or from its source."""
        if (first := self.reader.first_name(name)) in self.reader.frozen.left_out:
            return self.source.read(first, box)
        values = torch.empty(box.size, dtype=dtype, device="cpu")
        self.reader.read_into(("model", name), [(box, values)])
        return values

    def stores_another(self, name: str, lazy: LazyTensor) -> bool:
        """Returns whether the checkpoint itself holds this matrix or stack, and its first rows aren't those of `lazy`.

        Rounding to 16 bits makes no difference.
        """
        name = self.reader.first_name(name)
        if ("model", name) not in self.reader.index:
            return False
        packing = self.reader.frozen.packed.get(name)
        if packing and not packing.on_load and not packing.has_bytes_of(quantised.packing_of(lazy)):
            return False  # bitsandbytes has quantised it, in a way that can't be repeated here.
        shape, dtype = self.describe(name)
        if tuple(shape) != tuple(lazy.shape) or not quantised.can_read_as(lazy, packing):
            return True
        *stack, rows, columns = packing.packed_shape if packing else shape
        box = Box.full((*(1 for _ in stack), min(rows, _COMPARED_ROWS), columns))
        ours = self.read_stored(name, box, torch.uint8 if packing else dtype)
        theirs = quantised.read_box(lazy, packing, box, torch.device("cpu"))
        if packing:
            return not torch.equal(ours, theirs)
        return not torch.allclose(ours.float(), theirs.float(), rtol=2**-7, atol=1e-7, equal_nan=True)

    def tensors(self, kind: str, file: str | None = None) -> dict[str, SourceTensor]:
        """Returns the lazy tensors of one side file of an export, or by default of the model's own files."""
        cache: dict[str, Tensor] = {}
        tensors: dict[str, SourceTensor] = {}
        for group in tensor_groups(self.recipe(kind), self, None):
            if group.file != file:
                continue
            is_only_renamed = len(group.sources) == 1 and not (group.conversion and group.conversion["steps"])
            for name, shape, dtype in group.infos:
                if is_only_renamed and group.sources[0] not in self.reader.frozen.packed:
                    tensors[name] = _InCheckpoint(self, group.sources[0], shape, dtype)
                elif group.outputs:
                    tensors[name] = Computed(name, shape, dtype, partial(self._compute, group), cache)
                elif name in self.carried:
                    tensors[name] = self.carried[name]
        return tensors

    def _compute(self, group: TensorGroup) -> dict[str, Tensor]:
        return group.compute([self.read(name) for name in group.sources], {})


@dataclass(frozen=True)
class _InCheckpoint:
    """A tensor that the export would only rename, so that a slice of it needs only the chunks that overlap it."""

    model: SavedModel
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        if len(slices) == len(self.shape):
            spans = [range(size)[part] for part, size in zip(slices, self.shape, strict=True)]
            if all(span.step == 1 for span in spans):
                box = Box(tuple(span.start for span in spans), tuple(map(len, spans)))
                return self.model.read_stored(self.name, box, self.model.describe(self.name)[1])
        return self.model.read(self.name)[slices].clone(memory_format=torch.contiguous_format)


def open_files(weights: Path, kind: str = "merged", source: Path | None = None) -> Mapping[str, SourceTensor]:
    """Returns the lazy tensors in a weights file, an index or a checkpoint, under their stored names.

    A checkpoint is given by its export.json, and stands for this `kind` of export. `source` is as for `SavedModel`.
    """
    if weights.name == RECIPE_FILE:
        return SavedModel(weights.parent, source).tensors(kind, ADAPTER_FILE if kind == "adapter" else None)
    return open_weights(weights)


def check_export_is_not_newer(run: Path, source: Path | None = None) -> None:
    """Raises if the folder has checkpoints and a `model` folder that is the export of none of them.

    An export records no step, and files' times don't survive copying, so this compares the weights.
    """
    export = run / "model"
    newest = newest_checkpoint(run)
    if newest is None or newest == run or not any((export / name).is_file() for name in (*WEIGHT_FILES, ADAPTER_FILE)):
        return
    if not any(
        _is_export_of(export, SavedModel(checkpoint, source))
        for checkpoint in reversed(list_checkpoints(newest.parent))
    ):
        raise UsageError(
            f"The model in {export} is not that of the checkpoint {newest}, and either may be the later one. "
            "Name the one that you want, in place of the run's folder."
        )


def _is_export_of(export: Path, saved: SavedModel) -> bool:
    is_adapter = (export / ADAPTER_FILE).is_file()
    kind = "adapter" if is_adapter else "merged"
    if not saved.documents(kind):
        return False
    exported = open_weights(export / ADAPTER_FILE if is_adapter else export)
    trained = saved.tensors(kind, ADAPTER_FILE if is_adapter else None)
    # Merging an adapter takes a GEMM, whose last bit depends on the machine.
    merges = any(output["updates"] for output in saved.recipe(kind)["outputs"])
    for name, stored in exported.items():
        if name not in trained or trained[name].shape != stored.shape:
            return False
        for ours, theirs in zip(read_in_parts(trained[name]), read_in_parts(stored), strict=True):
            slack = 0.0
            if merges and theirs.is_floating_point() and theirs.numel():
                slack = torch.finfo(theirs.dtype).eps * float(theirs.abs().max())
            if not torch.allclose(ours.to(theirs.dtype), theirs, rtol=0, atol=slack, equal_nan=True):
                return False
    return True
