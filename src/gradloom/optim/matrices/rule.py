"""A matrix optimizer's update as three parts, of which only one needs the full matrix."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, optim

from gradloom.core.errors import UsageError

Group = dict[str, Any]


class Rule(Protocol):
    def direction(self, grad: Tensor, state: dict[str, Any], group: Group) -> Tensor: ...
    def transform(self, matrices: Tensor, group: Group) -> Tensor: ...
    def scale(self, rows: int, columns: int, group: Group) -> float: ...


class MatrixOptimizer(optim.Optimizer):
    """The base of optimizers that need full matrices. They run under every layout, and without an engine.

    A step multiplies each weight by `1 - lr * weight_decay`, and subtracts `lr * scale * transform(direction)`.
    """

    def direction(self, grad: Tensor, state: dict[str, Any], group: Group) -> Tensor:
        """Must work element by element: `grad` may be any shard of a gradient, and `state` is that shard's.

        Leave `grad` as it is. The result travels in its own dtype.
        """
        return grad

    def transform(self, matrices: Tensor, group: Group) -> Tensor:
        """Gets full directions as [count, rows, columns], and treats each by itself.

        It may change them in place, and must keep no state.
        """
        raise NotImplementedError

    def scale(self, rows: int, columns: int, group: Group) -> float:
        """Returns a factor on the rate, for matrices of this shape."""
        return 1.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            for group in self.param_groups:
                for param in (param for param in group["params"] if param.grad is not None):
                    check_group(group, "A parameter", param.shape)
                    direction = self.direction(param.grad, self.state[param], group)
                    matrices = direction.reshape(-1, *param.shape[-2:]).clone()
                    transform_parts(self, matrices, group)
                    step_along(param, matrices.view(param.shape), first_scale(self, param.shape, group), group)
        return loss


class MuonRule:
    """The rule of `torch.optim.Muon`, with its settings and its state."""

    def direction(self, grad: Tensor, state: dict[str, Any], group: Group) -> Tensor:
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        momentum = state["momentum_buffer"].lerp_(grad, _like(1 - group["momentum"], grad))
        ahead = grad.lerp(momentum, _like(group["momentum"], grad)) if group["nesterov"] else momentum
        return ahead.to(group.get("ns_dtype", torch.bfloat16))

    def transform(self, matrices: Tensor, group: Group) -> Tensor:
        """Runs the Newton-Schulz iteration, on the smaller of the two Gram matrices."""
        a, b, c = group["ns_coefficients"]
        tall = matrices.shape[1] > matrices.shape[2]
        x = matrices.mT if tall else matrices
        x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
        for _ in range(group["ns_steps"]):
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.mT if tall else x

    def scale(self, rows: int, columns: int, group: Group) -> float:
        scales = {
            **dict.fromkeys((None, "original"), math.sqrt(max(1, rows / columns))),
            "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        }
        if group["adjust_lr_fn"] not in scales:
            raise UsageError(f"Muon's adjust_lr_fn must be one of {list(scales)}, not {group['adjust_lr_fn']!r}.")
        return scales[group["adjust_lr_fn"]]


def _like(value: Tensor | float, other: Tensor) -> Tensor | float:
    return value.to(other.dtype) if isinstance(value, Tensor) else value


def check_group(group: Group, name: str, shape: Sequence[int]) -> None:
    if len(shape) not in (2, 3):
        raise UsageError(
            f"{name} has the shape {tuple(shape)}, and this optimizer takes only matrices, or a stack of experts. Give "
            "the others to an optimizer such as AdamW: gradloom.matrix_groups(model) sorts them."
        )
    dtype = group.get("ns_dtype", torch.bfloat16)
    split = group.get("split")
    dim = group.get("split_dim", -2)
    if dtype not in (torch.bfloat16, torch.float32, torch.float64):
        raise UsageError(f"ns_dtype must be torch.bfloat16, torch.float32 or torch.float64, not {dtype!r}.")
    if dim not in (-2, -1):
        raise UsageError(f"split_dim must be -2, for rows, or -1, for columns, not {dim!r}.")
    sizes = split if isinstance(split, list | tuple) else [1 if split is None else split]
    if not (sizes and all(type(size) is int and size > 0 for size in sizes)):
        raise UsageError(f"split takes a number of equal parts, or their sizes, such as (64, 16, 16), not {split!r}.")
    if shape[dim] % sum(sizes):
        lines = "rows" if dim == -2 else "columns"
        raise UsageError(f"{name} has {shape[dim]} {lines}, which split={split} doesn't divide.")


def _sizes(shape: Sequence[int], group: Group) -> Sequence[int]:
    split = group.get("split") or 1
    return [max(1, shape[group.get("split_dim", -2)] // split)] * split if isinstance(split, int) else split


def part_shapes(shape: Sequence[int], group: Group) -> list[tuple[int, int]]:
    """Returns the shapes into which a matrix is split. The sizes of `split` repeat until they fill their dimension."""
    rows, columns = shape[-2:]
    dim = group.get("split_dim", -2)
    split = _sizes(shape, group)
    sizes = [size * shape[dim] // sum(split) for size in split]
    return [(size, columns) if dim == -2 else (rows, size) for size in sizes]


def first_scale(rule: Rule, shape: Sequence[int], group: Group) -> float:
    return rule.scale(*part_shapes(shape, group)[0], group) or 1.0


def transform_parts(rule: Rule, matrices: Tensor, group: Group) -> None:
    """Transforms each part of the matrices in place. The results have yet to be multiplied by `first_scale`."""
    split = _sizes(matrices.shape, group)
    dim = group.get("split_dim", -2)
    repeats = matrices.unflatten(dim, (-1, sum(split)))
    common = first_scale(rule, matrices.shape, group)
    for start, size, shape in zip(
        accumulate(split, initial=0), split, part_shapes(matrices.shape, group), strict=False
    ):
        part = repeats.narrow(dim, start, size)
        result = rule.transform(part.reshape(len(matrices), *shape), group)
        if result.shape != (len(matrices), *shape):
            raise UsageError(f"transform turned the shape {(len(matrices), *shape)} into {tuple(result.shape)}.")
        factor = rule.scale(*shape, group) / common
        # The product is a copy, which a result that views its input needs.
        part.copy_((result * factor).reshape(part.shape))


def step_along(weight: Tensor, update: Tensor, scale: float, group: Group) -> None:
    lr = group["lr"]
    weight.mul_(1 - lr * group.get("weight_decay", 0.0))
    if isinstance(lr, Tensor):
        weight.addcmul_(update, (-scale * lr).to(weight.dtype).reshape(()))
    else:
        weight.add_(update, alpha=-scale * lr)
