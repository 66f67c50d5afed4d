"""The stop tokens that an export's generation_config.json lists."""

import operator
from collections.abc import Iterable

from torch import nn

from gradloom.core.errors import UsageError
from gradloom.model.adapters import base_model

_OWN_STOPS = "_gradloom_own_stop_tokens"


def add_stop_tokens(model: nn.Module, token_ids: Iterable[int]) -> None:
    """Makes `generate` stop on these tokens too: in this model, and in its exports and those of its checkpoints."""
    base = base_model(model)
    if (generation := getattr(base, "generation_config", None)) is None:
        raise UsageError(f"{type(base).__name__} has no generation_config, so it can't be given stop tokens.")
    size = base.config.get_text_config().vocab_size
    added = list(token_ids)
    for token in added:
        if not hasattr(token, "__index__") or not 0 <= operator.index(token) < size:
            raise UsageError(f"A stop token must be the id of one of the model's {size} tokens, not {token!r}.")
    old = generation.eos_token_id
    if old is None:
        old = []
    old = [old] if isinstance(old, int) else list(old)
    if new := [token for token in dict.fromkeys(map(operator.index, added)) if token not in old]:
        generation.eos_token_id = old + new
        generation._from_model_config = False  # Or some readers would derive it from config.json again.
        keep_stop_tokens(base)


def keep_stop_tokens(model: nn.Module) -> None:
    """Notes that the model's stop tokens are not those of its base model's folder."""
    vars(model)[_OWN_STOPS] = True


def has_own_stop_tokens(model: nn.Module) -> bool:
    return _OWN_STOPS in vars(model)
