"""Moving a Trainer's samples between the micro-batches of one step, into the order of `skipping/order.py`.

That keeps the step's gradient only if its loss is a sum over samples with fixed weights. This is known of the stock
classes' own losses, so any other is left alone.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradloom.core.overrides import overridden
from gradloom.core.transformers_compat import has_standard_loss
from gradloom.engine.engine import Engine
from gradloom.model.call_order import calls_loss_function
from gradloom.model.layers import language_model
from gradloom.model.patches import foreign_hooks, is_custom
from gradloom.model.rope import rope_switches
from gradloom.skipping.order import arrange, deal

Batch = dict[str, Any]
_IGNORED = -100
_MOST_RANKS = 64
"""Each data rank gets all the others' samples, so a larger job keeps its micro-batches."""
_LOSS_METHODS = ("compute_loss", "_compute_loss", "training_step", "_get_per_token_logps_and_entropies")
_DPO_LOSSES = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero", "apo_down", "nca_pair", "sppo_hard"}
_GRPO_LOSSES = {"grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo"}
_PADDED_KEYS = {"input_ids", "attention_mask", "labels", "completion_mask"}
_COMPLETION_KEYS = {"completion_ids", "completion_mask", "tool_mask"} | {
    f"{source}_per_token_logps" for source in ("old", "ref", "sampling")
}
_GRPO_KEYS = _COMPLETION_KEYS | {"prompt_ids", "prompt_mask", "advantages", "num_items_in_batch"}


def stock_kind(trainer: Any) -> str | None:
    """Return the name of the library's class whose loss this trainer has, or None if the user has changed the loss."""
    for cls in trainer._gradloom_class.__mro__:
        if cls.__module__.startswith(("trl.", "transformers.")):
            return cls.__name__
        if any(name in vars(cls) for name in _LOSS_METHODS):
            break
    return None


def _may_regroup(trainer: Any) -> bool:
    """A model that skips tokens is known to give each sample a result that its neighbours and its padding don't
    change. A router's loss is of a whole micro-batch, and so is a RoPE that scales with its length."""
    skipping = trainer.engine.skipping
    lm: Any = language_model(trainer.model)
    config = lm.config.get_text_config()
    has_router_loss = getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False)
    if (
        skipping is None
        or has_router_loss
        or rope_switches(config)
        or not vars(trainer).keys().isdisjoint(_LOSS_METHODS)
    ):
        return False
    if _may_have_own_loss(trainer.model) or _may_have_own_loss(lm):
        return False
    with ExitStack() as stack:
        # The Trainer turns dropout on only in `training_step`, so it is off at the start and after an evaluation.
        if not trainer.model.training:
            for module in trainer.model.modules():
                stack.enter_context(overridden(module, "training", True))
        return skipping.why_not() is None


def _may_have_own_loss(model: nn.Module) -> bool:
    """Return whether the user's code computes or sees the model's output. It may take a mean over the micro-batch."""
    return any(map(is_custom, (type(model), model.forward, *foreign_hooks(model))))


def rows_in_a_sample(trainer: Any, counted: bool) -> int | None:
    """Return how many of a micro-batch's sequences make one sample, or None if the loss isn't a sum over samples.

    `counted` says that the Trainer divides by the step's number of scored tokens.
    """
    kind = stock_kind(trainer)
    if kind == "DPOTrainer":
        return 2 if set(trainer.loss_types) <= _DPO_LOSSES else None
    lm = language_model(trainer.model)
    is_token_sum = kind == "SFTTrainer" or (kind == "Trainer" and calls_loss_function(lm) and has_standard_loss(lm))
    is_global = trainer.args.average_tokens_across_devices or trainer.engine.data_size == 1
    is_plain = trainer.compute_loss_func is None and trainer.label_smoother is None
    return 1 if is_token_sum and counted and is_global and is_plain else None


def regroup_padded(trainer: Any, batches: list[Any], rows: int) -> list[Any]:
    """Return this rank's micro-batches, from all ranks' samples. Collective."""
    engine: Engine = trainer.engine
    if engine.skipping is None or engine.data_size > _MOST_RANKS or len(batches) * engine.data_size < 2:
        return batches
    is_padded = all(isinstance(batch, Mapping) and "attention_mask" in batch for batch in batches)
    own = _padded_samples(batches, rows) if is_padded and _may_regroup(trainer) else None
    trainer.accelerator.turns.finish()
    host = engine.mesh.host
    shapes = {None if own is None else (len(batches), len(own))}
    lengths = {len(ids) for sample in own or () for ids in sample["input_ids"]}
    shapes, lengths = host.combine((shapes, lengths), lambda a, b: (a[0] | b[0], a[1] | b[1]), "a step's lengths")
    if own is None or len(shapes) > 1 or len(lengths) == 1:
        return batches
    sends = engine.mesh.grid.is_first(engine.layout.batch_axes, engine.rank)  # Of the ranks with the same samples.
    samples = [sample for part in host.all_gather_object(own if sends else [], "a step's samples") for sample in part]
    order = arrange([sample["input_ids"] for sample in samples], engine.skipping.planner.width)
    multiple = getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1
    return [
        _collate([samples[index] for index in chosen], multiple, engine.device)
        for chosen in deal(order, len(own) // len(batches), engine.data_rank, engine.data_size)
    ]


def _padded_samples(batches: Sequence[Mapping[str, Any]], rows: int) -> list[Batch] | None:
    """Return each sample's sequences without their padding, or None unless all that is on the right and unscored.

    A micro-batch of pairs has all first sequences, and then all second ones.
    """
    samples = []
    for batch in batches:
        shape = batch["attention_mask"].shape
        is_plain = all(isinstance(value, Tensor) and value.shape == shape for value in batch.values())
        if not is_plain or not batch.keys() <= _PADDED_KEYS or shape[0] != len(batches[0]["attention_mask"]):
            return None
        arrays = {key: value.cpu().numpy() for key, value in batch.items()}
        real = arrays["attention_mask"] != 0
        if (real[:, 1:] > real[:, :-1]).any() or not real[:, 0].all():
            return None
        if any((arrays[key][~real] != _fill(key)).any() for key in arrays.keys() - {"input_ids"}):
            return None
        lengths = real.sum(1)
        count = len(real) // rows
        for first in range(count):
            members = range(first, len(real), count)
            samples.append({key: [values[row, : lengths[row]] for row in members] for key, values in arrays.items()})
    return samples


def _fill(key: str) -> int:
    return _IGNORED if key == "labels" else 0


def _collate(samples: Sequence[Batch], multiple: int, device: torch.device) -> Batch:
    length = _round_up(max(len(ids) for sample in samples for ids in sample["input_ids"]), multiple)
    batch = {}
    for key in samples[0]:
        sequences = [torch.tensor(sample[key][row]) for row in range(len(samples[0][key])) for sample in samples]
        batch[key] = torch.stack([F.pad(x, (0, length - len(x)), value=_fill(key)) for x in sequences]).to(device)
    return batch


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def regroup_completions(trainer: Any, batches: list[Batch]) -> list[Batch]:
    """GRPO shuffles its completions over its micro-batches. Bring those of one prompt together again, in each step."""
    accumulated = trainer.args.gradient_accumulation_steps
    in_a_step = min(accumulated, len(batches))
    is_sum = trainer.loss_type in _GRPO_LOSSES and trainer.top_entropy_quantile == 1
    if not is_sum or getattr(trainer, "_entropy_bonus_enabled", False) or max(accumulated, len(batches)) % in_a_step:
        return batches
    is_stock = all(batch.keys() <= _GRPO_KEYS and batch["advantages"].ndim == 1 for batch in batches)
    if in_a_step == 1 or not is_stock or not _may_regroup(trainer):
        return batches
    steps = (batches[start : start + in_a_step] for start in range(0, len(batches), in_a_step))
    return [batch for step in steps for batch in _regroup_step(trainer, step)]


def _regroup_step(trainer: Any, batches: Sequence[Batch]) -> list[Batch]:
    width = max(batch["completion_ids"].shape[1] for batch in batches)
    joined = {}
    for key, first in batches[0].items():
        parts = [batch[key] for batch in batches]
        if key in _COMPLETION_KEYS:
            parts = [F.pad(part, (0, width - part.shape[1])) for part in parts]
        joined[key] = torch.cat(parts) if first.ndim else first

    prompts, prompt_mask, completions, completion_mask = (
        joined[key].cpu() for key in ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
    )
    lengths = ((completion_mask != 0) * torch.arange(1, width + 1)).amax(1).clamp(min=1).tolist()
    samples = [
        [torch.cat([prompt[mask != 0], completion[:length]]).numpy()]
        for prompt, mask, completion, length in zip(prompts, prompt_mask, completions, lengths, strict=True)
    ]
    order = arrange(samples, trainer.engine.skipping.planner.width)

    regrouped = []
    for chosen in deal(order, len(batches[0]["prompt_ids"]), data_rank=0, data_size=1):
        length = _round_up(max(lengths[row] for row in chosen), getattr(trainer, "pad_to_multiple_of", None) or 1)
        batch = {key: value[list(chosen)] if value.ndim else value for key, value in joined.items()}
        regrouped.append({key: value[:, :length] if key in _COMPLETION_KEYS else value for key, value in batch.items()})
    return regrouped
