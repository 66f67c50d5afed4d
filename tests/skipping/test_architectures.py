"""Every causal architecture in transformers is right with both options on, whether it skips or not."""

import copy
import warnings

import pytest

import gradloom
from gradloom.testing import plain_gradients
from tests.checkpoint.architectures import VOCABULARY
from tests.model.verdicts import NOT_BUILT, REFUSED_UNDER_CP, check_verdicts, compare, dtype_of, each_share, sweep_model
from tests.skipping.common import conversations, stacked
from tests.tiny import own_loss

EXPECTED = {
    "not built": f"{NOT_BUILT} git",  # GIT doesn't run on these batches in plain PyTorch.
    # In a direct call, the Gemmas' wrappers prepare dense masks, and OPT counts its positions from its padding.
    "computes every token": f"{REFUSED_UNDER_CP} gemma3 gemma4 gemma4_unified opt",
}


def _batches():
    # No special token, as a model may take one for padding.
    batches = [stacked(conversations()), stacked(conversations(1), left=2)]
    return [batch | {"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches]


def verdict(kind):
    with warnings.catch_warnings(action="ignore"):
        try:
            model = sweep_model(kind).to(dtype_of(kind))
            expected = plain_gradients(copy.deepcopy(model), own_loss, _batches())
        except Exception:
            return "not built"
        engine = gradloom.parallelize(model)
        ours = engine.forward_backward(own_loss, _batches()).loss, engine.full_gradients()
        skipped = engine.skipped_share()
        engine.close()
    result = compare(ours, expected)
    return "computes every token" if result == "equal" and not skipped else result


@pytest.mark.slow
@each_share
def test_every_architecture(share):
    check_verdicts(verdict, EXPECTED, share)
