"""The attention function, alone and across ranks, against a dense mask."""

import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from gradloom import GradloomError, Layout
from gradloom.attention import flash, tiles
from gradloom.attention.documents import Bounds, Documents, Scores
from gradloom.attention.function import LOCAL
from gradloom.comm.mesh import Mesh
from gradloom.context_parallel import chunks, heads, route
from gradloom.context_parallel.ends import Share
from gradloom.testing import hostile
from tests.attention.dense import dense_attention, flash_on_cpu

HEADS = [(1, 1), (4, 4), (4, 2), (8, 1), (6, 3), (12, 2), (12, 12), (24, 6)]


class Case:
    def __init__(self, seed, dtype=torch.float64, device="cpu", longest=70, widths=(3, 8)):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape, (self.heads, self.kv_heads) = (rng.randint(1, 3), rng.randint(1, longest)), rng.choice(HEADS)
        width, value_width = rng.choice(widths), rng.choice(widths)
        sizes = [(self.heads, width), (self.kv_heads, width), (self.kv_heads, value_width), (self.heads, value_width)]
        *self.leaves, self.dout = (torch.randn(*shape, *size, generator=generator).to(device, dtype) for size in sizes)
        self.leaves += [torch.randn(self.heads, generator=generator).to(device, dtype)] * (rng.random() < 0.4)
        self.starts = (torch.rand(shape, generator=generator) < rng.choice([0, 0.05, 0.3, 1]) * 70 / longest).to(device)
        self.starts[:, 0] = True
        self.real = (torch.rand(shape, generator=generator) < 0.7).to(device) if rng.random() < 0.4 else None
        self.how = Scores(width**-0.5, rng.choice([0, 0, 1, 3, 20]), rng.choice([0, 0, 0, 1.5]))
        # As in a CUDA graph, there may be room to spare.
        self.documents = Documents.packed(
            self.starts, rng.choice([None, Bounds(self.starts.numel(), shape[1])]), self.real
        )

    def gradients(self, attend, dtype=None):
        leaves = [leaf.to(dtype, copy=True).requires_grad_() for leaf in self.leaves]
        out = attend(*[*leaves, None][:4])
        return [out, *torch.autograd.grad(out, leaves, self.dout.to(out.dtype))]

    def dense(self, dtype=torch.float64):
        ids, how = self.starts.cumsum(1), self.how[:3]
        return self.gradients(lambda q, k, v, sinks: dense_attention(q, k, v, ids, *how, sinks, self.real), dtype)

    def local(self):
        return self.gradients(lambda *leaves: LOCAL.attend(*leaves, self.documents, self.how))

    def across(self, group):
        share = Share()
        share.begin(group, *self.starts.shape, nullcontext)
        documents = self.documents.lengthened(2 * group.size * chunks.chunk_length(share.length, group.size))
        attend = route.AcrossRanks(group).attend
        found = self.gradients(
            lambda q, k, v, sinks: share.gather(attend(*map(share.own, (q, k, v)), sinks, documents, self.how))
        )
        return [*found[:4], *(share.sum(part) / group.size for part in found[4:])]


def small_tiles():
    return patch.dict(tiles._LIMITS, cpu=(1, 16))


@pytest.mark.parametrize("kernel", [small_tiles, flash_on_cpu])
def test_any_documents_window_cap_sinks_and_padding(kernel):
    for seed in range(120):
        case = Case(seed)
        with kernel():
            torch.testing.assert_close(case.local(), case.dense(), msg=lambda text, seed=seed: f"seed {seed}: {text}")


def _across_ranks(kernel):
    group, ways = Mesh(Layout(cp=torch.distributed.get_world_size())).group(chunks.CP), set()
    for seed in range(40):
        case = Case(seed)
        for by_heads in {False, heads.divides(case.heads, case.kv_heads, group.size)}:
            with kernel(), hostile(), patch.object(route, "exchanges_heads", lambda *_, answer=by_heads: answer):
                torch.testing.assert_close(case.across(group), case.dense(), msg=lambda t, s=seed: f"seed {s}: {t}")
            ways.add(by_heads)
    assert ways == {False, True}


@pytest.mark.parametrize("kernel", [small_tiles, flash_on_cpu])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.thorough
def test_exchanged_heads_and_gathered_keys(ranks, size, kernel):
    ranks.run(size, _across_ranks, kernel)


def test_the_way_that_moves_less_is_taken():
    assert [route.exchanges_heads(32, 8, size) for size in (2, 4, 8, 16, 64)] == [False, True, True, True, False]
    assert route.exchanges_heads(32, 32, 2) and not route.exchanges_heads(9, 3, 2)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("length", [1, 5, 48, 1000])
def test_the_ranks_chunks_tile_a_row_and_see_equally_many_keys(length, size):
    row = torch.arange(1, length + 1)[None]
    parts = torch.stack([chunks.own(row, size, rank) for rank in range(size)])
    assert torch.equal(chunks.join(parts)[:, :length], row) and torch.equal(
        chunks.split(chunks.join(parts), size), parts
    )
    assert length % (2 * size) or len(set(parts.sum((1, 2)).tolist())) == 1


def test_dropout_has_its_rate_and_backward_repeats_its_masks():
    torch.manual_seed(0)
    q, k = (torch.randn(2, 64, 2, 4, dtype=torch.float64, requires_grad=True) for _ in "qk")
    v = torch.eye(64, dtype=torch.float64)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    documents, ids = Documents.of_rows(q), torch.zeros(2, 64)
    with small_tiles():
        out, again = (LOCAL.attend(q, k, v, None, documents, Scores(0.5, dropout=0.25)) for _ in range(2))
        dout = torch.randn_like(out)
        found = torch.autograd.grad(out, (q, k, v), dout)
    # With these values, the output is the weights themselves.
    weights = dense_attention(q, k, v.detach(), ids, 0.5)
    kept = out != 0
    assert kept[weights != 0].double().mean() == pytest.approx(0.75, abs=0.02)
    assert (kept == (again != 0))[weights != 0].double().mean() == pytest.approx(0.625, abs=0.02)
    expected = torch.einsum("bqhk,bkhd->bqhd", weights * kept / 0.75, v)
    torch.testing.assert_close([out, *found], [expected, *torch.autograd.grad(expected, (q, k, v), dout)])


def test_a_second_derivative_is_refused():
    case = Case(0)
    q = case.leaves[0].requires_grad_()
    with pytest.raises(GradloomError, match="chunked=False"):
        torch.autograd.grad(
            LOCAL.attend(q, *case.leaves[1:3], None, case.documents, case.how).sum(), q, create_graph=True
        )


def _near(found, expected, dtype):
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= (2e-2 if dtype == torch.bfloat16 else 1e-4) * (exact.norm() + 1)


def test_bf16_rounds_as_little_as_its_inputs():
    for seed in range(10):
        case = Case(seed, torch.bfloat16)
        _near(case.local(), case.dense(), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_a_gpu(dtype):
    served = set()
    for seed in range(16):
        case = Case(seed, dtype, "cuda", longest=1500, widths=(20, 64, 128))
        served.add(flash.serves(case.leaves[0], case.leaves[2], case.documents, case.how))
        _near(case.local(), case.dense(torch.float32), dtype)
    assert served == {False, dtype == torch.bfloat16}


@pytest.mark.gpu
def test_flash_repeats_its_dropout_in_backward():
    q, k = (torch.randn(2, 64, 2, 64, device="cuda", dtype=torch.bfloat16) for _ in "qk")
    v = torch.eye(64, device="cuda", dtype=torch.bfloat16)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    out = LOCAL.attend(q, k, v, None, Documents.of_rows(q), Scores(0.125, dropout=0.25))
    dout = torch.randn_like(out)
    _near(torch.autograd.grad(out, v, dout), [torch.einsum("bqhk,bqhd->bkhd", out.float(), dout.float())], out.dtype)


def _across_gpus():
    group = Mesh(Layout(cp=torch.distributed.get_world_size())).group(chunks.CP)
    for seed in range(8):
        case = Case(seed, torch.bfloat16, "cuda", longest=1500, widths=(64, 128))
        _near(case.across(group), case.dense(torch.float32), torch.bfloat16)


@pytest.mark.gpu
def test_across_gpus(gpu_ranks):
    gpu_ranks.run(2, _across_gpus)
