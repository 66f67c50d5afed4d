"""Context parallelism with the engine's other options."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import gradloom
from gradloom.kernels import cross_entropy
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.context_parallel.common import WINDOW, build, check_parity, mixed, rows_of, start
from tests.engine.replay import taped
from tests.tensor_parallel.common import check_step, compiled_with, lora_model, share
from tests.tiny import documents, loss_by_document, mtp_loss, own_loss, shake, text

SEQUENCE = {"tp": 2, "sequence_parallel": True}


def with_options(**options):
    check_parity(build("qwen2", tie_word_embeddings=True, **WINDOW), cp=2, **options)


@pytest.mark.parametrize(
    "options",
    [
        *({"zero": zero} for zero in range(4)),
        {"zero": 3, "replicas": 2, "recompute": True},
        {"zero": 2, "fuse_wgrad": False},
        {"merge_gemms": True, "recompute": "selective"},
        {"weight_shards": 2},
        {"tp": 2},
        SEQUENCE,
        SEQUENCE | {"zero": 3, "tp_overlap": True, "recompute": True},
    ],
    ids=str,
)
@pytest.mark.tiers(quick=1)
def test_options(ranks, options):
    ranks.run(4, with_options, **options)


def with_fused_heads(cp):
    check_parity(build("gpt2", num_key_value_heads=4), cp=cp, tp=2)


@pytest.mark.parametrize("cp", [1, 2])
@pytest.mark.tiers(quick=1)
def test_an_attention_whose_config_tp_has_wrapped(ranks, cp):
    ranks.run(2 * cp, with_fused_heads, cp)


def with_mtp(**options):
    model = build(tie_word_embeddings=True)
    shake(gradloom.add_mtp(model, 2))
    check_parity(model, oracle=mtp_loss, **options)


@pytest.mark.parametrize(("size", "options"), [(2, {}), (3, {"zero": 3, "recompute": True}), (4, SEQUENCE | {"cp": 2})])
@pytest.mark.tiers(quick=1)
def test_mtp(ranks, size, options):
    ranks.run(size, with_mtp, **options)


def with_lora():
    check_parity(lora_model("qwen2"), zero=3)


def test_lora(ranks):
    ranks.run(2, with_lora)


def _preference(model, batch):
    return gradloom.token_logprobs(model, batch).square().sum()


def _plain_preference(model, batch):
    losses = (
        F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids, _ in documents(batch)
    )
    return sum(loss.square().sum() for loss in losses)


def with_logprobs(**options):
    check_parity(build(), _preference, _plain_preference, **options)


@pytest.mark.parametrize(("size", "options"), [(3, {"zero": 3}), (4, SEQUENCE | {"cp": 2})])
@pytest.mark.tiers(quick=1)
def test_token_logprobs(ranks, size, options):
    ranks.run(size, with_logprobs, **options)


def heads_inputs():
    engine, rows = start(build()), []
    with torch.profiler.profile(record_shapes=True) as profile:
        engine.forward_backward(gradloom.causal_lm_loss, [text(0, 1, 60)])
    for event in profile.events():
        rows += [shape[0] for shape in event.input_shapes if len(shape) == 2 and shape[1] == 37 and shape[0] != 16]
    return max(rows)


def test_a_rank_scores_only_its_own_tokens(ranks):
    assert max(ranks.run(3, heads_inputs)) <= 20


def plain_loop():
    model = build()
    plain, engine = copy.deepcopy(model), start(model, cp=2, zero=3)
    data, optimizer = [text(seed, 2, 11) for seed in range(2)], torch.optim.SGD(model.parameters(), lr=0.5)
    expected = plain_gradients(plain, lambda m, batch: m(**batch, labels=batch["input_ids"]).loss, data)[1]
    batch = data[engine.data_rank]
    model(**batch, labels=batch["input_ids"]).loss.backward()
    assert_gradients_equal(engine.full_gradients(), expected)
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)]
    assert float(norms[0]) == pytest.approx(float(norms[1]), rel=1e-5)
    optimizer.step()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    assert_gradients_equal(engine.full_state_dict(), plain.state_dict())
    totals = engine.evaluate(gradloom.causal_lm_loss, [batch])
    assert float(totals.loss) == pytest.approx(float(plain_gradients(plain, own_loss, data)[0]), rel=1e-5)
    assert int(totals.count) == 40


def test_a_plain_loop_and_evaluation(ranks):
    ranks.run(4, plain_loop)


# Each scores more than 32 tokens. With fewer, the head would have a graph of another size.
CHANGING = [([24], [24]), ([3, 21], [8, 8, 8]), ([1, 2] * 6 + [6], [24]), ([11, 13], [2] * 12), ([24], [23, 1])]


def compiled(backend, **options):
    model = build(num_hidden_layers=3)
    plain = copy.deepcopy(model)
    # The loss is traced again for another number of scored tokens, so only the blocks' graphs are counted.
    losses = cross_entropy.CrossEntropy(*(torch.compile(fn, backend=backend) for fn in cross_entropy.REFERENCE))
    with compiled_with(backend) as graphs, patch.object(cross_entropy, "compiled", lambda: losses):
        engine = start(model, compile=True, **options)
        for seed, rows in enumerate(CHANGING):
            check_step(engine, plain, gradloom.causal_lm_loss, [rows_of(*rows, seed=seed)], loss_by_document)
            model.zero_grad()
            assert graphs() == (1, [])


@pytest.mark.parametrize(("size", "options"), [(1, {}), (2, {"zero": 3, "recompute": True})])
@pytest.mark.thorough
def test_one_compiled_graph_serves_any_documents(ranks, size, options):
    ranks.run(size, compiled, "aot_eager", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {"recompute": "selective"}), (2, {}), (3, {"recompute": True}), (4, SEQUENCE | {"cp": 2, "tp_overlap": True})],
)
def test_inductor(ranks, size, options):
    ranks.run(size, compiled, "inductor", **options)


def graphed(**options):
    model = build("qwen3", **WINDOW)
    plain = copy.deepcopy(model)
    with taped() as recorder:
        engine = start(model, cuda_graph=True, **options)
        for seed, rows in enumerate(CHANGING * 2):
            data = [rows_of(*rows, seed=seed)]
            expected = plain_gradients(plain, loss_by_document, data)[1]
            engine.forward_backward(gradloom.causal_lm_loss, data)
            assert_gradients_equal(engine.full_gradients(), expected)
            model.zero_grad()
    assert recorder.captures == 1 and recorder.replays > 5


@pytest.mark.parametrize(("size", "options"), [(1, {}), (2, {"zero": 3, "recompute": True})])
@pytest.mark.tiers(quick=1)
def test_one_cuda_graph_serves_any_documents(ranks, size, options):
    ranks.run(size, graphed, **options)


def crowded():
    model = build()
    plain = copy.deepcopy(model)
    with taped() as recorder:
        engine = start(model, cuda_graph=True)
        for row in [[60] * 5] * 4 + [[2] * 150, [50] * 6]:
            check_step(engine, plain, gradloom.causal_lm_loss, [rows_of(row)], loss_by_document)
            model.zero_grad()
    assert recorder.captures == 1


def test_more_documents_than_a_graph_has_room_for(ranks):
    ranks.run(1, crowded)


def captured(kind, folder, **options):
    gradients = []
    for capturing in (True, False):
        engine = start(build(kind), **options)
        with gradloom.capture(engine, folder) if capturing else torch.enable_grad():
            engine.forward_backward(own_loss, share(engine, [text(0, 2, 13), text(1, 3, 7)]))
        gradients.append(engine.full_gradients())
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [("qwen3", 3, {}), ("gpt2", 2, {"recompute": True}), ("llama", 4, SEQUENCE | {"cp": 2})],
)
@pytest.mark.tiers(quick=1)
def test_capture_merges_every_activation_gradient(ranks, tmp_path, kind, size, options):
    model = build(kind)
    with gradloom.capture(model, tmp_path / "plain"):
        for batch in (text(0, 2, 13), text(1, 3, 7)):
            (own_loss(model, batch)[0] / 42).backward()
    ranks.run(size, captured, kind, tmp_path / "ours", **options)
    ours, plain = (gradloom.load_gradients(tmp_path / name) for name in ("ours", "plain"))
    assert set(ours.dgrads) == set(plain.dgrads)
    assert gradloom.diff(tmp_path / "ours", tmp_path / "plain").ok


def closed():
    model = build()
    plain = copy.deepcopy(model)
    check_parity(model).close()
    data = mixed(torch.distributed.get_rank())
    assert_gradients_equal(*(plain_gradients(each, loss_by_document, data)[1] for each in (model, plain)))


def test_after_close_the_model_runs_whole_rows(ranks):
    ranks.run(2, closed)


def _on_gpus(**options):
    model = build("qwen3", hidden_size=128, head_dim=64, initializer_range=0.02, **WINDOW)
    data = [rows_of([100, 1, 300, 111], [256, 256]), text(1, 2, 301)]
    expected = plain_gradients(copy.deepcopy(model), loss_by_document, data)[1]
    engine = start(model, dtype=torch.bfloat16, **options)
    for _ in range(4):
        model.zero_grad()
        engine.forward_backward(gradloom.causal_lm_loss, data)
        assert_gradients_equal(engine.full_gradients(), expected, rtol=5e-2, floor=1e-3)
    engine.close()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("options", [{}, {"zero": 3, "recompute": True, "compile": True, "cuda_graph": True}], ids=str)
@pytest.mark.tiers(thorough=2)
def test_on_gpus(gpu_ranks, size, options):
    gpu_ranks.run(size, _on_gpus, **options)
