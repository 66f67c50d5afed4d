"""Counting each expert's tokens over a whole step, and the two ways of balancing that need those counts.

"global" is the Switch loss of each layer, E Σ f p. The experts' shares f are the last step's, over all ranks, so the
loss is a sum over tokens, and no split of the batch changes it. Only its gradient is computed. "bias" is DeepSeek's:
after each step, the bias that takes part only in choosing moves by the rate, towards the mean load.

Tokens are counted when backward passes their layer. So recomputation, evaluation and generation count nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradloom.attention.interface import named_arguments
from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.expert_parallel.layers import Layer
from gradloom.model.layers import is_pretrained
from gradloom.model.patches import Patches

Method = Literal["global", "bias"]
Routed = Callable[[nn.Module, int, Tensor, Tensor], None]
"""Gets a layer's experts, their number, and its tokens' choices with their weights."""
RATES: Mapping[Method, float] = {"global": 1e-2, "bias": 1e-3}
GIVEN_MASK = "gradloom_given_mask"
"""On an attention mask that a loss has changed: the one that tells the real tokens."""
_BIASES = ("e_score_correction_bias", "expert_bias")


def find_bias(layer: Layer) -> tuple[nn.Module, str] | None:
    for module in layer.block.modules():
        for name in _BIASES:
            if isinstance(bias := getattr(module, name, None), Tensor) and bias.numel() == layer.count:
                return module, name
    return None


def check_method(model: nn.Module, layers: Sequence[Layer], method: str | None, option: str = "balance=") -> None:
    kind = type(model).__name__
    if method is not None and not layers:
        raise UsageError(f"{option}{method} balances experts, and {kind} has none that use transformers' interface.")
    if method == "bias" and not any(map(find_bias, layers)):
        raise UsageError(
            f"{option}bias needs routers with a bias for balancing, which {kind} lacks. Use {option}global."
        )
    if method == "global" and (lone := next((layer for layer in layers if layer.router is None), None)):
        raise UsageError(f"{option}global found no module named gate or router beside {lone.name}.")


def widen_biases(layers: Sequence[Layer], dtypes: dict[nn.Parameter, torch.dtype]) -> None:
    """bf16 would lose steps as small as the rate."""
    for module, name in filter(None, map(find_bias, layers)):
        bias = getattr(module, name)
        if isinstance(bias, nn.Parameter):
            dtypes[bias] = torch.promote_types(dtypes[bias], torch.float32)
        else:
            setattr(module, name, bias.to(torch.promote_types(bias.dtype, torch.float32)))


class Balancing:
    """`own_tokens` gives this rank's part of a [rows, length] mask, or of all tokens. `in_pass` says whether a backward
    is the engine's. `add_to` changes a parameter."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        mesh: Mesh,
        patches: Patches,
        method: Method | None,
        rate: float | None,
        *,
        own_tokens: Callable[[Tensor | None], Tensor | None],
        in_pass: Callable[[], bool],
        add_to: Callable[[Sequence[tuple[Tensor, Tensor]]], None],
    ) -> None:
        self._layers, self._method, self._own_tokens, self._in_pass, self._add_to = (
            layers,
            method,
            own_tokens,
            in_pass,
            add_to,
        )
        self._rate = (RATES[method] if rate is None else rate) if method else 0.0
        self._copies = mesh.loss_copies
        self._speaks = mesh.grid.is_first_in_stage(mesh.layout.loss_axes, mesh.rank)
        # After each layer's experts come the choices of none, and its tokens.
        self._sizes = [layer.count + 2 for layer in layers]
        self._starts = list(accumulate(self._sizes, initial=0))
        self._counts = torch.zeros(self._starts[-1], dtype=torch.int64, device=mesh.device)
        self._slopes = torch.zeros(self._starts[-1], dtype=torch.float32, device=mesh.device)
        """What a token's probability of each expert adds to the summed loss, at a rate of 1."""
        self._biases = [find_bias(layer) if method == "bias" else None for layer in layers]
        self.watchers: list[Routed] = []
        self._masks: list[Tensor | None] = []
        self._last_mask: Tensor | None = None
        self._calls: list[bool] = []
        """Whether each call of the model for the coming or running backward had a mask."""
        self._before_backward = False
        self._logits: dict[int, Any] = {}
        for module in (module for module in model.modules() if module is model or is_pretrained(module)):
            patches.before(module, compiler_compat.never_compiled(self._enter), with_kwargs=True)
            patches.after(module, compiler_compat.never_compiled(self._leave), always_call=True)
        for number, layer in enumerate(layers):
            patches.after(layer.called, _hook(self._routed, number), with_kwargs=True)
            if method == "global" and layer.router is not None:
                patches.after(layer.router, _hook(self._scored, number))

    @property
    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the model."""
        return {"balancing_slopes": self._slopes} if self._method == "global" else {}

    # In forward and backward

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = named_arguments(module, args, kwargs).get("attention_mask")
        mask, outer = getattr(mask, GIVEN_MASK, mask), self._masks[-1] if self._masks else None
        if not self._masks and torch.is_grad_enabled() and torch_compat.graph_task_id() == -1:
            self._calls = [*self._calls * self._before_backward, mask is not None]
            self._before_backward = True
        self._last_mask = mask if outer is None and isinstance(mask, Tensor) and mask.ndim == 2 else outer
        self._masks.append(self._last_mask)

    def _leave(self, *_: Any) -> None:
        del self._masks[-1:]

    def _scored(self, number: int, router: nn.Module, args: Any, output: Any) -> None:
        self._logits[number] = output[0] if isinstance(output, tuple) else output

    def _routed(self, number: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> Tensor:
        layer, logits = self._layers[number], self._logits.pop(number, None)
        for watcher in self.watchers:
            watcher(layer.called, layer.count, *layer.arguments(args, kwargs)[1:])
        if not out.requires_grad:
            return out
        index = layer.arguments(args, kwargs)[1]
        recomputed = torch_compat.graph_task_id() != -1
        # The last mask may be a later call's, and selective recompute refuses an operator that forward didn't run.
        with torch_compat.no_dispatch_modes() if recomputed else nullcontext():
            real = self._own_tokens(self._masks[-1] if self._masks else self._last_mask if recomputed else None)
            real = real.flatten() != 0 if real is not None and real.numel() == len(index) else None
        if self._method == "global" and not (
            isinstance(logits, Tensor) and logits.shape[:-1].numel() == len(index) and logits.shape[-1] >= layer.count
        ):
            raise GradloomError(f'balance="global" needs the router of {layer.name} to return its logits first.')
        return _watch(out, logits, partial(self._backward, number, index, real, recomputed))

    def _backward(
        self, number: int, index: Tensor, real: Tensor | None, recomputed: bool, logits: Tensor | None
    ) -> Tensor | None:
        if not self._in_pass():
            return None
        self._before_backward = False
        if recomputed and self._method and len(self._calls) > 1 and any(self._calls):
            raise GradloomError(
                "Under reentrant checkpointing, balance= can't tell which of the model's calls a layer repeats, and so "
                "which tokens are padding. Pass use_reentrant=False, or use recompute=True."
            )
        start, count = self._starts[number], self._layers[number].count
        ones = index.new_ones(len(index), dtype=torch.int64) if real is None else real.long()
        counts = self._counts[start : start + count + 2]
        counts.index_add_(0, index.clamp(max=count).flatten(), ones[:, None].expand(index.shape).flatten())
        counts[-1:].add_(ones.sum())
        if logits is None:
            return None
        scores = logits.reshape(len(index), -1).to(torch.promote_types(logits.dtype, torch.float32))
        slopes = torch.nn.functional.pad(self._slopes[start : start + count], (0, scores.shape[1] - count))
        probabilities = scores.softmax(1)
        gradient = probabilities * (slopes - (probabilities * slopes).sum(1, keepdim=True))
        # Gemma 4's router has taken the softmax itself.
        are_probabilities = (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-3).all()
        gradient = torch.where(are_probabilities, slopes, gradient) * (ones[:, None] * (self._rate * self._copies))
        return gradient.view(logits.shape)

    # In a step

    def begin(self) -> None:
        self._counts.zero_()

    def sums(self) -> Tensor:
        return self._counts.double() * self._speaks

    def load(self, sums: Tensor) -> dict[str, Tensor]:
        return {layer.name: part[:-2] for layer, part in zip(self._layers, sums.split(self._sizes), strict=True)}

    @torch.no_grad()
    def update(self, sums: Tensor, count: Tensor, skipped: Tensor) -> None:
        changes = []
        for number, part in enumerate(sums.split(self._sizes) if self._method else ()):
            load, tokens = part[:-2], part[-1]
            total = load.sum()
            stays = skipped | (total == 0) | (count == 0)
            if self._method == "global":
                # The step divides by its count, and this loss is a mean over the tokens.
                slopes = self._slopes[self._starts[number] :][: len(load)]
                slopes.copy_(torch.where(stays, slopes, len(load) * load / total * count / tokens))
            elif (place := self._biases[number]) is not None:
                bias = getattr(*place)
                change = (total - len(load) * load).sign() * self._rate * ~stays
                changes.append((bias, change.view(bias.shape).to(bias.dtype)))
        self._add_to(changes)


def _hook(method: Callable[..., Any], number: int) -> Callable[..., Any]:
    def hook(*args: Any) -> Any:
        return method(number, *args)

    return compiler_compat.never_compiled(hook)


class _Watch(torch.autograd.Function):
    replicated_inputs = (1,)
    """For tensor parallelism's graph check: the logits are replicated, even if the experts' output is partial."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, logits: Tensor | None, backward: Callable[[Tensor | None], Any]) -> Tensor:
        # Not saved the usual way, or recomputation would have to run this far.
        ctx.logits, ctx.on_backward = logits.detach() if logits is not None and logits.requires_grad else None, backward
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.on_backward(ctx.logits), None


_watch = torch_compat.lean_apply(_Watch)
