"""Every causal architecture in transformers: packed, and under `cp=2`, it is right or it is refused."""

import copy
import warnings
from collections import Counter

import pytest
import torch

import gradloom
from gradloom import UsageError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_config, tiny_model
from tests.context_parallel.common import rows_of, start
from tests.tiny import loss_by_document

PACKED, CUT = 110, 100


def _batches():
    batches = [rows_of([2, 1, 17, 11], [14, 14, 3]), rows_of([23])]
    for batch in batches:  # No special token, as a model may take one for padding.
        batch["input_ids"] = (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)
    del batches[1]["position_ids"]
    return batches


def _model(kind):
    """A decoder whose windows are shorter than a rank's share, and that adds no loss of its own."""
    config = vars(tiny_config(kind))
    changes = {key: 3 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    changes |= {key: value for key, value in (("is_decoder", True), ("output_router_logits", False)) if key in config}
    return tiny_model(kind, **changes).eval()


def verdict(kind, cut, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"):
        try:
            model = _model(kind).to(dtype)
            loss, expected = plain_gradients(copy.deepcopy(model), loss_by_document, _batches())
        except Exception:
            return "not built" if dtype == torch.float32 else f"WRONG: {kind}"
        try:
            engine = start(model) if cut else None
            if engine:
                ours = engine.forward_backward(gradloom.causal_lm_loss, _batches()).loss, engine.full_gradients()
            else:
                ours = plain_gradients(model, gradloom.causal_lm_loss, _batches())
        except UsageError as error:
            assert type(model).__name__ in str(error), error
            return "refused"
    try:
        assert float(ours[0]) == pytest.approx(float(loss), rel=1e-5)
        assert_gradients_equal(ours[1], expected)
    except AssertionError as error:
        # Gemma 4 doesn't scale its scores, which magnifies rounding. A real difference would stay in fp64.
        return verdict(kind, cut, torch.float64) if dtype == torch.float32 else f"WRONG: {kind}: {str(error)[:300]}"
    return "equal"


@pytest.mark.slow
@pytest.mark.parametrize(("cut", "least"), [(False, PACKED), (True, CUT)], ids=["packed", "cp"])
def test_every_architecture(ranks, cut, least):
    verdicts = {kind: ranks.run(1 + cut, verdict, kind, cut)[0] for kind in causal_kinds()}
    counts = Counter(verdicts.values())
    print(counts, verdicts)
    assert counts.keys() <= {"equal", "refused", "not built"}
    assert counts["equal"] >= least
