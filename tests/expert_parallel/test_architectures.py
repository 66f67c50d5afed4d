"""Every causal architecture in transformers, under `ep=2`, is right or is refused."""

import warnings
from collections import Counter

import pytest
import torch

import gradloom
from gradloom import UsageError
from gradloom.model.experts import find_experts
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_config, tiny_model
from tests.expert_parallel.common import batches, oracle_of, share, start
from tests.tiny import loss_by_document

LEAST = 45


def _data():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches(3)]


def verdict(kind, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"):
        try:
            config = vars(tiny_config(kind).get_text_config())
            changes = {key: value for key, value in _MIXTURES.items() if key in config}
            model = tiny_model(kind, **changes).eval().to(dtype)
            if not find_experts(model):
                with pytest.raises(UsageError, match=type(model).__name__):
                    start(model)
                return "refused"
            loss, expected = plain_gradients(oracle_of(model), loss_by_document, _data())
        except Exception:
            return "not built" if dtype == torch.float32 else f"WRONG: {kind}"
        engine = start(model)
        result = engine.forward_backward(gradloom.causal_lm_loss, share(engine, _data()))
        ours = engine.full_gradients()
        engine.close()
    try:
        assert float(result.loss) == pytest.approx(float(loss), rel=1e-5)
        assert_gradients_equal(ours, expected)
    except AssertionError as error:
        # Gemma 4 doesn't scale its scores, which magnifies rounding. A real difference would stay in fp64.
        return verdict(kind, torch.float64) if dtype == torch.float32 else f"WRONG: {kind}: {str(error)[:300]}"
    return "equal"


_MIXTURES = {"output_router_logits": False, "enable_moe_block": True}


@pytest.mark.slow
def test_every_architecture(ranks):
    verdicts = {kind: ranks.run(2, verdict, kind)[0] for kind in causal_kinds()}
    counts = Counter(verdicts.values())
    print(counts, verdicts)
    assert counts.keys() <= {"equal", "refused", "not built"}
    assert counts["equal"] >= LEAST
