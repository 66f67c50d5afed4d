"""token_logprobs against log_softmax of each document's own logits."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import gradloom
from gradloom import Layout, token_logprobs
from gradloom.core import torch_compat
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.tiny import VOCABULARY, packed, padded, text, tiny

BATCHES = {"text": text, "padded": padded, "packed": packed}


def by_document(model, batch, temperature=1.0):
    rows = []
    for row, ids in enumerate(batch["input_ids"]):
        labels, found = batch.get("labels", batch["input_ids"])[row], torch.zeros(len(ids))
        places = torch.arange(len(ids))
        if "attention_mask" in batch:
            places = places[batch["attention_mask"][row].bool()]
        cuts = (batch["position_ids"][row] == 0).nonzero().flatten()[1:].tolist() if "position_ids" in batch else []
        for document in places.tensor_split(cuts):
            logits = model(ids[None, document], use_cache=False).logits[0, :-1] / temperature
            found = found.index_put((document[1:],), -F.cross_entropy(logits, labels[document[1:]], reduction="none"))
        rows.append(found)
    return torch.stack(rows)


def weighted(logprobs):
    """A loss that gives each token another gradient."""
    return lambda model, batch: (logprobs(model, batch) * torch.linspace(-1, 2, 9).to(batch["input_ids"].device)).sum()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite", "gpt2", "phi", "mixtral"])
@pytest.mark.parametrize("form", BATCHES)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.tiers(quick=10, thorough=0)
def test_values_and_gradients(kind, form, temperature):
    model, batch = tiny(kind), BATCHES[form]()
    if kind == "gpt2" and form == "padded":
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    reference = {key: value for key, value in batch.items() if key != "position_ids" or form == "packed"}

    def ours(model, batch):
        return token_logprobs(model, batch, temperature=temperature, chunk_tokens=5)

    def plain(model, _):
        return by_document(model, reference, temperature)

    assert ours(model, batch).dtype == torch.float32
    torch.testing.assert_close(ours(model, batch), plain(model, batch))
    assert_gradients_equal(*(plain_gradients(model, weighted(fn), [batch])[1] for fn in (ours, plain)))


def test_a_head_that_a_hook_changes_gives_its_real_logits():
    model = tiny()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
    torch.testing.assert_close(token_logprobs(model, packed(), temperature=2), by_document(model, packed(), 2))
    with pytest.raises(gradloom.UsageError, match="temperature"):
        token_logprobs(model, text(), temperature=0)


def _dpo(layout, tied, **options):
    model, frozen = tiny(tie_word_embeddings=tied), tiny(seed=1).requires_grad_(False)
    plain, plain_frozen = copy.deepcopy(model), copy.deepcopy(frozen)

    def loss(logprobs, reference):
        def dpo(model, batch):
            chosen, rejected = (logprobs(model, batch) - logprobs(reference, batch)).sum(1)
            return -F.logsigmoid(0.1 * (chosen - rejected))

        return dpo

    with hostile():
        engine = gradloom.parallelize(model, layout, timeout=60, **options)
        gradloom.parallelize(frozen, layout, timeout=60)
        ours = loss(lambda model, batch: token_logprobs(model, batch, chunk_tokens=4), frozen)
        engine.forward_backward(ours, [packed(2 * engine.data_rank + i) for i in range(2)])
        everyone = [packed(i) for i in range(2 * engine.data_size)]
        expected = plain_gradients(plain, loss(by_document, plain_frozen), everyone)[1]
        assert_gradients_equal(engine.full_gradients(), expected)


CASES = [
    (2, Layout(zero=1), {"fuse_wgrad": False}),
    (2, Layout(zero=3), {"recompute": True}),
    (2, Layout(weight_shards=2), {}),
    (2, Layout(tp=2), {}),
    (4, Layout(zero=3, tp=2, sequence_parallel=True), {}),
]


@pytest.mark.parametrize(("size", "layout", "options"), CASES, ids=str)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.tiers(quick=1, thorough=5)
def test_with_a_frozen_reference(ranks, size, layout, options, tied):
    ranks.run(size, _dpo, layout, tied, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(tp=2)], ids=str)
@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.tiers(thorough=2)
def test_on_a_gpu(gpu_ranks, layout, kernels):
    gpu_ranks.run(2, _dpo, layout, False, kernels=kernels)


def test_no_tensor_holds_all_logits_nor_another_gradient_of_the_head():
    model, batch, shapes = tiny(), text(rows=4, length=30), []
    engine = gradloom.parallelize(model, device="cpu")

    def note(op, args, kwargs):
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not (op.is_view or op._schema.is_mutable):
            shapes.append(tuple(result.shape))
        return result

    with torch_compat.dispatch_mode(note):
        token_logprobs(model, batch, chunk_tokens=8).sum().backward()
    assert "lm_head.weight" in engine.full_gradients()
    assert shapes and {math.prod(shape) for shape in shapes if shape[-1:] in [(VOCABULARY,), (64,)]} <= {8 * 37, 8 * 64}
    assert (VOCABULARY, 16) not in shapes
