"""`verify` and `doctor` tell FP8's noise from a fault."""

import json
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout
from gradloom.doctor import gradients, speed
from gradloom.doctor.worker import Rank
from gradloom.fp8 import gemm, weights
from tests.tiny import text, tiny

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, ")


def _verify(layout, recipe="rowwise", dtype=torch.bfloat16, **options):
    model = tiny(num_hidden_layers=3, hidden_size=64, intermediate_size=96, head_dim=16, initializer_range=0.05)
    batches = [text(torch.distributed.get_rank() // layout.tp // layout.pp + 10 * i, 2, 17) for i in range(2)]
    options |= {"fp8": recipe, "fp8_include": "*_proj", "dtype": dtype}
    return gradloom.verify(model, gradloom.causal_lm_loss, batches, layout, **options)


CASES = [
    (Layout(zero=3), "rowwise", {"merge_gemms": True}),
    (Layout(tp=2, sequence_parallel=True), "tensorwise", {"tp_overlap": True}),
]


@pytest.mark.parametrize(("layout", "recipe", "options"), [*CASES, (Layout(pp=2), "rowwise", {"dtype": torch.float32})])
@pytest.mark.thorough
def test_a_sound_run_passes_and_shows_its_distance_from_bf16(ranks, layout, recipe, options):
    report = ranks.run(2, _verify, layout, recipe, **options)[0]
    assert not report.differs, report
    tensors = json.loads(report.to_json())["steps"][0]["tensors"]
    assert sum(tensor["kind"] == "gemm" for tensor in tensors) == 2 * 7 * 3
    assert all(0.01 < tensor["from_bf16"] < 0.5 for tensor in tensors if tensor["kind"] == "wgrad")
    assert "Distance from bf16" in str(report) and "FP8 GEMMs" in str(report) and "fp8 dgrad" in report.to_html()


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "recipe", "options"), CASES)
def test_on_a_gpu(gpu_ranks, layout, recipe, options):
    assert not gpu_ranks.run(2, _verify, layout, recipe, **options)[0].differs


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.tiers(thorough="tensorwise")
def test_with_every_fast_path_on_a_gpu(gpu_ranks, recipe):
    fast = dict.fromkeys(("compile", "kernels", "merge_gemms", "cuda_graph"), True)
    assert not gpu_ranks.run(2, _verify, Layout(zero=3), recipe, **fast)[0].differs


def _planted(fault):
    cast_shards, wgrad = weights.ScaledWeights.cast_shards, gemm._CastWgrad.wgrad

    def only_once(self, scale):
        return self._cast_key is None and cast_shards(self, scale)

    faults = {
        "stale": patch.object(weights.ScaledWeights, "cast_shards", only_once),
        "own scale": patch.object(
            weights.ScaledWeights,
            "cast_shards",
            lambda self, scale: cast_shards(self, scale * 2**self._sharder.mesh.rank),
        ),
        "wgrad": patch.object(
            gemm._CastWgrad, "wgrad", lambda self, out, _, a, b: wgrad(self, out.zero_(), False, a, b) or out.mul_(2)
        ),
    }
    with faults[fault]:
        return _verify(Layout(zero=3), "tensorwise")


@pytest.mark.parametrize(
    ("fault", "step", "kind"), [("stale", 2, "gemm"), ("own scale", 1, "gemm"), ("wgrad", 1, "wgrad")]
)
@pytest.mark.tiers(quick="wgrad-1-wgrad")
def test_a_planted_fault_is_found(ranks, fault, step, kind):
    report = ranks.run(2, _planted, fault)[0]
    assert (report.ok, report.step, report.first.kind) == (False, step, kind)


def _doctor(recipe):
    rank = Rank(index=torch.distributed.get_rank(), size=2, local_index=0, store=("", 0), alone=True)
    steps = gradients.steps(rank, Layout(zero=3), torch.bfloat16, fp8=recipe, fp8_include="*_proj")
    return steps, speed.fp8_gemm(rank, recipe)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.tiers(quick="tensorwise")
def test_the_checks_of_doctor_pass(ranks, recipe):
    for answer in ranks.run(2, _doctor, recipe)[0]:
        assert answer.end == "passed", answer
