"""What a run learns, and what it leaves for others to serve."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradloom import UsageError, load_gradients
from gradloom.cli.main import main
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from gradloom.train.build import assemble_model, parameter_groups
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from gradloom.train.settings import dump_settings
from tests.tiny import tiny
from tests.train.support import column, log, weights

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_chats(file, pairs):
    roles = ("user", "assistant")
    chats = [{"messages": [{"role": r, "content": t} for r, t in zip(roles, pair, strict=True)]} for pair in pairs]
    file.write_text("\n".join(map(json.dumps, chats)))
    return (str(file),)


def saved(folder, kind, **changes):
    tiny(kind, vocab_size=260, eos_token_id=256, **changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def answer(folder, question):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(
        model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :]
    )


def test_a_base_model_tuned_on_chats_answers_and_stops(settings, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl", [("Hi", "Yo.")] * 8)
    config = settings(data=data, steps=60, seq_len=32, lr=2e-2)
    assert train(config) == 0
    assert answer(f"{config.out}/model", "Hi") == "Yo.<|im_end|>"
    assert main(["export", f"{config.out}/checkpoints/step_0000060", str(tmp_path / "again")]) == 0
    assert answer(tmp_path / "again", "Hi") == "Yo.<|im_end|>"


@pytest.mark.slow
def test_smollm2_tuned_on_chats_answers_and_stops(settings, tmp_path):
    pairs = [("Say hello.", "Hello."), ("What is a loom for?", "Weaving."), ("Name a fibre.", "Wool."), ("2+2?", "4.")]
    (tmp_path / "chatml.jinja").write_text(CHATML)
    config = settings(
        model="HuggingFaceTB/SmolLM2-135M",
        data=write_chats(tmp_path / "chats.jsonl", pairs),
        chat_template=str(tmp_path / "chatml.jinja"),
        pack=False,
        seq_len=24,
        steps=30,
        lr=3e-4,
        save_interval=0,
    )
    assert train(config) == 0
    for question, expected in pairs:
        assert answer(f"{config.out}/model", question) == f"{expected}<|im_end|>"


@pytest.mark.slow
def test_smollm2_has_the_same_losses_with_and_without_tuning(settings):
    text = (f"{Path(__file__).parents[2]}/docs/*.md",)
    same = {"model": "HuggingFaceTB/SmolLM2-135M", "data": text, "nproc": 2, "zero": 3, "lr": 1e-4, "seq_len": 32}
    same |= {"steps": 3, "eval_fraction": 0.0, "save_interval": 0, "timeout": 1200.0}
    plain, tuned = settings("plain", tune=False, **same), settings("tuned", tune=True, **same)
    assert train(plain) == train(tuned) == 0
    assert "Tuned in" in log(tuned) and "failed" not in log(tuned)
    assert column(tuned, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert column(tuned, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-3)


def test_a_dry_run_shows_the_scored_tokens_and_writes_nothing(settings, tmp_path, capsys):
    data = write_chats(tmp_path / "chats.jsonl", [("[bold]why\x1b[2J", "Because.")] * 4)
    config = settings(data=data, seq_len=64, pack=False)
    (tmp_path / "run.yaml").write_text(dump_settings(config))
    assert main(["train", "--config", str(tmp_path / "run.yaml"), "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "4 conversations" in shown and "[bold]why" in shown and "\x1b[2J" not in shown
    assert "⟦Because.<|im_end|>⟧" in shown
    assert not Path(config.out).exists()


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 9.0], "rope_theta": 100.0}
WHOLE_ROW = {
    "router": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
    "longrope": ("phi3", {"original_max_position_embeddings": 40, "rope_parameters": LONGROPE}),
    "unlisted": ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0}),
}


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("name", WHOLE_ROW)
@pytest.mark.tiers(quick=1, thorough=2)
def test_padding_reaches_nothing(settings, tmp_path, name, pack):
    kind, changes = WHOLE_ROW[name]
    data = write_chats(tmp_path / "chats.jsonl", [("Hi", "Hello there.")])
    sizes = {"steps": 1, "seq_len": 64, "global_batch_size": 1, "pack": pack, "save_wgrads_interval": 1}
    config = settings(model=saved(tmp_path / "start", kind, **changes), data=data, **sizes)
    assert train(config) == 0

    batch = prepare_job(config).data.batch([0], trim_padding=True)
    assert batch["input_ids"].shape[1] < 40
    plain = AutoModelForCausalLM.from_pretrained(config.model).train()
    plain(input_ids=batch["input_ids"], labels=batch["labels"]).loss.backward()
    ours = load_gradients(f"{config.out}/gradients/step_0000001").wgrads
    assert_gradients_equal(ours, {name: param.grad for name, param in plain.named_parameters()})


@pytest.mark.parametrize(
    ("kind", "changes", "exempt"),
    [("cohere", {"use_qk_norm": True}, "q_norm.weight"), ("gpt_oss", {}, "experts.gate_up_proj_bias")],
)
@pytest.mark.tiers(quick=1)
def test_norms_and_biases_never_decay(settings, tmp_path, kind, changes, exempt):
    job = prepare_job(settings(model=saved(tmp_path / "start", kind, **changes)))
    model = assemble_model(job.config, job.source)[0]
    names = {id(param): name for name, param in model.named_parameters()}

    def decayed(job):
        return [names[id(param)] for param in parameter_groups(model, job)[0]["params"]]

    assert decayed(job) == [name for name in names.values() if not any(w in name for w in ("norm", "bias", "sinks"))]
    # A run from before this rule keeps the groups that its optimizer was saved with.
    assert any(name.endswith(exempt) for name in decayed(replace(job, decays_by_shape=True)))


def test_frozen_parameters_come_out_as_they_went_in(settings, files):
    config = settings(freeze=("model.layers.0", "*embed*"), nproc=2, zero=3)
    assert train(config) == 0
    before = AutoModelForCausalLM.from_pretrained(files / "model").state_dict()
    same = {name for name, value in weights(config).items() if torch.equal(value, before[name])}
    assert same == {name for name in weights(config) if "layers.0." in name or "embed" in name}
    with pytest.raises(UsageError, match="no_such"):
        train(settings("other", freeze=("no_such",)))


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.tiers(quick=1)
def test_added_tokens_get_rows_that_are_trained_and_exported(settings, tmp_path, lora_rank):
    from peft import AutoPeftModelForCausalLM

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["loom", "weft"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    config = settings(tokenizer=str(tmp_path / "tokenizer"), lora_rank=lora_rank, eval_fraction=0.2)
    assert train(config) == 0
    model = (AutoPeftModelForCausalLM if lora_rank else AutoModelForCausalLM).from_pretrained(f"{config.out}/model")
    data = prepare_job(config).data
    batch = data.eval_batch(range(data.eval_samples))
    with torch.no_grad():
        loom, weft = model.get_input_embeddings()(torch.tensor([260, 261]))
        assert model(**batch).loss.item() == pytest.approx(column(config, "eval_loss")[-1], rel=1e-5)
    assert batch["input_ids"].max() >= 260 and not torch.equal(loom, weft)


def test_a_vision_language_checkpoint_trains_on_chats_and_keeps_its_tower(settings, files, tmp_path):
    text = tiny("gemma3_text", vocab_size=264).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    (tmp_path / "start/preprocessor_config.json").write_text("{}")
    run = settings(model=str(tmp_path / "start"), data=(str(files / "chat.jsonl"),), seq_len=64, steps=2)
    assert train(run) == 0
    from safetensors.torch import load_file

    before, after = load_file(tmp_path / "start/model.safetensors"), weights(run)
    assert before.keys() == after.keys() and Path(run.out, "model/preprocessor_config.json").exists()
    assert all(torch.equal(after[name], before[name]) == ("language_model" not in name) for name in before)
    assert "a sample of its own" not in log(run)


def test_a_model_that_cannot_be_packed_gets_a_row_for_each_conversation_and_says_so(settings, files, tmp_path):
    tiny("bloom", vocab_size=264, max_position_embeddings=256).save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    run = settings(model=str(tmp_path / "start"), data=(str(files / "chat.jsonl"),), seq_len=256, steps=1)
    lengths = []

    def note(module, args):
        lengths.extend([args[0].shape[1]] if isinstance(module, torch.nn.Embedding) else [])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        assert train(run) == 0
    assert "a sample of its own, since this model can't keep packed ones apart" in log(run)
    assert 13 < max(lengths) < 256


def test_the_models_folder_is_settled_before_the_first_step(settings, files):
    config = settings(steps=2)
    assert train(config) == 0
    AutoModelForCausalLM.from_pretrained(files / "sibling").save_pretrained(f"{config.out}/model")
    with pytest.raises(UsageError, match="Move it away"):
        train(replace(config, steps=4))
    assert column(config, "step") == [1, 2]
    Path(config.out, "model").rename(Path(config.out, "mine"))
    assert train(replace(config, steps=4)) == 0


def test_a_url_is_no_folder(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="--out"):
        train(replace(settings(), out="memory://bucket/run"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", [["--nproc", "1"], ["--nproc", "2", "--zero", "3"], ["--tp", "2"]], ids=" ".join)
def test_eval_scores_every_token_once(files, tmp_path, capsys, layout):
    flags = ["--model", files / "model", "--data", files / "held_out.jsonl", "--cache-dir", files / "cache"]
    flags += ["--seq-len", 32, "--micro-batch-size", 3, "--json", tmp_path / "result.json", "--device", "cpu", *layout]
    assert main(["eval", *map(str, flags)]) == 0
    tokenizer, model = byte_tokenizer(), AutoModelForCausalLM.from_pretrained(files / "model")
    lines = (files / "held_out.jsonl").read_text().splitlines()
    stream = [
        token for line in lines for token in (*tokenizer.encode(json.loads(line)["text"]), tokenizer.eos_token_id)
    ]
    rows = [row[None] for row in torch.tensor(stream).split(32) if len(row) > 1]
    with torch.no_grad():
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    result, count = json.loads((tmp_path / "result.json").read_text()), sum(row.numel() - 1 for row in rows)
    assert (result["scored_tokens"], result["loss"]) == (count, pytest.approx(total / count))
    assert result["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-5)
    assert f"loss {total / count:.4f}" in capsys.readouterr().out


def test_eval_of_a_run_by_its_own_config_is_its_held_out_loss(settings, tmp_path):
    config = settings(lora_rank=2, eval_fraction=0.2)
    assert train(config) == 0
    flags = ["--config", f"{config.out}/config.yaml", "--model", config.out, "--json", str(tmp_path / "result.json")]
    assert main(["eval", *flags]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["loss"] == pytest.approx(column(config, "eval_loss")[-1])
    assert main(["eval", "--model", config.out]) == 2
