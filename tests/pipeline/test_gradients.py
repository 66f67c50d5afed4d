"""Language models' gradients under each schedule, and with each other option."""

import warnings
from unittest.mock import patch

import peft
import pytest
import torch

import gradloom
from gradloom.comm import mesh
from gradloom.testing import assert_gradients_equal, plain_gradients, recorded
from tests.expert_parallel.common import batches, build, check_step, oracle_of, share
from tests.pipeline.common import SCHEDULES, check_parity, deep, mixed, start
from tests.tensor_parallel.common import compiled_with
from tests.tiny import loss_by_document, mtp_loss, own_loss, packed, shake, text

ALL_STAGES = pytest.mark.parametrize("size", [2, 3, 4])
ALL_SCHEDULES = pytest.mark.parametrize("schedule", SCHEDULES)


def _any_number(schedule):
    check_parity(deep(tie_word_embeddings=True), schedule, (9, 1, 2, 5))


@ALL_STAGES
@ALL_SCHEDULES
@pytest.mark.tiers(quick=1, thorough=2)
def test_any_number_of_micro_batches_of_any_length_with_tied_embeddings(ranks, schedule, size):
    ranks.run(size, _any_number, schedule)


_FAMILIES = {
    "granite": {"embedding_multiplier": 3.0},
    "gemma3_text": {
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 3,
    },
    "gpt2": {},
}


def _family(kind, schedule):
    size = torch.distributed.get_world_size()
    cuts = [1, 5, 7][: size - 1] if schedule == "1f1b" else None
    model = deep(kind, **_FAMILIES[kind])
    data = [packed(), text(1, length=5), packed(2)]
    check_parity(model, schedule, (3,), gradloom.causal_lm_loss, loss_by_document, lambda *_: data, pp_cuts=cuts)


@ALL_STAGES
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("kind", _FAMILIES)
@pytest.mark.tiers(quick="granite-zbv-4", thorough=["gemma3_text-1f1b-2", "gemma3_text-1f1b-4", "gpt2-zbv-3"])
def test_scaled_embeddings_windows_and_packed_rows(ranks, kind, schedule, size):
    ranks.run(size, _family, kind, schedule)


def _router_loss(schedule, options):
    model = build("qwen3_moe", num_hidden_layers=8, output_router_logits=True, router_aux_loss_coef=1.0)
    check_parity(model, schedule, (3,), gradloom.causal_lm_loss, own_loss, **options)


@ALL_STAGES
@ALL_SCHEDULES
@pytest.mark.tiers(quick="interleaved-4", thorough=["1f1b-2", "zbv-3"])
def test_the_router_loss_reaches_the_first_stages_routers(ranks, schedule, size):
    ranks.run(size, _router_loss, schedule, {})


def _hidden_states(model, batch):
    states = model(**batch, output_hidden_states=True).hidden_states
    return sum((1 + depth) * state.square().mean() for depth, state in enumerate(states))


def _every_hidden_state(schedule, options):
    check_parity(deep(), schedule, (3,), _hidden_states, **options)


@pytest.mark.parametrize(
    ("size", "schedule", "options"), [(3, "zbv", {}), (4, "1f1b", {"pp": 2, "tp": 2, "sequence_parallel": True})]
)
@pytest.mark.tiers(quick=1)
def test_a_loss_of_all_hidden_states(ranks, size, schedule, options):
    ranks.run(size, _every_hidden_state, schedule, options)


LAYOUTS = {
    "zero0": {"zero": 0},
    "zero1": {"zero": 1, "bucket_mib": 0.001},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
    "zero3-recompute": {"zero": 3, "recompute": True},
    "zero3-kept": {"zero": 3, "keep_gathered": True, "merge_gemms": True},
    "replicas": {"replicas": 2, "recompute": "selective"},
    "weight-shards": {"weight_shards": 2},
    "tp": {"tp": 2},
    "tp-sequence": {"tp": 2, "sequence_parallel": True, "tp_overlap": True, "recompute": True},
    "cp": {"cp": 2},
    "cp-zero3": {"cp": 2, "zero": 3, "recompute": True},
}


def _layout(schedule, options, on_gpu):
    with warnings.catch_warnings(action="ignore"), patch.object(mesh, "runs_ahead", lambda _: on_gpu):
        model, counts = deep(depth=5, tie_word_embeddings=True), (6, 4, 4, 3, 1)
        check_parity(model, schedule, counts, gradloom.causal_lm_loss, loss_by_document, mixed, pp=2, **options)


@ALL_SCHEDULES
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.tiers(quick="zero3-1f1b", thorough=11)
def test_layouts_whose_data_ranks_have_any_numbers_of_micro_batches(ranks, layout, schedule):
    ranks.run(4, _layout, schedule, LAYOUTS[layout], False)


@ALL_SCHEDULES
@pytest.mark.parametrize("layout", ["zero1", "zero3", "tp-sequence"])
@pytest.mark.tiers(thorough=["zero1-interleaved", "zero3-zbv", "tp-sequence-1f1b"])
def test_the_order_of_transfers_that_gpus_use(ranks, layout, schedule):
    ranks.run(4, _layout, schedule, LAYOUTS[layout], True)


def _regathered():
    with recorded() as events:
        check_parity(deep(depth=4), "zbv", pp=2, tp=2, sequence_parallel=True)
    return sum(event.tag.endswith(" operand") for event in events)


def test_weight_gradients_that_wait_keep_only_their_own_tokens(ranks):
    assert ranks.run(4, _regathered)[-1] > 0


def _experts(schedule, options):
    with warnings.catch_warnings(action="ignore"):
        check_parity(build("deepseek_v3", num_hidden_layers=5), schedule, (4, 3, 1), pp=2, ep=2, **options)


@ALL_SCHEDULES
@pytest.mark.parametrize(
    "options", [{}, {"zero": 3, "recompute": True}, {"tp": 2, "sequence_parallel": True}], ids=["zero1", "zero3", "tp"]
)
@pytest.mark.tiers(quick="zero1-zbv", thorough=["zero3-1f1b", "tp-interleaved"])
def test_expert_parallelism(ranks, schedule, options):
    ranks.run(4, _experts, schedule, options)


@pytest.mark.parametrize("options", [{"ep": 2}, {"cp": 2}, {"tp": 2}], ids=["ep", "cp", "tp"])
@pytest.mark.tiers(quick="cp", thorough=0)
def test_the_router_loss_under_other_axes(ranks, options):
    ranks.run(4, _router_loss, "zbv", {"pp": 2, **options})


def _mtp(schedule, options):
    model = deep(depth=8)
    shake(gradloom.add_mtp(model, 2))
    check_parity(model, schedule, (3,), gradloom.causal_lm_loss, mtp_loss, mixed, **options)


@pytest.mark.parametrize(
    ("size", "schedule", "options"), [(3, "1f1b", {}), (2, "zbv", {}), (4, "interleaved", {"pp": 2, "zero": 3})]
)
@pytest.mark.tiers(quick=1)
def test_multi_token_prediction(ranks, size, schedule, options):
    ranks.run(size, _mtp, schedule, options)


def _lora(schedule, layers, options):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=layers, init_lora_weights=False)
    check_parity(peft.get_peft_model(deep(depth=8), settings), schedule, (4, 2), **options)


@pytest.mark.parametrize(
    ("size", "schedule", "layers", "options"),
    [(2, "zbv", None, {"recompute": True}), (3, "1f1b", [7], {}), (4, "interleaved", [0], {"pp": 2, "zero": 2})],
    ids=["all", "only-the-last-stage", "only-the-first-stage"],
)
@pytest.mark.tiers(quick=1)
def test_lora(ranks, size, schedule, layers, options):
    ranks.run(size, _lora, schedule, layers, options)


def _own_checkpointing():
    model = deep(depth=4)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check_parity(model, "zbv")


def test_transformers_own_checkpointing(ranks):
    ranks.run(2, _own_checkpointing)


def _compiled(backend, options):
    with compiled_with(backend) as counted:
        check_parity(
            deep(depth=8), "zbv", (4,), data=lambda count, _: list(map(text, range(count))), compile=True, **options
        )
        assert counted()[0] > 0


@pytest.mark.parametrize("size", [2, *(pytest.param(size, marks=pytest.mark.slow) for size in (3, 4))])
@pytest.mark.thorough
def test_deferred_operands_outlive_inductors_reuse_of_their_memory(ranks, size):
    ranks.run(size, _compiled, "inductor", {})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"recompute": True}, {"merge_gemms": True}, {"tp": 2, "sequence_parallel": True}])
def test_inductor_with_other_options(ranks, options):
    ranks.run(2 * options.get("tp", 1), _compiled, "inductor", {"pp": 2, **options})


def _in_two_calls(schedule):
    model, data = deep(depth=4), batches(5)
    plain, engine = oracle_of(model), start(model, schedule)
    assert engine.forward_backward(own_loss, data[:3], last=False) is None
    engine.forward_backward(own_loss, data[3:], last=False)
    engine.forward_backward(own_loss, [])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, data)[1])


@ALL_SCHEDULES
@pytest.mark.tiers(quick="interleaved")
def test_a_step_of_several_calls(ranks, schedule):
    ranks.run(2, _in_two_calls, schedule)


def _collectives(schedule, zero):
    with warnings.catch_warnings(action="ignore"):
        model = deep(depth=8)
        plain, engine = oracle_of(model), start(model, schedule, pp=torch.distributed.get_world_size() // 2, zero=zero)
    check_step(engine, plain)
    engine.zero_grad()
    with recorded() as events:
        engine.forward_backward(own_loss, share(engine, batches(12)))
    return [event.kind for event in events if event.phase == "launch" and (zero == 1 or event.tag == "model.layers.0")]


@ALL_STAGES
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@pytest.mark.tiers(quick="interleaved-3", thorough="1f1b-4")
def test_a_chunks_pass_moves_only_its_own_units(ranks, schedule, size):
    """Six micro-batches. The first stage has block 0, and its last pass is that block's."""
    assert ranks.run(2 * size, _collectives, schedule, 1)[0].count("reduce_scatter") == 1
    kinds = ranks.run(2 * size, _collectives, schedule, 3)[0]
    assert (kinds.count("reduce_scatter"), kinds.count("all_gather")) == (6, 12)


def _trains_as_one_process(schedule, options):
    model = deep(depth=6, tie_word_embeddings=True)
    plain, engine = oracle_of(model), start(model, schedule, **options)
    settings = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
    ours, theirs = engine.optimizer(torch.optim.SGD, **settings), torch.optim.SGD(plain.parameters(), **settings)
    for step in range(4):
        plain_gradients(plain, own_loss, data := batches(4, step))
        engine.forward_backward(own_loss, share(engine, data))
        torch.testing.assert_close(engine.clip_grad_norm_(0.5), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict())
    return engine.entries[0].master


def test_a_tied_weight_counts_once_in_the_norm_and_its_copies_stay_equal(ranks):
    copies = ranks.run(6, _trains_as_one_process, "1f1b", {"pp": 3})
    assert all(map(torch.equal, copies[:2], copies[4:])) and copies[0].numel() and not copies[2].numel()
