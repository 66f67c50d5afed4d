"""What has made expert parallelism wrong, or hang, elsewhere."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch import nn

import gradloom
from gradloom import GradloomError, RankError, UsageError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded
from tests.comm.transports import as_on_gpus
from tests.expert_parallel.common import batches, build, check_parity, check_step, oracle_of, share, start
from tests.tensor_parallel.common import compiled_with
from tests.tiny import mtp_loss, own_loss, packed, padded, shake, text, tiny


def _only_expert_zero(options):
    model = build("gpt_oss", num_experts_per_tok=1)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[0] = 100
    plain = oracle_of(model)
    with hostile():
        engine = start(model, **options)
        optimizers = (
            engine.optimizer(torch.optim.SGD, lr=0.5, weight_decay=0.1),
            torch.optim.SGD(plain.parameters(), lr=0.5, weight_decay=0.1),
        )
        for _ in range(2):
            check_step(engine, plain)
            assert all(load[0] > 0 and not load[1:].any() for load in engine.expert_load.values())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert_gradients_equal(engine.full_state_dict(), plain.state_dict())


@pytest.mark.parametrize(("size", "options"), [(1, {}), (2, {}), (4, {"ep": 2, "zero": 3})])
@pytest.mark.tiers(quick=1)
def test_idle_experts_and_ranks_get_zeros_and_decay(ranks, size, options):
    ranks.run(size, _only_expert_zero, options)


def _parity(kind, options, counts=(None,), **changes):
    check_parity(build(kind, **changes), counts, **options).close()


def test_more_ranks_than_experts(ranks):
    ranks.run(4, _parity, "mixtral", {}, experts=3)


def test_experts_across_replicas_of_another_size(ranks):
    ranks.run(6, _parity, "mixtral", {"ep": 2, "replicas": 2, "zero": 3})


@pytest.mark.parametrize("options", [{}, {"ep": 2, "zero": 3, "recompute": True}])
@pytest.mark.tiers(quick=1)
def test_ranks_that_stopped_negotiating_still_serve_a_short_step(ranks, options):
    ranks.run(4, as_on_gpus, _parity, "deepseek_v3", options, (None, None, None, 5, None, 1))


def _deep():
    check_parity(build("qwen3_moe", num_hidden_layers=16, initializer_range=0.05), (3,), zero=3, recompute=True)


def test_a_deep_model(ranks):
    ranks.run(2, _deep)


def _fp64():
    model = build().double()
    plain, engine = oracle_of(model), start(model)
    loss_fn = lambda model, batch: model(**batch).logits.square().sum()  # noqa: E731
    expected = plain_gradients(plain, loss_fn, batches(4))[1]
    engine.forward_backward(loss_fn, share(engine, batches(4)))
    assert_gradients_equal(engine.full_gradients(), expected, rtol=1e-6)  # Its routers' softmax is in fp32.


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.tiers(quick=1)
def test_fp64(ranks, size):
    ranks.run(size, _fp64)


def _sums_in_fp32():
    model = build("gpt_oss", num_hidden_layers=1)
    experts = model.model.layers[0].mlp.experts
    for param in experts.parameters():
        nn.init.zeros_(param)
    experts._apply_gate = lambda inner: inner[:, ::2] + 1
    engine = start(model, dtype=torch.bfloat16)

    def loss_fn(model, scale):
        x, last = torch.ones(1, 16, dtype=torch.bfloat16), torch.tensor([[4]])
        return experts(x, last, torch.ones(1, 1)).sum() * scale, 1 / (2 * engine.data_size)

    engine.forward_backward(loss_fn, [256.0, 1.0] if engine.rank == 0 else [0.0, 0.0])
    for name in ("down_proj", "down_proj_bias"):
        assert engine.full_gradients()[f"model.layers.0.mlp.experts.{name}"][4].unique().tolist() == [257]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.tiers(quick="2")
def test_bf16_gradients_add_up_in_fp32(ranks, size):
    ranks.run(size, _sums_in_fp32)


def _evaluate_and_generate(options):
    model = build("qwen2_moe").eval()
    plain, engine, data = oracle_of(model), start(model, **options), batches(5)
    for some in (data, data[:1]):
        expected = plain_gradients(plain, own_loss, some)[0]
        assert float(engine.evaluate(own_loss, share(engine, some)).loss) == pytest.approx(float(expected), rel=1e-5)
    prompt, settings = text(engine.rank, 1, 4)["input_ids"], {"max_new_tokens": 1 + engine.rank, "do_sample": False}
    with engine.gathered():
        if engine.rank:
            assert torch.equal(model.generate(prompt, **settings), plain.generate(prompt, **settings))
    check_step(engine, plain)


@pytest.mark.parametrize("options", [{}, {"ep": 2, "zero": 3}])
@pytest.mark.tiers(quick=1)
def test_each_rank_evaluates_and_generates_as_much_as_it_likes(ranks, options):
    ranks.run(4, _evaluate_and_generate, options)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(layer.mlp for layer in build("qwen2_moe", num_hidden_layers=3).model.layers)
        self.embed = nn.Embedding(37, 16)

    def forward(self, ids, order, drop=False):
        x = self.embed(ids)
        for i in order:
            out = self.blocks[i](x)
            x = x + (out.detach() if drop and i == 1 else out)
        return x.square().mean()


def _call(model, batch):
    return model(*batch)


def _other_blocks(options):
    model = Stack()
    orders = [(0, 1, 2), (2, 0), (1, 1, 0), (), (2,)]
    data = [(text(i)["input_ids"], order) for i, order in enumerate(orders)]
    plain = copy.deepcopy(model)
    with hostile():
        check_step(start(model, **options), plain, data, _call)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("size", "options"), [(2, {}), (4, {"ep": 2, "zero": 3}), (4, {"ep": 2, "zero": 2})])
@pytest.mark.tiers(quick="4-options2-False", thorough=["2-options0-True", "4-options1-False"])
def test_ranks_skip_repeat_and_reorder_blocks(ranks, size, options, recompute):
    ranks.run(size, _other_blocks, options | {"recompute": recompute})


def _dropped_on_one_rank():
    engine = start(Stack())
    with pytest.raises(RankError, match=r"blocks\.1\.experts together"):
        engine.forward_backward(_call, [(text()["input_ids"], (0, 1, 2), engine.rank == 1)])


def test_a_result_that_only_some_ranks_go_back_through_is_an_error(ranks):
    ranks.run(2, _dropped_on_one_rank)


def _own_checkpointing(reentrant):
    model = build("deepseek_v3")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_parity(model, (None, 3))


@pytest.mark.filterwarnings("ignore:.*reentrant")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.tiers(quick=1)
def test_transformers_own_checkpointing(ranks, reentrant):
    ranks.run(2, _own_checkpointing, reentrant)


def _traffic(kind, recompute):
    model, order = build(kind, experts=4, num_hidden_layers=2, num_experts_per_tok=4), []
    engine = start(model, recompute=recompute)
    shared = next(module for name, module in model.model.layers[1].mlp.named_children() if name.startswith("shared"))
    with recorded() as events:
        shared.down_proj.register_forward_hook(lambda *_: events.append("shared"))
        shared.down_proj.register_full_backward_hook(lambda *_: events.append("shared"))
        engine.forward_backward(own_loss, [text(engine.rank)])
    for event in events:
        if event == "shared" or "layers.1.mlp.experts" in event.tag:
            order.append(event if event == "shared" else f"{event.phase} {event.tag.split(' of ')[0]}")
    counted = sum(event != "shared" and event.phase == "launch" and "numbers" in event.tag for event in events)
    return order, counted / len(engine.expert_load)


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen2_moe"])
@pytest.mark.tiers(quick=1)
def test_shared_experts_run_while_tokens_travel(ranks, kind):
    order, _ = ranks.run(2, _traffic, kind, False)[0]
    assert order[:3] == ["launch the dispatch", "shared", "wait the dispatch"]
    assert order[-3:] == ["launch the dispatch's backward", "shared", "wait the dispatch's backward"]


def test_recompute_reuses_the_route(ranks):
    assert ranks.run(2, _traffic, "deepseek_v3", True)[0][1] == 1


def _rows_sent():
    from gradloom.expert_parallel.dispatch import DispatchPlanner

    engine = start(build())
    index = torch.tensor([[0, 1, 2], [2, 3, 4], [1, 5, 5]])
    return DispatchPlanner(5, engine.mesh.group(("ep",)), engine.device).plan(index)[:3]


def test_a_token_travels_once_to_each_rank_that_needs_it(ranks):
    assert ranks.run(2, _rows_sent) == [([2, 2], [2, 2], [2, 4, 0]), ([2, 2], [2, 2], [4, 2, 2])]


def _hooks_change_the_calls(kind):
    model = build(kind)
    for block in (layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")):
        block.experts.register_forward_pre_hook(lambda _, args: (args[0] * 2, *args[1:]))
    first = model.model.layers[1].mlp
    first.gate.register_forward_hook(lambda _, args, out: (out[0], out[1] / 3, out[2]))
    getattr(first, "shared_experts", getattr(first, "shared_expert", None)).register_forward_pre_hook(
        lambda _, args: (-args[0],)
    )
    check_parity(model, (3,))


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen2_moe"])
@pytest.mark.tiers(quick="qwen2_moe")
def test_calls_made_early_are_not_used_for_other_inputs(ranks, kind):
    ranks.run(2, _hooks_change_the_calls, kind)


def _lora(options, names):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=names, init_lora_weights=False)
    check_parity(peft.get_peft_model(build("qwen3_moe"), settings), (None, 1), **options)


@pytest.mark.parametrize("names", [[], ["experts.gate_up_proj", "experts.down_proj"]], ids=["attention", "experts"])
@pytest.mark.parametrize(
    ("size", "options"), [(1, {}), (2, {"recompute": True}), (4, {"ep": 2, "zero": 3}), (4, {"tp": 2})]
)
@pytest.mark.tiers(
    quick="2-options1-experts", thorough=["1-options0-attention", "4-options2-attention", "4-options3-experts"]
)
def test_lora(ranks, size, options, names):
    ranks.run(size, _lora, options, names)


def _mtp(options):
    model = build("qwen3_moe")
    shake(gradloom.add_mtp(model, 2))
    plain = oracle_of(model)
    check_step(start(model, **options), plain, [text(), packed(1), padded(2)], gradloom.causal_lm_loss, mtp_loss)


@pytest.mark.parametrize("options", [{"zero": 3, "recompute": True}, {"cp": 2}])
@pytest.mark.tiers(quick=1)
def test_multi_token_prediction(ranks, options):
    ranks.run(2, _mtp, options)


def _compiled(kind, backend, options):
    graphs = []
    for depth in (3, 5):
        with compiled_with(backend) as counted:
            model = build(kind, num_hidden_layers=depth, initializer_range=0.05)
            plain, engine = oracle_of(model), start(model, compile=True, **options)
            check_step(engine, plain, [text(i) for i in range(3)])
            graphs.append(counted()[0])
    assert 0 < graphs[0] == graphs[1], graphs


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [("gpt_oss", 1, {"recompute": True}), ("deepseek_v3", 2, {"zero": 3}), ("qwen2_moe", 2, {"recompute": True})],
)
@pytest.mark.tiers(thorough="qwen2_moe-2-options2-aot_eager")
def test_compiled_blocks_share_their_graphs(ranks, kind, size, options, backend):
    ranks.run(size, _compiled, kind, backend, options)


def _plain_loop():
    model = build("gpt_oss")
    plain, engine, data = oracle_of(model), start(model, zero=2), batches(4)
    mean = lambda model, batch: model(**batch, labels=batch["input_ids"]).loss  # noqa: E731
    for batch in share(engine, data):
        (mean(model, batch) / 2).backward()
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, mean, data)[1])


def test_a_plain_loop(ranks):
    ranks.run(2, _plain_loop)


def _failure_then_a_step():
    model = build()
    plain, engine = oracle_of(model), start(model, zero=3)

    def fail(*_):
        raise ZeroDivisionError

    with model.model.layers[1].self_attn.o_proj.register_full_backward_hook(fail), pytest.raises(ZeroDivisionError):
        engine.forward_backward(own_loss, batches(2))
    model.zero_grad()
    check_step(engine, plain)


def test_a_step_after_a_failed_backward(ranks):
    ranks.run(2, _failure_then_a_step)


def _penalty(model, batch):
    return own_loss(model, batch)[0] + model.model.layers[0].mlp.experts.down_proj.square().sum()


def _second_derivative(model, batch):
    states = model.get_input_embeddings()(batch["input_ids"])
    out = model.model.layers[0].mlp(states).square().sum()
    return torch.autograd.grad(out, states, create_graph=True)[0].square().sum()


def _refused(loss_fn, words):
    with pytest.raises(GradloomError, match=words):
        start(build()).forward_backward(loss_fn, [text()])


@pytest.mark.parametrize(
    ("loss_fn", "words"), [(_penalty, "down_proj is used outside"), (_second_derivative, "second")]
)
@pytest.mark.tiers(quick="_second_derivative-second")
def test_what_only_whole_experts_allow(ranks, loss_fn, words):
    ranks.run(2, _refused, loss_fn, words)
    ranks.run(2, partial(_whole_experts, loss_fn))


def _whole_experts(loss_fn):
    check_parity(build(), loss_fn=loss_fn, ep=1, zero=3)


def _other_forward():
    model = build()
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("Doubled", (type(experts),), {"forward": _doubled})
    with pytest.raises(UsageError, match=r"layers\.0\.mlp\.experts computes: its class has a forward"):
        start(model)
    check_parity(model, ep=1)
    with pytest.raises(UsageError, match="LlamaForCausalLM has none"):
        start(tiny())
    with pytest.raises(UsageError, match="ep=3 needs a multiple of 3 ranks"):
        start(build(), ep=3)


def _doubled(self, *args):
    return 2 * type(self).__base__.forward(self, *args)


def test_what_ep_refuses(ranks):
    ranks.run(2, _other_forward)
