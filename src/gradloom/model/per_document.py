"""The forwards of layers that can't be told of documents, and so must be given one at a time.

Under context parallelism every rank gathers the full sequences, and runs the documents of which it has some tokens.
A document that shares a prefix runs with its own copy of that.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.attention.function import LOCAL, Route
from gradloom.attention.interface import DocumentMask, named_arguments
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.overrides import overridden
from gradloom.core.trees import map_tensors, tensors_by_path, tensors_in
from gradloom.model.families import has_temperature, query_temperature
from gradloom.model.recurrences import indexer_mask
from gradloom.model.sequences import BOUNDS_ARGUMENTS, Sequences, current_in_layer, without_documents
from gradloom.model.using import using
from gradloom.recurrent.segments import Branch, Forest, to_device

_SCORES_IN_A_TILE = 1 << 22
"""An indexer holds this many scores for each of its heads at a time."""
_budgets: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class _Batch:
    """A layer's arguments, with the tensors that have a value for each token gathered and flattened."""

    def __init__(self, call: Sequences, arguments: Any) -> None:
        assert call.documents is not None
        self._route = call.route
        self._documents = call.documents
        first = tensors_in(arguments)[0]
        self._device = first.device
        self.rows, self._local_length = first.shape[:2]
        self.length = self._local_length * call.route.size
        self._arguments = arguments
        self._full: dict[int, Tensor] = {}
        distances = call.documents.distances
        if distances is None:
            distances = torch.arange(self.length, device="cpu").clamp(max=1).int().repeat(self.rows, 1)
        self.branches = list(Forest.of(distances, self._device).branches())

    def is_by_token(self, x: Tensor) -> bool:
        return x.ndim > 1 and len(x) in (1, self.rows) and x.shape[1] == self._local_length

    def gather(self) -> None:
        for x in filter(self.is_by_token, tensors_in(self._arguments)):
            self._full[id(x)] = self._route.all_tokens(x).expand(self.rows, self.length, *x.shape[2:]).flatten(0, 1)

    def is_own(self) -> np.ndarray:
        """Mark this rank's tokens in the flattened batch."""
        index = torch.arange(self.rows * self.length, device="cpu").view(self.rows, self.length)
        return np.bincount(self._route.own_tokens(index).flatten().numpy(), minlength=index.numel()) > 0

    def documents(self) -> Iterator[tuple[Branch, Any]]:
        """Yield the arguments for each document of which this rank has a token."""
        is_own = self.is_own()
        branches = [branch for branch in self.branches if is_own[branch.start : branch.end].any()]
        tokens = [branch.document for branch in branches]
        index = to_device(np.concatenate(tokens), self._device) if self._documents.distances is not None else None
        # One gather and one split, since the backward of a slice fills a tensor of the full size.
        parts = {
            key: (x if index is None else x.index_select(0, index))[None].split([*map(len, tokens)], dim=1)
            for key, x in self._full.items()
        }
        for number, branch in enumerate(branches):
            own = {key: split[number] for key, split in parts.items()}
            yield branch, map_tensors(self._arguments, lambda x, own=own: own.get(id(x), x))  # type: ignore[misc]

    def joined(self, parts: list[tuple[Branch, Tensor]]) -> Tensor:
        """Return this rank's tokens of a result, given its documents' parts."""
        pieces = []
        end = 0
        for branch, part in parts:
            pieces += [part.new_zeros(branch.start - end, *part.shape[2:]), part[0, len(branch.prefix) :]]
            end = branch.end
        pieces.append(pieces[-1].new_zeros(self.rows * self.length - end, *pieces[-1].shape[1:]))
        return self._route.own_tokens(torch.cat(pieces).unflatten(0, (self.rows, self.length)))


@compiler_compat.never_compiled
def run_per_document(module: nn.Module, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a layer once for each document. Of a result that isn't by token, such as a final state, the last is kept."""
    call = current_in_layer()
    if call is None or call.documents is None:
        return inner(*args, **kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name not in BOUNDS_ARGUMENTS}
    if call.route is LOCAL and call.documents.distances is None:
        with without_documents(call):
            return inner(*args, **kwargs)
    batch = _Batch(call, (args, kwargs))
    batch.gather()
    table = _final_lookup(module, tensors_in((args, kwargs))[0])
    weights = () if table is not None else tuple(module.parameters())
    deferring = nullcontext() if table is None else overridden(table, "_call_impl", lambda ids: ids[..., None])
    with without_documents(call), using(*weights), deferring:
        results = [(branch, inner(*given[0], **given[1])) for branch, given in batch.documents()]
    by_path = [(branch, dict(tensors_by_path(result))) for branch, result in results]
    joined = {}
    for path, last in by_path[-1][1].items():
        parts = [(branch, tensors[path]) for branch, tensors in by_path]
        if all(part.shape[:2] == (1, len(branch.document)) for branch, part in parts):
            joined[id(last)] = batch.joined(parts)
    result = map_tensors(results[-1][1], lambda x: joined.get(id(x), x))
    return result if table is None else table(result).flatten(-2)


def _final_lookup(module: nn.Module, first_argument: Tensor) -> nn.Module | None:
    """Return the table of a layer that hashes n-grams of tokens and then looks those up. It is called only once, on
    this rank's tokens, since it may be far too large to gather."""
    children = list(module.children())
    is_lookup = len(children) == 1 and isinstance(children[0], nn.Embedding)
    return children[0] if is_lookup and not first_argument.is_floating_point() else None


class _KeysFound(Exception):
    pass


class _IndexerKeys:
    """Stands in for an indexer's cache. The first call leaves its keys here, and later ones score against those."""

    def __init__(self) -> None:
        self.keys: Tensor | None = None

    def get_compression_tail(self, *_: Any) -> None:
        return None

    def update_compressed_states(self, keys: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.keys is None:
            self.keys = keys
            raise _KeysFound
        return self.keys


@compiler_compat.never_compiled
def select_keys(module: nn.Module, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """Run sparse attention's indexer. Return each token's keys, counted from its document's start.

    A document that fits the indexer's budget selects all its keys. If all do, the result lists none. A longer one is
    scored a tile of queries at a time, and only for this rank's tokens.
    """
    call = current_in_layer()
    if call is None or call.documents is None or not call.selects_keys:
        return inner(*args, **kwargs)
    arguments = named_arguments(module, args, kwargs)
    arguments = {name: value for name, value in arguments.items() if name not in BOUNDS_ARGUMENTS}
    arguments["attention_mask"] = call.real_tokens()
    hidden = tensors_in(arguments)[0]
    batch = _Batch(call, arguments)

    def with_own_mask(given: dict[str, Any]) -> dict[str, Any]:
        mask = indexer_mask(module, call.decoder.config, tensors_in(given)[0], given["attention_mask"])
        return given | {"attention_mask": mask}

    with without_documents(call), torch.no_grad(), using(*module.parameters()):
        if module not in _budgets:
            first_token = map_tensors(arguments, lambda x: x[:1, :1] if batch.is_by_token(x) else x)
            with torch_compat.no_dispatch_modes():  # Selective recompute wants to see the same operators twice.
                _budgets[module] = inner(**with_own_mask(first_token)).shape[-1]
        budget = _budgets[module]
        if all(len(branch.prefix) + branch.end - branch.start <= budget for branch in batch.branches):
            return hidden.new_empty(*hidden.shape[:2], 0, dtype=torch.int32)
        batch.gather()
        is_own = batch.is_own()
        parts = []
        for branch, given in batch.documents():
            wanted = np.append(np.zeros(len(branch.prefix), bool), is_own[branch.start : branch.end])
            selected = torch.arange(budget, dtype=torch.int32, device=hidden.device).repeat(1, len(wanted), 1)
            if len(wanted) > budget:
                _score_in_tiles(inner, with_own_mask(given), wanted, selected)
            parts.append((branch, selected))
        return batch.joined(parts)


def _score_in_tiles(indexer: Callable[..., Any], given: dict[str, Any], wanted: np.ndarray, selected: Tensor) -> None:
    """Fill in `selected` for a document's `wanted` queries. The indexer's mask has one entry more than the tokens."""
    length = len(wanted)
    cache = _IndexerKeys()
    with suppress(_KeysFound):
        indexer(**given | {"cache": cache})
    size = max(1, _SCORES_IN_A_TILE // length)
    for first, last in np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2).tolist():
        for start in range(first, last, size):
            tile = slice(start, min(start + size, last))
            queries = map_tensors(given, lambda x, tile=tile: x[:, tile] if x.shape[:2] == (1, length) else x)  # type: ignore[misc]
            mask = given["attention_mask"][:, : tile.stop + 1]
            selected[:, tile] = indexer(**queries | {"attention_mask": mask, "cache": cache})


class _ScaledQueries:
    """A route that multiplies the queries by a factor for each token."""

    def __init__(self, route: Route, factors: Tensor) -> None:
        self._route = route
        self._factors = factors

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, documents: Documents, scoring: ScoreOptions
    ) -> Tensor:
        return self._route.attend((q * self._factors[..., None, None]).to(q.dtype), k, v, sinks, documents, scoring)


def scale_by_document_index(module: nn.Module, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The layer scales each query by its index among the tokens that it is given. This changes that to the index in
    the query's document."""
    mask = kwargs.get("attention_mask")
    call = current_in_layer()
    if isinstance(mask, DocumentMask) and call is not None and call.documents is not None and has_temperature(module):
        indices = mask.route.own_tokens(call.documents.by_token(call.documents.indices()))
        applied = query_temperature(module, torch.arange(indices.shape[1], device=indices.device))
        route: Any = _ScaledQueries(mask.route, query_temperature(module, indices) / applied)
        kwargs["attention_mask"] = DocumentMask(mask.documents, mask.window, route)
    return inner(*args, **kwargs)
