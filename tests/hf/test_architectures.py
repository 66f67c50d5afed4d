"""Exports of every architecture, against transformers' own save_pretrained."""

import re

import pytest
import torch
import transformers

import gradloom
from gradloom.core.errors import UsageError
from gradloom.hf.assembly import assemble
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.loading import find_model
from gradloom.hf.source import weights_for
from tests.checkpoint.architectures import causal_kinds, multimodal_kinds, tiny_config, tiny_model
from tests.checkpoint.common import assert_same, assert_same_model, engine_for, files

QUICK = ("mixtral", "gpt_neox", "gemma3", "qwen3_vl_moe")
CAUSAL, MULTIMODAL = "AutoModelForCausalLM", "AutoModelForMultimodalLM"

# Every architecture must pass, except as these tables say.
NO_TINY_CAUSAL = """
    blt cohere_compass_text dory dots3_note dots3_note_text gemma3n gemma4_assistant gemma4_unified_assistant
    kolibri1_1 musicgen musicgen_melody qwen4_exp qwen4_exp_text zamba
""".split()  # noqa: SIM905
NO_TINY_MULTIMODAL = """
    apertus1p5 chameleon cohere_compass deepseek_ocr2 dots3_note emu3 ernie4_5_vl_moe evolla fast_vlm florence2
    fun_asr_nano gemma3n granite4_vision granite_speech granite_speech_plus inkling2 inkling2_loop inkling_mm_model
    janus kyutai_speech_to_text mistral_large4 molmo2 molmo3 muse_spark nemo_speechlm nemotron_h_omni perception_lm
    qwen2_5_omni qwen3_omni_moe qwen4_exp t5gemma2 vibevoice_asr vision-encoder-decoder
""".split()  # noqa: SIM905
REFUSED_AS_NOT_CAUSAL = """
    bert big_bird blip blip-2 camembert data2vec-text diffusion_gemma electra ernie idefics instructblip
    instructblipvideo kosmos-2 kosmos-2.5 megatron-bert paligemma pi0 pi05 pix2struct pp_formulanet rembert
    roberta roberta-prelayernorm roc_bert roformer shieldgemma2 udop voxtral_realtime xlm xlm-roberta xlm-roberta-xl
    xmod
""".split()  # noqa: SIM905
TINY_FAILS_ON_TEXT = """
    glm46v glm4v glm4v_moe glm_ocr glmga hunyuan_vl mistral4 paddleocr_vl qwen2_5_omni_thinker qwen2_5_vl qwen2_vl
    step3p7
""".split()  # noqa: SIM905

CAUSAL_KINDS = [kind for kind in causal_kinds() if kind not in NO_TINY_CAUSAL]
MULTIMODAL_KINDS = [kind for kind in multimodal_kinds() if kind not in NO_TINY_MULTIMODAL]
AUTO_CLASS = {kind: CAUSAL for kind in CAUSAL_KINDS if kind not in multimodal_kinds()}
AUTO_CLASS |= dict.fromkeys(MULTIMODAL_KINDS, MULTIMODAL)


def cases(kinds, but=()):
    return [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in kinds if kind not in but]


def saved_by_transformers(kind, folder, auto=CAUSAL):
    model = tiny_model(kind, auto)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", cases(CAUSAL_KINDS))
def test_an_export_is_what_save_pretrained_writes(tmp_path, caplog, kind):
    model = saved_by_transformers(kind, tmp_path / "theirs")
    engine = gradloom.parallelize(model, device="cpu")
    engine.export(tmp_path / "live")
    assert_same_model(tmp_path / "live", tmp_path / "theirs")
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "later")
    assert files(tmp_path / "later") == files(tmp_path / "live")

    # And back again, as weights=.
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(tiny_config(kind), dtype=torch.float32)
    stored = weights_for(empty, tmp_path / "theirs")
    expected = {name: tensor for name, tensor in engine.full_state_dict().items() if name in stored}
    assert {id(param) for name, param in empty.named_parameters(remove_duplicate=False) if name in stored} == {
        *map(id, empty.parameters())
    }
    assert_same({name: stored[name][()] for name in expected}, expected)
    assert not [record for record in caplog.records if record.name == "gradloom"]


@pytest.mark.parametrize("kind", cases(AUTO_CLASS, but=REFUSED_AS_NOT_CAUSAL))
def test_what_the_trainer_loads_comes_out_as_it_went_in(tmp_path, kind):
    saved_by_transformers(kind, tmp_path / "source", AUTO_CLASS[kind])
    engine_for(tmp_path / "source").export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "source")


@pytest.mark.parametrize("kind", cases(MULTIMODAL_KINDS, but=REFUSED_AS_NOT_CAUSAL + TINY_FAILS_ON_TEXT))
def test_a_multimodal_model_is_causal_on_text_and_only_its_towers_are_frozen(tmp_path, kind):
    theirs = saved_by_transformers(kind, tmp_path, MULTIMODAL).eval()
    model = assemble(find_model(str(tmp_path)), on_cpu=True)[0].eval()
    ids = torch.arange(40, 48).view(1, -1)
    logits = theirs(input_ids=ids, use_cache=False).logits
    changed = model(input_ids=torch.cat([ids[:, :-1], ids[:, :1]], 1), use_cache=False).logits
    torch.testing.assert_close(changed[:, :-1], logits[:, :-1])
    logits.square().sum().backward()
    used = {name for name, param in theirs.named_parameters() if param.grad is not None and param.grad.any()}
    trained = {name for name, param in model.named_parameters() if param.requires_grad}
    assert used and used <= trained
    assert not [name for name in trained if re.search(r"(vision|audio)_(tower|model)|visual\.|modal_projector", name)]


@pytest.mark.parametrize("kind", cases(kind for kind in AUTO_CLASS if kind in REFUSED_AS_NOT_CAUSAL))
def test_the_trainer_refuses_a_model_that_is_not_causal(tmp_path, kind):
    saved_by_transformers(kind, tmp_path, AUTO_CLASS[kind])
    with pytest.raises(UsageError, match="not a causal language model"):
        find_model(str(tmp_path))
