import json
import shlex
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest

from gradloom import Layout
from gradloom.cli.flags import parse_config
from gradloom.cli.main import main
from gradloom.core.axes import Grid
from gradloom.core.errors import UsageError
from gradloom.hf.loading import find_config
from gradloom.planner.config import PlanConfig
from gradloom.planner.model import RankModel, meta_model
from gradloom.planner.plan import Planner, _Search, make_plan
from gradloom.planner.state import Traffic
from gradloom.planner.timing import Machine
from gradloom.planner.trace import GemmShape, Trace
from gradloom.train.config import TrainConfig
from tests.planner.real import write_config

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}
LLAMA_405B = LLAMA_8B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}


def run(capsys, *argv):
    code = main(["plan", *map(str, argv)])
    return code, *capsys.readouterr()


def test_the_printed_flags_are_a_fast_layout_that_fits_and_train_takes_them(tmp_path, capsys):
    folder = tmp_path / "my [model]"
    folder.mkdir()
    model = write_config(folder, **LLAMA_8B)
    code, out, _ = run(capsys, "--model", model, "--gpus", 4, "--json")
    plan = json.loads(out)
    fitting = [layout for layout in plan["layouts"] if layout["fits"]]
    assert code == 0 and plan["parameters"] == 8_030_261_248 and 0 < len(fitting) < len(plan["layouts"])
    assert all(layout["fits"] == (sum(layout["memory"].values()) <= 0.9 * 79 * 2**30) for layout in plan["layouts"])
    near = [x for x in fitting if x["step_seconds"] <= 1.1 * min(layout["step_seconds"] for layout in fitting)]
    assert plan["best"] == near[0]["flags"] and plan["active"] == plan["parameters"]
    assert Layout(**near[0]["layout"]) in (Layout(zero=2), Layout(zero=3)) and len(near) > 2
    # PaLM's count: 6 for each weight but the embedding's, and 12 x layers x width x length for attention.
    flops = (6 * (plan["parameters"] - 128256 * 4096) + 12 * 32 * 4096 * 4096) * 2**19
    assert near[0]["mfu"] == pytest.approx(flops / near[0]["step_seconds"] / (4 * 989e12), rel=1e-3)
    for layout in plan["layouts"]:
        config = parse_config(TrainConfig, shlex.split(layout["flags"]), prog="gradloom train")
        assert (config.model, config.nproc, config.layout) == (model, 4, Layout(**layout["layout"]))
        assert (config.micro_batch_size, config.recompute) == (layout["micro_batch_size"], layout["recompute"])
        assert config.global_batch_size % (4 // config.tp * config.micro_batch_size) == 0

    code, out, _ = run(capsys, "--model", model, "--gpus", 4)
    assert code == 0 and out.splitlines()[-1] == f"  gradloom train {plan['best']}"
    assert "Assumptions:" in out and max(map(len, out.splitlines()[1:-1])) <= 120


def test_every_distinct_layout_is_listed_once_and_refused_ones_are_explained(tmp_path):
    plan = make_plan(PlanConfig(model=write_config(tmp_path, num_attention_heads=2), gpus=4, global_batch_size=8))
    expected = [Layout(zero=zero) for zero in range(4)] + [Layout(zero=zero, replicas=2) for zero in (1, 2, 3)]
    expected += [Layout(zero=0, weight_shards=4), *(Layout(zero=zero, weight_shards=2) for zero in (0, 1))]
    for split, (zero, shards) in product((False, True), [(0, 1), (1, 1), (2, 1), (3, 1), (0, 2)]):
        expected.append(Layout(zero=zero, weight_shards=shards, tp=2, sequence_parallel=split))
    assert sorted(map(repr, expected)) == sorted(repr(estimate.layout) for estimate in plan.estimates)
    assert len(plan.left_out) == 1 and plan.left_out[0].startswith("--tp 4: ")


def test_less_memory_is_answered_with_recompute_and_then_with_a_refusal(tmp_path, capsys):
    flags = ["--model", write_config(tmp_path, **LLAMA_8B), "--zero", 3, "--tp", 1, "--replicas", 1]
    flags += ["--seq-len", 16384, "--no-offload-optimizer", "--json", "--gpu-memory-gib"]
    assert json.loads(run(capsys, *flags, 200)[1])["layouts"][0]["recompute"] == "none"
    assert json.loads(run(capsys, *flags, 40)[1])["layouts"][0]["recompute"] == "full"
    code, out, err = run(capsys, *flags, 16)
    assert code == 1 and json.loads(out)["best"] is None and "No layout fits" in err and "It would fit with" in err


def test_one_small_card_takes_each_way_to_fit_only_when_it_needs_it(tmp_path):
    def best(**flags):
        config = PlanConfig(model=write_config(tmp_path, **LLAMA_8B), gpus=1, gpu="rtx4090", lora_rank=16, **flags)
        plan = make_plan(config)
        taken = parse_config(TrainConfig, shlex.split(plan.flags(plan.estimates[0])), prog="gradloom train")
        assert plan.estimates[0].fits and taken.recompute_blocks == plan.estimates[0].recompute_blocks
        return taken

    some = best(quantize="nf4")
    assert (
        some.recompute == "full" and 0 < some.recompute_blocks < 32 and not (some.tile_tokens or some.offload_weights)
    )
    long = best(quantize="nf4", seq_len=1 << 17)
    assert long.recompute == "offload" and long.tile_tokens and not long.offload_weights
    assert best(gpu_memory_gib=12).offload_weights


def test_a_narrow_gemm_is_slower_for_its_flops():
    machine = Machine(PlanConfig(model="m"))

    def rate(*shape):
        return GemmShape(*shape).flops / machine.gemm_seconds(GemmShape(*shape)) / machine.peak

    assert 0.6 < rate(8192, 4096, 14336) < 0.75
    assert rate(32768, 192, 4096, 128) < 0.6 * rate(32768, 1536, 4096, 16) and rate(4096, 4096, 16) < 0.05


@pytest.mark.thorough
def test_skipping_layouts_changes_no_choice(tmp_path, monkeypatch):
    config = PlanConfig(model=write_config(tmp_path, **LLAMA_8B | {"num_hidden_layers": 8}), gpus=16, gpu="l40s")
    everything = make_plan(replace(config, all=True))
    monkeypatch.setattr("gradloom.planner.plan._SMALL_SEARCH", 0)
    some = make_plan(config)
    assert some.skipped and some.estimates[0] == everything.estimates[0]


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_bounds_by_which_layouts_are_skipped_hold(tmp_path, lora_rank):
    moe = {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 8}
    model = write_config(tmp_path, **LLAMA_8B | moe)
    config = PlanConfig(model=model, gpus=16, gpus_per_node=4, seq_len=1024, global_batch_size=32, lora_rank=lora_rank)
    source = find_config(model)
    planner = Planner(config, source, meta_model(source, config))
    search = _Search(planner, config, lambda estimate: True)
    for estimate in planner.plan(replace(config, all=True)).estimates:
        rough = search._estimator(replace(estimate.layout, tp=1, sequence_parallel=False))
        assert rough.least_seconds(estimate.layout) <= estimate.step_seconds, estimate.layout
        assert rough.least_memory(estimate.layout) <= estimate.total_memory, estimate.layout


def test_offload_lets_llama_3_8b_train_on_one_h100(tmp_path, capsys):
    flags = ["--model", write_config(tmp_path, **LLAMA_8B), "--gpus", 1, "--gpu", "h100", "--json"]
    code, out, _ = run(capsys, *flags)
    best, count = json.loads(out)["layouts"][0], 8_030_261_248
    assert code == 0 and "--offload-optimizer" in json.loads(out)["best"]
    assert 12 * count < best["host_memory"] < 16 * count  # Pinned allocations are rounded up.
    assert best["memory"]["masters"] == best["memory"]["moments"] == 0
    assert run(capsys, *flags, "--no-offload-optimizer")[0] == 1


@pytest.mark.thorough
def test_every_axis_is_searched_and_train_takes_the_flags(tmp_path):
    mixture = {"model_type": "mixtral", "num_local_experts": 4, "max_position_embeddings": 8192}
    config = PlanConfig(model=write_config(tmp_path, **mixture), gpus=4, gpus_per_node=2, seq_len=8192)
    plan = make_plan(config)
    layouts = [estimate.layout for estimate in plan.estimates]
    assert any(x.cp == x.ep == x.pp == 2 for x in layouts) and {x.ep for x in layouts} == {1, 2, 4}
    assert max(x.tp * x.cp * x.weight_shards for x in layouts if x.weight_shards > 1) == 2
    assert plan.parameters - plan.active == 5 * 2 * 3 * 64 * 176
    for estimate in plan.estimates:
        taken = parse_config(TrainConfig, shlex.split(plan.flags(estimate)), prog="gradloom train")
        assert (taken.layout, taken.pp_schedule) == (estimate.layout, estimate.pp_schedule)


def test_lora_is_planned_under_tp_with_flags_that_train_takes(tmp_path):
    plan = make_plan(PlanConfig(model=write_config(tmp_path), gpus=2, tp=2, lora_rank=4))
    config = parse_config(TrainConfig, shlex.split(plan.flags(plan.estimates[0])), prog="gradloom train")
    assert (config.tp, config.lora_rank) == (2, 4)


def test_lora_on_a_mixture(tmp_path):
    plan = make_plan(PlanConfig(model=write_config(tmp_path, model_type="mixtral"), gpus=2, lora_rank=4))
    assert plan.estimates[0].recompute == "none" and 0 < plan.trainable < plan.parameters / 2


def test_fp8_is_faster_and_gathers_half(tmp_path, capsys):
    flags = ["--model", write_config(tmp_path, **LLAMA_8B | {"num_hidden_layers": 4, "vocab_size": 64}), "--json"]
    flags += ["--zero", 3, "--tp", 1, "--replicas", 1, "--micro-batch-size", 2, "--recompute", "none"]
    wide, rowwise, tensorwise = (
        json.loads(run(capsys, *flags, *more)[1])["layouts"][0] for more in ([], ["--fp8"], ["--fp8", "tensorwise"])
    )
    assert wide["step_seconds"] > rowwise["step_seconds"] > tensorwise["step_seconds"]
    assert "--fp8 rowwise" in rowwise["flags"] and "--fp8" not in wide["flags"]
    assert rowwise["memory"]["fp8"] == pytest.approx(wide["memory"]["weights"] / 2, rel=0.01)
    assert rowwise["sent_by_axes"]["shard"] < 0.85 * wide["sent_by_axes"]["shard"]


def test_flops_are_the_textbook_count(tmp_path):
    config = PlanConfig(model=write_config(tmp_path))
    model = meta_model(find_config(config.model), config)
    trace = Trace(model, 32)
    in_blocks = sum(param.numel() for param in model.model.layers.parameters() if param.ndim == 2)
    expected = {"forward": 2 * 32 * in_blocks, "attention": 2 * 5 * 64 * 32 * 32, "head": 6 * 32 * 500 * 64}
    expected["fp8"] = 0
    assert RankModel(Trace(model, 32, 8), 1, False).flops["attention"] == expected["attention"] / 4
    for tp in (1, 2):
        flops = RankModel(trace, tp, False).flops
        textbook = {name: count / tp for name, count in (expected | {"weights": expected["forward"]}).items()}
        # Some versions of transformers compute the rotary angles with a matmul, of 512 FLOPs here.
        assert flops == pytest.approx(textbook, abs=512)


@pytest.mark.parametrize(
    ("gpus", "layout", "axes", "network"),
    [
        (8, Layout(), ("shard",), 0),
        (64, Layout(), ("shard",), 100),
        (64, Layout(tp=8), ("tp",), 0),
        (64, Layout(tp=8), ("shard",), 800),
        (64, Layout(tp=2), ("shard",), 200),
        (64, Layout(replicas=8), ("shard",), 0),
        (64, Layout(replicas=8), ("replica",), 800),
    ],
)
def test_which_link_carries_a_collective(gpus, layout, axes, network):
    links = Machine(PlanConfig(model="m", gpus=gpus)).links(Grid(layout, gpus), Traffic(axes, 800, 1, "micro-batch"))
    assert (links.node, links.network) == (800 - network, network)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu rtx", "is not known. Take the nearest of"),
        ("--gpus 0", "--gpus must be above 0"),
        ("--gpus 6 --tp 4", "needs a multiple of 4 ranks"),
        ("--gpus 3 --tp 3", "No layout is valid"),
        ("--gpus 8 --global-batch-size 3", "does not divide among 8 data ranks"),
        ("--seq-len 65", "more than the 64 positions"),
        ("--zero 3 --weight-shards 2", "--weight-shards works with --zero 0 or 1"),
        ("--tp 2 --recompute selective", "use --recompute or --no-compile"),
        ("--fp8 --gpu rtx3090", "newer than an A100"),
        ("--fp8", "found no linear layer"),
        ("--ep 2", "has none that use"),
        ("--pp-schedule zbv", "without --pp"),
        ("--pp 8", "needs 8 repeated blocks"),
        ("--model ./missing.json", "does not exist"),
    ],
)
def test_bad_input(tmp_path, capsys, flags, message):
    write_config(tmp_path)
    code, out, err = run(capsys, "--model", tmp_path, *flags.split())
    assert (code, out) == (2, "") and message in err


def test_a_model_that_needs_data_to_run_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda self, x: x.tolist())
    with pytest.raises(UsageError, match="Can't plan for LlamaForCausalLM"):
        make_plan(PlanConfig(model=write_config(tmp_path)))


def test_the_flags_need_no_torch():
    code = "import sys, gradloom.cli.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_405b_on_16384_gpus(tmp_path):
    plan = make_plan(PlanConfig(model=write_config(tmp_path, **LLAMA_405B), gpus=16384, all=True))
    assert plan.parameters == 405_853_388_800 and plan.estimates[0].fits
    (sharded,) = (estimate for estimate in plan.estimates if estimate.layout == Layout(zero=3))
    state = sum(sharded.memory[kind] for kind in ("weights", "gradients", "masters", "moments"))
    assert state == pytest.approx(18 * plan.parameters / 16384, rel=0.001)


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text", "gpt_oss"])
def test_a_window_bounds_attentions_work(tmp_path, kind):
    layers = {"layer_types": ["sliding_attention"] * 5} if kind != "mistral" else {}
    config = PlanConfig(model=write_config(tmp_path, model_type=kind, sliding_window=8, **layers))
    model = meta_model(find_config(config.model), config)
    assert RankModel(Trace(model, 32), 1, False).flops["attention"] == 4 * 5 * 64 * 8 * (32 - 4)
