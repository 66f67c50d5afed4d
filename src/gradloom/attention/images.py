"""Attention in both directions inside an image, on top of a kernel that is only causal.

A token of an image sees what a causal mask shows it, and also the image's later tokens. Read backwards, and with the
keys one step ahead of the queries, that second part is itself causal attention, with each image as a document. So the
same kernels compute it, and the two parts are merged by their log-sum-exps. No score is computed twice.
"""

from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradloom.attention import tiles
from gradloom.attention.documents import Documents, ScoreOptions
from gradloom.core.errors import UsageError

ChooseKernel = Callable[[Tensor, Tensor, Documents, ScoreOptions], ModuleType]


class _Backwards(NamedTuple):
    """The images' tokens from last to first, as one packed sequence. Indices are into flattened batches."""

    keys: Tensor
    """For each place of the sequence, its key."""
    places: Tensor
    queries: Tensor
    """The places whose query the call has, and those queries. Under `cp`, another rank may have the rest."""
    documents: Documents

    def of_keys(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.keys)[None]

    def of_queries(self, x: Tensor, fill: float = 0.0) -> Tensor:
        spread = x.new_full((len(self.keys), *x.shape[2:]), fill)
        return spread.index_copy_(0, self.places, x.flatten(0, 1).index_select(0, self.queries))[None]


@lru_cache(maxsize=32)  # Each layer asks for the same ones.
def _backwards(
    flags: bytes, shape: tuple[int, int], queries: range, num_keys: int, device: torch.device, flash4: bool
) -> _Backwards | None:
    """`flags` are those of `Documents.sees_next`. Returns None if none of the `queries` sees a later token."""
    sees_next = np.frombuffer(flags, np.uint8).reshape(shape).astype(bool)
    sees_next[:, : queries.start] = False
    sees_next[:, queries.stop :] = np.logical_and.accumulate(sees_next[:, queries.stop - 1 :], axis=1)[:, 1:]
    rows, columns = (index[::-1] for index in sees_next.nonzero())
    if not len(rows):
        return None
    starts = np.diff(rows * shape[1] + columns, prepend=-1) != -1
    places = np.flatnonzero(columns < queries.stop)
    own_queries = rows[places] * len(queries) + columns[places] - queries.start
    packed = Documents.packed(torch.from_numpy(starts)[None]).knowing(flash4=flash4)

    def moved(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    documents = Documents(moved(packed.ids.numpy()), packed.bounds)
    return _Backwards(moved(rows * num_keys + columns + 1), moved(places), moved(own_queries), documents)


class WithImages:
    """It has a kernel's `forward` and `backward`. The last `later_keys` keys come after the last query."""

    def __init__(self, choose: ChooseKernel, later_keys: int) -> None:
        self._choose = choose
        self._later_keys = later_keys

    def _reversed(self, q: Tensor, k: Tensor, documents: Documents) -> _Backwards | None:
        assert documents.sees_next is not None
        seen = k.shape[1] - self._later_keys
        flags = documents.sees_next.numpy()
        queries = range(seen - q.shape[1], seen)
        with torch.inference_mode(False):
            return _backwards(flags.tobytes(), flags.shape, queries, k.shape[1], q.device, documents.known.flash4)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        if scoring.dropout:
            raise UsageError("Under cp, attention in both directions inside an image can't have dropout. Turn it off.")
        seen = k.shape[1] - self._later_keys
        kernel = self._choose(q, v[:, :seen], documents, scoring)
        out, lse, seed = kernel.forward(q, k[:, :seen], v[:, :seen], documents, scoring)
        if (images := self._reversed(q, k, documents)) is None:
            return out, lse, seed
        scoring = scoring._replace(window=0)
        operands = images.of_queries(q), images.of_keys(k), images.of_keys(v)
        kernel = self._choose(operands[0], operands[2], images.documents, scoring)
        later = [x[0].index_select(0, images.places) for x in kernel.forward(*operands, images.documents, scoring)[:2]]
        results = out.contiguous(), lse.contiguous()
        earlier = [x.flatten(0, 1).index_select(0, images.queries) for x in results]
        for result, merged in zip(results, tiles.merge_by_lse(*earlier, *later), strict=True):
            result.flatten(0, 1).index_copy_(0, images.queries, merged)
        return *results, seed

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        seed: Tensor,
        documents: Documents,
        scoring: ScoreOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Given the merged output and lse, each part's backward gives exactly its share of the gradients."""
        seen = k.shape[1] - self._later_keys
        dq, *causal = self._part(dout, q, k[:, :seen], v[:, :seen], out, lse, seed, documents, scoring)
        dk, dv = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, self._later_keys)).contiguous() for x in causal)
        if (images := self._reversed(q, k, documents)) is None:
            return dq, dk, dv
        operands = images.of_queries(dout), images.of_queries(q), images.of_keys(k), images.of_keys(v)
        results = images.of_queries(out), images.of_queries(lse, torch.inf), seed
        later_dq, later_dk, later_dv = self._part(*operands, *results, images.documents, scoring._replace(window=0))
        dq = dq.contiguous()
        dq.flatten(0, 1).index_add_(0, images.queries, later_dq[0].index_select(0, images.places))
        dk.flatten(0, 1).index_add_(0, images.keys, later_dk[0])
        dv.flatten(0, 1).index_add_(0, images.keys, later_dv[0])
        return dq, dk, dv

    def _part(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        seed: Tensor,
        documents: Documents,
        scoring: ScoreOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        kernel = self._choose(q, v, documents, scoring)
        if kernel is tiles:
            return tiles.backward(dout, q, k, v, out, lse, seed, documents, scoring, has_all_keys=False)
        return kernel.backward(dout, q, k, v, out, lse, seed, documents, scoring)
