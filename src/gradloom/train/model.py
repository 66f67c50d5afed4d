"""The model that a config describes."""

from dataclasses import replace
from functools import partial
from typing import Any

import gradloom
from gradloom.core.errors import UsageError
from gradloom.expert_parallel.apply import check_ep
from gradloom.expert_parallel.balancing import check_method
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import ModelSource
from gradloom.hf.stored import StoredWeights
from gradloom.model.experts import find_moe_layers
from gradloom.model.info import ModelInfo
from gradloom.model.layers import language_model
from gradloom.train.config import TrainConfig


def assemble_model(config: TrainConfig, source: ModelSource, *, whole: bool = False) -> tuple[Any, StoredWeights]:
    """The model on the meta device, with its adapters and extra depths, and lazy tensors for what is stored."""
    lora = Lora(
        rank=config.lora_rank,
        alpha=config.lora_alpha,
        dropout=config.lora_dropout,
        targets=config.lora_targets,
        merge=config.lora_merge,
    )
    add_depths = partial(
        gradloom.add_mtp,
        num_layers=config.mtp_num_layers,
        loss_scaling_factor=config.mtp_loss_scaling_factor,
        weights=source.weights.parent if source.weights else None,
    )
    model, stored = assemble(
        source,
        dropout=config.dropout,
        lora=lora if config.lora_rank else None,
        extend=add_depths if config.mtp_num_layers else None,
        freeze=config.freeze,
        whole=whole,
    )
    return model, replace(stored, notes=[*stored.notes, *_check_mixture(config, source, model)])


def _check_mixture(config: TrainConfig, source: ModelSource, model: Any) -> list[str]:
    """Returns what the user should hear."""
    if config.ep > 1:
        check_ep(ModelInfo.of(model), "--ep ")
    layers, lm, text = find_moe_layers(model), language_model(model), source.config.get_text_config()
    has_loss = any(getattr(lm, name, 0) for name in ("router_aux_loss_coef", "aux_loss_coef"))
    if config.balance != "model":
        check_method(model, layers, config.balance, "--balance ")
    elif not has_loss:
        raise UsageError(
            f"--balance model needs a router loss of the model's own, and {type(lm).__name__} has none, or its "
            "router_aux_loss_coef is 0." + " Use --balance global." * bool(layers)
        )
    balanced = config.balance or (has_loss and getattr(text, "output_router_logits", False))
    if source.weights is not None or balanced or not (layers or has_loss):
        return []
    method = "bias" if any(layer.balancing_bias() for layer in layers) else "global" if layers else "model"
    return [f"Warning: nothing balances this mixture, so a few experts may get all tokens. Add --balance {method}."]
