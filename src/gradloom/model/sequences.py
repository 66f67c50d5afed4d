"""Telling the layers that mix tokens outside of attention where the running call's documents are.

Attention learns that from its mask. Layers with a state get no such argument in every model, so they ask `current()`.
That is set for the decoder's call, and again wherever a checkpoint recomputes a part of it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.attention.documents import Documents
from gradloom.attention.function import LOCAL, Route
from gradloom.core import torch_compat
from gradloom.core.errors import UsageError

BOUNDS_ARGUMENTS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
"""The arguments through which transformers' own GPU kernels learn of documents."""


@dataclass(frozen=True, kw_only=True)
class SequenceLayers:
    """The classes of a decoder's layers that must know its documents, apart from plain attention."""

    recurrent: frozenset[type] = frozenset()
    """They mix tokens only in functions that `recurrences` takes over, and so can be sharded by heads."""
    per_document: frozenset[type] = frozenset()
    """They mix tokens in some other way, and run on each document by itself."""
    indexers: frozenset[type] = frozenset()
    """They select the keys of sparse attention."""
    scaled_by_index: frozenset[type] = frozenset()
    """They are attentions that scale each query by its index in the sequence."""
    homes: frozenset[str] = frozenset()
    """The Python modules in which the decoder's classes are defined."""

    def __bool__(self) -> bool:
        return bool(self.recurrent or self.per_document or self.need_our_attention)

    @property
    def need_our_attention(self) -> bool:
        """Whether a dense mask is not enough to keep documents apart."""
        return bool(self.indexers or self.scaled_by_index)


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """One call of a decoder."""

    decoder: nn.Module
    layers: SequenceLayers
    documents: Documents | None
    """None leaves the layers to themselves, as in a call with a cache."""
    route: Route
    mode: int
    """What computes the recurrences, in the terms of `recurrent.function`."""
    selects_keys: bool
    """Whether sparse attention runs through ours."""

    def real_tokens(self) -> Tensor | None:
        """Return the padding mask of this rank's tokens, or None if nothing is masked."""
        documents = self.documents
        if documents is None or documents.real is None:
            return None
        return self.route.own_tokens(documents.by_token(documents.real))


_thread = threading.local()  # The compiler can read this, but not a ContextVar.


def current() -> Sequences | None:
    return getattr(_thread, "sequences", None)


def current_in_layer() -> Sequences | None:
    """Return `current()` for a layer that backward may recompute.

    Under a checkpoint that doesn't make the call current again, the recomputation would find none. So there the
    forward gets none either, or raises if it needs one.
    """
    call = current()
    if call is None or torch.compiler.is_compiling() or not _thread.has_backward:
        return call
    if _running_checkpoint() in (None, _thread.checkpoint):
        return call
    documents = call.documents
    if documents is not None and (documents.distances is not None or call.route is not LOCAL or call.selects_keys):
        raise UsageError(
            f"Layers of {type(call.decoder).__name__} run under a checkpoint that gradloom doesn't know, so their "
            "recomputation couldn't be told of the documents. Use recompute=True, transformers' own checkpointing, or "
            "torch's checkpoint_wrapper."
        )
    return None


def _running_checkpoint() -> object:
    """Return a value that changes on entering an activation checkpoint, or None outside of any."""
    if torch_compat.in_function_forward():
        return "reentrant"
    hooks = torch_compat.saved_tensor_hooks()
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


@contextmanager
def as_current(sequences: Sequences | None) -> Iterator[None]:
    """Whoever checkpoints layers enters this inside the checkpoint, in both of its runs."""
    before = current(), getattr(_thread, "checkpoint", None), getattr(_thread, "has_backward", False)
    _thread.sequences = sequences
    if sequences is not None and not torch.compiler.is_compiling():
        _thread.checkpoint = _running_checkpoint()
        _thread.has_backward = torch.is_grad_enabled()
    try:
        yield
    finally:
        _thread.sequences, _thread.checkpoint, _thread.has_backward = before


def without_documents(sequences: Sequences) -> Any:
    """Return a context in which layers compute as they do in plain PyTorch."""
    return as_current(replace(sequences, documents=None))


def in_context(context: Callable[[], Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with context():
        return function(*args, **kwargs)
