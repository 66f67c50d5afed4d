"""Which models can run on a shard of each sequence."""

from typing import Any

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.adapters import is_tokenwise_adapter
from gradloom.model.blocks import repeated_blocks
from gradloom.model.info import ModelInfo
from gradloom.model.mixing import behaviour_of, not_causal
from gradloom.model.patches import foreign_forward, foreign_hooks

_TOKENWISE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Sequential)


def check_cp(info: ModelInfo) -> nn.Module:
    """Return the decoder, or raise if sharding its sequences would change its result."""
    decoder = info.decoder
    if reason := info.token_mixing.why_no_cp:
        raise UsageError(f"cp can't shard the sequences of {type(info.language_model).__name__}: {reason}. Use cp=1.")
    if foreign_forward(decoder) and not _is_marked(decoder):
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
    mixing = behaviour_of(decoder)
    for prefix, child in decoder.named_children():
        if change := first_change(child, mixing.classes, prefix):
            raise _may_need_full_sequences(change, decoder)
    for attention, last in not_causal(decoder).items():
        if last not in mixing.not_causal:
            raise UsageError(f"{attention} in {name} has is_causal=False, and cp's attention is causal. Use cp=1.")
    if decoder.training and getattr(decoder, "layerdrop", 0):
        raise UsageError(f"{name} has a layerdrop, and the ranks of cp must run the same layers. Set it to 0.")


def _may_need_full_sequences(change: str, decoder: nn.Module) -> UsageError:
    return UsageError(
        f"cp can't tell whether {change} in {type(decoder).__name__} needs full sequences. If it treats each token "
        "by itself and adds nothing to the loss, give it the attribute `gradloom_tokenwise = True`. Else use cp=1."
    )


def first_change(root: nn.Module, tried: frozenset[type] = frozenset(), prefix: str = "") -> str | None:
    """Describe the first module or hook that may mix tokens. The classes that were `tried` don't."""
    for name, module in root.named_modules(prefix=prefix):
        if _is_marked(module):
            continue
        if type(module) not in tried and not _is_tokenwise(module):
            return f"{name}, a {type(module).__name__},"
        if foreign_forward(module):
            return f"{name}, whose forward was replaced,"
        if not all(map(_is_marked, foreign_hooks(module))):
            return f"a hook on {name}"
    return None


def _is_marked(thing: object) -> bool:
    return getattr(thing, "gradloom_tokenwise", False) is True


def _is_tokenwise(module: nn.Module) -> bool:
    kind = type(module)
    is_known = kind.forward in (nn.Module.forward, *(layer.forward for layer in _TOKENWISE))
    is_activation = kind.__module__ == nn.ReLU.__module__ and next(module.children(), None) is None
    is_checkpoint = kind.__module__.startswith("torch.distributed.algorithms._checkpoint")
    return is_known or is_activation or is_checkpoint or is_tokenwise_adapter(module)
