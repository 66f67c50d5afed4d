"""Running a decoder so that all its layers keep a call's documents apart."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import MethodType
from typing import Any

from torch import Tensor, nn

from gradloom.attention.documents import Documents
from gradloom.attention.function import LOCAL, Route
from gradloom.attention.interface import no_padding
from gradloom.core.fast_paths import FastPaths
from gradloom.core.overrides import overridden
from gradloom.core.transformers_compat import CHECKPOINT_ATTRIBUTE
from gradloom.model import per_document
from gradloom.model.patches import Patches, has_own_forward
from gradloom.model.recurrences import take_over
from gradloom.model.sequences import SequenceLayers, Sequences, as_current, in_context
from gradloom.recurrent import fla
from gradloom.recurrent.function import KERNEL, OWN, PLAIN

_INNER = "_gradloom_inner_forward"
_CHECKPOINTS = (CHECKPOINT_ATTRIBUTE, "checkpoint_fn")
"""Where transformers' blocks, and torch's `checkpoint_wrapper`, keep the function that checkpoints a call."""


def patch_layers(root: nn.Module, layers: SequenceLayers, patches: Patches) -> None:
    """Give the layers that need one a forward that follows `current()`, unless they have it."""
    take_over(layers.homes)
    forwards: tuple[tuple[frozenset[type], Callable[..., Any]], ...] = (
        (layers.per_document, per_document.run_per_document),
        (layers.indexers, per_document.select_keys),
        (layers.scaled_by_index, per_document.scale_by_document_index),
    )
    for module in root.modules() if layers.per_document or layers.need_our_attention else ():
        for classes, run in forwards:
            kind: type = type(module)
            if kind in classes and _INNER not in vars(module):
                # Methods, and settings on the module: the compiler would guard on a closure, block by block.
                patches.set(module, _INNER, module.forward if has_own_forward(module) else None)
                patches.forward(module, MethodType(_forward_of(kind, run), module))


def runs_uncompiled(module: nn.Module) -> bool:
    """Whether `patch_layers` has given this module a forward that the compiler may have to leave out."""
    return _INNER in vars(module)


@cache
def _forward_of(kind: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(kind.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        return run(module, module._gradloom_inner_forward or partial(kind.forward, module), *args, **kwargs)

    return forward


@contextmanager
def running(
    decoder: nn.Module,
    layers: SequenceLayers,
    documents: Documents | None,
    route: Route = LOCAL,
    fast: FastPaths | None = None,
    *,
    own_attention: bool = False,
) -> Iterator[Sequences | None]:
    """Enter this around a decoder's call. `own_attention` says that it gets no `DocumentMask`s.

    Packed documents that don't have their `distances` yet are read back from the device.
    """
    if not layers:
        yield None
        return
    mode = OWN
    if fast is not None and fast.state_kernels and documents and not fla.unavailable(documents.ids.device):
        mode = KERNEL
    elif fast is not None and fast.chooses_state_kernels:
        mode = PLAIN
    call = Sequences(
        decoder=decoder,
        layers=layers,
        documents=documents and documents.with_distances(),
        route=route,
        mode=mode,
        selects_keys=bool(layers.indexers) and not own_attention,
    )
    with resumed(call):
        yield call


@contextmanager
def resumed(call: Sequences | None, root: nn.Module | None = None) -> Iterator[None]:
    """Make a call current, for the layers in `root` or else in its decoder. Checkpoints made here do that again."""
    with ExitStack() as stack:
        stack.enter_context(as_current(call))
        if call is not None:
            root = call.decoder if root is None else root
            patches = Patches()
            stack.callback(patches.undo)
            patch_layers(root, call.layers, patches)
            for module in root.modules():
                for name in _CHECKPOINTS:
                    if (checkpoint := vars(module).get(name)) is not None:
                        resuming = _ResumingCheckpoint(checkpoint, partial(resumed, call, module))
                        stack.enter_context(overridden(module, name, resuming))
        yield


def padding_mask(call: Sequences | None, tokens: Any) -> Tensor:
    """Return the `attention_mask` for a decoder whose attention gets ours. Only layers with a state read it."""
    real = None if call is None else call.real_tokens()
    return no_padding(tokens) if real is None else real


class _ResumingCheckpoint:
    def __init__(self, checkpoint: Callable[..., Any], context: Callable[[], Any]) -> None:
        self.checkpoint: Any = checkpoint.checkpoint if isinstance(checkpoint, _ResumingCheckpoint) else checkpoint
        self._context = context

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(partial(in_context, self._context, function), *args, **kwargs)
