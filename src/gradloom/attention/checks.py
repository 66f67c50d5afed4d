"""Checking an attention kernel on this device against fp32 PyTorch with a dense mask."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gradloom.attention.documents import Bounds, Documents, ScoreOptions
from gradloom.core import torch_compat


@dataclass(frozen=True, kw_only=True)
class Case:
    """The sizes and options of one check: a batch of two sequences, and an attention layer."""

    heads: int = 8
    kv_heads: int = 2
    width: int = 128
    value_width: int | None = None
    length: int = 1000
    queries: int | None = None
    """How many of the last tokens are queries, as under context parallelism. By default all are."""
    mean_document: int | None = None
    """The mean length of packed documents, if there are any."""
    padding: Literal["left", "anywhere"] | None = None
    window: int = 0
    softcap: float = 0.0
    flash4: bool = False
    shared_prefix: int = 0
    """If set, the batch is one sequence: this many tokens, and then two branches of equal length that share them."""

    def documents(self, device: torch.device) -> Documents:
        if self.shared_prefix:
            tokens = torch.arange(self.length, device=device)
            fork = self.second_branch
            slot_tokens = torch.cat([tokens[:fork], tokens[: self.shared_prefix], tokens[fork:]])
            ids = (torch.arange(len(slot_tokens), device=device) >= fork).int()[None]
            bounds = torch.tensor(Bounds(2, self.length, flash4=self.flash4), device="cpu")
            return Documents(ids, bounds, None, slot_tokens, tokens + self.shared_prefix * (tokens >= fork))
        draws = torch.rand(2, 2, self.length, generator=torch.Generator().manual_seed(0), device="cpu")
        starts = draws[0] < (1 / self.mean_document if self.mean_document else 0)
        starts[:, 0] = True
        real = None
        if self.padding == "left":
            real = torch.arange(self.length, device="cpu") >= torch.tensor([[self.length // 3], [0]], device="cpu")
        elif self.padding == "anywhere":
            real = draws[1] < 0.7
        on_host = Documents.packed(starts).knowing(left_padded=self.padding == "left", flash4=self.flash4)
        return Documents(on_host.ids.to(device), on_host.bounds, None if real is None else real.to(device))

    @property
    def second_branch(self) -> int:
        return (self.shared_prefix + self.length) // 2

    def visible(self, documents: Documents) -> Tensor:
        """Return the dense [batch, query, key] mask."""
        keys = torch.arange(self.length, device=documents.ids.device)
        queries = keys[-(self.queries or self.length) :, None]
        if self.shared_prefix:
            in_first_branch = (keys >= self.shared_prefix) & (keys < self.second_branch)
            positions = keys - (keys >= self.second_branch) * (self.second_branch - self.shared_prefix)
            visible = (keys <= queries) & (positions[queries] - positions < (self.window or self.length))
            return (visible & ~(in_first_branch & (queries >= self.second_branch)))[None]
        visible = (keys <= queries) & (queries - keys < (self.window or self.length))
        visible = visible & (documents.ids[:, -len(queries) :, None] == documents.ids[:, None])
        return visible if documents.real is None else visible & documents.real[:, None]

    def scores(self) -> ScoreOptions:
        return ScoreOptions(self.width**-0.5, self.window, self.softcap)

    def tensors(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Return random queries, keys, values and a gradient of the output."""
        generator = torch.Generator(device).manual_seed(0)
        queries = self.queries or self.length
        value_width = self.value_width or self.width
        shapes = [
            (queries, self.heads, self.width),
            (self.length, self.kv_heads, self.width),
            (self.length, self.kv_heads, value_width),
            (queries, self.heads, value_width),
        ]
        batch = 1 if self.shared_prefix else 2
        return [torch.randn(batch, *shape, generator=generator, device=device, dtype=dtype) for shape in shapes]


def check_kernel(kernel: Any, device: torch.device, dtype: torch.dtype, case: Case) -> str | None:
    """Describe what is wrong with the kernel's output or gradients, or return None.

    Each head of each 64 tokens is compared by itself, so that one wrong tile shows.
    """
    with torch_compat.fresh_autograd(), torch.autocast(device.type, enabled=False):
        q, k, v, dout = case.tensors(device, dtype)
        documents = case.documents(device)
        scores = case.scores()
        out, lse, seed = kernel.forward(q, k, v, documents, scores)
        results = [out, *kernel.backward(dout, q, k, v, out, lse, seed, documents, scores)]
        leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
        exact = _dense(leaves[0], leaves[1], leaves[2], case.visible(documents), scores)
        expected = [exact.detach(), *torch.autograd.grad(exact, leaves, dout.float())]
    tolerance = max(2 * torch.finfo(dtype).eps, 2e-3)  # The reference may run in TF32.
    names = ("output", "queries' gradient", "keys' gradient", "values' gradient")
    for name, actual, reference in zip(names, results, expected, strict=True):
        errors = _tile_norms(actual - reference)
        norms = _tile_norms(reference)
        error = float((errors / (norms + norms.mean() / 10 + 1e-30)).max())
        if not error <= tolerance:
            return f"its {name} is off by {error:.2g} of the reference's"
    return None


def _tile_norms(x: Tensor) -> Tensor:
    return torch.stack([tile.square().sum((1, 3)).sqrt() for tile in x.split(64, dim=1)])


def _dense(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: ScoreOptions) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    weights = scores.masked_fill(~visible[:, None], -1e30).softmax(-1) * visible[:, None]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)
