"""flash-linear-attention's kernels, in Triton's interpreter and on a GPU."""

import copy
import importlib.util
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom.doctor.gradients import RECURRENCES, recurrence
from gradloom.doctor.report import Answer
from gradloom.recurrent import fla
from gradloom.recurrent.checks import check_recurrence
from gradloom.recurrent.function import uses
from gradloom.testing import plain_gradients
from tests.context_parallel.common import rows_of
from tests.kernels.interpreter import interpreter, on_kernels  # noqa: F401
from tests.recurrent.autotuning import for_the_interpreter
from tests.recurrent.families import build
from tests.skipping.common import conversations, stacked
from tests.tiny import loss_by_document

pytestmark = pytest.mark.skipif(importlib.util.find_spec("fla") is None, reason="needs flash-linear-attention")

_TYPES = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "intermediate_size": 16}
SMALL = {
    "qwen3_5": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "granite4": {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 16, "num_local_experts": 0},
}


def _start(device, family, **options):
    """Returns the engine and a plain copy of its model. On a GPU the kernels take only bf16."""
    if device == "cpu":
        for_the_interpreter()
    model = build(family, **_TYPES | SMALL[family])
    plain = copy.deepcopy(model)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return gradloom.parallelize(model, dtype=dtype, device=device, **options), plain


def gradients_with_kernels(device, family):
    engine, plain = _start(device, family, kernels=True)
    engine.fast.layer_kernels = engine.fast.cross_entropy_kernel = False
    data = [rows_of([3, 70], [40, 33]), stacked(conversations()[:4])]
    name = "delta_rule" if family == "qwen3_5" else "mamba2"
    with (
        patch.object(fla, name, wraps=getattr(fla, name)) as scan,
        patch.object(fla, "convolve", wraps=fla.convolve) as convolve,
    ):
        engine.forward_backward(gradloom.causal_lm_loss, data)
    # Forward and backward each run the packed batch's one level, and the three of the tree.
    assert (scan.call_count, convolve.call_count) == (8, 4)
    actual, (_, expected) = engine.full_gradients(), plain_gradients(plain, loss_by_document, data)
    engine.close()
    tolerance = 1e-4 if device == "cpu" else 0.1
    for name, gradient in expected.items():
        assert (actual[name].cpu() - gradient).norm() <= tolerance * gradient.norm(), name


@pytest.mark.thorough
@pytest.mark.parametrize("family", SMALL)
def test_packed_documents_and_shared_prefixes_get_plain_pytorchs_gradient(on_kernels, family):  # noqa: F811
    on_kernels(gradients_with_kernels, family)


def checks_of(device, family):
    uses.clear()
    engine, _ = _start(device, family)
    engine.forward_backward(gradloom.causal_lm_loss, [rows_of([3, 9])])
    engine.close()
    own = [
        use for use in uses if use.tokens[0][0] == engine.dtype and use.tokens[0][1] in ((2, 16), (2, 32), (64,), (96,))
    ]
    assert len(own) == 2 and [check_recurrence(use, torch.device(device)) for use in own] == [None, None]
    # A kernel that lets a state run on into the next document.
    with patch.object(fla, "_bounds", lambda *_: {}):
        assert all("over packed documents" in check_recurrence(use, torch.device(device)) for use in own)


def doctors_check(device, name):
    if device == "cpu":
        for_the_interpreter()
    use = RECURRENCES[name]
    if device == "cpu":  # The interpreter has no bf16.
        tokens, weights = (tuple((torch.float32, shape) for _, shape in specs) for specs in (use.tokens, use.weights))
        use = use._replace(tokens=tokens, weights=weights)
    return recurrence(SimpleNamespace(device=torch.device(device)), use)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENCES)
def test_doctors_checks_pass(on_kernels, name):  # noqa: F811
    assert on_kernels(doctors_check, name) == Answer("passed", "equals the model's own function")


@pytest.mark.slow
@pytest.mark.parametrize("family", SMALL)
def test_the_check_passes_the_kernels_and_finds_a_leak(on_kernels, family):  # noqa: F811
    on_kernels(checks_of, family)
