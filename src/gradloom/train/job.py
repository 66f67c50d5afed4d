"""Checks a config against the model, the data and the machine, and fills in what it left open. Starts no rank."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

import torch

from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import OFFLOAD_ON_CPU
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer, fingerprint, prepare
from gradloom.data.config import DataConfig
from gradloom.data.dataset import Dataset
from gradloom.data.shards import BUILT_IN_DATA
from gradloom.data.sources import abridged, formats_of
from gradloom.fp8 import choice
from gradloom.hf.loading import (
    ModelSource,
    find_model,
    for_resuming,
    load_tokenizer,
    position_limit,
    quiet_transformers,
    tokenizer_of,
)
from gradloom.hf.vocabulary import fit_tokenizer
from gradloom.kernels.runtime import require as require_kernels
from gradloom.loss.mtp import MTP_FILE
from gradloom.model.dtypes import compute_dtypes
from gradloom.model.info import ModelInfo
from gradloom.pipeline.stages import plan_pipeline
from gradloom.train.config import TrainConfig, under_torchrun, with_flags
from gradloom.train.model import assemble_model
from gradloom.train.padding import PaddingBehaviour, padding_behaviour
from gradloom.train.record import earlier_run, goes_on_in_place, is_own

_BUILT_IN = "the built-in Llama"
_DEMO_STEPS = 150
_MICRO_BATCH_TOKENS = 4096
_MICRO_BATCHES_A_STAGE = 4


class ResolvedConfig(TrainConfig):
    """A `TrainConfig` once the defaults that depend on the model, the data and the device have values. Only a type."""

    steps: int
    seq_len: int
    global_batch_size: int
    micro_batch_size: int
    lr: float
    warmup_steps: int
    device: Literal["cpu", "cuda"]
    dtype: Literal["fp32", "bf16"]
    tune: bool
    sample_tokens: int


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a rank needs. Small, and picklable."""

    config: ResolvedConfig
    world_size: int
    source: ModelSource
    tokenizer: Any
    """None for data that is already tokens, if nothing says whose they are."""
    data: Dataset
    parameters: int
    trainable: int
    padding: dict[str, Any]
    """How batches keep their padding from this model: the keyword arguments of `Dataset.batch`."""
    eval_micro_batch_size: int
    decays_by_shape: bool
    """Set for a run that began when every tensor of two dimensions decayed, and whose optimizer has those groups."""
    notes: tuple[str, ...]
    """What the user should hear about the input."""
    pipeline: str | None = None
    """Its schedule, and each stage's blocks."""


def prepare_job(given: TrainConfig, *, held_out_only: bool = False, data_version: int = fingerprint.VERSION) -> Job:
    """Raises UsageError for any input that can't work, the cheapest checks first. Tokenises the data.

    `data_version` is for a new run. One that resumes keeps the version that it began with.
    """
    config, world_size = _resolve_machine(given)
    smallest_batch = config.layout.data_size(world_size) * (config.micro_batch_size or 1)
    if held_out_only:
        config = replace(config, global_batch_size=smallest_batch)
    earlier, record = earlier_run(config.out, config.continue_from)
    resumes = is_own(earlier, config.out)
    if record:
        config = _inherit(config, record)
    min_samples = 0 if held_out_only else config.global_batch_size or smallest_batch
    config = _resolve_batch(config, world_size)
    with quiet_transformers():
        source, tokenizer = _model_and_tokenizer(config, earlier, record)
        _check_sizes(source)
        config = _resolve_for_model(config, source)
        model, stored = assemble_model(config, source)
        if config.tp > 1:
            from gradloom.tensor_parallel.plan import slicings

            slicings(model, config.tp, sequence_parallel=config.sequence_parallel)
        if config.cp > 1:
            check_cp(ModelInfo.of(model))
        pipeline = _describe_pipeline(model, config) if config.pp > 1 else None
        fp8 = _describe_fp8(model, config) if config.fp8 != "none" else []
        padding = padding_behaviour(model, config.device)
        packed_before = record["data"]["pack"] if resumes else None

        def load(version: int, may_grow: bool) -> Dataset:
            """Without --seq-len, a new run's samples grow to hold its longest conversation."""
            limit = position_limit(source) if may_grow and given.seq_len is None else None
            return _prepare_data(config, source, tokenizer, padding, packed_before, min_samples, limit, version)

        data = load(record["data"]["version"], False) if resumes else load(data_version, True)
        in_place = resumes and goes_on_in_place(config.out, config.continue_from)
        if in_place and fingerprint.fingerprint_changes(record["data"], data.fingerprint):
            data = load(data_version, True)
    config = replace(config, seq_len=data.seq_len)
    if not held_out_only and data.samples_per_epoch < config.global_batch_size:  # Only the default can be too large.
        config = replace(config, global_batch_size=data.samples_per_epoch // smallest_batch * smallest_batch)
    config = _resolve_micro_batch(config, world_size)
    notes = [*stored.notes, *fp8]
    if config.device == "cpu" and (config.offload_optimizer or config.recompute == "offload"):
        notes.append(OFFLOAD_ON_CPU)
    if tokenizer is None:
        notes.append("The data is already tokens, so the model is saved without a tokenizer. --tokenizer adds theirs.")
    if data.chat and config.pack and not data.pack:
        reason = _why_unpacked(config, padding, packed_before, data.seq_len)
        notes.append(f"Each conversation gets a sample of its own, since {reason}.")
    single_samples = padding.needs_single_samples(data.seq_len)
    if single_samples and data.is_padded and config.micro_batch_size > 1:
        config = replace(config, micro_batch_size=1)
        notes.append("Each micro-batch holds one sample, since this model's results can depend on its padded length.")
    has_chat = data.chat or data.held_out.has_chat
    return Job(
        config=_resolve_length(config, data.samples_per_epoch),
        world_size=world_size,
        source=source,
        tokenizer=tokenizer,
        data=data,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        padding={"trim_padding": padding.trimming(data.seq_len, one_conversation_each=has_chat and not data.pack)},
        eval_micro_batch_size=1 if single_samples else config.micro_batch_size,
        decays_by_shape=record.get("decays_by_shape", False),
        notes=tuple(notes),
        pipeline=pipeline,
    )


def _describe_pipeline(model: Any, config: ResolvedConfig) -> str:
    try:
        info = ModelInfo.of(model)
        return str(plan_pipeline(info, config.layout, config.pp_schedule, config.pp_cuts or None, config.pp_shared))
    except UsageError as error:
        raise UsageError(with_flags(str(error))) from None


def _describe_fp8(model: Any, config: ResolvedConfig) -> list[str]:
    if config.device == "cuda" and (lacking := choice.unavailable(torch.device("cuda"))):
        raise UsageError(f"--fp8 needs {lacking}. Leave it out.")
    if config.device == "cuda" and config.dtype != "bf16":
        raise UsageError("On a GPU, --fp8 needs --dtype bf16.")
    dtype = torch.bfloat16 if config.dtype == "bf16" else torch.float32
    try:
        sets = choice.choose(model, compute_dtypes(model, dtype), dtype, config.fp8_include, config.fp8_exclude)
    except UsageError as error:
        raise UsageError(with_flags(str(error))) from None
    sizes = [layer.weight.numel() for layers in sets for layer in layers.values()]
    share = sum(sizes) / sum(param.numel() for param in model.parameters())
    on_cpu = f" {choice.ON_CPU}" * (config.device == "cpu")
    return [f"{len(sizes):,} linear layers, with {share:.0%} of the parameters, run in FP8.{on_cpu}"]


def _inherit(config: ResolvedConfig, record: dict[str, Any]) -> ResolvedConfig:
    """What was left open keeps the value that it had in the run that this one resumes or follows."""
    settings = record["settings"]
    config = _fill(
        config, seq_len=record["data"]["seq_len"], global_batch_size=settings["global_batch_size"], lr=settings["lr"]
    )
    if not config.continue_from:
        return config
    earlier_data = [source["name"] for source in record["data"]["sources"]]
    if not config.data and earlier_data != [BUILT_IN_DATA]:
        raise UsageError(
            f"--continue-from needs --data, the data to go on with. The earlier run read {abridged(earlier_data)}."
        )
    if record["model_name"] != _BUILT_IN:
        config = _fill(config, model=record["model_name"])
    return _fill(config, tokenizer=record.get("tokenizer_name"))


def _prepare_data(
    config: ResolvedConfig,
    source: ModelSource,
    tokenizer: Any,
    padding: PaddingBehaviour,
    packed_before: bool | None,
    min_samples: int,
    max_seq_len: int | None,
    version: int,
) -> Dataset:
    def packs(seq_len: int) -> bool:
        return config.pack and _why_unpacked(config, padding, packed_before, seq_len) is None

    def load(pack: bool) -> Dataset:
        return prepare(
            replace(config.part(DataConfig), pack=pack),
            byte_tokenizer() if tokenizer is None else tokenizer,
            seq_len=config.seq_len,
            max_seq_len=max_seq_len,
            vocab_size=source.config.get_text_config().vocab_size,
            seed=config.seed,
            min_samples=min_samples,
            progress=not under_torchrun() or os.environ["RANK"] == "0",
            timeout=config.timeout,
            version=version,
        )

    data = load(packs(config.seq_len))
    # The samples may have grown to a length at which this model can't be packed.
    return data if packs(data.seq_len) == data.pack else load(False)


def _why_unpacked(
    config: ResolvedConfig, padding: PaddingBehaviour, packed_before: bool | None, seq_len: int
) -> str | None:
    """A resumed run keeps its samples, whatever an earlier release knew of its model."""
    if packed_before:
        return None
    if padding.unpacked:
        return f"this model can't keep packed ones apart: {padding.unpacked}"
    if padding.switches_rope(seq_len):
        return "a long one would change this model's rotary embedding for those beside it"
    if packed_before is False and not goes_on_in_place(config.out, config.continue_from):
        return "this run began that way"
    return None


def _fill(config: TrainConfig, **defaults: Any) -> ResolvedConfig:
    unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return cast(ResolvedConfig, replace(config, **unset))


def _resolve_machine(given: TrainConfig) -> tuple[ResolvedConfig, int]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if given.device == "cuda" and not gpus:
        raise UsageError("--device cuda: PyTorch sees no GPU here. Leave the flag out to train on the CPU.")
    config = _fill(given, device="cuda" if gpus else "cpu")
    on_gpu = config.device == "cuda"
    if config.cuda_graph and not on_gpu:
        raise UsageError("--cuda-graph needs a GPU, and this run is on the CPU. Leave the flag out.")
    if config.kernels:
        require_kernels(torch.device(config.device))
    has_bf16 = on_gpu and torch.cuda.get_device_capability(0) >= (8, 0)
    config = _fill(config, dtype="bf16" if has_bf16 else "fp32", tune=on_gpu)
    if not config.tune:
        config = _fill(config, compile=on_gpu)
    if under_torchrun():
        world_size = int(os.environ["WORLD_SIZE"])
        if config.nproc not in (None, world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size))):
            raise UsageError(f"torchrun has started {world_size} ranks, not --nproc {config.nproc}. Leave --nproc out.")
    else:
        fixed = config.layout.least_ranks
        world_size = config.nproc or math.ceil((gpus if on_gpu else 2) / fixed) * fixed
        config = replace(config, nproc=world_size)
        if on_gpu and world_size > gpus:
            raise UsageError(
                f"{world_size} ranks need as many GPUs, and PyTorch sees {gpus}. Use fewer, or --device cpu."
            )
    config.layout.data_shards(world_size)
    return config, world_size


def _resolve_batch(config: ResolvedConfig, world_size: int) -> ResolvedConfig:
    config = _fill(config, global_batch_size=24 if config.model is None else 8)
    streams, size = config.layout.data_size(world_size), config.global_batch_size
    unit = streams * (config.micro_batch_size or 1)
    if size % unit:
        parts = f"{streams} data rank{'s' * (streams > 1)}"
        if config.micro_batch_size:
            parts += f" x --micro-batch-size {config.micro_batch_size}"
        near = " or ".join(str(count * unit) for count in (size // unit, size // unit + 1) if count)
        raise UsageError(f"--global-batch-size {size} does not divide among {parts}. Use a multiple of {unit}: {near}.")
    return config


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
    return ModelSource(name=_BUILT_IN, config=config)


def _model_and_tokenizer(config: TrainConfig, earlier: Path | None, record: dict[str, Any]) -> tuple[ModelSource, Any]:
    side_files = [MTP_FILE] if config.mtp_num_layers else []
    source = find_model(config.model, side_files=side_files) if config.model else None
    tokenizer = _find_tokenizer(config, source, earlier, record)
    fitted = byte_tokenizer() if tokenizer is None else tokenizer
    source = source or _built_in_model(len(fitted))
    if earlier:
        source = for_resuming(source, earlier)
    # A stored run may have grown its vocabulary for the byte tokenizer, although its data was already tokens.
    if tokenizer is not None or (record and record["model"].get("vocab_size") == len(fitted)):
        source = fit_tokenizer(source, fitted)
    if tokenizer is not None and source.weights is None:
        text = source.config.get_text_config()
        for key in ("bos_token_id", "eos_token_id"):
            token = getattr(tokenizer, key)
            setattr(text, key, token if token is not None and token < text.vocab_size else None)
    return source, tokenizer


def _find_tokenizer(
    config: TrainConfig, source: ModelSource | None, earlier: Path | None, record: dict[str, Any]
) -> Any:
    """None if the data is already tokens, and neither --tokenizer nor the model says whose they are."""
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


def _check_sizes(source: ModelSource) -> None:
    """transformers builds these models, and they then fail in the first forward pass."""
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


def _resolve_for_model(config: ResolvedConfig, source: ModelSource) -> ResolvedConfig:
    if config.lora_rank and source.weights is None and not config.lora_merge:
        raise UsageError(
            "An adapter is of no use without its base model, and this one has random weights. "
            "Give --model trained weights, or add --lora-merge."
        )
    limit = position_limit(source)
    built_in, stored = config.model is None, source.adapter or {}
    config = _fill(
        config,
        seq_len=min(128 if built_in else 1024, limit),
        lr=3e-3 if built_in else 2e-5 if source.weights and not config.lora_rank else 3e-4,
        lora_alpha=stored.get("lora_alpha") if stored.get("r") == config.lora_rank else 2.0 * config.lora_rank or None,
    )
    if config.seq_len > limit:
        raise UsageError(
            f"--seq-len {config.seq_len} is more than the {limit} positions of {source.name}. "
            "Use fewer, or raise max_position_embeddings in a copy of its config.json."
        )
    return config


def _resolve_micro_batch(config: ResolvedConfig, world_size: int) -> ResolvedConfig:
    share = config.global_batch_size // (config.layout.data_size(world_size))
    most = max(1, _MICRO_BATCH_TOKENS // config.seq_len)
    if config.pp > 1:
        most = min(most, max(1, share // (_MICRO_BATCHES_A_STAGE * config.pp)))
    return _fill(config, micro_batch_size=max(size for size in range(1, most + 1) if share % size == 0))


def _resolve_length(config: ResolvedConfig, samples_per_epoch: int) -> ResolvedConfig:
    if config.steps is None:
        demo = config.epochs is None and not config.data
        # The margin keeps 1.1 * 100 from becoming 111.
        steps = math.ceil((config.epochs or 1) * samples_per_epoch / config.global_batch_size - 1e-9)
        config = replace(config, steps=_DEMO_STEPS if demo else max(1, steps), epochs=None)
    sample = min(112 if config.model is None else 32, config.seq_len)
    config = _fill(config, warmup_steps=min(2000, config.steps // 20), sample_tokens=sample)
    if config.eval_data or config.eval_fraction:
        config = _fill(config, eval_interval=max(10, config.steps // 10))
    return config
