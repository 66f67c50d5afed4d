"""Every causal architecture in transformers, under `ep=2`, is right or is refused."""

import warnings

import pytest

import gradloom
from gradloom import UsageError
from gradloom.model.experts import find_experts
from gradloom.testing import plain_gradients
from tests.checkpoint.architectures import VOCABULARY, tiny_config, tiny_model
from tests.expert_parallel.common import batches, oracle_of, start
from tests.expert_parallel.common import share as own_batches
from tests.model.verdicts import check_verdicts, compare, dtype_of, each_share
from tests.tiny import loss_by_document

EXPECTED = {}
_MOE_SETTINGS = {"output_router_logits": False, "enable_moe_block": True}


def _data():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches(3)]


def verdict(kind):
    with warnings.catch_warnings(action="ignore"):
        try:
            config = vars(tiny_config(kind).get_text_config())
            changes = {key: value for key, value in _MOE_SETTINGS.items() if key in config}
            model = tiny_model(kind, **changes).eval().to(dtype_of(kind))
            expected = plain_gradients(oracle_of(model), loss_by_document, _data()) if find_experts(model) else None
        except Exception:
            return "not built"
        try:
            engine = start(model)
        except UsageError as error:
            assert f"{type(model).__name__} has none that use transformers' experts interface" in str(error)
            return "refused"
        loss = engine.forward_backward(gradloom.causal_lm_loss, own_batches(engine, _data())).loss
        gradients = engine.full_gradients()
        engine.close()
    return compare((loss, gradients), expected)


@pytest.mark.slow
@each_share
def test_every_architecture(ranks, share):
    check_verdicts(lambda kind: ranks.run(2, verdict, kind)[0], EXPECTED, share, default="refused")
