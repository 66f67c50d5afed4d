"""Whether a decoder may get its tokens in another arrangement, as context parallelism and `unpad` give them.

The probe in `mixing.py` answers that for the model's own code. This file looks for what a user has added since.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.documents import Documents
from gradloom.attention.interface import CACHES, has_cache, implementation_of
from gradloom.core import torch_compat, transformers_compat
from gradloom.core.errors import UsageError
from gradloom.model.adapters import is_tokenwise_adapter
from gradloom.model.families import FEATURES
from gradloom.model.layers import dropout_rates
from gradloom.model.mixing import NOISE_WORDS, behaviour_of, not_causal
from gradloom.model.patches import foreign_forward, foreign_hooks, is_custom, is_marked
from gradloom.model.sequences import BOUNDS_ARGUMENTS

_TOKENWISE = (nn.Module, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential)
EMBEDDINGS = ("inputs_embeds", "per_layer_inputs", "ple_input_ids")
"""What a multimodal model has for each token, and gives its decoder in place of `input_ids`."""
# The arguments that a decoder reads token by token, and those that it ignores unless it has flash attention.
_PLAIN_ARGUMENTS = frozenset(
    """input_ids inputs_embeds attention_mask position_ids use_cache return_dict output_hidden_states
    output_router_logits output_attentions num_items_in_batch shift_labels logits_to_keep
    seq_idx cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k""".split()  # noqa: SIM905
)


class NoCache:
    """In place of the cache that a call would have made by default. With None, the next call would lose its context."""


def refuse_no_cache(arguments: Mapping[str, Any]) -> None:
    if any(isinstance(arguments.get(name), NoCache) for name in CACHES):
        raise UsageError(
            "The earlier call made no key-value cache, since cp, unpad or share_prefixes rearranged its tokens. Give "
            "that call use_cache=True."
        )


def wants_cache(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    """Return whether the call has a key-value cache, or asks for one."""
    return has_cache(arguments) or (bool(arguments.get("use_cache")) and not _checkpoints(decoder))


def caches_by_default(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    by_default = arguments.get("use_cache") is None and getattr(decoder.config, "use_cache", False)
    return by_default and not _checkpoints(decoder)


def _checkpoints(decoder: Any) -> bool:
    """Return whether transformers checkpoints the blocks, in which case it makes no cache."""
    return decoder.training and transformers_compat.checkpoints_blocks(decoder)


def own_document_starts(decoder: Any, arguments: Mapping[str, Any], positions: Tensor | None) -> Tensor | None:
    """Mark the documents' first tokens by transformers' own rule, or return None if each sequence is one document.

    `positions` are the call's `position_ids`, on any device.
    """
    if positions is None or arguments.get("attention_mask") is not None or caches_by_default(decoder, arguments):
        return None
    # Three rows of positions are an image's time, height and width. A fourth, before them, is the text's.
    if not (len(positions) == 4 if positions.ndim == 3 else behaviour_of(decoder).finds_documents):
        return None
    positions = positions[0] if positions.ndim == 3 else positions
    return positions.diff(prepend=positions[:, :1]) != 1


def read_documents(decoder: Any, arguments: Mapping[str, Any], tokens: Tensor) -> Documents:
    """Find the documents of a call that doesn't come from one of our losses, by transformers' own rule."""
    if (mask := arguments.get("attention_mask")) is not None:
        can_read = not (mask.is_cuda and torch.cuda.is_current_stream_capturing())
        return Documents.one_per_sequence(tokens, None if can_read and mask.all() else mask != 0)
    starts = own_document_starts(decoder, arguments, arguments.get("position_ids"))
    return Documents.one_per_sequence(tokens) if starts is None else Documents.packed(starts.expand(tokens.shape[:2]))


def has_own_bounds(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    """Return whether the call tells layers with a state of its documents, and its positions don't tell us."""
    if all(arguments.get(name) is None for name in BOUNDS_ARGUMENTS) or not behaviour_of(decoder).layers:
        return False
    return own_document_starts(decoder, arguments, arguments.get("position_ids")) is None


def has_only_plain_arguments(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    """Return whether a call has only what can be rearranged by token, and needs no cache or attention weights."""
    if arguments.get("output_attentions", decoder.config.output_attentions) or wants_cache(decoder, arguments):
        return False
    plain = _PLAIN_ARGUMENTS.union(FEATURES, EMBEDDINGS if arguments.get("input_ids") is None else ())
    # Gemma 4 passes its labels on to a decoder that ignores them.
    if "labels" in arguments and "labels" not in inspect.signature(type(decoder).forward).parameters:
        plain |= {"labels"}
    is_plain = all(value is None or name in plain for name, value in arguments.items())
    return is_plain and not has_own_bounds(decoder, arguments)


def moved_features(arguments: Mapping[str, Any], move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Return the image features that a decoder adds between its blocks, for tokens that `move` rearranges.

    Each token then has a feature, which is zero outside of the images. So no shape depends on where those lie.
    """
    mask, features = map(arguments.get, FEATURES)
    if mask is None or not features:
        return {}
    moved = [move(x.new_zeros(*mask.shape, x.shape[-1]).masked_scatter(mask[..., None], x)) for x in features]
    everywhere = torch.ones(moved[0].shape[:2], dtype=torch.bool, device=mask.device)
    return dict(zip(FEATURES, (everywhere, [x.flatten(0, 1) for x in moved]), strict=True))


def hidden_size(config: Any) -> int:
    """Return a decoder's width, or a usual one if its config has no single width."""
    width = getattr(config.get_text_config(), "hidden_size", None)
    return width if type(width) is int else 1024


def has_dropout(decoder: nn.Module) -> bool:
    """Return whether the decoder, in its present mode, has dropout, layer drop or noise in a router."""
    return any(module.training for module, _ in dropout_rates(decoder, NOISE_WORDS))


def why_never_skipped(decoder: Any) -> str | None:
    """Return why this kind of decoder must compute every token, or None if it needn't."""
    mixing = behaviour_of(decoder)
    if reason := mixing.why_own_attention or mixing.unpacked or mixing.why_no_cp:
        return reason
    if implementation_of(decoder.config) == "eager" and transformers_compat.supports_sdpa(decoder):
        return "it was given attn_implementation='eager'"
    if kind := _first_custom_class(decoder, mixing.classes):
        return f"{kind.__name__} has custom code, which may add to the loss"
    return None


def _first_custom_class(decoder: nn.Module, classes: frozenset[type]) -> type | None:
    """Return the first of the probe model's `classes` that the user wrote or patched, and hasn't marked.

    The probe compares only outputs. It misses what a layer keeps for the loss, such as a mean over its tokens.
    """
    custom = {kind for kind in classes if is_custom(kind) or is_custom(kind.forward)}  # type: ignore[attr-defined]
    if not custom or is_marked(decoder):
        return None
    return next(
        (type(module) for module in decoder.modules() if type(module) in custom and not is_marked(module)), None
    )


def first_keeping_class(decoder: nn.Module) -> type | None:
    """Return a custom class of a decoder that keeps activations. What it keeps would be of only some of the tokens."""
    mixing = behaviour_of(decoder)
    return _first_custom_class(decoder, mixing.classes) if mixing.keeps_activations else None


def has_custom_global_hook() -> bool:
    return any(map(is_custom, torch_compat.global_forward_hooks()))


def why_not_skipped(decoder: Any) -> str | None:
    """Return why the decoder, as it is now, must compute every token, or None if it needn't."""
    if reason := why_never_skipped(decoder):
        return reason
    if has_dropout(decoder) or (decoder.training and behaviour_of(decoder).differs_in_training):
        return "it draws random numbers in training, as dropout does"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "sdpa_kernel has turned flash attention off"
    if foreign_forward(decoder) and not is_marked(decoder):
        return "its forward was replaced"
    if change := first_change_inside(decoder):
        return f"{change} may need full sequences"
    if has_custom_global_hook():
        return "a global module hook may need full sequences"
    if attention := first_not_causal(decoder):
        return f"{attention} has is_causal=False"
    if counts_its_tokens(decoder):
        return "an embedding has scale_grad_by_freq=True, and so counts its tokens"
    return None


def counts_its_tokens(decoder: nn.Module) -> bool:
    """Return whether an embedding divides each token's gradient by the number of times that the call has the token."""
    return any(vars(module).get("scale_grad_by_freq") for module in decoder.modules())


def first_change_inside(decoder: nn.Module) -> str | None:
    """Describe the first thing in the decoder that its probe model hadn't, and that may mix tokens."""
    classes = behaviour_of(decoder).classes
    changes = (first_change(child, classes, name) for name, child in decoder.named_children())
    return next(filter(None, changes), None)


def first_not_causal(decoder: nn.Module) -> str | None:
    """Name an attention that has `is_causal=False`, and didn't in the probe model."""
    by_design = behaviour_of(decoder).not_causal
    return next((name for name, last in not_causal(decoder).items() if last not in by_design), None)


def first_change(root: nn.Module, tried: frozenset[type] = frozenset(), prefix: str = "") -> str | None:
    """Describe the first module or hook that may mix tokens. The classes that were `tried` don't."""
    for name, module in root.named_modules(prefix=prefix):
        change = None
        if type(module) not in tried and not _is_tokenwise(module):
            change = f"{name}, a {type(module).__name__},"
        elif foreign_forward(module):
            change = f"{name}, whose forward was replaced,"
        elif not all(map(is_marked, foreign_hooks(module))):
            change = f"a hook on {name}"
        if change and not is_marked(module):  # A module is slow to say that it lacks an attribute, so this comes last.
            return change
    return None


def _is_tokenwise(module: nn.Module) -> bool:
    kind = type(module)
    if any(kind.forward is layer.forward for layer in _TOKENWISE):
        return True
    is_activation = kind.__module__ == nn.ReLU.__module__ and next(module.children(), None) is None
    is_checkpoint = kind.__module__.startswith("torch.distributed.algorithms._checkpoint")
    return is_activation or is_checkpoint or is_tokenwise_adapter(module)
