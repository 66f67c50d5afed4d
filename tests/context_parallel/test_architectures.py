"""Every causal architecture in transformers: packed, and under `cp=2`, it is right or it is refused."""

import copy
import warnings

import pytest

import gradloom
from gradloom import UsageError
from gradloom.testing import plain_gradients
from tests.checkpoint.architectures import VOCABULARY, tiny_config, tiny_model
from tests.context_parallel.common import rows_of, start
from tests.model.verdicts import NOT_BUILT, REFUSED_UNDER_CP, check_verdicts, compare, dtype_of, each_share
from tests.tiny import loss_by_document

EXPECTED = {"refused": REFUSED_UNDER_CP, "not built": NOT_BUILT}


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


def verdict(kind, cp):
    with warnings.catch_warnings(action="ignore"):
        try:
            model = _model(kind).to(dtype_of(kind))
            expected = plain_gradients(copy.deepcopy(model), loss_by_document, _batches())
        except Exception:
            return "not built"
        try:
            if cp == 1:
                return compare(plain_gradients(model, gradloom.causal_lm_loss, _batches()), expected)
            engine = start(model)
            ours = engine.forward_backward(gradloom.causal_lm_loss, _batches()).loss, engine.full_gradients()
        except UsageError as error:
            assert type(model).__name__ in str(error), error
            return "refused"
        engine.close()
    return compare(ours, expected)


@pytest.mark.slow
@each_share
@pytest.mark.parametrize("cp", [1, 2], ids=["packed", "cp"])
def test_every_architecture(ranks, cp, share):
    check_verdicts(lambda kind: ranks.run(cp, verdict, kind, cp)[0], EXPECTED, share)
