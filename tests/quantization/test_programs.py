"""QLoRA from the command line and from a Trainer script."""

import gc
import json
import weakref

import peft
import pytest
import torch
import transformers

import gradloom
from gradloom.checkpoint.reader import CheckpointReader
from gradloom.cli.main import main
from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer
from gradloom.testing import assert_gradients_equal
from tests.quantization.common import batches
from tests.quantization.sources import declare, load, store
from tests.tiny import text


def in_4_bits(folder, **settings):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **settings)
    model = peft.prepare_model_for_kbit_training(load(folder, quantization_config=config, device_map="cpu"))
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def fine_tune(source, out, settings, layout):
    """Returns the adapter's change. Without a layout, the stock class trains."""
    from tests.hf.trainers import launched

    with launched(), torch.compiler.set_stance("force_eager"):
        model = in_4_bits(source, **settings)
        before = {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}
        cls = transformers.Trainer if layout is None else gradloom.parallel_trainer(transformers.Trainer, layout)
        arguments = {"per_device_train_batch_size": 2 if layout and layout.tp == 1 else 4, "max_steps": 2}
        arguments |= {"optim": "sgd", "learning_rate": 1.0, "save_steps": 1, "use_cpu": True, "report_to": []}
        rows = [{"input_ids": ids, "labels": ids} for ids in text(rows=4)["input_ids"]]
        trainer = cls(model, transformers.TrainingArguments(out, **arguments), train_dataset=rows)
        trainer.train()
        after = dict(model.named_parameters()) if layout is None else trainer.engine.full_state_dict()
        return {name: after[name].detach() - before[name] for name in before}


NF4 = {"bnb_4bit_quant_type": "nf4"}
SETTINGS = {"nested-nf4": NF4 | {"bnb_4bit_use_double_quant": True}, "nf4": NF4, "default": {}}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2}], ids=str)
@pytest.mark.tiers(thorough=1)
def test_a_trainer_takes_load_in_4bit_and_gives_the_stock_result(ranks, tmp_path, settings, layout):
    source, _ = store(tmp_path, "llama", "unquantised")
    expected = fine_tune(source, tmp_path / "stock", SETTINGS[settings], None)
    ours = ranks.run(2, fine_tune, source, tmp_path / "ours", SETTINGS[settings], gradloom.Layout(**layout))[0]
    assert_gradients_equal(ours, expected, rtol=1e-3, floor=1e-5)
    stock, ours = (
        peft.PeftModel.from_pretrained(load(source), tmp_path / run / "checkpoint-2").state_dict()
        for run in ("stock", "ours")
    )
    torch.testing.assert_close(ours, stock)


@pytest.mark.slow
def test_a_model_that_bitsandbytes_saved_is_verified_and_left_out_of_checkpoints(tmp_path):
    source, _ = store(tmp_path, "llama", "unquantised")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **SETTINGS["nested-nf4"])
    load(source, quantization_config=config, device_map="cpu").save_pretrained(tmp_path / "published")
    model = peft.get_peft_model(
        load(tmp_path / "published", device_map="cpu"), peft.LoraConfig(init_lora_weights=False)
    )
    assert gradloom.verify(model, gradloom.causal_lm_loss, batches(), device="cpu").ok
    with pytest.raises(UsageError, match="fp8"):
        gradloom.parallelize(model, device="cpu", fp8=True)
    assert sum(type(module).__name__ == "Linear4bit" for module in model.modules()) == 14 + 4
    given = weakref.ref(next(param for param in model.parameters() if param.dtype == torch.uint8))
    engine = gradloom.parallelize(model, device="cpu")
    gc.collect()
    assert given() is None
    engine.save(tmp_path / "checkpoint")
    assert all("lora_" in key[1] for key in CheckpointReader(tmp_path / "checkpoint").index if key[0] == "model")
    engine.export(tmp_path / "out", dtype=torch.float32)
    ids = batches()[0]["input_ids"]
    torch.testing.assert_close(load(tmp_path / "out")(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


def losses(run):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


@pytest.mark.parametrize(("kind", "format"), [("gpt_oss", "mxfp4"), ("llama", "on-load")])
@pytest.mark.tiers(thorough=1)
def test_the_command_resumes_under_tp_from_a_source_that_has_moved(tmp_path, capsys, kind, format):
    source, decoded = store(tmp_path, kind, format, vocab_size=len(byte_tokenizer()))
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    flags = f"--data {tmp_path}/text.txt --tokenizer bytes --seq-len 16 --global-batch-size 2 --lora-rank 4 --lr 1e-2"
    flags += " --schedule constant --warmup-steps 0 --sample-tokens 0 --save-interval 1 --lora-targets all-linear"
    packed = f"{flags} --quantize nf4" if format == "on-load" else flags
    assert main(f"train --model {decoded} {flags} --nproc 1 --steps 3 --out {tmp_path}/plain".split()) == 0
    assert main(f"train --model {source} {packed} --nproc 1 --steps 1 --out {tmp_path}/run".split()) == 0
    moved = source.rename(tmp_path / "moved")
    assert main(f"train --model {moved} {packed} --nproc 2 --tp 2 --steps 3 --out {tmp_path}/run".split()) == 0
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "format"), [("gpt_oss", "mxfp4"), ("llama", "on-load")])
def test_eval_scores_an_adapter_on_the_quantised_base_of_its_run(tmp_path, monkeypatch, capsys, kind, format):
    source, _ = store(tmp_path, kind, format, vocab_size=len(byte_tokenizer()))
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 10)
    data = f"--data {tmp_path}/text.txt --tokenizer bytes --seq-len 16 --nproc 1"
    quantize = "--quantize nf4" if format == "on-load" else ""
    flags = f"--global-batch-size 2 --lora-rank 4 --lr 1e-2 --sample-tokens 0 --steps 2 {quantize}"
    run = tmp_path / "run"
    assert main(f"train --model {source} {data} {flags} --out {run}".split()) == 0
    assert main(f"export {run} {tmp_path}/merged --dtype fp32".split()) == 0
    engines = []
    parallelize = gradloom.parallelize
    monkeypatch.setattr(gradloom, "parallelize", lambda *a, **k: engines.append(parallelize(*a, **k)) or engines[-1])

    def score(model, extra=""):
        assert main(f"eval --model {model} {data} {extra} --json {tmp_path}/score.json".split()) == 0
        is_packed = any(entry.spec.packing for entry in engines[-1].entries)
        return json.loads((tmp_path / "score.json").read_text())["loss"], is_packed

    loss, is_packed = score(tmp_path / "merged", quantize)
    assert not is_packed
    expected = pytest.approx(loss, rel=1e-5), True
    assert score(run) == expected and score(run / "model") == expected
    assert score((run / "model").rename(tmp_path / "adapter"), quantize) == expected
    assert "trained further" not in capsys.readouterr().out


@pytest.mark.parametrize("more", ["--quantize nf4", "", "--lora-merge"])
@pytest.mark.tiers(thorough=1)
def test_every_reader_of_a_run_can_be_told_where_its_base_has_gone(tmp_path, capsys, more):
    source, _ = store(tmp_path, "llama", "on-load", vocab_size=len(byte_tokenizer()))
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 10)
    data = f"--data {tmp_path}/text.txt --tokenizer bytes --seq-len 16 --nproc 1"
    flags = f"{data} --global-batch-size 2 --lr 1e-2 --sample-tokens 0 --steps 1"
    run = tmp_path / "run"
    assert main(f"train --model {source} {flags} --lora-rank 4 {more} --out {run}".split()) == 0

    def score(model, extra=""):
        assert main(f"eval --model {model} {data} {extra} --json {tmp_path}/score.json".split()) == 0
        return json.loads((tmp_path / "score.json").read_text())["loss"]

    expected = pytest.approx(score(run), rel=1e-5)
    base = f"--base-model {source.rename(tmp_path / 'moved')}"
    assert main(f"eval --model {run} {data}".split()) == 2 and "--base-model" in capsys.readouterr().err
    assert score(run, base) == expected
    if more != "--lora-merge":
        assert score(run / "model", base) == expected
    for name, lora in (("full", ""), ("further", f"--lora-rank 4 {more}")):
        assert main(f"train --model {run} {base} {flags} {lora} --lr 0 --out {tmp_path}/{name}".split()) == 0
        assert score(tmp_path / name) == expected
    assert main(f"verify --model {run} {base} {data}".split()) == 0
    other, _ = store(tmp_path / "other", "llama", "mxfp4", vocab_size=len(byte_tokenizer()))
    assert main(f"eval --model {run} --base-model {other} {data}".split()) == 2
    assert "not the one that was trained with" in capsys.readouterr().err
    assert main(f"train {base} {flags}".split()) == 2 and "name it with --model" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "format"), [("deepseek_v3", "block-fp8"), ("llama", "on-load")])
def test_the_command_verifies(tmp_path, kind, format):
    source, _ = store(tmp_path, kind, format, vocab_size=len(byte_tokenizer()))
    flags = "--tokenizer bytes --seq-len 16 --global-batch-size 2 --lora-rank 4 --nproc 2 --zero 3 --quantize nf4"
    assert main(f"verify --model {source} {flags}".split()) == 0


@pytest.mark.parametrize(("kind", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "block-fp8"), ("llama", "on-load")])
@pytest.mark.tiers(quick=1, thorough=2)
def test_a_plan_counts_the_engines_bytes(tmp_path, capsys, kind, format):
    from gradloom.hf.assembly import Lora, assemble
    from gradloom.hf.loading import find_model

    source, _ = store(tmp_path, kind, format)
    if format == "mxfp4":
        declare(source, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"])
    quantize = "nf4" if format == "on-load" else None
    flags = f"plan --model {source} --gpus 1 --lora-rank 4 --dtype fp32 --seq-len 32 --json"
    assert main([*flags.split(), *(["--quantize", quantize] if quantize else [])]) == 0
    planned = json.loads(capsys.readouterr().out)["layouts"][0]["memory"]["weights"]
    model, stored = assemble(find_model(str(source)), lora=Lora(rank=4))
    engine = gradloom.parallelize(model, weights=stored.tensors, quantize=quantize, device="cpu", bucket_mib=160)
    assert planned == engine.memory()["weights"]
