"""Whether a decoder may get its tokens in another arrangement, as context parallelism and `unpad` give them.

The probe in `mixing.py` answers that for the model's own code. This file looks for what a user has added since.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.interface import CACHES, has_cache, implementation_of
from gradloom.core import transformers_compat
from gradloom.core.errors import UsageError
from gradloom.model.adapters import is_tokenwise_adapter
from gradloom.model.layers import dropout_rates
from gradloom.model.mixing import NOISE_WORDS, behaviour_of, not_causal
from gradloom.model.patches import foreign_forward, foreign_hooks

_TOKENWISE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential)
# The arguments that a decoder reads token by token, and those that it ignores unless it has flash attention.
_PLAIN_ARGUMENTS = frozenset(
    """input_ids inputs_embeds attention_mask position_ids use_cache return_dict output_hidden_states
    output_router_logits output_attentions num_items_in_batch shift_labels logits_to_keep
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k""".split()  # noqa: SIM905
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


def has_only_plain_arguments(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    """Return whether a call is on text alone, and needs neither a cache nor attention's weights."""
    if arguments.get("output_attentions", decoder.config.output_attentions) or wants_cache(decoder, arguments):
        return False
    return all(value is None or name in _PLAIN_ARGUMENTS for name, value in arguments.items())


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
    return None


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
    if attention := first_not_causal(decoder):
        return f"{attention} has is_causal=False"
    return None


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
        if is_marked(module):
            continue
        if type(module) not in tried and not _is_tokenwise(module):
            return f"{name}, a {type(module).__name__},"
        if foreign_forward(module):
            return f"{name}, whose forward was replaced,"
        if not all(map(is_marked, foreign_hooks(module))):
            return f"a hook on {name}"
    return None


def is_marked(thing: object) -> bool:
    """Return whether the user has promised that a module or a hook treats each token by itself."""
    return getattr(thing, "gradloom_tokenwise", False) is True


def _is_tokenwise(module: nn.Module) -> bool:
    kind = type(module)
    is_known = kind.forward in (nn.Module.forward, *(layer.forward for layer in _TOKENWISE))
    is_activation = kind.__module__ == nn.ReLU.__module__ and next(module.children(), None) is None
    is_checkpoint = kind.__module__.startswith("torch.distributed.algorithms._checkpoint")
    return is_known or is_activation or is_checkpoint or is_tokenwise_adapter(module)
