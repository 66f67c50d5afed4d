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

# No tiny model of these runs in plain PyTorch on tokens alone.
NOT_BUILT = """
    bailing_hybrid blt cohere_compass_text dory dots3_note dots3_note_text gemma3n gemma4_assistant
    gemma4_unified_assistant kimi_linear kolibri1_1 mimo_v2_flash musicgen musicgen_melody qwen4_exp qwen4_exp_text
    reformer xmod zamba zamba2
"""
REFUSED_UNDER_CP = """
    bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom camembert cpmant data2vec-text deepseek_v4 doge
    git gpt_neo gpt_neox_japanese inkling2_loop_text inkling2_text inkling_text marian mbart megatron-bert mpt mvp
    openai-gpt pegasus plbart prophetnet rembert roberta roberta-prelayernorm roformer trocr xglm xlm xlm-roberta
    xlm-roberta-xl xlnet
"""
REFUSED_UNDER_PP = "hrm_text roformer xlm"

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
    kinds = causal_kinds()[share::SHARES]
    expected = {kind: expected_verdict(table, kind, default) for kind in kinds}
    assert {kind: verdict_of(kind) for kind in kinds} == expected


def expected_verdict(table, kind, default="equal"):
    return next((verdict for verdict, kinds in table.items() if kind in kinds.split()), default)


def sweep_batches():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches(3)]


def sweep_model(kind):
    config = vars(tiny_config(kind))
    changes = {key: 3 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    changes |= {key: True for key in ("is_decoder", "output_router_logits") if key in config}
    return tiny_model(kind, **changes).eval()
