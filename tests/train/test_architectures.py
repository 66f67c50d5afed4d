"""`gradloom train`, with chats and default flags, on a tiny model of every causal architecture."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from gradloom import load_gradients
from gradloom.audit.verify.plain import without_dropout
from gradloom.cli.main import main
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from tests.checkpoint.architectures import causal_kinds, tiny_model
from tests.data.helpers import chat, write_jsonl
from tests.train.support import plain_chat_gradients

CHATS = [chat("Hi", "Hello."), chat("What is a loom?", "A frame for weaving."), chat("And weft?", "The cross thread.")]
QUICK = ("gemma4_text",)
# By default one routes at random, and the other builds new layers, with dropout, when it meets a short sequence.
CHANGES = {"phimoe": {"router_jitter_noise": 0.0}, "big_bird": {"attention_type": "original_full"}}
REFUSED = {
    **dict.fromkeys(("cpmant", "prophetnet", "xlm", "xlnet"), "not a causal language model"),
    # Their causal classes save only the text's config, which transformers' own auto classes don't load either.
    **dict.fromkeys(("emu3", "mllama"), "_text_model model"),
    "git": "needs one row of logits for each token",
}
# These have no oracle: `tiny_model` can't shrink them, or what it makes doesn't run in plain PyTorch.
UNTESTED = {
    *("blt", "cohere_compass_text", "dory", "dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant"),
    *("gemma4_unified_assistant", "kolibri1_1", "musicgen", "musicgen_melody", "qwen4_exp", "qwen4_exp_text", "zamba"),
    *("bailing_hybrid", "kimi_linear", "mimo_v2_flash", "reformer", "xmod", "zamba2"),
}
KINDS = [kind for kind in causal_kinds() if kind not in UNTESTED]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
def test_every_architecture_is_right_or_refused(kind, tmp_path, capsys):
    changes = dict(CHANGES.get(kind, {}))
    if kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind == "bert-generation":
        changes["is_decoder"] = True
    model = tiny_model(kind, **changes)
    for name, param in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 scales no scores, and so sharp a softmax magnifies rounding.
            param.data /= 8
    _, gradients = plain_chat_gradients(without_dropout(model), CHATS)
    model.save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    paths = {"model": "start", "data": write_jsonl(tmp_path / "chats.jsonl", CHATS), "out": "run", "cache-dir": "cache"}
    flags = [f"--{name}={tmp_path / path}" for name, path in paths.items()]
    code = main(["train", *flags, "--nproc=1", "--device=cpu", "--no-dropout", "--save-wgrads-interval=1"])
    error = capsys.readouterr().err
    if kind in REFUSED:
        assert code != 0 and REFUSED[kind] in error
        return
    assert code == 0, error
    assert_gradients_equal(load_gradients(tmp_path / "run/gradients/step_0000001").wgrads, gradients)
