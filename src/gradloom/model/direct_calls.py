"""Direct calls of a decoder whose layers have a state, as Trainer and TRL make them.

Given `position_ids` that restart and no mask, transformers keeps the documents apart in attention, but lets a state
run on from each into the next. Here the same documents hold for all layers.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention import interface
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.model import tokenwise
from gradloom.model.layers import language_model
from gradloom.model.mixing import behaviour_of, changed_attention, sequence_layers
from gradloom.model.patches import Patches, around
from gradloom.model.running import patch_layers, running
from gradloom.model.sequences import current


def follow_documents(model: nn.Module, decoder: Any, fast: FastPaths, patches: Patches) -> bool:
    """Patch a decoder's layers with a state and its forward, and return whether it has any."""
    if not (layers := sequence_layers(decoder)):
        return False
    patch_layers(model, layers, patches)

    def forward(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or ((call := current()) is not None and call.decoder is decoder):
            return inner(*args, **kwargs)
        return _call(decoder, fast, inner, interface.named_arguments(decoder, args, kwargs))

    patches.forward(decoder, around(decoder.forward, forward))
    takes_positions = "position_ids" in inspect.signature(type(decoder).forward).parameters
    if not (takes_positions or behaviour_of(decoder).reads_positions):
        _pass_positions_on(model, decoder, patches)
    return True


def _pass_positions_on(model: nn.Module, decoder: nn.Module, patches: Patches) -> None:
    """A model without attention, such as Mamba, takes `position_ids` and doesn't give them to its decoder."""
    given: list[Tensor | None] = []  # For each running call of a model around the decoder.

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.append(kwargs.get("position_ids"))

    def leave(*_: Any) -> None:
        del given[-1:]

    def pass_on(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tokens = interface.tokens_given(interface.named_arguments(decoder, args, kwargs))
        positions = given[-1] if given and "position_ids" not in kwargs else None
        if positions is None or tokens is None or positions.shape[-1] != tokens.shape[1]:
            return None
        return args, kwargs | {"position_ids": positions}

    # peft calls its model's `forward` directly, so that one's hooks don't always run.
    for module in dict.fromkeys((model, language_model(model))):
        if module is not decoder:
            patches.before(module, enter, with_kwargs=True)
            patches.after(module, leave, always_call=True)
    patches.before(decoder, pass_on, with_kwargs=True)


def _call(decoder: Any, fast: FastPaths, inner: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    mixing = behaviour_of(decoder)
    tokens = interface.tokens_given(arguments)
    mask = arguments.get("attention_mask")
    has_cache = tokenwise.wants_cache(decoder, arguments) or tokenwise.caches_by_default(decoder, arguments)
    is_prepared = tokens is None or (mask is not None and getattr(mask, "shape", None) != tokens.shape[:2])
    if tokens is None or has_cache or is_prepared or tokenwise.has_own_bounds(decoder, arguments):
        with running(decoder, mixing.layers, None):
            return inner(**arguments)

    documents = tokenwise.read_documents(decoder, arguments, tokens).knowing(flash4=fast.attention_kernel)
    is_packed = documents.known.packed
    is_eager = interface.implementation_of(decoder.config) == "eager"
    wants_weights = arguments.get("output_attentions", decoder.config.output_attentions)
    changed = changed_attention(decoder, mixing.classes, weights=False)
    if is_packed and (reason := why_not_packed(decoder, changed, bool(wants_weights))):
        raise UsageError(
            f"position_ids restart within a sequence, but {type(decoder).__name__} can't keep its documents apart: "
            f"{reason}. Put one document in each sequence."
        )
    wants_ours = is_packed or (bool(mixing.layers.indexers) and not is_eager)
    uses_ours = wants_ours and not (changed or wants_weights) and (documents.real is None or mixing.same_at_padding)
    with ExitStack() as stack:
        stack.enter_context(running(decoder, mixing.layers, documents, fast=fast, own_attention=not uses_ours))
        if uses_ours:
            stack.enter_context(interface.masks_from(decoder, interface.document_masks(decoder, documents)))
            arguments["attention_mask"] = interface.no_padding(tokens) if mask is None else mask
        return inner(**arguments)


def why_not_packed(decoder: Any, changed: str | None, wants_weights: bool) -> str | None:
    """Return why this call of a decoder with such layers can't be packed. `changed` is from `changed_attention`."""
    if changed:
        return f"{changed} was changed, and may no longer reset its state at a document's start"
    if behaviour_of(decoder).layers.per_document and (kind := tokenwise.first_keeping_class(decoder)):
        return f"some layers would run on each document, and {kind.__name__} may keep only the last one's result"
    if wants_weights and behaviour_of(decoder).layers.need_our_attention:
        return "output_attentions needs its own attention"
    return None
