"""The model, engine, optimizer settings and batches that a job describes."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import gradloom
from gradloom.checkpoint.export.documents import add_stop_tokens
from gradloom.core.errors import UsageError
from gradloom.core.trees import map_tensors
from gradloom.hf.loading import quiet_transformers
from gradloom.model.dtypes import DTYPES
from gradloom.model.tokenwise import hidden_size
from gradloom.skipping.order import arrange, deal
from gradloom.train.config import TrainConfig
from gradloom.train.job import Job, has_router_loss
from gradloom.train.model import assemble_model

Batch = dict[str, Any]
Optimizers = dict[str, torch.optim.Optimizer]


def build_plain_model(job: Job) -> Any:
    """Builds the same architecture under the same names, unsharded, in fp32 on the CPU."""
    with quiet_transformers():
        return assemble_model(job.config, job.source, on_cpu=True)[0]


def build_engine(job: Job, *, frozen: bool = False) -> gradloom.Engine:
    """Builds the model and its engine. It is collective, and no rank holds the full model on the way."""
    config = job.config
    with quiet_transformers():
        model, stored = assemble_model(config, job.source)
    if job.data.stop_token_ids:
        add_stop_tokens(model, job.data.stop_token_ids)
    if frozen:
        model.requires_grad_(False)
    warnings.filterwarnings("ignore", "On a CPU, ", module=__name__)  # The job's notes say it, once.
    engine = gradloom.parallelize(
        model,
        config.layout,
        dtype=DTYPES[config.dtype],
        reduce_dtype=DTYPES[config.reduce_dtype],
        **config.engine_options(),
        pp_cuts=config.pp_cuts or job.tower_cuts or None,
        pp_shared=config.pp_shared,
        fp8_include=config.fp8_include,
        fp8_exclude=config.fp8_exclude,
        weights=stored.tensors or None,
        device=job.world.current_device(),
    )
    engine.stop_serving()
    return engine


def parameter_groups(model: nn.Module, job: Job) -> list[dict[str, Any]]:
    """Matrices decay; biases and norms don't, whatever their shape."""
    trainable = [param for param in model.parameters() if param.requires_grad]
    exempt = {id(param) for param in trainable if param.ndim < 2}
    if not job.decays_by_shape:
        for module in model.modules():
            is_norm = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
            for name, param in module.named_parameters(recurse=False):
                if is_norm or "bias" in name or _is_vector(param):
                    exempt.add(id(param))
    groups = [
        {"params": [param for param in trainable if id(param) not in exempt], "weight_decay": job.config.weight_decay},
        {"params": [param for param in trainable if id(param) in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _is_vector(param: Tensor) -> bool:
    """Some models keep a vector as [1, 1, width], to broadcast it."""
    return param.ndim > 2 and max(param.shape) == param.numel()


def adamw_options(config: TrainConfig) -> dict[str, Any]:
    return {"lr": config.lr, "betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}


def build_optimizers(job: Job, engine: gradloom.Engine) -> Optimizers:
    config = job.config
    groups = parameter_groups(engine.model, job)
    matrices = gradloom.matrix_groups(engine.model)[0] if config.optimizer == "muon" else []
    if config.optimizer == "muon" and not matrices:
        raise UsageError("--optimizer muon found no trainable matrix in the model's blocks. Use --optimizer adamw.")
    taken = {id(param) for group in matrices for param in group["params"]}
    rest = [group | {"params": [param for param in group["params"] if id(param) not in taken]} for group in groups]
    optimizers = {}
    if rest := [group for group in rest if group["params"]]:
        optimizers["adamw"] = engine.optimizer(torch.optim.AdamW, rest, **adamw_options(config))
    if matrices:
        settings: dict[str, Any] = {
            "lr": config.lr,
            "weight_decay": config.weight_decay,
            "momentum": config.muon_momentum,
        }
        optimizers["muon"] = engine.optimizer(torch.optim.Muon, matrices, adjust_lr_fn="match_rms_adamw", **settings)
    return optimizers


def as_stored(optimizers: Optimizers) -> torch.optim.Optimizer | Optimizers:
    """The optimizers as `engine.save` and `engine.load` take them. In a checkpoint, AdamW alone has no name."""
    return optimizers if "muon" in optimizers else optimizers["adamw"]


def arranges_samples(job: Job) -> bool:
    """Whether a step's samples are ordered by their prefixes and cost. Text windows all cost the same, and a model's
    own router loss depends on which samples share a micro-batch."""
    config = job.config
    costs_vary = config.unpad or config.share_prefixes or job.data.processor is not None
    return job.data.chat and costs_vary and not has_router_loss(config, job.source)


def sample_numbers(job: Job, first_sample: int, data_rank: int, data_size: int) -> list[Sequence[int]]:
    """The samples of each micro-batch in one data rank's part of the global batch that starts at `first_sample`."""
    config = job.config
    size = config.micro_batch_size
    samples: Sequence[int] = range(first_sample, first_sample + config.global_batch_size)
    if not arranges_samples(job):
        share = config.global_batch_size // data_size
        return deal(samples[data_rank * share : (data_rank + 1) * share], size, data_rank=0, data_size=1)
    tower_costs = []
    if per_value := job.tower_load.per_pixel_value:
        tower_costs = [per_value * sum(some.pixel_values for some in job.data.images(sample)) for sample in samples]
    order = arrange([job.data.documents(sample) for sample in samples], hidden_size(job.source.config), tower_costs)
    return deal([samples[index] for index in order], size, data_rank, data_size)


def microbatch(job: Job, numbers: Sequence[int]) -> Batch:
    batch: Batch = job.data.batch(numbers, trim_padding=job.trim_padding)
    if job.config.balance == "model":
        batch["output_router_logits"] = True
    return batch


def microbatches(job: Job, first_sample: int, data_rank: int, data_size: int) -> list[Batch]:
    return [microbatch(job, numbers) for numbers in sample_numbers(job, first_sample, data_rank, data_size)]


def pinned(batch: Batch, device: torch.device) -> Batch:
    """Pins a batch for the engine to move. A copy from pageable memory would make the host wait for the device."""
    return map_tensors(batch, Tensor.pin_memory) if device.type == "cuda" else batch
