"""Each way of balancing against its textbook form in one process, and its state in checkpoints."""

import pytest
import torch

import gradloom
from gradloom import UsageError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.expert_parallel.common import FAMILIES, build, oracle_of, share, start
from tests.expert_parallel.textbook import Textbook, check_against_textbook, step_batches
from tests.tiny import own_loss, padded, text, tiny

METHODS = [*((kind, "global") for kind in FAMILIES), ("deepseek_v3", "bias")]


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(("kind", "method"), METHODS)
@pytest.mark.tiers(
    quick="deepseek_v3-global-4",
    thorough=["mixtral-global-2", "qwen3_moe-global-3", "gpt_oss-global-2", "deepseek_v3-bias-3", "deepseek_v3-bias-4"],
)
def test_families(ranks, kind, method, size):
    ranks.run(size, check_against_textbook, kind, method, {})


LAYOUTS = {
    "alone": (1, {}),
    "recompute": (2, {"recompute": True}),
    "zero3-recompute": (2, {"ep": 1, "zero": 3, "recompute": True}),
    "cp": (2, {"cp": 2}),
    "tp": (2, {"ep": 1, "tp": 2}),
    "tp-sequence-ep": (4, {"tp": 2, "sequence_parallel": True}),
}


@pytest.mark.parametrize("method", ["global", "bias"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.tiers(
    quick="recompute-bias",
    thorough=["alone-bias", "zero3-recompute-global", "cp-global", "tp-bias", "tp-sequence-ep-global"],
)
def test_no_layout_changes_it(ranks, layout, method):
    size, options = LAYOUTS[layout]
    ranks.run(size, check_against_textbook, "deepseek_v3", method, options)


def _loads_with_padding():
    engine, ids, loads = start(build(), balance="global"), text()["input_ids"], []
    batch = {"input_ids": ids, "attention_mask": torch.tensor([[1], [0]]).expand_as(ids)}
    for data in ([batch], [{key: value[None, row] for key, value in batch.items()} for row in range(2)]):
        engine.forward_backward(gradloom.causal_lm_loss, data)
        loads.append([int(load.sum()) for load in engine.expert_load.values()])
        engine.zero_grad()
    return loads


def test_a_micro_batch_of_padding_counts_for_nothing(ranks):
    assert ranks.run(1, _loads_with_padding)[0] == [[2 * 9] * 2] * 2


def _two_calls_under_reentrant_checkpointing():
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    engine = start(model, balance="global", unpad=False, share_prefixes=False)
    first, second = padded(), padded(1)
    second["attention_mask"] = torch.ones_like(second["attention_mask"])
    engine.forward_backward(own_loss, [first, second])
    one_by_one = engine.expert_load
    engine.zero_grad()
    engine.forward_backward(lambda model, batch: own_loss(model, batch)[0] + own_loss(model, second)[0], [first])
    torch.testing.assert_close(engine.expert_load, one_by_one, rtol=0, atol=0)
    engine.zero_grad()

    early, late = (own_loss(model, first)[0] for _ in range(2))
    engine.backward(early, last=False)
    own_loss(model, second)
    with pytest.raises(gradloom.GradloomError, match="use_reentrant=False"):
        engine.backward(late)


def test_a_recomputed_layer_never_takes_another_calls_mask(ranks):
    ranks.run(1, _two_calls_under_reentrant_checkpointing)


def test_selective_recompute_of_a_call_without_a_mask_after_one_with():
    def both(model, pair):
        return tuple(map(sum, zip(*(own_loss(model, batch) for batch in pair), strict=True)))

    engine, pairs = gradloom.parallelize(tiny("qwen2_moe"), recompute="selective", device="cpu"), [(text(), padded())]
    engine.forward_backward(both, pairs)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(tiny("qwen2_moe"), both, pairs)[1])
    assert {int(load.sum()) for load in engine.expert_load.values()} == {2 * (18 + 13)}


def test_a_bias_that_is_a_sharded_parameter(ranks):
    ranks.run(2, check_against_textbook, "ernie4_5_moe", "bias", {"zero": 3})


def _state(engine):
    biases = [tensor for name, tensor in engine.full_state_dict().items() if "correction" in name]
    return torch.cat([*biases, *engine.balancing.state.values()]).clone()


def _only_updates_count(method):
    engine = start(build("deepseek_v3").bfloat16(), balance=method)
    halves = [list(engine.model.parameters())[i::2] for i in range(2)]
    optimizers, before = [engine.optimizer(torch.optim.AdamW, half) for half in halves], _state(engine)

    def step(scale, update=True):
        engine.forward_backward(lambda model, batch: own_loss(model, batch)[0] * scale, [text(engine.rank)])
        for optimizer in optimizers if update else ():
            optimizer.step()
        engine.zero_grad()
        return _state(engine)

    assert torch.equal(step(torch.nan if engine.rank else 1.0), before)
    assert torch.equal(step(1.0, update=False), before)
    assert (after := step(1.0)).any() and after.dtype == torch.float32
    assert method == "global" or after.abs().max() == torch.tensor(1e-3)  # Once, for two optimizers.


@pytest.mark.parametrize("method", ["global", "bias"])
@pytest.mark.tiers(quick="bias")
def test_a_skipped_or_dropped_step_changes_nothing(ranks, method):
    ranks.run(2, _only_updates_count, method)


def _plain_loop_load():
    model = build()
    engine, book = start(model), Textbook(oracle_of(build()), None, 0)
    book.gradients(step_batches(0)[:4])
    for batch in share(engine, step_batches(0)[:4]):
        own_loss(model, batch)[0].backward()
    assert [load.tolist() for load in engine.expert_load.values()] == [x.tolist() for x in book.load.values()]


def test_a_plain_loop_counts_all_its_passes(ranks):
    ranks.run(2, _plain_loop_load)


def _saved_and_loaded(kind, method, source, target, options):
    engine = start(build(kind, seed=bool(source)), balance=method, **options)
    optimizer = engine.optimizer(torch.optim.AdamW)
    if source:
        engine.load(source, optimizer)
    for step in () if source else range(2):
        engine.forward_backward(gradloom.causal_lm_loss, share(engine, step_batches(step)))
        optimizer.step()
        optimizer.zero_grad()
    engine.save(target, optimizer)
    engine.export(target.with_suffix(".model"))
    local = [value for state in optimizer.state.values() for value in state.values()]
    return engine.full_state_dict(), _state(engine), local


@pytest.mark.parametrize(("kind", "method"), METHODS)
@pytest.mark.tiers(quick="deepseek_v3-bias", thorough="mixtral-global")
def test_checkpoints_move_between_sizes_bit_for_bit(ranks, kind, method, tmp_path):
    import transformers

    chain = [(2, {}), (3, {"zero": 3}), (1, {}), (4, {"ep": 2, "zero": 3}), (2, {})]
    found = [
        ranks.run(size, _saved_and_loaded, kind, method, i and tmp_path / f"c{i - 1}", tmp_path / f"c{i}", options)
        for i, (size, options) in enumerate(chain)
    ]
    assert found[0][0][1].any()
    torch.testing.assert_close(found[-1], found[0], rtol=0, atol=0)
    for i, (first, *_) in enumerate(found):
        torch.testing.assert_close(first[:2], found[0][0][:2], rtol=0, atol=0)
        served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"c{i}.model")
        torch.testing.assert_close(served.state_dict(), first[0], rtol=0, atol=0)


def _own_router_loss():
    model = build(output_router_logits=True, router_aux_loss_coef=0.5)
    plain, engine, data = oracle_of(model), start(model), step_batches(0)
    result = engine.forward_backward(gradloom.causal_lm_loss, share(engine, data))
    loss, expected = plain_gradients(plain, own_loss, data)
    assert_gradients_equal(engine.full_gradients(), expected)
    plain.config.output_router_logits = False
    language = float(plain_gradients(plain, own_loss, data)[0])
    assert float(result.metrics["lm_loss"]) == pytest.approx(language, rel=1e-5)
    assert float(result.metrics["router_loss"]) == pytest.approx((float(loss) - language) / 0.5, rel=1e-4)
    assert gradloom.causal_lm_loss(build(output_router_logits=True), text())[2].keys() == {"lm_loss", "router_loss"}


def test_the_models_own_loss_is_reported_apart(ranks):
    ranks.run(2, _own_router_loss)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (tiny, {"balance": "global"}, "has none"),
        (build, {"balance": "bias"}, "MixtralForCausalLM lacks"),
        (build, {"balance_rate": 0.1}, "no effect without"),
        (build, {"balance": "global", "balance_rate": -1}, "isn't negative"),
        (build, {"balance": True}, "must be one of"),
    ],
)
def test_what_is_refused(make, options, words):
    with pytest.raises(UsageError, match=words):
        start(make(), **options)
