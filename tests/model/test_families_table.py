"""The manual's table of model families is what `inspect` says. Run this module to print it."""

from pathlib import Path

import pytest
import torch
import transformers

import gradloom

_QWEN4_TABLE = {"ple_layer_ids": [2], "eos_token_id": 1}
FAMILIES = {
    "Llama 3": ("llama", {}),
    "Llama 4": ("llama4_text", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3 MoE": ("qwen3_moe", {}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Qwen3.5": ("qwen3_5_text", {}),
    "Qwen3.5 MoE": ("qwen3_5_moe_text", {}),
    "Qwen4 MoE": ("qwen4_moe_text", _QWEN4_TABLE),
    "Gemma 3": ("gemma3_text", {}),
    "Gemma 3n": ("gemma3n_text", {}),
    "Gemma 4": ("gemma4_text", {}),
    "Mistral": ("mistral", {}),
    "gpt-oss": ("gpt_oss", {}),
    "DeepSeek-V3, Kimi K2": ("deepseek_v3", {}),
    "DeepSeek-V3.2": ("deepseek_v32", {}),
    "DeepSeek-V4": ("deepseek_v4", {}),
    "GLM-4.5": ("glm4_moe", {"head_dim": 128}),
    "GLM-5": ("glm_moe_dsa", {}),
    "MiniMax-M2": ("minimax_m2", {}),
    "Nemotron-H": ("nemotron_h", {}),
    "Granite 4": ("granitemoehybrid", {"layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4}),
    "LFM2": ("lfm2", {"layer_types": (["conv"] * 3 + ["full_attention"]) * 8}),
    "LFM3": ("lfm3", {}),
    "Phi-4": ("phi3", {}),
    "OLMo 3": ("olmo3", {}),
}
AXES = ("packing", "skipping", "cp", "tp", "ep", "pp")


def row(family):
    kind, settings = FAMILIES[family]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    report = gradloom.inspect(model)
    cells = {axis: "Yes" if report.refusals[axis] is None else "No" for axis in AXES}
    if not report.info.moe_layers:
        cells["ep"] = "-"
    return f"| {family} | {' | '.join(cells.values())} |"


@pytest.mark.slow
@pytest.mark.skipif("qwen4" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_manual_has_each_familys_verdicts(family):
    assert row(family) in (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8").splitlines()


if __name__ == "__main__":
    print("| Family | Packing | Skipping | `cp` | `tp` | `ep` | `pp` |\n|---|---|---|---|---|---|---|")
    for name in FAMILIES:
        print(row(name), flush=True)
