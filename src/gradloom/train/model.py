"""The model and the tokenizer that a config describes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gradloom
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer
from gradloom.data.sources import formats_of
from gradloom.expert_parallel.apply import check_ep
from gradloom.expert_parallel.balancing import check_method
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.export.saved import SavedModel, open_files
from gradloom.hf.loading import Build, ModelSource, as_adapter, find_model, load_tokenizer, tokenizer_of
from gradloom.hf.quantised import holds_codes
from gradloom.hf.stored import StoredWeights
from gradloom.hf.vocabulary import fit_tokenizer
from gradloom.loss.mtp import MTP_FILE
from gradloom.loss.stored_mtp import HEAD_FILE
from gradloom.model.experts import find_moe_layers
from gradloom.model.info import ModelInfo
from gradloom.model.layers import language_model
from gradloom.train.config import TrainConfig
from gradloom.train.record import is_own

BUILT_IN_MODEL = "the built-in Llama"


def find_model_and_tokenizer(
    config: TrainConfig, earlier: Path | None, record: dict[str, Any]
) -> tuple[ModelSource, Any]:
    side_files = [MTP_FILE] if config.mtp_num_layers else [HEAD_FILE] if config.mtp_head else []
    source = find_model(config.model, side_files=side_files, base_model=config.base_model) if config.model else None
    if config.base_model and (source is None or source.moved_source is None):
        raise UsageError(
            "--base-model has no effect unless --model is an adapter, or a checkpoint that leaves weights in its "
            "source. To train a model, or to resume from one that has moved, name it with --model."
        )
    tokenizer = _find_tokenizer(config, source, earlier, record)
    fitted = byte_tokenizer() if tokenizer is None else tokenizer
    source = source or _built_in_model(len(fitted))
    if earlier:
        source = replace(source, build=Build(**record["build"]))
    elif config.train_towers:
        source = replace(source, build=replace(source.build, train_towers=True))
    # A stored run may have grown its vocabulary for the byte tokenizer, although its data was already tokens.
    if tokenizer is not None or (record and record["model"].get("vocab_size") == len(fitted)):
        source = fit_tokenizer(source, fitted)
    if tokenizer is not None and source.weights is None:
        text = source.config.get_text_config()
        for key in ("bos_token_id", "eos_token_id"):
            token = getattr(tokenizer, key)
            setattr(text, key, token if token is not None and token < text.vocab_size else None)
    return source, tokenizer


def quantised_as_trained(source: ModelSource, quantize: str | None, is_of_run: bool) -> dict[str, Any]:
    """The settings with which a stored adapter is scored on its quantised base, and is not merged into it.

    `quantize` counts for an exported adapter. A checkpoint of `gradloom train` knows what it was trained with.
    """
    if source.adapter is None:
        return {}
    if source.checkpoint is None:
        assert source.base is not None and source.base.weights is not None
        if not quantize and not any(holds_codes(lazy.dtype) for lazy in open_files(source.base.weights).values()):
            return {}
    else:
        frozen = SavedModel(source.checkpoint).reader.frozen
        if not (is_of_run and frozen.packed and frozen.packed.keys() <= frozen.left_out.keys()):
            return {"quantize": None}
        try:
            as_adapter(source)
        except UsageError:  # Merging needs no base by that name.
            return {"quantize": None}
        quantize = "nf4" if any(packing.on_load for packing in frozen.packed.values()) else None
    return {"lora_rank": source.adapter.get("r"), "quantize": quantize}


def _built_in_model(vocabulary: int) -> ModelSource:
    from transformers import LlamaConfig

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    return ModelSource(name=BUILT_IN_MODEL, config=config)


def _find_tokenizer(
    config: TrainConfig, source: ModelSource | None, earlier: Path | None, record: dict[str, Any]
) -> Any:
    """Returns None if the data is already tokens, and neither --tokenizer nor the model says whose they are."""
    formats = formats_of(config.data, "--data") if config.data else {"text"}
    all_tokens = formats | formats_of(config.eval_data, "--eval-data") == {"megatron"}
    if config.tokenizer:
        tokenizer = byte_tokenizer() if config.tokenizer == "bytes" else load_tokenizer(config.tokenizer)
    elif source and source.weights:
        try:
            tokenizer = load_tokenizer(tokenizer_of(source))
        except UsageError:
            if all_tokens:
                return None
            raise
    elif all_tokens:
        return None
    else:
        tokenizer = byte_tokenizer()
        began_with_bytes = is_own(earlier, config.out) and record["has_tokenizer"]
        if ("megatron" in formats or not record.get("has_tokenizer", True)) and not began_with_bytes:
            raise UsageError(
                "This run mixes Megatron's tokens with data that must still be tokenised. Name the tokenizer that "
                "made those tokens with --tokenizer."
            )
    if config.continue_from and earlier and config.tokenizer == record.get("tokenizer_name"):
        # The earlier run's --chat-template is in the tokenizer that it saved.
        with suppress(UsageError):
            tokenizer.chat_template = load_tokenizer(str(earlier)).chat_template
    return tokenizer


def check_sizes(source: ModelSource) -> None:
    """Refuses sizes with which transformers builds a model that then fails in its first forward pass."""
    sizes = source.config.get_text_config().to_dict()

    def first(*names: str) -> tuple[str, int]:
        return next(((name, sizes[name]) for name in names if type(sizes.get(name)) is int), ("", 0))

    heads_name, heads = first("num_attention_heads", "n_head", "n_heads")
    kv_name, kv_heads = first("num_key_value_heads", "num_kv_heads")
    if kv_heads > 0 and heads % kv_heads:
        raise UsageError(
            f"{source.name} has {heads_name} {heads}, which is not a multiple of its {kv_name} {kv_heads}. "
            "Correct one of them in its config.json."
        )
    experts_name, experts = first("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    chosen_name, chosen = first("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
    # Some models give a token "experts" that compute nothing, and one expert stands for a dense layer.
    if experts > 1 and chosen > experts + first("zero_expert_num")[1]:
        raise UsageError(
            f"{source.name} has {chosen_name} {chosen}, but only {experts} experts ({experts_name}). "
            "Correct one of them in its config.json."
        )


def assemble_model(config: TrainConfig, source: ModelSource, *, on_cpu: bool = False) -> tuple[Any, StoredWeights]:
    """The model on the meta device, with its adapters and extra depths, and lazy tensors for what is stored."""
    lora = Lora(
        rank=config.lora_rank,
        alpha=config.lora_alpha,
        dropout=config.lora_dropout,
        targets=config.lora_targets,
        merge=config.lora_merge,
    )
    model, stored = assemble(
        source,
        dropout=config.dropout,
        lora=lora if config.lora_rank else None,
        extend=_prediction_depths(config, source),
        freeze=config.freeze,
        on_cpu=on_cpu,
    )
    return model, replace(stored, notes=[*stored.notes, *_check_moe(config, source, model)])


def _prediction_depths(config: TrainConfig, source: ModelSource) -> Callable[[Any], object] | None:
    if config.mtp_head and config.mtp_num_layers:
        raise UsageError("--mtp-head trains the checkpoint's own depths, and --mtp-num-layers new ones. Give only one.")
    if config.mtp_head and source.weights is None:
        raise UsageError(f"--mtp-head needs a checkpoint, and {source.name} has no weights. Use --mtp-num-layers.")
    folder = source.weights.parent if source.weights else None
    shared: dict[str, Any] = {"loss_scaling_factor": config.mtp_loss_scaling_factor, "weights": folder}
    if config.mtp_head:
        return partial(gradloom.load_mtp, **shared)
    return partial(gradloom.add_mtp, num_layers=config.mtp_num_layers, **shared) if config.mtp_num_layers else None


def _check_moe(config: TrainConfig, source: ModelSource, model: Any) -> list[str]:
    """Raises if --ep or --balance can't work for this model. Returns notes for the user."""
    if config.ep > 1:
        check_ep(ModelInfo.of(model))
    layers = find_moe_layers(model)
    lm = language_model(model)
    text = source.config.get_text_config()
    has_loss = any(getattr(lm, name, 0) for name in ("router_aux_loss_coef", "aux_loss_coef"))
    if config.balance != "model":
        check_method(model, layers, config.balance)
    elif not has_loss:
        remedy = " Use --balance global." if layers else ""
        raise UsageError(
            f"--balance model needs a router loss of the model's own, and {type(lm).__name__} has none, or its "
            f"router_aux_loss_coef is 0.{remedy}"
        )
    balanced = config.balance or (has_loss and getattr(text, "output_router_logits", False))
    if source.weights is not None or balanced or not (layers or has_loss):
        return []
    method = "bias" if any(layer.balancing_bias() for layer in layers) else "global" if layers else "model"
    return [f"Warning: nothing balances this MoE, so a few experts may get all tokens. Add --balance {method}."]
