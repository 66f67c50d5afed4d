"""Each tutorial's commands, run by a shell as they are written, with the real models that they name."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the tolerances are for fp32")]

# Slurm, for two nodes that are both this machine and have one CPU rank each. `sbatch` also shrinks the job.
SLURM = {
    "sbatch": """export SLURM_NNODES=2 SLURM_GPUS_ON_NODE=1 SLURM_JOB_ID=1 SLURM_JOB_NODELIST=nodes
        bash "$@" --model examples/pretrain/llama-small.json --seq-len 64 --global-batch-size 4 --steps 10""",
    "scontrol": "echo 127.0.0.1",
    "srun": '"$@" & other=$!; "$@"; code=$?; wait $other && exit $code',
}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "PATH", os.pathsep.join([f"{tmp_path}/bin", str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "localhost", prepend=",")
    return tmp_path


def blocks(page):
    code = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/tutorials" / page).read_text("utf-8"), re.S | re.M)
    return [block for block in code if not block.startswith("pip install")]


def shell(block):
    done = subprocess.run(["bash", "-ec", block], capture_output=True, text=True, timeout=1200)
    print(block, done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(server, port):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail("The server did not start.")


def test_a_tuned_chat_model_is_served(clone):
    port = free_port()
    dry_run, train, export, serve, ask = (block.replace("8000", str(port)) for block in blocks("chat.md"))
    assert re.search(r"⟦[^⟧]+<\|im_end\|>⟧", shell(dry_run))
    shell(train)
    shell(export)
    with subprocess.Popen(serve.split()) as server:
        try:
            wait_for(server, port)
            reply = json.loads(shell(ask))["choices"][0]
        finally:
            server.kill()
    assert reply["message"]["content"] == "The printer is on the second floor, beside the maps."
    assert reply["finish_reason"] == "stop"


def test_a_trl_script_trains_as_the_stock_one(clone):
    for block in blocks("trl.md"):
        shell(block)
    stock, ours, sharded = (
        json.loads((clone / "runs" / name / "trainer_state.json").read_text())["log_history"][:-1]
        for name in ("stock", "dpo", "dpo-sharded")
    )
    assert len(stock) == len(sharded) == 3 and "skipped_token_share" not in stock[0]
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in ours] == pytest.approx([step[key] for step in stock], rel=2e-3)
    assert min(step["skipped_token_share"] for step in ours + sharded) > 0.5
    assert sharded[-1]["loss"] < sharded[0]["loss"]
    AutoModelForCausalLM.from_pretrained(clone / "runs/dpo-sharded")


def test_pretraining_on_two_nodes_equals_the_trial_on_one(clone):
    (clone / "bin").mkdir()
    for name, code in SLURM.items():
        (clone / "bin" / name).write_text(f"#!/bin/bash\n{code}\n")
        (clone / "bin" / name).chmod(0o755)
    job = clone / "examples/pretrain/job.sbatch"
    job.write_text(job.read_text().replace("29500", str(free_port())))

    _, plan, verdict, _, _ = map(shell, blocks("pretrain.md"))
    assert "Best:" in plan and "EQUAL" in verdict
    trial, cluster = (
        [json.loads(line)["loss"] for line in (clone / "runs" / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("small", "pretrain")
    )
    assert len(cluster) == 10 and cluster == pytest.approx(trial, rel=1e-5)
    AutoModelForCausalLM.from_pretrained(clone / "runs/pretrain/model")
