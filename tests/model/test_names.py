"""Which modules a name pattern chooses."""

import pytest

from gradloom.model.names import matching, select
from tests.tiny import tiny

LAYERS = ["model.layers.0", "model.layers.1"]
PATTERNS = {
    "model.layers.*": LAYERS,
    "model.layers.*.mlp": [f"{layer}.mlp" for layer in LAYERS],
    "*.k_proj": [f"{layer}.self_attn.k_proj" for layer in LAYERS],
    "*head": ["lm_head"],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_units_and_plans_choose_the_same_modules(pattern):
    model = tiny()
    assert list(select(model, [pattern], "units")) == PATTERNS[pattern]
    assert matching(pattern, dict(model.named_modules())) == PATTERNS[pattern]


def test_another_pattern_can_name_an_inner_module():
    chosen = select(tiny(), ["model.layers.?", "*.1.mlp"], "units")
    assert list(chosen) == [*LAYERS, "model.layers.1.mlp"]
