"""The loss on models that no engine has changed."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradloom import GradloomError, UsageError, causal_lm_loss
from tests.loss.common import Watch, in_fours, rows_of_logits, with_logits
from tests.tiny import VOCABULARY, assert_same, loss_by_document, own_loss, packed, padded, text, tiny


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("chunk_tokens", [1, 4, None])
def test_equals_the_models_own_loss(tied, chunk_tokens):
    model = tiny(tie_word_embeddings=tied)
    assert_same(model, partial(causal_lm_loss, chunk_tokens=chunk_tokens), own_loss, text(0), text(1, rows=3))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 0.3,
        lambda x: -2 * x.float().contiguous(),
        lambda x: torch.tanh(x / 2) * 2,
        lambda x: 3 * F.tanh(x.float() / 1.5) / 2,
    ],
)
def test_scaled_and_capped_logits_stay_in_chunks(change):
    model = with_logits(tiny(), change)
    assert_same(model, in_fours, own_loss, text())
    assert rows_of_logits(model, text()) == 4


def _set_in_place(x):
    x[..., 3] = -5.0
    return x


def _scale_earlier_tensor(x):
    doubled = x * 2
    x.mul_(7)
    return doubled


def _peek(x):
    with torch.no_grad():
        x.argmax(-1)
    return x * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + torch.arange(VOCABULARY),
        lambda x: x.tanh().tanh(),
        lambda x: x.clamp(-0.5, 0.5),
        lambda x: 1 / (5 + x.abs()),
        lambda x: x * x,
        lambda x: x.mul_(2),
        lambda x: torch.cat([x[..., 1:], x[..., :1]], dim=-1),
        _set_in_place,
        _scale_earlier_tensor,
        _peek,
    ],
)
def test_anything_else_uses_the_real_logits(change):
    assert_same(with_logits(tiny(), change), in_fours, own_loss, text())


def test_a_custom_function_on_the_logits_is_refused_not_lost():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    model = with_logits(tiny(), Double.apply)
    with pytest.raises(GradloomError, match="chunked=False"):
        causal_lm_loss(model, text())[0].backward()
    assert_same(model, partial(causal_lm_loss, chunked=False), own_loss, text())


def test_logits_kept_past_the_call_are_refused():
    kept = []
    causal_lm_loss(with_logits(tiny(), lambda x: kept.append(x) or x), text())
    with pytest.raises(GradloomError, match="chunked=False"):
        kept[0].sum()


def test_a_biased_head():
    model = tiny()
    model.lm_head = nn.Linear(16, VOCABULARY)
    assert_same(model, in_fours, own_loss, text())
    assert rows_of_logits(model, text()) == 4


@pytest.mark.parametrize("frozen", ["lm_head", "model"])
def test_frozen_parts(frozen):
    model = tiny()
    model.get_submodule(frozen).requires_grad_(False)
    assert_same(model, in_fours, own_loss, text())


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"target_modules": ["q_proj"]}, 4),
        ({"target_modules": ["q_proj", "lm_head"]}, 18),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, 18),
    ],
)
@pytest.mark.tiers(quick=1)
def test_lora(settings, rows):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    assert_same(model, in_fours, loss_by_document, text(), packed())
    assert rows_of_logits(model, text()) == rows


def test_prompt_tuning_scores_what_the_wrapper_scores():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_same(model, in_fours, lambda m, b: (m(**b, labels=b["input_ids"]).loss * 18, 18), text())
    with pytest.raises(UsageError, match="prompt tuning"), pytest.warns(UserWarning, match="Position ids"):
        causal_lm_loss(model, packed())


def _replace_forward(model):
    model.lm_head.forward = lambda x: F.linear(x, model.lm_head.weight).sin()


@pytest.mark.parametrize(
    "alter",
    [
        lambda m: m.lm_head.register_forward_hook(lambda _, args, out: out.sin()),
        lambda m: m.lm_head.register_forward_pre_hook(lambda _, args: args[0].sin()),
        lambda m: m.lm_head.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 3,)),
        lambda m: m.lm_head.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,)),
        lambda m: m.lm_head.weight.register_hook(lambda grad: grad * 3),
        lambda m: nn.utils.parametrizations.weight_norm(m.lm_head),
        lambda m: setattr(m, "loss_function", lambda logits, labels, **_: logits.square().mean()),
        _replace_forward,
    ],
)
def test_a_users_changes_to_the_head_count(alter):
    model = tiny()
    alter(model)
    assert_same(model, in_fours, own_loss, text())


def test_root_hooks_fire_once_and_see_real_logits():
    model, seen = tiny(), []
    expected = model(**text()).logits
    model.register_forward_pre_hook(lambda *_: seen.append("before"))
    model.register_forward_hook(lambda _, args, output: seen.append(output.logits))
    causal_lm_loss(model, text())
    assert len(seen) == 2
    torch.testing.assert_close(seen[1], expected)


def test_the_model_is_left_as_it_was_even_after_an_error():
    model = tiny()

    def state():
        return {name: {k: copy.copy(v) if isinstance(v, dict) else id(v) for k, v in vars(m).items()}
                for name, m in model.named_modules()}  # fmt: skip

    model(**text())
    before = state()
    causal_lm_loss(model, text())
    with pytest.raises(IndexError):
        causal_lm_loss(model, {"input_ids": torch.tensor([[1, VOCABULARY]])})
    assert state() == before


def test_two_calls_scaled_afterwards_and_a_second_backward():
    def combined(loss_fn, model, batch):
        loss = loss_fn(model, batch)[0].sqrt() - 0.3 * loss_fn(model, text(5))[0]
        loss.backward(retain_graph=True)
        return loss

    assert_same(tiny(), partial(combined, in_fours), partial(combined, own_loss), text())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model = tiny("gemma2")
    with mode():
        loss, count, _ = in_fours(model, text())
        torch.testing.assert_close(loss, own_loss(model, text())[0])
        assert rows_of_logits(model, text()) == 4
    assert count == 16
    assert not loss.requires_grad


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_routers_loss_is_weighted_by_the_count(kind):
    model = tiny(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    batch = padded()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same(model, in_fours, own_loss, text(), batch)
    assert rows_of_logits(model, text()) == 4


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "batch",
    [
        {**text(), "labels": torch.full((2, 9), -100)},
        {**text(), "attention_mask": torch.zeros(2, 9, dtype=torch.long)},
        text(length=1),
    ],
)
def test_no_scored_tokens(kind, batch):
    model = tiny(kind, output_router_logits=True)
    loss, count, _ = in_fours(model, batch)
    loss.backward()
    assert (loss, count) == (0, 0)
    assert all(not param.grad.any() for param in model.parameters())


def test_fp64_keeps_its_precision():
    model = tiny("gpt2").double()
    torch.testing.assert_close(in_fours(model, text())[0], loss_by_document(model, text())[0], rtol=1e-13, atol=0)


def test_autocast_is_as_close_to_fp32_as_the_models_own_loss():
    model = tiny()

    def gradient(loss_fn, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_fn(model, text())[0]
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])

    exact = gradient(own_loss, False)
    assert 0 < (gradient(in_fours, True) - exact).norm() < 1.5 * (gradient(own_loss, True) - exact).norm()


def test_a_compiled_model():
    model = torch.compile(tiny(), backend="eager")
    assert_same(model, in_fours, own_loss, text())
    with pytest.raises(UsageError, match="compiled whole"):
        causal_lm_loss(model, packed())


def test_checkpointed_blocks():
    model = tiny()
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    assert_same(model, in_fours, loss_by_document, text(), packed())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_head(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.lm_head = nn.Embedding(VOCABULARY, 8), nn.LayerNorm(8), nn.Linear(8, VOCABULARY)

        def forward(self, tokens):
            return checkpoint(lambda x: self.lm_head(self.norm(x)).tanh(), self.embed(tokens), use_reentrant=reentrant)

    assert_same(Checkpointed(), in_fours, partial(causal_lm_loss, chunked=False), text())


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"logits": x}])
@pytest.mark.parametrize("name", ["lm_head", "out"])
def test_a_model_that_is_not_from_transformers(wrap, name):
    class Bigram(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCABULARY, 8)
            self.add_module(name, nn.Linear(8, VOCABULARY))

        def logits(self, tokens):
            return self.get_submodule(name)(self.embed(tokens)) / 2

        def forward(self, tokens):
            return wrap(self.logits(tokens))

    def oracle(model, batch):
        ids = batch["input_ids"]
        return F.cross_entropy(model.logits(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    assert_same(Bigram(), in_fours, oracle, text())
    assert rows_of_logits(Bigram(), text()) == (4 if name == "lm_head" else 18)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mistral", "mixtral"])
@pytest.mark.parametrize("batch", [text(), padded(), packed()], ids=["text", "padded", "packed"])
def test_no_value_is_read_on_the_host(kind, batch):
    model = tiny(kind, pad_token_id=0, sliding_window=4)
    with Watch() as watch:
        in_fours(model, batch)[0].backward()
    assert not watch.operators & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select"}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.zeros(2, 3), "mapping with 'input_ids'"),
        ({"tokens": 1}, r"\['tokens'\]"),
        ({"input_ids": [[1, 2]]}, "is a list"),
        ({"input_ids": torch.tensor([1, 2])}, r"\[batch, sequence\]"),
        ({"input_ids": torch.zeros(1, 2)}, "integer"),
        ({**text(), "labels": text(length=8)["input_ids"]}, "not shifted"),
        ({**text(), "shift_labels": text()["input_ids"]}, "Remove 'shift_labels'"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(UsageError, match=message):
        causal_lm_loss(nn.Identity(), batch)


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_outside_the_vocabulary(label):
    with pytest.raises(RuntimeError, match="vocabulary of 37"):
        causal_lm_loss(tiny(), {**text(), "labels": torch.full((2, 9), label)})


@pytest.mark.parametrize("key", ["loss_mask", "completion_mask", "assistant_masks"])
def test_a_mask_of_the_tokens_to_learn_is_used(key):
    ids = text()["input_ids"]
    mask = (torch.arange(ids.shape[1]) > 3).expand_as(ids).long()

    def masked(model, batch):
        return own_loss(model, {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100)})

    assert_same(tiny(), causal_lm_loss, masked, {"input_ids": ids, key: mask})
    for wrong, message in (
        ({key: mask / 2}, "only 0 and 1"),
        ({key: mask[:, 1:]}, "unshifted"),
        ({"loss_weights": mask}, "ignore"),
    ):
        with pytest.raises(RuntimeError, match=message):
            causal_lm_loss(tiny(), {"input_ids": ids, **wrong})
