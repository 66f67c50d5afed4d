"""Saved activations, against a plain model's own hooks, and under each axis."""

import contextlib
import json

import pytest
import torch

import gradloom
from gradloom import Layout, capture, diff, load_gradients
from gradloom.audit.render.show import show
from gradloom.testing import assert_gradients_equal
from tests.expert_parallel.common import build
from tests.tiny import own_loss, packed, padded, text, tiny

from .models import Net, batches, plain_step, save


def test_they_are_what_a_hook_sees(tmp_path):
    model, seen, data = Net(order=(0, 1, 0), reentrant=True), [], batches()
    with model.blocks[0].up.register_forward_hook(lambda _, args, output: seen.append((args[0], output))):
        for batch in data:
            model(batch["ids"])
    with capture(model, tmp_path / "step", activations=True):
        model(data[0]["ids"])  # No backward reaches it.
        plain_step(model, data)
    saved = load_gradients(tmp_path / "step").activations
    for call, suffix in enumerate(["", "#2"]):
        for side, tensors in zip(("input0", "output0"), zip(*seen[call::2], strict=True), strict=True):
            torch.testing.assert_close(saved[f"blocks.0.up/forward_{side}{suffix}"], torch.cat(tensors))
    names = list(saved)
    assert names[:2] == ["embed/forward_output0", "blocks.0/forward_input0"] and names[-1] == "head/forward_output0"
    assert not any("#3" in name for name in names)


def test_a_dump_without_them_has_the_same_format(tmp_path):
    for name, activations in (("1", False), ("2", True)):
        path = save(tmp_path / name, activations=activations)
        assert json.loads((path / "manifest.json").read_text())["version"] == 2
    report = diff(tmp_path / "1", tmp_path / "2")
    assert report.verdict == "equal" and "no activations were saved" in str(report)


def test_statistics_alone_and_show_find_where_forward_overflows(tmp_path):
    model = Net()
    model.blocks[1].up.bias.data[0] = torch.inf
    options = {"activations": True, "wgrads": False, "dgrads": False, "statistics_only": True}
    sound, broken = save(tmp_path / "a", activations=True), save(tmp_path / "b", model, **options)
    assert show(broken).first_nonfinite == diff(sound, broken).first.name == "blocks.1.up/forward_output0"


class Masking(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).masked_fill(torch.arange(4) == 0, self.fill)


@pytest.mark.parametrize("fill", [-1e9, -torch.inf, torch.nan])
def test_a_mask_hides_no_fault_and_raises_no_alarm(tmp_path, fill):
    script = getattr(torch.jit, "script", lambda module: module)  # Gone in torch 2.16.
    for seed in range(2):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), script(torch.nn.Linear(4, 4)), Masking(4, 4))
        model[2].fill = fill
        with capture(model, tmp_path / str(seed), activations=True, wgrads=False, dgrads=False):
            model(torch.ones(3, 4)).sum().backward()
    assert diff(tmp_path / "0", tmp_path / "1").first.name == "0/forward_output0"
    assert diff(tmp_path / "0", tmp_path / "0").ok == (fill == fill)


def test_no_split_or_padding_changes_them(tmp_path):
    ids, lengths = text(0, 3, 9)["input_ids"], [9, 4, 6]
    whole = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor(lengths)[:, None]).long()}
    rows = [{"input_ids": ids[None, row, :length]} for row, length in enumerate(lengths)]
    for name, data in {"whole": [whole], "rows": rows}.items():
        with capture(model := tiny(), tmp_path / name, activations=True):
            for batch in data:
                gradloom.causal_lm_loss(model, batch)[0].backward()
    report = diff(tmp_path / "whole", tmp_path / "rows")
    assert report.verdict == "equal" and "model.rotary_emb/forward_output1" in report.tensors, report


SP = {"tp": 2, "sequence_parallel": True}
CASES = {
    "zero 3, selective": ("llama", 2, {"zero": 3}, {"recompute": "selective", "merge_gemms": True}),
    "tp, one KV head": ("qwen3", 2, {"tp": 2}, {}),
    "sp, positions": ("gpt2", 2, SP, {"recompute": True}),
    "sp, shared experts": ("qwen2_moe", 2, SP, {}),
    "sp, ep, latent": ("deepseek_v3", 2, SP | {"ep": 2}, {}),
    "cp, ep": ("mixtral", 2, {"cp": 2, "ep": 2}, {"recompute": True}),
    "pp, ep": ("gpt_oss", 4, {"pp": 2, "ep": 2}, {"pp_schedule": "zbv"}),
    "pp, sp, cp": ("llama", 8, SP | {"pp": 2, "cp": 2}, {"pp_schedule": "interleaved"}),
}


def _model(kind):
    changes = {"num_hidden_layers": 4, "tie_word_embeddings": True}
    changes |= {"num_key_value_heads": 1} if kind == "qwen3" else {}
    return build(kind, **changes)


def _data():
    return [text(0), padded(1), packed(2), text(3, 1, 7)]


def _steps(folder, kind, layout, options):
    engine, found = gradloom.parallelize(_model(kind), layout, **options), []
    share = len(_data()) // engine.data_size
    for saving in (capture(engine, folder / "ours", activations=True), contextlib.nullcontext()):
        with saving:
            engine.forward_backward(gradloom.causal_lm_loss, _data()[engine.data_rank * share :][:share])
        found.append(engine.full_gradients())
        engine.zero_grad()
    engine.close()
    assert all(torch.equal(found[0][name], found[1][name]) for name in found[1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.tiers(thorough=["zero 3, selective", "sp, ep, latent", "pp, sp, cp"])
def test_every_axis_saves_the_same_and_changes_nothing(ranks, tmp_path, case):
    kind, size, layout, options = CASES[case]
    ranks.run(size, _steps, tmp_path, kind, Layout(**layout), options)
    with capture(model := _model(kind), tmp_path / "plain", activations=True):
        for batch in _data():
            gradloom.causal_lm_loss(model, batch, chunked=False)[0].backward()
    plain, ours = (load_gradients(tmp_path / name).activations for name in ("plain", "ours"))
    assert_gradients_equal(ours, {name: plain[name] for name in ours})
    assert list(ours) == [name for name in plain if name in ours] or layout.get("ep")  # Shared experts run early.
    needed = [name for name in plain if name.endswith(("routing", "gates")) or name.split("/")[0][-1].isdigit()]
    assert set(needed) <= set(ours) and len(ours) > 0.75 * len(plain)


def test_a_mixtures_routing_is_its_routers(tmp_path):
    model, seen = build(), []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, output: seen.extend(output[1:]))
    with capture(model, tmp_path / "step", activations=True):
        own_loss(model, text())[0].backward()
    saved, (weights, index) = load_gradients(tmp_path / "step").activations, seen
    routing, gates = (saved[f"model.layers.1.mlp.experts/forward_{slot}"] for slot in ("routing", "gates"))
    assert torch.equal(gates.gather(1, index), weights) and torch.equal(routing, (gates != 0).float())
    assert routing.sum() == index.numel()
