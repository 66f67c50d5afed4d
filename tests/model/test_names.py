"""A name pattern means the same in every option."""

import pytest

from gradloom.hf.freezing import freeze
from gradloom.model.names import matching, select
from tests.tiny import tiny

LAYERS = ["model.layers.0", "model.layers.1"]
PATTERNS = {
    "model.layers.*": LAYERS,
    "model.layers.?": LAYERS,
    "layers.*": LAYERS,
    "layers.[1-7].mlp": ["model.layers.1.mlp"],
    "*.k_proj": [f"{layer}.self_attn.k_proj" for layer in LAYERS],
    "layers.*.k_proj": [f"{layer}.self_attn.k_proj" for layer in LAYERS],
    "*head": ["lm_head"],
    "norm": ["model.norm"],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_units_plans_and_freezing_choose_the_same_modules(pattern):
    model = tiny()
    expected = PATTERNS[pattern]
    assert list(select(model, [pattern], "units")) == expected
    assert matching(pattern, dict(model.named_modules())) == expected
    inside = [name for module in expected for name, _ in model.get_submodule(module).named_parameters(module)]
    assert freeze(model, [pattern]) == inside


def test_a_full_name_wins_unless_the_pattern_starts_with_a_star():
    names = ["head", "head.bias", "blocks.0.head", "blocks.0.head.bias"]
    assert matching("head", names) == ["head"]
    assert matching("*.bias", names) == ["head.bias", "blocks.0.head.bias"]
    assert matching("0.head", names, anywhere=False) == []
