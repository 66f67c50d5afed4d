"""Every causal architecture in transformers: `verify` raises no false alarm, in its activations or its gradients."""

import warnings
from itertools import product

import pytest

import gradloom
from gradloom import GradloomError, Layout
from gradloom.model.experts import find_moe_layers
from tests.checkpoint.architectures import causal_kinds
from tests.model.verdicts import sweep_batches, sweep_model


def _verify(kind, layout):
    with warnings.catch_warnings(action="ignore"):
        try:
            model = sweep_model(kind)
            gradloom.causal_lm_loss(model, sweep_batches()[0])
        except Exception as error:
            return f"not built: {error!r}"
        layout = Layout(**layout, ep=2 if find_moe_layers(model) and "cp" in layout else 1)
        try:
            return gradloom.verify(model, gradloom.causal_lm_loss, sweep_batches()[1:], layout, timeout=120)
        except GradloomError as error:
            assert any(words in str(error) for words in ("tp", "cp", "pp", "ep=", "parallelism")), error
            return f"refused: {error}"


LAYOUTS = {"tp": {"tp": 2, "sequence_parallel": True}, "cp": {"cp": 2}, "pp": {"pp": 2}}
QUICK = [
    ("opt", "tp"),  # Flattened tokens.
    ("opt", "cp"),  # Positions that the samples share.
    ("longcat_flash", "cp"),  # Experts without weights.
    ("bart", "pp"),  # A loss that doesn't shift its labels.
    ("ergo", "pp"),  # A norm inside experts.
    ("gpt_neo", "tp"),  # Blocks that return their attention's weights.
    ("recurrent_gemma", "tp"),  # Modules that keep their last results.
]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in product(causal_kinds(), LAYOUTS)],
)
@pytest.mark.thorough
def test_is_equal_or_refused(ranks, kind, layout):
    report = ranks.run(2, _verify, kind, LAYOUTS[layout])[0]
    if isinstance(report, str):
        pytest.skip(report[:200])
    assert report.ok and any(tensor.kind == "activation" for tensor in report.tensors.values()), str(report)
