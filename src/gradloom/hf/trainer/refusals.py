"""What a Trainer may ask for and an engine can't do, found when the trainer is made."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from torch import nn

from gradloom.core.config import Layout, check_refusals
from gradloom.core.errors import UsageError
from gradloom.engine.options import HF_TRAINER_REFUSALS, Options


def is_trl(cls: type) -> bool:
    return any(base.__module__.startswith("trl.") for base in cls.__mro__)


def is_grpo(cls: type) -> bool:
    return any(base.__name__ == "GRPOTrainer" for base in cls.__mro__)


def check_arguments(cls: type, args: Any, layout: Layout, options: Mapping[str, Any]) -> None:
    engine_options = Options(**{field.name: options[field.name] for field in fields(Options) if field.name in options})
    check_refusals(HF_TRAINER_REFUSALS, engine_options, layout)
    for refused, reason in _argument_refusals(cls, args, layout):
        if refused:
            raise UsageError(reason)


def _argument_refusals(cls: type, args: Any, layout: Layout) -> Iterator[tuple[object, str]]:
    """Yields, for each thing that `TrainingArguments` can ask for in vain, whether they do, and the message."""

    def given(name: str) -> Any:
        return getattr(args, name, None)

    ranks = args.world_size
    shares_batches = layout.data_size(ranks) < ranks
    sharded = ranks > 1 and layout.gathers_weights
    for name in ("deepspeed", "fsdp", "parallelism_config"):
        yield given(name), f"The engine does the work of {name}. Remove that argument, and choose with the Layout."
    for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        launched = os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"
        yield launched, f"accelerate was launched with {name}, whose work the engine does. Launch with torchrun."
    yield args.fp16, "fp16 needs loss scaling, which gradloom lacks. Use bf16=True."
    for name in ("fp16_full_eval", "bf16_full_eval"):
        yield given(name), f"{name} would cast the engine's weights. Remove it: bf16=True also evaluates in bf16."
    yield (
        args.n_gpu > 1,
        f"One process sees {args.n_gpu} GPUs, and would use DataParallel. Launch with torchrun, one process for each.",
    )
    yield (
        ranks == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1,
        "There are several processes, but the Trainer takes each for the only one. On CPUs, pass use_cpu=True.",
    )
    yield given("use_liger_kernel"), "use_liger_kernel replaces layers that the engine runs. Pass it kernels=True."
    yield (
        given("torch_compile") and (args.torch_compile_backend or "inductor") != "inductor",
        "The engine compiles blocks with Inductor. Remove torch_compile_backend.",
    )
    yield given("torch_compile_mode") not in (None, "default"), "The engine compiles in the default torch_compile_mode."
    optimizer = str(getattr(args.optim, "value", args.optim))
    yield (
        "lomo" in optimizer or "layerwise" in optimizer,
        f"optim={optimizer!r} updates during backward, before the ranks have summed the gradient. Choose another.",
    )
    for name in ("auto_find_batch_size", "enable_jit_checkpoint"):
        yield (
            ranks > 1 and given(name),
            f"With {name} each rank decides by itself, and they must act as one. Remove it.",
        )
    yield ranks > 1 and args.save_on_each_node, "All ranks write one checkpoint. Remove save_on_each_node."
    yield (
        sharded and given("sync_ref_model"),
        "sync_ref_model writes weights that this layout shards. Use zero=2 or less.",
    )
    yield layout.cp > 1 and given("neftune_noise_alpha"), "NEFTune scales with a row's length, which cp cuts. Use cp=1."
    if shares_batches:
        same = "doesn't know that the ranks of a tp or cp group must get the same batch."
        yield args.accelerator_config.dispatch_batches, f"dispatch_batches {same} Remove it."
        yield given("train_sampling_strategy") == "batch_rebalance", f"batch_rebalance {same} Use another strategy."
        # Those that sample, or gather without the accelerator, count processes for themselves.
        trl = (vars(sys.modules[base.__module__]) for base in cls.__mro__ if base.__module__.startswith("trl."))
        counts = any(names.keys() & {"gather", "gather_object", "unwrap_model_for_generation"} for names in trl)
        yield (
            given("use_vllm") and given("vllm_mode") == "colocate",
            f'vllm_mode="colocate" {same} Use vllm_mode="server".',
        )
        yield counts and not is_grpo(cls), f"{cls.__name__} {same} Use tp=1 and cp=1."


def check_model(model: nn.Module) -> None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise UsageError("The model's device_map spreads it over several devices. Load it without one.")
