"""Attention for documents that share prefixes, on top of a kernel that knows only separate documents.

Each token is a query once, in the first document that has it. Keys and values are copied into slots, so that every
document has its prefix before its own tokens. A variable-length kernel aligns a document's last query with its last
key, which is exactly the causal mask that the document needs. So no score is computed twice.

The copies live only during the kernel's call. Backward makes them again, and sums their gradients in fp32.
"""

from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from gradloom.attention import tiles
from gradloom.attention.documents import Documents, ScoreOptions


class WithPrefixes:
    """It has a kernel's `forward` and `backward`. Where nothing is shared, they only call the kernel's."""

    def __init__(self, kernel: ModuleType) -> None:
        self._kernel = kernel

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: ScoreOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        if documents.slot_tokens is None:
            return self._kernel.forward(q, k, v, documents, scoring)
        slots = _Slots(q, k, documents, queries_too=self._kernel is tiles)
        operands = slots.from_queries(q), slots.from_keys(k), slots.from_keys(v)
        out, lse, seed = self._kernel.forward(*operands, slots.documents, scoring)
        return slots.to_queries(out), slots.to_queries(lse), seed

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
        if documents.slot_tokens is None:
            return self._kernel.backward(dout, q, k, v, out, lse, seed, documents, scoring)
        slots = _Slots(q, k, documents, queries_too=self._kernel is tiles)
        operands = slots.from_queries(dout), slots.from_queries(q), slots.from_keys(k), slots.from_keys(v)
        results = slots.from_queries(out), slots.from_queries(lse, torch.inf), seed
        dq, dk, dv = self._kernel.backward(*operands, *results, slots.documents, scoring)
        return slots.to_queries(dq), slots.sum_to_keys(dk), slots.sum_to_keys(dv)


class _Slots:
    """Moves one call's tensors between tokens and slots, along dimension 1.

    `tiles` needs a query in every slot, so with `queries_too` it gets zeros in the slots that hold copies.
    """

    def __init__(self, q: Tensor, k: Tensor, documents: Documents, queries_too: bool) -> None:
        assert documents.slot_tokens is not None and documents.token_slots is not None
        self._num_keys = k.shape[1]
        self._slot_tokens = documents.slot_tokens
        # Under context parallelism, the keys are only the first tokens, and the queries are the last of those.
        self._query_slots = documents.token_slots[self._num_keys - q.shape[1] : self._num_keys]
        self._sources = self._slot_tokens.clamp(max=self._num_keys - 1)
        self._queries_too = queries_too
        self.documents = replace(
            documents,
            slot_tokens=None,
            token_slots=None if queries_too else self._query_slots,
            selected=None if documents.selected is None else _select(documents.selected, self._slot_tokens),
        )

    def from_keys(self, x: Tensor) -> Tensor:
        return _select(x, self._sources)

    def sum_to_keys(self, gradient: Tensor) -> Tensor:
        # A kernel writes nothing to the slots past its last query's, so those are added to a spare token.
        is_used = torch.arange(len(self._slot_tokens), device=gradient.device) <= self._query_slots[-1]
        targets = self._slot_tokens.where(is_used, self._num_keys)
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.new_zeros(self._num_keys + 1, *gradient.shape[2:], dtype=dtype)
        return total.index_add_(0, targets, gradient[0].to(dtype))[None, :-1].to(gradient.dtype, copy=True)

    def from_queries(self, x: Tensor, fill: float = 0.0) -> Tensor:
        if not self._queries_too:
            return x
        return x.new_full((1, len(self._slot_tokens), *x.shape[2:]), fill).index_copy_(1, self._query_slots, x)

    def to_queries(self, x: Tensor) -> Tensor:
        return _select(x, self._query_slots) if self._queries_too else x


def _select(x: Tensor, index: Tensor) -> Tensor:
    """`index_select` is much faster along the first dimension."""
    return x[0].index_select(0, index)[None]
