"""Each family's gradients equal those of one process."""

import copy

import pytest
import torch
import torch.distributed as dist

import gradloom
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.tensor_parallel.common import batches, build, check_parity, check_step, share, start
from tests.tiny import own_loss, padded, text

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 30},
    "mistral": {"sliding_window": 3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {},
    "gemma3_text": {},
    "phi3": {},
    "olmo2": {},
    "gpt_neox": {},
    "gpt2": {},
}


def family(kind, tp, changes):
    for sequence_parallel in (False, True):
        model = build(kind, **changes)
        plain = copy.deepcopy(model)
        with hostile():
            engine = start(model, tp, sequence_parallel, tp_overlap=sequence_parallel)
            check_step(engine, plain)
            model.zero_grad()
            check_step(engine, plain, gradloom.causal_lm_loss, oracle=own_loss)
        assert sum(p.numel() for p in model.parameters()) < 0.65 * sum(p.numel() for p in plain.parameters())


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.tiers(quick="gemma2")
def test_family(ranks, kind):
    ranks.run(2, family, kind, 2, FAMILIES[kind])


@pytest.mark.parametrize("kind", ["llama", "qwen3", "phi3"])
@pytest.mark.tiers(quick=1)
def test_fewer_kv_heads_than_ranks(ranks, kind):
    ranks.run(4, family, kind, 4, FAMILIES[kind])


@pytest.mark.parametrize("kind", ["gpt2", "phi3", "olmo2"])
@pytest.mark.tiers(quick=1)
def test_widths_that_tp_does_not_divide(ranks, kind):
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 25}
    ranks.run(3, family, kind, 3, {**sizes, "n_inner": 25, "activation_function": "sigmoid"})


def with_data_ranks(zero):
    for sequence_parallel in (False, True):
        with hostile():
            check_parity(
                build(tie_word_embeddings=True), sequence_parallel=sequence_parallel, zero=zero, tp_overlap=True
            )


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.tiers(quick=1)
def test_two_data_ranks_of_two(ranks, zero):
    ranks.run(4, with_data_ranks, zero)


def direct_calls():
    model = build(attention="eager")
    plain, engine = copy.deepcopy(model), start(model, 4, True, tp_overlap=True)
    for batch in (padded(), text(rows=1, length=1)):
        ours, expected = (m(**batch, output_hidden_states=True) for m in (model, plain))
        torch.testing.assert_close(ours.logits, expected.logits)
        torch.testing.assert_close(ours.hidden_states, expected.hidden_states)
    prompt = text()["input_ids"]
    generated = [m.eval().generate(prompt, max_new_tokens=3, do_sample=False) for m in (model, plain)]
    assert torch.equal(*generated)
    with torch.inference_mode():
        torch.testing.assert_close(model(prompt).logits, plain(prompt).logits)
    with pytest.raises(IndexError):
        model(torch.tensor([[1, 38]]))

    def distilling(model, batch):
        return sum(state.square().mean() for state in model(**batch, output_hidden_states=True).hidden_states)

    check_step(engine, plain, distilling)


def test_direct_calls_give_whole_results(ranks):
    ranks.run(4, direct_calls)


def twenty_steps():
    model = build("qwen3", num_key_value_heads=1).double()
    plain, engine = copy.deepcopy(model), start(model, 2, True, tp_overlap=True)
    optimizers = engine.optimizer(torch.optim.AdamW, lr=1e-3), torch.optim.AdamW(plain.parameters(), lr=1e-3)
    for step in range(20):
        _, expected = plain_gradients(plain, own_loss, [text(step)])
        engine.forward_backward(own_loss, [text(step)])
        assert_gradients_equal(engine.full_gradients(), expected)
        torch.testing.assert_close(
            engine.clip_grad_norm_(1.0), torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0), rtol=1e-5, atol=0
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-6)
    return {n: p.detach().clone() for n, p in model.named_parameters() if "norm" in n or "k_proj" in n}


def test_replicas_stay_bit_equal(ranks):
    first, second = ranks.run(2, twenty_steps)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def same_step(tp):
    engine = start(build(), tp)
    result = engine.forward_backward(gradloom.causal_lm_loss, share(engine, batches(4)))
    return result.loss, engine.full_gradients()


def test_four_data_ranks_equal_two_of_two(ranks):
    (loss, gradients), (other_loss, others) = (ranks.run(4, same_step, tp)[0] for tp in (1, 2))
    torch.testing.assert_close(loss, other_loss)
    assert_gradients_equal(gradients, others)


def three_four_five():
    model = torch.nn.Linear(1, 2, bias=False)
    model = torch.nn.Sequential(model, torch.nn.PReLU(init=1.0))
    torch.nn.init.constant_(model[0].weight, -4 / 4.2)
    engine = start(model, tp_plan={"0": "colwise_gather_output"})
    engine.backward((model(torch.ones(1)) * torch.tensor([1.8, 2.4])).sum())
    norms = {name: float(gradient.norm()) for name, gradient in engine.full_gradients().items()}
    assert norms == pytest.approx({"0.weight": 3, "1.weight": 4})
    return float(engine.clip_grad_norm_(100.0))


def test_norm_counts_a_replicated_gradient_once(ranks):
    assert ranks.run(2, three_four_five) == pytest.approx([5, 5])


def zero_logits(vocabulary):
    model = build(vocab_size=vocabulary)
    torch.nn.init.zeros_(model.lm_head.weight)
    plain, engine = copy.deepcopy(model), start(model, dist.get_world_size())
    data = [{"input_ids": text()["input_ids"] % vocabulary}]
    check_step(engine, plain, gradloom.causal_lm_loss, data, own_loss)
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict())
    return [float(engine.evaluate(loss_fn, data).loss) for loss_fn in (gradloom.causal_lm_loss, own_loss)]


@pytest.mark.parametrize("vocabulary", [37, 5])
@pytest.mark.tiers(quick=1)
def test_vocabulary_that_tp_does_not_divide(ranks, vocabulary):
    """With 5 tokens, the last of 4 ranks holds only padding."""
    for losses in ranks.run(4, zero_logits, vocabulary):
        assert losses == pytest.approx([torch.tensor(vocabulary).log().item()] * 2)
