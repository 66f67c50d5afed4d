"""Choosing the attention masks, and so the attention kernel, for a loss's call of the model.

transformers builds a dense mask for any padded, packed or windowed batch, synchronizes to decide on that, and ignores
packed documents once there is an `attention_mask`. So a decoder that is known to allow it gets gradloom's attention
instead, which needs no dense mask. A plain causal batch gets no mask at all, unless gradloom's attention would pick a
better kernel than torch.

A packed batch is refused whenever its documents could affect each other.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention import cudnn, flash, interface
from gradloom.attention.documents import Documents, document_starts, restarts
from gradloom.context_parallel.apply import ContextParallel
from gradloom.context_parallel.ends import Share
from gradloom.core import transformers_compat
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.trees import tensors_in
from gradloom.engine.engine import Engine
from gradloom.loss.batch import Tokens
from gradloom.loss.images import ImageMasks, read_masks, unknown_input
from gradloom.loss.parts import is_traced, is_watched, lineage_of
from gradloom.loss.skipped import what_to_skip
from gradloom.model.direct_calls import why_not_packed
from gradloom.model.families import MAKES_DEFAULT_POSITIONS, family_class
from gradloom.model.layers import find_decoder, output_head
from gradloom.model.mixing import behaviour_of, changed_attention
from gradloom.model.patches import foreign_forward, foreign_hooks, ours
from gradloom.model.rope import rope_switches
from gradloom.model.running import running
from gradloom.model.sequences import BOUNDS_ARGUMENTS
from gradloom.model.tokenwise import first_change, has_own_bounds
from gradloom.skipping.apply import Skipping

_TEXT_KEYS = {"attention_mask", "position_ids", "output_router_logits", "output_hidden_states", "output_attentions"}


def can_keep_output_sharded(model: nn.Module, lm: nn.Module) -> bool:
    """Return whether only the head reads the decoder's output, so that under `cp` that output can stay sharded."""
    head = output_head(lm)
    engine = Engine.of(model)
    if engine is None or engine.context_parallel is None:
        return True
    if head is None or not family_class(lm) or foreign_forward(lm) or first_change(head):
        return False
    return not (is_watched(model, head) or is_watched(model, find_decoder(lm)))


@contextmanager
def attending(
    model: nn.Module, lm: nn.Module, tokens: Tokens, kept: Share | None = None, dense: bool = False, skip: bool = True
) -> Iterator[None]:
    """For one call of the model, keep attention inside each packed document, or raise if that isn't possible.

    Under `cp`, passing `kept` leaves the decoder's output sharded, and records this rank's shard in it. `dense` asks
    for the model's own attention, and `skip=False` for blocks that get the batch in its own shape.
    """
    mask = tokens.inputs.get("attention_mask")
    engine = Engine.of(model)
    with ExitStack() as stack:
        if context_parallel := engine and engine.context_parallel:
            stack.enter_context(context_parallel.told(None, kept))
        if skipping := engine and engine.skipping:
            stack.enter_context(skipping.told(None))
        if mask is None or mask.ndim == 2:  # A 4-d mask is the caller's own, and is left alone.
            call = _MaskSetup(
                lm,
                find_decoder(lm),
                tokens,
                stack,
                context_parallel=context_parallel or None,
                skipping=skipping if skipping and skip and not dense else None,
                kept=kept,
                dense=dense,
                fast=engine.fast if engine else FastPaths(),
            )
            call.prepare(model)
        yield


def _head_widths(decoder: nn.Module) -> set[int]:
    """Return the head sizes of the decoder's attention layers, or 64 if none declares one."""
    widths = {vars(module).get("head_dim") for module in decoder.modules()}
    return {width for width in widths if isinstance(width, int)} or {64}


class _MaskSetup:
    """Sets up the decoder's masks for one call of the model. `stack` undoes every change after the call."""

    def __init__(
        self,
        lm: Any,
        decoder: Any,
        tokens: Tokens,
        stack: ExitStack,
        *,
        context_parallel: ContextParallel | None,
        skipping: Skipping | None,
        kept: Share | None,
        dense: bool,
        fast: FastPaths,
    ) -> None:
        self.fast = fast
        self.lm = lm
        self.decoder = decoder
        self.tokens = tokens
        self.stack = stack
        self.context_parallel = context_parallel
        self.skipping = skipping
        self.kept = kept
        self.dense = dense
        self.behaviour = behaviour_of(decoder)
        self.padding = tokens.inputs.get("attention_mask")
        self.positions = tokens.inputs.get("position_ids")
        self.until_decoder = stack.enter_context(ExitStack())
        """The changes that are undone as soon as the decoder is called."""
        self.skips_outer_masks = False
        self.defers_outer_masks = False
        self.images = ImageMasks({}, None)

    def prepare(self, model: nn.Module) -> None:
        """Refuse packed documents that the model can't keep apart, and hook the decoder's call."""
        decoder = self.decoder
        traced = decoder is not None and is_traced(model, decoder)
        if reason := "it is compiled whole, not block by block" if traced else self.behaviour.unpacked:
            if traced or not self._separates_by_itself():
                self._refuse_packing(reason)
            self.positions = None
        self._check_documents_are_independent()
        if traced or (self.behaviour.why_own_attention and self.behaviour.unpacked):
            return
        # A multimodal model may build dense masks for its decoder. For plain text, stop it and let the decoder ask.
        self.skips_outer_masks = decoder.config is not self.lm.config and self.tokens.inputs.keys() <= _TEXT_KEYS
        if self.skips_outer_masks:
            self.until_decoder.enter_context(interface.without_masks(decoder.config))
        # With images, it is stopped too, but what it asks for is kept.
        self.defers_outer_masks = self.tokens.image_arguments is not None and not self.behaviour.why_own_attention
        if self.defers_outer_masks:
            self.until_decoder.enter_context(interface.deferring_masks(decoder.config))
        self.stack.enter_context(decoder.register_forward_pre_hook(ours(self._before), with_kwargs=True))

    def _check_documents_are_independent(self) -> None:
        """Refuse packing in the cases that a probe of the model on a few text tokens can't show."""
        positions = self.tokens.inputs.get("position_ids")
        if positions is None or self.decoder is None:
            return
        others = (value for key, value in self.tokens.inputs.items() if key not in _TEXT_KEYS)
        if self.tokens.image_arguments is not None:
            if self.behaviour.why_own_attention or self.positions is None:
                self._refuse_packing("the batch has images, and only its own attention can run")
        elif self.decoder.config is not self.lm.config and any(x.is_floating_point() for x in tensors_in(list(others))):
            self._refuse_packing("the batch has audio or video, or lacks keys that its processor gives with images")
        switches = rope_switches(self.decoder.config)
        if switches and int(positions.max()) >= switches[0]:
            self._refuse_packing(
                f"one document is longer than {switches[0]:,} tokens, which changes RoPE's frequencies for all of them"
            )

    def _separates_by_itself(self) -> bool:
        """Return whether transformers' own flash or flex attention keeps this batch's documents apart."""
        implementation = "" if self.decoder is None else interface.implementation_of(self.decoder.config)
        flash = "flash_attention" in implementation and len(self.tokens.input_ids) == 1
        if self.padding is not None or not (flash or implementation == "flex_attention"):
            return False
        return not behaviour_of(self.decoder, implementation="eager").unpacked

    def _before(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Check the decoder's inputs, and make its masks ours. This is its forward pre-hook."""
        self.until_decoder.close()
        if self.skipping is not None:  # In case the model has called its decoder before, on other inputs.
            self.stack.enter_context(self.skipping.told(None))
        arguments = interface.named_arguments(decoder, args, kwargs)
        ids = self.tokens.input_ids
        inputs = interface.tokens_given(arguments)
        mask = arguments.get("attention_mask")
        if self.skips_outer_masks and not isinstance(mask, Tensor):
            mask = self.padding
            arguments["attention_mask"] = mask
        if self.defers_outer_masks:
            self._take_images(arguments, inputs)
            mask = arguments.get("attention_mask")
        changed = inputs is None or inputs.shape[:2] != ids.shape or interface.has_cache(arguments)
        changed |= mask is not None and getattr(mask, "shape", None) != ids.shape
        if self.positions is not None and not self.behaviour.reads_positions:
            arguments["position_ids"] = self.positions  # A model without attention may not pass them on.
        if changed or (self.positions is not None and arguments.get("position_ids") is None):
            self._refuse_packing("it, or a wrapper such as prompt tuning, changes its decoder's masks or inputs")
            return (), arguments
        documents = self._documents(mask)
        self._tell_skipping(arguments, mask, documents)
        if ids.is_cuda and not (self.fast.head_dims or self.dense or self.behaviour.why_own_attention):
            self.fast.head_dims.update(_head_widths(decoder))
        if self.behaviour.layers and self.positions is None and has_own_bounds(decoder, arguments):
            return (), arguments
        if self.context_parallel is not None:
            self.stack.enter_context(self.context_parallel.told(documents, self.kept))
            return (), arguments
        arguments["attention_mask"] = interface.no_padding(ids) if mask is None else mask
        dense = self._needs_dense_masks(documents, arguments)
        if layers := self.behaviour.layers:
            dense = self._is_dense_with_state(documents, arguments, dense)
            self.stack.enter_context(running(decoder, layers, documents, fast=self.fast, own_attention=dense))
        self.stack.enter_context(interface.masks_from(decoder, self._mask_maker(documents, dense)))
        return (), arguments

    def _take_images(self, arguments: dict[str, Any], inputs: Tensor | None) -> None:
        """Replace the model's deferred masks with the batch's padding, or with dense ones if ours can't stand in."""
        masks = arguments.get("attention_mask")
        given = self.tokens.inputs | (self.tokens.image_arguments or {})
        if name := unknown_input(self.decoder, arguments):
            self._refuse_packing(f"its decoder reads the images through {name}")
        positions = arguments.get("position_ids")
        if self.positions is not None and positions is not None and positions is not given["position_ids"]:
            self._refuse_packing("it works out the images' positions for a full sequence")
        images = None
        is_own_padding = isinstance(masks, Tensor) and masks is not given["attention_mask"]
        if not is_own_padding and inputs is not None and inputs.shape[:2] == self.tokens.input_ids.shape:
            images = read_masks(masks, self._documents(self.padding), self.padding)
        if images is None or interface.has_cache(arguments):
            arguments["attention_mask"] = interface.built(masks)
            return
        self.images = images
        arguments["attention_mask"] = self.padding
        if family_class(self.decoder):  # Some models pass on their processor's keys, which would rule out skipping.
            named = inspect.signature(type(self.decoder).forward).parameters
            for key in self.tokens.inputs.keys() - _TEXT_KEYS - named.keys() - set(BOUNDS_ARGUMENTS):
                if isinstance(arguments.get(key), Tensor):
                    del arguments[key]

    def _tell_skipping(self, arguments: dict[str, Any], mask: Tensor | None, documents: Documents) -> None:
        """Let the decoder skip tokens, if it gets the very tensors that the host has read."""
        ids = arguments.get("input_ids")
        if self.skipping is None or mask is not self.padding:
            return
        # A multimodal model embeds plain text itself, with the decoder's table.
        embeds_text = self.skips_outer_masks and family_class(self.lm) and not foreign_forward(self.lm)
        knows_embeddings = ids is self.tokens.input_ids or (
            ids is None and embeds_text and not any(map(foreign_hooks, lineage_of(self.lm, self.decoder)))
        )
        if (knows_embeddings or self.defers_outer_masks) and family_class(self.lm) in MAKES_DEFAULT_POSITIONS:
            arguments["position_ids"] = self.tokens.inputs.get("position_ids")
        positions = (self.tokens.image_arguments or {}).get("position_ids", self.positions)
        if arguments.get("position_ids") is positions:
            skipped = what_to_skip(self.decoder, self.tokens, bool(knows_embeddings) and not self.defers_outer_masks)
            self.stack.enter_context(self.skipping.told(skipped, documents))

    def _drops_out_in_images(self) -> bool:
        """Return whether attention has dropout and looks ahead in images, which gradloom's can't do together."""
        rate = getattr(self.decoder.config, "attention_dropout", 0)
        return bool(self.images.requests and self.decoder.training and rate)

    def _documents(self, mask: Tensor | None) -> Documents:
        """Describe the batch's documents, masking only the padding that could change a scored token."""
        ids = self.tokens.input_ids
        facts = self.tokens.facts
        real = None
        left_padded = facts.left_padded and mask is self.padding
        if mask is not None and not (facts.mask_is_causal and mask is self.padding):
            real = (mask != 0).cumsum(1) > 0 if left_padded else mask != 0
        if self.positions is None:
            documents = Documents.one_per_sequence(ids, real)
        else:
            starts = document_starts(self.positions, self.padding, ids.shape, jumps=self.behaviour.finds_documents)
            documents = Documents.packed(starts, facts.bounds, real)
            if self.behaviour.layers:
                documents = self._for_layers_with_state(documents, starts)
        if self.images.requests:
            documents = replace(
                documents, sees_next=self.images.sees_next, image_windows=frozenset(self.images.requests)
            )
        return documents.knowing(left_padded=left_padded, flash4=self.fast.attention_kernel)

    def _for_layers_with_state(self, documents: Documents, starts: Tensor) -> Documents:
        """Add the documents' distances, if the host has a copy of the batch."""
        if (host := self.tokens.host) is not None:
            on_host = host.inputs["position_ids"], host.inputs.get("attention_mask"), starts.shape
            starts = document_starts(*on_host, jumps=self.behaviour.finds_documents)
        # A document after left padding doesn't count as packed, but some layers must know where it starts. No CUDA
        # graph has such a batch.
        counts_from_start = self.behaviour.layers.indexers or self.behaviour.needs_left_padding
        is_captured = starts.is_cuda and torch.cuda.is_current_stream_capturing()
        if counts_from_start and documents.real is not None and not is_captured and starts[:, 1:].any():
            documents = documents.knowing(packed=True)
        return documents if host is None else documents.with_distances(starts)

    def _needs_dense_masks(self, documents: Documents, arguments: dict[str, Any]) -> bool:
        """Return whether the call must run the model's own attention."""
        decoder = self.decoder
        padded = documents.real is not None
        if self.dense or self.behaviour.why_own_attention or (padded and not self.behaviour.same_at_padding):
            return True
        if arguments.get("output_attentions", decoder.config.output_attentions) or self._drops_out_in_images():
            return True
        # Eager attention is the user's choice, if the model has another.
        eager = interface.implementation_of(decoder.config) == "eager"
        return eager and self.positions is None and transformers_compat.supports_sdpa(decoder)

    def _is_dense_with_state(self, documents: Documents, arguments: dict[str, Any], dense: bool) -> bool:
        """Decide the same for a decoder with `SequenceLayers`, of which some can't be packed by a dense mask."""
        decoder = self.decoder
        changed = changed_attention(decoder, self.behaviour.classes, weights=False)
        if not documents.known.packed:
            return dense or bool(changed)
        wants_weights = arguments.get("output_attentions", decoder.config.output_attentions)
        if reason := why_not_packed(decoder, changed, bool(wants_weights)):
            self._refuse_packing(reason)
        return dense and not self.behaviour.layers.need_our_attention

    def _mask_maker(self, documents: Documents, dense: bool) -> interface.MaskMaker:
        """Return the function that answers each request for a mask: with none, a `DocumentMask` or a dense one."""
        decoder = self.decoder
        packed = self.positions is not None
        padded = documents.real is not None
        eager = interface.implementation_of(decoder.config) == "eager"
        document_mask = interface.document_masks(decoder, documents)

        def make(request: dict[str, Any]) -> Any:
            window = interface.window_of(request)
            if self.behaviour.layers.need_our_attention and documents.known.packed:
                return document_mask(request)
            if interface.chunk_of(request) and not (dense or changed_attention(decoder, self.behaviour.classes, eager)):
                return document_mask(request)
            if window is None:
                self._refuse_packing("its mask isn't causal")
                return interface.own_mask(request)
            if self.behaviour.why_own_attention and not packed and self.padding is not None:
                return interface.own_mask(request)  # Only the probe shows that padding on the right is harmless.
            needs_mask = (
                eager or packed or padded or window in self.images.requests or 0 < window < documents.ids.shape[1]
            )
            if not needs_mask and request.get("allow_is_causal_skip", True):
                ours_is_better = not dense and self._beats_sdpa(request["dtype"])
                if ours_is_better and not changed_attention(decoder, self.behaviour.classes, weights=False):
                    return document_mask(request)
                return None
            if changed := not dense and changed_attention(decoder, self.behaviour.classes, weights=eager):
                warnings.warn(f"{changed} was changed or has a hook, so attention gets a dense mask.", stacklevel=1)
            if dense or changed:
                return interface.own_mask(self.images.requests.get(window, request), documents)
            return document_mask(request)

        return make

    def _beats_sdpa(self, dtype: torch.dtype) -> bool:
        """Return whether gradloom's attention is the faster for a plain causal batch.

        torch's SDPA costs the host less, but it has no FlashAttention 4, and it builds a cuDNN plan for every new
        length.
        """
        device = self.tokens.input_ids.device
        length = self.tokens.input_ids.shape[1]
        if device.type == "cuda" and torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")
        if not flash.has_kernels(device, dtype):
            return False
        return self.fast.attention_kernel or (not cudnn.is_common_length(length) and cudnn.is_preferred(device, dtype))

    def _refuse_packing(self, reason: str) -> None:
        """Raise if the batch really packs several documents in a sequence. With `position_ids`, this synchronizes."""
        positions = self.tokens.inputs.get("position_ids")
        mask = self.padding
        if positions is None:
            return
        real = torch.ones_like(self.tokens.input_ids, dtype=torch.bool) if mask is None else mask != 0
        if (restarts(positions, mask, real.shape) & real & (real.cumsum(dim=1) > 1)).any():
            raise UsageError(
                "position_ids restart within a sequence, so its documents must not see each other, but "
                f"{type(self.lm).__name__} can't keep them apart: {reason}. Put one document in each sequence, or "
                "leave position_ids out to let documents see those before them."
            )
