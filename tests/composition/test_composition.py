"""Random models, layouts and options, with a change of layout in the middle, against one process."""

import operator
import warnings
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gradloom
from gradloom.audit.verify.quantised import quantised
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.comm.transports import as_on_cpus, as_on_gpus
from tests.composition.draws import ALL, SEEDS, draw_of
from tests.engine.replay import taped
from tests.tensor_parallel.common import compiled_with


def _picked(model, share):
    trainable = [param for param in model.parameters() if param.requires_grad]
    return trainable[int(share * len(trainable))]


def _before_forward(model, moves, gathered, stack):
    if "edit" in moves:
        with gathered():
            _picked(model, moves["edit"]).data.mul_(0.75)
    if "hook" in moves:
        stack.enter_context(_picked(model, moves["hook"]).register_hook(lambda gradient: gradient / 2))
    if "watch" in moves:
        stack.enter_context(_picked(model, moves["watch"]).register_post_accumulate_grad_hook(lambda _: None))


def _after_backward(model, moves):
    if "drop" in moves:
        _picked(model, moves["drop"]).grad = None
    if "scale" in moves and (grad := _picked(model, moves["scale"]).grad) is not None:
        grad *= -2
    if "clamp" in moves and (grad := _picked(model, moves["clamp"]).grad) is not None:
        grad.clamp_(-0.05, 0.05)


def _train(seed, phase, folder):
    draw = draw_of(seed)
    run = draw.runs[phase]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(taped() if run.options["cuda_graph"] else hostile())
        if run.options["compile"]:
            stack.enter_context(compiled_with("aot_eager"))
        # The second run starts from other weights, so that only the checkpoint can make it right.
        model, options = draw.model(values=phase), {**run.options, "timeout": 120}
        if run.refused:
            with pytest.raises(gradloom.UsageError, match=run.refused):
                gradloom.parallelize(model, run.layout, **options)
            options |= {"merge_gemms": False, "compile": False}
        engine = gradloom.parallelize(model, run.layout, **options)
        optimizers = draw.optimizers(model, operator.call if draw.plain_loop else engine.optimizer)
        if phase:
            engine.load(folder / "checkpoint", optimizers)
        seen = [_step(draw, phase, engine, optimizers, step, folder) for step in range(len(run.steps))]
        if not phase:
            engine.save(folder / "checkpoint", optimizers)
        engine.close()
    return seen


def _plain_loop(draw, engine, batches, count):
    """As a careful user of DDP would weigh tokens."""
    for i, each in enumerate(batches, 1):
        with engine.no_sync() if i < len(batches) else nullcontext():
            loss = draw.losses[0](engine.model, each)[0]
            (loss * engine.data_size / count.clamp(min=1).float()).backward()


def _step(draw, phase, engine, optimizers, step, folder):
    run, moves = draw.runs[phase], draw.moves(phase, step)
    batches = run.steps[step][engine.data_rank]
    # A rank without a micro-batch has no backward to call.
    by_hand = draw.plain_loop and all(run.steps[step]) and not run.options["cuda_graph"]
    with ExitStack() as stack:
        _before_forward(engine.model, moves, engine.gathered, stack)
        totals = engine.evaluate(draw.losses[0], batches) if by_hand else None
        if capturing := run.capture and step == 0:
            stack.enter_context(gradloom.capture(engine, folder / "dump", activations=True))
        if by_hand:
            _plain_loop(draw, engine, batches, totals.count)
        result = totals if by_hand else engine.forward_backward(draw.losses[0], batches)
    gradients = engine.full_gradients()
    if capturing:
        assert_gradients_equal(gradloom.load_gradients(folder / "dump").wgrads, gradients)
    _after_backward(engine.model, moves)
    if "torch clips" in moves:
        norm = torch.nn.utils.clip_grad_norm_(engine.model.parameters(), draw.max_norm)
    else:
        norm = engine.clip_grad_norm_(draw.max_norm)
    for optimizer in optimizers.values():
        optimizer.step()
    for optimizer in optimizers.values():
        optimizer.zero_grad(set_to_none="keep zeros" not in moves)
    return result.loss, norm, gradients, engine.full_state_dict()


# In 485, a rank gathers for another while it recomputes a block. In 707, an MoE model's step can't be captured.
@pytest.mark.parametrize("seed", range(ALL))
@pytest.mark.tiers(quick="0", thorough=["1", "2", "3", "4", "5", "6", "7", "485", "707"], slow=140)
def test_any_combination_equals_one_process(ranks, seed, tmp_path):
    _check(ranks, seed, tmp_path)


@pytest.mark.parametrize("kind", SEEDS)
@pytest.mark.parametrize("number", range(100))
@pytest.mark.tiers(slow=60)
def test_any_combination_with_a_special_model_or_loss_equals_one_process(ranks, kind, number, tmp_path):
    _check(ranks, SEEDS[kind][number], tmp_path)


def _check(ranks, seed, tmp_path):
    draw = draw_of(seed)
    print(draw)
    plain = draw.model()
    optimizers = draw.optimizers(plain, operator.call)
    if draw.fp8:
        quantised(plain, [[name] for name, _ in plain.named_modules() if name.endswith(("up", "down"))], "rowwise")
    for phase, run in enumerate(draw.runs):
        results = ranks.run(run.size, as_on_cpus if seed % 2 else as_on_gpus, _train, seed, phase, tmp_path)
        assert all(all(map(torch.equal, tree_leaves(result), tree_leaves(results[0]))) for result in results[1:])
        # On a bf16 wire each part rounds by its own size, which can exceed that of their sum.
        rounding = {"rtol": 2**-8, "floor": 2**-9} if run.options["reduce_dtype"] else {}
        zeros = {}
        for at, (step, (loss, norm, gradients, weights)) in enumerate(zip(run.steps, results[0], strict=True)):
            moves = draw.moves(phase, at)
            with ExitStack() as stack:
                _before_forward(plain, moves, nullcontext, stack)
                expected_loss, expected = plain_gradients(plain, draw.losses[1], [b for mine in step for b in mine])
            for name in zeros.keys() - expected.keys():
                plain.get_parameter(name).grad, expected[name] = zeros[name], zeros[name].clone()
            _after_backward(plain, moves)
            used = [(name, param) for name, param in plain.named_parameters() if param.grad is not None]
            zeros = {name: torch.zeros_like(param) for name, param in used if "keep zeros" in moves}
            assert_gradients_equal(gradients, expected, **rounding)
            assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
            expected_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), draw.max_norm)
            assert float(norm) == pytest.approx(float(expected_norm), rel=rounding.get("rtol", 1e-5))
            for optimizer in optimizers.values():
                optimizer.step()
            assert_gradients_equal(weights, plain.state_dict(), **rounding)
            # Both start the next step from the same bits, since training magnifies any rounding.
            plain.load_state_dict(weights)
