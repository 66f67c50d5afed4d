"""How a model's stored tensors become the files of a Hugging Face folder.

A recipe is plain JSON, worked out from the live model and kept in each checkpoint, so that `gradloom export` writes
the same folder as `engine.export` without building the model.

A submodule with the attribute `gradloom_export_file` has its tensors written to that file, beside the model's, with
`gradloom_export_metadata` in the header.
"""

import json
from typing import Any, TypedDict

import torch
from torch import nn

from gradloom.checkpoint import adapters
from gradloom.core.entry import ModelState
from gradloom.core.errors import UsageError

ADAPTER_FILE = "adapter_model.safetensors"


class Output(TypedDict):
    """One tensor of the folder."""

    name: str
    source: str
    file: str | None
    """None for the model's own files."""
    cast: bool
    """Whether an export's `dtype` applies to it."""
    updates: list[adapters.Update]


class Recipe(TypedDict):
    outputs: list[Output]
    documents: dict[str, Any]
    """JSON files by name."""
    metadata: dict[str, dict[str, str]]
    """Header entries, by side file."""


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise UsageError(f"tokenizer must be a tokenizer with save_pretrained(), not a {type(tokenizer).__name__}.")


def recipes(state: ModelState) -> dict[str, Recipe | str]:
    """Each kind of export's recipe, or the reason that there is none, which must not stop a checkpoint."""
    found: dict[str, Recipe | str] = {}
    for kind in ("merged", "adapter"):
        try:
            found[kind] = recipe(state, kind)
        except Exception as error:
            found[kind] = str(error) if isinstance(error, UsageError) else f"The model can't be exported: {error!r}."
    return found


def recipe(state: ModelState, kind: str) -> Recipe:
    model = state.model
    if kind == "adapter" and not adapters.present(model):
        raise UsageError("The model has no peft adapter, so there is none to export. Export it whole.")
    sides: dict[str, Any] = {name: module for name, module in model.named_modules() if _has_own_file(module)}
    metadata = {m.gradloom_export_file: _header_of(m) for m in sides.values()}
    tensors = [(e.spec.names, e.param.dtype == state.dtype and e.master.is_floating_point()) for e in state.entries]
    tensors += [((name,), False) for name in state.buffers]
    main, aside = [], []
    for names, cast in tensors:
        if outside := tuple(name for name in names if not _side_of(name, sides)):
            main.append((outside, cast))
        else:
            aside.append((names[:1], cast))
    outputs, documents = _adapter(state, main) if kind == "adapter" else _whole(model, main)
    if aside:
        merger = adapters.Merger(model)
        for (name,), cast in aside:
            side = _side_of(name, sides)
            if side and (plain := merger.plain_name(name)):
                short = plain.removeprefix(merger.plain_prefix(side))
                file = str(sides[side].gradloom_export_file)
                outputs.append(Output(name=short, source=name, file=file, cast=cast, updates=merger.updates(name)))
    return Recipe(outputs=outputs, documents=documents, metadata=metadata)


def _has_own_file(module: nn.Module) -> bool:
    # hasattr would be answered by the module that a wrapper forwards to.
    return "gradloom_export_file" in vars(module) or hasattr(type(module), "gradloom_export_file")


def _header_of(module: nn.Module) -> dict[str, str]:
    return {str(key): str(value) for key, value in getattr(module, "gradloom_export_metadata", {}).items()}


def _side_of(name: str, sides: dict[str, nn.Module]) -> str | None:
    return next((side for side in sides if name.startswith(f"{side}.")), None)


def _whole(model: nn.Module, tensors: list[tuple[tuple[str, ...], bool]]) -> tuple[list[Output], dict[str, Any]]:
    merger = adapters.Merger(model)
    merger.check()
    documents = _documents(merger.base)
    tied = getattr(merger.base, "all_tied_weights_keys", None) or {}
    outputs = []
    for sources, cast in tensors:
        names = {plain: source for source in sources if (plain := merger.plain_name(source))}
        # A merged adapter makes a name differ from those that it was tied to.
        alike = [name for name, source in names.items() if not merger.updates(source)]
        # from_pretrained restores only the ties that the model declares, and would leave other names random.
        dropped = [name for name in alike if tied.get(name) in alike] if documents else alike[1:]
        for name, source in names.items():
            if name not in dropped:
                outputs.append(Output(name=name, source=source, file=None, cast=cast, updates=merger.updates(source)))
    written = {output["name"] for output in outputs}
    if documents and getattr(merger.base.config, "tie_word_embeddings", False) and written >= tied.keys() and tied:
        documents["config.json"]["tie_word_embeddings"] = False
    return outputs, documents


def _documents(model: Any) -> dict[str, Any]:
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    documents = {"config.json": json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}}
    if generation := getattr(model, "generation_config", None):
        documents["generation_config.json"] = json.loads(generation.to_json_string())
    return documents


def _adapter(state: ModelState, tensors: list[tuple[tuple[str, ...], bool]]) -> tuple[list[Output], dict[str, Any]]:
    casts = {name: cast for names, cast in tensors for name in names}
    sources, config = adapters.adapter_of(state.model, {name: torch.empty(0, device="meta") for name in casts})
    saved = set(sources.values())
    for entry in state.entries:
        if entry.trainable and not saved.intersection(entry.spec.names) and casts.keys() & set(entry.spec.names):
            raise UsageError(
                f"{entry.spec.name} is trained but is no part of the adapter, which would lose it. Export the model "
                "merged, or list its module in the adapter's modules_to_save."
            )
    outputs = [Output(name=n, source=s, file=ADAPTER_FILE, cast=casts[s], updates=[]) for n, s in sources.items()]
    return outputs, {"adapter_config.json": config}
