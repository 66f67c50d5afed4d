"""A use of a sharded weight outside its layer is found in whichever backward pass it comes."""

import pytest

import gradloom
from gradloom import GradloomError, Layout
from tests.tiny import own_loss, text, tiny


def _penalised_late(layout, kind, name):
    model = tiny(kind)
    engine = gradloom.parallelize(model, layout)

    def loss_fn(model, batch):
        total, count = own_loss(model, {"input_ids": batch["input_ids"]})
        return (total + 0.1 * model.get_parameter(name).norm() if batch["penalty"] else total), count

    engine.forward_backward(loss_fn, [text() | {"penalty": False}] * 18)
    engine.zero_grad()
    with pytest.raises(GradloomError, match="is used outside its own layer"):
        engine.forward_backward(loss_fn, [text() | {"penalty": penalty} for penalty in (False, True)])


@pytest.mark.parametrize(
    ("layout", "kind", "name"),
    [
        (Layout(tp=2), "llama", "model.layers.0.mlp.up_proj.weight"),
        (Layout(ep=2), "mixtral", "model.layers.0.mlp.experts.down_proj"),
    ],
    ids=["tp", "ep"],
)
@pytest.mark.tiers(quick="ep")
def test_a_penalty_in_the_twentieth_micro_batch(ranks, layout, kind, name):
    ranks.run(2, _penalised_late, layout, kind, name)
