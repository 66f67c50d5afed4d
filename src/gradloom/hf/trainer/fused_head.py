"""Giving TRL's fused LM head only the tokens that are scored.

TRL selects those by itself on a GPU. On a CPU it projects every position, the prompts and the padding too, and masks
the results. So there the head gets the scored hidden states as one sequence, with their targets as `shift_labels`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gradloom.model.layers import language_model
from gradloom.model.patches import Patches, foreign_hooks

_IGNORED = -100
_PER_TOKEN_ARGUMENTS = ("shift_labels", "support_ids", "score_ids")


class ScoredTokens:
    """Hooks around a model's call with `fused_lm_head=True`. The call's outputs keep their shapes and values."""

    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self._lm: Any = language_model(model)
        self._is_scored: Tensor | None = None
        """During such a call, [batch, sequence - 1]."""
        backbone: Any = getattr(self._lm, "base_model", None)
        # Prompt tuning lengthens the labels on their way to the head.
        if backbone not in (None, self._lm) and not hasattr(model, "prompt_encoder"):
            patches.before(model, self._select_targets, with_kwargs=True)
            patches.after(backbone, self._select_hidden_states)
            patches.after(model, self._restore_outputs, always_call=True)

    def _select_targets(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        labels = kwargs.get("labels")
        if not kwargs.get("fused_lm_head") or labels is None or not labels.is_cpu or torch.compiler.is_compiling():
            return None
        is_watched = any(map(foreign_hooks, (model, self._lm, self._lm.base_model)))
        if is_watched or any(kwargs.get(name) is not None for name in _PER_TOKEN_ARGUMENTS):
            return None
        is_scored = labels[:, 1:] != _IGNORED
        if not is_scored.any():
            return None
        self._is_scored = is_scored
        return args, kwargs | {"shift_labels": labels[:, 1:][is_scored][None]}

    def _select_hidden_states(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if self._is_scored is not None:
            output.last_hidden_state = output.last_hidden_state[:, :-1][self._is_scored][None]

    def _restore_outputs(self, model: nn.Module, args: Any, output: Any) -> None:
        is_scored = self._is_scored
        self._is_scored = None
        if is_scored is None or output is None:
            return
        for name, value in list(output.items()):
            if value.ndim == 2:
                output[name] = value.new_zeros(is_scored.shape).masked_scatter(is_scored, value)
