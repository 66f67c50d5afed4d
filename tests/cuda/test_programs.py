"""Whole programs, from their start to a clean exit. One that leaves the driver with a fault exits with 70."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.options import GPU_SUITES, MODELLED_SUITES
from gradloom.data import byte_tokenizer
from tests.tiny import tiny

TEXT = Path(__file__).parents[2] / "docs"

SCRIPT = """
import gradloom, torch, torch.distributed as dist
from tests.cuda import null
from tests.cuda.models import Run

torch.cuda.set_device(2)
job = null.first_rank_of(8)
job.__enter__()
run = Run(gradloom.Layout(zero=3), cuda_graph=True, timeout=2)
run.steps(4)
"""


def python(*arguments, code=0, timeout=1500):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def test_a_script_that_never_closes_its_graphed_engine_exits():
    python("-c", SCRIPT)


def test_a_fault_that_nobody_reads_fails_the_program():
    planted = "from gradloom.engine.cuda_graph import recorder; recorder._release_graphs_before_groups = lambda: None\n"
    assert "hang" in python("-c", planted + SCRIPT + "job.__exit__(None, None, None)", code=70)


def test_torch_refuses_on_an_older_card_what_that_card_lacks(monkeypatch):
    monkeypatch.setenv("NULL_DRIVER_CAPABILITY", "7.5")
    script = "import torch; x = torch.ones(8, 8, dtype=torch.bfloat16, device='cuda')\n"
    script += "print(torch.cuda.get_device_capability()); torch.mm(x, x, out_dtype=torch.float32)"
    said = python("-c", script, code=1)
    assert "(7, 5)" in said and "8.0" in said


OLD_CARD = """
import torch, gradloom
from tests.cuda import null
from tests.cuda.models import Run, batch

with null.first_rank_of(2), Run(gradloom.Layout(zero=3)) as run:
    run.steps(1)
    run.batches = [batch(position_ids=torch.arange(64).repeat(2, 1) % 20)]
    run.steps(1)
"""


def test_bf16_trains_on_a_card_whose_gemms_cannot_write_fp32(monkeypatch):
    monkeypatch.setenv("NULL_DRIVER_CAPABILITY", "7.5")
    python("-c", OLD_CARD)


def test_a_stuck_collective_ends_the_program_with_its_name():
    stuck = "null.library.null_stall(True); run.steps(1); import time; time.sleep(60)"
    assert "waited for" in python("-c", SCRIPT + stuck, code=1)


STUCK_SCRIPT = """
import sys, torch, torch.distributed as dist
from gradloom.comm import start
from tests.cuda import null

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
start.destroy_at_exit(torch.device("cuda", 0))
dist.all_reduce(torch.ones(1, device="cuda"))
null.library.null_stall(True)
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [("start._EXIT_S = 1e4; raise MemoryError", 1), ("start._EXIT_S = 0.5; sys.exit(3)", 3)],
    ids=["raises", "exits"],
)
def test_a_rank_whose_peers_wait_for_it_in_a_collective_can_leave(ending, code):
    python("-c", STUCK_SCRIPT + ending, code=code, timeout=120)


def train(tmp_path, model, *flags):
    data = ["--data", f"{TEXT}/*.md@all", "--cache-dir", tmp_path / "cache", "--eval-fraction", 0.05, "--seq-len", 64]
    common = ["--model", model, *data, "--nproc", 2, "--zero", 3, "--out", tmp_path / "run", "--sample-tokens", 2]
    said = python("-m", "gradloom", "train", *common, *flags)
    assert "Warning" not in said and "No text sample" not in said and "The model is in" in said
    assert list((tmp_path / "run/model").glob("*.safetensors"))
    return said


def test_the_trainer_tunes_saves_exports_and_resumes_with_its_choices(tmp_path):
    tiny(num_hidden_layers=12, vocab_size=260, hidden_size=64, head_dim=16).save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    flags = ["--save-interval", 4, "--save-wgrads-interval", 5]
    first = train(tmp_path, tmp_path / "start", "--steps", 6, *flags)
    second = train(tmp_path, tmp_path / "start", "--steps", 10, *flags)

    def choices(said):
        return [line for line in said.splitlines() if line.startswith("  ") and line.split()[1] in ("on", "off")]

    assert "Tuned in" in first and "Tuned as in the checkpoint" in second
    assert len(choices(first)) == 8 and choices(second) == choices(first) and "failed" not in first
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 10


def test_the_trainer_with_a_graph_of_its_own_choice(tmp_path):
    tiny(num_hidden_layers=12, vocab_size=260, hidden_size=64, head_dim=16).save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    train(tmp_path, tmp_path / "start", "--steps", 6, "--no-tune", "--no-compile", "--cuda-graph", "--kernels")


def test_the_trainer_with_fp8_muon_and_offload(tmp_path):
    tiny(num_hidden_layers=3, vocab_size=260, hidden_size=64, head_dim=16).save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    flags = ["--fp8", "--fp8-include", "*_proj", "--fp8-log-interval", 2, "--optimizer", "muon", "--offload-optimizer"]
    flags += ["--recompute", "offload", "--save-activations-interval", 3]
    train(tmp_path, tmp_path / "start", "--steps", 3, "--no-tune", "--no-compile", *flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--cuda-graph"]], ids=["defaults", "graph"])
def test_the_trainer_on_smollm2(tmp_path, flags):
    assert "Tuned in" in train(tmp_path, "HuggingFaceTB/SmolLM2-135M", "--steps", 6, *flags)


# At a tiny size `1b` and the fake groups repeat `135m` and `fp8`. The test of check-gpu runs `1b-skipping` and the
# tuned rows, the trainer's tests run its command, and `calibration` has a test of its own.
DISTINCT_SUITES = ["135m", "1b-packed", "attention", "fp8", "curve"]
DISTINCT_ROWS = ["FSDP2", "FSDP2 + compile", "FSDP2*attention", "autocast*", "gradloom + compile", "1b: *"]
DISTINCT_ROWS += ["*heads of*", "left-padded", "under cp"]


@pytest.mark.parametrize(
    ("suites", "rows"),
    [
        pytest.param(DISTINCT_SUITES, DISTINCT_ROWS, id="gpu"),
        pytest.param([suite for suite in MODELLED_SUITES if suite != "calibration"], ["*"], id="modelled"),
        pytest.param(GPU_SUITES, ["*"], id="gpu-all", marks=pytest.mark.slow),
    ],
)
def test_the_benchmarks_run_through(tmp_path, suites, rows):
    python("-m", "benchmarks", *suites, "--tiny", "--steps", 1, "--json", tmp_path / "out.json", "--only", *rows)
    reports = json.loads((tmp_path / "out.json").read_text())["suites"]
    assert all(len(reports[suite]["rows"]) > 1 for suite in suites)


def test_check_gpu_runs_through_and_reports_each_part(tmp_path, monkeypatch):
    """doctor must fail, since the device reads as zeros. Other tests run all of its checks, and all GPU tests."""
    monkeypatch.setenv("NULL_DRIVER_VALUES", "unchecked")
    # Collecting every file would take longer than these two tests.
    files = "tests/comm/test_redistribute.py tests/attention/test_function.py"
    monkeypatch.setenv("PYTEST_ADDOPTS", f"--assert=plain {files}")
    fewer = ["--doctor", "zero3/bf16", "--tests", "test_on_nccl or test_cudnn_on_a_gpu", "--tiny"]
    said = python("-m", "benchmarks.check_gpu", "--out", tmp_path, "--time-limit", 3000, *fewer, code=1)
    statuses = {name: part["status"] for name, part in json.loads((tmp_path / "summary.json").read_text()).items()}
    assert statuses.pop("doctor") == "failed" and set(statuses.values()) == {"passed"}, said
    assert statuses.keys() >= {"tests-1", "1b", "135m", "1b-skipping", "qlora"} and "computes wrongly" in said
    assert "gradloom, tuned" in json.loads((tmp_path / "1b.json").read_text())["suites"]["1b"]["rows"]


def test_the_overlap_benchmark_runs_through():
    sizes = ["--tokens", 256, "--hidden", 64, "--inner", 128, "--rounds", 1]
    assert "of cuBLAS" in python("-m", "benchmarks.tp_overlap", "--kernel", "--rounds", 1)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    assert "Overlap(), atomic" in python(*torchrun, "-m", "benchmarks.tp_overlap", *sizes)


def test_the_cost_model_gives_the_rates_that_a_real_card_gave():
    assert "modelled / measured: FSDP2 + compile" in python("-m", "benchmarks", "calibration")


def test_a_script_for_transformers_trainer(tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    for steps, axis in ((2, "zero"), (3, "tp")):
        said = python(*torchrun, "-m", "tests.cuda.trainer_script", tmp_path, steps, axis)
        assert f"{steps} steps in torch.bfloat16 on cuda:1" in said
    assert (tmp_path / "model.safetensors").is_file()
