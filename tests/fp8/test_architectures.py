"""Every causal architecture in transformers: two steps in FP8 under `zero=3`, with Muon and offload."""

import copy
import warnings
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout
from gradloom.audit.verify import quantised
from gradloom.core import torch_compat
from gradloom.fp8.choice import _is_plain
from gradloom.testing import plain_gradients
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_model
from tests.expert_parallel.common import batches, oracle_of
from tests.fp8.common import check_step, oracle_for, start
from tests.model.verdicts import NOT_BUILT, expected_verdict

# Plain PyTorch doesn't train these tiny models in fp64 with their default cache.
NOT_RUN = "bamba blenderbot granitemoehybrid hrm_text inkling2_loop_text inkling2_text jamba rwkv xglm xlstm"
EXPECTED = {"not built": f"{NOT_BUILT} {NOT_RUN}"}
# With millions of values, some would always round the other way.
NARROWER = {
    "cpmant": {"dim_ff": 32, "dim_head": 8, "prompt_length": 2},
    "ergo": {"first_dense_intermediate_size": 32},
    "gemma3n_text": {"intermediate_size": 32},
}


def _loss(model, batch):
    logits = model(**batch).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())


def _train(model, plain, data):
    layers = [name for name, module in model.named_modules() if _is_plain(module)]
    engine = start(model, Layout(zero=3), fp8_include=layers, offload_optimizer=True)
    oracle_for(engine, plain)
    matrices, rest = gradloom.matrix_groups(model)
    optimizers = engine.optimizer(torch.optim.Muon, matrices, lr=0.02), engine.optimizer(torch.optim.SGD, rest, lr=0.02)
    for _ in range(2):
        check_step(engine, plain, data, _loss)
        engine.step(*optimizers)
        engine.zero_grad()
        plain.load_state_dict(engine.full_state_dict())
    engine.close()


def _scaled_mm_in_fp64(a, b, scale_a, scale_b, dtype, fast, out):
    """The real GEMM sums in fp32. In one model of ten, some later value would then round the other way."""
    product = (a.double() @ b.double()) * scale_a * scale_b
    return product if out is None else out.copy_(product)


def _through_fp32(x, form, amax, rounded=quantised.rounded):
    """torch casts fp64 to FP8 through fp32, which turns a near tie into a tie. The oracle must do so too."""
    return rounded(x.float(), form, amax).to(x.dtype)


def verdict(kind):
    """Raises if the model is refused, or if the loss or a gradient differs from the oracle's."""
    # No special token, as a model may take one for padding.
    data = [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches(2)]
    with warnings.catch_warnings(action="ignore"):
        try:
            model = oracle_of(tiny_model(kind, **NARROWER.get(kind, {})).eval().double())
            plain_gradients(copy.deepcopy(model), _loss, data)
        except Exception:
            return "not built"
        with (
            patch.object(torch_compat, "scaled_mm", _scaled_mm_in_fp64),
            patch.object(quantised, "rounded", _through_fp32),
        ):
            _train(model, copy.deepcopy(model), data)
    return "equal"


@pytest.mark.slow
@pytest.mark.parametrize("kind", causal_kinds())
def test_every_architecture(ranks, kind):
    assert ranks.run(2, verdict, kind)[0] == expected_verdict(EXPECTED, kind)
