"""The reference of `verify`: one process, the model's own forward, and torch's own optimizer.

Only Muon is written again. In bf16 its iteration turns the last bit of a gradient into percents of the update, so both
sides iterate in fp32. torch's own class can't do that, nor does it take split or stacked matrices.
"""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gradloom.audit.capture.capture import capture_all
from gradloom.audit.compare.compare import NORM
from gradloom.audit.dump.gradients import Gradients
from gradloom.audit.dump.load import load_gradients
from gradloom.audit.dump.names import NameFilter
from gradloom.audit.dump.statistics import finite_norm, host_threads, widened
from gradloom.audit.verify.routing import Routing, RoutingReplay
from gradloom.core import torch_compat
from gradloom.core.trees import map_tensors
from gradloom.engine.engine import Engine
from gradloom.engine.totals import LossFn
from gradloom.loss.causal_lm import causal_lm_loss
from gradloom.loss.mtp import find_mtp
from gradloom.model.copies import deep_copy
from gradloom.model.experts import with_fp64_experts
from gradloom.model.layers import dropout_rates

_GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
MUON_TOLERANCE = 1e-2
"""An update's relative error. Five iterations magnify fp32's rounding up to 500 times in a gradient of low rank."""


def without_dropout(model: nn.Module) -> nn.Module:
    """Zero every dropout rate, in place. Unlike `eval()`, this keeps the code paths of training."""
    for module, name in dropout_rates(model):
        setattr(module, name, 0.0)
    return model


def plain_causal_lm_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Any:
    """The model's own loss, where it has one that covers the batch; else ours on its full logits, with no fusion."""
    labels = batch.get("labels", batch["input_ids"])
    count = (labels[:, 1:] != -100).sum()
    simple = set(batch) <= {"input_ids", "labels"} and count > 0 and find_mtp(model) is None
    if simple and {"labels", "use_cache"} <= set(inspect.signature(model.forward).parameters):
        result = model(batch["input_ids"], labels=labels, use_cache=False, return_dict=True)
        if not _is_unshifted(result.loss, result.logits, labels):
            return result.loss * count, count
        logits = widened(result.logits[:, :-1]).flatten(0, 1)
        return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum"), count
    return causal_lm_loss(model, batch, chunked=False)


def plain_token_logprobs(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Each label's log-probability, from the full logits of a batch that is padded on the right and not packed."""
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}, use_cache=False).logits
    return F.pad(-F.cross_entropy(widened(logits[:, :-1]).mT, batch["labels"][:, 1:], reduction="none"), (1, 0))


@torch.no_grad()
def _is_unshifted(loss: Tensor, logits: Tensor | None, labels: Tensor) -> bool:
    """Whether a model scores each label at its own position, as BART's decoder does, and not at the one before."""
    if logits is None or logits.shape[:2] != labels.shape:
        return False
    return bool(loss.isclose(F.cross_entropy(logits.flatten(0, 1).to(loss.dtype), labels.flatten()), rtol=1e-6))


def in_dtypes(model: nn.Module, dtypes: Mapping[str, torch.dtype], inputs: torch.dtype) -> nn.Module:
    """A copy with its parameters in these dtypes, which casts its floating inputs. Buffers are only ever widened."""
    model = deep_copy(model)
    if inputs == torch.float64:
        with_fp64_experts(model.double())
    for name, param in model.named_parameters():
        param.data = param.data.to(dtypes.get(name, param.dtype))
    cast_inputs(model, inputs)
    return model


def cast_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    model.register_forward_pre_hook(_Cast(dtype).hook, with_kwargs=True)


class _Cast:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def hook(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return map_tensors(
            (args, kwargs), lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        )


class _NeverNarrower(TorchFunctionMode):
    """Models cast to fp32 to gain precision, as transformers' loss does. In an fp64 run that would lose it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        if func is not Tensor.view:
            args = map(widen, args)
            kwargs = {key: widen(value) for key, value in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


def in_fp64(loss_fn: LossFn, model: nn.Module, batch: Any) -> Any:
    with _NeverNarrower():
        return loss_fn(
            model, map_tensors(batch, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
        )


def _with_fp32_gemms(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A bf16 GEMM adds in fp32 and rounds once, as this does. Most CPUs take many times as long over it."""
    if op not in _GEMMS or any(x.dtype != torch.bfloat16 for x in args):
        return op(*args, **kwargs)
    return op(*(x.float() for x in args), **kwargs).bfloat16()


@host_threads(1)
def _total_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*map(finite_norm, tensors))


def plain_step(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Sequence[Any],
    path: Path,
    count: float,
    names: NameFilter,
    routing: Routing,
) -> tuple[Gradients, dict[str, float]]:
    """The step's gradients over `count`, which must be known beforehand, and its own loss, count and gradient norm."""
    model.zero_grad()
    device = next(model.parameters()).device
    total = 0.0
    counted = 0.0
    replay = RoutingReplay(model, routing)
    is_slow = device.type == "cpu" and any(param.dtype == torch.bfloat16 for param in model.parameters())
    gemms = torch_compat.dispatch_mode(_with_fp32_gemms) if is_slow else nullcontext()
    with capture_all(model, path, names, loss_scale=count or 1.0), gemms:
        for batch in batches:
            with replay.microbatch():
                result = loss_fn(model, map_tensors(batch, lambda tensor: tensor.to(device)))
                loss, scored = result[:2] if isinstance(result, tuple) else (result, 1)
                if loss.requires_grad:
                    loss.backward()
            total += float(loss.detach())
            counted += float(scored)
    norm = _total_norm(p.grad.to_dense() for p in model.parameters() if p.grad is not None)
    model.zero_grad()
    scalars = {"count": counted, "loss": total / (counted or 1.0), NORM: norm / (count or 1.0)}
    return replay.with_own_choices(load_gradients(path)), scalars


def set_clipped_gradients(model: nn.Module, gradients: Mapping[str, Tensor], max_norm: float | None) -> None:
    """Clip as `torch.nn.utils.clip_grad_norm_` does, with the norm in fp64."""
    norm = _total_norm(gradients.values())
    scale = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
    for name, param in model.named_parameters():
        param.grad = gradients[name].to(param.device, param.dtype).mul_(scale) if name in gradients else None


class OptimizerFactory:
    """This has an engine's `model` and `optimizer`, so that one function can make either side's optimizers."""

    def __init__(self, target: Engine | nn.Module) -> None:
        self._engine = target if isinstance(target, Engine) else None
        self.model = target.model if isinstance(target, Engine) else target

    def optimizer(self, cls: type[optim.Optimizer], params: Sequence[Any], **options: Any) -> optim.Optimizer:
        if self._engine is None:
            return PlainMuon(params, **options) if cls is optim.Muon else cls(params, **options)
        if cls is optim.Muon:
            options["ns_dtype"] = torch.float32
        return self._engine.optimizer(cls, params, **options)


class PlainMuon(optim.Optimizer):
    """`torch.optim.Muon` in the parameters' dtype, one matrix at a time. It shares no code with the engine's."""

    def __init__(self, params: Sequence[Any], **options: Any) -> None:
        super().__init__(params, optim.Muon([torch.zeros(1, 1)], **options).defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
                momentum.lerp_(param.grad, 1 - group["momentum"])
                direction = param.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
                param.mul_(1 - group["lr"] * group["weight_decay"])
                stacked = (tensor.view(-1, *param.shape[-2:]) for tensor in (param, direction.contiguous()))
                for weight, matrix in zip(*stacked, strict=True):
                    _update_matrix(weight, matrix, group)


def _update_matrix(weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
    dim = group.get("split_dim", -2) % 2
    split = group.get("split") or 1
    length = weight.shape[dim]
    sizes = [length // split] * split if isinstance(split, int) else list(split)
    part_of_line = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).repeat(length // sum(sizes))
    for part in range(len(sizes)):
        lines = (part_of_line == part).nonzero().flatten().to(weight.device)
        update = _orthogonalised(direction.index_select(dim, lines), group)
        rows, columns = update.shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        weight.index_add_(dim, lines, update, alpha=-group["lr"] * scale)


def _orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, group).T
    a, b, c = group["ns_coefficients"]
    x = matrix / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
