"""A checkpoint's own MTP head. The oracle is transformers' `MtpModel`, which also reads the export back."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import gradloom
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.context_parallel.common import rows_of
from tests.recurrent.families import _LATENT, _SIZES, build
from tests.skipping.common import start
from tests.tiny import documents, mtp_loss

recent = pytest.mark.skipif("qwen4" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")

WIDTH = _SIZES["hidden_size"]
FACTOR = 0.7
BATCHES = [rows_of([2, 1, 30, 7], [20, 17, 3], seed=seed) for seed in range(2)]
ONE_DEPTH = {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}


def main_model(family):
    if family == "deepseek":
        sizes = {key: value for key, value in (_SIZES | _LATENT).items() if not key.startswith("index")}
        torch.manual_seed(0)
        config = transformers.DeepseekV3Config(**sizes | {"head_dim": 4, "num_mtp_layers": 2})
        return transformers.AutoModelForCausalLM.from_config(config)
    if family == "qwen4_moe":
        return build(family, num_mtp_layers=1).float()
    return build(family, layer_types=["linear_attention", "full_attention"] * 2, **ONE_DEPTH)


def write_checkpoint(family, folder):
    """A model's files, with a head whose block is a changed copy of the last one."""
    main_model(family).save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")

    def part(prefix):
        own = {name.partition(prefix)[2]: value for name, value in stored.items() if prefix in name}
        return {name: value + 0.02 * torch.randn_like(value) for name, value in own.items()}

    def norms(*names, width=WIDTH):
        return {f"{name}.weight": 0.5 + 0.1 * torch.randn(width) for name in names}

    heads = {}
    if family == "deepseek":
        for prefix in ("model.layers.4.", "model.layers.5."):
            heads[prefix] = part("layers.3.") | norms("enorm", "hnorm", "shared_head.norm")
            heads[prefix]["eh_proj.weight"] = 0.1 * torch.randn(WIDTH, 2 * WIDTH)
            heads[prefix]["embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
            heads[prefix]["shared_head.head.weight"] = stored["lm_head.weight"].clone()
    elif family == "qwen4_moe":
        heads["mtp."] = norms("pre_fc_norm_embedding") | norms("pre_fc_norm_hidden", width=2 * WIDTH)
        heads["mtp."] |= {f"fc_{name}.weight": 0.1 * torch.randn(WIDTH, WIDTH) for name in ("embedding", "hidden")}
        heads["mtp.hyper_connection_mixer."] = part("hyper_connection_mixer.")
        heads["mtp.layers.0."] = part("layers.3.")
    else:
        heads["mtp."] = norms("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        heads["mtp."]["fc.weight"] = 0.1 * torch.randn(WIDTH, 2 * WIDTH)
        heads["mtp.layers.0."] = part("layers.3.")
    stored |= {prefix + name: value for prefix, head in heads.items() for name, value in head.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return stored


def load(folder):
    """In fp64, since Qwen4 magnifies rounding."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager"
    )


def stock_pair(folder):
    model = load(folder)
    # transformers expects DeepSeek's head after 61 blocks.
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.4\.", r"model\.layers\.5\."]
    return model, transformers.modeling_layers.MtpModel.from_pretrained(model)


def stock_step(folder):
    model, head = stock_pair(folder)
    untied = {"tie_last_hidden_states": False} if hasattr(model.model, "hyper_connection_mixer") else {}
    total = count = 0
    for ids, _ in (document for batch in BATCHES for document in documents(batch)):
        output = model(ids[None], use_cache=False, output_hidden_states=True, **untied)
        total += F.cross_entropy(output.logits[0, :-1], ids[1:], reduction="sum")
        count += len(ids) - 1
        state = output.hidden_states[-1]
        for k in range(1, min(len(head.layers) + 1, len(ids) - 1)):
            positions = torch.arange(k, len(ids))[None]
            state = head.forward_layer(k - 1, state[:, :-1], positions, None, input_ids=ids[None, k:])
            loss = F.cross_entropy(model.lm_head(state)[0, :-1], ids[k + 1 :], reduction="sum")
            total += FACTOR / len(head.layers) * loss
    (total / count).backward()
    return model, head


def step_and_export(folder, out, on_meta=False, **options):
    if on_meta:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").double()
        gradloom.load_mtp(model, loss_scaling_factor=FACTOR, weights=folder)
        options["weights"] = folder
    else:
        model = load(folder).train()
        gradloom.load_mtp(model, loss_scaling_factor=FACTOR)
    engine = start(model, **options)
    optimizer = engine.optimizer(torch.optim.SGD, lr=1.0)
    engine.forward_backward(gradloom.causal_lm_loss, BATCHES[engine.data_rank :: engine.data_size])
    optimizer.step()
    engine.export(out)
    torch.testing.assert_close(dict(engine.iter_export()), load_file(out / "model.safetensors"), rtol=0, atol=0)
    if engine.layout.pp == 1:
        torch.testing.assert_close(dict(model.state_dict()), engine.full_state_dict(), rtol=0, atol=0)
    engine.close()


LAYOUTS = {
    "zero3": {"zero": 3, "recompute": True, "on_meta": True},
    "cp": {"cp": 2},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "pp": {"pp": 2},
    "ep": {"ep": 2},
}


@recent
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["deepseek", "qwen3_5_moe", "qwen4_moe"])
@pytest.mark.tiers(thorough=["deepseek-zero3", "qwen3_5_moe-ep", "qwen4_moe-cp"])
def test_a_step_moves_the_stored_head_as_in_transformers(ranks, tmp_path, family, layout):
    stored = write_checkpoint(family, tmp_path / "source")
    ranks.run(2, step_and_export, tmp_path / "source", tmp_path / "out", **LAYOUTS[layout])
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert {name: value.shape for name, value in exported.items()} == {name: x.shape for name, x in stored.items()}
    for before, after in zip(stock_step(tmp_path / "source"), stock_pair(tmp_path / "out"), strict=True):
        for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
            expected = old if old.grad is None else old - old.grad
            # RoPE is computed in fp32, at positions that transformers shifts. The files are in fp32 too.
            torch.testing.assert_close(new, expected, rtol=0, atol=2e-6, msg=lambda text, name=name: f"{name}: {text}")
    if family == "deepseek":
        assert torch.equal(exported["model.layers.5.embed_tokens.weight"], exported["model.embed_tokens.weight"])
        assert torch.equal(exported["model.layers.4.shared_head.head.weight"], exported["lm_head.weight"])


def _from_the_files(folder, out, options):
    """The head is read straight into the shards. The oracle cuts each document short, on the CPU."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()
    gradloom.load_mtp(plain)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    gradloom.load_mtp(model, loss_scaling_factor=FACTOR, weights=folder)
    engine = start(model, weights=folder, **options)
    engine.forward_backward(gradloom.causal_lm_loss, BATCHES[engine.data_rank :: engine.data_size])
    assert_gradients_equal(
        engine.full_gradients(), plain_gradients(plain, partial(mtp_loss, factor=FACTOR), BATCHES)[1]
    )
    engine.zero_grad()
    engine.export(out)
    torch.testing.assert_close(*(load_file(at / "model.safetensors") for at in (out, folder)), rtol=0, atol=0)
    engine.close()


@pytest.mark.parametrize("pool", ["ranks", pytest.param("gpu_ranks", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["zero3", "ep"])
@pytest.mark.tiers(thorough=["zero3-gpu_ranks"])
def test_the_stored_heads_gradients_on_any_device(request, tmp_path, pool, layout):
    write_checkpoint("deepseek", tmp_path / "source")
    options = {name: value for name, value in LAYOUTS[layout].items() if name != "on_meta"}
    request.getfixturevalue(pool).run(2, _from_the_files, tmp_path / "source", tmp_path / "out", options)


@recent
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("mtp.norm.weight"), "the checkpoint lacks mtp.norm.weight"),
        (lambda stored: stored.update({"mtp.gate.weight": torch.ones(2)}), "it has no use for mtp.gate.weight"),
        (lambda stored: stored.update({"mtp.fc.weight": torch.ones(2)}), r"mtp.fc.weight is stored as \(2,\)"),
        (lambda stored: stored.pop("mtp.pre_fc_norm_hidden.weight"), "has no MTP head"),
    ],
)
@pytest.mark.tiers(thorough=4)
def test_another_head_is_refused(tmp_path, change, message):
    stored = write_checkpoint("qwen3_5", tmp_path)
    change(stored)
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    model = load(tmp_path)
    with pytest.raises(gradloom.UsageError, match=message):
        gradloom.load_mtp(model)
    assert not hasattr(model, "mtp")
