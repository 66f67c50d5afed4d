"""`gradloom train`, with chats and default flags, on a tiny model of every causal architecture."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from gradloom import load_gradients
from gradloom.audit.verify.plain import without_dropout
from gradloom.cli.main import main
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from tests.checkpoint.architectures import CannotShrink, causal_kinds, tiny_model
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


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in causal_kinds()]
)
def test_every_architecture_is_right_or_refused(kind, tmp_path, capsys):
    changes = dict(CHANGES.get(kind, {}))
    if kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind == "bert-generation":
        changes["is_decoder"] = True
    try:
        model = tiny_model(kind, **changes)
    except CannotShrink as error:
        pytest.skip(str(error))
    for name, param in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 scales no scores, and so sharp a softmax magnifies rounding.
            param.data /= 8
    try:
        _, gradients = plain_chat_gradients(without_dropout(model), CHATS)
    except Exception as error:
        pytest.skip(f"its tiny model doesn't run in plain PyTorch: {error!r}")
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
