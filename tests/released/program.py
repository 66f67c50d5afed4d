"""A program that uses every name of 0.1.0's docs/api.md, changed only by the changelog's upgrade steps."""

import copy

import pytest
import torch
import transformers

import gradloom
from gradloom import DamagedCheckpoint, Engine, GradloomError, Layout, Overlap, RankError, StepResult, UsageError
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded

OPTIONS = {
    "dtype": torch.float32,
    "fuse_wgrad": True,
    "units": "model.layers.?",
    "prefetch_mib": 1,
    "keep_gathered": True,
    "bucket_mib": 1,
    "reduce_dtype": None,
    "recompute": True,
    "compile": False,
    "merge_gemms": True,
    "seed": 1,
    "negotiate": True,
    "conditional": (),
    "tp_plan": None,
    "tp_overlap": None,
    "cuda_graph": False,
    "kernels": False,
    "deterministic": True,
    "group": None,
    "device": "cpu",
    "timeout": 60,
}


class Writes(torch.autograd.Function):
    """The identity, which claims that a weight's gradient is 4 everywhere."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.sink, ctx.shape = gradloom.gradient_sink(weight), weight.shape
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        (rows, columns), sink = ctx.shape, ctx.sink
        if not sink.open:
            return dy, torch.full(ctx.shape, 4.0)
        buffer, overwrite = sink.claim()
        buffer.fill_(1) if overwrite else buffer.add_(1)
        sink.add(torch.ones(ctx.shape) / 2, scale=2)
        sink.add_matmul(torch.ones(rows, 1), torch.ones(1, columns))
        sink.add_rows(torch.arange(rows), torch.ones(ctx.shape))
        return dy, None


def _model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def _loss(model, batch):
    loss, count, _ = gradloom.causal_lm_loss(model, batch)
    return Writes.apply(loss, model.lm_head.weight), count, {"ones": (1, 1)}


def _batch(rank):
    return {"input_ids": torch.randint(32, (2, 6), generator=torch.Generator().manual_seed(rank))}


def run(folder):
    """On two ranks."""
    model = _model()
    plain = copy.deepcopy(model)
    layout = Layout(zero=3, replicas=1, tp=1, sequence_parallel=False, weight_shards=1)
    engine = gradloom.parallelize(model, layout, weights=plain.state_dict(), **OPTIONS)
    assert Engine.of(model) is engine and (engine.model, engine.layout, engine.dtype) == (model, layout, torch.float32)
    assert (engine.rank, engine.world_size, engine.device.type) == (engine.data_rank, engine.data_size, "cpu")
    assert list(engine.blocks) == ["model.layers.0", "model.layers.1"]
    optimizer = engine.optimizer(torch.optim.AdamW, model.parameters(), elementwise=False, lr=0.01)
    scheduler, mine = torch.optim.lr_scheduler.LinearLR(optimizer), _batch(engine.data_rank)
    loss, expected = plain_gradients(plain, _loss, [_batch(0), _batch(1)])

    with hostile(), recorded() as events, engine.eager(), gradloom.capture(engine, folder / "dump"):
        assert engine.forward_backward(_loss, [mine], last=False) is None and engine.step_open
        result = engine.forward_backward(_loss, [mine])
    assert isinstance(result, StepResult) and (result.count, result.metrics["ones"]) == (40, 1)
    assert any(
        (e.kind, e.tag, e.group, e.nbytes > 0) == ("all_gather", "model.layers.0", "cp shard gather", True)
        for e in events
    )
    torch.testing.assert_close(result.loss.double(), loss.double())
    torch.testing.assert_close(engine.evaluate(_loss, [mine]).loss, result.loss)
    for found in (
        engine.full_gradients(),
        dict(engine.iter_gradients()),
        gradloom.load_gradients(folder / "dump").wgrads,
    ):
        assert_gradients_equal(found, expected)
    assert gradloom.diff(folder / "dump", folder / "dump").ok
    assert not engine.step_skipped and engine.first_nonfinite() is None and engine.nonfinite_index == -1
    engine.zero_grad()

    first, count, _ = _loss(model, mine)
    engine.backward(first, count=count, last=False)
    gradloom.backward(_loss(model, mine)[0], [engine], count=count, last=True)
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    torch.testing.assert_close(engine.clip_grad_norm_(0.5, norm_type=2.0), norm)
    optimizer.step()
    scheduler.step()
    model.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    assert engine.memory().keys() >= {"weights", "gradients", "masters", "optimizer", "gathered", "staging"}

    weights = engine.full_state_dict()
    assert len(dict(engine.iter_state_dict(rank0_only=True))) == len(weights) * (engine.rank == 0)
    engine.save(folder / "step_1", optimizer, {"step": 1})
    with engine.gathered(), torch.no_grad():
        model.lm_head.weight.zero_()
    assert engine.load(folder / "step_1", optimizer) == gradloom.read_extra(folder / "step_1") == {"step": 1}
    with engine.using(model.lm_head.weight):
        assert torch.equal(model.lm_head.weight, weights["lm_head.weight"])
    assert gradloom.list_checkpoints(folder) == [folder / "step_1"]
    gradloom.verify_checkpoint(folder / "step_1")
    engine.export(folder / "export")
    with pytest.raises(UsageError):
        engine.optimizer(torch.optim.LBFGS)
    assert all(issubclass(error, GradloomError) for error in (UsageError, RankError, DamagedCheckpoint))
    assert_gradients_equal(engine.full_state_dict(), weights)
    engine.close()

    model, layout = _model(), Layout(tp=2, sequence_parallel=True)
    gradloom.add_mtp(model, 1)
    assert gradloom.verify(model, gradloom.causal_lm_loss, [_batch(0)], layout, tp_overlap=Overlap()).ok
