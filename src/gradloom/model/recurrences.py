"""Taking over the functions in which transformers' models keep a state, or make masks for such layers.

Each model's file defines its own copies of these, under the same names and with the same signatures. Each copy is
replaced, once, by a function that calls it unchanged unless a call of ours is `current()`.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradloom.attention.documents import replace_selected
from gradloom.attention.function import LOCAL
from gradloom.attention.interface import DocumentMask, document_mask
from gradloom.model.patches import is_ours, ours
from gradloom.model.sequences import Sequences, current, current_in_layer
from gradloom.recurrent.function import KERNEL, OWN, PLAIN, ModelFunction, functions, recur
from gradloom.recurrent.scans import CONVOLUTION, DELTA_RULE, MAMBA2

SELECTION_MASK = "create_compression_mask"
"""The function that makes the mask which an indexer takes."""
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"
_TRANSFORMERS_WRAPPER = "transformers.integrations.hub_kernels"


def _convolve(
    key: str,
    call: Sequences,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    weights = [weight] if bias is None else [weight, bias]
    mode = KERNEL if call.mode == KERNEL else OWN
    return _recur(key, call, [hidden_states.mT], weights, mode, activation=activation or "", setting=dilation).mT


def _delta_rule(
    key: str,
    call: Sequences,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    # transformers would itself call flash-linear-attention, also where tuning has found that to be wrong.
    mode = OWN if call.mode == PLAIN and g.ndim > 3 else call.mode
    return _recur(key, call, [v, q, k, g, beta], [], mode, setting=int(use_qk_l2norm_in_kernel)), None


def _mamba2(
    key: str,
    call: Sequences,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **_: Any,
) -> Tensor:
    """What is done to each token by itself stays outside of the op, where the compiler can fuse it."""
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1])
    mode = KERNEL if call.mode == KERNEL else OWN
    out = _recur(key, call, [x, dt, B, C], [A], mode, setting=chunk_size).float()
    return out if D is None else out + D[:, None] * x.float()


def _recur(key: str, call: Sequences, tokens: list[Tensor], weights: list[Tensor], mode: int, **options: Any) -> Tensor:
    assert call.documents is not None
    return recur(key, tokens, weights, call.documents.distances, call.route, mode=mode, **options)


_RECURRENCES: dict[str, tuple[str, Callable[..., Any]]] = {
    "causal_conv1d_fn": (CONVOLUTION, _convolve),
    "torch_chunk_gated_delta_rule": (DELTA_RULE, _delta_rule),
    "chunk_kimi_delta_attention": (DELTA_RULE, _delta_rule),
    "mamba2_chunk_scan": (MAMBA2, _mamba2),
}


def _recurrence(key: str, kind: str, own: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    is_wrapped = getattr(own, "__globals__", {}).get("__name__") == _TRANSFORMERS_WRAPPER
    plain = inspect.unwrap(own) if is_wrapped else own

    def on_any_device(*args: Any, **kwargs: Any) -> Any:
        """Some versions of transformers give CPU tensors to a GPU kernel if that is installed."""
        return (plain if args and args[0].is_cpu and current() is not None else own)(*args, **kwargs)

    def function(*args: Any, **kwargs: Any) -> Any:
        call = current_in_layer()
        if call is None or call.documents is None:
            return on_any_device(*args, **kwargs)
        if call.mode == OWN and call.route is LOCAL and call.documents.distances is None:
            return on_any_device(*args, **{name: value for name, value in kwargs.items() if name not in _BOUNDS})
        return run(key, call, *args, **kwargs)

    functions[key] = ModelFunction(kind, lambda x, *args, **more: (plain if x.is_cpu else own)(x, *args, **more), plain)
    return function


_BOUNDS = ("seq_idx", "cu_seqlens")


def _fused_mamba2(own: Callable[..., Any]) -> Callable[..., Any]:
    """This kernel would run a whole layer, output projection included. Given None, the layer runs its parts instead."""
    return lambda *args, **kwargs: own(*args, **kwargs) if current_in_layer() is None else None


def _recurrent_mask(own: Callable[..., Any]) -> Callable[..., Any]:
    """transformers would wait for the device, to see whether anything is masked."""

    def function(*args: Any, **kwargs: Any) -> Any:
        call = current()
        return own(*args, **kwargs) if call is None or call.documents is None else call.real_tokens()

    return function


def _selection_mask(own: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        call = current()
        if call is None or call.documents is None or not call.selects_keys:
            return own(*args, **kwargs)
        return document_mask(call.decoder, call.documents, 0, call.route)

    return function


def _mask_from_selection(own: Callable[..., Any]) -> Callable[..., Any]:
    def function(config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = current()
        if call is None or call.documents is None or not call.selects_keys:
            return own(config, topk_indices, *args, **kwargs)
        documents = call.documents
        if topk_indices.shape[-1]:  # An indexer lists no keys if every token sees all before it.
            documents = replace_selected(documents, call.route.all_tokens(topk_indices))
        return DocumentMask(documents, 0, call.route)

    return function


_OTHERS: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {
    _FUSED_MAMBA2: _fused_mamba2,
    "create_recurrent_attention_mask": _recurrent_mask,
    SELECTION_MASK: _selection_mask,
    "build_attention_mask_from_topk": _mask_from_selection,
}


def homes_of(classes: frozenset[type]) -> frozenset[str]:
    """Return the Python modules of transformers in which these classes, or their bases, find any of the functions."""
    names = {base.__module__ for kind in classes for base in kind.__mro__}
    names = {name for name in names if name.startswith("transformers.models.")}
    return frozenset(name for name in names if not vars(sys.modules[name]).keys().isdisjoint([*_RECURRENCES, *_OTHERS]))


def take_over(homes: frozenset[str]) -> None:
    """Replace the functions that aren't ours, also any that someone has patched since the last call."""
    for home in homes:
        namespace = vars(sys.modules[home])
        for name in (*_RECURRENCES, *_OTHERS):
            if (own := namespace.get(name)) is None or is_ours(own):
                continue
            if name in _OTHERS:
                function = _OTHERS[name](own)
            else:
                kind, run = _RECURRENCES[name]
                function = _recurrence(f"{home}.{name}", kind, own, run)
            namespace[name] = ours(wraps(own)(function))


def has_sparse_attention(homes: frozenset[str]) -> bool:
    return any(SELECTION_MASK in vars(sys.modules[home]) for home in homes)


def indexer_mask(indexer: torch.nn.Module, config: Any, hidden: Tensor, real: Tensor | None) -> Tensor:
    """Return transformers' own mask for a call of an indexer on one document."""
    home = next(filter(lambda home: has_sparse_attention(frozenset([home])), homes_of(frozenset([type(indexer)]))))
    return vars(sys.modules[home])[SELECTION_MASK](config=config, inputs_embeds=hidden, attention_mask=real)
