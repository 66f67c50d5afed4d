"""The commands on data with images."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gradloom
from gradloom.cli.main import main
from gradloom.model.info import ModelInfo
from gradloom.model.towers import towers
from gradloom.planner.config import PlanConfig
from gradloom.planner.plan import make_plan
from gradloom.planner.tower import TowerEstimate
from gradloom.testing import assert_gradients_equal, plain_gradients
from gradloom.train.build import sample_numbers
from gradloom.train.config import TrainConfig
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from tests.images.models import (
    FAMILIES,
    alone,
    build,
    conversation,
    loss_alone,
    picture,
    processor_of,
    save,
    write_data,
)
from tests.train.support import assert_same_run, column, refused, weights

IMAGES = {"images_per_sample": 4}
COUNTS = [1, 0, 3, 0, 2, 1, 0, 0]


@pytest.fixture
def settings(tmp_path):
    def make(family="qwen3_vl", out="run", **changes):
        processor_of(family)  # It may skip the test.
        if not (tmp_path / family).exists():
            save(family, tmp_path / family)
            write_data(tmp_path, COUNTS)
        base = {"model": str(tmp_path / family), "data": (str(tmp_path / "data.jsonl"),), "out": str(tmp_path / out)}
        base |= {"cache_dir": str(tmp_path / "cache"), "device": "cpu", "nproc": 1, "steps": 1, "seq_len": 300}
        return TrainConfig(**base | {"lr": 1e-2, "sample_tokens": 0, "timeout": 60.0} | changes)

    return make


def samples(family):
    return [alone(family, *conversation(seed, count)) for seed, count in enumerate(COUNTS)]


def flags(config, *more):
    return ["--model", config.model, "--data", *config.data, "--cache-dir", config.cache_dir, "--device", "cpu", *more]


_RUNS = {family: (family, {"train_towers": True}) for family in FAMILIES}
_RUNS |= {
    "frozen": ("idefics3", {}),
    "zero3": ("qwen3_vl", {"nproc": 2, "zero": 3, "train_towers": True, "pack": False, "micro_batch_size": 1}),
    "pp": ("gemma3", {"nproc": 2, "pp": 2, "train_towers": True}),
}


@pytest.mark.tiers(thorough=["qwen3_vl"])
@pytest.mark.parametrize("case", _RUNS)
def test_a_step_has_the_gradient_of_each_conversation_alone(settings, case):
    family, changes = _RUNS[case]
    config = settings(family, save_wgrads_interval=1, **changes)
    train(config)
    check_first_step(config, family)


def check_first_step(config, family, **tolerance):
    plain = build(family)
    for tower in () if config.train_towers else towers(plain):
        plain.get_submodule(tower).requires_grad_(False)
    loss, expected = plain_gradients(plain, loss_alone, samples(family))
    gradients = gradloom.load_gradients(Path(config.out, "gradients", "step_0000001"))
    assert_gradients_equal(dict(gradients.wgrads), expected, **tolerance)
    assert column(config, "loss")[0] == pytest.approx(float(loss), rel=2e-2 if tolerance else 1e-5)


@pytest.mark.slow
def test_a_run_resumes_refuses_a_changed_image_and_its_export_serves_with_its_processor(settings, tmp_path):
    options = {"steps": 4, "schedule": "constant", "warmup_steps": 0, "global_batch_size": 2, "pack": False}
    options |= {"image_settings": ("do_image_splitting=false",), "eval_fraction": 0.25, "eval_interval": 2}
    whole = settings("idefics3", "whole", **options)
    train(whole)
    broken = settings("idefics3", **options)
    train(replace(broken, steps=2))
    train(broken)
    assert_same_run(broken, whole)
    with refused("--train-towers was False"):
        train(replace(broken, steps=5, train_towers=True))
    picture(77).save(tmp_path / "2-0.png")
    picture(77).save(tmp_path / "0-0.png")
    with refused("An image has changed"):
        train(replace(broken, steps=5))

    start = load_file(tmp_path / "idefics3" / "model.safetensors")
    kept = {name for name, tensor in weights(whole).items() if torch.equal(tensor, start[name])}
    assert kept == {name for name in start if "vision_model" in name or "connector" in name}
    assert main(["export", whole.out, str(tmp_path / "exported")]) == 0
    for folder in (Path(whole.out, "model"), tmp_path / "exported"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        messages, images = conversation(0, 1)
        inputs = processor(text=processor.apply_chat_template(messages), images=images, return_tensors="pt")
        assert inputs["pixel_values"].shape[1] == 1
        assert transformers.AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits.isfinite().all()


@pytest.mark.thorough
def test_a_run_on_text_resumes_if_only_the_processor_has_a_chat_template(settings, tmp_path):
    config = settings("llava", schedule="constant", warmup_steps=0, global_batch_size=2, pack=False)
    template = tmp_path / "llava" / "chat_template.jinja"
    template.with_suffix(".json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    write_data(tmp_path, [0] * 4)
    train(config)
    train(replace(config, steps=2))
    assert column(config, "step") == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("train_towers", [False, True])
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_lora_reaches_the_tower_only_if_asked(settings, train_towers, quantize):
    config = settings(lora_rank=2, train_towers=train_towers, quantize=quantize, steps=2, warmup_steps=0)
    train(config)
    trained = [name for name, tensor in weights(config).items() if "lora_B" in name and tensor.any()]
    assert trained and any("visual" in name for name in trained) == train_towers


@pytest.mark.slow
def test_dpo_tells_pairs_apart_that_differ_only_in_their_images(settings, tmp_path):
    config = settings(loss="dpo", data=(str(tmp_path / "pairs.jsonl"),), steps=2, global_batch_size=4, warmup_steps=0)
    for seed in (0, 5, 10):  # All of one size.
        picture(seed).save(tmp_path / f"{seed}.png")
    pair = {"prompt": "Which?", "chosen": "This.", "rejected": "That one."}
    records = [*(pair | {"images": [f"{seed}.png"]} for seed in (0, 5, 10)), pair]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    train(config)
    assert column(config, "chosen_reward")[0] == pytest.approx(0, abs=1e-5)
    assert column(config, "margin")[1] > 0.01
    assert main(["verify", *flags(config, "--loss", "dpo", "--nproc", "1", "--global-batch-size", "2")]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_verify_and_eval(settings, tmp_path, family):
    config = settings(family)
    layout = ["--nproc", "2", "--cp", "2", "--seq-len", "160"]
    assert main(["verify", *flags(config, *layout, "--train-towers", "--global-batch-size", "2")]) == 0
    assert main(["eval", *flags(config, *layout, "--json", str(tmp_path / "result.json"))]) == 0
    loss, _ = plain_gradients(build(family), loss_alone, samples(family))
    assert json.loads((tmp_path / "result.json").read_text())["loss"] == pytest.approx(float(loss), rel=1e-5)


@pytest.mark.thorough
def test_a_towers_cost_moves_the_split_point_and_pairs_samples_with_images(settings, tmp_path):
    config = settings("idefics3", nproc=2, pack=False, micro_batch_size=1, train_towers=True)
    file = Path(config.model, "config.json")
    values = json.loads(file.read_text())
    values["vision_config"]["num_hidden_layers"] = 24
    file.write_text(json.dumps(values))
    config = replace(config, model=str(file), tokenizer=config.model)
    assert prepare_job(replace(config, pp=2)).pipeline == "1f1b, blocks 0 | 1-3"
    job = prepare_job(config)
    by_rank = [[len(job.data.images(number)) for (number,) in sample_numbers(job, 0, rank, 2)] for rank in range(2)]
    assert by_rank == [[1, 1, 0, 0]] * 2


@pytest.mark.slow
def test_plan_counts_the_towers_work_and_activations(tmp_path):
    text = {"hidden_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": 2048})
    config.to_json_file(tmp_path / "config.json")
    base = PlanConfig(model=str(tmp_path / "config.json"), gpus=1, micro_batch_size=1, recompute="none", zero=1)
    plans = [make_plan(replace(base, **changes)) for changes in ({}, IMAGES, IMAGES | {"train_towers": True})]
    text_only, frozen, trained = (plan.estimates[0] for plan in plans)
    assert text_only.step_seconds < frozen.step_seconds < trained.step_seconds
    # 27 blocks keep 8 x 1152 + 2 x 4304 values of each patch.
    added = trained.memory["activations"] - frozen.memory["activations"]
    assert added == 4 * 1024 * 27 * (8 * 1152 + 2 * 4304) * 2
    assert "--train-towers" in plans[2].flags(trained) and plans[2].trainable == plans[2].parameters


@pytest.mark.thorough
def test_plan_lets_only_a_tiles_patches_attend_to_each_other():
    info = ModelInfo.of(build("idefics3"))  # A tile has 16 patches.
    config = PlanConfig(model="tiny", seq_len=64, images_per_sample=1, patches_per_image=80)
    five_images = replace(config, images_per_sample=5, patches_per_image=16)
    assert TowerEstimate.of(info, config) == TowerEstimate.of(info, five_images)


@pytest.mark.thorough
def test_options_that_cannot_work_are_refused(settings, tmp_path):
    config = settings()
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": "Words. " * 99}))
    cases = {
        "--train-towers has no effect": {"train_towers": True, "data": (str(text),)},
        "--image-dir has no effect": {"image_dir": str(tmp_path), "data": (str(text),)},
        "has no 'sise'": {"image_settings": ("sise=3",)},
        "--cuda-graph": {"cuda_graph": True},
        "NAME=VALUE": {"image_settings": ("size",)},
        "has no image processor": {"model": None},
    }
    for message, changes in cases.items():
        with refused(message):
            prepare_job(replace(config, **changes))
