"""Counting each expert's tokens over a whole step, and the two ways of balancing that need those counts.

"global" is the Switch loss of each layer, E Σ f p. The experts' shares f are the last step's, over all ranks, so the
loss is a sum over tokens, and no split of the batch changes it. Only its gradient is computed. "bias" is DeepSeek's:
after each step, the bias that takes part only in choosing moves by the rate, towards the mean load.

Tokens are counted when backward passes their layer. So recomputation, evaluation and generation count nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradloom.attention.interface import named_arguments
from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError, Option, OptionError
from gradloom.model.experts import MoELayer
from gradloom.model.forward_log import ForwardLog
from gradloom.model.layers import is_pretrained
from gradloom.model.patches import Patches

Method = Literal["global", "bias"]
Routed = Callable[[nn.Module, int, Tensor, Tensor], None]
"""A function that gets a layer's experts, their number, and its tokens' choices with their weights."""
RATES: Mapping[Method, float] = {"global": 1e-2, "bias": 1e-3}
GIVEN_MASK = "gradloom_given_mask"
"""The attribute in which an attention mask that a loss has changed keeps the original, which tells the real tokens."""
_FREED: Any = object()
"""Stands for masks that are no longer kept."""
_MOST_MASKS = 1024


def check_method(model: nn.Module, layers: Sequence[MoELayer], method: str | None) -> None:
    kind = type(model).__name__
    option = Option("balance", method)
    if method is not None and not layers:
        raise OptionError(option, f" balances experts, and {kind} has none that use transformers' interface.")
    if method == "bias" and not any(layer.balancing_bias() for layer in layers):
        problem = f" needs routers with a bias for balancing, which {kind} lacks. Use "
        raise OptionError(option, problem, Option("balance", "global"), ".")
    if method == "global" and (lone := next((layer for layer in layers if layer.router is None), None)):
        raise OptionError(option, f" found no router beside {lone.name}. Name it with gradloom.annotate.")


def widen_biases(layers: Sequence[MoELayer], dtypes: dict[nn.Parameter, torch.dtype]) -> None:
    """Keep the balancing biases in fp32, since bf16 would lose steps as small as the rate."""
    for module, name in filter(None, map(MoELayer.balancing_bias, layers)):
        bias = getattr(module, name)
        if isinstance(bias, nn.Parameter):
            dtypes[bias] = torch.promote_types(dtypes[bias], torch.float32)
        else:
            setattr(module, name, bias.to(torch.promote_types(bias.dtype, torch.float32)))


class Balancing:
    """Counts the experts' load, and balances it by a `method`.

    All layers' counts are in one tensor. Each layer has an entry for each expert, then one for the choices of no
    expert, and then one for its number of tokens.

    Args:
        own_tokens: Returns this rank's shard of a [batch, sequence] mask, or of all tokens if it is given None.
        in_pass: Returns whether the running backward is the engine's.
        add_to: Adds each change to its parameter or buffer.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[MoELayer],
        mesh: Mesh,
        patches: Patches,
        method: Method | None,
        rate: float | None,
        *,
        own_tokens: Callable[[Tensor | None], Tensor | None],
        in_pass: Callable[[], bool],
        add_to: Callable[[Sequence[tuple[Tensor, Tensor]]], None],
    ) -> None:
        self.watchers: list[Routed] = []
        self._layers = layers
        self._method = method
        self._own_tokens = own_tokens
        self._in_pass = in_pass
        self._add_to = add_to
        self._rate = 0.0
        if method is not None:
            self._rate = RATES[method] if rate is None else rate
        self._loss_copies = mesh.loss_copies
        self._reports_counts = mesh.grid.is_first_in_stage(mesh.layout.loss_axes, mesh.rank)
        self._sizes = [layer.count + 2 for layer in layers]
        self._starts = list(accumulate(self._sizes, initial=0))
        self._counts = torch.zeros(self._starts[-1], dtype=torch.int64, device=mesh.device)
        self._slopes = torch.zeros(self._starts[-1], dtype=torch.float32, device=mesh.device)
        """What a token's probability of each expert adds to the summed loss, at a rate of 1."""
        self._biases = [layer.balancing_bias() if method == "bias" else None for layer in layers]
        self._mask_stack: list[Tensor | None] = []
        """For each of the nested models that are running, how often each of its tokens counts. Padding has 0."""
        self._past_masks = ForwardLog[Tensor | None]()
        """The masks of the forwards since the last backward, for layers that reentrant checkpointing runs again."""
        self._backward_has_run = False
        self._router_logits: dict[int, Any] = {}
        for module in model.modules():
            if module is model or is_pretrained(module):
                patches.before(module, compiler_compat.never_compiled(self._enter_model), with_kwargs=True)
                patches.after(module, compiler_compat.never_compiled(self._pop_mask), always_call=True)
        for index, layer in enumerate(layers):
            patches.after(layer.called, _hook(self._after_experts, index), with_kwargs=True)
            if method == "global" and layer.router is not None:
                patches.after(layer.router, _hook(self._after_router, index))

    @property
    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the model."""
        return {"balancing_slopes": self._slopes} if self._method == "global" else {}

    # In forward and backward

    def _enter_model(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = named_arguments(module, args, kwargs).get("attention_mask")
        mask = getattr(mask, GIVEN_MASK, mask)
        # The outermost padding mask holds for all models inside, which may be given a prepared one.
        real = self._mask_stack[-1] if self._mask_stack else None
        if real is None and isinstance(mask, Tensor) and mask.ndim == 2:
            real = mask != 0
        self._push_mask(real)

    def _push_mask(self, mask: Tensor | None) -> None:
        if not self._mask_stack and torch.is_grad_enabled() and torch_compat.graph_task_id() == -1:
            self._free_past_masks()
        self._note_mask()
        self._mask_stack.append(mask)

    def _pop_mask(self, *_: Any) -> None:
        self._note_mask()
        del self._mask_stack[-1:]

    def _note_mask(self) -> None:
        if torch.is_grad_enabled():  # Backward repeats no layer of another call.
            self._past_masks.note(self._mask_stack[-1] if self._mask_stack else None)

    def _free_past_masks(self) -> None:
        entries = self._past_masks.entries
        if self._backward_has_run or len(entries) > _MOST_MASKS:
            self._past_masks.replace_all(None if all(mask is None for mask, _ in entries) else _FREED)
        self._backward_has_run = False

    @contextmanager
    def counting(self, copies: Tensor) -> Iterator[None]:
        """Within it, each token counts as often as `copies` says, since it stands for that many of the caller's."""
        self._push_mask(copies)
        try:
            yield
        finally:
            self._pop_mask()

    def _after_router(self, index: int, router: nn.Module, args: Any, output: Any) -> None:
        self._router_logits[index] = self._layers[index].router_logits(output)

    def _after_experts(
        self, index: int, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor
    ) -> Tensor:
        layer = self._layers[index]
        logits = self._router_logits.pop(index, None)
        for watcher in self.watchers:
            watcher(layer.called, layer.count, *layer.arguments(args, kwargs)[1:])
        mask = self._mask_stack[-1] if self._mask_stack else self._past_masks.repeated(default=None)
        if not out.requires_grad:
            return out
        expert_ids = layer.arguments(args, kwargs)[1]
        tokens = len(expert_ids)
        has_logits = isinstance(logits, Tensor) and logits.shape[:-1].numel() == tokens
        if self._method == "global" and not (has_logits and logits.shape[-1] >= layer.count):
            raise GradloomError(f'balance="global" needs the router of {layer.name} to return its logits first.')
        real = None if mask is _FREED else self._real_tokens(mask, tokens)
        return _watch(out, logits, partial(self._in_backward, index, expert_ids, real, mask is _FREED))

    def _real_tokens(self, mask: Tensor | None, tokens: int) -> Tensor | None:
        """Return how often each of a layer's tokens counts, or None if all count once."""
        # Selective recompute refuses an operator that forward didn't run.
        with torch_compat.no_dispatch_modes() if torch_compat.graph_task_id() != -1 else nullcontext():
            mask = self._own_tokens(mask)
            return mask.flatten() if mask is not None and mask.numel() == tokens else None

    def _in_backward(
        self, index: int, expert_ids: Tensor, real: Tensor | None, mask_is_freed: bool, logits: Tensor | None
    ) -> Tensor | None:
        """Count a layer's tokens, and return the global loss's gradient for its router's logits."""
        if not self._in_pass():
            return None
        self._backward_has_run = True
        if mask_is_freed and self._method:
            raise GradloomError(
                "Under reentrant checkpointing, balance= keeps a forward's padding mask only until another forward "
                "follows a backward. Run this backward sooner, pass use_reentrant=False, or use recompute=True."
            )
        start = self._starts[index]
        experts = self._layers[index].count
        counted = expert_ids.new_ones(len(expert_ids), dtype=torch.int64) if real is None else real.long()
        counts = self._counts[start : start + experts + 2]
        counts.index_add_(0, expert_ids.clamp(max=experts).flatten(), counted[:, None].expand_as(expert_ids).flatten())
        counts[-1:].add_(counted.sum())
        if logits is None:
            return None
        # A token's loss is the dot product of its softmax with the slopes.
        scores = logits.reshape(len(expert_ids), -1).to(torch.promote_types(logits.dtype, torch.float32))
        slopes = torch.nn.functional.pad(self._slopes[start : start + experts], (0, scores.shape[1] - experts))
        probabilities = scores.softmax(1)
        gradient = probabilities * (slopes - (probabilities * slopes).sum(1, keepdim=True))
        # Gemma 4's router has taken the softmax itself.
        are_probabilities = (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-3).all()
        gradient = torch.where(are_probabilities, slopes, gradient)
        return (gradient * (counted[:, None] * (self._rate * self._loss_copies))).view(logits.shape)

    # In a step

    def begin(self) -> None:
        self._counts.zero_()

    def sums(self) -> Tensor:
        """Return this rank's part of the step's counts. Of the ranks that have the same tokens, one reports them."""
        return self._counts.double() * self._reports_counts

    def load(self, sums: Tensor) -> dict[str, Tensor]:
        return {layer.name: part[:-2] for layer, part in zip(self._layers, sums.split(self._sizes), strict=True)}

    @torch.no_grad()
    def update(self, sums: Tensor, count: Tensor, skipped: Tensor) -> None:
        """Set the slopes or move the biases, given the counts over all ranks and the step's own `count`."""
        changes = []
        for index, part in enumerate(sums.split(self._sizes) if self._method else ()):
            load = part[:-2]
            tokens = part[-1]
            total = load.sum()
            unchanged = skipped | (total == 0) | (count == 0)
            if self._method == "global":
                # The step divides by its count, and this loss is a mean over the tokens.
                slopes = self._slopes[self._starts[index] :][: len(load)]
                slopes.copy_(torch.where(unchanged, slopes, len(load) * load / total * count / tokens))
            elif (place := self._biases[index]) is not None:
                bias = getattr(*place)
                change = (total - len(load) * load).sign() * self._rate * ~unchanged
                changes.append((bias, change.view(bias.shape).to(bias.dtype)))
        self._add_to(changes)


def _hook(method: Callable[..., Any], index: int) -> Callable[..., Any]:
    def hook(*args: Any) -> Any:
        return method(index, *args)

    return compiler_compat.never_compiled(hook)


class _Watch(torch.autograd.Function):
    """Identity in forward. Backward calls a function, which may give the router's logits a gradient."""

    replicated_inputs = (1,)
    """For tensor parallelism's check of the graph: the logits are replicated, whatever the experts' output is."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, logits: Tensor | None, backward: Callable[[Tensor | None], Any]) -> Tensor:
        # With save_for_backward, recomputation would have to run this far.
        ctx.logits = logits.detach() if logits is not None and logits.requires_grad else None
        ctx.on_backward = backward
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.on_backward(ctx.logits), None


_watch = torch_compat.lean_apply(_Watch)
