"""Running a decoder on a micro-batch's distinct tokens, as one sequence. Its callers keep their own shape.

A call is skipped only if that changes nothing but rounding. Otherwise it runs as it was given.

- `causal_lm_loss` and `token_logprobs` know which outputs they use, and `tell` that.
- For a direct call, the `labels` that the model got say it. Without labels, all padding is skipped but the one before a
  real token. Either way, backward raises if the loss has used any that was skipped.
- A direct call whose decoder gets no backward computes all its padding, since nothing would check it. The exception is
  TRL's fused LM head, which returns nothing of the positions that aren't scored.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradloom.attention import interface
from gradloom.attention.documents import Documents
from gradloom.comm.mesh import Mesh
from gradloom.context_parallel.apply import ContextParallel
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.overrides import overridden
from gradloom.core.trees import map_tensors
from gradloom.expert_parallel.balancing import Balancing
from gradloom.model import tokenwise
from gradloom.model.info import ModelInfo
from gradloom.model.mixing import behaviour_of
from gradloom.model.patches import Patches, around
from gradloom.model.running import padding_mask, running
from gradloom.skipping.host import all_on_host, host_batch, on_host
from gradloom.skipping.plan import FlatBatch, Planner, SkipPlan
from gradloom.skipping.restore import restore
from gradloom.skipping.tree import HostBatch

_IGNORED = -100
_DIRECT = object()
_CHANGED_TOKENS = (
    "input_ids were changed after their shared prefixes were found, as through `.data` or in a hook. Change them "
    "before the call and without `.data`, or pass share_prefixes=False."
)


@dataclass
class TokenCounts:
    """The tokens that the decoder was given, padding included, and those that it computed."""

    given: int = 0
    computed: int = 0

    def add(self, given: int, computed: int) -> None:
        self.given += given
        self.computed += computed


def has_blocks_of_its_own(info: ModelInfo) -> bool:
    """Return whether the model has a decoder that lies outside all that the engine may compile or recompute."""
    if info.decoder is None or not info.blocks:
        return False
    return not any(module is info.decoder for block in info.blocks.values() for module in block.modules())


class Skipping:
    """A model's `unpad` and `share_prefixes`, as `engine.skipping`. Making one is collective."""

    def __init__(
        self,
        info: ModelInfo,
        mesh: Mesh,
        patches: Patches,
        fast: FastPaths,
        planner: Planner,
        context_parallel: ContextParallel | None,
        balancing: Balancing | None,
    ) -> None:
        self.planner = planner
        self.counts = TokenCounts()
        self.reason: str | None = None
        """Why the latest call that had tokens to skip computed them all, if it did."""
        self.is_paused = False
        self.read_batch: Callable[[Any], tuple[HostBatch, int] | None] | None = None
        """How the loss reads a micro-batch and counts its scored tokens. It sets this in a CUDA graph's warm-up."""
        self._decoder = info.decoder
        self._mesh = mesh
        self._fast = fast
        self._context_parallel = context_parallel
        self._balancing = balancing
        sizes = {"tp": mesh.layout.tp, "cp": mesh.layout.cp, "pp": mesh.layout.pp}
        self._peers = [mesh.host_group((axis,)) for axis, size in sizes.items() if size > 1]
        """The ranks that get the same micro-batches. They must all skip or none, though a hook may be on only one."""
        self._told: Any = _DIRECT
        self._told_documents: Documents | None = None
        self._outer_calls: list[Mapping[str, Any]] = []
        """The arguments of each running call of a model around the decoder."""
        self._host_labels: tuple[Tensor, Tensor] | None = None
        self._running: SkipPlan | None = None
        self._latest: SkipPlan | None = None
        patches.forward(self._decoder, around(self._decoder.forward, self._forward))
        # peft calls its model's `forward` directly, so that one's hooks don't always run.
        for module in {info.model: None, info.language_model: None}:
            patches.before(module, self._enter_model, with_kwargs=True)
            patches.after(module, self._leave_model, always_call=True)

    @contextmanager
    def told(self, batch: HostBatch | SkipPlan | None, documents: Documents | None = None) -> Iterator[None]:
        """A loss enters this around its call: with its batch, a CUDA graph's plan, or None to skip nothing.

        `documents` are needed if some of their tokens see later ones.
        """
        with overridden(self, "_told", batch), overridden(self, "_told_documents", documents):
            yield

    @contextmanager
    def in_pipeline(self) -> Iterator[None]:
        """Stages reach a micro-batch at different times, so they agree beforehand, once for all of a call's."""
        skips = self._all_agree(not (self.is_paused or self.why_not()), "the start of a pipeline")
        with overridden(self, "_peers", self._peers[:-1]), overridden(self, "is_paused", not skips):
            yield

    def take_skipped_share(self) -> float:
        """Return the share of this rank's tokens that were skipped since the last call of this method."""
        counts = self.counts
        self.counts = TokenCounts()
        return max(0.0, 1 - counts.computed / counts.given) if counts.given else 0.0

    @property
    def running_plan(self) -> SkipPlan | None:
        """The plan by which the running module has its tokens. In backward, that is the latest call's."""
        return self._latest if torch_compat.graph_task_id() != -1 else self._running

    def labels_on_host(self, labels: Tensor) -> Tensor | None:
        """Return the running call's labels on the CPU, if that takes no further wait for the device."""
        if self._host_labels is not None and self._host_labels[0] is labels:
            return self._host_labels[1]
        return on_host(labels)

    def why_not(self) -> str | None:
        """Return why the model, as it is now, must compute every token."""
        return tokenwise.why_not_skipped(self._decoder)

    # The decoder's call

    def _enter_model(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._outer_calls.append(interface.named_arguments(module, args, kwargs))

    def _leave_model(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            del self._outer_calls[-1:]
            self._host_labels = None

    def _forward(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(*args, **kwargs)
        arguments = interface.named_arguments(self._decoder, args, kwargs)
        tokenwise.refuse_no_cache(arguments)
        inputs = interface.tokens_given(arguments)
        if inputs is None or inputs.ndim < 2 or not inputs.numel():
            return inner(*args, **kwargs)
        plan = self._latest = self._plan(arguments, inputs)
        given = inputs.shape[:2].numel()
        if torch.is_grad_enabled() and not self._mesh.capturing:
            self.counts.add(given, given if plan is None else plan.sizes.tokens)
        # Blocks need a graph for each of: a plain batch, padding, prefixes, one size and any, training and evaluation.
        with compiler_compat.higher_recompile_limit() if self._fast.compile else nullcontext():
            return inner(*args, **kwargs) if plan is None else self._run(inner, arguments, inputs.device, plan)

    def _plan(self, arguments: Mapping[str, Any], inputs: Tensor) -> SkipPlan | None:
        """Return the plan for this call, or None if it must run as it was given."""
        if self._told is None or self.is_paused or inputs.is_meta or torch_compat.in_functorch():
            return None
        if not tokenwise.has_only_plain_arguments(self._decoder, arguments):
            return None
        positions = arguments.get("position_ids")
        if isinstance(positions, Tensor) and positions.is_floating_point():  # A plan holds only integers.
            return None
        if isinstance(self._told, SkipPlan):
            plan: SkipPlan | None = self._told
        elif isinstance(self._told, HostBatch):
            plan = self.planner.plan(self._told)
        elif (batch := self._read_direct_call(arguments, inputs)) is not None:
            # For packed sequences, transformers would build a dense mask.
            is_packed = batch.starts.sum() > len(batch.starts) and self._context_parallel is None
            plan = self.planner.plan(batch, always=bool(is_packed))
        else:
            plan = None
        if plan is None:
            return None
        self.reason = self.why_not() or self._why_not_this(plan, arguments)
        return (
            plan if self._all_agree(self.reason is None, f"a call with {plan.sizes.tokens} distinct tokens") else None
        )

    def _all_agree(self, skips: bool, tag: str) -> bool:
        for group in self._peers:
            skips = group.combine(skips, operator.and_, tag)
        return skips

    def _why_not_this(self, plan: SkipPlan, arguments: Mapping[str, Any]) -> str | None:
        mixing = behaviour_of(self._decoder)
        if mixing.counts_real_tokens and arguments.get("position_ids") is None:
            return "it counts positions from its padding, and was given no position_ids"
        if plan.sizes.keeps_padding and not mixing.same_at_padding:
            return "its output at padding is needed, and only its own attention gives that"
        return None

    def _read_direct_call(self, arguments: Mapping[str, Any], inputs: Tensor) -> HostBatch | None:
        """Return None for a call whose tokens can't be read, or that is likely to go on from its cache."""
        shape = inputs.shape[:2]
        mask = arguments.get("attention_mask")
        positions = arguments.get("position_ids")
        if mask is not None and getattr(mask, "shape", None) != shape:
            return None
        if positions is not None and getattr(positions, "shape", None) not in (shape, (1, shape[1])):
            return None
        candidates = arguments.get("shift_labels"), *(call.get("labels") for call in reversed(self._outer_calls))
        labels = next((x for x in candidates if isinstance(x, Tensor) and x.shape == shape), None)
        trains = torch.is_grad_enabled() and (
            inputs.requires_grad or any(param.requires_grad for param in self._decoder.parameters())
        )
        # In a tuple, the outputs after a missing cache would move forward.
        returns_tuple = arguments.get("return_dict") is False or not self._decoder.config.return_dict
        may_use_cache = returns_tuple or (labels is None and not (trains and self._decoder.training))
        if (may_use_cache and tokenwise.caches_by_default(self._decoder, arguments)) or self._mesh.capturing:
            return None

        # Given a mask or positions, transformers itself would wait for the device. A graph's warm-up must run what
        # its capture will, which reads nothing.
        read_device = (mask is not None or positions is not None) and not self._fast.cuda_graph
        ids = None if inputs.is_floating_point() else inputs
        copies = all_on_host({"ids": ids, "mask": mask, "positions": positions, "labels": labels}, read_device)
        if copies is None:
            return None
        ids, host_mask, host_positions, host_labels = map(copies.get, ("ids", "mask", "positions", "labels"))

        if labels is not None and host_labels is not None:
            self._host_labels = labels, host_labels
        used = None if host_mask is None else self._used_places(host_mask, host_labels, trains)
        starts = tokenwise.own_document_starts(self._decoder, arguments, host_positions)
        return host_batch(shape, ids, host_mask, host_positions, None if starts is None else starts.expand(shape), used)

    def _used_places(self, mask: Tensor, labels: Tensor | None, trains: bool) -> Tensor:
        """Mark the places whose outputs a direct call computes even if they are padding."""
        returns_only_scored = labels is not None and any(call.get("fused_lm_head") for call in self._outer_calls)
        # The loss of extractive question answering is a softmax over all positions.
        scores_padding = any(call.get("start_positions") is not None for call in self._outer_calls)
        if scores_padding or not (trains or returns_only_scored):
            return torch.ones_like(mask, dtype=torch.bool)
        return _at_or_before(mask != 0 if labels is None else labels != _IGNORED)

    def _run(self, inner: Callable[..., Any], arguments: dict[str, Any], device: torch.device, plan: SkipPlan) -> Any:
        decoder = self._decoder
        flat = plan.on_device(device, self._fast.attention_kernel)
        layers = behaviour_of(decoder).layers
        documents = replace(flat.documents, distances=plan.distances()) if layers else flat.documents
        if (told := self._told_documents) is not None and told.sees_next is not None:
            documents = replace(documents, sees_next=plan.sees_next(told.sees_next), image_windows=told.image_windows)

        def select(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, flat.token_places)[None]

        flat_arguments: dict[str, Any] = arguments | {
            "attention_mask": interface.no_padding(flat.positions),
            "position_ids": flat.positions,
            "use_cache": False,
            **tokenwise.moved_features(arguments, select),
        }
        flat_arguments.pop("logits_to_keep", None)  # With it, Gemma 4's last blocks would get only the last tokens.
        for name in ("input_ids", *tokenwise.EMBEDDINGS):
            if arguments.get(name) is not None:
                flat_arguments[name] = select(arguments[name])
        if getattr(arguments.get("position_ids"), "ndim", 2) == 3:  # With images, each token has several positions.
            flat_arguments["position_ids"] = torch.stack([select(axis) for axis in arguments["position_ids"]])
        if (plan.sizes.slots or plan.tree.merges_places) and arguments.get("input_ids") is not None:
            # The host planned from its own copy, which an edit through `.data` would have left behind.
            matches = flat_arguments["input_ids"][0, flat.place_tokens] == arguments["input_ids"]
            torch_compat.assert_on_device((matches | flat.is_skipped).all(), _CHANGED_TOKENS)
        with ExitStack() as stack:
            stack.enter_context(overridden(self, "_running", plan))
            if self._balancing is not None:
                stack.enter_context(self._balancing.counting(flat.copies[None]))
            if self._context_parallel is None:
                stack.enter_context(interface.masks_from(decoder, interface.document_masks(decoder, documents)))
                call = stack.enter_context(running(decoder, layers, documents, fast=self._fast))
                flat_arguments["attention_mask"] = padding_mask(call, flat.positions)
            else:
                stack.enter_context(self._context_parallel.told(documents, None))
            output = inner(**flat_arguments)
        return self._restore_outputs(output, flat, tokenwise.caches_by_default(decoder, arguments))

    def _restore_outputs(self, output: Any, flat: FlatBatch, would_cache: bool) -> Any:
        tokens = len(flat.token_places)

        def in_callers_shape(x: Tensor) -> Tensor:
            if x.ndim > 2 and x.shape[:2] == (1, tokens):
                return restore(x[0], flat.place_tokens, flat.is_skipped)
            if x.ndim > 1 and len(x) == tokens:  # As a router's logits are.
                return restore(x, flat.place_tokens.flatten(), flat.is_skipped)
            raise GradloomError(
                f"{type(self._decoder).__name__} returns a tensor of shape {tuple(x.shape)}, which is not one vector "
                "for each token. Turn that output off, or pass unpad=False and share_prefixes=False."
            )

        values: dict[Any, Any] = dict(output.items() if isinstance(output, Mapping) else enumerate(output))
        kept = self._context_parallel and self._context_parallel.keep_sharded(*flat.place_tokens.shape)
        for index, (key, value) in enumerate(values.items()):
            if index == 0 and kept:  # A loss wants only this rank's shard of the last hidden states.
                values[key] = restore(value[0], kept.own(flat.place_tokens), kept.own(flat.is_skipped))
            else:
                values[key] = map_tensors(value, in_callers_shape)
        if would_cache and is_dataclass(output):
            values |= {field.name: tokenwise.NoCache() for field in fields(output) if field.name in interface.CACHES}
        return type(output)(**values) if isinstance(output, Mapping) else tuple(values.values())


def _at_or_before(marked: Tensor) -> Tensor:
    """Also mark the place before each marked one, whose output predicts it."""
    return marked | F.pad(marked[:, 1:], (0, 1))
