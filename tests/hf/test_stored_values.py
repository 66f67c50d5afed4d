"""What the files hold is what training starts from, and what wasn't trained comes out with the same bits."""

import json
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.cli.main import main
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.export.export import export_checkpoint
from gradloom.hf.loading import find_model
from gradloom.hf.vocabulary import fit_tokenizer
from tests.checkpoint.architectures import tiny_model
from tests.checkpoint.common import assert_same, assert_same_model, batch, engine_for, files, llama, tensors_in

AUTO = transformers.AutoModelForCausalLM
UP = "model.layers.1.mlp.up_proj.weight"
NORM = "model.norm.weight"


def store(folder, change=lambda stored: stored, model=None, **config):
    (model or llama(tie_word_embeddings=False)).save_pretrained(folder)
    stored = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    save_file(change(stored), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def empty(folder):
    with torch.device("meta"):
        return AUTO.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)


def start(model, **options):
    return gradloom.parallelize(model, device="cpu", **options)


WAYS = {
    "trainer": engine_for,
    "whole": lambda folder: start(assemble(find_model(str(folder)), on_cpu=True)[0]),
    "weights": lambda folder: start(empty(folder), weights=folder),
    "mapping": lambda folder: start(empty(folder), weights=load_file(folder / "model.safetensors")),
    "from_pretrained": lambda folder: start(AUTO.from_pretrained(folder)),
}


def step(engine):
    optimizer = engine.optimizer(torch.optim.AdamW, lr=1e-2)
    engine.forward_backward(gradloom.causal_lm_loss, [{"input_ids": batch(0, engine.data_rank).view(2, -1)}])
    optimizer.step()


# Quantised sources


def fp8(stored, names=(UP,)):
    for name in names:
        stored[name] = (stored[name] * 1024).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 1024)
    return stored


def without_scales(stored):
    return {name: tensor for name, tensor in fp8(stored).items() if "scale" not in name}


def int8(stored):
    return stored | {UP: (stored[UP] * 1024).to(torch.int8), UP.replace("weight", "SCB"): torch.ones(22)}


def packed(stored):
    del stored[UP]
    return stored | {UP.replace("weight", "qweight"): torch.ones(2, 22, dtype=torch.int32)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("quantise", [without_scales, int8, packed])
def test_codes_that_cannot_be_decoded_are_refused_whatever_the_config_says(tmp_path, way, quantise):
    with pytest.raises(UsageError, match=r"is quantised: it holds .*up_proj"):
        WAYS[way](store(tmp_path, quantise))


@pytest.mark.parametrize("way", WAYS)
def test_fp8_is_decoded_or_refused_even_if_no_config_mentions_it(tmp_path, way):
    source = store(tmp_path, fp8)
    if way == "from_pretrained":
        with pytest.raises(UsageError, match="has left the scales out"):
            WAYS[way](source)
    else:
        assert torch.equal(WAYS[way](source).full_state_dict()[UP], tensors_in(source)[UP].float() / 1024)


def test_a_model_that_holds_codes_is_refused():
    model = llama()
    model.model.layers[1].mlp.up_proj.to(torch.float8_e4m3fn).requires_grad_(False)
    with pytest.raises(UsageError, match=r"up_proj\.weight is quantised"):
        start(model, dtype=torch.bfloat16)


def test_plain_tensors_under_a_stale_quantization_config_load(tmp_path):
    source = store(tmp_path / "source", quantization_config={"quant_method": "fp8"})
    engine_for(source).export(tmp_path / "out")
    assert_same(AUTO.from_pretrained(tmp_path / "out").state_dict(), tensors_in(source))


def test_a_source_that_was_dequantised_on_loading_keeps_its_other_tensors_and_files(tmp_path):
    def quantised(stored):
        stored |= {"mtp.fc.weight": torch.randn(3, 5) / 50, "mtp.norm.weight": torch.randn(5)}
        return fp8(stored, [name for name in stored if name.endswith(("proj.weight", "fc.weight"))])

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    source = store(tmp_path / "source", quantised, quantization_config=config)
    (source / "LICENSE").write_text("terms")
    dequantise = transformers.FineGrainedFP8Config(dequantize=True)
    model = AUTO.from_pretrained(source, quantization_config=dequantise, dtype=torch.float32)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert expected[UP].abs().max() < 1
    start(model).export(tmp_path / "out", dtype=torch.float32)
    unused = {name: tensor for name, tensor in tensors_in(source).items() if name.startswith("mtp.")}
    # The export's config has no quantisation, so no tensor of it may have any.
    unused["mtp.fc.weight"] = (unused["mtp.fc.weight"].float() * unused.pop("mtp.fc.weight_scale_inv")).bfloat16()
    assert_same(tensors_in(tmp_path / "out"), expected | unused)
    assert_same(AUTO.from_pretrained(tmp_path / "out").state_dict(), expected)
    assert files(tmp_path / "out")["LICENSE"] == b"terms"
    for way in ("trainer", "weights", "from_pretrained"):
        WAYS[way](tmp_path / "out").export(tmp_path / way)
        assert_same_model(tmp_path / way, tmp_path / "out")


# Ties


@pytest.mark.parametrize("way", ["trainer", "whole", "weights", "mapping"])
def test_a_tied_head_that_differs_in_its_last_element_is_refused(tmp_path, way):
    def with_head(stored):
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
        stored["lm_head.weight"][-1, -1] += 1e-3
        return stored

    with pytest.raises(UsageError, match="stored values differ"):
        WAYS[way](store(tmp_path, with_head, tie_word_embeddings=True))
    store(tmp_path, with_head, tie_word_embeddings=False)
    assert_same(WAYS[way](tmp_path).full_state_dict(), tensors_in(tmp_path))


# Dtypes


def mixed(dtype):
    """All in `dtype`, but for one tensor in fp32."""
    return lambda stored: {name: t.to(dtype) for name, t in stored.items()} | {NORM: torch.rand(16) + 0.5}


@pytest.mark.parametrize("way", ["trainer", "weights", "from_pretrained"])
def test_an_export_has_the_sources_dtypes_by_default(tmp_path, way):
    source = store(tmp_path / "source", mixed(torch.bfloat16), dtype="bfloat16")
    step(engine := WAYS[way](source))
    trained, stored = engine.full_state_dict(), tensors_in(source)
    engine.export(tmp_path / "live")
    assert_same(tensors_in(tmp_path / "live"), {name: trained[name].to(stored[name].dtype) for name in stored})
    assert json.loads(files(tmp_path / "live")["config.json"])["dtype"] == "bfloat16"
    engine.save(tmp_path / "checkpoint")
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "later")]) == 0
    engine_for(tmp_path / "checkpoint").export(tmp_path / "next")
    engine.export(tmp_path / "asked", dtype=torch.bfloat16)
    for folder in ("later", "next", "asked"):
        assert_same_model(tmp_path / folder, tmp_path / "live")
    engine.export(tmp_path / "wide", dtype=torch.float32)
    assert_same(tensors_in(tmp_path / "wide"), trained)


def train_in_bf16(folder, layout, lora):
    def build():
        options = {"lora": Lora(rank=2, targets=["q_proj"])} if lora else {"freeze": ["layers.1", "norm"]}
        model, stored = assemble(find_model(str(folder / "source")), **options)
        return model, stored.tensors

    model, tensors = build()
    engine = gradloom.parallelize(model, gradloom.Layout(**layout), dtype=torch.bfloat16, weights=tensors)
    step(engine)
    engine.export(folder / "live")
    engine.save(folder / "checkpoint", background=True).wait()
    resumed = gradloom.parallelize(build()[0], gradloom.Layout(zero=1), dtype=torch.bfloat16)
    resumed.load(folder / "checkpoint")
    resumed.export(folder / "resumed")


@pytest.mark.parametrize("layout", [{"zero": 1}, {"zero": 3}, {"tp": 2}, {"pp": 2}, {"weight_shards": 2}], ids=str)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.tiers(
    quick="torch.float16-False-{'zero': 3}",
    thorough=[
        "torch.float32-True-{'pp': 2}",
        "torch.float32-True-{'weight_shards': 2}",
        "torch.float16-False-{'zero': 1}",
        "torch.bfloat16-True-{'tp': 2}",
    ],
)
def test_frozen_weights_keep_their_bits_under_bf16_compute(ranks, tmp_path, layout, lora, dtype):
    stored = tensors_in(store(tmp_path / "source", mixed(dtype)))
    ranks.run(2, train_in_bf16, tmp_path, layout, lora)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "later")
    frozen = [name for name in stored if ("q_proj" not in name if lora else "layers.1" in name or name == NORM)]
    for folder in ("live", "later", "resumed"):
        exported = tensors_in(tmp_path / folder)
        assert_same({name: exported[name] for name in frozen}, {name: stored[name] for name in frozen})
        assert not torch.equal(*(each["model.layers.0.self_attn.q_proj.weight"] for each in (exported, stored)))


@pytest.mark.parametrize("loaded_as", [torch.float32, torch.bfloat16], ids=str)
def test_a_loaded_models_frozen_weights_keep_their_bits_except_where_they_are_edited(tmp_path, loaded_as):
    expected = tensors_in(store(tmp_path / "source", mixed(torch.bfloat16)))
    model = AUTO.from_pretrained(tmp_path / "source", dtype=loaded_as).requires_grad_(False)
    engine = start(model, dtype=torch.bfloat16)
    model.model.norm.weight.data[3] = expected[NORM][3] = 7
    engine.export(tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), expected)


def test_frozen_weights_that_bf16_holds_exactly_are_saved_in_bf16(tmp_path):
    model = llama().bfloat16().float().requires_grad_(False)
    start(model, dtype=torch.bfloat16).save(tmp_path / "narrowed")
    start(llama().bfloat16().requires_grad_(False)).save(tmp_path / "narrow")
    assert len({len(files(tmp_path / name)["rank00000_000.distcp"]) for name in ("narrowed", "narrow")}) == 1


# What an export carries over


def with_extras(folder):
    store(folder, lambda stored: stored | {"mtp.weight": torch.randn(3, 5)})
    (folder / "LICENSE").write_text("terms")
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("way", ["trainer", "weights", "from_pretrained"])
@pytest.mark.parametrize("pickled", [False, True])
def test_a_source_may_be_a_bin_and_may_go_once_the_engine_has_started(tmp_path, way, pickled):
    source = shutil.copytree(with_extras(tmp_path / "expected"), tmp_path / "source")
    if pickled:
        torch.save(tensors_in(source), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    engine = WAYS[way](source)
    shutil.rmtree(source)
    engine.export(tmp_path / "live")
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "later")
    for folder in ("live", "later"):
        assert_same_model(tmp_path / folder, tmp_path / "expected")
    engine.close()
    assert b"gradloom.hf" not in pickle.dumps(engine.model)


def test_a_source_that_has_moved_before_the_engine_starts_must_be_named(tmp_path):
    model = AUTO.from_pretrained(with_extras(tmp_path / "source"))
    (tmp_path / "source").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match="name_or_path"):
        start(model)
    model.name_or_path = str(tmp_path / "moved")
    start(model).export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "moved")


def test_a_source_in_a_cache_of_the_users_own_must_be_named(tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--example--tiny", "0" * 40
    source = with_extras(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model = AUTO.from_pretrained("example/tiny", cache_dir=tmp_path / "cache", local_files_only=True)
    with pytest.raises(UsageError, match="HF_HUB_CACHE"):
        start(model)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    start(model).export(tmp_path / "out")
    assert_same_model(tmp_path / "out", source)


@pytest.mark.parametrize("way", ["trainer", "from_pretrained"])
def test_carried_tensors_grow_with_the_vocabulary(tmp_path, way):
    head, size = torch.randn(37, 16), len(byte_tokenizer())
    source = store(tmp_path / "source", lambda stored: stored | {"mtp.head.weight": head, "mtp.fc": torch.ones(3, 16)})
    if way == "trainer":
        engine = engine_for(fit_tokenizer(find_model(str(source)), byte_tokenizer()))
    else:
        (model := AUTO.from_pretrained(source)).resize_token_embeddings(size, mean_resizing=False)
        engine = start(model)
    engine.export(tmp_path / "out")
    exported = tensors_in(tmp_path / "out")
    assert json.loads(files(tmp_path / "out")["config.json"])["vocab_size"] == size
    assert_same(exported["mtp.head.weight"], torch.cat([head, head.double().mean(0).float().expand(size - 37, -1)]))
    assert_same(exported["mtp.fc"], torch.ones(3, 16))


def test_a_carried_tensor_of_a_size_that_the_config_no_longer_has_is_left_out(tmp_path):
    source = store(tmp_path / "source", lambda stored: stored | {"mtp.up_proj.weight": torch.ones(22, 16)})
    model = AUTO.from_pretrained(source, intermediate_size=30, ignore_mismatched_sizes=True)
    model.save_pretrained(tmp_path / "theirs")
    start(model).export(tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "theirs")


# A run's folder


@pytest.mark.parametrize("lora", [None, "merged", "adapter"])
def test_a_runs_folder_never_stands_for_the_older_of_its_export_and_its_checkpoint(tmp_path, capsys, lora):
    store(tmp_path / "source", mixed(torch.bfloat16), tiny_model("mixtral", hidden_size=16))
    engine, run = engine_for(tmp_path / "source", lora=lora and Lora(rank=2, targets=["q_proj"])), tmp_path / "run"

    def train_then(*writes):
        step(engine)
        engine.zero_grad()
        for name in writes:
            engine.export(run / name, lora=lora or "merged") if name == "model" else engine.save(run / name)

    train_then("checkpoints/step_1", "model")
    assert find_model(str(run)).checkpoint.name == "step_1"
    train_then("checkpoints/step_2")
    assert find_model(str(run)).checkpoint.name == "step_2"
    train_then("model")
    with pytest.raises(UsageError, match=r"model is not that of the checkpoint .*step_2"):
        find_model(str(run))
    assert main(["export", str(run), str(tmp_path / "out")]) == 2
    assert "either may be the later" in capsys.readouterr().err
    assert find_model(str(run / "model")).checkpoint is None
