"""Checks a config against the model, the data and the machine, and fills in what it left open. Starts no rank."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

import torch

from gradloom.attention.probe import behaviour_of, find_decoder
from gradloom.checkpoint.folders import list_checkpoints, local_folder, newest_checkpoint
from gradloom.checkpoint.reader import read_extra
from gradloom.context_parallel.checks import cuttable_decoder
from gradloom.core.config import OFFLOAD_ON_CPU
from gradloom.core.errors import DamagedCheckpoint, UsageError
from gradloom.data import byte_tokenizer, prepare
from gradloom.data.config import DataConfig
from gradloom.data.dataset import Dataset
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
from gradloom.modules.dtypes import compute_dtypes
from gradloom.modules.experts import find_routers
from gradloom.modules.layers import language_model
from gradloom.pipeline.stages import make_plan
from gradloom.train.config import TrainConfig, under_torchrun, with_flags
from gradloom.train.folder import RunFolder
from gradloom.train.model import assemble_model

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
    data: Dataset
    parameters: int
    trainable: int
    padding: dict[str, bool]
    """How batches keep their padding from this model; see `Dataset.batch`."""
    decays_by_shape: bool
    """Set for a run that began when every tensor of two dimensions decayed, and whose optimizer has those groups."""
    notes: tuple[str, ...]
    """What the user should hear about the input."""
    pipeline: str | None = None
    """Its schedule, and each stage's blocks."""


def prepare_job(given: TrainConfig, *, held_out_only: bool = False) -> Job:
    """Raises UsageError for any input that can't work, the cheapest checks first. Tokenises the data."""
    config, world_size = _resolve_machine(given)
    if held_out_only:
        config = replace(config, global_batch_size=config.layout.data_size(world_size) * (config.micro_batch_size or 1))
    earlier, extra = earlier_run(config)
    if config.continue_from and extra.get("model_name") != _BUILT_IN:
        config = _fill(config, model=extra["model_name"])
    if config.continue_from:
        config = _fill(config, tokenizer=extra.get("tokenizer_name"))
    config = _resolve_batch(config, world_size)
    with quiet_transformers():
        source, tokenizer = _model_and_tokenizer(config, earlier)
        config = _resolve_for_model(config, source, world_size)
        model, stored = assemble_model(config, source)
        if config.tp > 1:
            from gradloom.tensor_parallel.plan import slicings

            slicings(model, config.tp, sequence_parallel=config.sequence_parallel)
        if config.cp > 1:
            cuttable_decoder(model)
        pipeline = _describe_pipeline(model, config) if config.pp > 1 else None
        fp8 = _describe_fp8(model, config) if config.fp8 != "none" else []
        unpacked = _why_unpacked(model, config, extra.get("data", {}).get("pack"))
        data = prepare(
            replace(config.part(DataConfig), pack=config.pack and not unpacked),
            tokenizer,
            seq_len=config.seq_len,
            vocab_size=source.config.get_text_config().vocab_size,
            seed=config.seed,
            min_samples=0 if held_out_only else config.global_batch_size,
            progress=not under_torchrun() or os.environ["RANK"] == "0",
            timeout=config.timeout,
        )
    notes = [*stored.notes, *fp8]
    if config.device == "cpu" and (config.offload_optimizer or config.recompute == "offload"):
        notes.append(OFFLOAD_ON_CPU)
    if data.chat and config.pack and unpacked:
        notes.append(f"Each conversation gets a sample of its own, since {unpacked}.")
    return Job(
        config=_resolve_length(config, data.samples_per_epoch),
        world_size=world_size,
        source=source,
        tokenizer=tokenizer,
        data=data,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        padding=padding_for(model, config.seq_len, packed=data.pack) if data.chat or data.held_out.has_chat else {},
        decays_by_shape=bool(extra) and extra.get("decays_by_shape", True),
        notes=tuple(notes),
        pipeline=pipeline,
    )


def _describe_pipeline(model: Any, config: ResolvedConfig) -> str:
    try:
        return str(make_plan(model, config.layout, config.pp_schedule, config.pp_cuts or None, config.pp_shared))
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


def _why_unpacked(model: Any, config: ResolvedConfig, packed_before: bool | None) -> str | None:
    """A resumed run keeps its samples, whatever an earlier release knew of its model."""
    reason = behaviour_of(find_decoder(language_model(model)), config.device).unpacked
    if reason and not packed_before:
        return f"this model can't keep packed ones apart: {reason}"
    return "this run began that way" if packed_before is False and not config.continue_from else None


def earlier_run(config: TrainConfig) -> tuple[Path | None, dict[str, Any]]:
    """The newest whole checkpoint that this run goes on from, if there is one, and what it records of its run."""
    own = RunFolder(config.out).checkpoints if config.out else None
    for path in reversed(list_checkpoints(own)) if own else ():
        with suppress(DamagedCheckpoint):
            return path, run_record(path, read_extra(path))
    if config.continue_from is None:
        return None, {}
    if (found := newest_checkpoint(local_folder(config.continue_from, "--continue-from"))) is None:
        raise UsageError(f"--continue-from {config.continue_from} holds no checkpoint. Name a run's folder, or one.")
    return found, run_record(found, read_extra(found))


def run_record(checkpoint: Path, extra: Any) -> dict[str, Any]:
    if not isinstance(extra, dict) or "gradloom_train" not in extra:
        raise UsageError(
            f"{checkpoint} was not written by `gradloom train`, so it can't be resumed. Name another --out, and to "
            "start from its weights, pass it as --model."
        )
    return extra


def padding_for(model: Any, seq_len: int, *, packed: bool) -> dict[str, bool]:
    """Padding is on the right, where causal attention never sees it. A mixture's balancing does, and so does a
    rotary embedding that scales with the row's length; and of other models nothing is known."""
    lm: Any = language_model(model)
    text = lm.config.get_text_config()
    ropes = getattr(text, "rope_parameters", None) or {}
    ropes = [ropes, *(rope for rope in ropes.values() if isinstance(rope, dict))]
    stretches = any(
        rope.get("rope_type") == "longrope" and seq_len > rope.get("original_max_position_embeddings", 0)
        for rope in ropes
    )
    sees_row = stretches or behaviour_of(find_decoder(lm)).unpacked is not None
    return {
        "mask_padding": sees_row or bool(getattr(text, "output_router_logits", False) or find_routers(lm)),
        "trim_padding": sees_row and not packed,
    }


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
    )
    return ModelSource(name=_BUILT_IN, config=config)


def _model_and_tokenizer(config: TrainConfig, earlier: Path | None) -> tuple[ModelSource, Any]:
    side_files = [MTP_FILE] if config.mtp_num_layers else []
    source = find_model(config.model, side_files=side_files) if config.model else None
    name = config.tokenizer or (tokenizer_of(source) if source and source.weights else "bytes")
    tokenizer = byte_tokenizer() if name == "bytes" else load_tokenizer(name)
    source = source or _built_in_model(len(tokenizer))
    source = fit_tokenizer(for_resuming(source, earlier) if earlier else source, tokenizer)
    if source.weights is None:
        text = source.config.get_text_config()
        for key in ("bos_token_id", "eos_token_id"):
            token = getattr(tokenizer, key)
            setattr(text, key, token if token is not None and token < text.vocab_size else None)
    return source, tokenizer


def _resolve_for_model(config: ResolvedConfig, source: ModelSource, world_size: int) -> ResolvedConfig:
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
