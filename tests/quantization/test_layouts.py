"""Adapters on packed weights get plain peft's gradients on the decoded ones, under every layout."""

import pytest
import torch

from gradloom.testing import assert_gradients_equal
from tests.quantization.common import expected_gradients, gradients, lora_engine
from tests.quantization.sources import FORMATS, store

LAYOUTS = {
    "zero3": {"zero": 3},
    "tp": {"tp": 2},
    "ep": {"ep": 2},
    "pp": {"pp": 2},
    "cp": {"cp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "weight_shards": {"weight_shards": 2},
    "zero2": {"zero": 2},
}
SOURCES = [(kind, format) for format in (*FORMATS, "on-load") for kind in ("llama", "qwen3_moe")]
SOURCES += [("gpt_oss", "mxfp4"), ("gpt_oss", "on-load"), ("deepseek_v3", "block-fp8"), ("gpt2", "on-load")]
CASES = [
    pytest.param(kind, format, layout, id=f"{kind}-{format}-{layout}")
    for kind, format in SOURCES
    for layout in list(LAYOUTS)[: None if format in ("on-load", "mxfp4", "block-fp8") else 5]
    if layout != "ep" or kind not in ("llama", "gpt2")
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    cache = {}

    def get(kind, format):
        if (kind, format) not in cache:
            source, decoded = store(tmp_path_factory.mktemp(kind), kind, format)
            cache[kind, format] = source, expected_gradients(decoded, steps=2)
        return cache[kind, format]

    return get


def quantize(format):
    return {"quantize": "nf4"} if format == "on-load" else {}


def train_and_resume(source, checkpoint, layouts, options):
    result = []
    for step, layout in enumerate(layouts):
        engine = lora_engine(source, layout, **options)
        assert sum(entry.spec.packing is not None for entry in engine.entries) >= 4
        optimizer = engine.optimizer(torch.optim.SGD, lr=0.1)
        if step:
            engine.load(checkpoint, optimizer)
        result.append(gradients(engine, step))
        engine.step(optimizer)
        if step + 1 < len(layouts):
            engine.save(checkpoint, optimizer)
        engine.close()
    return result


@pytest.mark.parametrize(("kind", "format", "layout"), CASES)
@pytest.mark.tiers(
    quick=["llama-block-fp8-zero3", "gpt_oss-mxfp4-ep"],
    thorough=["qwen3_moe-int4-tp", "llama-on-load-sp", "qwen3_moe-nvfp4-pp", "llama-nested-nf4-cp"],
)
def test_gradients_equal_plain_peft_also_after_a_resume_under_another_layout(
    ranks, stored, tmp_path, kind, format, layout
):
    source, expected = stored(kind, format)
    layouts = [LAYOUTS[layout], LAYOUTS["tp" if layout == "zero3" else "zero3"]]
    ours = ranks.run(2, train_and_resume, source, tmp_path / "checkpoint", layouts, quantize(format))[0]
    for step in range(2):
        assert_gradients_equal(ours[step], expected[step])


OPTIONS = {
    "recompute": {"recompute": True},
    "selective": {"recompute": "selective"},
    "unfused": {"fuse_wgrad": False},
    "compile": {"compile": True},
    "compile-recompute": {"compile": True, "recompute": True},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layout", ["zero3", "sp", "weight_shards"])
@pytest.mark.parametrize(("kind", "format"), [("llama", "on-load"), ("gpt_oss", "mxfp4")])
@pytest.mark.tiers(thorough=["gpt_oss-mxfp4-zero3-selective"], slow=12)
def test_options_change_no_gradient(ranks, stored, tmp_path, kind, format, layout, options):
    source, expected = stored(kind, format)
    (ours,) = ranks.run(2, train_and_resume, source, None, [LAYOUTS[layout]], quantize(format) | OPTIONS[options])[0]
    assert_gradients_equal(ours, expected[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"tp": 2, "zero": 3}, {"tp": 2, "ep": 2}, {"tp": 2, "weight_shards": 2}, {"tp": 4}], ids=str
)
@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "on-load")])
def test_axes_combine(ranks, stored, kind, format, layout):
    source, expected = stored(kind, format)
    (ours,) = ranks.run(4, train_and_resume, source, None, [layout], quantize(format))[0]
    assert_gradients_equal(ours, expected[0])
