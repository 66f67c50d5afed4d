"""Every causal architecture in transformers: `verify` raises no false alarm, in its activations or its gradients."""

import re
import warnings

import pytest

import gradloom
from gradloom import GradloomError, Layout
from gradloom.model.experts import find_moe_layers
from tests.checkpoint.architectures import causal_kinds
from tests.model.verdicts import (
    NOT_BUILT,
    REFUSED_UNDER_CP,
    REFUSED_UNDER_PP,
    expected_verdict,
    sweep_batches,
    sweep_model,
)

LAYOUTS = {"tp": {"tp": 2, "sequence_parallel": True}, "cp": {"cp": 2}, "pp": {"pp": 2}}
# `causal_lm_loss` refuses GIT and ProphetNet. Reformer runs only in evaluation, and is refused under each axis.
NOT_RUN = NOT_BUILT.replace("reformer", "git prophetnet")
EXPECTED = {
    "tp": {"not built": NOT_RUN, "refused": "big_bird falcon falcon_mamba jetmoe mamba reformer"},
    "cp": {"not built": NOT_RUN, "refused": f"{REFUSED_UNDER_CP} reformer"},
    "pp": {"not built": NOT_RUN, "refused": f"{REFUSED_UNDER_PP} reformer"},
}


def _verify(kind, axis):
    """Returns the verdict, and the text that explains it."""
    with warnings.catch_warnings(action="ignore"):
        try:
            model = sweep_model(kind)
            gradloom.causal_lm_loss(model, sweep_batches()[0])
        except Exception as error:
            return "not built", repr(error)
        layout = Layout(**LAYOUTS[axis], ep=2 if axis == "cp" and find_moe_layers(model) else 1)
        try:
            report = gradloom.verify(model, gradloom.causal_lm_loss, sweep_batches()[1:], layout, timeout=120)
        except GradloomError as error:
            assert re.search(rf"\b({axis}|ep)\b|parallelism", str(error)), error
            return "refused", str(error)
    assert any(tensor.kind == "activation" for tensor in report.tensors.values()), str(report)
    return "equal" if report.ok else "differs", str(report)


@pytest.mark.parametrize("axis", LAYOUTS)
@pytest.mark.parametrize("kind", causal_kinds())
@pytest.mark.tiers(
    thorough=[
        "opt-tp",  # Flattened tokens.
        "opt-cp",  # Positions that the samples share.
        "longcat_flash-cp",  # Experts without weights.
        "bart-pp",  # A loss that doesn't shift its labels.
        *(["ergo-pp"] if "ergo" in causal_kinds() else []),  # A norm inside experts. transformers 5.17 lacks it.
        "gpt_neo-tp",  # Blocks that return their attention's weights.
        "recurrent_gemma-tp",  # Modules that keep their last results.
    ],
    slow=len(causal_kinds()),
)
def test_is_equal_or_refused(ranks, kind, axis):
    verdict, explanation = ranks.run(2, _verify, kind, axis)[0]
    assert verdict == expected_verdict(EXPECTED[axis], kind), explanation
