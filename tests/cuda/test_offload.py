"""Offload, Muon and FP8 on the null driver: memory, order and waits."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import gradloom
from gradloom import Layout, UsageError
from gradloom.engine import tiles
from gradloom.hf.lora import add_lora
from tests.cuda import null
from tests.cuda.models import Run, deep
from tests.cuda.neighbours import simulated_neighbours
from tests.cuda.null import peers_hold_the_rest
from tests.cuda.races import checking_races
from tests.cuda.routing import even_routing
from tests.cuda.steady import FP8, check_steady_steps


class MuonRun(Run):
    def __init__(self, layout, **options):
        super().__init__(layout, **options)
        groups, rest = gradloom.matrix_groups(self.engine.model)
        self.optimizers = (
            self.engine.optimizer(torch.optim.AdamW, rest),
            self.engine.optimizer(torch.optim.Muon, groups),
        )

    def steps(self, count=1):
        for _ in range(count):
            self.engine.forward_backward(self.loss_fn, self.batches)
            self.engine.clip_grad_norm_(1.0)
            self.engine.step(*self.optimizers)
            self.engine.zero_grad()


@pytest.fixture(autouse=True)
def _small_windows():
    with (
        patch("gradloom.optim.offload.WINDOW_ELEMENTS", 1 << 18),
        patch("gradloom.optim.matrices.owners.ROUND_ELEMENTS", 1 << 18),
    ):
        yield


@pytest.mark.parametrize(("share", "expected"), [(False, 18), (0.5, 12), (True, 6)])
def test_lasting_bytes_a_parameter(share, expected):
    before = torch.cuda.memory_allocated()
    with Run(Layout(), deep(hidden_size=512), offload_optimizer=share, bucket_mib=1, kernels=True) as run:
        with checking_races():
            run.steps(2)
        count, held = sum(param.numel() for param in run.engine.model.parameters()), run.engine.memory()
        assert sum(held.values()) - held["host"] == pytest.approx(expected * count, rel=0.02)
        torch._C._cuda_clearCublasWorkspaces()
        assert torch.cuda.memory_allocated() - before <= 1.05 * expected * count
        states = (value for state in run.optimizer.state.values() for value in state.values())
        assert all(value.is_pinned() for value in states if value.is_cpu)


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        (Run, Layout(zero=3), {"recompute": "offload"}),
        (Run, Layout(tp=2), {"cuda_graph": True, "dtype": torch.float32}),
        (MuonRun, Layout(), {}),
    ],
)
def test_offload_has_no_race_and_waits_twice_an_optimizer(kind, layout, options):
    with peers_hold_the_rest(), kind(layout, offload_optimizer=True, **options) as run:
        run.steps(3)
        with checking_races():
            run.steps(2)
        with null.counting() as counts:
            run.steps(1)
        assert counts["host sync"] + counts["event sync"] == 2 * (1 + (kind is MuonRun))
        assert counts["pinned allocation"] == 0 and counts["copy out"] > 0
        run.engine.full_state_dict()
        run.engine.check_replicas()


def test_offloaded_inputs_need_no_wait_and_no_memory_for_each_block():
    peaks = {}
    for recompute in (True, "offload"):
        with Run(Layout(), recompute=recompute) as run:
            run.batches = [{"input_ids": torch.arange(64)[:, None].repeat(1, 64).pin_memory()}]
            check_steady_steps(run, replays=False)
            held = []
            run.engine.model.model.norm.register_forward_hook(
                lambda *_, held=held: held.append(torch.cuda.memory_allocated())
            )
            before = torch.cuda.memory_allocated()
            run.steps(1)
            peaks[recompute] = held[0] - before
    # The model keeps the first input, and the last is still on its way.
    assert peaks[True] - peaks["offload"] == 10 * 64 * 64 * 256 * 2


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(), {"quantize": "nf4", "recompute": "offload", "tile_tokens": 48}),
        (Layout(zero=3), {"recompute": True, "recompute_blocks": 5, "compile": True}),
    ],
    ids=["nf4-tiles", "zero3-compiled"],
)
def test_offloaded_weights_are_fetched_twice_with_no_race_and_no_wait(layout, options):
    model = add_lora(deep(), base="", rank=4, alpha=8.0, dropout=0.1, targets=())
    with Run(layout, model, offload_weights=True, **options) as run:
        counts = check_steady_steps(run, replays=False)
        passes = 2 * len(run.batches)
        inputs = 12 * passes if options["recompute"] == "offload" else 0
        units = 12 * (2 if "quantize" in options else 1)  # Packed weights and norms differ in their dtypes.
        assert counts["copy out"] == inputs and units * passes < counts["copy in"] - inputs <= (2 * units + 2) * passes
        assert all(entry.weight.is_pinned() for entry in run.engine.entries if "up_proj.base" in entry.spec.name)
        run.engine.full_state_dict()
        run.engine.check_replicas()


_EXPERTS = {"num_experts": 16, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_TILES = {"recompute": True, "tile_tokens": 24}


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        pytest.param("qwen2_moe", Layout(zero=3), _TILES | {"balance": "global"}, id="tiles-experts"),
        pytest.param("llama", Layout(zero=3, cp=2), _TILES, id="tiles-cp"),
        pytest.param("llama", Layout(pp=4), _TILES | {"pp_schedule": "zbv"}, id="tiles-pp"),
        pytest.param("qwen2_moe", Layout(ep=4, zero=3), _TILES | {"offload_weights": True}, id="offload-ep"),
        pytest.param("llama", Layout(pp=4), {"offload_weights": True, "pp_schedule": "zbv"}, id="offload-pp"),
        pytest.param("llama", Layout(weight_shards=2), {"offload_weights": True}, id="offload-weight-shards"),
    ],
)
def test_tiles_and_offloaded_weights_have_no_race_under_other_axes(kind, layout, options):
    model = deep(kind, num_hidden_layers=2 * max(layout.pp, 2), **_EXPERTS if kind != "llama" else {})
    if "offload_weights" in options:
        for name, param in model.named_parameters():
            param.requires_grad_("self_attn" in name or "embed" in name)
    with (
        null.first_rank_of(8, rank=2 if layout.pp > 1 else 0),
        simulated_neighbours(2, 64) if layout.pp > 1 else nullcontext(),
        even_routing(),
        Run(layout, model, **options) as run,
        patch.object(tiles._TiledCall, "tiles", autospec=True, side_effect=tiles._TiledCall.tiles) as tiled,
    ):
        run.steps(2)
        with checking_races(), null.counting() as counts:
            run.steps(1)
        assert tiled.called == ("tile_tokens" in options)
        assert (run.engine.memory()["host"] > 0) == ("offload_weights" in options)
    assert kind != "llama" or counts["host sync"] + counts["event sync"] == 0


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize(("layout", "options"), [(Layout(tp=2), {}), (Layout(weight_shards=2), {}), (Layout(), FP8)])
def test_where_tiles_can_not_run_a_crowded_block_goes_without(layout, options):
    with (
        patch.object(tiles, "device_memory", lambda _: 1),
        patch.object(tiles._TiledCall, "tiles") as tiled,
        Run(layout, deep(num_hidden_layers=2), recompute=True, **options) as run,
    ):
        run.steps(1)
    assert not tiled.called


def test_tiles_are_captured():
    with Run(Layout(), deep(num_hidden_layers=2), recompute=True, tile_tokens=48, cuda_graph=True) as run:
        check_steady_steps(run, replays=True)


def test_tiles_switch_on_where_a_block_would_crowd_the_gpu():
    def peak(**options):
        with Run(Layout(), deep(intermediate_size=4096, num_hidden_layers=2), recompute=True, **options) as run:
            run.batches = [{"input_ids": torch.arange(64)[:, None].repeat(4, 64).pin_memory()}]
            run.steps(1)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            run.engine.forward_backward(run.loss_fn, run.batches)
            return torch.cuda.max_memory_allocated() - before

    untiled = peak(tile_tokens=0)
    assert peak() == pytest.approx(untiled, rel=0.02)
    with patch("gradloom.engine.tiles.device_memory", lambda _: 2**29):
        assert peak() < 0.6 * untiled  # The loss takes most of that.


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("layout", [Layout(), Layout(zero=3, tp=2)], ids=["zero1", "zero3-tp"])
def test_muon_never_has_the_host_wait(layout):
    with peers_hold_the_rest(), MuonRun(layout, kernels=True) as run:
        assert check_steady_steps(run, replays=False)["gemm"] > 0


def test_fp8_is_refused_where_it_can_not_run():
    with pytest.raises(UsageError, match=r"needs dtype=torch\.bfloat16"):
        gradloom.parallelize(deep(), fp8=True)
    with patch.object(torch.cuda, "get_device_capability", lambda _: (8, 0)), pytest.raises(UsageError, match=r"8\.9"):
        gradloom.parallelize(deep(), fp8=True, dtype=torch.bfloat16)
