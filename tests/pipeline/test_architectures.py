"""Every causal architecture in transformers: under `pp=2` it is right or it is refused."""

import copy
import warnings
from collections import Counter
from contextlib import suppress

import pytest
import torch

import gradloom
from gradloom import GradloomError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_config, tiny_model
from tests.expert_parallel.common import batches
from tests.pipeline.common import start
from tests.tiny import loss_by_document

LEAST = 120


def _batches():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches(3)]


def _model(kind):
    config = vars(tiny_config(kind))
    changes = {key: 3 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    changes |= {key: True for key in ("is_decoder", "output_router_logits") if key in config}
    return tiny_model(kind, **changes).eval()


def _loss(model, batch):
    """As a user would call it, with its default cache. With the routers' loss, where it has one."""
    result = model(**batch)
    loss = torch.nn.functional.cross_entropy(result.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
    routers = getattr(result, "aux_loss", None)
    return loss + routers if isinstance(routers, torch.Tensor) else loss


def _expected(plain):
    """For each loss function that works in one process."""
    has_routers, found = getattr(plain.config, "output_router_logits", False), {}
    oracles = {gradloom.causal_lm_loss: gradloom.causal_lm_loss if has_routers else loss_by_document, _loss: _loss}
    for ours, oracle in oracles.items():
        with suppress(Exception):
            ours(plain, _batches()[0])
            found[ours] = plain_gradients(plain, oracle, _batches())
    return found


def verdict(kind, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"):
        try:
            model = _model(kind).to(dtype)
        except Exception:
            return "not built"
        if not (expected := _expected(copy.deepcopy(model))):
            return "not built" if dtype == torch.float32 else f"WRONG: {kind}"
        try:
            engine, found = start(model), {}
            for loss_fn in expected:
                found[loss_fn] = engine.forward_backward(loss_fn, _batches()).loss, engine.full_gradients()
                engine.zero_grad()
        except GradloomError as error:
            assert "pp" in str(error), error
            return f"refused: {str(error)[:120]}"
        except Exception as error:
            return f"WRONG: {kind}: {error!r}"
        engine.close()
    try:
        for loss_fn, (loss, gradients) in expected.items():
            assert float(found[loss_fn][0]) == pytest.approx(float(loss), rel=1e-5)
            assert_gradients_equal(found[loss_fn][1], gradients)
    except AssertionError as error:
        # Gemma 4 doesn't scale its scores, which magnifies rounding. A real difference would stay in fp64.
        return verdict(kind, torch.float64) if dtype == torch.float32 else f"WRONG: {kind}: {str(error)[:300]}"
    return "equal"


@pytest.mark.slow
def test_every_architecture(ranks):
    verdicts = {kind: ranks.run(2, verdict, kind)[0] for kind in causal_kinds()}
    counts = Counter(found.partition(":")[0] for found in verdicts.values())
    print(counts, {kind: found for kind, found in verdicts.items() if found != "equal"})
    assert counts.keys() <= {"equal", "refused", "not built"}
    assert counts["equal"] >= LEAST
