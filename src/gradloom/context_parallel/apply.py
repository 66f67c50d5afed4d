"""Running a decoder on this rank's tokens. Its callers still give it whole rows, and get whole rows back."""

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
from gradloom.core.seeds import derive_seed
from gradloom.core.trees import map_tensors
from gradloom.model.families import OTHER_STATES
from gradloom.model.layers import dropout_rates
from gradloom.model.mixing import behaviour_of
from gradloom.model.patches import Patches, around

_GRAPH_BLOCKER = "the model has dropout under context parallelism, which reseeds the generator from the host"


class NoCacheUnderCp:
    """In place of the cache that a call would have made by default. With None, the next call would lose its context."""


class ContextParallel(AxisRuntime):
    """A model's context parallelism, as `engine.context_parallel`. Making one is collective."""

    def __init__(self, decoder: Any, mesh: Mesh, patches: Patches) -> None:
        self.group, self._mesh, self._decoder = mesh.group(CP), mesh, decoder
        self._route, self._errors = AcrossRanks(self.group), DeviceErrorFlags(mesh.device)
        self._same_data = SameData(mesh, CP, self._errors)
        self._scores = "labels" in inspect.signature(type(decoder).forward).parameters
        self._documents: Documents | None = None
        self._kept: Share | None = None
        self._running: Share | None = None
        self._latest: Share | None = None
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
        return _GRAPH_BLOCKER if self._has_dropout() else None

    def check_same(self, name: str, value: Any) -> None:
        """Raise unless all context-parallel ranks hold the same tensors in `value`. Collective."""
        self._same_data.check(name, value, None)

    # For a loss

    @contextmanager
    def told(self, documents: Documents | None, kept: Share | None) -> Iterator[None]:
        """Around a call whose `documents` are known. With `kept`, the last hidden states stay as this rank's share."""
        before, self._documents, self._kept = (self._documents, self._kept), documents, kept
        try:
            yield
        finally:
            self._documents, self._kept = before

    def own_tokens(self, real: Tensor | None) -> Tensor | None:
        """Which of the running module's tokens are `real`, a mask of whole rows or None for all."""
        if (share := self._share()) is None:
            return real
        whole = share.rows, share.length
        if real is None or real.shape != whole:
            real = torch.ones(whole, dtype=torch.bool, device=self._mesh.device)
        return chunks.own(real, self.group.size, self.group.rank)

    def _share(self) -> Share | None:
        kept = self._kept if self._kept is not None and self._kept.group else None
        return self._running or kept or (self._latest if torch_compat.graph_task_id() != -1 else None)

    def locate(self, shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, int, list[Run]] | bool:
        """For an activation of the running module: the dimension of its tokens, the whole size of that, and which
        this rank has. Else whether it is whole."""
        if (share := self._share()) is None or not shape:
            return True
        size, length = self.group.size, share.length
        local, runs = 2 * chunks.chunk_length(length, size), chunks.runs(length, size, self.group.rank)
        if dims := [dim for dim in (1, 2) if len(shape) > dim + 1 and shape[dim] == local]:
            return max(dims, key=stride.__getitem__), length, runs
        if len(shape) > 1 and shape[0] == share.rows * local:
            rows = range(share.rows)
            return 0, share.rows * length, [Run(r * local + a, r * length + b, n) for r in rows for a, b, n in runs]
        return False

    # The decoder's call

    def _forward(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        decoder = self._decoder
        given = interface.named_arguments(decoder, args, kwargs)
        tokens = interface.tokens_given(given)
        if any(isinstance(value, NoCacheUnderCp) for value in given.values()):
            raise UsageError("Under cp, a call makes a key-value cache only if it is given use_cache=True. Pass that.")
        if tokens is None or interface.has_cache(given) or (given.get("use_cache") and not _checkpoints(decoder)):
            if torch.is_grad_enabled() and tokens is not None:
                warnings.warn("A call with a key-value cache isn't cut by cp: each rank runs it whole.", stacklevel=1)
            return inner(*args, **kwargs)
        self._check(given)
        caches = (
            given.get("use_cache") is None and getattr(decoder.config, "use_cache", False) and not _checkpoints(decoder)
        )
        documents, (rows, length) = self._documents or self._read_documents(given, tokens, caches), tokens.shape[:2]
        positions = given.pop("position_ids", None)
        if positions is None:
            if documents.real is not None and behaviour_of(decoder).counts_real_tokens:
                raise UsageError(f"{type(decoder).__name__} counts positions from its padding. Pass position_ids.")
            positions = torch.arange(length, device=tokens.device)[None]
        share = self._latest = self._kept or Share()
        share.begin(self.group, rows, length, self._own_random)
        given.pop("attention_mask", None)
        local = map_tensors(given, lambda x: share.own(x) if x.shape[:2] == (rows, length) else x)
        local["position_ids"] = share.own(positions.flatten(0, -2)).unflatten(0, positions.shape[:-1])
        documents = documents.lengthened(self.group.size * local["position_ids"].shape[-1])
        local |= {
            "attention_mask": interface.no_padding(documents.ids.chunk(self.group.size, 1)[0]),
            "use_cache": False,
        }
        self._running, self._last_position = share, positions.max()
        try:
            with (
                interface.masks_from(decoder, interface.document_masks(decoder, documents, self._route)),
                share.random(),
            ):
                output = inner(**local)
        finally:
            self._running = self._last_position = None
        if documents.real is not None and output[0].requires_grad and not behaviour_of(decoder).same_at_padding:
            output[0].register_hook(
                partial(_check_unscored, ~chunks.own(documents.real, self.group.size, self.group.rank))
            )
        return self._gathered(output, share, caches)

    def _check(self, given: Mapping[str, Any]) -> None:
        mask, config = given.get("attention_mask"), self._decoder.config
        prepared = mask is not None and getattr(mask, "ndim", 0) != 2
        refused = {
            "a prepared attention mask, as some models make unless they are called through causal_lm_loss": prepared,
            "the states of an encoder or a vision tower": any(given.get(name) is not None for name in OTHER_STATES),
            "output_attentions": given.get("output_attentions", config.output_attentions),
            "labels": given.get("labels") is not None and self._scores,
            "a changed attn_implementation": interface.implementation_of(config) not in interface.IMPLEMENTATIONS,
        }
        if what := next((what for what, found in refused.items() if found), None):
            raise UsageError(f"{type(self._decoder).__name__} was given {what}. That needs whole rows. Use cp=1.")
        check_unchanged(self._decoder)
        self.check_same("input", given)

    def _read_documents(self, given: Mapping[str, Any], tokens: Tensor, caches: bool) -> Documents:
        """By transformers' rule, for a call that isn't our loss's."""
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if mask is not None:
            return Documents.of_rows(tokens, None if not self._mesh.capturing and mask.all() else mask != 0)
        if positions is None or caches:
            return Documents.of_rows(tokens)
        # Three rows of positions are an image's time, height and width. A fourth, before them, is the text's.
        if not (len(positions) == 4 if positions.ndim == 3 else behaviour_of(self._decoder).finds_documents):
            return Documents.of_rows(tokens)
        positions = (positions[0] if positions.ndim == 3 else positions).expand(tokens.shape[:2])
        return Documents.packed(positions.diff(prepend=positions[:, :1]) != 1)

    def _gathered(self, output: Any, share: Share, caches: bool) -> Any:
        local = 2 * chunks.chunk_length(share.length, self.group.size)

        def whole(part: Tensor) -> Tensor:
            if part.shape[:2] == (share.rows, local) and part.ndim > 2:
                return share.gather(part)
            if part.ndim > 1 and len(part) == share.rows * local:  # As a router's logits are.
                return share.gather(part.unflatten(0, (share.rows, local))).flatten(0, 1)
            raise GradloomError(
                f"{type(self._decoder).__name__} returns a tensor of shape {tuple(part.shape)}, which is not one "
                "vector for each token, so cp can't put it together. Turn that output off, or use cp=1."
            )

        first, *others = output.items() if isinstance(output, Mapping) else enumerate(output)
        values: dict[Any, Any] = dict([first])
        values |= {key: map_tensors(value, whole) for key, value in (others if self._kept else (first, *others))}
        if caches and is_dataclass(output):
            values |= {field.name: NoCacheUnderCp() for field in fields(output) if field.name in interface.CACHES}
        return type(output)(**values) if isinstance(output, Mapping) else tuple(values.values())

    def _rotary(self, inner: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Some rotary embeddings scale with the largest position that they are given, which another rank may have."""
        if self._last_position is None:
            return inner(x, position_ids, *args, **kwargs)
        longer = torch.cat([position_ids, self._last_position.expand(*position_ids.shape[:-1], 1)], dim=-1)
        return map_tensors(inner(x, longer, *args, **kwargs), lambda table: table[..., :-1, :].contiguous())

    def _has_dropout(self) -> bool:
        return any(module.training for module, _ in dropout_rates(self._decoder, ("drop", "jitter")))

    @contextmanager
    def _own_random(self) -> Iterator[None]:
        """The ranks may be seeded alike, and their tokens must not share masks. Their generators stay in step."""
        if not self._has_dropout():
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


def _checkpoints(decoder: Any) -> bool:
    """transformers then makes no cache."""
    return bool(decoder.training and decoder.is_gradient_checkpointing)


def _check_unscored(padding: Tensor, gradient: Tensor) -> None:
    torch_compat.assert_on_device(
        ~(gradient.abs().amax(-1).gt(0) & padding).any(),
        "Under cp with eager attention, nothing may be predicted from padding. Give the token after it the label -100.",
    )
