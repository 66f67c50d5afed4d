"""Attention on this device against fp32 PyTorch with a dense mask. A check returns what is wrong, or None."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradloom.attention import function
from gradloom.attention.documents import Documents, Scores


@dataclass(frozen=True, kw_only=True)
class Case:
    """A batch of two sequences, and a layer."""

    heads: int = 8
    kv_heads: int = 2
    width: int = 128
    length: int = 1000
    queries: int | None = None
    """The last so many tokens, as under context parallelism. By default, all."""
    mean_document: int | None = None
    """The mean length of packed documents, if there are any."""
    padding: Literal["left", "anywhere"] | None = None
    window: int = 0
    softcap: float = 0.0
    flash4: bool = False

    def documents(self, device: torch.device) -> Documents:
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

    def scores(self) -> Scores:
        return Scores(self.width**-0.5, self.window, self.softcap)

    def tensors(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Queries, keys, values and the output's gradient."""
        generator, queries = torch.Generator(device).manual_seed(0), self.queries or self.length
        shapes = [(queries, self.heads), *[(self.length, self.kv_heads)] * 2, (queries, self.heads)]
        return [torch.randn(2, *shape, self.width, generator=generator, device=device, dtype=dtype) for shape in shapes]

    def kernel(self, device: torch.device, dtype: torch.dtype) -> str:
        """The name of the kernel that serves it."""
        q, _, v, _ = self.tensors(device, dtype)
        return function.kernel_name(q, v, self.documents(device), self.scores())


def check_attention(device: torch.device, dtype: torch.dtype, case: Case) -> str | None:
    """Each head of each block of 64 tokens is compared by itself, so that one wrong tile shows."""
    (q, k, v, dout), documents, scores = case.tensors(device, dtype), case.documents(device), case.scores()
    with torch.no_grad():
        out, lse, seed = function.forward(q, k, v, None, documents, scores)
        found = [out, *function.backward(dout, q, k, v, None, out, lse, seed, documents, scores)[:3]]
    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        exact = _dense(leaves[0], leaves[1], leaves[2], documents, scores)
        expected = [exact.detach(), *torch.autograd.grad(exact, leaves, dout.float())]
    if not float(expected[0].norm()) > 0:
        return "the reference's own output is zero or not finite: the device computes wrongly"
    allowed = max(2 * torch.finfo(dtype).eps, 1e-5)
    names = ("output", "queries' gradient", "keys' gradient", "values' gradient")
    for name, ours, theirs in zip(names, found, expected, strict=True):
        errors, norms = _tile_norms(ours - theirs), _tile_norms(theirs)
        error = float((errors / (norms + norms.mean() / 10 + 1e-30)).max())
        if not error <= allowed:
            return f"attention by {case.kernel(device, dtype)}: its {name} is off by {error:.2g} of the reference's"
    return None


def _tile_norms(x: Tensor) -> Tensor:
    return torch.stack([tile.square().sum((1, 3)).sqrt() for tile in x.split(64, dim=1)])


def _dense(q: Tensor, k: Tensor, v: Tensor, documents: Documents, how: Scores) -> Tensor:
    queries, length = q.shape[1], k.shape[1]
    index = torch.arange(length, device=q.device)
    distance = index[-queries:, None] - index
    visible = (documents.ids[:, -queries:, None] == documents.ids[:, None]) & (distance >= 0)
    visible &= distance < (how.window or length)
    if documents.real is not None:
        visible &= documents.real[:, None]
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * how.scale
    if how.softcap:
        scores = how.softcap * (scores / how.softcap).tanh()
    weights = scores.masked_fill(~visible[:, None], -1e30).softmax(-1) * visible[:, None]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)
