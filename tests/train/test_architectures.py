"""`gradloom train`, with chats and default flags, on a tiny model of every causal architecture."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForTextToWaveform
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from gradloom import load_gradients
from gradloom.audit.verify.plain import without_dropout
from gradloom.cli.main import main
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from tests.checkpoint.architectures import causal_kinds, tiny_model
from tests.data.helpers import chat, write_jsonl
from tests.train.support import plain_chat_gradients
from tests.train.tiny_configs import CONFIGS

CHATS = [chat("Hi", "Hello."), chat("What is a loom?", "A frame for weaving."), chat("And weft?", "The cross thread.")]
QUICK = ("blt", "gemma4_text")
# By default one routes at random, and the other builds new layers, with dropout, when it meets a short sequence.
CHANGES = {"phimoe": {"router_jitter_noise": 0.0}, "big_bird": {"attention_type": "original_full"}}
REFUSED = {
    **dict.fromkeys(("cpmant", "prophetnet", "xlm", "xlnet"), "not a causal language model"),
    # These take another model's states, or audio codes, so transformers can't run them on text either.
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "not a causal language model"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "not a causal language model"),
    # Their causal classes save only the text's config, which transformers' own auto classes don't load either.
    **dict.fromkeys(("emu3", "mllama"), "_text_model model"),
    "git": "needs one row of logits for each token",
}
AUTO_CLASS = {
    "mistral4": AutoModelForImageTextToText,
    **dict.fromkeys(("musicgen", "musicgen_melody"), AutoModelForTextToWaveform),
}
KINDS = sorted({*causal_kinds(), *CONFIGS})


def model_of(kind):
    if kind in CONFIGS:
        config = AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]))
        torch.manual_seed(0)
        model = AUTO_CLASS.get(kind, AutoModelForCausalLM).from_config(config)
        for param in model.parameters():
            param.data += torch.randn_like(param) / 50
        return model
    changes = dict(CHANGES.get(kind, {}))
    if kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind == "bert-generation":
        changes["is_decoder"] = True
    return tiny_model(kind, **changes)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
def test_every_architecture_is_right_or_refused(kind, tmp_path, capsys):
    if kind == "gemma3n":
        pytest.importorskip("timm", reason="transformers builds its vision tower with timm")
    model = model_of(kind)
    for name, param in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 scales no scores, and so sharp a softmax magnifies rounding.
            param.data /= 8
    gradients = {} if kind in REFUSED else plain_chat_gradients(without_dropout(model), CHATS)[1]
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
    # Gemma 3n calls the embedders of its frozen towers on text too, and discards their results.
    for name in list(gradients):
        if name.startswith(("model.embed_audio.", "model.embed_vision.")):
            assert not gradients.pop(name).any()
    assert_gradients_equal(load_gradients(tmp_path / "run/gradients/step_0000001").wgrads, gradients)
