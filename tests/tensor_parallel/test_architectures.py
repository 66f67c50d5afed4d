"""Every causal architecture in transformers has its expected verdict under `tp=2`.

One that no table here names must give plain PyTorch's gradient, with most of its blocks' weights sharded, and with its
sequence sharded if that was asked for. The tables are those of transformers 5.27.
"""

import copy
import re
import warnings

import pytest
import torch

from gradloom import UsageError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import VOCABULARY, causal_kinds, tiny_config, tiny_model
from tests.tensor_parallel.common import batches, start

# No tiny model of these runs in plain PyTorch on tokens alone.
NOT_BUILT = """bailing_hybrid blt cohere_compass_text dory dots3_note dots3_note_text gemma3n gemma4_assistant
    gemma4_unified_assistant kimi_linear kolibri1_1 mimo_v2_flash musicgen musicgen_melody qwen4_exp qwen4_exp_text
    reformer xmod zamba zamba2"""
NO_RIGHT_PLAN = "no way of sharding its blocks gave the right gradient.*Pass one.*or use tp=1"
NO_PROBE = "a small copy of it doesn't run.*Pass one.*or use tp=1"
REFUSED = {
    "big_bird": NO_PROBE,
    "falcon": NO_RIGHT_PLAN,
    "falcon_mamba": NO_RIGHT_PLAN,
    "jetmoe": NO_RIGHT_PLAN,
    "mamba": NO_RIGHT_PLAN,
    "prophetnet": NO_PROBE,
}
# Their blocks need all tokens.
SEQUENCE_NOT_SHARDED = """deepseek_v4 gemma3n_text gpt_neox_japanese hy_v4 inkling2_loop_text
    inkling2_text openai-gpt xlm zaya"""
MOSTLY_REPLICATED = """dbrx git inkling2_loop_text inkling2_text inkling_text jamba phi4_multimodal
    qwen4 qwen4_moe qwen4_moe_text qwen4_text xlnet zaya"""
# In these, fp32's rounding alone exceeds the tolerance. Gemma 4 doesn't scale its attention scores.
IN_FP64 = "cpmant gemma4_text gemma4_unified gemma4_unified_text"


def _batches():
    # No special token, as a model may take one for padding.
    return [{"input_ids": (batch["input_ids"] * 5 + 20) % (VOCABULARY - 32)} for batch in batches()]


def _model(kind):
    config = vars(tiny_config(kind))
    changes = {key: 3 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    changes |= {key: True for key in ("is_decoder", "output_router_logits") if key in config}
    model = tiny_model(kind, **changes).eval()
    if kind in IN_FP64.split():
        model.double().set_experts_implementation("eager")
    return model


def _loss(model, batch):
    """With the routers' loss, where the model has one."""
    result = model(**batch, use_cache=False)
    loss = torch.nn.functional.cross_entropy(result.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
    routers = getattr(result, "aux_loss", None)
    return loss + routers if isinstance(routers, torch.Tensor) else loss


def verdict(kind, sequence_parallel):
    """Raises if the loss or a gradient differs from plain PyTorch's."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            model = _model(kind)
            loss, expected = plain_gradients(copy.deepcopy(model), _loss, _batches())
        except Exception:
            return "not built"
        try:
            engine = start(model, sequence_parallel=sequence_parallel)
        except UsageError as error:
            return f"refused: {error}"
        assert float(engine.forward_backward(_loss, _batches()).loss) == pytest.approx(float(loss), rel=1e-5)
        assert_gradients_equal(engine.full_gradients(), expected)
    plan = engine.tensor_parallel.plan
    notes = ["equal"]
    if not plan.blocks or any("of the blocks' weights replicated" in str(warning.message) for warning in caught):
        notes.append("mostly replicated")
    if sequence_parallel and not (plan.blocks and plan.sequence_parallel):
        notes.append("sequence not sharded")
    return ", ".join(notes)


def expected_verdict(kind, sequence_parallel):
    """A regular expression."""
    if kind in NOT_BUILT.split():
        return "not built"
    if kind in REFUSED:
        return f"refused: .*{REFUSED[kind]}.*"
    notes = ["equal"]
    if kind in MOSTLY_REPLICATED.split():
        notes.append("mostly replicated")
    if sequence_parallel and kind in SEQUENCE_NOT_SHARDED.split():
        notes.append("sequence not sharded")
    return ", ".join(notes)


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("kind", causal_kinds())
def test_every_architecture(ranks, kind, sequence_parallel):
    found = ranks.run(2, verdict, kind, sequence_parallel)[0]
    assert re.fullmatch(expected_verdict(kind, sequence_parallel), found), found
