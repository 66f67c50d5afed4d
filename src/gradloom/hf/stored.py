"""A model's stored weights as lazy tensors, under the names that the built model uses."""

import copy
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gradloom.checkpoint.contents import raw_bytes
from gradloom.checkpoint.export import naming
from gradloom.checkpoint.export.companions import overlaid, read_companions
from gradloom.checkpoint.folders import RECIPE_FILE, TOKENIZER_FOLDER
from gradloom.checkpoint.lazy import LazyTensor, Resized, StoredTensor, read_in_parts, read_whole
from gradloom.checkpoint.manifest import Manifest
from gradloom.checkpoint.source import Source, has_memory_names, load_source, remember, source_of, tied_value
from gradloom.core.errors import UsageError
from gradloom.hf.adapter_files import with_adapter_merged
from gradloom.hf.files import open_files
from gradloom.hf.loading import ModelSource, dropout_rates
from gradloom.model.towers import towers

_THREADS = 4
_HARMLESS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, LazyTensor]
    """By the model's names; a tied weight once, under its first."""
    notes: list[str]


def _corner(lazy: LazyTensor) -> Tensor:
    return lazy[(slice(0, 16),) * len(lazy.shape)].double()


def weights_digest(weights: Path) -> str:
    """A hash of a corner of each tensor. It is all that early run records have; `weights_checksum` is complete."""
    if weights.name == RECIPE_FILE:
        return Manifest.read(weights.parent).identity[:16]
    files = open_files(weights)
    digest = hashlib.sha256()
    for name in sorted(files)[:: len(files) // 1024 + 1]:
        digest.update(name.encode() + _corner(files[name]).numpy().tobytes())
    return digest.hexdigest()[:16]


def weights_checksum(source: ModelSource) -> str | None:
    """A hash of every stored tensor of the source and of its base, however they are divided among files."""
    if source.weights is None:
        return None
    if source.checkpoint is not None:
        parts = [Manifest.read(source.checkpoint).identity]
    else:
        files = open_files(source.weights)
        names = sorted(files)
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = [*names, *pool.map(_checksum, (files[name] for name in names))]
    base = weights_checksum(source.base) if source.base else None
    return hashlib.sha256(json.dumps([parts, base]).encode()).hexdigest()


def _checksum(stored: StoredTensor) -> str:
    digest = hashlib.sha256(f"{stored.shape} {stored.dtype}".encode())
    for part in read_in_parts(stored):
        digest.update(raw_bytes(part))
    return digest.hexdigest()


def stored_weights(source: ModelSource, model: Any, *, merge: bool = True) -> StoredWeights:
    """Matches the source's files to `model`, which is as `empty_model` built it, and will remember them for its export.

    Only tied weights that are stored twice are read. Without `merge`, an adapter's source gives its base's weights.
    """
    root, known = source.base or source, _known(source)
    if root.weights is None:
        remember(model, known)
        return StoredWeights({}, [])
    state = model.state_dict(keep_vars=True)
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    match = load_source(model, root.name, open_files(root.weights), known, convert=not has_memory_names(root.weights))
    described = source_of(model)
    assert described is not None
    ties: dict[int, list[str]] = {}
    for name, tensor in state.items():
        ties.setdefault(id(tensor), []).append(name)
    found: dict[str, LazyTensor] = {}
    for names in ties.values():
        if present := {name: match.tensors[name] for name in names if name in match.tensors}:
            found |= dict.fromkeys(names, _fitted(source, names[0], tied_value(root.name, present), shapes))
    notes = _check_cover(root, model, found, match.spare, kept=bool(described.carried))
    groups = list(ties.values())
    if source.base and merge:
        found = with_adapter_merged(source, model, found)
        groups = _untie_changed(model, groups, found)
    tensors = {names[0]: found[names[0]] for names in groups if names[0] in found}
    return StoredWeights(tensors, notes + _notes(source, model, described, merge))


def _known(source: ModelSource) -> Source:
    """What is known of the source without its weights."""
    root = source.base or source
    companions = overlaid(_companions(root), _companions(source)) if source.base else _companions(source)
    config, text = json.loads(root.config.to_json_string()), root.config.get_text_config()
    size = text.vocab_size - (0 if source.base else source.added_rows)
    (config.get("text_config") or config)["vocab_size"] = size
    restored = dropout_rates(root.config) | {"text_config": dropout_rates(text)}
    return Source(config=config, companions=companions, restored=restored)


def _companions(source: ModelSource) -> dict[str, bytes]:
    if source.weights is None:
        return {}
    return read_companions(source.checkpoint / TOKENIZER_FOLDER if source.checkpoint else source.weights.parent)


def _fitted(source: ModelSource, name: str, stored: StoredTensor, shapes: naming.Shapes) -> LazyTensor:
    found, wanted = tuple(stored.shape), shapes[name]
    if found == wanted:
        return stored
    if found and (found[0] + source.added_rows, *found[1:]) == wanted:
        return Resized(stored, wanted)
    raise UsageError(
        f"{source.name}: {name} is stored with shape {found}, but config.json makes it {wanted}. "
        "Use the config that belongs to these weights."
    )


def _untie_changed(model: Any, ties: list[list[str]], found: dict[str, LazyTensor]) -> list[list[str]]:
    """An adapter may change only one use of a tied weight. Each use then gets a parameter of its own."""
    groups = []
    for names in ties:
        values = (read_whole(found[name]) for name in names if name in found)
        if len(names) > 1 and (first := next(values, None)) is not None and not all(map(first.equal, values)):
            for name in names[1:]:
                parent, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(parent), leaf, copy.deepcopy(model.get_parameter(name)))
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            groups += [[name] for name in names]
        else:
            groups.append(names)
    return groups


def _check_cover(
    source: ModelSource, model: Any, tensors: dict[str, LazyTensor], spare: list[str], *, kept: bool
) -> list[str]:
    """A weight that silently stayed random would ruin a fine-tune, so only a base model's head may be missing."""
    head = model.get_output_embeddings()
    in_head = {id(param) for param in head.parameters()} if head is not None else set()
    in_head -= {id(param) for param in model.get_input_embeddings().parameters()}
    missing = {name: param for name, param in model.named_parameters() if name not in tensors}
    vital = [name for name, param in missing.items() if id(param) not in in_head]
    spare = [name for name in spare if not any(re.search(pattern, name) for pattern in _HARMLESS)]
    if vital:
        others = f" They do hold {_some(spare)}, which the model lacks." if spare else ""
        raise UsageError(
            f"The files of {source.name} hold no value for {_some(vital)}.{others} "
            "Use the config.json that belongs to these weights."
        )
    notes = [f"{source.name} has no {_some(list(missing))}, which starts at random."] if missing else []
    fate = "An export has them unchanged." if kept else "An export leaves them out."
    return notes + ([f"The model has no use for the stored {_some(spare)}. {fate}"] if spare else [])


def _notes(source: ModelSource, model: Any, described: Source, merge: bool) -> list[str]:
    notes = []
    if source.checkpoint is not None and source.checkpoint != Path(source.name).expanduser().absolute():
        notes.append(f"The weights are those of {source.checkpoint}.")
    if source.adapter is not None and merge:
        notes.append(f"The adapter of {source.name} is merged into the weights that training starts from.")
    if source.added_rows and not source.base:
        size = source.config.get_text_config().vocab_size
        notes.append(f"The embeddings grow from {size - source.added_rows:,} to {size:,} rows for the tokenizer.")
    if not source.build.train_towers and (frozen := towers(model)):
        notes.append(f"The model trains on text, with {', '.join(frozen)} frozen. An export has all of it.")
        if not any("processor_config" in name for name in described.companions):
            notes.append(f"{source.name} has no preprocessor_config.json here, so its export will have none.")
    return notes


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
