"""Which positions of a batch are scored, and against which tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradloom.attention.documents import restarts
from gradloom.core import torch_compat
from gradloom.core.errors import UsageError
from gradloom.engine.batches import LOSS_MASKS, BatchInfo, batch_info
from gradloom.expert_parallel.balancing import GIVEN_MASK
from gradloom.skipping.host import all_on_host, on_host

IGNORED = -100
_REFUSED = ("shift_labels", "num_items_in_batch", "logits_to_keep")
_READ = ("input_ids", "labels", "attention_mask", "packed_mask", "position_ids", *LOSS_MASKS)


def ahead(values: Tensor, steps: int, fill: int) -> Tensor:
    """Shift each sequence left: position t gets `values[:, t + steps]`, or `fill` past the end."""
    return F.pad(values[:, steps:], (0, min(steps, values.shape[1])), value=fill)


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """A validated batch. Its tensors are [batch, sequence]."""

    input_ids: Tensor
    labels: Tensor
    """The labels, not yet shifted. The first token of each packed document is ignored."""
    follows: Tensor | None
    """True where a token and the one before it are both real and in one document. None means true everywhere."""
    inputs: dict[str, Any]
    """The model's other keyword arguments."""
    facts: BatchInfo
    routes: Tensor | None = None
    """The batch's `routed_experts`."""
    host: "Tokens | None" = None
    """The same batch on the CPU, if the host can have it without a further wait."""
    image_arguments: dict[str, Tensor] | None = None
    """For a batch with images, what the model gets in place of the same entries of `inputs`."""

    @classmethod
    def read(cls, batch: Mapping[str, Any], model_takes: Callable[[str], bool] = lambda key: False) -> "Tokens":
        """Validate a batch, and fold its padding, document boundaries and loss masks into the labels.

        `model_takes` says whether the model's forward names an argument, and so makes its own use of it.
        """
        _check(batch)
        if batch.get("loss_weights") is not None and not model_takes("loss_weights"):
            raise UsageError(
                "causal_lm_loss weighs all scored tokens alike, so it would ignore 'loss_weights'. For weights of 0 "
                "and 1, call it 'loss_mask'. For others, write a loss function."
            )
        inputs = {key: value for key, value in batch.items() if value is not None}
        input_ids = inputs.pop("input_ids")
        labels = inputs.pop("labels", None)
        routes = inputs.pop("routed_experts", None)
        if "packed_mask" in inputs:
            inputs["attention_mask"] = inputs.pop("packed_mask")
        mask = inputs.get("attention_mask")
        positions = inputs.get("position_ids")
        padding = mask if mask is not None and mask.ndim == 2 else None
        follows = None if positions is None else ~restarts(positions, padding, input_ids.shape)
        scored = follows
        if mask is not None and mask.ndim == 2:
            real = mask != 0
            both_real = real & real.roll(1, dims=1)
            follows = both_real if follows is None else follows & both_real
            if labels is None:  # Explicit labels decide for themselves whether padding is scored.
                scored = follows
            # A router's loss divides by the number of real tokens, so show it a batch of pure padding unmasked.
            inputs["attention_mask"] = mask.masked_fill(~real.any(), 1)
            setattr(inputs["attention_mask"], GIVEN_MASK, mask)
        labels = (input_ids if labels is None else labels).long()
        for key in LOSS_MASKS:
            if key in inputs and not model_takes(key):
                labels = labels.masked_fill(_unscored(key, inputs.pop(key), input_ids), IGNORED)
        if scored is not None:
            labels = labels.masked_fill(~scored, IGNORED)
        return cls(
            input_ids=input_ids, labels=labels, follows=follows, inputs=inputs, facts=batch_info(batch), routes=routes
        )

    @classmethod
    def read_on_host(
        cls, batch: Mapping[str, Any], model_takes: Callable[[str], bool], read_device: bool
    ) -> "Tokens | None":
        """Read the CPU's copy of a batch. `read_device` allows a wait for a mask or positions, as in `batch_info`."""
        tensors = {key: batch[key] for key in _READ if isinstance(batch.get(key), Tensor)}
        if any(tensor.ndim != 2 for tensor in tensors.values()):
            return None
        # Without padding, shared prefixes are too rare to be worth a wait that the positions don't need.
        has_mask = "attention_mask" in tensors or "packed_mask" in tensors
        needs_positions = "position_ids" in tensors and on_host(tensors["position_ids"]) is None
        copies = all_on_host(tensors, read_device and (has_mask or needs_positions))
        if copies is None:
            return None
        if isinstance(routes := batch.get("routed_experts"), Tensor) and "input_ids" in copies:
            # Routes that the host lacks count as all different, so that no prefix is shared.
            ids = copies["input_ids"]
            unknown = torch.arange(ids.numel(), device="cpu").view(*ids.shape, 1, 1)
            copies["routed_experts"] = unknown if (copy := on_host(routes)) is None else copy
        return cls.read(copies, model_takes)

    def reaches(self, steps: int) -> Tensor:
        """Mark each position t for which tokens t to t + steps are all real and in one document."""
        follows = torch.ones_like(self.labels, dtype=torch.bool) if self.follows is None else self.follows
        return torch.stack([ahead(follows, step, False) for step in range(1, steps + 1)]).all(dim=0)


def _unscored(key: str, mask: Any, input_ids: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise UsageError(f"batch[{key!r}] must be a tensor like 'input_ids', with 1 at the tokens to learn: unshifted.")
    torch_compat.assert_on_device(((mask == 0) | (mask == 1)).all(), f"batch[{key!r}] may hold only 0 and 1.")
    return mask == 0


def _check(batch: Mapping[str, Any]) -> None:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        actual = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise UsageError(f"causal_lm_loss needs a mapping with 'input_ids' as its batch, but got {actual}.")
    for key in _REFUSED:
        if batch.get(key) is not None:
            raise UsageError(f"causal_lm_loss shifts and counts the labels itself. Remove {key!r} from the batch.")
    if batch.get("attention_mask") is not None and batch.get("packed_mask") is not None:
        raise UsageError("The batch has both 'attention_mask' and 'packed_mask', which mean the same. Remove one.")
    if (routes := batch.get("routed_experts")) is not None:
        is_index = isinstance(routes, Tensor) and routes.ndim == 4 and not routes.is_floating_point()
        if not is_index or routes.shape[:2] != batch["input_ids"].shape:
            raise UsageError(
                "batch['routed_experts'] must be an integer tensor of shape [batch, sequence, layers, k], with an "
                "entry for each of 'input_ids'. Fill it with -1 where the sampler gave none, as at the last token."
            )
    for key in ("input_ids", "labels", "attention_mask", "packed_mask", "position_ids"):
        value = batch.get(key)
        if value is None:
            continue
        if not isinstance(value, Tensor):
            raise UsageError(f"batch[{key!r}] is a {type(value).__name__}. Make it a tensor.")
        if not key.endswith("_mask") and (value.is_floating_point() or value.dtype == torch.bool):
            raise UsageError(f"batch[{key!r}] has dtype {value.dtype}. Make it an integer tensor.")
        shape = batch["input_ids"].shape
        if len(shape) != 2 or 0 in shape:
            raise UsageError(f"batch['input_ids'] has shape {tuple(shape)}. It must be [batch, sequence], not empty.")
        broadcasts = key == "position_ids" and value.shape == (1, shape[1])
        is_dense_mask = key == "attention_mask" and value.ndim == 4
        if value.shape != shape and not broadcasts and not is_dense_mask:
            raise UsageError(
                f"batch[{key!r}] has shape {tuple(value.shape)}, but 'input_ids' has {tuple(shape)}. Make them equal"
                + (": labels are not shifted." if key == "labels" else ".")
            )
