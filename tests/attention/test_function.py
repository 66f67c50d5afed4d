"""The attention function, alone and across ranks, against a dense mask."""

import random
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from gradloom import GradloomError, Layout
from gradloom.attention import cudnn, flash, flash4, flex, tiles, torch_ops
from gradloom.attention.checks import Case as Batch
from gradloom.attention.documents import Bounds, Documents, ScoreOptions
from gradloom.attention.function import LOCAL, check_attention, kernel_for
from gradloom.comm.mesh import Mesh
from gradloom.context_parallel import chunks, heads, route
from gradloom.context_parallel.ends import Share
from gradloom.doctor.gradients import ATTENTION
from gradloom.testing import hostile
from tests.attention.dense import cudnn_on_cpu, dense_attention, flash_on_cpu, flex_on_cpu

HEADS = [(1, 1), (4, 4), (4, 2), (8, 1), (6, 3), (12, 2), (12, 12), (24, 6)]


class Case:
    def __init__(self, seed, dtype=torch.float64, device="cpu", longest=70, widths=(3, 8), plain=False):
        """A `plain` case has one document in each row, no window and no cap."""
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape, (self.heads, self.kv_heads) = (rng.randint(1, 3), rng.randint(1, longest)), rng.choice(HEADS)
        width, value_width = rng.choice(widths), rng.choice(widths)
        sizes = [(self.heads, width), (self.kv_heads, width), (self.kv_heads, value_width), (self.heads, value_width)]
        *self.leaves, self.dout = (torch.randn(*shape, *size, generator=generator).to(device, dtype) for size in sizes)
        self.leaves += [torch.randn(self.heads, generator=generator).to(device, dtype)] * (rng.random() < 0.4)
        self.starts = (torch.rand(shape, generator=generator) < rng.choice([0, 0.05, 0.3, 1]) * 70 / longest).to(device)
        self.starts[:, 0] = True
        self.real = (torch.rand(shape, generator=generator) < 0.7).to(device) if rng.random() < 0.4 else None
        self.how = ScoreOptions(width**-0.5, rng.choice([0, 0, 1, 3, 20]), rng.choice([0, 0, 0, 1.5]))
        # As in a CUDA graph, there may be room to spare.
        bounds = rng.choice([None, Bounds(self.starts.numel(), shape[1], packed=not plain)])
        if plain:
            self.starts[:, 1:], self.how = False, ScoreOptions(self.how.scale)
        if left_padded := self.real is not None and (plain or rng.random() < 0.5):
            padding = torch.randint(shape[1] + 1, (shape[0], 1), generator=generator)
            self.real = (torch.arange(shape[1]) >= padding).to(device)
        self.documents = Documents.packed(self.starts, bounds, self.real).knowing(left_padded=left_padded)

    def kernel(self):
        return kernel_for(self.leaves[0], self.leaves[2], self.documents, self.how)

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


@pytest.mark.parametrize("kernel", [small_tiles, flash_on_cpu, cudnn_on_cpu, flex_on_cpu])
def test_any_documents_window_cap_sinks_and_padding(kernel):
    for seed in range(120):
        case = Case(seed, plain=kernel is cudnn_on_cpu)
        with kernel():
            assert (case.kernel() is cudnn) == (kernel is cudnn_on_cpu and case.starts.shape[1] > 1)
            torch.testing.assert_close(case.local(), case.dense(), msg=lambda text, seed=seed: f"seed {seed}: {text}")


def _across_ranks(kernel):
    group, ways = Mesh(Layout(cp=torch.distributed.get_world_size())).group(chunks.CP), set()
    for seed in range(40):
        case = Case(seed, plain=kernel is cudnn_on_cpu)
        for by_heads in {False, heads.divides(case.heads, case.kv_heads, group.size)}:
            with kernel(), hostile(), patch.object(route, "exchanges_heads", lambda *_, answer=by_heads: answer):
                torch.testing.assert_close(case.across(group), case.dense(), msg=lambda t, s=seed: f"seed {s}: {t}")
            ways.add(by_heads)
    assert ways == {False, True}


@pytest.mark.parametrize("kernel", [small_tiles, flash_on_cpu, cudnn_on_cpu, flex_on_cpu])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.tiers(
    thorough=["2-small_tiles", "2-flash_on_cpu", "3-small_tiles", "3-flex_on_cpu", "4-flash_on_cpu", "4-cudnn_on_cpu"]
)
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


def test_lengths_share_a_few_plans_that_waste_little():
    planned = {length: cudnn.planned_length(length) for length in range(512, 1 << 15)}
    assert len(set(planned.values())) < 40 and all(planned[size] == size for size in (512, 1024, 4096, 8192, 24576))
    assert all(0 <= size - length < max(256, length / 8) for length, size in planned.items())


@pytest.mark.parametrize("kernel", [small_tiles, flex_on_cpu])
def test_dropout_has_its_rate_and_backward_repeats_its_masks(kernel):
    torch.manual_seed(0)
    q, k = (torch.randn(2, 64, 2, 4, dtype=torch.float64, requires_grad=True) for _ in "qk")
    v = torch.eye(64, dtype=torch.float64)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    documents, ids = Documents.one_per_sequence(q), torch.zeros(2, 64)
    with kernel():
        out, again = (LOCAL.attend(q, k, v, None, documents, ScoreOptions(0.5, dropout=0.25)) for _ in range(2))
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


@pytest.mark.parametrize("fault", [0, 1, 2])
def test_the_check_finds_one_wrong_tile(fault):
    def spoilt(*arguments, backward=tiles.backward):
        grads = backward(*arguments)
        grads[fault][1, 64:128, 0] *= 1.05
        return grads

    arguments = torch.device("cpu"), torch.bfloat16, Batch(width=16, length=200, mean_document=50, padding="left")
    assert check_attention(*arguments) == ("plain PyTorch", None)
    with patch.object(tiles, "backward", spoilt):
        assert ("queries", "keys", "values")[fault] in check_attention(*arguments)[1]


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_cudnn_that_fails_its_check_is_not_used(fault):
    case = Case(0, plain=True)
    with cudnn_on_cpu():
        right = torch_ops.cudnn_backward

        def spoilt(*arguments):
            if fault == "raises":
                raise RuntimeError("No execution plans support the graph.")
            return [1.05 * grad for grad in right(*arguments)]

        with patch.object(torch_ops, "cudnn_backward", spoilt), pytest.warns(UserWarning, match="failed its check"):
            torch.testing.assert_close(case.local(), case.dense())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_flash_and_tiles_on_a_gpu(dtype):
    for seed in range(16):
        case = Case(seed, dtype, "cuda", longest=1500, widths=(20, 64, 128))
        with patch.object(flex, "serves", lambda *_: False):  # Each head size would be compiled.
            _near(case.local(), case.dense(torch.float32), dtype)


def _uniform(seed, width, **settings):
    """Cases that differ only in their lengths, so that they share a compiled kernel."""
    with patch(f"{__name__}.HEADS", [(4, 2)]):
        return Case(seed, torch.bfloat16, "cuda", longest=1500, widths=(width,), **settings)


@pytest.mark.gpu
def test_cudnn_on_a_gpu():
    if not cudnn.is_preferred(torch.device("cuda", torch.cuda.current_device()), torch.bfloat16):
        pytest.skip("torch doesn't prefer cuDNN on this GPU")
    for seed in range(12):
        case = _uniform(seed, 64, plain=True)
        assert (case.kernel() is cudnn) == (case.starts.shape[1] >= 512)
        _near(case.local(), case.dense(torch.float32), torch.bfloat16)


@pytest.mark.gpu
def test_flex_on_a_gpu_compiles_once_for_all_lengths():
    for seed in range(8):
        case = _uniform(seed, 64)
        case.how = case.how._replace(softcap=1.5)
        assert case.kernel() is flex
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            _near(case.local(), case.dense(torch.float32), torch.bfloat16)


@pytest.mark.gpu
def test_flash4_on_a_gpu():
    if lacking := flash4.unavailable(torch.device("cuda", torch.cuda.current_device())):
        pytest.skip(f"needs {lacking}")
    for queries, padding in [(None, None), (None, "left"), (300, None), (300, "left")]:
        batch = Batch(mean_document=200, flash4=True, queries=queries, padding=padding)
        assert check_attention(torch.device("cuda"), torch.bfloat16, batch) == ("FlashAttention 4", None)
    assert check_attention(torch.device("cuda"), torch.bfloat16, Batch(window=100, flash4=True))[1] is None


def _repeats_its_dropout(kernel, how):
    q, k = (torch.randn(2, 64, 2, 64, device="cuda", dtype=torch.bfloat16) for _ in "qk")
    v = torch.eye(64, device="cuda", dtype=torch.bfloat16)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    assert kernel_for(q, v, Documents.one_per_sequence(q), how) is kernel
    out = LOCAL.attend(q, k, v, None, Documents.one_per_sequence(q), how)
    dout = torch.randn_like(out)
    assert 0.7 < (out != 0).sum() / (4 * 64 * 65 / 2) < 0.8
    _near(torch.autograd.grad(out, v, dout), [torch.einsum("bqhk,bqhd->bkhd", out.float(), dout.float())], out.dtype)


@pytest.mark.gpu
def test_flash_repeats_its_dropout_in_backward():
    _repeats_its_dropout(flash, ScoreOptions(0.125, dropout=0.25))


@pytest.mark.gpu
def test_flex_repeats_its_dropout_in_backward():
    _repeats_its_dropout(flex, ScoreOptions(0.125, softcap=30.0, dropout=0.25))


def _across_gpus():
    group = Mesh(Layout(cp=torch.distributed.get_world_size())).group(chunks.CP)
    for seed in range(8):
        case = Case(seed, torch.bfloat16, "cuda", longest=1500, widths=(64, 128), plain=seed % 2)
        with patch.object(flex, "serves", lambda *_: False):
            _near(case.across(group), case.dense(torch.float32), torch.bfloat16)


@pytest.mark.gpu
def test_across_gpus(gpu_ranks):
    gpu_ranks.run(2, _across_gpus)


@pytest.mark.parametrize("name", [name for name in ATTENTION if name.startswith("prefixes")])
def test_doctors_references_for_shared_prefixes_are_right(name):
    case = replace(ATTENTION[name], heads=2, width=16)
    assert check_attention(torch.device("cpu"), torch.float32, case)[1] is None
