"""What a model with packed weights keeps, and what users may do with it."""

import copy

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import gradloom
from gradloom.core.errors import GradloomError, UsageError
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.checkpoint.architectures import tiny_model
from tests.quantization.common import batches, expected_gradients, gradients, lora_engine, plain_lora
from tests.quantization.sources import load, store
from tests.tiny import loss_by_document, own_loss, packed

IDS = batches()[0]["input_ids"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return store(tmp_path_factory.mktemp("llama"), "llama", "on-load")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_no_decoded_weight_and_no_full_update_is_saved_for_backward(tmp_path, kind, compiled):
    source, _ = store(tmp_path, kind, "on-load")
    engine = lora_engine(source, quantize="nf4", compile=compiled)
    entries = [entry for entry in engine.entries if entry.spec.packing]
    assert {entry.param.dtype for entry in entries} == {torch.uint8}
    assert len(entries) == {"llama": 14, "qwen3_moe": 12}[kind]
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        engine.model(IDS[:1, :3], use_cache=False)
    assert any(tensor.dtype == torch.uint8 for tensor in saved)
    shapes = {tuple(sorted(entry.spec.packing.shape)) for entry in entries}
    assert not [t.shape for t in saved if t.is_floating_point() and tuple(sorted(t.shape)) in shapes]


def test_a_packed_weight_reads_as_its_values_and_refuses_changes(llama, tmp_path):
    source, decoded = llama
    engine = lora_engine(source, quantize="nf4")
    expected = load(decoded).model.layers[0].mlp.up_proj.weight
    weight = engine.model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    assert (weight.shape, weight.dtype) == (expected.shape, torch.float32) and torch.equal(weight + 0, expected)
    name = "base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"
    assert torch.equal(engine.model.state_dict()[name], expected) and torch.equal(
        engine.full_state_dict()[name], expected
    )
    for change in (lambda: weight.mul_(2), lambda: weight.data.copy_(expected), engine.model.merge_adapter):
        with pytest.raises(GradloomError, match="stays quantised"):
            change()
    with pytest.raises(GradloomError, match="stays quantised"):
        engine.model.get_base_model().save_pretrained(tmp_path / "base")
    engine.model.save_pretrained(tmp_path / "adapter")


def test_a_model_runs_after_its_engine_has_closed_and_takes_another(llama):
    source, decoded = llama
    engine = lora_engine(source, quantize="nf4")
    engine.close()
    (expected,) = expected_gradients(decoded)
    assert_gradients_equal(plain_gradients(copy.deepcopy(engine.model), own_loss, batches())[1], expected)
    second = gradloom.parallelize(engine.model, device="cpu")
    assert_gradients_equal(gradients(second), expected)
    assert second.memory()["weights"] == engine.memory()["weights"]


def test_what_quantize_cannot_do_is_refused(llama):
    with pytest.raises(UsageError, match=r"no linear layer or expert .* is frozen"):
        gradloom.parallelize(load(llama[0]), quantize="nf4", device="cpu")
    with pytest.raises(UsageError, match="does not work with quantize"):
        lora_engine(llama[0], quantize="nf4", fp8=True)
    with pytest.raises(UsageError, match="must be one of None, 'nf4'"):
        lora_engine(llama[0], quantize="int8")


@pytest.mark.thorough
def test_dora_reads_the_decoded_weight(llama):
    import peft

    def with_dora(folder):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, use_dora=True, target_modules=["up_proj"], init_lora_weights=False)
        return peft.get_peft_model(load(folder), config)

    engine = gradloom.parallelize(with_dora(llama[1]), quantize="nf4", device="cpu")
    assert_gradients_equal(gradients(engine), plain_gradients(with_dora(llama[1]), own_loss, batches())[1])


def hybrid_gradients(kind, layout):
    """Packed sequences, for which layers with a state are run document by document."""
    torch.manual_seed(0)
    model = plain_lora(tiny_model(kind).eval())
    plain = copy.deepcopy(model)
    engine = gradloom.parallelize(model, gradloom.Layout(**layout), quantize="nf4", device="cpu")
    plain.load_state_dict(engine.full_state_dict())
    engine.forward_backward(gradloom.causal_lm_loss, [packed()])
    expected = plain_gradients(plain, loss_by_document, [packed()])[1]
    assert_gradients_equal(engine.full_gradients(), expected, rtol=1e-4, floor=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (kind, layout)
        for kind in ("qwen3_next", "nemotron_h", "lfm2", "falcon")
        for layout in ({"tp": 2}, {"cp": 2}, {"pp": 2}, {"zero": 3})
        if (kind, layout) != ("falcon", {"tp": 2})  # It has no plan.
    ],
    ids=str,
)
def test_layers_with_a_state_or_a_forward_of_their_own(ranks, kind, layout):
    ranks.run(2, hybrid_gradients, kind, layout)


def verdict(source, layout, dtype):
    model = plain_lora(load(source))
    options = {"quantize": "nf4", "dtype": dtype, "device": "cpu"}
    return gradloom.verify(model, gradloom.causal_lm_loss, batches(), gradloom.Layout(**layout), **options).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"ep": 2}], ids=str)
@pytest.mark.tiers(thorough=1)
def test_verify_compares_with_the_decoded_weights(ranks, tmp_path, layout, dtype):
    assert all(ranks.run(2, verdict, store(tmp_path, "qwen3_moe", "on-load")[0], layout, dtype))


def gpu_gradients(source, layout, options):
    return gradients(lora_engine(source, layout, device=None, quantize="nf4", **options))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", {"tp": 2}), ("gpt_oss", {"zero": 3}), ("qwen3_moe", {"ep": 2})], ids=str
)
@pytest.mark.tiers(quick=2)
def test_on_gpus(gpu_ranks, tmp_path, kind, layout, dtype):
    """Another engine holds the values that the CPU decodes as plain weights. Plain PyTorch checks those in fp32."""
    source, _ = store(tmp_path, kind, "unquantised")
    base = gradloom.parallelize(load(source).requires_grad_(False), quantize="nf4", device="cpu")
    base.export(tmp_path / "values")
    ours = gpu_ranks.run(2, gpu_gradients, source, layout, {"dtype": dtype})[0]
    if dtype == torch.float32:
        assert_gradients_equal(ours, expected_gradients(tmp_path / "values")[0], rtol=1e-4, floor=1e-6)
    else:
        assert_gradients_equal(
            ours, gpu_ranks.run(2, unpacked_gradients, tmp_path / "values", layout)[0], rtol=2e-2, floor=1e-3
        )


def unpacked_gradients(source, layout):
    return gradients(lora_engine(source, layout, device=None, dtype=torch.bfloat16))


def _stacks_on_gpus(kind):
    torch.manual_seed(0)
    plain = plain_lora(tiny_model(kind)).eval()
    engine = gradloom.parallelize(copy.deepcopy(plain), gradloom.Layout(zero=3), quantize="nf4")
    plain.load_state_dict(engine.full_state_dict())
    assert_gradients_equal(gradients(engine), plain_gradients(plain, own_loss, batches())[1], rtol=1e-4, floor=1e-6)
    engine.close()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["inkling_text", "jetmoe", "dbrx"])
@pytest.mark.tiers(thorough="inkling_text")  # The others index by values, which the null driver lacks.
def test_experts_that_run_their_own_code_on_gpus(gpu_ranks, kind):
    gpu_ranks.run(2, _stacks_on_gpus, kind)
