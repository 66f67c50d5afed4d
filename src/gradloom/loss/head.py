"""Patching the LM head for one call of the model, and computing the loss from its input."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden
from gradloom.engine.engine import Engine
from gradloom.kernels import cross_entropy, runtime
from gradloom.kernels.cross_entropy import LogitTransform
from gradloom.loss.batch import IGNORED
from gradloom.loss.chunks import ChunkedHead
from gradloom.loss.deferred import DeferredLogits, HeadCall
from gradloom.loss.parts import is_plain_linear, is_traced, is_watched
from gradloom.loss.skipped import scored_rows
from gradloom.model.patches import ours
from gradloom.model.using import using


def chunked_head(model: nn.Module, head: nn.Module | None, chunk_tokens: int | None) -> ChunkedHead | None:
    """Return the settings for computing this head's loss in chunks, or None if the head must be called."""
    if chunk_tokens is not None and (type(chunk_tokens) is not int or chunk_tokens < 1):
        raise UsageError(f"chunk_tokens must be a whole number of at least 1, not {chunk_tokens!r}.")
    if (
        not isinstance(head, nn.Linear)
        or not is_plain_linear(head)
        or is_watched(model, head)
        or is_traced(model, head)
    ):
        return None
    dtype = head.weight.dtype
    device = head.weight.device
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    engine = Engine.of(head.weight)
    kernel = cross_entropy.REFERENCE
    strip = None
    group = None
    if engine is not None:
        if dtype in runtime.DTYPES:
            engine.fast.heads.add((head.weight.shape[0], dtype))
        if engine.fast.cross_entropy_kernel and dtype in runtime.DTYPES:
            kernel = cross_entropy.TRITON
        elif engine.compiled_blocks:
            kernel = cross_entropy.compiled()
        if engine.tensor_parallel is not None:
            strip = engine.tensor_parallel.vocabulary(head)
            if strip is None and engine.spec(head.weight).is_model_parallel:
                return None  # The head is sharded by something other than the vocabulary.
            group = None if strip is None else engine.tensor_parallel.group
    return ChunkedHead(
        module=head,
        dtype=dtype,
        rows=slice(0, head.weight.shape[0]) if strip is None else slice(strip.local, strip.local + strip.length),
        first_token=0 if strip is None else strip.full,
        group=group,
        kernel=kernel,
        chunk_tokens=chunk_tokens,
    )


@contextmanager
def deferring(model: nn.Module, chunked: ChunkedHead, finish: Callable[[Any], Any]) -> Iterator[None]:
    """Make the head return `DeferredLogits`, and the model return `finish(output)`.

    A sharded head stays unsharded from its first call until `finish` has run.
    """
    unsharded = ExitStack()
    head = chunked.module
    forward = head.forward
    calls = []

    def modes() -> tuple[bool, bool]:
        return torch.is_grad_enabled(), torch.is_autocast_enabled(head.weight.device.type)

    initial_modes = modes()

    def unshard(*_: Any) -> None:
        unsharded.enter_context(using(*head.parameters()))

    @compiler_compat.never_compiled
    def defer(input: Tensor) -> Tensor:  # The argument is named as in nn.Linear, for callers that use the keyword.
        if modes() != initial_modes:  # In a reentrant checkpoint, for one, the input has no graph.
            return forward(input)
        compute = torch.set_grad_enabled(torch.is_grad_enabled())(lambda: forward(input))
        call = HeadCall(hidden=input, compute=compute)
        calls.append(call)
        return DeferredLogits.of(call, (*input.shape[:-1], head.out_features), chunked.dtype, LogitTransform())

    def after(_: nn.Module, args: tuple, output: Any) -> Any:
        with unsharded:
            return None if output is None else finish(output)

    try:
        with (
            unsharded,
            head.register_forward_pre_hook(ours(unshard), prepend=True),
            overridden(head, "forward", defer),
            # As the model's first hook, it runs before the engine reshards, and no other hook sees deferred logits.
            model.register_forward_hook(after, prepend=True, always_call=True),
        ):
            yield
    finally:
        for call in calls:
            call.compute = None
        calls.clear()


@contextmanager
def following(head: nn.Module) -> Iterator[None]:
    """Let the head compute its logits, and record what the model does to them, so that MTP can do the same."""
    inputs: list[Tensor] = []

    def after(_: nn.Module, args: tuple, output: Tensor) -> Tensor | None:
        if len(inputs) > 1:  # Later calls are MTP's own.
            return None
        call = HeadCall(hidden=inputs[0], compute=lambda: output)
        return DeferredLogits.of(call, output.shape, output.dtype, LogitTransform())

    with (
        head.register_forward_pre_hook(lambda _, args: inputs.append(args[0]), prepend=True),
        head.register_forward_hook(ours(after)),
    ):
        yield


def chunked_losses(
    chunked: ChunkedHead,
    states: list[Tensor],
    targets: list[Tensor],
    factors: list[float],
    transform: LogitTransform,
    scored: int | None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the total loss, weighted by `factors`, and the summed loss of each of `states`.

    The states are concatenated, so that one pass and one gradient buffer for the head serve them all. `scored` is an
    upper bound on the number of scored tokens of a single state. The head then runs on only that many.
    """
    sum_dtype = torch.promote_types(chunked.dtype, torch.float32)
    flat_targets = [target.reshape(-1) for target in targets]
    check_labels(flat_targets[0], chunked)
    hidden = [state.reshape(-1, state.shape[-1]) for state in states]
    if (rows := scored_rows(flat_targets[0], scored)) is not None:
        hidden = [hidden[0].index_select(0, rows)]
        flat_targets = [flat_targets[0][rows]]
    weights = [(target != IGNORED).to(sum_dtype) * factor for target, factor in zip(flat_targets, factors, strict=True)]
    total, losses = chunked.losses(_join(hidden), _join(flat_targets), _join(weights), transform)
    return total, list(losses.view(len(states), -1).sum(dim=1))


def check_labels(labels: Tensor, chunked: ChunkedHead) -> None:
    size = chunked.module.out_features
    torch_compat.assert_on_device(
        ((labels == IGNORED) | ((labels >= 0) & (labels < size))).all(),
        f"A label is neither -100 nor a token of the model's vocabulary of {size}. "
        "Check that the tokenizer belongs to the model.",
    )


def plain_loss(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, -2), targets.reshape(-1), ignore_index=IGNORED, reduction="sum")


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
