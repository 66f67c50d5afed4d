"""parallel_trainer against the stock classes in one process."""

import math
import shutil
import warnings
from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gradloom
from gradloom import Layout, UsageError
from gradloom.core import torch_compat
from gradloom.testing import assert_gradients_equal
from tests.hf.trainers import SAMPLES, dataset, launched, logged, make, on_disk, on_rank, weights
from tests.tiny import VOCABULARY, tiny

pytest.importorskip("trl")

ZERO1, ZERO3, TP = Layout(zero=1), Layout(zero=3), Layout(tp=2)
METRICS = {
    "Trainer": (),
    "SFTTrainer": ("num_tokens",),
    "DPOTrainer": ("rewards/margins", "logps/chosen", "num_tokens"),
    "KTOTrainer": (),
}


def lora():
    import peft

    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)


def _unscored(row, index):
    return {"labels": [-100] * len(row["labels"])} if 8 <= index < 16 else row


def variant(name):
    """A trainer's further arguments."""
    if name == "lora":
        return {"given": {"peft_config": lora()}}
    if name == "reentrant lora":
        return {**variant("lora"), "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    if name == "tied":
        return {"model": tiny("qwen3", tie_word_embeddings=True), "gradient_checkpointing": True}
    if name == "nothing to score":  # In the second step.
        rows = dataset("Trainer", SAMPLES).map(_unscored, with_indices=True)
        return {"given": {"train_dataset": rows}, "train_sampling_strategy": "sequential"}
    if name == "own optimizer":
        model = tiny()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
        return {"model": model, "given": {"optimizers": (optimizer, None)}}
    return {
        "": {},
        "packed": {"packing": True, "packing_strategy": "wrapped", "max_length": 12, "max_steps": 2},
        "precomputed": {"precompute_ref_log_probs": True},
        "smoothed": {"label_smoothing_factor": 0.1},
        "model_init": {"given": {"model_init": lambda: tiny()}},
        "synced": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    }[name]


def _train(kind, folder, layout, name="", options=None):
    more = variant(name)
    if name == "precomputed":  # TRL's ranks share what they compute through the data set's folder.
        more["given"] = {"train_dataset": on_disk(dataset(kind, SAMPLES), folder / "data"), "eval_dataset": None}
    trainer = make(kind, folder, layout, options, **more)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*reentrant")
        trainer.train()
    return weights(trainer), logged(trainer, "loss", "grad_norm", "learning_rate", *METRICS[kind])


@cache
def stock(kind, folder, name=""):
    return on_rank(_train, kind, folder, None, name)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("stock")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:On a CPU, offload")
@pytest.mark.parametrize("kind", ["SFTTrainer", "DPOTrainer"])
def test_tiles_and_offloaded_weights(ranks, shared, tmp_path, kind):
    options = {"recompute": True, "tile_tokens": 7, "offload_weights": True}
    assert_same(ranks.run(2, on_rank, _train, kind, tmp_path, ZERO1, "lora", options)[0], stock(kind, shared, "lora"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:On a CPU, offload", "ignore:offload_weights saves nothing")
def test_an_offloaded_reference(ranks, shared, tmp_path):
    found = ranks.run(2, on_rank, _train, "DPOTrainer", tmp_path, ZERO1, "", {"offload_weights": True})[0]
    assert_same(found, stock("DPOTrainer", shared))


def assert_same(found, expected):
    assert (expected[1][:, 1] > 0.05).all(), "the clip must be active"
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=1e-6)
    assert_gradients_equal(found[0], expected[0])


@pytest.mark.parametrize("layout", [ZERO1, ZERO3, TP], ids=str)
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer", "DPOTrainer"])
@pytest.mark.tiers(quick=1, thorough=3)
def test_training_equals_the_stock_class(ranks, kind, layout, tmp_path, shared):
    expected = stock(kind, shared)
    assert len(expected[1]) == 3
    assert not torch.allclose(expected[0]["lm_head.weight"], tiny().lm_head.weight, atol=1e-3)
    for found in ranks.run(2, on_rank, _train, kind, tmp_path, layout):
        assert_same(found, expected)


USUAL_CASES = [
    ("SFTTrainer", "lora", 2, TP, {}),
    ("Trainer", "tied", 4, Layout(zero=3, tp=2, sequence_parallel=True), {}),
    ("Trainer", "own optimizer", 2, Layout(weight_shards=2), {}),
    ("DPOTrainer", "precomputed", 2, ZERO3, {}),
    ("DPOTrainer", "precomputed", 4, TP, {}),
    ("Trainer", "tied", 4, Layout(zero=3, cp=2), {}),
    ("SFTTrainer", "packed", 2, Layout(cp=2), {}),
    ("DPOTrainer", "", 2, Layout(zero=3, cp=2), {}),
]
SLOW_CASES = [
    ("Trainer", "smoothed", 2, TP, {}),
    ("Trainer", "model_init", 2, Layout(zero=2), {"tune": True, "compile": False}),
    ("SFTTrainer", "tied", 4, Layout(tp=2, sequence_parallel=True), {}),
    ("SFTTrainer", "tied", 2, Layout(weight_shards=2), {}),
    ("SFTTrainer", "", 2, Layout(weight_shards=2), {"recompute": True}),
    ("SFTTrainer", "lora", 2, ZERO3, {"tune": True, "compile": False}),
    ("SFTTrainer", "reentrant lora", 2, ZERO3, {}),
    ("SFTTrainer", "packed", 2, ZERO3, {}),
    ("DPOTrainer", "lora", 2, ZERO3, {}),
    ("DPOTrainer", "lora", 2, TP, {}),
    ("DPOTrainer", "synced", 2, ZERO1, {}),
    ("KTOTrainer", "", 2, TP, {}),
    ("SFTTrainer", "lora", 2, Layout(cp=2), {}),
]


@pytest.mark.parametrize(
    ("kind", "name", "size", "layout", "options"),
    [*USUAL_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
    ids=str,
)
@pytest.mark.tiers(quick=1)
def test_with_other_arguments(ranks, kind, name, size, layout, options, tmp_path, shared):
    assert_same(ranks.run(size, on_rank, _train, kind, tmp_path, layout, name, options)[0], stock(kind, shared, name))


@pytest.mark.slow
def test_compiled(ranks, tmp_path, shared):
    found = ranks.run(2, on_rank, _train, "SFTTrainer", tmp_path, ZERO3, "", {"compile": True})[0]
    assert_same(found, stock("SFTTrainer", shared))


def test_a_step_with_nothing_to_score_is_taken(tmp_path):
    ours, plain = (on_rank(_train, "Trainer", tmp_path, layout, "nothing to score") for layout in (ZERO1, None))
    assert ours[1][1, 1] == plain[1][1, 1] == 0
    assert_gradients_equal(ours[0], plain[0])


def _merged(folder, layout):
    trainer = make("SFTTrainer", folder, layout, **variant("lora"))
    trainer.train()
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model()
    if layout:
        with pytest.raises(UsageError, match="merge_and_unload"):
            trainer.engine.export(folder / "late")


def test_a_model_that_was_put_in_the_engines_place_is_the_one_saved(ranks, tmp_path):
    on_rank(_merged, tmp_path / "stock", None)
    ranks.run(2, on_rank, _merged, tmp_path / "run", ZERO1)
    assert_gradients_equal(*(load_file(tmp_path / run / "model.safetensors") for run in ("run", "stock")))


def test_bf16_saves_frozen_weights_unrounded_and_closing_leaves_a_plain_model(tmp_path):
    model = tiny()
    model.model.embed_tokens.requires_grad_(False)
    with launched():
        trainer = make("Trainer", tmp_path, ZERO3, model=model, bf16=True)
        trainer.save_model()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tiny().state_dict(), rtol=0, atol=0)
    with trainer.engine.gathered():
        trainer.engine.close()
    assert not vars(model).keys() & {"forward", "generate", "no_sync"}


def _mixture(kind, folder, layout, accumulation):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    trainer = make(kind, folder, layout, model=model, gradient_accumulation_steps=accumulation, max_steps=2)
    trainer.train()
    return weights(trainer), logged(trainer, "loss", "grad_norm")


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.tiers(quick="1-SFTTrainer", thorough="4-Trainer")
def test_a_routers_loss_has_the_weight_that_it_has_under_ddp(ranks, kind, accumulation, tmp_path):
    ours, ddp = (ranks.run(2, on_rank, _mixture, kind, tmp_path, layout, accumulation)[0] for layout in (ZERO3, None))
    assert_same(ours, ddp)


def _bf16(kind, folder, layout):
    trainer = make(kind, folder, layout, bf16=True, gradient_checkpointing=True)
    trainer.train()
    trainer.save_model()
    return weights(trainer), logged(trainer, "loss", "grad_norm"), next(trainer.model.parameters()).dtype


@pytest.mark.parametrize(("kind", "layout"), [("Trainer", TP), ("SFTTrainer", ZERO1), ("DPOTrainer", ZERO3)], ids=str)
@pytest.mark.tiers(quick=1)
def test_bf16_has_fp32_masters(ranks, kind, layout, tmp_path, shared):
    found, log, dtype = ranks.run(2, on_rank, _bf16, kind, tmp_path, layout)[0]
    (expected, expected_log), first = stock(kind, shared), tiny().state_dict()
    assert dtype == torch.bfloat16
    torch.testing.assert_close(log, expected_log[:, :2], rtol=0.05, atol=0)
    if kind == "DPOTrainer":
        assert float(log[0, 0]) == pytest.approx(math.log(2), abs=1e-6)
    # Most updates are smaller than bf16 can hold.
    changes = [torch.cat([(each[name] - first[name]).flatten() for name in first]) for each in (found, expected)]
    assert (changes[0] - changes[1]).norm() < 0.05 * changes[1].norm()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), found, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "layout"), [("Trainer", ZERO3), ("Trainer", TP), ("DPOTrainer", ZERO3)], ids=str)
@pytest.mark.slow
def test_on_gpus(gpu_ranks, kind, layout, tmp_path, shared):
    assert_same(gpu_ranks.run(2, on_rank, _train, kind, tmp_path, layout)[0], stock(kind, shared))


def _accuracy(prediction):
    scored = prediction.label_ids[:, 1:] != -100
    right = prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
    return {"accuracy": right[scored].mean(), "rows": len(scored)}


def _evaluate(folder, layout, **settings):
    trainer = make("Trainer", folder, layout, per_device_eval_batch_size=1, **settings)
    loss = trainer.evaluate(dataset("Trainer", 8))["eval_loss"]
    trainer.compute_metrics = _accuracy
    predicted = trainer.predict(trainer.eval_dataset)
    logits = torch.tensor(predicted.predictions)[torch.tensor(predicted.label_ids != -100)]
    return loss, predicted.metrics["test_accuracy"], predicted.metrics["test_rows"], logits


@pytest.mark.parametrize(("size", "layout"), [(2, ZERO3), (2, TP), (4, Layout(tp=2, zero=3))], ids=str)
@pytest.mark.tiers(quick=1)
def test_evaluation_and_prediction_of_an_odd_set_before_any_training(ranks, size, layout, tmp_path):
    # The stock class weighs tokens within each round of the data ranks, so its loss depends on their number.
    expected = ranks.run(size // layout.tp, on_rank, _evaluate, tmp_path, None)[0]
    assert expected[2] == 7
    for found in ranks.run(size, on_rank, _evaluate, tmp_path, layout):
        torch.testing.assert_close(found, expected)


def _checkpointed(kind, folder, layout, name, resume):
    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2, "warmup_steps": 2}
    trainer = make(kind, folder, layout, **variant(name), **settings)
    with pytest.warns(UserWarning, match="never finished") if resume and not trainer.args.process_index else _nothing():
        trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return weights(trainer), logged(trainer, "loss", "grad_norm", "learning_rate")


_nothing = warnings.catch_warnings


@pytest.mark.parametrize(
    ("kind", "name", "before", "after"),
    [("Trainer", "", ZERO3, TP), ("SFTTrainer", "lora", TP, ZERO3), ("DPOTrainer", "", ZERO1, ZERO3)],
    ids=str,
)
@pytest.mark.tiers(quick=1, thorough=1)
def test_saving_and_resuming_under_another_layout(ranks, kind, name, before, after, tmp_path):
    expected = on_rank(_checkpointed, kind, tmp_path / "stock", None, name, False)
    assert_same(ranks.run(2, on_rank, _checkpointed, kind, tmp_path / "run", before, name, False)[0], expected)
    shutil.rmtree(tmp_path / "run/checkpoint-6")
    (tmp_path / "run/checkpoint-4/trainer_state.json").write_text("{")
    assert_same(ranks.run(2, on_rank, _checkpointed, kind, tmp_path / "run", after, name, True)[0], expected)
    file = "adapter_model.safetensors" if name else "model.safetensors"
    for folder in ("", "checkpoint-2", "checkpoint-4"):
        assert_gradients_equal(*(load_file(tmp_path / run / folder / file) for run in ("run", "stock")))
        ours, theirs = ({path.name for path in (tmp_path / run / folder).iterdir()} for run in ("run", "stock"))
        assert theirs - ours <= {"optimizer.pt", "rng_state.pth", "README.md"}


class Watching(transformers.TrainerCallback):
    def __init__(self):
        self.norms, self.saves = [], 0

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(float(model.model.norm.weight.grad.norm()))

    def on_save(self, *_, **__):
        self.saves += 1


def _best(folder, layout, only_model):
    watching = Watching()
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "save_total_limit": 1, "save_only_model": only_model}
    # The first checkpoint is the best.
    scores = iter([3, 2, 1])
    given = {"callbacks": [watching], "compute_metrics": lambda _: {"score": next(scores)}}
    trainer = make("Trainer", folder, layout, given=given, metric_for_best_model="score", **settings)
    trainer.train()
    return weights(trainer), watching.norms, watching.saves


@pytest.mark.parametrize(("layout", "only_model"), [(ZERO3, False), (TP, True)], ids=str)
@pytest.mark.tiers(quick=1)
def test_callbacks_and_the_best_model_at_the_end(ranks, layout, only_model, tmp_path):
    expected = on_rank(_best, tmp_path / "stock", None, only_model)
    found = ranks.run(2, on_rank, _best, tmp_path / "run", layout, only_model)[1]
    assert_gradients_equal(found[0], expected[0])
    assert_gradients_equal(found[0], load_file(tmp_path / "run/checkpoint-1/model.safetensors"))
    assert found[1] == pytest.approx(expected[1], rel=1e-4) and found[2] == expected[2] == 3
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-1"]


class Doubling(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


def test_a_loss_on_the_logits_at_padding_names_its_remedy(tmp_path):
    with launched(), pytest.raises(RuntimeError, match=r"output at padding.*unpad=False"):
        make("Trainer", tmp_path, ZERO1, cls=Doubling, max_steps=1).train()


@pytest.mark.parametrize(("cls", "bf16"), [(None, False), (None, True), (Doubling, False)])
def test_the_models_own_loss_makes_no_logits_unless_they_are_read(cls, bf16, tmp_path):
    shapes = set()

    def note(op, args, kwargs):
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.ndim == 3 and result.stride(-1):
            shapes.add(result.shape[-1])
        return result

    with launched():
        trainer = make("Trainer", tmp_path, ZERO1, {"unpad": cls is None}, cls=cls, max_steps=1, bf16=bf16)
        with torch_compat.dispatch_mode(note):
            trainer.train()
            trainer.evaluate()
        assert (VOCABULARY in shapes) == (cls is not None)
        if cls:
            plain = make("Trainer", tmp_path, cls=cls, max_steps=1)
            plain.train()
            assert_gradients_equal(weights(trainer), weights(plain))


def _reward(completions, **_):
    return [float(len(completion)) for completion in completions]


def _grpo(folder, layout):
    settings = {"num_generations": 2, "max_completion_length": 12, "beta": 0.0, "max_steps": 2}
    trainer = make("GRPOTrainer", folder, layout, given={"reward_funcs": _reward}, **settings)
    trainer.train()
    return weights(trainer), logged(trainer, "loss", "grad_norm", "reward")


def test_a_trainer_that_generates_equals_ddp(ranks, tmp_path):
    assert_same(*(ranks.run(2, on_rank, _grpo, tmp_path, layout)[0] for layout in (ZERO3, None)))


def _refusals(folder):
    import peft

    cases = [
        ("bf16_full_eval", "Trainer", ZERO1, {"bf16_full_eval": True}),
        ("auto_find_batch_size", "Trainer", ZERO1, {"auto_find_batch_size": True}),
        ("Adafactor is not known", "Trainer", ZERO1, {"optim": "adafactor"}),
        ("during backward", "Trainer", Layout(zero=0), {"optim": "lomo"}),
        ("cuda_graph", "Trainer", ZERO1, {"options": {"cuda_graph": True}}),
        ("replicas", "Trainer", Layout(replicas=3), {}),
        ("no tensor-parallel plan", "Trainer", TP, {"model": tiny("mamba")}),
        ("dispatch_batches", "Trainer", TP, {"accelerator_config": {"dispatch_batches": True}}),
        ("sync_ref_model", "DPOTrainer", ZERO3, variant("synced")),
        ("colocate", "GRPOTrainer", TP, {"num_generations": 2, "use_vllm": True, "given": {"reward_funcs": _reward}}),
        ("RLOOTrainer doesn't know", "RLOOTrainer", TP, {"num_generations": 2, "given": {"reward_funcs": _reward}}),
    ]
    with_mtp = tiny()
    gradloom.add_mtp(with_mtp, 1)
    tuned = peft.get_peft_model(tiny(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    cases += [("add_mtp", "Trainer", ZERO1, {"model": with_mtp}), ("peft", "Trainer", ZERO3, {"model": tuned})]
    for message, kind, layout, arguments in cases:
        with pytest.raises(UsageError, match=message):
            make(kind, folder, layout, gradient_accumulation_steps=1, **arguments)
    with pytest.raises(UsageError, match="no finished checkpoint"):
        make("Trainer", folder, ZERO1).train(resume_from_checkpoint=True)
    with pytest.raises(UsageError, match="from_pretrained"):
        make("Trainer", folder, ZERO1).train(resume_from_checkpoint=str(folder))
    with patch("gradloom.hf.trainer.storage._VERSION", 2):
        make("Trainer", folder, ZERO1, max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.raises(UsageError, match="trainer format 2"):
        make("Trainer", folder, ZERO1).train(resume_from_checkpoint=True)


def test_what_cannot_work_is_refused_when_the_trainer_is_made(ranks, tmp_path):
    ranks.run(2, on_rank, _refusals, tmp_path)
    for arguments, options in [
        ((object,), {}),
        ((transformers.Trainer, 3), {}),
        ((transformers.Trainer,), {"zero": 3}),
    ]:
        with pytest.raises(UsageError):
            gradloom.parallel_trainer(*arguments, **options)


def _in_fp8(folder):
    trainer = make("DPOTrainer", folder, ZERO3, {"fp8": True, "fp8_include": "*_proj"}, bf16=True, max_steps=1)
    with warnings.catch_warnings(action="ignore"):
        trainer.train()
    return logged(trainer, "loss", "rewards/chosen").tolist()


@pytest.mark.filterwarnings("ignore:On a CPU, ")
def test_a_reference_rounds_to_fp8_as_its_policy_does(ranks, tmp_path):
    assert ranks.run(2, on_rank, _in_fp8, tmp_path)[0] == [pytest.approx([math.log(2), 0], abs=1e-6)]
