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

EXPECTED = {
    "equal": """
        afmoe aria_text axk1 axk2 beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ergo
        ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss granitemoe
        granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling2_loop_text inkling2_text
        inkling_text jamba kolibri1 laguna lara_mini lfm2_moe longcat_flash mellum minicpm5_moe minimax minimax_m2
        minimax_m3_vl_text mixtral nemotron_h olmoe param2moe phimoe qwen2_moe qwen3_5_moe qwen3_5_moe_text qwen3_moe
        qwen3_next qwen4_moe qwen4_moe_text sarvam_mla sarvam_moe solar_open zaya llama4 llama4_text
    """,
    "not built": """
        bailing_hybrid blt cohere_compass_text dory dots3_note dots3_note_text gemma3n gemma4_assistant
        gemma4_unified_assistant kimi_linear kolibri1_1 mimo_v2_flash musicgen musicgen_melody qwen4_exp qwen4_exp_text
        zamba
    """,
}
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
