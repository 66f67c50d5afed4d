"""What `gradloom plan` can be told. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, flag
from gradloom.engine.options import Options, recompute_argument
from gradloom.planner.hardware import GPUS, Hardware

Recompute = Literal["none", "selective", "full", "offload"]


_POSITIVE = "gpus gpus_per_node gpu_memory_gib network_gbit_per_s global_batch_size micro_batch_size document_len"
_POSITIVE += " host_memory_gib"
_MOST_GPUS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    """Estimate each layout's memory, traffic and speed, and print the flags of the best that fits.

    Needs no GPU and no weights. A layout flag that you give is kept; the others are searched.
    """

    model: str
    """A hub name, a folder, or a config.json. Only the config is read."""
    gpus: int = 8
    """GPUs in the whole job."""
    gpu: str = "h100"
    """Such as h100, h200, b200, a100, l40s, rtx5090, rtx4090 or rtx3090."""
    gpus_per_node: int = 8
    """GPUs that share the fast link."""
    gpu_memory_gib: float | None = None
    """Default: that GPU's."""
    host_memory_gib: float | None = None
    """The host's memory that each GPU can offload to. Default: enough."""
    network_gbit_per_s: float | None = None
    """Between nodes, for each GPU. Default: what is usual for that GPU."""

    seq_len: int | None = None
    """Tokens in a sample. Default: 4096, or the model's limit if lower."""
    document_len: int | None = None
    """For packed sequences whose documents don't see each other: the length of a typical token's document."""
    images_per_sample: float = 0.0
    """The mean number of images in a sample. Their tokens are among --seq-len."""
    patches_per_image: int = 1024
    """The patches that the vision tower gets of an image. `gradloom train --dry-run` shows both figures."""
    train_towers: bool = False
    """Plan for training the vision tower too."""
    global_batch_size: int | None = None
    """Samples in a step. Default: about half a million tokens, and at least one sample for each GPU."""
    dtype: Literal["fp32", "bf16"] = "bf16"
    """The compute dtype."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which gradients travel."""
    fp8: Literal["none", "rowwise", "tensorwise"] = "none"
    """Run the large linear layers in FP8. --fp8 alone is rowwise."""
    compile: bool = True
    """Compiled blocks keep fewer activations."""
    kernels: bool = False
    """Count on gradloom's Triton kernels, which keep fewer still. Otherwise tuning may or may not turn them on."""
    lora_rank: int = 0
    """Plan for LoRA adapters of this rank on a frozen model."""
    lora_targets: tuple[str, ...] = ()
    """Layers to adapt. Default: every linear layer and every expert, but not the head or an MoE's routers."""
    quantize: Literal["nf4"] | None = None
    """Plan for frozen weights in 4 bits. A model that is published quantised needs no flag."""
    bucket_mib: float | None = None
    """The size of a gradient bucket. Default: the engine's."""

    zero: Literal[0, 1, 2, 3] | None = None
    """Default: searched."""
    replicas: int | None = None
    """Default: searched, without weight shards."""
    tp: int | None = None
    """Default: searched, within a node."""
    sequence_parallel: bool | None = None
    """Default: searched."""
    cp: int | None = None
    """Default: searched, down to 4096 tokens of a sample on each rank."""
    ep: int | None = None
    """Default: searched, for an MoE."""
    pp: int | None = None
    """Default: searched, between nodes. The figures are those of the stage that needs most."""
    pp_schedule: Literal["1f1b", "interleaved", "zbv"] | None = None
    """Default: searched."""
    weight_shards: int | None = None
    """Default: searched, within a node."""
    micro_batch_size: int | None = None
    """Default: searched."""
    recompute: Recompute | None = None
    """Default: searched."""
    recompute_blocks: int | None = None
    """Default: the fewest that leave room, or with --recompute all."""
    tile_tokens: int | None = None
    """Default: tiles only where recompute alone doesn't fit. 0 for never."""
    offload_weights: bool | None = None
    """Keep the blocks' frozen weights on the host. Default: only if nothing fits without."""
    offload_optimizer: bool | None = None
    """Keep masters and optimizer state on the host. Default: only if nothing fits without."""

    all: bool = False
    """Estimate and show every layout, also those that can't be the best."""
    json: bool = False
    """Print every layout as JSON, in bytes and seconds."""

    def __post_init__(self) -> None:
        if not self.model:
            raise UsageError("--model is empty. Give a hub name, a folder, or a config.json.")
        if self.gpu.lower() not in GPUS:
            raise UsageError(
                f"--gpu {self.gpu!r} is not known. Take the nearest of {', '.join(GPUS)}, and set --gpu-memory-gib."
            )
        for name in [
            *_POSITIVE.split(),
            "patches_per_image",
            "bucket_mib",
            "replicas",
            "tp",
            "cp",
            "ep",
            "pp",
            "weight_shards",
        ]:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{flag(name)} must be above 0, not {value}.")
        if (self.pp or 1) == 1 and self.pp_schedule not in (None, "1f1b"):
            raise UsageError("--pp-schedule has no effect without --pp.")
        if self.fp8 != "none" and (self.dtype != "bf16" or not self.hardware.has_fp8):
            raise UsageError("--fp8 needs --dtype bf16, and a GPU that is newer than an A100.")
        if not 0 <= self.images_per_sample < math.inf or (self.train_towers and not self.images_per_sample):
            raise UsageError(f"--images-per-sample must be above 0 here, not {self.images_per_sample:g}.")
        if self.gpus > _MOST_GPUS:
            raise UsageError(f"--gpus {self.gpus:,} is beyond the limit of {_MOST_GPUS:,}.")
        if self.seq_len is not None and self.seq_len < 2:
            raise UsageError(f"--seq-len must be at least 2, not {self.seq_len}.")
        if self.lora_rank < 0 or ((self.lora_targets or self.quantize) and not self.lora_rank):
            raise UsageError("LoRA and --quantize need a --lora-rank of at least 1.")
        layout = Layout(
            zero=self.zero or 0,
            replicas=self.replicas or 1,
            tp=self.tp or (2 if self.sequence_parallel else 1),
            sequence_parallel=bool(self.sequence_parallel),
            cp=self.cp or 1,
            ep=self.ep or 1,
            pp=self.pp or 1,
            weight_shards=self.weight_shards or 1,
        )
        layout.data_shards(self.gpus)
        Options(
            recompute=recompute_argument(self.recompute or "none"),
            recompute_blocks=self.recompute_blocks,
            tile_tokens=self.tile_tokens,
            offload_weights=bool(self.offload_weights),
            fp8=self.fp8 != "none",
            compile=self.compile,
        ).check(layout)

    @property
    def hardware(self) -> Hardware:
        gpu = GPUS[self.gpu.lower()]
        return gpu._replace(
            memory_gib=self.gpu_memory_gib or gpu.memory_gib,
            network_gbit_per_s=self.network_gbit_per_s or gpu.network_gbit_per_s,
        )
