"""Layers with a state. transformers resets it only through kernels for GPUs, for which these tests stand in."""

import sys
from itertools import pairwise

import pytest
import torch

from gradloom import UsageError, causal_lm_loss
from gradloom.model import sandbox
from tests.checkpoint.architectures import tiny_model
from tests.context_parallel.common import rows_of
from tests.tiny import assert_same, loss_by_document

BATCH = rows_of([2, 1, 70, 11], [40, 41, 3])


@pytest.fixture(autouse=True)
def fresh_verdicts(monkeypatch):
    monkeypatch.setattr(sandbox, "_results", {})


def reset_convolution(home, monkeypatch):
    whole = home.causal_conv1d_fn

    def convolve(x, *args, seq_idx=None, **kwargs):
        lengths = [x.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
        assert seq_idx is None or (len(x) == 1 and seq_idx.dtype == torch.int32)
        return torch.cat([whole(part, *args, **kwargs) for part in x.split(lengths, dim=-1)], dim=-1)

    monkeypatch.setattr(home, "causal_conv1d_fn", convolve)


def reset_delta_rule(home, monkeypatch):
    whole = home.torch_chunk_gated_delta_rule

    def scan(q, k, v, g, beta, cu_seqlens=None, seq_idx=None, **kwargs):
        spans = pairwise([0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())
        parts = [whole(*(x[:, a:b] for x in (q, k, v, g, beta)), **kwargs)[0] for a, b in spans if b > a]
        return torch.cat(parts, dim=1), None

    monkeypatch.setattr(home, "torch_chunk_gated_delta_rule", scan)


@pytest.mark.parametrize(
    ("kind", "kernels"), [("lfm2_moe", [reset_convolution]), ("qwen3_next", [reset_convolution, reset_delta_rule])]
)
def test_with_kernels_that_reset_it_documents_stay_apart(kind, kernels, monkeypatch):
    model = tiny_model(kind)
    for kernel in kernels:
        kernel(sys.modules[type(model).__module__], monkeypatch)
    assert_same(model, causal_lm_loss, loss_by_document, BATCH)


@pytest.mark.parametrize("kernels", [[], [reset_convolution], [reset_delta_rule]], ids=["none", "one", "the other"])
def test_any_state_that_is_not_reset_refuses_packed_rows(kernels, monkeypatch):
    model = tiny_model("qwen3_next")
    for kernel in kernels:
        kernel(sys.modules[type(model).__module__], monkeypatch)
    with pytest.raises(UsageError, match="Qwen3NextForCausalLM can't keep them apart: it carries state"):
        causal_lm_loss(model, BATCH)
