"""Each way of balancing against its textbook form in one process, and its state in checkpoints."""

import pytest
import torch

import gradloom
from gradloom import UsageError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.checkpoint.architectures import tiny_model
from tests.expert_parallel.common import FAMILIES, build, oracle_of, share, start
from tests.tiny import own_loss, padded, text, tiny

SGD = {"lr": 0.1, "momentum": 0.9}


def _data(step):
    """Five micro-batches, in some of which a row ends in padding."""
    found = [text(10 * step + i, 2, 6 + i) for i in range(5)]
    for batch in found[::2]:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][0, 4:] = 0
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return found


class Textbook:
    def __init__(self, model, method, rate):
        self.model, self.method, self.rate = model, method, rate
        blocks = [module for module in model.modules() if hasattr(module, "experts")]
        self.routers = [getattr(block, "gate", None) or block.router for block in blocks]
        self.routed, self.shares, self.count_per_token = {}, {}, 0
        for router in self.routers:
            router.register_forward_hook(lambda router, _, out: self.routed.update({router: out}))

    def loss(self, model, batch):
        total, count = own_loss(model, batch)
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().bool()
        self.tokens, self.count = self.tokens + int(real.sum()), self.count + int(count)
        for router in self.routers:
            logits, _, index = self.routed[router]
            self.load[router] += index[real].flatten().bincount(minlength=logits.shape[1])
            if self.method == "global" and self.shares:
                switch = logits.shape[1] * (logits[real].softmax(1) * self.shares[router]).sum()
                total = total + self.rate * self.count_per_token * switch
        return total, count

    def gradients(self, data):
        self.load, self.tokens, self.count = dict.fromkeys(self.routers, 0), 0, 0
        return plain_gradients(self.model, self.loss, data)[1]

    def update(self):
        self.shares = {router: load / load.sum() for router, load in self.load.items()}
        self.count_per_token = self.count / self.tokens
        for router, load in self.load.items() if self.method == "bias" else ():
            bias = next(t for name, t in (*router.named_buffers(), *router.named_parameters()) if "correction" in name)
            bias.data += self.rate * (load.double().mean() - load).sign().float()


def _against_textbook(kind, method, options):
    model = build(kind) if kind in FAMILIES else tiny_model(kind, moe_layer_start_index=0)
    book = Textbook(oracle_of(model), method, 0.5 if method == "global" else 0.02)
    with hostile():
        engine = start(model, balance=method, balance_rate=book.rate, **options)
        optimizers = engine.optimizer(torch.optim.SGD, **SGD), torch.optim.SGD(book.model.parameters(), **SGD)
        for step in range(3):
            expected = book.gradients(_data(step))
            engine.evaluate(gradloom.causal_lm_loss, share(engine, _data(9)))
            engine.forward_backward(gradloom.causal_lm_loss, share(engine, _data(step)))
            assert_gradients_equal(engine.full_gradients(), expected)
            assert [load.tolist() for load in engine.expert_load.values()] == [x.tolist() for x in book.load.values()]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            book.update()
            assert_gradients_equal(state := engine.full_state_dict(), book.model.state_dict())
            assert all(torch.equal(t, state[n]) for n, t in book.model.state_dict().items() if "correction" in n)
            book.model.load_state_dict(state)


METHODS = [*((kind, "global") for kind in FAMILIES), ("deepseek_v3", "bias")]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(("kind", "method"), METHODS)
def test_families(ranks, kind, method, size):
    ranks.run(size, _against_textbook, kind, method, {})


LAYOUTS = {
    "alone": (1, {}),
    "recompute": (2, {"recompute": True}),
    "zero3-recompute": (2, {"ep": 1, "zero": 3, "recompute": True}),
    "cp": (2, {"cp": 2}),
    "tp": (2, {"ep": 1, "tp": 2}),
    "tp-sequence-ep": (4, {"tp": 2, "sequence_parallel": True}),
}


@pytest.mark.sampled(len(LAYOUTS))
@pytest.mark.parametrize("method", ["global", "bias"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_changes_it(ranks, layout, method):
    size, options = LAYOUTS[layout]
    ranks.run(size, _against_textbook, "deepseek_v3", method, options)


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
    engine = start(model, balance="global")
    for _ in range(2):
        engine.forward_backward(own_loss, [padded(), padded(1)])
        engine.zero_grad()
    with pytest.raises(gradloom.GradloomError, match="use_reentrant=False"):
        engine.forward_backward(lambda model, batch: own_loss(model, batch)[0] + own_loss(model, text())[0], [padded()])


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
    ranks.run(2, _against_textbook, "ernie4_5_moe", "bias", {"zero": 3})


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
def test_a_skipped_or_dropped_step_changes_nothing(ranks, method):
    ranks.run(2, _only_updates_count, method)


def _plain_loop_load():
    model = build()
    engine, book = start(model), Textbook(oracle_of(build()), None, 0)
    book.gradients(_data(0)[:4])
    for batch in share(engine, _data(0)[:4]):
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
        engine.forward_backward(gradloom.causal_lm_loss, share(engine, _data(step)))
        optimizer.step()
        optimizer.zero_grad()
    engine.save(target, optimizer)
    engine.export(target.with_suffix(".model"))
    local = [value for state in optimizer.state.values() for value in state.values()]
    return engine.full_state_dict(), _state(engine), local


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("kind", "method"), METHODS)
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
    plain, engine, data = oracle_of(model), start(model), _data(0)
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
