"""Slow ranks, copies of weights that part, and steps whose gradient jumps."""

import json
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout, RankError
from gradloom.core import clock
from gradloom.train.job import prepare_job
from gradloom.train.run import train
from gradloom.train.trouble import Spikes, Stragglers
from tests.tiny import own_loss, text, tiny
from tests.train.support import assert_same_run, column, log, records, weights


def _stragglers(layout, works):
    """On a simulated clock: each rank works for its time, and every wait for the others takes one second."""
    engine, now = gradloom.parallelize(tiny(), layout), [0.0]
    watch, said, waiting = Stragglers(engine), [], engine.mesh.watchdog.timed

    def one_second(work):
        def late():
            now[0] += engine.rank == 0  # The same work, and more waiting.
            return work()

        return waiting(late)

    with ExitStack() as stack:
        stack.enter_context(patch.object(clock, "time", SimpleNamespace(perf_counter=lambda: now[0])))
        stack.enter_context(patch.object(engine.mesh.watchdog, "timed", one_second))
        for step in range(1, 21):
            said += watch.warnings(step)
            with watch.timing(step):
                now[0] += works[step % len(works)][engine.rank]
                engine.evaluate(own_loss, [text()])
    return said


@pytest.mark.parametrize(
    ("layout", "works", "named"),
    [
        (Layout(zero=3), [[1, 1, 1.5, 1]], [2]),
        (Layout(zero=3), [[1, 1, 1.1, 1]], []),
        (Layout(), [[1, 2, 1, 1], [1, 2, 1, 1], [1, 1, 1, 2]], []),
        (Layout(pp=2), [[1, 1.5, 3, 3]], [1]),
    ],
    ids=["slow", "nearly-alike", "not-steadily", "within-its-stage"],
)
@pytest.mark.tiers(quick=1)
def test_a_steadily_slower_rank_is_named_once(ranks, layout, works, named):
    said = ranks.run(4, _stragglers, layout, works)[0]
    assert [int(line.split()[2]) for line in said] == named


def _flipped(layout, name, master):
    engine = gradloom.parallelize(tiny(tie_word_embeddings=True), layout, dtype=torch.bfloat16)
    optimizer = engine.optimizer(torch.optim.AdamW)
    engine.forward_backward(own_loss, [text(engine.data_rank)])
    optimizer.step()
    assert engine.check_replicas() > 0
    entry = next(entry for entry in engine.entries if entry.spec.name == name)
    if engine.rank == engine.world_size - 1:
        (entry.master if master else entry.param.data).view(-1).view(torch.int16)[0] ^= 1
    with pytest.raises(RankError, match=rf"differ: {name}, on .*{engine.world_size - 1}[ .]"):
        engine.check_replicas()


@pytest.mark.parametrize(
    ("size", "layout", "name", "master"),
    [
        (3, Layout(zero=1), "model.layers.0.mlp.up_proj.weight", False),
        (2, Layout(zero=0), "model.norm.weight", True),
        (4, Layout(zero=3, replicas=2), "model.layers.1.mlp.down_proj.weight", True),
        (2, Layout(tp=2, sequence_parallel=True), "model.norm.weight", False),
        (2, Layout(pp=2), "model.embed_tokens.weight", True),
    ],
    ids=["gathered", "masters", "replicas", "tp", "tied"],
)
@pytest.mark.tiers(quick="replicas")
def test_one_flipped_bit_is_found(ranks, size, layout, name, master):
    ranks.run(size, _flipped, layout, name, master)


def test_the_trainer_checks_at_its_interval_and_says_if_nothing_has_copies(settings):
    config = settings(check_replicas_interval=2)
    with patch.object(gradloom.Engine, "check_replicas", autospec=True, return_value=0) as check:
        train(config)
    assert check.call_count == 2 and log(config).count("no weight has copies") == 1


def test_the_trainer_saves_nothing_once_copies_differ(settings):
    config = settings(check_replicas_interval=2, save_interval=2)
    with patch.object(gradloom.Engine, "check_replicas", side_effect=RankError("differ")), pytest.raises(RankError):
        train(config)
    assert not list(Path(config.out).glob("checkpoints/step_*"))


def _verdicts(norms, recent=()):
    spikes = Spikes(3.0, recent, torch.device("cpu"))
    return [at for at, norm in enumerate(norms) if spikes.is_spike(torch.tensor(norm))]


def test_what_counts_as_a_spike():
    assert _verdicts([1.0] * 7 + [9.0, 2.9, 3.1, math.inf, math.nan, 1.0, 50.0]) == [9, 13]
    assert _verdicts([3.1], [1.0, None] * 8) == [0]
    assert _verdicts([0.0] * 9 + [1.0]) == []


def test_steps_go_on_after_a_lasting_rise():
    assert _verdicts([1.0] * 16 + [10.0] * 20) == list(range(16, 25))


def _vetoed(kind, settings):
    engine = gradloom.parallelize(tiny())
    optimizer, before = engine.optimizer(kind, **settings), engine.full_state_dict()
    for skips in (True, False):
        engine.forward_backward(own_loss, [text()])
        engine.skip_step(torch.tensor(skips))
        next(engine.model.parameters()).grad.clamp_(-1, 1)  # An edit has the step judged again.
        optimizer.step()
        optimizer.zero_grad()
        assert bool(engine.step_skipped) == skips
        assert all(map(torch.equal, engine.full_state_dict().values(), before.values())) == skips


@pytest.mark.parametrize(("kind", "settings"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"lr": 0.1})])
@pytest.mark.tiers(quick=1)
def test_a_step_that_is_told_to_skip_changes_nothing(ranks, kind, settings):
    ranks.run(2, _vetoed, kind, settings)


def _train_with(config, factors):
    """The loss of each step in `factors` is multiplied by its factor."""
    from gradloom.train.loop import Loop

    step = Loop.step

    def scaled(loop):
        def loss_fn(model, batch):
            loss, count, _ = gradloom.causal_lm_loss(model, batch)
            return loss * factors.get(loop.position.step + 1, 1), count

        loop.loss_fn = loss_fn
        return step(loop)

    with patch.object(Loop, "step", scaled):
        assert train(config) == 0


@pytest.mark.thorough
def test_a_spike_is_skipped_and_its_samples_are_logged_also_after_a_resume(settings):
    same = {"steps": 12, "skip_spikes": 10.0, "schedule": "constant", "warmup_steps": 0, "max_skipped_steps": 2}
    whole, halves, nan = settings("whole", **same), settings("halves", **same), settings("nan", **same)
    _train_with(whole, {10: 1e3})
    _train_with(replace(halves, steps=9), {})
    _train_with(halves, {10: 1e3})
    _train_with(nan, {10: math.nan})
    assert_same_run(halves, whole)
    torch.testing.assert_close(weights(whole), weights(nan), rtol=0, atol=0)
    assert column(whole, "skipped") == [None] * 9 + [True, None, None]
    assert records(whole)[9]["spike"] and "first_nonfinite" not in records(whole)[9]
    assert "Skipped step 10: the gradient's norm" in log(whole)
    job = prepare_job(whole)
    for config in (whole, nan):
        (file,) = Path(config.out, "skipped").iterdir()
        samples = list(map(json.loads, file.read_text().splitlines()))
        assert file.name == "step_0000010.jsonl" and [sample["sample"] for sample in samples] == [36, 37, 38, 39]
        assert samples[1]["input_ids"] == job.data.batch([37])["input_ids"][0].tolist()
        assert samples[1]["text"] == job.tokenizer.decode(samples[1]["input_ids"])
