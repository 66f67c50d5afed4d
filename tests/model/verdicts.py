"""What the sweeps over all of transformers' causal architectures have in common.

A sweep has a table of the architectures that it expects to be refused, or that it can't run. Every other one must
equal plain PyTorch.
"""

import pytest
import torch

from gradloom.testing import assert_gradients_equal
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_config, tiny_model
from tests.expert_parallel.common import batches

SHARES = 4
each_share = pytest.mark.parametrize("share", range(SHARES))

# These don't scale their attention scores, which magnifies rounding beyond the tolerance for fp32.
_IN_FP64 = {"gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"}


def dtype_of(kind):
    return torch.float64 if kind in _IN_FP64 else torch.float32


def compare(ours, expected):
    """Each is a loss and its gradients."""
    try:
        assert float(ours[0]) == pytest.approx(float(expected[0]), rel=1e-5)
        assert_gradients_equal(ours[1], expected[1])
    except AssertionError as error:
        return f"wrong: {str(error)[:300]}"
    return "equal"


def check_verdicts(verdict_of, table, share, default="equal"):
    """`table` maps a verdict to the names of its architectures, as one text."""
    listed = {kind: verdict for verdict, kinds in table.items() for kind in kinds.split()}
    kinds = causal_kinds()[share::SHARES]
    assert {kind: verdict_of(kind) for kind in kinds} == {kind: listed.get(kind, default) for kind in kinds}


def sweep_batches():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches(3)]


def sweep_model(kind):
    config = vars(tiny_config(kind))
    changes = {key: 3 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    changes |= {key: True for key in ("is_decoder", "output_router_logits") if key in config}
    return tiny_model(kind, **changes).eval()
