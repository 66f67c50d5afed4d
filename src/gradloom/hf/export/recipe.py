"""How a model's stored tensors become the files of a Hugging Face folder.

A *recipe* is plain JSON. It is worked out from the live model and kept in each checkpoint, so that `gradloom export`
writes the same folder as `engine.export` without building the model. It describes two stages:

1. Each of its `outputs` is one of the model's tensors, with any adapters merged in, under its name without them.
2. Its `conversions` give those the names and shapes of the source's files, as by unstacking an MoE's experts.

A submodule with the attribute `gradloom_export_file` has its tensors written to that file, beside the model's, with
`gradloom_export_metadata` in the header. A full export puts a source's own prediction head back where it came from.
"""

import json
import logging
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import torch
from torch import nn

from gradloom.checkpoint.state import ModelState
from gradloom.core.errors import UsageError
from gradloom.hf import naming
from gradloom.hf.adapters.merging import Merger, WeightChange, has_adapters
from gradloom.hf.adapters.saving import ADAPTER_CONFIG, ADAPTER_FILE, adapters_of
from gradloom.hf.export.configs import adapter_documents, model_documents
from gradloom.hf.naming import Shapes
from gradloom.hf.prediction_head import StoredHead, stored_heads
from gradloom.hf.shards import dtype_name
from gradloom.hf.source import Source, side_modules, source_of, vocabulary_sizes
from gradloom.hf.tracing import Conversion
from gradloom.model.layers import is_pretrained

VERSION = 2
"""The version of a checkpoint's recipes. `saved.py` upgrades earlier ones."""

_log = logging.getLogger("gradloom")


class RecipeTensor(TypedDict):
    """One tensor of the model."""

    name: str
    source: str
    """The tensor's name in the engine and in the checkpoint."""
    file: str | None
    """The side file or adapter file that it goes to, or None for the model's own files."""
    cast: bool
    """Whether an export's `dtype` applies to it."""
    dtype: str | None
    """The dtype in an export that asks for none. None stands for the dtype that the engine or checkpoint has."""
    updates: list[WeightChange]


class Recipe(TypedDict):
    outputs: list[RecipeTensor]
    conversions: list[Conversion]
    """An output of the model's own files that none of these takes is written as it is."""
    carried: dict[str, tuple[list[int], str]]
    """The shape and dtype of each tensor that is copied from the source."""
    documents: dict[str, Any]
    """JSON files by name."""
    metadata: dict[str, dict[str, str]]
    """Header entries, by side file."""


class _ModelTensor(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, ...]
    cast: bool
    """Whether it is in the compute dtype, so that an export's `dtype` applies to it."""
    trained: bool
    given_dtype: torch.dtype | None = None
    """The dtype of a frozen weight before the engine narrowed it."""


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer must be a tokenizer with save_pretrained(), not a {type(tokenizer).__name__}.")


def recipes(state: ModelState) -> dict[str, Recipe | str | int]:
    """Returns the recipe of each kind of export, or else the reason that it has none. That must not stop a save."""
    by_kind: dict[str, Recipe | str | int] = {"version": VERSION}
    for kind in ("merged", "adapter"):
        try:
            by_kind[kind] = recipe(state, kind)
        except Exception as error:
            by_kind[kind] = str(error) if isinstance(error, UsageError) else f"The model can't be exported: {error!r}."
    return by_kind


def recipe(state: ModelState, kind: str) -> Recipe:
    """Returns the recipe of the "merged" or the "adapter" export."""
    if kind == "adapter" and not has_adapters(state.model):
        raise UsageError("The model has no peft adapter, so there is none to export. Export the full model.")
    merger = Merger(state.model)
    source = source_of(state.model)
    sides = side_modules(state.model)
    heads = stored_heads(state.model) if kind == "merged" else {}
    main_tensors = []
    side_outputs = []
    for tensor in _tensors(state):
        # A weight that a side module shares with the model is written only with the model.
        if main_names := tuple(name for name in tensor.names if not _side_of(name, sides)):
            main_tensors.append(tensor._replace(names=main_names))
            continue
        name = tensor.names[0]
        side = _side_of(name, sides)
        if side in heads:
            side_outputs.append(_head_output(merger, tensor, heads[side], name.removeprefix(f"{side}."), source))
        elif side and (plain := merger.plain_name(name)):
            output = _output(merger, tensor, name, source if kind == "merged" else None)
            output["name"] = plain.removeprefix(merger.plain_prefix(side))
            output["file"] = str(sides[side].gradloom_export_file)
            side_outputs.append(output)
    if kind == "adapter":
        result = _adapter_recipe(state.model, merger, main_tensors, source)
    else:
        result = _merged_recipe(merger, main_tensors, source)
        shapes = {name: tensor.shape for tensor in main_tensors for name in tensor.names}
        written = {output["name"]: shapes[output["source"]] for output in result["outputs"]}
        # Tracing takes seconds for thousands of experts, too long to repeat at each save.
        if state.scratch.get("traced_shapes") != written:
            state.scratch["conversions"] = conversions(merger.base, written, source)
            state.scratch["traced_shapes"] = written
        result["conversions"] = state.scratch["conversions"]
    for head in heads.values():
        side_outputs += _copies(merger, main_tensors, head, source)
        result["conversions"] = [*result["conversions"], *head.conversions]
        result["carried"] = {name: info for name, info in result["carried"].items() if name not in head.stored_names}
    result["outputs"] += side_outputs
    in_files = (module for name, module in sides.items() if name not in heads)
    result["metadata"] = {module.gradloom_export_file: _header_of(module) for module in in_files}
    return result


def _head_output(
    merger: Merger, tensor: _ModelTensor, head: StoredHead, own_name: str, source: Source | None
) -> RecipeTensor:
    name = tensor.names[0]
    source = source and replace(source, dtypes={merger.plain_name(name) or name: head.dtypes[own_name]})
    output = _output(merger, tensor, name, source)
    output["name"] = head.names[own_name]
    return output


def _copies(merger: Merger, tensors: list[_ModelTensor], head: StoredHead, source: Source | None) -> list[RecipeTensor]:
    """The head was trained with the model's own embedding and output layer, so its copies of them follow those."""
    model = merger.base
    layers = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    weights = {module: f"{name}.weight" for name, module in model.named_modules()}
    by_plain_name = {merger.plain_name(name): (tensor, name) for tensor in tensors for name in tensor.names}
    outputs = []
    for stored_name, role in head.copies.items():
        output = _output(merger, *by_plain_name[weights[layers[role]]], source)
        output["name"] = stored_name
        outputs.append(output)
    return outputs


def _tensors(state: ModelState) -> list[_ModelTensor]:
    tensors = [
        _ModelTensor(
            names=entry.spec.names,
            shape=(entry.spec.packing or entry.spec).shape,
            cast=bool(entry.spec.packing) or (entry.param.dtype == state.dtype and entry.master.is_floating_point()),
            trained=entry.trainable,
            given_dtype=state.originals.dtypes.get(entry.spec.name),
        )
        for entry in state.entries
    ]
    for name, buffer in state.buffers.items():
        tensors.append(_ModelTensor(names=(name,), shape=tuple(buffer.shape), cast=False, trained=False))
    return tensors


def _output(merger: Merger, tensor: _ModelTensor, name: str, source: Source | None) -> RecipeTensor:
    """Describes the tensor under one of its names, in the dtype that its source has for it."""
    dtype = tensor.given_dtype
    cast = tensor.cast
    if source and source.dtype:
        plain_names = (merger.plain_name(alias) for alias in (name, *tensor.names))
        if stored := next((source.dtypes[plain] for plain in plain_names if plain in source.dtypes), None):
            dtype = stored
            # A source that stores a few tensors wider than the rest does so because they need it.
            cast = cast and stored.itemsize <= source.dtype.itemsize
        elif cast:
            dtype = source.dtype
    return RecipeTensor(
        name=merger.plain_name(name) or name,
        source=name,
        file=None,
        cast=cast,
        dtype=dtype_name(dtype) if dtype else None,
        updates=merger.changes(name),
    )


def _header_of(module: nn.Module) -> dict[str, str]:
    return {str(key): str(value) for key, value in getattr(module, "gradloom_export_metadata", {}).items()}


def _side_of(name: str, sides: dict[str, nn.Module]) -> str | None:
    return next((side for side in sides if name.startswith(f"{side}.")), None)


def _merged_recipe(merger: Merger, tensors: list[_ModelTensor], source: Source | None) -> Recipe:
    """Returns the recipe of the full model, as yet without conversions.

    Tied names are written once, but an adapter on only one of them makes their merged values differ. So names are
    grouped by their value: by the tensor that they start from, and the changes that are merged into it.
    """
    merger.check()
    model = merger.base
    first_name = {name: tensor.names[0] for tensor in tensors for name in tensor.names}
    by_value: dict[str, dict[str, RecipeTensor]] = {}
    for tensor in tensors:
        for name in filter(merger.plain_name, tensor.names):
            output = _output(merger, tensor, name, source)
            changes = [[first_name.get(str(field), field) for field in change.values()] for change in output["updates"]]
            by_value.setdefault(json.dumps([first_name[name], changes]), {})[output["name"]] = output
    trained = {name for tensor in tensors if tensor.trained for name in tensor.names}
    outputs = [group[name] for group in by_value.values() for name in _names_to_write(model, group, source, trained)]
    value_of = {name: value for value, group in by_value.items() for name in group}
    ties = (getattr(model, "all_tied_weights_keys", None) or {}).items()
    untied = any(value_of[one] != value_of[other] for one, other in ties if one in value_of and other in value_of)
    carried = source.carried if source else {}
    return Recipe(
        outputs=outputs,
        conversions=[],
        carried={name: (list(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in carried.items()},
        documents=model_documents(model, source, untied=untied),
        metadata={},
    )


def _names_to_write(model: Any, names: dict[str, RecipeTensor], source: Source | None, trained: set[str]) -> list[str]:
    """Returns which of the names of one value the files get: the source's, and those that loading can't restore."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return list(names)[:1]
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    stored = source.dtypes.keys() if source and source.keeps_names else frozenset()
    # from_pretrained restores only the ties that the model declares, and would leave other names random.
    restored = {name for name in names if tied.get(name) in names}
    restored |= {tied[name] for name in restored if name in stored}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    restored |= {name for name in names if name in ignored and names[name]["source"] not in trained}
    return [name for name in names if name in stored or name not in restored]


def conversions(model: Any, shapes: Shapes, source: Source | None) -> list[Conversion]:
    """Returns the conversions from tensors of these shapes to the source's files, or else to `save_pretrained`'s."""
    if not is_pretrained(model):
        return []
    rules = source.rules if source and source.rules is not None else naming.saving_rules(model, as_loaded=not source)
    renamed = source.renamed if source else {}
    result = [Conversion(inputs=[name], steps=[], outputs={renamed[name]: 0}) for name in shapes if name in renamed]
    rest = {name: shape for name, shape in shapes.items() if name not in renamed}
    try:
        if rules and rest:
            result += naming.record_saving(model, rules, rest, source.shapes if source else {})
    except NotImplementedError as error:
        _log.warning(
            "Exports keep the tensor names that the model has in memory, which only transformers reads, because "
            "transformers' conversion of %s can't be undone in parts: %s.",
            type(model).__name__,
            error,
        )
        return []
    # A tensor that keeps its name and its layout needs no conversion.
    return [
        conversion
        for conversion in result
        if conversion["steps"] or list(conversion["outputs"]) != conversion["inputs"]
    ]


def _adapter_recipe(model: nn.Module, merger: Merger, tensors: list[_ModelTensor], source: Source | None) -> Recipe:
    casts = {name: tensor.cast for tensor in tensors for name in tensor.names}
    documents = adapter_documents(merger.base)
    resized = source is not None and len(set(vocabulary_sizes(merger.base, source.config))) > 1
    outputs = []
    for adapter in adapters_of(model, list(casts), resized):
        file = adapter.folder + ADAPTER_FILE
        documents[adapter.folder + ADAPTER_CONFIG] = adapter.config
        for name, held in adapter.sources.items():
            outputs.append(RecipeTensor(name=name, source=held, file=file, cast=casts[held], dtype=None, updates=[]))
    saved = {output["source"] for output in outputs}
    for tensor in tensors:
        if tensor.trained and not saved.intersection(tensor.names):
            raise UsageError(
                f"{tensor.names[0]} is trained but is no part of the adapter, which would lose it. Export the model "
                "merged, or list its module in the adapter's modules_to_save."
            )
    return Recipe(outputs=outputs, conversions=[], carried={}, documents=documents, metadata={})
