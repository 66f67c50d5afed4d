"""Values for the settings that a config leaves at None. They depend on the machine, the model and the data.

Each function returns the config with some more of them filled in. `prepare_job` calls them in the order of this file.
"""

import math
from dataclasses import replace
from typing import Any, Literal, cast

import torch

from gradloom.core.errors import UsageError, abridged, counted
from gradloom.data.shards import BUILT_IN_DATA
from gradloom.engine.options import traces_whole_blocks
from gradloom.hf.loading import ModelSource, position_limit
from gradloom.kernels.runtime import require as require_kernels
from gradloom.launch.environment import torchrun_world_size, under_torchrun
from gradloom.launch.rendezvous import visible_gpus
from gradloom.train.config import TrainConfig
from gradloom.train.model import BUILT_IN_MODEL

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


def _fill(config: TrainConfig, **defaults: Any) -> ResolvedConfig:
    """Sets those of the named settings that are still None."""
    unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return cast(ResolvedConfig, replace(config, **unset))


def resolve_machine(requested: TrainConfig) -> tuple[ResolvedConfig, int]:
    """Chooses the device, the dtype and whether to tune. Also returns the number of ranks."""
    gpus = visible_gpus()
    if requested.device == "cuda" and not gpus:
        raise UsageError("--device cuda: PyTorch sees no GPU here. Leave the flag out to train on the CPU.")
    config = _fill(requested, device="cuda" if gpus else "cpu")
    on_gpu = config.device == "cuda"
    if config.cuda_graph and not on_gpu:
        raise UsageError("--cuda-graph needs a GPU, and this run is on the CPU. Leave the flag out.")
    if config.kernels:
        require_kernels(torch.device(config.device))
    has_bf16 = on_gpu and torch.cuda.get_device_capability(0) >= (8, 0)
    config = _fill(config, dtype="bf16" if has_bf16 else "fp32", tune=on_gpu)
    if not config.tune:
        can_compile = config.recompute != "selective" or traces_whole_blocks(config.layout)
        config = _fill(config, compile=on_gpu and can_compile)
    if under_torchrun():
        world_size = torchrun_world_size(config.nproc)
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


def inherit(config: ResolvedConfig, record: dict[str, Any]) -> ResolvedConfig:
    """What was left open keeps the value that it had in the run that this one resumes or follows."""
    settings = record["settings"]
    if settings["loss"] == config.loss:
        config = _fill(
            config,
            seq_len=record["data"]["seq_len"],
            global_batch_size=settings["global_batch_size"],
            lr=settings["lr"],
        )
    if not config.continue_from:
        return config
    earlier_data = [source["name"] for source in record["data"]["sources"]]
    if not config.data and earlier_data != [BUILT_IN_DATA]:
        raise UsageError(
            f"--continue-from needs --data, the data to go on with. The earlier run read {abridged(earlier_data)}."
        )
    if record["model_name"] != BUILT_IN_MODEL:
        config = _fill(config, model=record["model_name"])
    return _fill(config, tokenizer=record.get("tokenizer_name"))


def resolve_batch(config: ResolvedConfig, world_size: int) -> ResolvedConfig:
    data_ranks = config.layout.data_size(world_size)
    unit = data_ranks * (config.micro_batch_size or 1)
    config = _fill(config, global_batch_size=math.ceil((24 if config.model is None else 8) / unit) * unit)
    size = config.global_batch_size
    if size % unit:
        parts = counted(data_ranks, "data rank")
        if config.micro_batch_size:
            parts += f" x --micro-batch-size {config.micro_batch_size}"
        near = " or ".join(str(count * unit) for count in (size // unit, size // unit + 1) if count)
        raise UsageError(f"--global-batch-size {size} does not divide among {parts}. Use a multiple of {unit}: {near}.")
    return config


def resolve_for_model(config: ResolvedConfig, source: ModelSource) -> ResolvedConfig:
    if config.lora_rank and source.weights is None and not config.lora_merge:
        raise UsageError(
            "An adapter is of no use without its base model, and this one has random weights. "
            "Give --model trained weights, or add --lora-merge."
        )
    limit = position_limit(source)
    if config.model is None:
        config = _fill(config, seq_len=128, lr=3e-3)
    if config.loss == "dpo":  # With dropout, a model would differ from its reference before any update.
        config = _fill(replace(config, dropout=False, pack=False), lr=1e-5 if config.lora_rank else 1e-6)
    trains_stored_weights = source.weights and not config.lora_rank
    config = _fill(config, seq_len=min(1024, limit), lr=2e-5 if trains_stored_weights else 3e-4)
    if source.adapter and source.adapter.get("r") == config.lora_rank:
        config = _fill(config, lora_alpha=source.adapter.get("lora_alpha"))
    elif config.lora_rank:
        config = _fill(config, lora_alpha=2.0 * config.lora_rank)
    if config.seq_len > limit:
        raise UsageError(
            f"--seq-len {config.seq_len} is more than the {limit} positions of {source.name}. "
            "Use fewer, or raise max_position_embeddings in a copy of its config.json."
        )
    return config


def resolve_micro_batch(config: ResolvedConfig, world_size: int) -> ResolvedConfig:
    """Takes the largest divisor of a data rank's share that is within the token limit and keeps a pipeline busy."""
    share = config.global_batch_size // (config.layout.data_size(world_size))
    most = max(1, _MICRO_BATCH_TOKENS // config.sample_size)
    if config.pp > 1:
        most = min(most, max(1, share // (_MICRO_BATCHES_A_STAGE * config.pp)))
    return _fill(config, micro_batch_size=max(size for size in range(1, most + 1) if share % size == 0))


def resolve_length(config: ResolvedConfig, samples_per_epoch: int) -> ResolvedConfig:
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
