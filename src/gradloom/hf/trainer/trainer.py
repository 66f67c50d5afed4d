"""A Trainer whose model has an engine. It keeps its own loop, `training_step` and loss: they run as a plain loop."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn

from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.engine.build import parallelize
from gradloom.engine.engine import Engine
from gradloom.hf.adapters.merging import has_adapters
from gradloom.hf.loading import find_model
from gradloom.hf.trainer.accelerator import EngineAccelerator
from gradloom.hf.trainer.fused_head import ScoredTokens
from gradloom.hf.trainer.refusals import check_arguments, check_model, is_grpo, is_trl
from gradloom.hf.trainer.regroup import regroup_padded, rows_in_a_sample
from gradloom.hf.trainer.storage import TrainerStorage
from gradloom.hf.trainer.trl_hooks import count_data_ranks
from gradloom.loss.causal_lm import causal_lm_loss
from gradloom.loss.mtp import find_mtp
from gradloom.loss.own import without_logits
from gradloom.model.dtypes import main_dtype
from gradloom.model.layers import language_model, output_head
from gradloom.model.towers import has_towers
from gradloom.optim.optimizer import check_optimizer
from gradloom.tensor_parallel.plan import default_plan
from gradloom.tensor_parallel.styles import read_styles

_FOR_FROZEN = (
    "dtype",
    "group",
    "device",
    "timeout",
    "prefetch_mib",
    "compile",
    "kernels",
    "deterministic",
    "offload_weights",
)
_SKIPPING = ("unpad", "share_prefixes")
_ROUNDING = ("fp8", "fp8_include", "fp8_exclude", "quantize")


class EngineTrainer(TrainerStorage):
    _gradloom_class: Any
    _gradloom_layout: Layout
    _gradloom_options: dict[str, Any]
    _wants_logits = True

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self._gradloom_class, self.args, self._gradloom_layout, self._gradloom_options)
        super().create_accelerator_and_postprocess()
        EngineAccelerator.convert(self.accelerator, self._gradloom_layout, self._start_engine, self._prepare_model)
        if is_grpo(self._gradloom_class):
            count_data_ranks(self.args, self.accelerator.num_processes)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine moves only this rank's part."""

    def _options(self) -> dict[str, Any]:
        """Returns the options of `parallelize`: those that the TrainingArguments imply, and then the user's own."""
        args = self.args
        options = {"device": args.device, "timeout": float(args.ddp_timeout), "cuda_graph": False}
        if args.bf16:
            options["dtype"] = torch.bfloat16
        if args.ddp_broadcast_buffers is False:
            options["broadcast_buffers"] = False
        if args.torch_compile:
            options["compile"] = True
        return options | {name: value for name, value in self._gradloom_options.items() if name != "cuda_graph"}

    def _start_engine(self) -> Engine:
        """Returns the model's engine, starting it if need be. `model_init` makes a new model for every run."""
        if (engine := vars(self).get("engine")) is not None and engine.model is self.model:
            return engine
        if engine is not None:
            engine.close()
        if find_mtp(language_model(self.model)) is not None and not self._overrides("compute_loss"):
            raise UsageError("The model's own loss leaves out add_mtp's depths. Call causal_lm_loss in compute_loss.")
        if has_adapters(self.model) and isinstance(self._gradloom_options.get("weights"), str | PathLike):
            raise UsageError(
                "A model's files lack its adapters and their names. In place of peft_config, pass the model and "
                "weights=stored.tensors from `model, stored = assemble(find_model(name), lora=Lora(rank=16))`."
            )
        self._stored_dtype = main_dtype(self.model)
        self._given_dtypes = {name: param.dtype for name, param in self.model.named_parameters()}
        self.engine = self._parallelize(self.model, self._options())
        self._given_dtypes |= {
            entry.spec.name: self._stored_dtype for entry in self.engine.entries if entry.spec.packing
        }
        self._check_optimizer()
        if not self._saves_itself():
            self.engine.check_export(**self._export_options())
        return self.engine

    def _prepare_model(self, model: nn.Module, evaluation_mode: bool) -> None:
        if model is self.model:
            self._start_engine()
        elif (engine := Engine.of(model)) is not None:
            self.accelerator.turns.watch(engine)
        else:
            if not evaluation_mode:
                raise UsageError("This trainer trains a second model. Give that one an engine with parallelize first.")
            # A reference must round as the policy does, or their log-ratio would start as noise.
            alike = _ROUNDING if model is getattr(self, "ref_model", None) else ()
            options = {
                name: x for name, x in self._options().items() if name in (*_FOR_FROZEN, *_SKIPPING, "tp_plan", *alike)
            }
            if any(param.is_meta for param in model.parameters()):
                options["weights"] = self._weights_of_second(model)
            self._parallelize(model.requires_grad_(False), options)

    def _weights_of_second(self, model: nn.Module) -> Any:
        """Returns the values of a reference or reward model on the meta device: those that its name stands for."""
        name = getattr(model, "name_or_path", "")
        weights = self._gradloom_options.get("weights")
        is_reference = model is getattr(self, "ref_model", None)
        if is_reference and weights is not None and name in ("", getattr(self.model, "name_or_path", "")):
            return weights
        if name and (weights := find_model(name).weights):
            return weights
        raise UsageError(
            "The trainer's reference or reward model is on the meta device, and names no stored weights. Make it from "
            "AutoConfig.from_pretrained(name), or pass weights= to parallel_trainer."
        )

    def _parallelize(self, model: Any, options: dict[str, Any]) -> Engine:
        check_model(model)
        layout = self._gradloom_layout
        if layout.tp > 1 and is_trl(self._gradloom_class):
            options["tp_plan"] = _with_replicated_head(model, layout, options.get("tp_plan"))
        if (layout.splits_gradients or layout.ep > 1) and self.accelerator.num_processes > 1 and has_towers(model):
            # On GPUs, ranks otherwise stop negotiating once they have run alike, and a later batch may have no image.
            options.setdefault("negotiate", True)
        engine = parallelize(model, layout, **options)
        self.accelerator.turns.watch(engine)
        if engine.skipping is not None and is_trl(self._gradloom_class):
            ScoredTokens(model, engine.patches)
        if self.args.bf16:  # As accelerate does.
            mixed = torch.autocast(engine.device.type, torch.bfloat16)(model.forward)
            engine.patches.set(model, "forward", convert_outputs_to_fp32(mixed))
        if hasattr(model, "generate") and layout.gathers_weights:
            engine.patches.set(model, "generate", _with_whole_weights(model.generate, engine))
        return engine

    def _check_optimizer(self) -> None:
        if self.optimizer is not None:
            self.engine.own_optimizers(self.optimizer)
        elif not self._overrides("create_optimizer"):
            cls, kwargs = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            made = cls if issubclass(cls, torch.optim.Optimizer) else type(cls()(self.model, **kwargs))
            check_optimizer(made, self.engine.entries)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes

    def floating_point_ops(self, inputs: Any) -> float:
        """The Trainer's estimate counts the parameters on this rank, of which `tp` and `ep` leave only a shard."""
        ops = super().floating_point_ops(inputs)
        if not ops or not (sharded := [entry for entry in self.engine.entries if entry.spec.is_model_parallel]):
            return ops
        embeddings = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        specs = [entry.spec for entry in sharded if id(entry.param) not in embeddings]
        elsewhere = sum(math.prod(spec.shape) - math.prod(spec.local_shape) for spec in specs)
        return ops * (1 + elsewhere / self.model.num_parameters(exclude_embeddings=True))

    def store_flos(self) -> None:
        """The Trainer sums over all ranks, but those of a `tp` or `cp` group have counted the same batch."""
        self.current_flos *= self.accelerator.num_processes / self.args.world_size
        super().store_flos()

    # Running

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self._newest_checkpoint()
        if resume_from_checkpoint:
            self._check_resumable(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, count = super().get_batch_samples(*args, **kwargs)
        rows = rows_in_a_sample(self, counted=count is not None)
        return batches if rows is None else regroup_padded(self, batches, rows), count

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (share := self.engine.skipped_share()):
            logs["skipped_token_share"] = share
        super().log(logs, *args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.engine.tuned is None and isinstance(inputs, Mapping):
            self._tune(self._prepare_inputs(inputs))
        return super().training_step(model, inputs, *args, **kwargs)

    def _tune(self, inputs: Mapping[str, Any]) -> None:
        self.model.train()
        if not self._overrides("compute_loss"):
            self.engine.tune(lambda model, batch: self.compute_loss(model, dict(batch)), [dict(inputs)])
        elif "input_ids" in inputs and output_head(language_model(self.model)) is not None:
            # The trainer's own loss may count what it sees.
            self.engine.tune(causal_lm_loss, [{"input_ids": inputs["input_ids"]}])

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        own = "labels" in inputs and self.compute_loss_func is None and self.label_smoother is None
        chunked = own and not (return_outputs and self._wants_logits)
        if not chunked:
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        # The head is set aside only if it is called in the mode that holds out here.
        mixed = torch.autocast(self.engine.device.type, torch.bfloat16) if self.args.bf16 else nullcontext()
        with mixed, without_logits(model):
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        self._wants_logits = not prediction_loss_only or self._overrides("compute_loss")
        try:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._wants_logits = True


def _with_replicated_head(model: Any, layout: Layout, plan: Mapping[str, str] | None) -> dict[str, str]:
    """TRL's losses multiply by the head's weight themselves, so tp shards neither it nor a tied embedding."""
    head = output_head(language_model(model))
    weights = set() if head is None else set(map(id, head.parameters()))
    modules = model.named_modules()
    owners = {name for name, module in modules if weights & set(map(id, module.parameters(recurse=False)))}
    if plan is None:
        styles = default_plan(model, layout.tp, sequence_parallel=layout.sequence_parallel)
    else:
        styles = {name: style.value for name, style in read_styles(model, plan).items()}
    return {name: style for name, style in styles.items() if name not in owners}


def _with_whole_weights(generate: Any, engine: Engine) -> Any:
    """Ranks stop after different numbers of tokens, and one that has gone on would serve no other's gathers."""

    @wraps(generate)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if engine.weights_are_whole else engine.gathered():
            return generate(*args, **kwargs)

    return wrapped
