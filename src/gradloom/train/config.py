"""Everything that `gradloom train` can be told. Imports no torch, so that `--help` is quick.

`TrainConfig` is flat: each field is one flag and one YAML key. Its base classes are the groups of the help page.
A field left at None gets a value that suits the model and the device; see `gradloom.train.job`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from gradloom.core.config import Layout, Overlap
from gradloom.core.errors import NoEffectError, Option, OptionError
from gradloom.data.config import DataConfig
from gradloom.engine.options import Options, recompute_argument
from gradloom.launch.environment import under_torchrun

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model to train."""

    model: str | None = None
    """A hub name, a config.json (random weights), or the folder of a model, an adapter, a checkpoint or a run.
    Default: a small Llama with random weights."""
    base_model: str | None = None
    """If --model is an adapter, or a LoRA run or its checkpoint: the folder or hub name of the model that it was
    trained on, if that has moved."""
    continue_from: str | None = None
    """Go on from this run or checkpoint with other data, keeping the optimizer's state and the training settings. In
    another --out that is a new phase, with its own steps. In the same one the run goes on from where it was."""
    tokenizer: str | None = None
    """A hub name, a folder, or `bytes`. Default: the model's own; `bytes` for random weights."""
    dropout: bool = True
    """Keep the model's dropout. Without it, every layout gives the same losses."""
    freeze: tuple[str, ...] = ()
    """Don't train the parameters whose names, or those of modules around them, match one of these globs."""
    train_towers: bool = False
    """Train the vision tower and its projector too, or with --lora-rank, adapters on them."""
    beta: float = 0.1
    """How closely --loss dpo holds the model to the one that it starts from."""
    mtp_num_layers: int = 0
    """Multi-token prediction depths to add."""
    mtp_head: bool = False
    """Also train the multi-token prediction head that the checkpoint came with."""
    mtp_loss_scaling_factor: float = 0.1
    """The weight of the mean of the depths' losses."""
    balance: Literal["model", "global", "bias"] | None = None
    """Keep an MoE's experts evenly loaded: by the model's own router loss, by a loss over the global batch, or by
    its routers' bias. Default: only what the model's config turns on."""
    balance_rate: float | None = None
    """The weight of the global loss, by default 0.01, or the bias's step, by default 0.001."""
    lora_rank: int = 0
    """Freeze the model and train LoRA adapters of this rank. Needs peft."""
    lora_alpha: float | None = None
    """Adapters are scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: float = 0.0
    """Dropout on the adapters' inputs."""
    lora_targets: tuple[str, ...] = ()
    """Layers to adapt, such as q_proj v_proj. Default: all-linear, which is every linear layer and every expert, but
    not the head or an MoE's routers."""
    lora_merge: bool = False
    """Write the full model with the adapters merged in, instead of an adapter."""
    quantize: Literal["nf4"] | None = None
    """Store the frozen linear and expert weights in 4 bits: with --lora-rank, QLoRA. A model that is published
    quantised needs no flag."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """How long to train, and on how much at once."""

    steps: int | None = None
    """Optimizer steps. Default: one epoch, or a short demonstration without --data."""
    epochs: float | None = None
    """Passes over the data, instead of --steps."""
    seq_len: int | None = None
    """Tokens in a sample. Default: 1024 (128 for the built-in model), or more to hold the longest conversation
    and to keep a conversation's examples together, within the model's limit."""
    global_batch_size: int | None = None
    """Samples in a step, over all ranks: for --loss dpo, pairs. Default: 8 (24 for the built-in model), rounded up to
    divide among the ranks, or fewer if the data has no more."""
    micro_batch_size: int | None = None
    """Samples in one forward pass of one rank. Default: chosen on a GPU. On a CPU, as many as fit in 4096 tokens, and
    leave each stage of --pp four micro-batches."""
    seed: int = 0
    """Decides the initial weights, the order of the data, and dropout."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimizer and its learning-rate schedule."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon updates the blocks' matrices with Muon, scaled to AdamW's size, and the rest with AdamW, at one rate."""
    lr: float | None = None
    """The peak rate. Default: 2e-5 for trained weights, 3e-4 for random ones or LoRA, 3e-3 for the built-in model.
    With --loss dpo, 1e-6, or 1e-5 for LoRA."""
    schedule: Literal["cosine", "constant", "wsd"] = "cosine"
    """What follows the warm-up. wsd holds the peak rate, then falls in a straight line."""
    warmup_steps: int | None = None
    """Steps over which the rate rises to its peak. Default: a twentieth of the run, at most 2000."""
    decay_fraction: float = 0.2
    """The share of the run, at its end, in which wsd decays."""
    min_lr_ratio: float = 0.1
    """The last step's rate, as a share of the peak."""
    weight_decay: float = 0.1
    """Applies to matrices, not to biases and norms."""
    adam_beta1: float = 0.9
    """The decay of the gradient's running mean."""
    adam_beta2: float = 0.95
    """The decay of the squared gradient's running mean."""
    adam_eps: float = 1e-8
    """Added to AdamW's denominator."""
    muon_momentum: float = 0.95
    """The decay of Muon's running mean."""
    clip_grad: float = 1.0
    """The largest global gradient norm; 0 turns clipping off."""
    max_skipped_steps: int = 5
    """Stop after this many steps in a row with a non-finite gradient."""
    skip_spikes: float | None = None
    """Skip a step whose gradient norm is over this many times the median of the last 16. Default: never."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The ranks, and how each computes."""

    nproc: int | None = None
    """Local ranks to start, unless under torchrun. Default: one a GPU, or 2 on a CPU, rounded up to fit the layout."""
    device: Literal["cpu", "cuda"] | None = None
    """Default: cuda if there is a GPU."""
    dtype: Literal["fp32", "bf16"] | None = None
    """The compute dtype; masters and gradients are fp32. Default: bf16 on a GPU that has it, else fp32."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which gradients travel. They are always summed in fp32."""
    fp8: Literal["none", "rowwise", "tensorwise"] = "none"
    """Run the large linear layers in FP8. --fp8 alone is rowwise: forward and dgrad, with a scale for each token.
    tensorwise runs the weight gradient in FP8 too."""
    fp8_include: tuple[str, ...] = ()
    """Globs for more layers to run in FP8: small ones, heads or routers."""
    fp8_exclude: tuple[str, ...] = ()
    """Globs for layers to leave out of FP8."""
    fp8_log_interval: int = 0
    """Every this many steps, log each layer's share of values that underflow or saturate. Those steps run
    uncompiled."""
    fuse_wgrad: bool = True
    """Write weight gradients straight into the gradient buffer."""
    tune: bool | None = None
    """Try --compile, --merge-gemms, --kernels, --tp-comm-overlap and --cuda-graph before the first step, unless they
    are given, and keep those that pass their checks and pay. Default: on a GPU."""
    merge_gemms: bool | None = None
    """Run q, k and v, and gate and up, as one GEMM each. Default: as tuned, else off."""
    recompute: Literal["none", "full", "selective", "offload"] = "none"
    """Recompute activations in backward; selective keeps attention and GEMM outputs, and offload keeps each block's
    input on the host. --recompute alone is full. On a GPU it is chosen if left out, as the layout and offload are."""
    recompute_blocks: int | None = None
    """Recompute only this many of a stage's blocks. Default: all."""
    tile_tokens: int | None = None
    """Recomputed blocks run their MLP and norms on this many tokens at a time. 0 for never. Default: where needed."""
    offload_weights: bool = False
    """Keep the blocks' frozen weights in the host's memory."""
    offload_optimizer: bool = False
    """Keep masters and optimizer state in the host's memory."""
    offload_share: float = 1.0
    """The share of them that --offload-optimizer moves."""
    compile: bool | None = None
    """Compile each block. Default: as tuned, else on a GPU."""
    cuda_graph: bool | None = None
    """Replay each step's forward and backward as one CUDA graph. Default: as tuned, else off."""
    kernels: bool | None = None
    """Use gradloom's Triton kernels. Default: as tuned, else off."""
    unpad: bool = True
    """Compute no padding, wherever that is exact."""
    share_prefixes: bool = True
    """Compute the common start of a micro-batch's sequences once, wherever that is exact."""
    keep_gathered: bool = False
    """Keep weights unsharded between forward and backward: less traffic, more memory."""
    bucket_mib: float | None = None
    """The size of a gradient bucket. Default: the engine's."""
    deterministic: bool = False
    """Use only deterministic kernels, for equal bits on a GPU."""
    check_replicas_interval: int = 0
    """Every this many steps, stop if the ranks' copies of any weight differ. 0 for never."""
    timeout: float = 600.0
    """Seconds after which a rank that the others wait for counts as stalled."""


@dataclass(frozen=True, kw_only=True)
class OverlapOptions:
    """Hiding tensor-parallel transfers behind GEMMs. The switches need --tp-comm-overlap."""

    tp_comm_overlap: bool | None = None
    """Turn overlap on, with the switches below. Default: as tuned, else off."""
    tp_comm_split_ag: bool = True
    """Pipeline a ring all-gather with the GEMM (column forward, row backward)."""
    tp_comm_split_rs: bool = True
    """Pipeline the GEMM with its reduce-scatter (row forward)."""
    tp_comm_bulk_dgrad: bool = True
    """Gather the saved input behind the dgrad GEMM (column backward)."""
    tp_comm_bulk_wgrad: bool = True
    """Reduce dgrad behind the wgrad GEMM (column backward)."""
    tp_comm_atomic_gemm_ag: bool = False
    """Replace the split all-gather with one GEMM launch that waits for each chunk."""
    tp_comm_atomic_gemm_rs: bool = False
    """Replace the split reduce-scatter with one GEMM launch that signals each chunk."""


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    """How the stages of --pp share the model and the work."""

    pp_schedule: Literal["1f1b", "interleaved", "zbv"] = "1f1b"
    """zbv idles least, and interleaved next. Both split the blocks into two chunks for each stage."""
    pp_cuts: tuple[int, ...] = ()
    """The first block of each chunk after the first. Default: balanced by cost, with the head."""
    pp_shared: tuple[str, ...] = ()
    """Globs for modules outside the blocks that every stage holds and runs."""


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What the run writes."""

    out: str | None = None
    """The run's folder. A run that finds checkpoints there resumes. Default: a new folder under runs/."""
    save_interval: int | None = None
    """Steps between checkpoints; 0 saves only when stopped by a signal. Default: every 15 minutes."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep; 0 keeps all."""
    store_frozen: bool = False
    """Have checkpoints hold the frozen weights too. Otherwise they leave those in --model's files where they can."""
    eval_interval: int | None = None
    """Steps between held-out evaluations; 0 for only before and after. Default: a tenth of the run, at least 10."""
    eval_samples: int | None = None
    """Evaluate on at most this many held-out samples. Default: all."""
    log_interval: int | None = None
    """Steps between printed lines. metrics.jsonl has every step. Default: a line every few seconds."""
    save_wgrads_interval: int = 0
    """Save weight gradients every this many steps, for `gradloom diff` and `gradloom show`."""
    save_dgrads_interval: int = 0
    """Save activation gradients every this many steps."""
    save_activations_interval: int = 0
    """Save activations every this many steps, so that `gradloom diff` can find a fault in the forward pass."""
    save_grads_include: tuple[str, ...] = ()
    """Save only the gradients and activations whose own or module names match one of these globs."""
    save_grads_exclude: tuple[str, ...] = ()
    """Leave out those whose names match one of these globs."""
    save_grads_stats_only: bool = False
    """Save each tensor's statistics instead of its values."""
    save_grads_eager: bool = False
    """Run the saved steps uncompiled, to see inside the blocks. The run's bits then change."""
    export_dtype: Literal["stored", "fp32", "bf16"] = "stored"
    """The dtype of the weights in model/. By default, each has the one that the source model stored it in."""
    report_to: tuple[Literal["wandb", "mlflow", "tensorboard"], ...] = ()
    """Also log to these. Each takes its own settings from its usual environment variables."""
    dry_run: bool = False
    """Prepare the data, print its summary and a few samples with the scored tokens marked, and stop."""
    profile: bool = False
    """Write each rank's trace of three early steps to profile/ in the run's folder, and under --pp a timeline."""
    sample_tokens: int | None = None
    """The length of the closing text sample. 0 for none. Default: a line or two."""


_RANGES: tuple[tuple[str, Callable[[float], bool], str], ...] = (
    (
        "at least 0",
        lambda value: value >= 0,
        "mtp_num_layers mtp_loss_scaling_factor lora_rank seed lr warmup_steps weight_decay clip_grad save_interval "
        "balance_rate keep_checkpoints eval_interval save_wgrads_interval save_dgrads_interval sample_tokens "
        "check_replicas_interval fp8_log_interval save_activations_interval",
    ),
    (
        "at least 1",
        lambda value: value >= 1,
        "steps global_batch_size micro_batch_size max_skipped_steps nproc eval_samples log_interval",
    ),
    ("at least 2", lambda value: value >= 2, "seq_len"),
    ("above 0", lambda value: value > 0, "beta epochs lora_alpha adam_eps bucket_mib timeout offload_share"),
    ("at least 0 and below 1", lambda value: 0 <= value < 1, "lora_dropout adam_beta1 adam_beta2 muon_momentum"),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "decay_fraction min_lr_ratio offload_share"),
    ("above 1", lambda value: value > 1, "skip_spikes"),
    ("below 2**63", lambda value: value < 2**63, "seed"),
    ("at most 1e9", lambda value: value <= 1e9, "timeout epochs bucket_mib weight_decay adam_eps"),
    ("at most 1e36, for its steps to fit in fp32", lambda value: value <= 1e36, "lr"),
)
"""What a number must be, the test of that, and the settings that it applies to."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    ModelConfig,
    DataConfig,
    BatchOptions,
    OptimizerOptions,
    Layout,
    EngineOptions,
    OverlapOptions,
    OutputOptions,
    PipelineOptions,
):
    """Train or fine-tune a Hugging Face language model. With no flags, trains a small one on text that ships with
    Python."""

    def __post_init__(self) -> None:
        DataConfig.__post_init__(self)
        Layout.__post_init__(self)
        if self.lora_targets == ("all-linear",):  # This is peft's name for the default.
            object.__setattr__(self, "lora_targets", ())
        self._check_values()
        self._check_all_have_effect()
        Options(**self.engine_options()).check(self.layout)

    def _check_values(self) -> None:
        for wanted, holds, names in _RANGES:
            for name in names.split():
                value = getattr(self, name)
                if value is not None and not (abs(value) < math.inf and holds(value)):
                    raise OptionError(Option(name), f" must be {wanted}, not {value}.")
        for name in ("model", "base_model", "tokenizer", "out", "continue_from"):
            if getattr(self, name) == "":
                raise OptionError(Option(name), " is empty. Give it a value, or leave it out.")
        depths = "mtp_head" if self.mtp_head else "mtp_num_layers"
        if self.loss == "dpo" and (getattr(self, depths) or self.balance == "model"):
            other = Option(depths) if getattr(self, depths) else Option("balance", "model")
            raise OptionError(other, " adds to the language loss, which ", Option("loss", "dpo"), " doesn't have.")
        if self.steps is not None and self.epochs is not None:
            raise OptionError(
                Option("steps"), " and ", Option("epochs"), " both set the length of the run. Give one of them."
            )

    def _check_all_have_effect(self) -> None:
        for prefixes, is_on, switches in self._features():
            for field in () if is_on else fields(self):
                is_given = getattr(self, field.name) != field.default
                if is_given and field.name.startswith(prefixes) and Option(field.name) not in switches:
                    any_switch = [part for switch in switches for part in (" or ", switch)][1:]
                    raise NoEffectError(Option(field.name), " has no effect without ", *any_switch, ".")

    def _features(self) -> Iterator[tuple[str | tuple[str, ...], object, list[Option]]]:
        """Yields for each feature how its settings' names begin, whether it is on, and the options that turn it on."""
        yield "fp8_", self.fp8 != "none", [Option("fp8")]
        yield "muon_", self.optimizer == "muon", [Option("optimizer", "muon")]
        yield "offload_share", self.offload_optimizer, [Option("offload_optimizer")]
        yield "pp_", self.pp > 1, [Option("pp")]
        yield "tp_comm_", self.tp_comm_overlap, [Option("tp_comm_overlap")]
        yield "lora_", self.lora_rank, [Option("lora_rank")]
        yield "beta", self.loss == "dpo", [Option("loss", "dpo")]
        yield "mtp_", self.mtp_num_layers or self.mtp_head, [Option("mtp_num_layers"), Option("mtp_head")]
        yield "decay_fraction", self.schedule == "wsd", [Option("schedule", "wsd")]
        intervals = ("save_wgrads_interval", "save_dgrads_interval", "save_activations_interval")
        yield "save_grads_", any(getattr(self, name) for name in intervals), [Option(name) for name in intervals]
        has_held_out = self.eval_data or self.eval_fraction
        yield ("eval_interval", "eval_samples"), has_held_out, [Option("eval_data"), Option("eval_fraction")]

    def engine_options(self) -> dict[str, Any]:
        """The fields of the engine's `Options` that these settings give, but for the dtypes, which need torch."""
        shared = {field.name for field in fields(Options)} & {field.name for field in fields(self)}
        return {name: getattr(self, name) for name in shared - {"dtype", "reduce_dtype"}} | {
            "tp_overlap": self.overlap,
            "recompute": recompute_argument(self.recompute),
            "offload_optimizer": self.offload_share if self.offload_optimizer else False,
            "fp8": False if self.fp8 == "none" else self.fp8,
            "balance": None if self.balance == "model" else self.balance,
            "tune": bool(self.tune),
        }

    def part(self, group: type[T]) -> T:
        """The fields of one base class, such as `Layout` or `DataConfig`, as an instance of it."""
        return group(**{field.name: getattr(self, field.name) for field in fields(group)})  # type: ignore[arg-type]

    @property
    def starts_ranks(self) -> bool:
        """Whether the command may have to start processes of its own."""
        return not (under_torchrun() or self.nproc == 1 or self.dry_run)

    @property
    def sample_size(self) -> int:
        """The tokens in a sample, with its padding, once `seq_len` is known. A preference pair has two sequences."""
        return (self.seq_len or 0) * (2 if self.loss == "dpo" else 1)

    @property
    def layout(self) -> Layout:
        return self.part(Layout)

    @property
    def overlap(self) -> Overlap | bool | None:
        if not self.tp_comm_overlap:
            return self.tp_comm_overlap
        return Overlap(**{field.name: getattr(self, f"tp_comm_{field.name}") for field in fields(Overlap)})
