"""What a batch with images needs, so that each document gets the result that it would get alone.

A multimodal model does two things for a full sequence before it calls its decoder. Some give each token a position on
several axes (M-RoPE), and some build masks in which an image's tokens all see each other. Here the positions come from
the model's own function, document by document, and the masks are read from the model's own requests.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradloom.attention import interface
from gradloom.attention.documents import Documents, document_starts
from gradloom.core import transformers_compat
from gradloom.core.errors import UsageError
from gradloom.core.trees import tensors_in
from gradloom.expert_parallel.balancing import GIVEN_MASK
from gradloom.loss.batch import Tokens
from gradloom.model import families
from gradloom.model.layers import find_decoder
from gradloom.model.tokenwise import EMBEDDINGS
from gradloom.skipping.host import all_on_host

_IMAGE_MASKS = {"causal_mask_function", "sliding_window_overlay", "blockwise_overlay", "token_type_ids_mask_function"}


def image_arguments(lm: Any, tokens: Tokens) -> dict[str, Tensor] | None:
    """Return the arguments that the model gets in place of the batch's own.

    The result is None unless the batch has images, no other media, and a model whose positions can be worked out.
    """
    decoder = find_decoder(lm)
    mask = tokens.inputs.get("attention_mask")
    if families.PIXELS not in tokens.inputs or decoder is None or decoder.config is lm.config:
        return None
    media = [key for key, value in tokens.inputs.items() if any(x.is_floating_point() for x in tensors_in(value))]
    if (mask is not None and mask.ndim != 2) or not set(media) <= {*families.IMAGE_INPUTS, "attention_mask"}:
        return None
    if tokens.input_ids.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UsageError("A CUDA graph can't replay a batch with images, since the host must see where they are.")
    # Given no mask, transformers would look for documents itself, and change the masks that are read here.
    arguments = {"attention_mask": torch.ones_like(tokens.input_ids)} if mask is None else {}
    owners = (module for module in (lm, *lm.children()) if hasattr(type(module), families.ROPE_INDEX))
    if (owner := next(owners, None)) is None:
        return None if families.has_position_axes(decoder.config) else arguments
    positions = _positions_by_document(owner, tokens)
    return None if positions is None else arguments | {"position_ids": positions}


def _positions_by_document(owner: nn.Module, tokens: Tokens) -> Tensor | None:
    """Return [axes, batch, sequence] positions, or None if the batch lacks something that the model needs for them.

    The model's own function gets the documents on the host, as the sequences of a padded batch.
    """
    function = getattr(owner, families.ROPE_INDEX)
    parameters = inspect.signature(function).parameters
    inputs = tokens.inputs | {"input_ids": tokens.input_ids}
    inputs["attention_mask"] = getattr(inputs.get("attention_mask"), GIVEN_MASK, None)  # The host has that one.
    required = {name for name, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}
    if not required <= inputs.keys():
        return None
    names = [name for name in (*parameters, "attention_mask", "position_ids") if isinstance(inputs.get(name), Tensor)]
    host = all_on_host({name: inputs[name] for name in names}, read_device=True)
    if host is None:
        return None

    # 1. Find each real token's document, and its index there.
    shape = tokens.input_ids.shape
    mask = host.pop("attention_mask", None)
    given = host.pop("position_ids", None)
    real = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None or not mask.any() else mask != 0
    counted = torch.arange(shape[1], device="cpu")[None] if given is None else given
    starts = document_starts(counted, mask, shape)
    _, lengths = starts.flatten().cumsum(0)[real.flatten()].unique_consecutive(return_counts=True)
    index = torch.arange(int(lengths.max()), device="cpu").expand(len(lengths), -1)
    is_token = index < lengths[:, None]

    # 2. Call the function, and put its result back in the batch's shape.
    def by_document(x: Tensor) -> Tensor:
        return x.new_zeros(is_token.shape).masked_scatter_(is_token, x[real])

    per_token = {name: by_document(x) for name, x in host.items() if name.endswith("_ids")}
    own = function(**host | per_token, attention_mask=is_token.long())[0][:, is_token]
    if given is not None:  # Positions that start late or skip ahead move all axes alike.
        own = own + (given.expand(shape)[real] - index[is_token])
    positions = own.new_zeros(len(own), *shape)
    positions[:, real] = own
    return positions.to(tokens.input_ids.device, non_blocking=True)


class ImageMasks(NamedTuple):
    """The masks that a multimodal model has asked for, and that let some tokens see later ones."""

    requests: dict[int, dict[str, Any]]
    """By the size of their window, which is 0 for none."""
    sees_next: Tensor | None
    """As in `Documents`."""


def read_masks(masks: Any, documents: Documents, padding: Tensor | None) -> ImageMasks | None:
    """Describe what a model has given its decoder under `interface.deferring_masks`.

    The result is None if a mask is more than causal with attention in both directions inside each image.
    """
    requests: dict[int, dict[str, Any]] = {}
    causal_windows = set()
    sees_next = None
    real = torch.ones_like(documents.ids, dtype=torch.bool) if padding is None else padding != 0
    for mask in masks.values() if isinstance(masks, Mapping) else [masks]:
        if not isinstance(mask, interface.DeferredMask):
            if mask is not None and getattr(mask, "shape", None) != real.shape:
                return None
            continue
        if (window := interface.window_of(mask.request)) is not None or interface.chunk_of(mask.request):
            causal_windows.add(window)
            continue
        function = mask.request["mask_function"]
        names, window = transformers_compat.mask_function_parts(function)
        flags = _sees_next(function, window, documents.ids, real) if names <= _IMAGE_MASKS else None
        if flags is None or (sees_next is not None and not torch.equal(flags, sees_next)):
            return None
        sees_next = flags
        requests[window] = mask.request
    return None if causal_windows & requests.keys() else ImageMasks(requests, sees_next)


def _sees_next(function: Any, window: int, document_ids: Tensor, real: Tensor) -> Tensor | None:
    """Return `Documents.sees_next` for a mask function, or None if that doesn't describe it. This synchronizes.

    The description is checked against the function at the first and the last token of each image.
    """
    rows, length = real.shape
    row = torch.arange(rows, device=real.device)[:, None]
    keys = torch.arange(length, device=real.device)[None]
    head = keys.new_zeros(())
    together = (document_ids.diff() == 0) & real[:, 1:] & real[:, :-1]
    sees_next = F.pad(function(row, head, keys[:, :-1], keys[:, 1:]) & together, (0, 1))
    sees_back = F.pad(sees_next[:, :-1], (1, 0))
    images = (~sees_back).cumsum(1)

    at_row, query = (index[:, None] for index in (sees_next != sees_back).nonzero(as_tuple=True))
    in_image = images[at_row, keys] == images[at_row, query]
    expected = torch.where(keys <= query, query - keys < (window or length), in_image)
    matters = (document_ids[at_row, keys] == document_ids[at_row, query]) & real[at_row, keys]
    if ((function(at_row, head, query, keys) != expected) & matters).any():
        return None
    return sees_next.to("cpu", torch.uint8)


def unknown_input(decoder: nn.Module, arguments: Mapping[str, Any]) -> str | None:
    """Name a tensor that the decoder reads, and through which one document's images might reach another document."""
    known = {"input_ids", "attention_mask", "position_ids", *EMBEDDINGS, *families.FEATURES}
    named = inspect.signature(type(decoder).forward).parameters
    return next((name for name in named if name not in known and tensors_in(arguments.get(name))), None)
