"""What FP8 and Muon do to the loss: `gradloom train`'s built-in model on its built-in text, on a CPU."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.options import Options
from benchmarks.report import Report

_RATES = {"adamw": (5e-4, 1e-3, 2e-3), "muon": (8e-3, 1.6e-2, 3.2e-2)}
_BEST_RATE = 1e-3  # AdamW's, in `muon-loss`.


def held_out_losses(steps: int, *flags: object) -> dict[int, float]:
    """By step, of a run in one process."""
    with tempfile.TemporaryDirectory() as folder:
        every = ["--steps", steps, "--eval-fraction", 0.05, "--eval-interval", 10, "--nproc", 1, "--device", "cpu"]
        quiet = ["--out", folder, "--save-interval", 0, "--sample-tokens", 0]
        command = [sys.executable, "-m", "gradloom", "train", *map(str, (*every, *quiet, *flags))]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {record["step"]: record["eval_loss"] for record in records if "eval_loss" in record}


def fp8_loss(options: Options) -> Report:
    steps = 2 if options.tiny else 300
    report = Report(f"fp8-loss: the held-out loss after {steps} steps, with all the blocks' linear layers in FP8")
    rows: dict[str, list[object]] = {"bf16": [], "bf16, another seed": ["--seed", 1]}
    rows |= {recipe: ["--fp8", recipe, "--fp8-include", "*_proj"] for recipe in ("rowwise", "tensorwise")}
    for name, flags in options.choose(rows).items():
        report.rows[name] = {"loss": held_out_losses(steps, "--dtype", "bf16", "--lr", _BEST_RATE, *flags)[steps]}
        if name != "bf16":
            report.compare("loss", name, "bf16")
    return report


def muon_loss(options: Options) -> Report:
    steps, count = (2, 1) if options.tiny else (150, None)
    runs = [(name, lr) for name, rates in _RATES.items() for lr in rates[:count]]
    report = Report(f"muon-loss: the held-out loss after {steps} steps, and the steps to AdamW's best")
    curves = {(x, lr): held_out_losses(steps, "--optimizer", x, "--lr", lr) for x, lr in runs}
    goal = min(curves[name, lr][steps] for name, lr in runs if name == "adamw")
    for (name, lr), curve in curves.items():
        reached = [step for step, loss in curve.items() if loss <= goal]
        report.rows[f"{name}, lr {lr:g}"] = {"loss": curve[steps], **({"steps": reached[0]} if reached else {})}
    best = (
        min((row for row in report.rows if x in row), key=lambda r: report.rows[r]["loss"]) for x in ("muon", "adamw")
    )
    muon, adamw = best
    report.compare("loss", muon, adamw)
    report.compare("steps", muon, adamw)
    return report
