"""What padding on the right does to a model, and the lengths to which the trainer trims its micro-batches."""

import math
import sys
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from gradloom.core.errors import UsageError
from gradloom.model.layers import find_decoder, language_model
from gradloom.model.mixing import behaviour_of
from gradloom.model.probe_model import Sizes, build_probe_model
from gradloom.model.rope import rope_switches
from gradloom.model.sandbox import quietly

# Each new length costs an attention plan, a compile or a CUDA graph, so a run has only these shares of --seq-len.
_LENGTH_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
_LENGTH_MULTIPLE = 16
_PROBE_LENGTH = 24
_PROBE_REAL_TOKENS = 11
_TOLERANCE = 1e-3
# The first small copy that runs decides. A deep one magnifies rounding, and Mamba's layers can't be made narrow.
_PROBE_SIZES = (Sizes(depth=8), Sizes(), Sizes(heads=sys.maxsize, kv_heads=sys.maxsize, depth=1))


@dataclass(frozen=True)
class PaddingBehaviour:
    """How a model's results depend on the rest of its micro-batch, although all padding is masked."""

    unpacked: str | None
    """Why it can't keep packed conversations apart, or None if it can."""
    sees_padding: bool
    """The model's results change with the amount of padding, or it could not be shown that they don't."""
    rope_switches: tuple[int, ...]
    """The lengths beyond which RoPE uses other frequencies, for a whole micro-batch at once."""

    def switches_rope(self, seq_len: int) -> bool:
        return any(length < seq_len for length in self.rope_switches)

    def needs_single_samples(self, seq_len: int) -> bool:
        """Whether a short sample gets its own result only in a micro-batch to itself."""
        return self.sees_padding or self.switches_rope(seq_len)

    def trimming(self, seq_len: int, *, one_conversation_each: bool) -> bool | tuple[int, ...]:
        """The `trim_padding` of `Dataset.batch`."""
        if self.sees_padding:
            return True
        if not (self.switches_rope(seq_len) or (self.unpacked and one_conversation_each)):
            return False
        lengths = {math.ceil(share * seq_len / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE for share in _LENGTH_SHARES}
        # With each switch among the lengths, rounding up never takes a sample past one.
        return tuple(sorted(length for length in {*lengths, *self.rope_switches} if length < seq_len))


def padding_behaviour(model: Any) -> PaddingBehaviour:
    """Probes a model without reading its weights. Raises UsageError if it sees the tokens that it is to predict."""
    lm: Any = language_model(model)
    unpacked = behaviour_of(find_decoder(lm)).unpacked
    # To a model that can be packed, padding is one more document that the others don't see.
    sees_padding = unpacked is not None and _sees_padding(lm)
    return PaddingBehaviour(unpacked, sees_padding, rope_switches(lm.config.get_text_config()))


def _sees_padding(lm: Any) -> bool:
    for sizes, module in product(_PROBE_SIZES, (lm, find_decoder(lm))):
        try:
            by_later_tokens, by_padding = _probe(module, sizes)
        except Exception:  # A small copy can fail to build or to run in any way.
            continue
        if by_later_tokens > _TOLERANCE:
            raise UsageError(
                f"{type(lm).__name__} is not a causal language model with this config: its output for a token depends "
                "on the tokens after it, which it is to predict. Train it from Python with gradloom.parallelize and "
                "your own loss."
            )
        return not by_padding <= _TOLERANCE
    return True


def _probe(module: Any, sizes: Sizes) -> tuple[float, float]:
    """The relative change in a small copy's first outputs from other later tokens, and from masked padding."""
    real = _PROBE_REAL_TOKENS

    def first_outputs(ids: torch.Tensor, unmasked: int) -> torch.Tensor:
        torch.default_generator.manual_seed(0)  # Some attentions hash at random, also in evaluation.
        mask = (torch.arange(ids.shape[1]) < unmasked).long()[None]
        return small(input_ids=ids, attention_mask=mask, use_cache=False)[0][:, :real]

    def change(one: torch.Tensor, other: torch.Tensor) -> float:
        return float((one - other).norm() / other.norm())

    with quietly(), torch.no_grad():
        small = build_probe_model(module, module.config._attn_implementation, sizes)
        ids, other_ids = torch.randint(3, 32, (2, 1, _PROBE_LENGTH))
        other_ids[:, :real] = ids[:, :real]
        by_later_tokens = change(first_outputs(other_ids, _PROBE_LENGTH), first_outputs(ids, _PROBE_LENGTH))
        by_padding = change(first_outputs(ids, real), first_outputs(ids[:, :real], real))
    return by_later_tokens, by_padding
