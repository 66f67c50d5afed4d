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

from gradloom.checkpoint.folders import RECIPE_FILE
from gradloom.checkpoint.manifest import Manifest
from gradloom.core.errors import UsageError, abridged
from gradloom.hf import naming
from gradloom.hf.adapters.loading import with_adapter_merged
from gradloom.hf.companions import overlaid, read_companions
from gradloom.hf.export.saved import open_files
from gradloom.hf.lazy import LazyTensor, Resized, SourceTensor, read_full, tensor_checksum
from gradloom.hf.loading import ModelSource, dropout_rates
from gradloom.hf.source import Source, has_memory_names, load_source, remember, source_of, tied_value
from gradloom.model.towers import towers

_THREADS = 4
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")
"""Buffers that older versions of transformers saved, and that aren't worth a note when they go unused."""


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, LazyTensor]
    """The values by the model's names. A tied weight is here once, under its first name."""
    notes: list[str]
    """Sentences for the user, on what was missing, unused or changed."""


def _corner(lazy: LazyTensor) -> Tensor:
    return lazy[(slice(0, 16),) * len(lazy.shape)].double()


def weights_digest(weights: Path) -> str:
    """Returns a hash of a corner of each tensor, which is all that early run records have. See `weights_checksum`."""
    if weights.name == RECIPE_FILE:
        return Manifest.read(weights.parent).identity[:16]
    files = open_files(weights)
    digest = hashlib.sha256()
    for name in sorted(files)[:: len(files) // 1024 + 1]:
        digest.update(name.encode() + _corner(files[name]).numpy().tobytes())
    return digest.hexdigest()[:16]


def weights_checksum(source: ModelSource) -> str | None:
    """Returns a hash of every stored tensor of the source and of its base, however they are divided among files."""
    if source.weights is None:
        return None
    if source.checkpoint is not None:
        parts = [Manifest.read(source.checkpoint).identity]
    else:
        files = open_files(source.weights)
        names = sorted(files)
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = [*names, *pool.map(tensor_checksum, (files[name] for name in names))]
    base = weights_checksum(source.base) if source.base else None
    return hashlib.sha256(json.dumps([parts, base]).encode()).hexdigest()


def stored_weights(source: ModelSource, model: Any, *, merge: bool = True) -> StoredWeights:
    """Matches the source's files to `model`, which `empty_model` built. The model remembers them for its export.

    Only tied weights that are stored twice are read. Without `merge`, an adapter's source gives its base's weights.
    """
    root = source.base or source
    known = _known(source)
    if root.weights is None:
        remember(model, known)
        return StoredWeights({}, [])
    state = model.state_dict(keep_vars=True)
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    files = open_files(root.weights, source=root.moved_source)
    match = load_source(model, root.name, files, known, convert=not has_memory_names(root.weights))
    described = source_of(model)
    assert described is not None
    ties: dict[int, list[str]] = {}
    for name, tensor in state.items():
        ties.setdefault(id(tensor), []).append(name)
    weights: dict[str, LazyTensor] = {}
    for names in ties.values():
        if present := {name: match.tensors[name] for name in names if name in match.tensors}:
            weights |= dict.fromkeys(names, _fitted(source, names[0], tied_value(root.name, present), shapes))
    notes = _check_missing(root, model, weights, match.unused, kept=bool(described.carried))
    groups = list(ties.values())
    if source.base and merge:
        weights = with_adapter_merged(source, model, weights)
        groups = _untie_changed(model, groups, weights)
    tensors = {names[0]: weights[names[0]] for names in groups if names[0] in weights}
    return StoredWeights(tensors, notes + _notes(source, model, described, merge))


def _known(source: ModelSource) -> Source:
    """Returns the fields of the `Source` that don't depend on its weights."""
    root = source.base or source
    companions = overlaid(_companions(root), _companions(source)) if source.base else _companions(source)
    config = json.loads(root.config.to_json_string())
    text = root.config.get_text_config()
    size = text.vocab_size - (0 if source.base else source.added_rows)
    (config.get("text_config") or config)["vocab_size"] = size
    restored = dropout_rates(root.config) | {"text_config": dropout_rates(text)}
    return Source(config=config, companions=companions, restored=restored)


def _companions(source: ModelSource) -> dict[str, bytes]:
    return read_companions(source.companion_folder) if source.companion_folder else {}


def _fitted(source: ModelSource, name: str, stored: SourceTensor, shapes: naming.Shapes) -> LazyTensor:
    """Returns the stored tensor, with rows for any added tokens. Raises if its shape differs in another way."""
    shape = tuple(stored.shape)
    wanted = shapes[name]
    if shape == wanted:
        return stored
    if shape and (shape[0] + source.added_rows, *shape[1:]) == wanted:
        return Resized(stored, wanted)
    raise UsageError(
        f"{source.name}: {name} is stored with shape {shape}, but config.json makes it {wanted}. "
        "Use the config that belongs to these weights."
    )


def _untie_changed(model: Any, ties: list[list[str]], weights: dict[str, LazyTensor]) -> list[list[str]]:
    """An adapter may change only one use of a tied weight. Each use then gets a parameter of its own."""
    groups = []
    for names in ties:
        values = (read_full(weights[name]) for name in names if name in weights)
        if len(names) > 1 and (first := next(values, None)) is not None and not all(map(first.equal, values)):
            for name in names[1:]:
                parent, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(parent), leaf, copy.deepcopy(model.get_parameter(name)))
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            groups += [[name] for name in names]
        else:
            groups.append(names)
    return groups


def _check_missing(
    source: ModelSource, model: Any, tensors: dict[str, LazyTensor], unused: list[str], *, kept: bool
) -> list[str]:
    """Raises if the files lack a parameter, and returns notes on a missing head and on unused tensors.

    A weight that silently stayed random would ruin a fine-tune, so only a base model's head may be missing.
    """
    head = model.get_output_embeddings()
    in_head = {id(param) for param in head.parameters()} if head is not None else set()
    in_head -= {id(param) for param in model.get_input_embeddings().parameters()}
    missing = {name: param for name, param in model.named_parameters() if name not in tensors}
    required = [name for name, param in missing.items() if id(param) not in in_head]
    unused = [name for name in unused if not any(re.search(pattern, name) for pattern in _OLD_BUFFERS)]
    if required:
        others = f" They do hold {abridged(unused, 1)}, which the model lacks." if unused else ""
        raise UsageError(
            f"The files of {source.name} hold no value for {abridged(required, 1)}.{others} "
            "Use the config.json that belongs to these weights."
        )
    notes = []
    if missing:
        notes.append(f"{source.name} has no {abridged(list(missing), 1)}, which starts at random.")
    if unused:
        fate = "An export has them unchanged." if kept else "An export leaves them out."
        notes.append(f"The model has no use for the stored {abridged(unused, 1)}. {fate}")
    return notes


def _notes(source: ModelSource, model: Any, described: Source, merge: bool) -> list[str]:
    notes = []
    if source.checkpoint is not None and source.checkpoint != Path(source.name).expanduser().absolute():
        notes.append(f"The weights are those of {source.checkpoint}.")
    if described.formats:
        notes.append(
            f"{(source.base or source).name} is stored in {' and '.join(described.formats)}. Weights that train are "
            "decoded, and frozen ones stay quantised. Activations are not quantised."
        )
    if source.adapter is not None and merge:
        notes.append(f"The adapter of {source.name} is merged into the weights that training starts from.")
    if source.added_rows and not source.base:
        size = source.config.get_text_config().vocab_size
        notes.append(f"The embeddings grow from {size - source.added_rows:,} to {size:,} rows for the tokenizer.")
    if not source.build.train_towers and (frozen := towers(model)):
        notes.append(f"These towers stay frozen, and are in the export: {', '.join(frozen)}.")
        if not any("processor_config" in name for name in described.companions):
            notes.append(f"{source.name} has no preprocessor_config.json here, so its export will have none.")
    return notes
