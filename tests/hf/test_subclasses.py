"""parallel_trainer with subclasses that save and load by themselves, with second models, and with towers."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.testing import assert_gradients_equal
from tests.checkpoint.architectures import tiny_model
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.hf.trainers import launched, logged, make, on_rank, weights
from tests.tiny import VOCABULARY, tiny

pytest.importorskip("trl")

ZERO1, ZERO3, TP = Layout(zero=1), Layout(zero=3), Layout(tp=2)
EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


class OwnFormat(transformers.Trainer):
    """Saves and loads as SentenceTransformerTrainer does: in a layout of its own, and without calling `super()`."""

    loaded = None

    def _save(self, output_dir=None, state_dict=None):
        self.model.model.save_pretrained(output_dir)
        torch.save(self.model.lm_head.weight.detach().clone(), os.path.join(output_dir, "head.pt"))

    def _load_from_checkpoint(self, folder):
        self.loaded = os.path.basename(folder)
        self.model.model.load_state_dict(load_file(f"{folder}/model.safetensors"))
        self.model.lm_head.load_state_dict({"weight": torch.load(f"{folder}/head.pt")})

    def _load_best_model(self):
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def _own_format(folder, layout, bf16=False):
    scores = iter([1, 3, 2, 2])  # The second checkpoint is the best.
    settings = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "bf16": bf16, **EACH_STEP}
    settings |= {"metric_for_best_model": "score", "given": {"compute_metrics": lambda _: {"score": next(scores)}}}
    trainer = make("Trainer", folder, layout, cls=OwnFormat, **settings)
    trainer.train()
    trainer.save_model()
    resumed = make("Trainer", folder / "resumed", layout, cls=OwnFormat, bf16=bf16)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    assert (trainer.loaded, resumed.loaded) == ("checkpoint-2", "checkpoint-1")
    return weights(trainer), weights(resumed)


def _saved(folder):
    base = {f"model.{name}": tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    return base | {"lm_head.weight": torch.load(folder / "head.pt")}


@pytest.mark.parametrize("layout", [ZERO1, ZERO3, TP], ids=str)
@pytest.mark.tiers(thorough=2)
def test_a_subclass_saves_and_loads_in_its_own_way(ranks, layout, tmp_path):
    expected = on_rank(_own_format, tmp_path / "stock", None)
    for found in ranks.run(2, on_rank, _own_format, tmp_path / "run", layout):
        for ours, theirs in zip(found, expected, strict=True):
            assert_gradients_equal(ours, theirs)
    for folder in ("", "checkpoint-1", "checkpoint-3"):
        assert_gradients_equal(_saved(tmp_path / "run" / folder), _saved(tmp_path / "stock" / folder))


def test_a_subclass_saves_the_masters_under_bf16(tmp_path):
    best, _ = on_rank(_own_format, tmp_path, ZERO1, True)
    torch.testing.assert_close(_saved(tmp_path), best, rtol=0, atol=0)
    assert not torch.equal(best["lm_head.weight"], best["lm_head.weight"].bfloat16().float())


class Meddling(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model(torch.tensor([[1]]))

    def _load_best_model(self):
        super()._load_best_model()
        self.model.lm_head.weight.data.zero_()


def test_what_a_subclass_cannot_do_with_the_plain_weights_is_an_error(tmp_path):
    with launched():
        trainer = make("Trainer", tmp_path, ZERO1, cls=Meddling)
        with pytest.raises(GradloomError, match="can't run inside the trainer's _save"):
            trainer.save_model()
        trainer.engine.save(tmp_path / "best/gradloom")
        trainer.state.best_model_checkpoint = str(tmp_path / "best")
        with pytest.raises(UsageError, match=r"gives lm_head\.weight other values"):
            trainer._load_best_model()


def _rank_1_fails_to_save(folder):
    trainer, save = make("Trainer", folder, ZERO1, save_total_limit=1, **EACH_STEP), torch.save

    def failing(value, file, *args, **kwargs):
        if str(file).endswith("checkpoint-2/rng_state_1.pth"):
            raise OSError(28, "No space left on device")
        save(value, file, *args, **kwargs)

    with patch("torch.save", failing), pytest.raises(GradloomError, match="on rank 1: No space"):
        trainer.train()


def test_an_older_checkpoint_stays_until_every_rank_has_written_the_new_one(ranks, tmp_path):
    ranks.run(2, on_rank, _rank_1_fails_to_save, tmp_path)
    assert [file.parent.name for file in tmp_path.glob("*/trainer_state.json")] == ["checkpoint-1"]
    gradloom.verify_checkpoint(tmp_path / "checkpoint-1/gradloom")


def _resume_on_fewer_data_ranks(folder):
    unbroken = make("Trainer", folder, ZERO1, **EACH_STEP)
    unbroken.train()
    checkpoint = str(folder / "checkpoint-1")
    with pytest.raises(UsageError, match=r"had 8 samples, and now has 4.*gradient_accumulation_steps=4"):
        make("Trainer", folder, TP, gradient_accumulation_steps=2).train(resume_from_checkpoint=checkpoint)
    resumed = make("Trainer", folder, TP, gradient_accumulation_steps=4)
    resumed.train(resume_from_checkpoint=checkpoint)
    assert_gradients_equal(weights(resumed), weights(unbroken))


@pytest.mark.thorough
def test_resuming_with_another_number_of_samples_in_a_step_is_refused(ranks, tmp_path):
    ranks.run(2, on_rank, _resume_on_fewer_data_ranks, tmp_path)


def test_a_reference_on_the_meta_device_needs_weights(tmp_path):
    tiny().save_pretrained(tmp_path / "start")
    with torch.device("meta"):
        reference = tiny()
    with launched():
        with pytest.raises(UsageError, match="meta device, and names no stored weights"):
            make("DPOTrainer", tmp_path, ZERO1, given={"ref_model": reference})
        gradloom.parallelize(reference.requires_grad_(False), ZERO1, weights=tmp_path / "start", device="cpu")
        ours = make("DPOTrainer", tmp_path, ZERO1, given={"ref_model": reference}, max_steps=1)
        stock = make("DPOTrainer", tmp_path, max_steps=1)
        for trainer in (ours, stock):
            trainer.train()
        assert_gradients_equal(weights(ours), weights(stock))


def _train(kind, folder, layout, name, options=None):
    changes = {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.2} if name == "opt" else {}
    trainer = make(kind, folder, layout, options, model=tiny(name, **changes), max_steps=2)
    trainer.train()
    is_sharded = layout is not None and any(entry.spec.is_model_parallel for entry in trainer.engine.entries)
    return weights(trainer), trainer.state.total_flos, is_sharded


@pytest.mark.thorough
def test_trl_under_tp_on_a_model_whose_plan_is_derived(ranks, tmp_path):
    found, _, is_sharded = ranks.run(2, on_rank, _train, "SFTTrainer", tmp_path, TP, "opt")[0]
    assert is_sharded
    assert_gradients_equal(found, on_rank(_train, "SFTTrainer", tmp_path, None, "opt")[0])


@pytest.mark.parametrize(
    ("layout", "name"), [(TP, "llama"), (Layout(cp=2), "llama"), (Layout(ep=2), "mixtral")], ids=str
)
@pytest.mark.thorough
def test_total_flos_is_that_of_the_stock_class(ranks, layout, name, tmp_path):
    expected = on_rank(_train, "Trainer", tmp_path, None, name)[1]
    same_padding = {"unpad": False, "share_prefixes": False}  # Regrouped samples have less, and it is counted.
    flos = ranks.run(2, on_rank, _train, "Trainer", tmp_path, layout, name, same_padding)[0][1]
    assert flos == pytest.approx(expected, rel=1e-6)


def _llava():
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4, "num_hidden_layers": 2}
    vision |= {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    changes = {"vision_config": vision, "text_config": tiny().config.to_dict(), "image_token_index": VOCABULARY - 1}
    return tiny_model("llava", "AutoModelForImageTextToText", **changes)


def _collate(rows):
    """Only row 7 has an image. It comes in the fourth step, when ranks on GPUs would no longer negotiate."""
    (number,) = (row["input_ids"][0] for row in rows)
    ids = torch.tensor([[number, VOCABULARY - 1 if number == 7 else 9, 3, number + 1, 5]])
    image = {"pixel_values": torch.linspace(-1, 1, 48).view(1, 3, 4, 4)} if number == 7 else {}
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids), **image}


class Distilling(transformers.Trainer):
    """Runs a second model between the first one's forward and its backward."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        if not hasattr(self, "teacher"):
            self.teacher = self.accelerator.prepare_model(_llava().requires_grad_(False), evaluation_mode=True)
        outputs = model(**inputs)
        return (outputs.logits - 0.5 * self.teacher(**inputs).logits).square().mean()


def _one_image(kind, folder, layout):
    from datasets import Dataset

    given = {"train_dataset": Dataset.from_list([{"input_ids": [n]} for n in range(8)]), "data_collator": _collate}
    settings = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "ddp_timeout": 20}
    settings |= {"gradient_accumulation_steps": 1, "ddp_find_unused_parameters": True}
    if kind == "SFTTrainer":
        settings |= {"dataset_kwargs": {"skip_prepare_dataset": True}, "gradient_checkpointing": False}
    cls = Distilling if kind == "Trainer" else None
    trainer = make(kind, folder, layout, cls=cls, model=_llava(), given=given | {"eval_dataset": None}, **settings)
    trainer.train()
    dist.barrier()
    return weights(trainer), logged(trainer, "loss", "grad_norm")


@pytest.mark.parametrize("kind", ["SFTTrainer", "Trainer"])
@pytest.mark.parametrize("way", [as_on_cpus, as_on_gpus])
@pytest.mark.thorough
def test_an_image_on_one_rank_only_equals_ddp(ranks, kind, way, tmp_path):
    ours, ddp = (ranks.run(2, way, on_rank, _one_image, kind, tmp_path, layout)[0] for layout in (ZERO3, None))
    projector = "model.multi_modal_projector.linear_1.bias"
    assert not torch.equal(ddp[0][projector], _llava().state_dict()[projector])
    torch.testing.assert_close(ours[1], ddp[1], rtol=1e-4, atol=1e-6)
    assert_gradients_equal(ours[0], ddp[0])
