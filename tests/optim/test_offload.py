"""Offload changes no bit."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import optim

import gradloom
from gradloom import GradloomError, Layout, UsageError
from gradloom.comm.host_link import HostLink
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.engine import zoo
from tests.expert_parallel.common import oracle_of
from tests.optim.common import LAYOUTS, model_of
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, offload")


def small_windows():
    return patch("gradloom.optim.offload.WINDOW_ELEMENTS", 64)


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def _steps(engine, optimizer, steps):
    for step in steps:
        data = [text(10 * step + i + 100 * engine.data_rank) for i in range(2)]
        engine.forward_backward(gradloom.causal_lm_loss, data)
        engine.clip_grad_norm_(0.5)
        engine.skip_step(step == 2)
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            with engine.gathered():
                for param in engine.model.parameters():
                    if param.ndim == 1 and engine.pipeline is None:
                        param.data.mul_(0.5)


def _same_bits(kind, layout, options, share, folder):
    """Each saves straight after a step, and goes on from the other's checkpoint."""
    runs = []
    with hostile(), small_windows():
        for name, more in (("on", {"offload_optimizer": share, "recompute": "offload"}), ("off", {"recompute": True})):
            engine = gradloom.parallelize(model_of(kind), layout, bucket_mib=0.01, deterministic=True, **options | more)
            runs.append((engine, optimizer := engine.optimizer(optim.AdamW, lr=0.01)))
            _steps(engine, optimizer, range(4))
            engine.save(folder / name, optimizer, background=True).wait()
        same(*(engine.full_state_dict() for engine, _ in runs))
        on, off = (engine.memory() for engine, _ in runs)
        assert on["host"] >= share * off["optimizer"] and on["optimizer"] <= (1 - share) * off["optimizer"] + 1024
        assert share == 1 or on["optimizer"] > 0
        for (engine, optimizer), name in zip(runs, ("off", "on"), strict=True):
            engine.load(folder / name, optimizer)
            _steps(engine, optimizer, [4, 5])
            engine.check_replicas()
            engine.export(folder / f"model-{name}")
        same(*(load_file(folder / f"model-{name}" / "model.safetensors") for name in ("on", "off")))
    for engine, _ in runs:
        engine.close()


@pytest.mark.parametrize("share", [True, 0.4])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(
    quick="ep-bf16-0.4",
    thorough=[
        "zero3-fp32-0.4",
        "hybrid-bf16-True",
        "tp-copies-bf16-True",
        "cp-fp32-0.4",
        "tp-experts-bf16-True",
        "pp-fp32-True",
        "pp-ep-fp32-0.4",
    ],
)
def test_the_same_weights_and_checkpoints(ranks, tmp_path, name, options, share):
    size, kind, layout = LAYOUTS[name]
    ranks.run(size, _same_bits, kind, layout, options, share, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16, "kernels": True}], ids=["fp32", "bf16-kernels"])
@pytest.mark.parametrize("name", ["one", "zero1", "tp-zero3"])
@pytest.mark.tiers(thorough=["one-bf16-kernels", "zero1-fp32"])
def test_the_same_bits_on_a_gpu(gpu_ranks, tmp_path, name, options):
    size, kind, layout = LAYOUTS[name]
    gpu_ranks.run(size, _same_bits, kind, layout, options, True, tmp_path)


class Counting(optim.Optimizer):
    """It counts in every place where an optimizer can, and gives its parameters new memory."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "steps": 0})
        self.calls, self.ticks = 0, torch.zeros(())

    def step(self, closure=None):
        self.calls, nested = self.calls + 1, self.state["nested"]
        nested["count"] = nested.get("count", 0) + self.ticks.add_(1)
        self.state["rounds"] = self.state.get("rounds", 0) + 1
        for group in self.param_groups:
            group["steps"] += 1
            group.setdefault("ticks", torch.zeros(())).add_(1)
            for param in (param for param in group["params"] if param.grad is not None):
                old = self.state[param]
                self.state[param] = new = {"seen": old.get("seen", 0) + 1, "sum": old.get("sum", 0) + param.grad}
                new |= {} if "odd" in old else {"odd": 1}
                counts = self.calls + self.state["rounds"] + group["steps"] + new["seen"] + len(new)
                counts += nested["count"] + group["ticks"]
                param.data = param.data - group["lr"] * new["sum"] / counts


def _other_optimizers(layout, share):
    others = optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta
    for cls in (optim.SGD, *others, optim.Rprop, optim.ASGD, Counting):
        model, plain = zoo.build(), zoo.build()
        settings = {"lr": 0.01, "momentum": 0.9} if cls is optim.SGD else {"lr": 0.01}
        with hostile(), small_windows():
            engine = gradloom.parallelize(model, layout, bucket_mib=2e-4, offload_optimizer=share)
            own = cls in others[:3]
            ours = cls(model.parameters(), **settings) if own else engine.optimizer(cls, elementwise=True, **settings)
            theirs = cls(plain.parameters(), **settings)
            for step in range(3):
                data = [zoo.batch(rank, 0, step, order=[1] if step == 1 else None) for rank in range(engine.data_size)]
                engine.forward_backward(zoo.loss_fn, [data[engine.data_rank]])
                plain_gradients(plain, zoo.loss_fn, data)
                for optimizer in (ours, theirs):
                    optimizer.step()
                    optimizer.zero_grad()
            assert_gradients_equal(engine.full_state_dict(), plain.state_dict())


@pytest.mark.parametrize(("name", "share"), [("one", True), ("zero3x3", 0.5)])
@pytest.mark.tiers(quick="zero3x3-0.5")
def test_every_elementwise_optimizer(ranks, name, share):
    zoo.on(ranks, name, _other_optimizers, share)


def test_state_in_a_container_is_refused():
    class Nested(optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param]["means"] = {0.9: torch.zeros_like(param)}

    engine = gradloom.parallelize(zoo.build(), offload_optimizer=True)
    engine.forward_backward(zoo.loss_fn, [zoo.batch(0)])
    with pytest.raises(GradloomError, match=r"means for .* can't be offloaded"):
        engine.optimizer(Nested, elementwise=True).step()


def test_what_can_not_be_offloaded_is_refused():
    with pytest.warns(UserWarning, match="saves no memory"):
        engine = gradloom.parallelize(zoo.build(), offload_optimizer=True)
    with pytest.raises(UsageError, match="Adafactor is not known"):
        engine.optimizer(optim.Adafactor)
    for options, message in [
        ({"offload_optimizer": 1.5}, "a share from 0 to 1"),
        ({"offload_optimizer": "all"}, "a share from 0 to 1"),
        ({"recompute": "offload", "cuda_graph": True}, "cuda_graph=True does not work"),
    ]:
        with pytest.raises(UsageError, match=message):
            gradloom.parallelize(zoo.build(), **options)


def _inputs_leave(layout, compile):
    model = tiny(num_hidden_layers=6)
    plain, inputs, moves = oracle_of(model), [], []
    with hostile(), compiled_with("aot_eager"):
        engine = gradloom.parallelize(model, layout, recompute="offload", compile=compile)
        for block in model.model.layers:
            block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        late, shape = HostLink._start, (2, 9, 16)

        def loss(model, batch):
            result = gradloom.causal_lm_loss(model, batch)
            gc.collect()
            assert [ref() is not None for ref in inputs[-6:]] == [False] * 5 + [True]
            return result

        with patch.object(HostLink, "_start", lambda *args: moves.extend(t.shape for t, _ in args[2]) or late(*args)):
            engine.forward_backward(loss, [text(engine.data_rank), text(5)])
    assert moves == [shape] * 2 * (6 + 5)
    data = [text(seed) for rank in range(engine.data_size) for seed in (rank, 5)]
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, data)[1])


@pytest.mark.parametrize(
    ("layout", "compile"), [(Layout(zero=3), False), (Layout(weight_shards=2), False), (Layout(), True)]
)
@pytest.mark.tiers(quick=1)
def test_only_the_inputs_are_copied_and_their_memory_is_freed(ranks, layout, compile):
    ranks.run(2, _inputs_leave, layout, compile)


class ByName(zoo.Net):
    def forward(self, ids, change=None):
        x = self.embed(ids).transpose(0, 1)
        for at, block in enumerate(self.blocks):
            x, given = block(x=x), x
            if at == change:
                given.add_(1)
        return self.head(x.transpose(0, 1))


def test_inputs_by_name_in_any_layout_and_a_second_backward():
    model, plain = zoo.build(ByName), zoo.build(ByName)
    with hostile():
        engine = gradloom.parallelize(model, recompute="offload")
        loss, count = zoo.loss_fn(model, zoo.batch(0))
        engine.backward(loss, count=count, last=False, retain_graph=True)
        engine.backward(loss, count=count)
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, zoo.loss_fn, [zoo.batch(0)])[1])


@pytest.mark.parametrize("change", [0, 2])
def test_an_input_that_is_changed_on_its_way_is_an_error(change):
    engine = gradloom.parallelize(zoo.build(ByName), recompute="offload")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.forward_backward(zoo.loss_fn, [zoo.batch(0, change=change)])
