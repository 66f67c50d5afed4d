"""`tune=True` on CPU ranks. Speed decides nothing here: runs are deterministic, or their clock is made up."""

import copy
import itertools
import random
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.core.clock import Timing
from gradloom.engine import forward_state
from gradloom.engine.tuning import trials
from gradloom.grads import linear
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.engine.replay import TapeRecorder, taped
from tests.engine.zoo import Block, batch, build, check, loss_fn, on, two_batches
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

ONLY = {"compile": False, "cuda_graph": False, "kernels": False}


def texts(rank, step):
    return [text(100 * step + 2 * rank + i) for i in range(2)]


def chosen(engine):
    return {path for path, is_on in engine.tuned.items() if is_on}


@contextmanager
def clock(model, gains, lag=0.0):
    """A trial takes a second, divided by the gain of each fast path that is on."""

    def timed(device, work):
        work()
        fast = gradloom.Engine.of(model).fast
        return Timing(1 / float(np.prod([gain for path, gain in gains.items() if getattr(fast, path)])), lag)

    with patch.object(trials, "timed", timed), patch.object(trials, "_TURNS", 2):
        yield


def _all_that_apply(layout, expected):
    model = tiny(tie_word_embeddings=True)
    with compiled_with("aot_eager"), clock(model, {}):
        engine = check(model, layout, own_loss, texts, tune=True, deterministic=True)
    assert chosen(engine) == expected
    assert engine.tuned.keys() >= {"compile", "merge_gemms", "cuda_graph", "layer_kernels", "adamw_kernel"}


@pytest.mark.parametrize(
    ("size", "layout", "expected"),
    [
        (2, Layout(zero=3), {"compile", "merge_gemms"}),
        (2, Layout(tp=2, sequence_parallel=True), {"compile", "merge_gemms", "tp_overlap"}),
        pytest.param(2, Layout(weight_shards=2), {"compile"}, marks=pytest.mark.slow),
    ],
    ids=["zero3", "tp", "shards"],
)
@pytest.mark.thorough
def test_what_applies_is_turned_on_and_equals_plain(ranks, size, layout, expected):
    ranks.run(size, as_on_gpus, _all_that_apply, layout, expected)


def _by_speed(gains_by_rank, **options):
    model, said = tiny(), []
    engine = gradloom.parallelize(model, Layout(zero=3), tune=True, **ONLY | options)
    assert engine.tuned is None
    with clock(model, {"merge_gemms": gains_by_rank[dist.get_rank()]}):
        engine.tune(own_loss, texts(engine.data_rank, 0), report=said.append)
    assert engine.fast.merge_gemms == engine.tuned.get("merge_gemms", options.get("merge_gemms"))
    return engine.tuned, said


@pytest.mark.parametrize(("gains", "on_"), [((1.25, 1.25), True), ((0.8, 0.8), False), ((2.0, 0.8), False)])
@pytest.mark.tiers(quick=1)
def test_all_ranks_choose_alike_by_the_slowest_and_the_first_says_so(ranks, gains, on_):
    (first, said), (second, silent) = ranks.run(2, _by_speed, gains)
    assert first == second == {"merge_gemms": on_} and not silent
    assert said[0].splitlines()[1].split()[:3] == ["merge_gemms", "on" if on_ else "off", f"{min(gains):.3f}"]


@pytest.mark.parametrize(("gain", "wanted"), [(2.0, False), (0.5, True)])
@pytest.mark.tiers(quick="0.5-True")
def test_an_option_that_the_user_sets_wins(ranks, gain, wanted):
    assert ranks.run(1, _by_speed, [gain], merge_gemms=wanted) == [({}, [])]


class Restless(Block):
    """It changes all that a forward can."""

    def __init__(self, width):
        super().__init__(width)
        self.statistics, self.calls = nn.BatchNorm1d(5), 0
        self.notes = {"calls": 0, "sizes": [], "inner": SimpleNamespace(total=torch.zeros(()))}
        self.codebook = nn.Parameter(torch.zeros(width), requires_grad=False)

    def forward(self, x):
        self.calls += 1
        self.notes["calls"] += 1
        self.notes["sizes"].append(len(x))
        self.notes["inner"].total += 1
        with torch.no_grad():
            self.codebook += 0.01
        noise = random.random() + np.random.rand() + self.calls
        noise += self.notes["calls"] + len(self.notes["sizes"]) + float(self.notes["inner"].total)
        return nn.functional.dropout(self.statistics(super().forward(x)), 0.2) * noise + self.codebook


def _popping(model, batch):
    return loss_fn(model, {"ids": batch.pop("ids").clamp_(max=9)})


def _no_trace(layout):
    runs = []
    for tune in (False, True):
        model = build(block=Restless)
        with compiled_with("eager"):
            engine = gradloom.parallelize(model, layout, tune=tune, cuda_graph=False)
        optimizer = engine.optimizer(torch.optim.AdamW)
        random.seed(1)
        np.random.seed(2)
        for step in range(2):
            with clock(model, {"compile": 0.5}), warnings.catch_warnings(action="ignore"):
                engine.forward_backward(_popping, two_batches(engine.data_rank, step))
            optimizer.step()
            optimizer.zero_grad()
        assert not chosen(engine)
        runs.append([engine.full_state_dict(), torch.rand(1), random.random(), np.random.rand(), model.blocks[0].calls])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["zero1", pytest.param("zero3", marks=pytest.mark.slow)])
def test_the_trials_leave_no_trace(ranks, name):
    on(ranks, name, _no_trace)


class Annealed:
    def __init__(self):
        self.calls, self.losses, self.total = 0, [], torch.zeros(())

    def __call__(self, model, batch):
        self.calls += 1
        self.total += 1
        self.losses.append(loss_fn(model, batch)[0].detach())
        return loss_fn(model, batch)[0] / self.calls


def test_the_trials_leave_no_trace_in_the_loss_function_or_a_hook():
    model, annealed, seen = build(), Annealed(), []
    model.blocks[0].register_forward_hook(lambda *_: seen.append(None))
    engine = gradloom.parallelize(model, tune=True, device="cpu", **ONLY)
    engine.forward_backward(annealed, two_batches(0, 0))
    assert (annealed.calls, len(annealed.losses), annealed.total, len(seen)) == (2, 2, 2, 4)


def test_weights_that_trials_change_and_cannot_restore_are_an_error():
    engine = gradloom.parallelize(build(block=Restless), tune=True, device="cpu", **ONLY)
    with patch.object(forward_state, "_BYTES_KEPT", 0), pytest.raises(GradloomError, match="changes its own weights"):
        engine.tune(loss_fn, two_batches(0, 0))


def _doubling(gemm, sinks, a, b, write=linear._write):
    write(gemm, sinks, a * (1 + dist.get_rank() * (len(sinks) > 1)), b)


def _raising(gemm, sinks, a, b, write=linear._write):
    if dist.get_rank() == 1 and len(sinks) > 1:
        raise RuntimeError("no such kernel")
    write(gemm, sinks, a, b)


def _failing(layout, planted, cause):
    model = tiny()
    recording = warnings.catch_warnings(record=True, action="always")
    with patch.object(linear, "_write", planted), clock(model, {"merge_gemms": 2}), recording as caught:
        engine = check(model, layout, own_loss, texts, tune=True, **ONLY)
    assert engine.tuned == {"merge_gemms": False}
    said = [str(warning.message) for warning in caught if "Tuning leaves merge_gemms off" in str(warning.message)]
    assert len(said) == (engine.rank == 0) and all(cause in text for text in said)


@pytest.mark.parametrize("way", [as_on_cpus, as_on_gpus])
@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.parametrize(
    ("planted", "cause"), [(_doubling, "layers.1.mlp.up_proj.weight"), (_raising, "no such kernel")]
)
@pytest.mark.tiers(quick=1, thorough=3)
def test_a_check_that_fails_on_one_rank_costs_a_warning(ranks, way, zero, planted, cause):
    ranks.run(2, way, _failing, Layout(zero=zero), planted, cause)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["eager", "compiled"])
@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_in_bf16_a_gradient_that_is_five_percent_off_in_one_layer_is_found(factor, compiled, recwarn):
    model = tiny(hidden_size=128, intermediate_size=256, num_hidden_layers=4, initializer_range=0.02)
    target = model.model.layers[1].mlp.gate_proj.weight

    def planted(gemm, sinks, a, b, write=linear._write):
        write(gemm, sinks, a * (factor if len(sinks) > 1 and sinks[0].param is target else 1), b)

    with compiled_with("aot_eager"):
        engine = gradloom.parallelize(
            model, dtype=torch.bfloat16, device="cpu", tune=True, **ONLY | {"compile": compiled}
        )
    with patch.object(linear, "_write", planted), clock(model, {"merge_gemms": 2}):
        engine.tune(gradloom.causal_lm_loss, [{"input_ids": torch.randint(model.config.vocab_size, (4, 32))}])
    assert engine.tuned == {"merge_gemms": factor == 1}
    assert any("layers.1.mlp.up_proj.weight is off" in str(warning.message) for warning in recwarn) == (factor != 1)


@pytest.mark.slow
def test_a_right_compiler_passes_on_pretrained_weights_whose_noise_is_large():
    from pydoc_data.topics import topics

    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"], return_tensors="pt").input_ids[:, :256]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    engine = gradloom.parallelize(model, dtype=torch.bfloat16, device="cpu", tune=True)
    with clock(model, {"compile": 2, "merge_gemms": 2}):
        engine.tune(gradloom.causal_lm_loss, [{"input_ids": ids}])
    assert chosen(engine) == {"compile", "merge_gemms"}


@pytest.mark.parametrize(("gain", "drift"), [(1.01, 1.03), (0.99, 0.97)])
def test_a_device_whose_speed_drifts_does_not_decide(gain, drift):
    model, steps = tiny(num_hidden_layers=1), itertools.count()
    engine = gradloom.parallelize(model, tune=True, device="cpu", **ONLY)

    def timed(device, work):
        work()
        return Timing(0.01 * drift ** next(steps) / (gain if engine.fast.merge_gemms else 1), 0.0)

    with patch.object(trials, "timed", timed):
        engine.tune(own_loss, [text()])
    assert engine.tuned == {"merge_gemms": gain > 1}


def test_compiled_dropout_is_checked_without_its_masks():
    model = tiny(attention_dropout=0.5, num_hidden_layers=1)
    with compiled_with("aot_eager"):
        engine = gradloom.parallelize(model, tune=True, merge_gemms=False, device="cpu")
    compiling = torch.compiler.is_compiling

    def other_masks(module, args):
        return (args[0] * torch.rand_like(args[0]),) if module.training and compiling() else None

    model.model.layers[0].mlp.register_forward_pre_hook(other_masks)
    with clock(model, {"compile": 2}):
        engine.tune(own_loss, [text()])
    assert chosen(engine) == {"compile"} and all(module.training for module in model.modules())


def test_a_step_that_fits_only_when_compiled_is_compiled():
    model = build()
    with compiled_with("aot_eager"):
        plain, engine = copy.deepcopy(model), gradloom.parallelize(model, tune=True, device="cpu")

    def cramped(model, batch):
        if not (engine.fast.compile or engine._runner.recomputing):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss_fn(model, batch)

    engine.forward_backward(cramped, [batch(0)])
    assert chosen(engine) == {"compile"} and not engine._runner.recomputing
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, loss_fn, [batch(0)])[1])


def _graph(layout, lag, expected):
    model = build()
    with taped() as recorder, clock(model, {"cuda_graph": 2}, lag):
        engines = [gradloom.parallelize(model, layout, tune=True, compile=False), gradloom.parallelize(build(), layout)]
        for step in range(4):
            for engine in engines:
                engine.forward_backward(loss_fn, two_batches(engine.data_rank, step))
            assert_gradients_equal(*(engine.full_gradients() for engine in engines))
            for engine in engines:
                engine.zero_grad()
    assert engines[0].tuned["cuda_graph"] == expected
    assert recorder.captures == 2 * expected  # One for the trial's micro-batch, and one for the step's.


@pytest.mark.parametrize(("lag", "expected"), [(0.001, True), (0.5, False)])
@pytest.mark.tiers(quick=1)
def test_a_graph_is_tried_only_where_the_host_is_the_limit(ranks, lag, expected):
    ranks.run(2, as_on_gpus, _graph, Layout(zero=3), lag, expected)


@pytest.mark.parametrize("spoilt", [1, 2], ids=["in-the-trial", "in-the-run"])
def test_a_graph_whose_first_replay_is_wrong_never_counts(spoilt):
    model, capture = build(), TapeRecorder.capture
    plain = copy.deepcopy(model)

    def faulty(recorder, fn):
        replay, result = capture(recorder, fn)
        wrong = recorder.captures == spoilt
        return lambda: (replay(), engine.entries[3].grad.mul_(1 + wrong)), result

    with patch.object(TapeRecorder, "capture", faulty), taped(), clock(model, {"cuda_graph": 2}):
        engine = gradloom.parallelize(model, tune=True, compile=False, device="cpu")
        with pytest.warns(UserWarning, match=r"first replay differs .* blocks\.0\.up\.weight"):
            for step in range(4):
                engine.forward_backward(loss_fn, two_batches(0, step))
                expected = plain_gradients(plain, loss_fn, two_batches(0, step))[1]
                assert_gradients_equal(engine.full_gradients(), expected)
                engine.zero_grad()


def test_the_users_own_error_comes_from_the_real_step():
    engine = gradloom.parallelize(build(), tune=True, device="cpu")
    with pytest.warns(UserWarning, match="Nothing was tuned"), pytest.raises(KeyError, match="labels"):
        engine.forward_backward(lambda model, batch: batch["labels"], [batch(0)])
    assert not chosen(engine)


def test_a_loop_without_a_loss_function_is_told_how_to_tune():
    model = tiny()
    engine = gradloom.parallelize(model, tune=True, device="cpu", **ONLY)
    with pytest.warns(UserWarning, match=r"engine\.tune\(loss_fn, microbatches\)"):
        engine.backward(own_loss(model, text())[0])
    engine.zero_grad()
    with clock(model, {"merge_gemms": 2}):
        engine.tune(own_loss, [text()])
    with warnings.catch_warnings(action="error"):
        engine.backward(own_loss(model, text())[0])
    assert chosen(engine) == {"merge_gemms"}
    with pytest.raises(UsageError, match="tune=True"):
        gradloom.parallelize(build(), device="cpu").tune(loss_fn, [batch(0)])


@pytest.mark.parametrize(
    ("changed", "kept"), [({}, True), ({"recompute": True}, False), ({"merge_gemms": False}, False)]
)
def test_a_checkpoint_keeps_the_choices_for_the_same_conditions(tmp_path, capsys, changed, kept):
    model = tiny()
    engine = gradloom.parallelize(model, tune=True, device="cpu", **ONLY)
    with clock(model, {"merge_gemms": 2}):
        engine.tune(own_loss, [text()])
    engine.save(tmp_path / "checkpoint", extra={"step": 1})

    model = tiny()
    engine = gradloom.parallelize(model, tune=True, device="cpu", **ONLY | changed)
    assert engine.load(tmp_path / "checkpoint") == {"step": 1}
    with clock(model, {"merge_gemms": 0.5}):
        engine.forward_backward(own_loss, [text()])
    assert engine.fast.merge_gemms == kept
    assert ("as in the checkpoint" in capsys.readouterr().out) == kept


def _on_gpus(layout):
    model = tiny(tie_word_embeddings=True)
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, layout, tune=True, deterministic=True)
    engine.optimizer(torch.optim.AdamW)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(4):
            engine.forward_backward(gradloom.causal_lm_loss, texts(engine.data_rank, step))
            everyone = [batch for rank in range(engine.data_size) for batch in texts(rank, step)]
            assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, everyone)[1])
            engine.zero_grad()
    assert not [warning for warning in caught if "Tuning leaves" in str(warning.message)]
    assert chosen(engine) >= {"compile", "layer_kernels", "cross_entropy_kernel"}
    engine.close()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [Layout(zero=3), Layout(tp=2, sequence_parallel=True)], ids=["zero3", "tp"])
@pytest.mark.tiers(thorough="zero3")
def test_a_tuned_engine_equals_plain_on_gpus(gpu_ranks, layout):
    gpu_ranks.run(2, _on_gpus, layout)
