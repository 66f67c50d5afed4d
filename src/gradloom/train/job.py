"""Checks a config against the model, the data and the machine, and fills in what it left open. Starts no rank."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradloom.context_parallel.checks import cuttable_decoder
from gradloom.core.config import OFFLOAD_ON_CPU
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer, fingerprint, prepare
from gradloom.data.config import DataConfig
from gradloom.data.dataset import Dataset
from gradloom.fp8 import choice
from gradloom.hf.loading import (
    ModelSource,
    position_limit,
    quiet_transformers,
)
from gradloom.launch.environment import is_main_process
from gradloom.launch.ranks import run_on_ranks
from gradloom.launch.rendezvous import World
from gradloom.model.dtypes import compute_dtypes
from gradloom.pipeline.stages import make_plan
from gradloom.train import defaults
from gradloom.train.config import TrainConfig
from gradloom.train.defaults import ResolvedConfig
from gradloom.train.model import assemble_model, check_sizes, find_model_and_tokenizer
from gradloom.train.padding import PaddingBehaviour, padding_behaviour
from gradloom.train.record import earlier_run, goes_on_in_place, is_own

T = TypeVar("T")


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
    lengths_vary: bool
    """Each micro-batch has the exact length of its sample, so there is no end of new shapes."""
    eval_micro_batch_size: int
    decays_by_shape: bool
    """Set for a run that began when every tensor of two dimensions decayed, and whose optimizer has those groups."""
    notes: tuple[str, ...]
    """What the user should hear about the input."""
    pipeline: str | None = None
    """The pipeline's schedule, and each stage's blocks."""

    @property
    def world(self) -> World:
        return World(size=self.world_size, device=self.config.device, timeout=self.config.timeout)

    def launch(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function(job, *args)` on every rank. Returns rank 0's result, or under torchrun this rank's."""
        return run_on_ranks(self.world, partial(self._run_here, function, *args))

    def _run_here(self, function: Callable[..., T], *args: Any) -> T:
        # cuDNN's attention takes up to a second to build a plan for each new length.
        without_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(without_cudnn) if self.lengths_vary else nullcontext():
            return function(self, *args)


def prepare_job(given: TrainConfig, *, held_out_only: bool = False, data_version: int = fingerprint.VERSION) -> Job:
    """Raises UsageError for any input that can't work, the cheapest checks first. Tokenises the data.

    `data_version` is for a new run. One that resumes keeps the version that it began with.
    """
    config, world_size = defaults.resolve_machine(given)
    smallest_batch = config.layout.data_size(world_size) * (config.micro_batch_size or 1)
    if held_out_only:
        config = replace(config, global_batch_size=smallest_batch)
    earlier, record = earlier_run(config.out, config.continue_from)
    resumes = is_own(earlier, config.out)
    if record:
        config = defaults.inherit(config, record)
    min_samples = 0 if held_out_only else config.global_batch_size or smallest_batch
    config = defaults.resolve_batch(config, world_size)
    with quiet_transformers():
        source, tokenizer = find_model_and_tokenizer(config, earlier, record)
        check_sizes(source)
        config = defaults.resolve_for_model(config, source)
        model, stored = assemble_model(config, source)
        if config.tp > 1:
            from gradloom.tensor_parallel.plan import slicings

            slicings(model, config.tp, sequence_parallel=config.sequence_parallel)
        if config.cp > 1:
            cuttable_decoder(model)
        pipeline = None
        if config.pp > 1:
            pipeline = str(
                make_plan(model, config.layout, config.pp_schedule, config.pp_cuts or None, config.pp_shared)
            )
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
    if tokenizer is not None and not resumes and not held_out_only:
        _check_tokenizer_fits(tokenizer, data)
    config = replace(config, seq_len=data.seq_len)
    if not held_out_only and data.samples_per_epoch < config.global_batch_size:  # Only the default can be too large.
        config = replace(config, global_batch_size=data.samples_per_epoch // smallest_batch * smallest_batch)
    config = defaults.resolve_micro_batch(config, world_size)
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
    lengths_vary = padding.sees_padding and (data.is_padded or data.held_out.has_chat)
    if lengths_vary:
        # A recurrent block would be compiled again for each length, and no CUDA graph would ever be replayed.
        config = replace(config, compile=bool(given.compile), cuda_graph=bool(given.cuda_graph))
    has_chat = data.chat or data.held_out.has_chat
    return Job(
        config=defaults.resolve_length(config, data.samples_per_epoch),
        world_size=world_size,
        source=source,
        tokenizer=tokenizer,
        data=data,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        padding={"trim_padding": padding.trimming(data.seq_len, one_conversation_each=has_chat and not data.pack)},
        lengths_vary=lengths_vary,
        eval_micro_batch_size=1 if single_samples else config.micro_batch_size,
        decays_by_shape=record.get("decays_by_shape", False),
        notes=tuple(notes),
        pipeline=pipeline,
    )


def _check_tokenizer_fits(tokenizer: Any, data: Dataset) -> None:
    """Refuses data from which the model would learn what its saved tokenizer can't read, or never learn to stop."""
    for source in data.stats["train"]:
        largest = source["largest_token"]
        if largest >= len(tokenizer) and largest > max(tokenizer.get_vocab().values()):
            raise UsageError(
                f"{source['name']} holds the token {largest:,}, which the tokenizer that would be saved with the model "
                "doesn't have. Name the tokenizer that made those tokens with --tokenizer."
            )
        if source["has_endless_answers"]:
            raise UsageError(
                f"The answers in {source['name']} end in no token to stop on, so the model would never stop. Set an "
                "eos_token in a copy of the tokenizer, and name that with --tokenizer."
            )


def _describe_fp8(model: Any, config: ResolvedConfig) -> list[str]:
    if config.device == "cuda" and (lacking := choice.unavailable(torch.device("cuda"))):
        raise UsageError(f"--fp8 needs {lacking}. Leave it out.")
    if config.device == "cuda" and config.dtype != "bf16":
        raise UsageError("On a GPU, --fp8 needs --dtype bf16.")
    dtype = torch.bfloat16 if config.dtype == "bf16" else torch.float32
    sets = choice.choose(model, compute_dtypes(model, dtype), dtype, config.fp8_include, config.fp8_exclude)
    sizes = [layer.weight.numel() for layers in sets for layer in layers.values()]
    share = sum(sizes) / sum(param.numel() for param in model.parameters())
    on_cpu = f" {choice.ON_CPU}" * (config.device == "cpu")
    return [f"{len(sizes):,} linear layers, with {share:.0%} of the parameters, run in FP8.{on_cpu}"]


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
            progress=is_main_process(),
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
