"""A Trainer's samples stay in their micro-batches wherever moving them would change the update."""

import pytest
import torch
import transformers

from gradloom import Layout
from tests.hf.trainers import make, on_rank, weights
from tests.tiny import tiny

pytest.importorskip("trl")


class Wrapper(torch.nn.Module):
    """It accepts `num_items_in_batch` and drops it, so its loss is the micro-batch's mean."""

    def __init__(self):
        super().__init__()
        self.lm = tiny()

    def forward(self, input_ids, attention_mask, labels, **kwargs):
        return {"loss": self.lm(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss}


class Subclass(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


def _train(folder, layout, build):
    trainer = make("Trainer", folder, layout, model=build(), max_steps=1)
    trainer.train()
    return weights(trainer)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "build",
    [Wrapper, lambda: Subclass(tiny().config), lambda: tiny(attention_dropout=0.2).eval()],
    ids=["wrapper", "subclass", "dropout in a model loaded for evaluation"],
)
def test_the_update_is_the_stock_one(tmp_path, build):
    expected = on_rank(_train, tmp_path / "stock", None, build)
    ours = on_rank(_train, tmp_path / "ours", Layout(), build)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)


def _lengths(folder, kind, bf16):
    trainer = make(kind, folder, Layout(), bf16=bf16)
    trainer.model.eval()
    batches, _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 4, trainer.args.device)
    assert not any(module.training for module in trainer.model.modules())
    return torch.cat([batch["attention_mask"].sum(1) for batch in batches]).tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "bf16"), [("Trainer", False), ("Trainer", True), ("SFTTrainer", True)])
def test_the_libraries_own_wrappers_of_forward_allow_another_order(tmp_path, kind, bf16):
    lengths = on_rank(_lengths, tmp_path, kind, bf16)
    assert lengths == sorted(lengths, reverse=True)
