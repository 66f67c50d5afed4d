"""Every causal architecture in transformers: under `pp=2` it is right or it is refused."""

import copy
import re
import warnings
from contextlib import suppress

import pytest
import torch

import gradloom
from gradloom import GradloomError
from gradloom.testing import plain_gradients
from tests.model.verdicts import (
    NOT_BUILT,
    REFUSED_UNDER_PP,
    check_verdicts,
    compare,
    dtype_of,
    each_share,
    sweep_batches,
    sweep_model,
)
from tests.pipeline.common import start
from tests.tiny import loss_by_document, own_loss

EXPECTED = {"refused": REFUSED_UNDER_PP, "not built": NOT_BUILT}


def _loss(model, batch):
    """As a user would call it, with its default cache. With the routers' loss, where it has one."""
    result = model(**batch)
    loss = torch.nn.functional.cross_entropy(result.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
    routers = getattr(result, "aux_loss", None)
    return loss + routers if isinstance(routers, torch.Tensor) else loss


def _expected(plain):
    """For each loss function that works in one process."""
    has_routers, found = getattr(plain.config, "output_router_logits", False), {}
    oracles = {gradloom.causal_lm_loss: own_loss if has_routers else loss_by_document, _loss: _loss}
    for ours, oracle in oracles.items():
        with suppress(Exception):
            ours(plain, sweep_batches()[0])
            found[ours] = plain_gradients(plain, oracle, sweep_batches())
    return found


def verdict(kind):
    with warnings.catch_warnings(action="ignore"):
        try:
            model = sweep_model(kind).to(dtype_of(kind))
        except Exception:
            return "not built"
        if not (expected := _expected(copy.deepcopy(model))):
            return "not built"
        results = {}
        try:
            engine = start(model)
            for loss_fn in expected:
                results[loss_fn] = engine.forward_backward(loss_fn, sweep_batches()).loss, engine.full_gradients()
                engine.zero_grad()
        except GradloomError as error:
            assert re.search(r"\bpp\b", str(error)), error
            return "refused"
        engine.close()
    verdicts = [compare(results[loss_fn], expected[loss_fn]) for loss_fn in expected]
    return next((each for each in verdicts if each != "equal"), "equal")


@pytest.mark.slow
@each_share
def test_every_architecture(ranks, share):
    check_verdicts(lambda kind: ranks.run(2, verdict, kind)[0], EXPECTED, share)
