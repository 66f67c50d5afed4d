"""What a loss's call of the model attends to.

transformers builds a dense mask for any padded, packed or windowed batch, reads the device to decide on that, and
ignores packed documents once there is an `attention_mask`. The decoders that `attention/probe.py` finds fit get our
attention instead. A plain causal batch gets it only where it chooses a better kernel than torch, and else no mask.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention import cudnn, flash, interface
from gradloom.attention.documents import Documents, document_starts, restarts
from gradloom.context_parallel.apply import ContextParallel
from gradloom.context_parallel.checks import first_change
from gradloom.context_parallel.ends import Share
from gradloom.core.errors import UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.trees import map_tensors, tensors_in
from gradloom.engine.engine import Engine
from gradloom.loss.batch import Tokens
from gradloom.loss.parts import is_traced, is_watched
from gradloom.model.families import family_class
from gradloom.model.layers import find_decoder, output_head
from gradloom.model.mixing import behaviour_of, bounds_arguments, changed_attention
from gradloom.model.patches import foreign_forward, ours
from gradloom.model.rope import rope_switches

_TEXT = {"attention_mask", "position_ids", "output_router_logits", "output_hidden_states", "output_attentions"}


def can_score_shares(model: nn.Module, lm: nn.Module) -> bool:
    """Whether nothing but the head will look at the decoder's output, so that under `cp` it needn't be whole."""
    head, decoder, engine = output_head(lm), find_decoder(lm), Engine.of(model)
    if engine is None or engine.context_parallel is None:
        return True
    if head is None or not family_class(lm) or foreign_forward(lm) or first_change(head):
        return False
    return not (is_watched(model, head) or is_watched(model, decoder))


@contextmanager
def attending(
    model: nn.Module, lm: nn.Module, tokens: Tokens, kept: Share | None = None, dense: bool = False
) -> Iterator[None]:
    """For one call of the model, keep attention inside each packed document, or raise if that isn't possible.

    Under `cp`, the decoder's output is `kept` as this rank's share. `dense` asks for the model's own attention.
    """
    decoder, given, engine = find_decoder(lm), tokens.inputs.get("attention_mask"), Engine.of(model)
    with ExitStack() as stack:
        if cut := engine and engine.context_parallel:
            stack.enter_context(cut.told(None, kept))
        if given is None or given.ndim == 2:  # One of four dimensions is the caller's own.
            call = _Call(lm, decoder, tokens, stack, cut or None, kept, dense, engine.fast if engine else FastPaths())
            call.prepare(model)
        yield


def _head_widths(decoder: nn.Module) -> set[int]:
    """As its attention layers give them. 64 stands in if none does."""
    widths = {vars(module).get("head_dim") for module in decoder.modules()}
    return {width for width in widths if isinstance(width, int)} or {64}


class _Call:
    def __init__(
        self,
        lm: Any,
        decoder: Any,
        tokens: Tokens,
        stack: ExitStack,
        cut: ContextParallel | None,
        kept: Share | None,
        dense: bool,
        fast: FastPaths,
    ) -> None:
        self.fast = fast
        self.lm, self.decoder, self.tokens, self.stack, self.cut, self.kept = lm, decoder, tokens, stack, cut, kept
        self.dense, self.behaviour = dense, behaviour_of(decoder, tokens.input_ids.device)
        self.padding, self.positions = tokens.inputs.get("attention_mask"), tokens.inputs.get("position_ids")
        self.outside = stack.enter_context(ExitStack())
        """What holds only until the decoder is reached."""
        self.remasks = False

    def prepare(self, model: nn.Module) -> None:
        decoder = self.decoder
        traced = decoder is not None and is_traced(model, decoder)
        if reason := "it is compiled whole, not block by block" if traced else self.behaviour.unpacked:
            if traced or not self._separates_by_itself():
                self._refuse_packing(reason)
            self.positions = None
        self._check_documents_are_independent()
        if traced or (self.behaviour.unserved and self.behaviour.unpacked):
            return
        # A model of images and text may build its decoder's masks for it.
        self.remasks = decoder.config is not self.lm.config and self.tokens.inputs.keys() <= _TEXT
        if self.remasks:
            self.outside.enter_context(interface.without_masks(decoder.config))
        self.stack.enter_context(decoder.register_forward_pre_hook(ours(self._before), with_kwargs=True))

    def _check_documents_are_independent(self) -> None:
        """For what the probe's few tokens of text can't show."""
        positions = self.tokens.inputs.get("position_ids")
        if positions is None or self.decoder is None:
            return
        others = (value for key, value in self.tokens.inputs.items() if key not in _TEXT)
        if self.decoder.config is not self.lm.config and any(x.is_floating_point() for x in tensors_in(list(others))):
            self._refuse_packing("the batch has images or audio, whose positions it works out for a whole row")
        switches = rope_switches(self.decoder.config)
        if switches and int(positions.max()) >= switches[0]:
            self._refuse_packing(
                f"one document is longer than {switches[0]:,} tokens, which changes RoPE's frequencies for all of them"
            )

    def _separates_by_itself(self) -> bool:
        """transformers does for flash and flex attention, but only under these conditions."""
        implementation = "" if self.decoder is None else interface.implementation_of(self.decoder.config)
        flash = "flash_attention" in implementation and len(self.tokens.input_ids) == 1
        if self.padding is not None or not (flash or implementation == "flex_attention"):
            return False
        return not behaviour_of(self.decoder, implementation="eager").unpacked

    def _before(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.outside.close()
        given, ids = interface.named_arguments(decoder, args, kwargs), self.tokens.input_ids
        inputs, mask = interface.tokens_given(given), given.get("attention_mask")
        if self.remasks and not isinstance(mask, Tensor):
            mask = given["attention_mask"] = self.padding
        changed = inputs is None or inputs.shape[:2] != ids.shape or interface.has_cache(given)
        changed |= mask is not None and getattr(mask, "shape", None) != ids.shape
        if changed or (self.positions is not None and given.get("position_ids") is None):
            self._refuse_packing("images, or a wrapper such as prompt tuning, change its decoder's inputs")
            return (), given
        documents = self._documents(mask)
        if ids.is_cuda and not (self.fast.attention_widths or self.dense or self.behaviour.unserved):
            self.fast.attention_widths.update(_head_widths(decoder))
        if self.cut is not None:
            self.stack.enter_context(self.cut.told(documents, self.kept))
            return (), given
        given["attention_mask"] = interface.no_padding(ids) if mask is None else mask
        if self.positions is not None and self.behaviour.takes_bounds:
            given, documents = self._in_one_row(given, documents)
        self.stack.enter_context(interface.masks_from(decoder, self._maker(documents, given)))
        return (), given

    def _documents(self, mask: Tensor | None) -> Documents:
        ids, facts, real = self.tokens.input_ids, self.tokens.facts, None
        left_padded = facts.left_padded and mask is self.padding
        if mask is not None and not (facts.mask_is_causal and mask is self.padding):
            real = (mask != 0).cumsum(1) > 0 if left_padded else mask != 0
        if self.positions is None:
            documents = Documents.of_rows(ids, real)
        else:
            starts = document_starts(self.positions, self.padding, ids.shape, jumps=self.behaviour.finds_documents)
            documents = Documents.packed(starts, facts.bounds, real)
        return documents.knowing(left_padded=left_padded, flash4=self.fast.attention_kernel)

    def _maker(self, documents: Documents, given: dict[str, Any]) -> interface.MaskMaker:
        decoder, packed, padded = self.decoder, self.positions is not None, documents.real is not None
        eager = interface.implementation_of(decoder.config) == "eager"
        dense = self.dense or self.behaviour.unserved or (padded and not self.behaviour.same_at_padding)
        dense = dense or given.get("output_attentions", decoder.config.output_attentions)
        dense = dense or (eager and not packed and decoder._supports_sdpa)  # The user's choice, where there is another.
        linear = interface.document_masks(decoder, documents)

        def make(request: dict[str, Any]) -> Any:
            window = interface.window_of(request)
            if window is None:
                self._refuse_packing("its mask isn't causal, as with images")
                return interface.own_mask(request)
            if self.behaviour.unserved and not packed and self.padding is not None:
                return interface.own_mask(request)  # Only the probe shows that padding on the right is harmless.
            needed = eager or packed or padded or 0 < window < documents.ids.shape[1]
            if not needed and request.get("allow_is_causal_skip", True):
                ours_is_better = not dense and self._beats_sdpa(request["dtype"])
                if ours_is_better and not changed_attention(decoder, self.behaviour.classes, weights=False):
                    return linear(request)
                return None
            if changed := not dense and changed_attention(decoder, self.behaviour.classes, weights=eager):
                warnings.warn(f"{changed} was changed or has a hook, so attention gets a dense mask.", stacklevel=1)
            return interface.own_mask(request, documents) if dense or changed else linear(request)

        return make

    def _beats_sdpa(self, dtype: torch.dtype) -> bool:
        """For a plain causal batch. torch's own attention costs the host less, but it has no FlashAttention 4, and it
        builds a cuDNN plan for every new length."""
        device, length = self.tokens.input_ids.device, self.tokens.input_ids.shape[1]
        if device.type == "cuda" and torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")
        if not flash.has_kernels(device, dtype):
            return False
        return self.fast.attention_kernel or (not cudnn.is_common_length(length) and cudnn.is_preferred(device, dtype))

    def _in_one_row(self, given: dict[str, Any], documents: Documents) -> tuple[dict[str, Any], Documents]:
        """The kernels that reset a layer's state take no other."""
        shape, row = self.tokens.input_ids.shape, (1, self.tokens.input_ids.numel())

        def reshaped(old: tuple[int, ...], new: tuple[int, ...], value: Any) -> Any:
            return map_tensors(value, lambda x: x.reshape(*new, *x.shape[2:]) if x.shape[:2] == old else x)

        if not documents.known.documents:
            raise UsageError("In a CUDA graph, this model's packed batches must come from the CPU.")
        after = ours(lambda _, args, output: reshaped(row, shape, output))
        self.stack.enter_context(self.decoder.register_forward_hook(after, prepend=True))
        given = reshaped(shape, row, given | {"position_ids": self.positions.expand(shape)})  # type: ignore[union-attr]
        documents = reshaped(shape, row, documents.knowing(packed=True, left_padded=False))
        return given | bounds_arguments(documents), documents

    def _refuse_packing(self, reason: str) -> None:
        """It reads the batch on the host, if that has `position_ids`."""
        positions, mask = self.tokens.inputs.get("position_ids"), self.padding
        if positions is None:
            return
        real = torch.ones_like(self.tokens.input_ids, dtype=torch.bool) if mask is None else mask != 0
        if (restarts(positions, mask, real.shape) & real & (real.cumsum(dim=1) > 1)).any():
            raise UsageError(
                "position_ids restart within a row, so its documents must not see each other, but "
                f"{type(self.lm).__name__} can't keep them apart: {reason}. Put one document in each row, or leave "
                "position_ids out to let documents see those before them."
            )
