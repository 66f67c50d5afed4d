"""Every causal architecture in transformers: under `tp=2` it is right or it is refused."""

import copy
import warnings
from collections import Counter

import pytest
import torch

from gradloom import UsageError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_config, tiny_model
from tests.tensor_parallel.common import batches, start

LEAST = 110


def _batches():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches()]


def _model(kind):
    config = vars(tiny_config(kind))
    changes = {key: 3 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    changes |= {key: True for key in ("is_decoder", "output_router_logits") if key in config}
    return tiny_model(kind, **changes).eval()


def _loss(model, batch):
    """With the routers' loss, where the model has one."""
    result = model(**batch, use_cache=False)
    loss = torch.nn.functional.cross_entropy(result.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
    routers = getattr(result, "aux_loss", None)
    return loss + routers if isinstance(routers, torch.Tensor) else loss


def verdict(kind, sequence_parallel, dtype=torch.float32):
    """ "equal" only if layers of its blocks are cut, and the sequence is split where that was asked for."""
    with warnings.catch_warnings(action="ignore"):
        try:
            model = _model(kind).to(dtype)
            if dtype == torch.float64:
                model.set_experts_implementation("eager")
            loss, expected = plain_gradients(copy.deepcopy(model), _loss, _batches())
        except Exception:
            return "not built" if dtype == torch.float32 else f"WRONG: {kind}"
        try:
            engine = start(model, sequence_parallel=sequence_parallel)
        except UsageError as error:
            assert "tp" in str(error), error
            return "refused"
        ours = engine.forward_backward(_loss, _batches()).loss, engine.full_gradients()
    try:
        assert float(ours[0]) == pytest.approx(float(loss), rel=1e-5)
        assert_gradients_equal(ours[1], expected)
    except AssertionError as error:
        # Gemma 4 doesn't scale its scores, which magnifies rounding. A real difference would stay in fp64.
        if dtype == torch.float32:
            return verdict(kind, sequence_parallel, torch.float64)
        return f"WRONG: {kind}: {str(error)[:300]}"
    plan = engine.tensor_parallel.plan
    if not plan.blocks:
        return "equal, but its blocks are whole"
    return "equal" if plan.sequence_parallel == sequence_parallel else "equal, but not split"


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_every_architecture(ranks, sequence_parallel):
    verdicts = {kind: ranks.run(2, verdict, kind, sequence_parallel)[0] for kind in causal_kinds()}
    counts = Counter(verdicts.values())
    print(counts, verdicts)
    assert all(found.startswith(("equal", "refused", "not built")) for found in counts)
    assert counts["equal"] >= LEAST
