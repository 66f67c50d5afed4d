"""Putting our attention into a transformers decoder for one call.

We register a mask function and an attention function with transformers. For the call, the decoder's config names the
first, which answers each request for a mask with a `DocumentMask`. The model hands that to each layer as it would a
mask, so it arrives with the layer's own window, and in any recomputation too. The layers' configs name the second for
as long as such a mask lives. Given anything else, both do what the model's own implementation does.
"""

import copy
import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.documents import Documents, Scores
from gradloom.attention.function import LOCAL, Route
from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden

IMPLEMENTATIONS = ("sdpa", "eager")
"""Those that we stand in for."""
CACHES = ("cache", "past_key_values", "cache_params")
_PREFIX, _FIELD = "gradloom_", "_attn_implementation_internal"

MaskMaker = Callable[[dict[str, Any]], Any]
"""From the arguments of a mask function of transformers' to its result."""
_maker: ContextVar[MaskMaker | None] = ContextVar("mask_maker", default=None)
_live_masks: Counter[int] = Counter()


class DocumentMask:
    ndim = 4  # So that transformers never takes it for a mask of padding.

    def __init__(self, documents: Documents, window: int, route: Route) -> None:
        self.documents, self.window, self.route = documents, window, route


def implementation_of(config: Any) -> str:
    return str(config._attn_implementation).removeprefix(_PREFIX)


def named_arguments(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(decoder).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs


def tokens_given(arguments: dict[str, Any]) -> Tensor | None:
    return next((x for x in map(arguments.get, ("inputs_embeds", "input_ids")) if isinstance(x, Tensor)), None)


def has_cache(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in CACHES)


def no_padding(like: Tensor) -> Tensor:
    """A mask to give a decoder that has none, or transformers would search the device for documents and padding."""
    return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)


@contextmanager
def masks_from(decoder: Any, maker: MaskMaker) -> Iterator[None]:
    """Within it, `maker` makes the decoder's masks."""
    _register()
    twin = copy.copy(decoder.config)
    setattr(twin, _FIELD, _PREFIX + implementation_of(twin))
    token = _maker.set(maker)
    try:
        with overridden(decoder, "config", twin):
            yield
    finally:
        _maker.reset(token)


def without_masks(config: Any) -> AbstractContextManager[None]:
    """A context in which transformers builds no mask for this config, since it doesn't know the implementation."""
    return overridden(config, _FIELD, "gradloom")


def document_masks(decoder: nn.Module, documents: Documents, route: Route = LOCAL) -> MaskMaker:
    """A maker that raises if the model wants more than a causal mask with a window."""

    def make(request: dict[str, Any]) -> DocumentMask:
        if (window := window_of(request)) is None:
            raise UsageError(
                f"{type(decoder).__name__} asks for a mask that isn't causal or has chunks, as for images, so its "
                "rows can't be packed or cut. Put one document in each row, and use cp=1."
            )
        mask = DocumentMask(documents, window, route)
        held = (vars(module).get("config") for module in decoder.modules() if module is not decoder)
        configs = (getattr(config, "whole_config", config) for config in held)  # Tensor parallelism wraps some.
        for config in {id(config): config for config in configs if _FIELD in getattr(config, "__dict__", ())}.values():
            _live_masks[id(config)] += 1
            setattr(config, _FIELD, _PREFIX + implementation_of(config))
            weakref.finalize(mask, _release, config)
        return mask

    return make


def _release(config: Any) -> None:
    _live_masks[id(config)] -= 1
    if not _live_masks[id(config)]:
        del _live_masks[id(config)]
        setattr(config, _FIELD, implementation_of(config))


def window_of(request: dict[str, Any]) -> int | None:
    """0 for a causal mask, the size of a causal window, and None for any other mask."""
    parts = _parts(request["mask_function"])
    if parts == {"causal_mask_function"}:
        return 0
    return request.get("local_size") if parts == {"causal_mask_function", "sliding_window_overlay"} else None


def _parts(function: Any) -> set[str]:
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if name != "and_masks":
        return {name}
    return {part for inner in function.__closure__[0].cell_contents for part in _parts(inner)}


def own_mask(request: dict[str, Any], documents: Documents | None = None) -> Any:
    """The dense mask that transformers would build, if any, and with `documents` kept apart."""
    from transformers import masking_utils as masks

    if documents is not None:
        apart = masks.and_masks(request["mask_function"], masks.packed_sequence_mask_function(documents.ids))
        request = request | {"mask_function": apart, "allow_is_causal_skip": False}
    return masks.ALL_MASK_ATTENTION_FUNCTIONS[implementation_of(request["config"])](**request)


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for name in IMPLEMENTATIONS:
        AttentionMaskInterface.register(_PREFIX + name, lambda **request: (_maker.get() or own_mask)(request))
        AttentionInterface.register(_PREFIX + name, partial(_attention, name))


def _attention(
    own: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    mask = attention_mask
    if not isinstance(mask, DocumentMask):
        return _own_attention(own, module)(module, query, key, value, mask, **options)
    if options.get("position_bias") is not None or query.shape[2] != key.shape[2]:
        raise UsageError(f"{type(module).__name__} has a bias on its scores, or other keys than its queries' tokens.")
    device, scale = query.device.type, options.get("scaling")
    mixed = not query.is_meta and torch.is_autocast_enabled(device) and value.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if mixed else value.dtype
    how = Scores(
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        window=mask.window,
        softcap=(own == "eager" and options.get("softcap")) or 0.0,  # transformers' sdpa has none.
        dropout=options.get("dropout") or 0.0,
    )
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
    return mask.route.attend(q, k, v, options.get("s_aux"), mask.documents, how), None


def _own_attention(name: str, module: nn.Module) -> Callable[..., Any]:
    if name != "eager":
        return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[name]
    homes = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(home["eager_attention_forward"] for home in homes if "eager_attention_forward" in home)
