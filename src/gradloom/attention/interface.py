"""Making a transformers decoder use gradloom's attention for one call.

We register a mask function and an attention function with transformers, under one name.

1. For the call, the decoder gets a copy of its config with that name as its attention implementation. So it asks our
   mask function for its masks, and gets a `DocumentMask` for each.
2. The decoder hands that to each layer as it would a mask. So each layer gets its own window, also when it is
   recomputed in backward.
3. For as long as a `DocumentMask` is alive, the layers' configs have that name too, so they call our attention
   function.

In any other call, both functions fall back to the model's own implementation.
"""

import copy
import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.function import LOCAL, Route
from gradloom.core import compiler_compat, transformers_compat
from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden
from gradloom.core.transformers_compat import ATTENTION_ATTRIBUTE

IMPLEMENTATIONS = ("sdpa", "eager")
"""The attention implementations of transformers that ours can replace."""
CACHES = ("cache", "past_key_values", "cache_params")
_PREFIX = "gradloom_"
_DEFERRED = "gradloom-deferred"

MaskMaker = Callable[[dict[str, Any]], Any]
"""Takes the keyword arguments with which transformers calls a mask function, and returns the mask."""
_maker: ContextVar[MaskMaker | None] = ContextVar("mask_maker", default=None)
_live_masks: Counter[int] = Counter()
"""How many live masks need each config, by its id, to name our attention."""
_released: list[Any] = []
"""The config of each mask that has died, and is still counted."""


class DocumentMask:
    """What attention layers get in place of a dense mask."""

    ndim = 4  # This keeps transformers from taking it for a 2-d padding mask.

    def __init__(self, documents: Documents, window: int, route: Route) -> None:
        self.documents = documents
        self.window = window
        self.route = route

    def __getitem__(self, index: Any) -> "DocumentMask":
        """Gemma 4 slices its masks to the queries whose logits are wanted, which in training are all."""
        if not (isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index)):
            raise TypeError("gradloom's attention has no dense mask to index.")
        return self


class DeferredMask:
    """What a multimodal model gets for each mask that it builds for its decoder, under `deferring_masks`."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request


def implementation_of(config: Any) -> str:
    """Return the model's own attention implementation, even while ours replaces it."""
    return str(transformers_compat.attention_implementation(config)).removeprefix(_PREFIX)


def named_arguments(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(decoder).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs


def tokens_given(arguments: dict[str, Any]) -> Tensor | None:
    return next((x for x in map(arguments.get, ("inputs_embeds", "input_ids")) if isinstance(x, Tensor)), None)


def has_cache(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in CACHES)


def no_padding(like: Any) -> Tensor:
    """Return an all-ones mask. Given no mask, transformers would synchronize to look for documents and padding."""
    return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)


@contextmanager
def masks_from(decoder: Any, maker: MaskMaker) -> Iterator[None]:
    """Inside this context, `maker` makes the decoder's masks."""
    _register()
    config = copy.copy(decoder.config)
    setattr(config, ATTENTION_ATTRIBUTE, _PREFIX + implementation_of(config))
    token = _maker.set(maker)
    try:
        with overridden(decoder, "config", config):
            yield
    finally:
        _maker.reset(token)


def without_masks(config: Any) -> AbstractContextManager[None]:
    """Return a context in which transformers builds no mask for this config, as it doesn't know the implementation."""
    return overridden(config, ATTENTION_ATTRIBUTE, "gradloom")


def deferring_masks(config: Any) -> AbstractContextManager[None]:
    """Return a context in which transformers gives a `DeferredMask` for each mask of this config."""
    _register()
    return overridden(config, ATTENTION_ATTRIBUTE, _DEFERRED)


def built(masks: Any) -> Any:
    """Return a decoder's `attention_mask` with the dense masks that transformers would have built for deferred ones."""
    if isinstance(masks, Mapping):
        return {kind: built(mask) for kind, mask in masks.items()}
    return own_mask(masks.request) if isinstance(masks, DeferredMask) else masks


def document_masks(decoder: nn.Module, documents: Documents, route: Route = LOCAL) -> MaskMaker:
    """Return a maker of `DocumentMask`s. It raises for any mask but a causal one, with a window or with chunks."""

    def make(request: dict[str, Any]) -> DocumentMask:
        if chunk := chunk_of(request):
            return document_mask(decoder, documents.chunked(chunk), 0, route)
        if (window := window_of(request)) is None:
            raise UsageError(
                f"{type(decoder).__name__} asks for a mask that isn't causal, so its sequences can't be "
                "packed or sharded. Put one document in each sequence, and use cp=1."
            )
        return document_mask(decoder, documents, window, route)

    return make


def document_mask(decoder: nn.Module, documents: Documents, window: int, route: Route) -> DocumentMask:
    """Return a mask, and have the decoder's layers call our attention function for as long as it lives."""
    if documents.sees_next is not None and window not in documents.image_windows:
        documents = replace(documents, sees_next=None)
    mask = DocumentMask(documents, window, route)
    layer_configs = (vars(module).get("config") for module in decoder.modules() if module is not decoder)
    configs = (getattr(config, "whole_config", config) for config in layer_configs)  # Tensor parallelism wraps some.
    distinct = {id(config): config for config in configs if ATTENTION_ATTRIBUTE in getattr(config, "__dict__", ())}
    _register()
    for config in distinct.values():
        _live_masks[id(config)] += 1
        setattr(config, ATTENTION_ATTRIBUTE, _PREFIX + implementation_of(config))
        weakref.finalize(mask, _release, config)
    return mask


def _release(config: Any) -> None:
    """Give a config its own implementation back when the last mask that needed ours has died."""
    _released.append(config)
    # The collector may free a mask while the compiler traces a later call, which must keep seeing the same config.
    while _released and not compiler_compat.is_tracing():
        config = _released.pop()
        _live_masks[id(config)] -= 1
        if not _live_masks[id(config)]:
            del _live_masks[id(config)]
            setattr(config, ATTENTION_ATTRIBUTE, implementation_of(config))


def window_of(request: dict[str, Any]) -> int | None:
    """Return 0 for a causal mask, the window's size for a causal sliding mask, and None for any other mask."""
    parts = transformers_compat.mask_function_names(request["mask_function"])
    if parts == {"causal_mask_function"}:
        return 0
    return request.get("local_size") if parts == {"causal_mask_function", "sliding_window_overlay"} else None


def chunk_of(request: dict[str, Any]) -> int:
    """Return the size of the chunks within which a causal mask keeps attention, or 0 if it has none."""
    parts = transformers_compat.mask_function_names(request["mask_function"])
    return request.get("local_size", 0) if parts == {"causal_mask_function", "chunked_overlay"} else 0


def own_mask(request: dict[str, Any], documents: Documents | None = None) -> Any:
    """Return the dense mask that transformers would build, if any. With `documents`, it also keeps those apart."""
    from transformers import masking_utils as masks

    if documents is not None:
        apart = masks.and_masks(request["mask_function"], masks.packed_sequence_mask_function(documents.ids))
        request = request | {"mask_function": apart, "allow_is_causal_skip": False}
    return masks.ALL_MASK_ATTENTION_FUNCTIONS[implementation_of(request["config"])](**request)


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionMaskInterface.register(_DEFERRED, lambda **request: DeferredMask(request))
    for name in IMPLEMENTATIONS:
        AttentionMaskInterface.register(_PREFIX + name, lambda **request: (_maker.get() or own_mask)(request))
        AttentionInterface.register(_PREFIX + name, partial(_attention, name))


def _attention(
    own: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Run a layer's attention. `own` names the model's own implementation."""
    mask = attention_mask
    if not isinstance(mask, DocumentMask):
        return _own_attention(own, module)(module, query, key, value, mask, **options)
    if options.get("position_bias") is not None or query.shape[2] != key.shape[2]:
        raise UsageError(f"{type(module).__name__} has a bias on its scores, or other keys than its queries' tokens.")
    device = query.device.type
    scale = options.get("scaling")
    softcap = options.get("softcap") if own == "eager" else None  # transformers' sdpa ignores the cap.
    autocasts = not query.is_meta and torch.is_autocast_enabled(device) and value.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocasts else value.dtype
    scoring = ScoreOptions(
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        window=mask.window,
        softcap=softcap or 0.0,
        dropout=options.get("dropout") or 0.0,
    )
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
    return mask.route.attend(q, k, v, options.get("s_aux"), mask.documents, scoring), None


def _own_attention(name: str, module: nn.Module) -> Callable[..., Any]:
    if name != "eager":
        return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[name]
    # Each model's file defines its own eager attention.
    namespaces = (vars(sys.modules[cls.__module__]) for cls in type(module).__mro__)
    return next(names["eager_attention_forward"] for names in namespaces if "eager_attention_forward" in names)
