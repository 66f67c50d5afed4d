"""Writing a Hugging Face folder, from a running engine or from a checkpoint. One tensor at a time is ever whole."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from gradloom.checkpoint import shards
from gradloom.checkpoint.contents import raw_bytes
from gradloom.checkpoint.destination import Destination, mark
from gradloom.checkpoint.folders import RECIPE_FILE, TOKENIZER_FOLDER, StrPath, sync
from gradloom.checkpoint.gather import LiveWeights
from gradloom.checkpoint.reader import Reader
from gradloom.checkpoint.recipe import Output, Recipe, check_tokenizer, recipe
from gradloom.checkpoint.shards import Slot
from gradloom.checkpoint.sources import INDEX
from gradloom.checkpoint.team import Team
from gradloom.core.entry import ModelState
from gradloom.core.errors import UsageError

_AFTERMATH = "An earlier export there is untouched."


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The keyword arguments of `engine.export` and `export_checkpoint`."""

    tokenizer: Any = None
    """Saved beside the model. From a checkpoint, by default the one that it holds."""
    dtype: torch.dtype | None = None
    """Casts the parameters. By default they are as stored: fp32 masters, and frozen weights in their own dtype."""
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


class _Weights(Protocol):
    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]: ...

    def read(self, name: str) -> Tensor | None:
        """The whole tensor on rank 0. Every rank calls this."""


def export(state: ModelState, path: StrPath, **options: Any) -> None:
    """Writes the engine's model as a Hugging Face folder, with the options of `ExportOptions`. Collective."""
    team = Team(group=state.mesh.host, task=f"Exporting to {path}", aftermath=_AFTERMATH)
    chosen = team.each("an export", lambda: ExportOptions(**options))
    plan = team.first("an export's plan", lambda: _Plan(recipe(state, chosen.lora), chosen))
    add_files = chosen.tokenizer.save_pretrained if chosen.tokenizer is not None else None
    _write(team, LiveWeights(state), plan, Path(path), add_files)


def export_checkpoint(checkpoint: StrPath, path: StrPath, **options: Any) -> dict[str, int]:
    """Writes a checkpoint's model as a Hugging Face folder, in one process. Returns the size of each file written."""
    team = Team(group=None, task=f"Exporting {checkpoint} to {path}", aftermath=_AFTERMATH)
    chosen = ExportOptions(**options)
    reader = team.each("opening", partial(Reader, checkpoint))
    if Path(path).resolve().is_relative_to(reader.folder.resolve()):
        raise UsageError(f"{path} is in the checkpoint, and would be deleted with it. Export to another folder.")
    weights = {chunk.file for key, stored in reader.index.items() if key[0] == "model" for chunk in stored.chunks}
    tokenizer = [name for name in reader.manifest.files if name.startswith(f"{TOKENIZER_FOLDER}/")]
    team.rounds("checksums", [partial(reader.verify, name) for name in (RECIPE_FILE, *tokenizer, *sorted(weights))], 4)
    found = json.loads((reader.folder / RECIPE_FILE).read_bytes())[chosen.lora]
    if isinstance(found, str):
        raise UsageError(found)

    def copy_tokenizer(folder: Path) -> None:
        for name in tokenizer:
            target = folder / Path(name).relative_to(TOKENIZER_FOLDER)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(reader.folder / name, target)

    add_files = chosen.tokenizer.save_pretrained if chosen.tokenizer is not None else copy_tokenizer
    return _write(team, _SavedWeights(reader), _Plan(found, chosen), Path(path), add_files)


@dataclass(frozen=True)
class _SavedWeights:
    reader: Reader

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        stored = self.reader.index["model", name]
        assert stored.dtype is not None
        return stored.shape, stored.dtype

    def read(self, name: str) -> Tensor:
        return self.reader.read(("model", name))


class _Plan:
    """Which tensor goes in which file."""

    def __init__(self, found: Recipe, options: ExportOptions) -> None:
        self.dtype, self.overwrite = options.dtype, options.overwrite
        self.limit = shards.parse_size(options.max_shard_size)
        self.documents, self.metadata = found["documents"], found["metadata"]
        outputs = found["outputs"]
        for pattern in [options.exclude] if isinstance(options.exclude, str) else options.exclude:
            if not any(fnmatchcase(output["name"], pattern) for output in found["outputs"]):
                raise UsageError(f"exclude={pattern!r} matches no tensor. Names look like {outputs[0]['name']!r}.")
            outputs = [output for output in outputs if not fnmatchcase(output["name"], pattern)]
        if not outputs:
            raise UsageError("There is no tensor to export.")
        for name in (*self.documents, *(output["file"] for output in outputs if output["file"] is not None)):
            if Path(name).name != name or not name.endswith((".json", ".safetensors")):
                raise UsageError(f"An exported file needs a plain name that ends in .safetensors, not {name!r}.")
        self.outputs = outputs

    def files(self, weights: _Weights) -> dict[str, list[tuple[Slot, Output]]]:
        groups: dict[str | None, dict[Slot, Output]] = {}
        for output in self.outputs:
            shape, dtype = weights.describe(output["source"])
            slot = Slot(output["name"], shape, self.dtype if self.dtype and output["cast"] else dtype)
            groups.setdefault(output["file"], {})[slot] = output
        files: dict[str, list[tuple[Slot, Output]]] = {}
        for side, outputs in groups.items():
            named = {side: list(outputs)} if side else shards.model_files(list(outputs), self.limit)
            files |= {name: [(slot, outputs[slot]) for slot in shards.in_file_order(named[name])] for name in named}
        return files


def _write(
    team: Team, weights: _Weights, plan: _Plan, path: Path, add_files: Callable[[Path], object] | None
) -> dict[str, int]:
    files = team.each("an export's files", partial(plan.files, weights))
    with ExitStack() as cleanup:
        folder = _Folder(cleanup)
        team.first("an export's folder", partial(folder.begin, path, plan, files, add_files))
        for name, tensors in files.items():
            team.first("starting a file", partial(folder.start, name, tensors, plan.metadata.get(name, {})))
            for slot, output in tensors:
                names = [output["source"], *(name for u in output["updates"] for name in (u["a"], u["b"]))]
                team.first("writing a tensor", partial(_append, folder, slot, output, [*map(weights.read, names)]))
            team.first("syncing a file", folder.sync)
        return team.first("publishing an export", folder.publish)


def _append(folder: "_Folder", slot: Slot, output: Output, inputs: list[Any]) -> None:
    value, *factors = inputs
    for update, a, b in zip(output["updates"], factors[::2], factors[1::2], strict=True):
        wide = torch.promote_types(value.dtype, torch.float32)
        left, right = (a.T, b.T) if update["transpose"] else (b, a)
        value = torch.addmm(value.to(wide), left.to(wide), right.to(wide), alpha=update["scale"])
    cast = value.to(slot.dtype)
    if slot.dtype == torch.float16 and not torch.equal(cast.isinf(), value.isinf()):
        raise UsageError(f"{slot.name} has values too large for fp16. Export as bf16 or fp32.")
    folder.append(raw_bytes(cast))


class _Folder:
    """Rank 0's side of an export."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup

    def begin(
        self,
        path: Path,
        plan: _Plan,
        files: dict[str, list[tuple[Slot, Output]]],
        add_files: Callable[[Path], object] | None,
    ) -> None:
        self._destination = Destination(path, plan.overwrite)
        self._cleanup.callback(self._destination.abandon)
        staging = self._destination.staging
        if add_files:
            add_files(staging)
        main = {slot: name for name, tensors in files.items() for slot, output in tensors if output["file"] is None}
        documents = dict(plan.documents)
        if "config.json" in documents:
            documents["config.json"] = _with_dtype(documents["config.json"], main)
        if len(set(main.values())) > 1:
            places = {slot.name: name for slot, name in main.items()}
            documents[INDEX] = {"metadata": {"total_size": sum(slot.nbytes for slot in main)}, "weight_map": places}
        for name, document in documents.items():
            (staging / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
        self._mark = mark(sorted(child.name for child in staging.iterdir()))

    def start(self, name: str, tensors: list[tuple[Slot, Output]], metadata: dict[str, str]) -> None:
        self._file = self._destination.staging / name
        self._file.touch(exist_ok=False)
        self.append(shards.header([slot for slot, _ in tensors], metadata | self._mark))

    def append(self, data: bytes | memoryview) -> None:
        with self._file.open("ab") as stream:
            stream.write(data)

    def sync(self) -> None:
        sync(self._file)

    def publish(self) -> dict[str, int]:
        sizes = {file.name: file.stat().st_size for file in sorted(self._destination.staging.iterdir())}
        self._destination.publish()
        return sizes


def _with_dtype(config: dict[str, Any], slots: Collection[Slot]) -> dict[str, Any]:
    """from_pretrained casts everything to the config's dtype, so it names that of most of the weights."""
    elements: Counter[torch.dtype] = Counter()
    for slot in slots:
        elements[slot.dtype] += math.prod(slot.shape) * slot.dtype.is_floating_point
    if not +elements:
        return config
    dtype = {"dtype": str(elements.most_common(1)[0][0]).removeprefix("torch.")}
    parts = {key: part | dtype for key, part in config.items() if isinstance(part, dict) and "dtype" in part}
    return config | parts | dtype
