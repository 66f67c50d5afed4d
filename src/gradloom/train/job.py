"""Checks a config against the model, the data and the machine, and fills in what it left open. Starts no rank."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradloom.context_parallel.checks import check_cp
from gradloom.core.config import OFFLOAD_ON_CPU
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer, fingerprint, prepare
from gradloom.data.config import DataConfig
from gradloom.data.dataset import Dataset
from gradloom.data.processor import Processor
from gradloom.fp8 import choice
from gradloom.hf.loading import ModelSource, position_limit, quiet_transformers
from gradloom.launch.environment import is_main_process
from gradloom.launch.ranks import run_on_ranks
from gradloom.launch.rendezvous import World
from gradloom.model.dtypes import compute_dtypes
from gradloom.model.info import ModelInfo
from gradloom.pipeline.stages import plan_pipeline
from gradloom.train import defaults
from gradloom.train.config import TrainConfig
from gradloom.train.defaults import ResolvedConfig
from gradloom.train.images import TowerLoad, check_image_options, find_processor
from gradloom.train.model import assemble_model, check_sizes, find_model_and_tokenizer
from gradloom.train.padding import PaddingBehaviour, padding_behaviour
from gradloom.train.record import earlier_run, goes_on_in_place, is_own

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that a rank needs. It is small, and is pickled to the ranks."""

    config: ResolvedConfig
    world_size: int
    source: ModelSource
    tokenizer: Any
    """The tokenizer to save with the model. It is None for data that is already tokens of an unknown origin."""
    data: Dataset
    parameters: int
    trainable: int
    trim_padding: bool | tuple[int, ...]
    """The argument of `Dataset.batch` that keeps padding from this model."""
    lengths_vary: bool
    """Each micro-batch has the exact length of its sample, so there is no end of new shapes."""
    eval_micro_batch_size: int
    decays_by_shape: bool
    """Set for a run that began when every tensor of two dimensions decayed, and whose optimizer has those groups."""
    notes: tuple[str, ...]
    """What the user should hear about the input."""
    pipeline: str | None = None
    """The pipeline's schedule, and each stage's blocks."""
    micro_batch_matters: bool = False
    """Whether the results depend on which samples share a micro-batch, so that its size isn't free to choose."""
    choice: str = ""
    """What the trainer has chosen for itself, as a line for the user."""
    processor: Processor | None = None
    """It is set if the data has images, or if the run changes the settings of the model's processor."""
    tower_load: TowerLoad = TowerLoad()  # noqa: RUF009
    tower_cuts: tuple[int, ...] = ()
    """The pipeline's split points, if they allow for the images of this data."""

    @property
    def saved_tokenizer(self) -> Any:
        """The `tokenizer` of checkpoints and the export. A processor saves its own settings too."""
        return self.processor or self.tokenizer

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


def prepare_job(requested: TrainConfig, *, held_out_only: bool = False, data_version: int = fingerprint.VERSION) -> Job:
    """Raises UsageError for any input that can't work, the cheapest checks first. Tokenises the data.

    `data_version` is for a new run. One that resumes keeps the version that it began with.
    """
    # 1. The ranks and the batch.
    config, world_size = defaults.resolve_machine(requested)
    smallest_batch = config.layout.data_size(world_size) * (config.micro_batch_size or 1)
    if held_out_only:
        config = replace(config, global_batch_size=smallest_batch)
    checkpoint, record = earlier_run(config.out, config.continue_from)
    if record:
        config = defaults.inherit(config, record)
    min_samples = 0 if held_out_only else config.global_batch_size or smallest_batch
    config = defaults.resolve_batch(config, world_size)

    with quiet_transformers():
        # 2. The model, on the meta device.
        source, tokenizer = find_model_and_tokenizer(config, checkpoint, record)
        check_sizes(source)
        config = defaults.resolve_for_model(config, source)
        model, stored = assemble_model(config, source)
        _check_layout(model, config)
        notes = list(stored.notes)
        if config.fp8 != "none":
            notes.append(_describe_fp8(model, config))
        padding = padding_behaviour(model)

        # 3. The data.
        preparation = _DataPreparation(
            config=config,
            source=source,
            tokenizer=tokenizer,
            processor=find_processor(config, source, tokenizer),
            padding=padding,
            min_samples=min_samples,
            stored=record["data"] if is_own(checkpoint, config.out) else None,
        )
        data = preparation.load_as_stored()
        if data is None:
            # Without --seq-len, the samples grow to hold the longest conversation.
            max_seq_len = position_limit(source) if requested.seq_len is None else None
            data = preparation.load(data_version, max_seq_len=max_seq_len)
            if tokenizer is not None and not held_out_only:
                _check_tokenizer_fits(tokenizer, data)

    # 4. The settings that depend on the data.
    config = replace(config, seq_len=data.seq_len)
    check_image_options(requested, data, preparation.processor)
    tower_load = TowerLoad.of(model, data)
    if tower_load.note:
        notes.append(tower_load.note)
    if data.processor is not None:
        config = replace(config, cuda_graph=False)
    pipeline, tower_cuts = plan_stages(model, config, tower_load)
    if not held_out_only and data.samples_per_epoch < config.global_batch_size:  # Only the default can be too large.
        config = replace(config, global_batch_size=data.samples_per_epoch // smallest_batch * smallest_batch)
    config = defaults.resolve_micro_batch(config, world_size)
    if config.device == "cpu" and (config.offload_optimizer or config.offload_weights or config.recompute == "offload"):
        notes.append(OFFLOAD_ON_CPU)
    if tokenizer is None:
        notes.append("The data is already tokens, so the model is saved without a tokenizer. --tokenizer adds theirs.")
    if data.chat and config.pack and not data.pack:
        notes.append(f"Each conversation gets a sample of its own, since {preparation.why_unpacked(data.seq_len)}.")
    single_samples = padding.needs_single_samples(data.seq_len)
    if single_samples and data.pairs:
        raise UsageError("--loss dpo pads a pair to one length, on which this model's results can depend.")
    if single_samples and data.is_padded and config.micro_batch_size > 1:
        config = replace(config, micro_batch_size=1)
        notes.append("Each micro-batch holds one sample, since this model's results can depend on its padded length.")
    lengths_vary = padding.sees_padding and (data.is_padded or data.held_out.has_chat)
    if lengths_vary:
        # A recurrent block would be compiled again for each length, and no CUDA graph would ever be replayed.
        config = replace(config, compile=bool(requested.compile), cuda_graph=bool(requested.cuda_graph))
    one_conversation_each = (data.chat or data.held_out.has_chat) and not data.pack
    return Job(
        config=defaults.resolve_length(config, data.samples_per_epoch),
        world_size=world_size,
        source=source,
        tokenizer=tokenizer,
        data=data,
        parameters=sum(param.numel() for param in model.parameters()),
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        trim_padding=padding.trimming(data.seq_len, one_conversation_each=one_conversation_each),
        lengths_vary=lengths_vary,
        eval_micro_batch_size=1 if single_samples else config.micro_batch_size,
        decays_by_shape=record.get("decays_by_shape", False),
        notes=tuple(notes),
        pipeline=pipeline,
        micro_batch_matters=(single_samples and data.is_padded) or has_router_loss(config, source),
        processor=preparation.processor if config.image_settings else data.processor,
        tower_load=tower_load,
        tower_cuts=tower_cuts,
    )


def has_router_loss(config: TrainConfig, source: ModelSource) -> bool:
    """Whether the model adds a router loss of its own, which it computes over each micro-batch."""
    return config.balance == "model" or bool(getattr(source.config.get_text_config(), "output_router_logits", False))


def _check_layout(model: Any, config: ResolvedConfig) -> None:
    """Raises if the model can't be sharded as the layout says."""
    if config.tp > 1:
        from gradloom.tensor_parallel.plan import slicings

        slicings(model, config.tp, sequence_parallel=config.sequence_parallel)
    if config.cp > 1:
        check_cp(ModelInfo.of(model))
    plan_stages(model, config, TowerLoad())


def plan_stages(model: Any, config: TrainConfig, tower_load: TowerLoad) -> tuple[str | None, tuple[int, ...]]:
    """Returns a job's `pipeline` and its `tower_cuts`."""
    if config.pp == 1:
        return None, ()
    cuts = config.pp_cuts or None
    load = tower_load.per_token
    plan = plan_pipeline(ModelInfo.of(model), config.layout, config.pp_schedule, cuts, config.pp_shared, load)
    return str(plan), tuple(plan.split_points) if load and not cuts else ()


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


def _describe_fp8(model: Any, config: ResolvedConfig) -> str:
    if config.device == "cuda" and (lacking := choice.unavailable(torch.device("cuda"))):
        raise UsageError(f"--fp8 needs {lacking}. Leave it out.")
    if config.device == "cuda" and config.dtype != "bf16":
        raise UsageError("On a GPU, --fp8 needs --dtype bf16.")
    dtype = torch.bfloat16 if config.dtype == "bf16" else torch.float32
    sets = choice.choose(model, compute_dtypes(model, dtype), dtype, config.fp8_include, config.fp8_exclude)
    sizes = [layer.weight.numel() for layers in sets for layer in layers.values()]
    share = sum(sizes) / sum(param.numel() for param in model.parameters())
    note = f"{len(sizes):,} linear layers, with {share:.0%} of the parameters, run in FP8."
    return f"{note} {choice.ON_CPU}" if config.device == "cpu" else note


@dataclass(frozen=True, kw_only=True)
class _DataPreparation:
    """Prepares the data as one model needs it."""

    config: ResolvedConfig
    source: ModelSource
    tokenizer: Any
    processor: Processor | None
    padding: PaddingBehaviour
    min_samples: int
    stored: dict[str, Any] | None
    """The data's fingerprint in the checkpoint from which this run resumes, if it does."""

    def load_as_stored(self) -> Dataset | None:
        """The samples of a run that resumes. None for a new run, and for one that goes on in place with other data."""
        if self.stored is None:
            return None
        # A run that began without a processor may have skipped the records that have images.
        reader = self if "images" in self.stored or self._goes_on_in_place else replace(self, processor=None)
        data = reader.load(self.stored["version"], max_seq_len=None)
        if self._goes_on_in_place and fingerprint.fingerprint_changes(self.stored, data.fingerprint):
            return None
        return data

    def load(self, version: int, max_seq_len: int | None) -> Dataset:
        load = partial(
            prepare,
            tokenizer=byte_tokenizer() if self.tokenizer is None else self.tokenizer,
            seq_len=self.config.seq_len,
            max_seq_len=max_seq_len,
            vocab_size=self.source.config.get_text_config().vocab_size,
            seed=self.config.seed,
            min_samples=self.min_samples,
            progress=is_main_process(),
            timeout=self.config.timeout,
            version=version,
            processor=self.processor if version > 1 else None,
        )
        unpacked = replace(self.config.part(DataConfig), pack=False)
        if not self.config.pack or self.why_unpacked(self.config.seq_len):
            return load(unpacked)
        data = load(replace(unpacked, pack=True))
        # The samples may have grown to a length at which this model can't be packed.
        return load(unpacked) if self.why_unpacked(data.seq_len) else data

    def why_unpacked(self, seq_len: int) -> str | None:
        """Why conversations can't share a sample, or None if they can. A run that resumes packs as it did before."""
        packed_before = self.stored["pack"] if self.stored else None
        if packed_before:
            return None
        if self.padding.unpacked:
            return f"this model can't keep packed ones apart: {self.padding.unpacked}"
        if self.padding.switches_rope(seq_len):
            return "a long one would change this model's rotary embedding for those beside it"
        if packed_before is False and not self._goes_on_in_place:
            return "this run began that way"
        return None

    @property
    def _goes_on_in_place(self) -> bool:
        return goes_on_in_place(self.config.out, self.config.continue_from)
