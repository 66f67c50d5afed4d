import io
import json
import math
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from gradloom.core.errors import GradloomError, RankError
from gradloom.launch.rendezvous import fresh_prefix
from gradloom.planner.hardware import peak_flops
from gradloom.train import meter
from gradloom.train.config import TrainConfig
from gradloom.train.folder import MetricsFile
from gradloom.train.loop import learning_rate, step_seed
from gradloom.train.report import Display, draw_curves
from tests.train.support import llama


def rates(**changes):
    config = TrainConfig(**{"lr": 1.0, "steps": 10, "warmup_steps": 2, "min_lr_ratio": 0.2} | changes)
    return [learning_rate(config, step) for step in range(1, config.steps + 1)]


def test_schedules():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs, cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8, eta_min=0.2), []
    for _ in range(8):
        optimizer.step()
        theirs.step()
        cosine += theirs.get_last_lr()
    assert rates() == pytest.approx([0.5, 1.0, *cosine])
    assert rates(schedule="constant") == [0.5] + [1.0] * 9
    assert rates(schedule="wsd", decay_fraction=0.4) == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert rates(steps=3, warmup_steps=0) == pytest.approx([1.0, 0.6, 0.2])
    assert rates(steps=1, warmup_steps=0) == [1.0]


def test_no_two_steps_or_data_ranks_share_a_seed():
    # The CPU's generator uses only the low 32 bits.
    seeds = {step_seed(seed, step, rank) % 2**32 for seed in range(4) for step in range(30) for rank in range(12)}
    assert len(seeds) == 4 * 30 * 12


def test_metrics_are_cut_back_to_the_resumed_step(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"step": 4, "lo')
    metrics = MetricsFile(file, 2)
    metrics.write({"step": 3, "loss": math.nan})
    metrics.close()
    assert file.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3, "loss": null}\n'


def test_an_unwritable_metrics_file_is_a_clear_error(tmp_path):
    with pytest.raises(GradloomError, match=r"Can't write .*metrics\.jsonl"):
        MetricsFile(tmp_path / "gone" / "metrics.jsonl", 0)


def test_readings_wait_for_the_device_and_the_host_does_not(monkeypatch):
    marks = []

    class Lagging(meter.Mark):
        def __init__(self, device):
            super().__init__(device)
            self.done = False
            marks.append(self)

        def reached(self):
            return self.done

    cpu, start = torch.device("cpu"), meter.Mark(torch.device("cpu"))
    monkeypatch.setattr(meter, "Mark", Lagging)
    readings = meter.Meter(cpu)
    for step in (1, 2, 3):
        readings.submit({"step": step}, {"loss": torch.tensor(step / 2)}, start, start)
    assert readings.arrived() == []
    marks[0].done = True
    assert [(r["step"], r["loss"]) for r in readings.arrived()] == [(1, 0.5)]
    assert [r["step"] for r in readings.arrived(wait=True)] == [2, 3]


@pytest.mark.parametrize("tied", [True, False])
def test_flops_match_pytorchs_count(tied):
    model = llama(tie_word_embeddings=tied, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 32, dtype=torch.long)).logits.sum().backward()
    count = sum(param.numel() for param in model.parameters())
    config = TrainConfig(seq_len=32)
    job = SimpleNamespace(source=SimpleNamespace(config=model.config), config=config, parameters=count, trainable=count)
    job.data = SimpleNamespace(processor=None)
    # The usual formula also counts the norms' weights, which are 1% of so small a model.
    assert meter.flops_per_token(job) * 32 == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_only_known_gpus_have_a_peak():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"]
    assert [peak_flops(name) for name in names] == [989e12, 756e12, 312e12, None]


@pytest.mark.parametrize("terminal", [True, False])
def test_text_stays_text(tmp_path, monkeypatch, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    display = Display(tmp_path / "log.txt", steps=9, interval=1)
    display.start(0)
    display.say("[/bold] :smile: \x1b]0;title\x07")
    display.step({"step": 1, "loss": 2.5, "grad_norm": 1, "lr": 0.1, "tokens_per_s": 1234, "memory_gib": 1, "mfu": 0.4})
    display.stop()
    assert "[/bold] :smile: \\x1b]0;title\\x07" in screen.getvalue()
    assert "loss 2.5000  grad norm 1  lr 1.00e-01  1,234 tokens/s  1.00 GiB  MFU 40.0%" in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == terminal


def test_curves_of_a_long_run_with_skipped_steps(tmp_path):
    lines = [{"step": step, "loss": 1 / step, "grad_norm": 1.0, "tokens_per_s": 9.0} for step in range(1, 5000)]
    lines[7] |= {"loss": None, "grad_norm": None, "skipped": True}
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    draw_curves(tmp_path / "metrics.jsonl", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_restart_agrees_on_a_prefix_that_no_earlier_attempt_used():
    store, attempts = dist.HashStore(), []

    def join(rank):
        attempts[-1].append(fresh_prefix(store, rank, 3, 60))

    for _ in range(2):
        attempts.append([])
        threads = [threading.Thread(target=join, args=(rank,)) for rank in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [(len(prefixes), len(set(prefixes))) for prefixes in attempts] == [(3, 1), (3, 1)]
    assert attempts[0][0] != attempts[1][0]
    with pytest.raises(RankError, match=r"Ranks \[1, 2\] did not start"):
        fresh_prefix(store, 0, 3, 0.05)
