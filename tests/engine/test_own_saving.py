"""A DDP script's own saving and loading, against one process without an engine."""

import copy
import socket
import time
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

import gradloom
from gradloom import GradloomError, Layout, RankError
from gradloom.sharding import edits
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.recurrent.families import build, skip_if_missing
from tests.tiny import own_loss, text, tiny

LAYOUTS = {
    "zero1": (2, Layout(zero=1)),
    "zero3": (2, Layout(zero=3)),
    "tp": (2, Layout(tp=2)),
    "zero0": (2, Layout(zero=0)),
    "zero2": (3, Layout(zero=2)),
    "ep": (2, Layout(ep=2)),
    "pp": (2, Layout(pp=2)),
    "weight shards": (2, Layout(weight_shards=2)),
    "replicas": (4, Layout(zero=3, replicas=2)),
    "tp x zero3": (4, Layout(zero=3, tp=2)),
}


def _model(layout, seed=0, kind=None):
    model = tiny(kind or ("qwen3_moe" if layout.ep > 1 else "llama"), seed, tie_word_embeddings=True)
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    return model


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.05)


def _step(model, optimizer, number, engine=None):
    if engine is None:
        plain_gradients(model, own_loss, [text(number)])
    else:
        engine.forward_backward(gradloom.causal_lm_loss, [text(number)])
    optimizer.step()
    optimizer.zero_grad()


def _moments(optimizer_state):
    return {
        f"{number}.{key}": value for number, state in optimizer_state["state"].items() for key, value in state.items()
    }


def _as_in_one_process(layout, kind=None):
    plain, model = _model(layout, kind=kind), _model(layout, seed=1, kind=kind)
    plain_optimizer, optimizer = _adamw(plain), _adamw(model)
    _step(plain, plain_optimizer, 0)
    early = copy.deepcopy((plain.state_dict(), plain_optimizer.state_dict()))
    engine = gradloom.parallelize(model, layout, timeout=60)
    for _ in range(2):  # Before the optimizer's first step, and after it.
        for one, one_optimizer in ((plain, plain_optimizer), (model, optimizer)):
            one.load_state_dict(early[0])
            one_optimizer.load_state_dict(copy.deepcopy(early[1]))
        # Each rank reads alone, while the others are late, or have gone on to the next step.
        for reader in (0, engine.world_size - 1):
            _step(plain, plain_optimizer, 1 + reader)
            _step(model, optimizer, 1 + reader, engine)
            if engine.rank == reader:
                assert list(model.state_dict()) == list(plain.state_dict())
                assert_gradients_equal(model.state_dict(), plain.state_dict())
                assert_gradients_equal(model.model.layers[1].state_dict(), plain.model.layers[1].state_dict())
                ours, expected = optimizer.state_dict(), plain_optimizer.state_dict()
                assert ours["param_groups"][0]["params"] == expected["param_groups"][0]["params"]
                assert_gradients_equal(_moments(ours), _moments(expected))
    engine.close()


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(quick="zero3", thorough=["zero1", "tp", "pp"])
def test_one_rank_reads_and_all_load_what_one_process_would(ranks, name):
    size, layout = LAYOUTS[name]
    ranks.run(size, _as_in_one_process, layout)


@pytest.mark.slow
def test_a_shard_that_is_padded_to_the_full_shape_is_still_a_shard(ranks):
    """Each rank has 4 of an expert's 8 features, and pads them to 8."""
    ranks.run(2, _as_in_one_process, Layout(tp=2), "qwen3_moe")


def _in_bf16(layout, folder, **options):
    model, other = _model(layout), _model(layout, seed=1)
    optimizer, other_optimizer = _adamw(model), _adamw(other)
    engine = gradloom.parallelize(model, layout, dtype=torch.bfloat16, timeout=60, **options)
    resumed = gradloom.parallelize(other, layout, dtype=torch.bfloat16, timeout=60, **options)
    _step(model, optimizer, 0, engine)
    masters = engine.full_state_dict()
    if engine.rank == 0:
        model.save_pretrained(folder)
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    assert all(not torch.equal(value, value.bfloat16().float()) for value in masters.values())
    torch.testing.assert_close(dict(saved), masters, rtol=0, atol=0)
    other.load_state_dict(saved)
    other_optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    _step(model, optimizer, 1, engine)
    _step(other, other_optimizer, 1, resumed)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    engine.close()
    resumed.close()


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.tiers(quick="zero1", thorough=["zero3"])
def test_under_bf16_the_masters_are_saved_and_resume_bit_for_bit(ranks, name, tmp_path):
    size, layout = LAYOUTS[name]
    ranks.run(size, _in_bf16, layout, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["zero3", "tp"])
def test_shards_are_read_from_gpus(gpu_ranks, name, tmp_path):
    gpu_ranks.run(2, _in_bf16, LAYOUTS[name][1], tmp_path)


def _muon(model):
    return torch.optim.Muon([param for name, param in model.named_parameters() if "proj" in name], lr=0.05)


def _other_updates(make, options):
    models = tiny(), tiny()
    optimizers = list(map(make, models))
    engines = [
        gradloom.parallelize(model, Layout(zero=zero), **options) for model, zero in zip(models, (3, 1), strict=True)
    ]
    _step(models[0], optimizers[0], 0, engines[0])
    models[1].load_state_dict(models[0].state_dict())
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    for model, optimizer, engine in zip(models, optimizers, engines, strict=True):
        _step(model, optimizer, 1, engine)
    assert_gradients_equal(*(model.state_dict() for model in models))
    assert_gradients_equal(*(_moments(optimizer.state_dict()) for optimizer in optimizers))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [(_muon, {}), (_adamw, {"offload_optimizer": True}), (_adamw, {"fp8": True, "fp8_include": "*_proj"})],
    ids=["muon", "offload", "fp8"],
)
def test_another_layout_goes_on_from_the_state_dicts(ranks, make, options):
    ranks.run(2, _other_updates, make, options)


class _Counting(torch.nn.Module):
    """Has a buffer that forward changes, one that it makes and resizes, an expanded one, and extra state."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("history", None)
        self.register_buffer("ones", torch.ones(()).expand(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(), 0.5)
        self.history = self.mean.repeat(self.calls)
        return self.inner(x)

    def get_extra_state(self):
        return {"calls": self.calls, "twice": 2 * self.mean}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def _with_state(layout):
    model = _model(layout)
    for layer in model.model.layers:
        layer.mlp = _Counting(layer.mlp)
    return model


def _buffers_and_extra_state(layout):
    plain, model = _with_state(layout), _with_state(layout)
    plain_optimizer, optimizer = _adamw(plain), _adamw(model)
    engine = gradloom.parallelize(model, layout, timeout=60)

    def compare():
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5, check_device=False)

    for reader in (0, engine.world_size - 1):
        _step(plain, plain_optimizer, reader)
        _step(model, optimizer, reader, engine)
        if engine.rank == reader:
            compare()
        engine.evaluate(gradloom.causal_lm_loss, [text(7)])
        plain(**text(7))
        for layer in (*model.model.layers, *plain.model.layers):
            layer.mlp.mean.data.add_(1)
        if engine.rank == reader:
            compare()
    engine.close()


@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(zero=3), Layout(pp=2, zero=3)], ids=str)
@pytest.mark.tiers(quick=1, thorough=0)
def test_any_rank_reads_the_buffers_and_extra_state_of_all_stages(ranks, layout):
    ranks.run(4 if layout.pp > 1 and layout.zero == 3 else 2, _buffers_and_extra_state, layout)


@pytest.mark.gpu
def test_buffers_and_extra_state_are_read_from_stages_on_gpus(gpu_ranks):
    gpu_ranks.run(2, _buffers_and_extra_state, Layout(pp=2))


def _with_state_that_cannot_travel():
    model = _with_state(Layout())
    model.model.layers[1].mlp.get_extra_state = lambda: lambda: None
    engine = gradloom.parallelize(model, Layout(pp=2), timeout=60)
    _step(model, _adamw(model), 0, engine)
    with pytest.raises(GradloomError, match=r"layers\.1\.mlp\._extra_state must be copied"):
        model.state_dict()


@pytest.mark.slow
def test_extra_state_that_cannot_be_sent_stops_saving_but_not_training(ranks):
    ranks.run(2, _with_state_that_cannot_travel)


def _on_several_machines():
    with patch("gradloom.comm.peer_server.machine_identity", lambda: str(dist.get_rank())):
        engine = gradloom.parallelize(tiny(), Layout(zero=3), timeout=60)
    assert engine._sharder.server._server.address[0] == "127.0.0.1", "gloo's interface is loopback in the tests"
    assert_gradients_equal(engine.model.state_dict(), tiny().state_dict())
    engine.close()


@pytest.mark.thorough
def test_ranks_of_several_machines_listen_on_gloos_interface(ranks):
    ranks.run(3, _on_several_machines)


def _quantised():
    import peft

    def build():
        model = peft.get_peft_model(tiny(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        return model, gradloom.parallelize(model, Layout(zero=3), quantize="nf4")

    model, engine = build()
    state = model.state_dict()
    torch.testing.assert_close(dict(state), engine.full_state_dict(), rtol=0, atol=0)
    merged = peft.get_peft_model(tiny(), model.peft_config["default"])
    merged.load_state_dict(state)
    streamed = dict(engine.iter_export(torch.float32))
    torch.testing.assert_close(streamed, dict(merged.merge_and_unload().state_dict()))
    changed = {name: value + 1 if "lora_" in name else value for name, value in state.items()}
    model.load_state_dict(changed)
    torch.testing.assert_close(engine.full_state_dict(), changed, rtol=0, atol=0)
    with pytest.raises(GradloomError, match="is quantised"):
        model.load_state_dict({name: value + 1 for name, value in state.items()})


@pytest.mark.slow
def test_quantised_weights_are_decoded_and_keep_their_values(ranks):
    ranks.run(2, _quantised)


def _with_a_sharded_table(folder):
    plain, model = build("qwen4_moe").float(), build("qwen4_moe").float()
    tables = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)][1:]
    gradloom.annotate(model, tables=tables)
    engine = gradloom.parallelize(model, Layout(zero=3), dtype=torch.bfloat16, timeout=60)
    assert tables and all(engine.spec(model.get_submodule(name).weight).is_model_parallel for name in tables)
    with torch.no_grad():
        for param in plain.parameters():
            param.add_(0.01)
    model.load_state_dict(plain.state_dict())
    if engine.rank == 0:
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        plain.save_pretrained(folder)
    streamed = dict(engine.iter_export(torch.float32))
    if engine.rank == 0:
        torch.testing.assert_close(streamed, load_file(folder / "model.safetensors"), rtol=0, atol=0)
    engine.close()


@pytest.mark.slow
def test_a_sharded_table_is_loaded_read_and_streamed_in_full(ranks, tmp_path):
    skip_if_missing("qwen4_moe")
    ranks.run(2, _with_a_sharded_table, tmp_path)


def _adapter(folder):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        return peft.get_peft_model(tiny(), config)

    engine = gradloom.parallelize(build(), Layout(zero=3), dtype=torch.bfloat16)
    if engine.rank == 0:
        engine.model.save_pretrained(folder / "ours", save_embedding_layers=True)
        build().save_pretrained(folder / "plain", save_embedding_layers=True)
        ours, plain = (load_file(folder / name / "adapter_model.safetensors") for name in ("ours", "plain"))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    engine.close()


@pytest.mark.thorough
def test_peft_saves_its_adapter_from_one_rank(ranks, tmp_path):
    ranks.run(2, _adapter, tmp_path)


def _late_and_early_peers():
    model, plain = tiny(), tiny()
    optimizer, plain_optimizer = _adamw(model), _adamw(plain)
    engine = gradloom.parallelize(model, Layout(zero=3), timeout=60)
    _step(plain, plain_optimizer, 0)
    engine.forward_backward(own_loss, [text(0)])
    time.sleep(0.2 * engine.rank)
    optimizer.step()
    optimizer.zero_grad()
    if engine.rank == 0:
        assert_gradients_equal(model.state_dict(), plain.state_dict())
    engine.forward_backward(own_loss, [text(1)])
    if engine.rank == 1:
        optimizer.step()
    dist.barrier()
    if engine.rank == 0:
        with pytest.raises(RankError, match="already changed its weights"):
            model.state_dict()
        optimizer.step()
        assert model.state_dict()
    engine.close()


@pytest.mark.thorough
def test_a_read_waits_for_a_late_rank_and_never_mixes_two_steps(ranks):
    ranks.run(2, _late_and_early_peers)


def _reading_before_the_update():
    model, plain = tiny(), tiny()
    optimizer = _adamw(model)
    engine = gradloom.parallelize(model, Layout(zero=3), timeout=60)
    for number in range(2):  # No rank can update between two backwards, so the first read is in order.
        model(**text(number), labels=text(number)["input_ids"]).loss.backward()
        if number == 0:
            assert_gradients_equal(model.state_dict(), plain.state_dict())
    optimizer.step()
    optimizer.zero_grad()
    engine.forward_backward(own_loss, [text()])
    model.state_dict()
    dist.barrier()
    with pytest.raises(GradloomError, match=r"between backward and optimizer\.step"):
        optimizer.step()
    engine.close()


@pytest.mark.slow
def test_a_read_just_before_the_update_is_an_error_even_if_it_comes_in_time(ranks):
    ranks.run(2, _reading_before_the_update)


def _sharded(model):
    """A weight of which rank 0 holds a part, or under pp nothing."""
    mlp = model.model.layers[1].mlp
    return mlp.experts.down_proj if hasattr(mlp, "experts") else mlp.down_proj.weight


def _assign(param):
    param.data = param.data * 2


_EDITS = {
    "in place": lambda model: _sharded(model).mul_(2),
    "data": lambda model: _sharded(model).data.mul_(2),
    "a view of data": lambda model: _sharded(model).data.view(-1)[3:].mul_(2),
    "data of a view": lambda model: _sharded(model)[:].data.mul_(2),
    "no value here": lambda model: _sharded(model).data.clamp_(-100, 100),
    "assigned": lambda model: _assign(_sharded(model)),
    "all": lambda model: [param.detach().data.neg_() for param in model.parameters()],
}


def _editing_in_place(layout, dtype):
    model, plain = _model(layout), _model(layout)
    optimizer = _adamw(model)
    engine = gradloom.parallelize(model, layout, dtype=dtype, timeout=60)
    for name, edit in _EDITS.items():
        if layout.gathers_weights and name == "assigned":  # That is refused at once.
            continue
        for follows_block in (False, True):
            engine.forward_backward(gradloom.causal_lm_loss, [text()])
            engine.step(optimizer)
            optimizer.zero_grad()
            before = engine.full_state_dict()
            if follows_block:
                with engine.gathered(), torch.no_grad():
                    time.sleep(0.02 * engine.rank)
                    edit(model)
            if engine.rank == 0:  # The other ranks are late.
                assert all(param.data.shape == param.shape for param in model.parameters())
                state = copy.deepcopy(model.state_dict())
                plain.load_state_dict(before)
                with torch.no_grad():
                    if follows_block and dtype == torch.float32 and name != "a view of data":
                        edit(plain)
                        torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
                    kept = [param.clone() for param in model.parameters()]
                    edit(model)
                    with pytest.raises(GradloomError, match=r"changed in place.*engine\.gathered"):
                        model.state_dict()
                    for param, values in zip(model.parameters(), kept, strict=True):
                        param.copy_(values)
            dist.barrier()
            model.load_state_dict(before)
    engine.close()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("tp", torch.float32),
        ("pp", torch.float32),
        ("ep", torch.bfloat16),
        ("ep", torch.float32),
        ("pp", torch.bfloat16),
        ("tp x zero1", torch.bfloat16),
        ("tp x zero3", torch.float32),
    ],
    ids=str,
)
@pytest.mark.tiers(thorough=["tp-torch.float32", "pp-torch.float32"])
def test_a_state_dict_never_has_an_edit_in_only_some_ranks_parts(ranks, name, dtype):
    size, layout = (LAYOUTS | {"tp x zero1": (4, Layout(zero=1, tp=2))})[name]
    ranks.run(size, _editing_in_place, layout, dtype)


@pytest.mark.gpu
def test_edits_are_found_on_gpus(gpu_ranks):
    gpu_ranks.run(2, _editing_in_place, Layout(tp=2), torch.float32)


def _compiling_a_read_of_data():
    model = tiny()
    gradloom.parallelize(model, Layout(tp=2), timeout=60)
    layer = model.model.layers[0].mlp.up_proj
    doubled = torch.compile(lambda module: 2 * module.weight.data, backend="eager", fullgraph=True)(layer)
    assert torch.equal(doubled, 2 * layer.weight)
    with torch.inference_mode():
        assert layer.weight.data.data_ptr() == layer.weight.data_ptr()


@pytest.mark.slow
def test_watched_data_is_still_a_plain_alias(ranks):
    ranks.run(2, _compiling_a_read_of_data)


def _two_engines_watch_data():
    with patch.object(edits, "_open_watches", set()):  # Earlier tests' engines may still be alive in this process.
        first, second = (gradloom.parallelize(tiny(), Layout(tp=2), timeout=60) for _ in range(2))
        first.close()
        _sharded(second.model).data.clamp_(-100, 100)
        with pytest.raises(GradloomError, match="changed in place"):
            second.model.state_dict()
        second.close()
        assert "data" not in vars(torch.nn.Parameter)


@pytest.mark.thorough
def test_the_last_engine_to_close_gives_parameters_their_own_data_back(ranks):
    ranks.run(2, _two_engines_watch_data)


def _another_rank_is_ahead(layout, in_block):
    model = _model(layout)
    engine = gradloom.parallelize(model, layout, timeout=60)

    def read():
        dist.barrier()
        with pytest.raises(RankError, match="changed in place"):
            model.state_dict()

    with engine.gathered() if in_block else nullcontext():
        if engine.rank == 0:
            read()
        _sharded(model).data.mul_(2)
    if engine.rank == 1:
        dist.barrier()
    engine.close()


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("name", ["tp", "pp"])
@pytest.mark.tiers(thorough=1)
def test_nor_one_that_the_reader_has_yet_to_make(ranks, name, in_block):
    ranks.run(2, _another_rank_is_ahead, LAYOUTS[name][1], in_block)


def _without_the_key():
    model = tiny()
    engine = gradloom.parallelize(model, Layout(zero=3), timeout=60)
    address = engine._sharder.server._server.address
    assert address[0] == "127.0.0.1"
    with socket.create_connection(address, timeout=10) as connection:
        connection.sendall(bytes(64))
        assert len(connection.makefile("rb").read()) == 32, "only the server's nonce may come back"
    assert_gradients_equal(model.state_dict(), tiny().state_dict())
    engine.close()


def test_a_rank_answers_only_on_loopback_and_to_the_jobs_key(ranks):
    ranks.run(2, _without_the_key)


def _ema():
    model, plain = tiny(), tiny()
    engine = gradloom.parallelize(model, Layout(zero=3), timeout=60)
    if engine.rank == 1:
        kept = [param.detach().cpu().clone() for param in model.parameters()]
        for param in model.parameters():
            param.data.mul_(2)
        assert_gradients_equal(model.state_dict(), {name: 2 * value for name, value in plain.state_dict().items()})
        with torch.no_grad():
            torch._foreach_copy_(list(model.parameters()), kept)
    assert_gradients_equal(engine.full_state_dict(), plain.state_dict())
    model.lm_head.weight.data[0].zero_()
    with pytest.raises(GradloomError, match=r"lm_head.weight is sharded.*engine\.gathered"):
        model(**text())


def test_one_rank_may_swap_sharded_weights_for_its_own_saving_but_not_for_training(ranks):
    ranks.run(2, _ema)


def _wrapped():
    model, plain = tiny(), tiny()
    engine = gradloom.parallelize(model, Layout(zero=3), timeout=60)
    wrapped = DistributedDataParallel(model)
    for number in range(2):
        wrapped.require_backward_grad_sync = number == 1
        batch = text(2 * engine.rank + number)
        (wrapped(**batch, labels=batch["input_ids"]).loss / 2).backward()
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, list(map(text, range(4))))[1])
    assert list(wrapped.state_dict()) == [f"module.{name}" for name in plain.state_dict()]
    assert type(DistributedDataParallel(plain)) is DistributedDataParallel
    with pytest.raises(GradloomError, match="whole model"):
        DistributedDataParallel(torch.nn.Sequential(model, torch.nn.Linear(1, 1)))


def test_ddp_leaves_a_model_with_an_engine_to_it(ranks):
    ranks.run(2, _wrapped)
