"""Running a decoder on this rank's shard of the tokens. Its callers still pass and get full sequences."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradloom.attention import interface
from gradloom.attention.documents import Documents
from gradloom.comm.device_errors import DeviceErrorFlags
from gradloom.comm.mesh import Mesh
from gradloom.comm.same_data import SameData
from gradloom.context_parallel import chunks
from gradloom.context_parallel.checks import check_unchanged
from gradloom.context_parallel.chunks import CP, Run
from gradloom.context_parallel.ends import Share
from gradloom.context_parallel.route import AcrossRanks
from gradloom.core import torch_compat
from gradloom.core.axis_runtime import AxisRuntime
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.seeds import derive_seed
from gradloom.core.trees import map_tensors
from gradloom.model import tokenwise
from gradloom.model.families import OTHER_STATES
from gradloom.model.mixing import behaviour_of
from gradloom.model.patches import Patches, around
from gradloom.model.running import padding_mask, running

_GRAPH_BLOCKER = "the model has dropout under context parallelism, which reseeds the generator from the host"


class ContextParallel(AxisRuntime):
    """A model's context parallelism, as `engine.context_parallel`. Making one is collective."""

    def __init__(self, decoder: Any, mesh: Mesh, fast: FastPaths, patches: Patches) -> None:
        self.group = mesh.group(CP)
        self._mesh = mesh
        self._decoder = decoder
        self._fast = fast
        self._route = AcrossRanks(self.group)
        self._errors = DeviceErrorFlags(mesh.device)
        self._same_data = SameData(mesh, CP, self._errors)
        self._computes_loss = "labels" in inspect.signature(type(decoder).forward).parameters
        self._documents: Documents | None = None
        self._kept: Share | None = None
        """These two are what a loss has `told` about the coming call."""
        self._running: Share | None = None
        self._latest: Share | None = None
        """These are the shards of the running call, and of the latest one, which backward may recompute."""
        self._last_position: Tensor | None = None
        patches.forward(decoder, around(decoder.forward, self._forward))
        for module in decoder.modules():
            if getattr(module, "rope_type", "default") != "default":
                patches.forward(module, around(module.forward, self._rotary))

    # In a step

    def before_step(self) -> None:
        self.after_passes()
        self._errors.check()

    def after_passes(self) -> None:
        self._same_data.compare_on_device()

    def graph_blocker(self) -> str | None:
        return _GRAPH_BLOCKER if tokenwise.has_dropout(self._decoder) else None

    def check_same(self, name: str, value: Any) -> None:
        """Raise unless all context-parallel ranks hold the same tensors in `value`. Collective."""
        self._same_data.check(name, value, None)

    # For a loss

    @contextmanager
    def told(self, documents: Documents | None, kept: Share | None) -> Iterator[None]:
        """Enter this around a call whose `documents` are known. With `kept`, the last hidden states stay sharded."""
        before = self._documents, self._kept
        self._documents = documents
        self._kept = kept
        try:
            yield
        finally:
            self._documents, self._kept = before

    def keep_sharded(self, rows: int, length: int) -> Share | None:
        """Return the shard of such sequences in which a loss has asked to get the last hidden states, if it has."""
        if self._kept is not None:
            self._kept.begin(self.group, rows, length, self._own_random)
        return self._kept

    def own_tokens(self, real: Tensor | None) -> Tensor | None:
        """Return the running module's shard of `real`, which is a mask of full sequences, or None for all tokens."""
        if (share := self._share()) is None:
            return real
        shape = share.rows, share.length
        if real is None or real.shape != shape:
            real = torch.ones(shape, dtype=torch.bool, device=self._mesh.device)
        return chunks.own(real, self.group.size, self.group.rank)

    def _share(self) -> Share | None:
        """Return the shard that the running module works on, or None if it has full sequences."""
        if self._running is not None:
            return self._running
        if self._kept is not None and self._kept.group:
            return self._kept
        return self._latest if torch_compat.graph_task_id() != -1 else None

    def locate(self, shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, int, list[Run]] | bool:
        """Return the token dimension of an activation of the running module, its full size, and this rank's runs.

        The result is True if the activation is replicated, and False if no dimension looks like the tokens.
        """
        if (share := self._share()) is None or not shape:
            return True
        length = share.length
        local_length = 2 * chunks.chunk_length(length, self.group.size)
        runs = chunks.runs(length, self.group.size, self.group.rank)
        if dims := [dim for dim in (1, 2) if len(shape) > dim + 1 and shape[dim] == local_length]:
            return max(dims, key=stride.__getitem__), length, runs
        if len(shape) > 1 and shape[0] == share.rows * local_length:  # The batch is flattened, as in an MoE layer.
            flat_runs = [
                Run(row * local_length + run.local, row * length + run.full, run.length)
                for row in range(share.rows)
                for run in runs
            ]
            return 0, share.rows * length, flat_runs
        return False

    # The decoder's call

    def _forward(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Shard the decoder's inputs, run it with attention across the ranks, and gather its outputs."""
        decoder = self._decoder
        arguments = interface.named_arguments(decoder, args, kwargs)
        tokens = interface.tokens_given(arguments)
        tokenwise.refuse_no_cache(arguments)
        if tokens is None:
            return inner(*args, **kwargs)
        if tokenwise.wants_cache(decoder, arguments):
            if torch.is_grad_enabled():
                warnings.warn("A call with a key-value cache isn't sharded by cp: each rank runs it all.", stacklevel=1)
            return inner(*args, **kwargs)
        self._check(arguments)

        would_cache = tokenwise.caches_by_default(decoder, arguments)
        documents = self._documents or tokenwise.read_documents(decoder, arguments, tokens)
        rows, length = tokens.shape[:2]
        positions = arguments.pop("position_ids", None)
        if positions is None:
            if documents.real is not None and behaviour_of(decoder).counts_real_tokens:
                raise UsageError(f"{type(decoder).__name__} counts positions from its padding. Pass position_ids.")
            positions = torch.arange(length, device=tokens.device)[None]

        share = self._latest = self._kept or Share()
        share.begin(self.group, rows, length, self._own_random)
        arguments.pop("attention_mask", None)
        arguments.pop("logits_to_keep", None)  # With it, Gemma 4's last blocks would get only the last tokens.
        features = tokenwise.moved_features(arguments, share.own)
        others = {name: value for name, value in arguments.items() if name not in features}
        local = features | map_tensors(others, lambda x: share.own(x) if x.shape[:2] == (rows, length) else x)
        local["position_ids"] = share.own(positions.flatten(0, -2)).unflatten(0, positions.shape[:-1])
        layers = behaviour_of(decoder).layers
        documents = documents.with_distances() if layers else documents
        documents = documents.lengthened(self.group.size * local["position_ids"].shape[-1])
        local["use_cache"] = False

        self._running = share
        self._last_position = positions.max()
        try:
            with (
                interface.masks_from(decoder, interface.document_masks(decoder, documents, self._route)),
                running(decoder, layers, documents, self._route, self._fast) as call,
                share.random(),
            ):
                local["attention_mask"] = padding_mask(call, interface.tokens_given(local))
                output = inner(**local)
        finally:
            self._running = self._last_position = None
        if documents.real is not None and output[0].requires_grad and not behaviour_of(decoder).same_at_padding:
            padding = ~chunks.own(documents.real, self.group.size, self.group.rank)
            output[0].register_hook(partial(_check_unscored, padding))
        return self._gather_outputs(output, share, would_cache)

    def _check(self, arguments: Mapping[str, Any]) -> None:
        mask = arguments.get("attention_mask")
        config = self._decoder.config
        prepared = mask is not None and getattr(mask, "ndim", 0) != 2
        own_bounds = tokenwise.has_own_bounds(self._decoder, arguments)
        refused = {
            "a prepared attention mask, as some models make unless they are called through causal_lm_loss": prepared,
            "the states of an encoder or a vision tower": any(arguments.get(name) is not None for name in OTHER_STATES),
            "output_attentions": arguments.get("output_attentions", config.output_attentions),
            "seq_idx or cu_seq_lens_q in place of position_ids": self._documents is None and own_bounds,
            "labels": arguments.get("labels") is not None and self._computes_loss,
            "a changed attn_implementation": interface.implementation_of(config) not in interface.IMPLEMENTATIONS,
        }
        if what := next((what for what, applies in refused.items() if applies), None):
            raise UsageError(f"{type(self._decoder).__name__} was given {what}. That needs full sequences. Use cp=1.")
        check_unchanged(self._decoder)
        self.check_same("input", arguments)

    def _gather_outputs(self, output: Any, share: Share, would_cache: bool) -> Any:
        local_length = 2 * chunks.chunk_length(share.length, self.group.size)

        def gather(shard: Tensor) -> Tensor:
            if shard.shape[:2] == (share.rows, local_length) and shard.ndim > 2:
                return share.gather(shard)
            if shard.ndim > 1 and len(shard) == share.rows * local_length:  # As a router's logits are.
                return share.gather(shard.unflatten(0, (share.rows, local_length))).flatten(0, 1)
            raise GradloomError(
                f"{type(self._decoder).__name__} returns a tensor of shape {tuple(shard.shape)}, which is not one "
                "vector for each token, so cp can't put it together. Turn that output off, or use cp=1."
            )

        values: dict[Any, Any] = dict(output.items() if isinstance(output, Mapping) else enumerate(output))
        for index, key in enumerate(values):
            if index > 0 or not self._kept:  # The first output is the last hidden states.
                values[key] = map_tensors(values[key], gather)
        if would_cache and is_dataclass(output):
            values |= {field.name: tokenwise.NoCache() for field in fields(output) if field.name in interface.CACHES}
        return type(output)(**values) if isinstance(output, Mapping) else tuple(values.values())

    def _rotary(self, inner: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Some rotary embeddings scale with the largest position that they are given, which another rank may have."""
        if self._last_position is None:
            return inner(x, position_ids, *args, **kwargs)
        longer = torch.cat([position_ids, self._last_position.expand(*position_ids.shape[:-1], 1)], dim=-1)
        return map_tensors(inner(x, longer, *args, **kwargs), lambda table: table[..., :-1, :].contiguous())

    @contextmanager
    def _own_random(self) -> Iterator[None]:
        """The ranks may be seeded alike, and their tokens must not share masks. Their generators stay in step."""
        if not tokenwise.has_dropout(self._decoder):
            yield
            return
        device = self._mesh.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(derive_seed(state, "cp", self.group.rank))
        try:
            yield
        finally:
            torch.rand(1, device=device, generator=generator.set_state(state))


def _check_unscored(padding: Tensor, gradient: Tensor) -> None:
    torch_compat.assert_on_device(
        ~(gradient.abs().amax(-1).gt(0) & padding).any(),
        "Under cp with eager attention, nothing may be predicted from padding. Give the token after it the label -100.",
    )
