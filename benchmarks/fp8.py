"""FP8 beside bf16 and beside FSDP2 with torchao, and the optimizers that need more than a pass over their state."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.cpu import workload_for
from benchmarks.modelled import PEER, TUNED, model_step, tuned
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import fsdp2, ours
from tests.cuda import null

# Ours, and the one of torchao's that runs the same GEMMs in FP8.
RECIPES = {"rowwise": "rowwise_with_gw_hp", "tensorwise": "tensorwise"}


def modelled_fp8(options: Options) -> Report:
    report = Report("fp8: MODELLED time and real memory, Llama 3 8B, zero=3 as rank 0 of 8")
    chosen = {"fp8_include": "*_proj"} if options.tiny else {}
    setups = {PEER: partial(fsdp2, compile=True), TUNED: partial(tuned, layout={"zero": 3})}
    for recipe, theirs in RECIPES.items():
        setups[f"{PEER}, torchao {theirs}"] = partial(fsdp2, compile=True, fp8=theirs)
        setups[f"{TUNED}, {recipe}"] = partial(tuned, layout={"zero": 3}, fp8=recipe, **chosen)
    for name, setup in options.choose(setups).items():
        try:
            report.rows[name] = model_step(setup, workload_for("8b", options), 8)
        except ModuleNotFoundError as error:
            print(f"{name} is left out: {error}.")
    for recipe, theirs in RECIPES.items():
        report.compare("tokens/s", f"{TUNED}, {recipe}", TUNED)
        report.compare("tokens/s", f"{TUNED}, {recipe}", f"{PEER}, torchao {theirs}")
        report.compare("tokens/s", f"{PEER}, torchao {theirs}", PEER)
    return report


def modelled_muon(options: Options) -> Report:
    report = Report("muon: MODELLED time and real memory, Llama 3 8B, half a million tokens a step, rank 0 of 8")
    workload = replace(workload_for("8b", options), count=2 if options.tiny else 8)
    fast = dict.fromkeys(("compile", "kernels", "merge_gemms"), torch.cuda.is_available())
    for zero in (1, 3):
        rows = {f"zero={zero}, {name}": name == "Muon" for name in ("AdamW", "Muon")}
        for name, muon in options.choose(rows).items():
            with null.peers_hold_the_rest():
                report.rows[name] = model_step(partial(ours, layout={"zero": zero}, muon=muon, **fast), workload, 8)
        report.compare("ms/step", *reversed(rows))
    return report
