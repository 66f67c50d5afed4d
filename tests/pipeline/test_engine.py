"""The rest of the engine under `pp`: failures, evaluation, direct calls, loading, checkpoints and saved gradients."""

import copy
import cProfile
import warnings
from unittest.mock import patch

import pytest
import torch
import transformers

import gradloom
from gradloom import GradloomError, RankError, UsageError
from gradloom.engine import fill
from gradloom.testing import plain_gradients
from tests.expert_parallel.common import batches, build, check_step, oracle_of, share
from tests.expert_parallel.textbook import check_against_textbook
from tests.pipeline.common import SCHEDULES, Block, Stack, deep, rows, squares, start
from tests.tiny import own_loss, packed, shake, text


class Broken(Block):
    """Fails once, at its third forward or backward."""

    when, calls = None, 0

    def forward(self, x):
        self.count("forward")
        out = super().forward(x)
        out.register_hook(lambda _: self.count("backward"))
        return out

    def count(self, when):
        self.calls += when == self.when
        if self.calls == 3:
            self.when, self.calls = None, 0
            raise KeyError("the third time")


def _failure(schedule, options):
    plain = Stack(Broken, 8)
    with warnings.catch_warnings(action="ignore"):
        engine = start(copy.deepcopy(plain), schedule, **options)
    for index in (0, 3, 7):
        for when in ("forward", "backward"):
            engine.model.blocks[index].when = when
            with pytest.raises(KeyError, match="the third time"):
                engine.forward_backward(squares, rows(3))
            with pytest.raises(GradloomError, match=r"Call zero_grad\(\) first"):
                engine.forward_backward(squares, rows(3))
            engine.zero_grad()
            check_step(engine, plain, rows(4), squares)
            engine.zero_grad()


@pytest.mark.parametrize(
    ("size", "schedule", "options"),
    [(4, "1f1b", {}), (3, "zbv", {}), (2, "interleaved", {}), (4, "zbv", {"pp": 2, "zero": 3})],
)
@pytest.mark.tiers(quick=1)
def test_a_failure_ends_all_stages_with_its_error_and_the_next_step_is_right(ranks, size, schedule, options):
    ranks.run(size, _failure, schedule, options)


def _other_batches():
    engine = start(deep(depth=2))
    for data in ([text(engine.rank)], [text()] * (1 + engine.rank), [text() | {"name": str(engine.rank)}]):
        with pytest.raises(RankError, match=r"engine\.data_rank"):
            engine.forward_backward(own_loss, data)


def test_stages_that_are_given_other_batches(ranks):
    ranks.run(2, _other_batches)


def _refusals():
    with pytest.raises(UsageError, match="cuda_graph=True does not work"):
        start(deep(), cuda_graph=True)
    with pytest.warns(UserWarning, match="zbv can't put off"):
        engine = start(deep(), "zbv", zero=3)
    with pytest.raises(GradloomError, match=r"engine\.forward_backward"):
        engine.model(**text())
    with pytest.raises(GradloomError, match="Use forward_backward"):
        engine.backward(torch.ones((), requires_grad=True))


def test_what_is_refused(ranks):
    ranks.run(2, _refusals)


def _not_finite():
    engine = start(deep(depth=4), "zbv")
    optimizer, before = engine.optimizer(torch.optim.AdamW), engine.full_state_dict()
    engine.forward_backward(lambda model, batch: own_loss(model, batch)[0] + torch.nan, batches(2))
    optimizer.step()
    assert engine.step_skipped
    torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)


def test_every_stage_skips_a_step_whose_loss_is_not_finite(ranks):
    ranks.run(2, _not_finite)


def _without_gradients(schedule, options):
    plain = deep(depth=6).eval()
    with warnings.catch_warnings(action="ignore"):
        engine = start(copy.deepcopy(plain), schedule, **options)
    for count in (5, 1, 0):
        loss = engine.evaluate(gradloom.causal_lm_loss, share(engine, batches(count))).loss
        torch.testing.assert_close(
            loss.double(), plain_gradients(plain, own_loss, batches(count))[0], rtol=1e-5, atol=0
        )
    with torch.no_grad():
        ours, theirs = (model(**text(), output_hidden_states=True) for model in (engine.model, plain))
        torch.testing.assert_close((ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states))
        torch.testing.assert_close(*(gradloom.token_logprobs(model, packed()) for model in (engine.model, plain)))
    asked = {**text(rows=1), "max_new_tokens": 3, "use_cache": False}
    assert torch.equal(engine.model.generate(**asked), plain.generate(**asked))
    with pytest.raises(GradloomError, match="use_cache=False"):
        engine.model.generate(**asked | {"use_cache": True})
    with torch.no_grad(), pytest.raises(RankError, match="different values"):
        engine.model(**text(engine.pipeline.stage))
    torch.manual_seed(engine.rank // (engine.world_size // engine.layout.pp) * (engine.layout.tp == 1))
    return engine.model.generate(**asked, do_sample=True)


@pytest.mark.parametrize(
    ("size", "schedule", "options"),
    [
        (3, "zbv", {}),
        (4, "1f1b", {"pp": 2, "zero": 3}),
        (4, "interleaved", {"pp": 2, "tp": 2, "sequence_parallel": True}),
    ],
)
@pytest.mark.tiers(quick=1)
def test_evaluation_and_direct_calls(ranks, size, schedule, options):
    samples = ranks.run(size, _without_gradients, schedule, options)
    assert torch.equal(samples[0], samples[-1])


class _Watched:
    def __init__(self, tensor, name, read):
        self.tensor, self.shape, self.name, self.read = tensor, tensor.shape, name, read

    def __getitem__(self, where):
        self.read.add(self.name)
        return self.tensor[where]


def _loading(stored):
    plain, touched, initial_values = deep(depth=4), set(), fill.initial_values
    with torch.device("meta"):
        model, alone = (transformers.AutoModelForCausalLM.from_config(plain.config) for _ in range(2))
    weights = {name: _Watched(tensor, name, touched) for name, tensor in plain.state_dict().items()} if stored else None

    def noting(*args, **options):
        for name, value in initial_values(*args, **options):
            touched.add(name)
            yield name, value

    with patch.object(fill, "initial_values", noting):
        engine = start(model, weights=weights)
    own = {entry.spec.name: entry.master.nbytes for entry in engine.entries if entry.master.numel()}
    assert touched & plain.state_dict().keys() == own.keys()
    assert sum(own.values()) <= engine.memory()["weights"] < 0.55 * sum(p.nbytes for p in plain.parameters())
    expected = plain.state_dict() if stored else start(alone, pp=1).full_state_dict()
    torch.testing.assert_close(engine.full_state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.tiers(quick=1)
def test_a_rank_neither_reads_nor_makes_another_stages_weights(ranks, stored):
    ranks.run(2, _loading, stored)


def _edited():
    plain = deep(depth=2, tie_word_embeddings=True)
    engine = start(copy.deepcopy(plain), dtype=torch.float32)
    with engine.gathered(), torch.no_grad():
        for param in (*engine.model.parameters(), *plain.parameters()):
            param.mul_(0.5)
            param.data += 0.25
        for model in (engine.model, plain):
            torch.manual_seed(0)
            for param in (*model.model.layers.parameters(), model.lm_head.weight):
                torch.nn.init.normal_(param)
        if engine.rank:
            with pytest.raises(GradloomError, match=r"needs model\.layers\.0"):
                engine.model.model.norm.weight.data[:] = engine.model.model.layers[0].input_layernorm.weight
    assert engine.check_replicas() == 1
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_same_edit_on_every_rank(ranks):
    ranks.run(2, _edited)


def _through_layouts(folder):
    model = deep(depth=8, tie_word_embeddings=True)
    layouts = [("zbv", {}), ("1f1b", {"pp": 2, "tp": 2}), ("1f1b", {"pp": 1, "zero": 3}), ("interleaved", {"pp": 2})]
    saved = None
    for number, (schedule, options) in enumerate(layouts):
        engine = start(shake(copy.deepcopy(model)), schedule, dtype=torch.bfloat16, **options)
        optimizer = engine.optimizer(torch.optim.AdamW)
        if saved is not None:
            engine.load(folder / f"{number - 1}", optimizer)
            engine.save(folder / "again", optimizer, background=True).wait()
            torch.testing.assert_close(_stored(folder / "again"), saved, rtol=0, atol=0)
        engine.forward_backward(own_loss, share(engine, batches(4, number)))
        optimizer.step()
        engine.save(folder / f"{number}", optimizer)
        saved = _stored(folder / f"{number}")
    engine.export(folder / "model")
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    torch.testing.assert_close(exported.state_dict(), engine.full_state_dict(), rtol=0, atol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


def _stored(path):
    from gradloom.checkpoint.reader import CheckpointReader

    reader = CheckpointReader(path)
    return {key: reader.read(key) for key, stored in reader.index.items() if stored.dtype is not None}


@pytest.mark.thorough
def test_checkpoints_move_between_layouts_bit_for_bit(ranks, tmp_path):
    ranks.run(4, _through_layouts, tmp_path)


def _verify(kind, schedule, layout, options):
    model = build(kind, num_hidden_layers=4) if kind == "mixtral" else deep(kind, 4, tie_word_embeddings=True)
    rank = torch.distributed.get_rank() % (torch.distributed.get_world_size() // layout.pp) // (layout.tp * layout.cp)
    data = [text(10 * rank + i) for i in range(3)]
    report = gradloom.verify(model, gradloom.causal_lm_loss, data, layout, pp_schedule=schedule, **options)
    assert report.ok, str(report)
    assert sum("/" in tensor.name and "update" not in tensor.name for tensor in report.steps[0].tensors) >= 56


@pytest.mark.parametrize(
    ("size", "kind", "schedule", "layout", "options"),
    [
        (2, "gpt2", "zbv", gradloom.Layout(pp=2), {}),
        (4, "llama", "1f1b", gradloom.Layout(pp=2, tp=2, sequence_parallel=True), {"recompute": True}),
        (4, "mixtral", "interleaved", gradloom.Layout(pp=2, ep=2), {}),
        (4, "llama", "zbv", gradloom.Layout(pp=2, cp=2), {}),
    ],
)
@pytest.mark.thorough
def test_verify_compares_every_activation_gradient(ranks, size, kind, schedule, layout, options):
    ranks.run(size, _verify, kind, schedule, layout, options)


def _captured(folder, pp):
    model = deep(depth=4)
    shake(gradloom.add_mtp(model, 1))
    engine = start(model, pp=pp)
    with gradloom.capture(engine, folder / str(pp)):
        engine.forward_backward(gradloom.causal_lm_loss, [text(0)], last=False)
        engine.forward_backward(gradloom.causal_lm_loss, [text(1), text(2)])


def test_a_module_that_runs_on_two_stages_has_its_calls_in_order(ranks, tmp_path):
    for size in (1, 2):
        ranks.run(size, _captured, tmp_path, size)
    assert gradloom.diff(tmp_path / "1", tmp_path / "2").ok
    alone, staged = (list(gradloom.load_gradients(tmp_path / str(pp)).dgrads) for pp in (1, 2))
    assert "model.embed_tokens/output0#2" in staged and set(staged) == set(alone)
    assert [name for name in staged if "layers" in name] == [name for name in alone if "layers" in name]


@pytest.mark.parametrize("method", ["global", "bias"])
@pytest.mark.tiers(quick=1)
def test_balancing(ranks, method):
    ranks.run(4, check_against_textbook, "deepseek_v3", method, {"pp": 2, "ep": 2})


def _tuned(schedule):
    model = deep(depth=4)
    plain, engine = oracle_of(model), start(model, schedule, tune=True, compile=False, deterministic=True)
    check_step(engine, plain)
    assert engine.tuned["merge_gemms"] and not engine.tuned["cuda_graph"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.tiers(quick="interleaved", thorough=0)
def test_tuning(ranks, schedule):
    ranks.run(2, _tuned, schedule)


def _python_calls_until_a_first_step(depth):
    model, profile = deep(depth=depth), cProfile.Profile()
    with profile:
        engine = start(model)
        engine.forward_backward(gradloom.causal_lm_loss, [text()])
    engine.close()
    return sum(entry.callcount for entry in profile.getstats() if "gradloom" in getattr(entry.code, "co_filename", ""))


def _growth():
    _, *calls = map(_python_calls_until_a_first_step, (2, 8, 24, 40))  # The first fills caches.
    return (calls[2] - calls[1]) / (calls[1] - calls[0])


@pytest.mark.thorough
def test_the_work_until_a_first_step_is_linear_in_the_number_of_layers(ranks):
    assert max(ranks.run(2, _growth)) < 1.03
