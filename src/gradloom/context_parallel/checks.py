"""Which models can run on a shard of each sequence."""

from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.blocks import repeated_blocks
from gradloom.model.info import ModelInfo
from gradloom.model.patches import foreign_forward, is_marked
from gradloom.model.tokenwise import (
    counts_its_tokens,
    first_change_inside,
    first_keeping_class,
    first_not_causal,
    has_custom_global_hook,
)


def check_cp(info: ModelInfo) -> nn.Module:
    """Return the decoder, or raise if sharding its sequences would change its result."""
    decoder = info.decoder
    if reason := info.token_mixing.why_no_cp:
        raise UsageError(f"cp can't shard the sequences of {type(info.language_model).__name__}: {reason}. Use cp=1.")
    if foreign_forward(decoder) and not is_marked(decoder):
        raise _may_need_full_sequences("the forward that was replaced", decoder)
    check_unchanged(decoder)
    for prefix, block in repeated_blocks(decoder).items():
        for name, module in block.named_modules(prefix=prefix):
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                raise UsageError(f"{name} scales with the longest position, which it can't know under cp. Use cp=1.")
    return decoder


def check_unchanged(decoder: Any) -> None:
    """Raise if the decoder has anything that its probe model hadn't, and that may need full sequences."""
    name = type(decoder).__name__
    if change := first_change_inside(decoder):
        raise _may_need_full_sequences(change, decoder)
    if kind := first_keeping_class(decoder):
        raise _may_need_full_sequences(f"the class {kind.__name__}, or another that keeps activations,", decoder)
    if has_custom_global_hook():
        raise _may_need_full_sequences("a global module hook", decoder)
    if attention := first_not_causal(decoder):
        raise UsageError(f"{attention} in {name} has is_causal=False, and cp's attention is causal. Use cp=1.")
    if counts_its_tokens(decoder):
        raise UsageError(
            f"An embedding in {name} has scale_grad_by_freq=True, and a rank of cp would count only its own tokens. "
            "Turn that off, or use cp=1."
        )
    if decoder.training and getattr(decoder, "layerdrop", 0):
        raise UsageError(f"{name} has a layerdrop, and the ranks of cp must run the same layers. Set it to 0.")


def _may_need_full_sequences(change: str, decoder: nn.Module) -> UsageError:
    return UsageError(
        f"cp can't tell whether {change} in {type(decoder).__name__} needs full sequences. If it treats each token "
        "by itself and adds nothing to the loss, give it the attribute `gradloom_tokenwise = True`. Else use cp=1."
    )
