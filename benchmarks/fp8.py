"""FP8 beside bf16, and beside FSDP2 with torchao, which joins if it is installed."""

import importlib.util
from functools import partial

from benchmarks.cpu import workload_for
from benchmarks.gpu import PEER, TUNED, place_for, time_rows
from benchmarks.measure import Setup
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import fsdp2, ours

# Ours, and the one of torchao's that runs the same GEMMs in FP8.
RECIPES = {"rowwise": "rowwise_with_gw_hp", "tensorwise": "tensorwise"}


def _setups(size: str, report: Report, options: Options) -> dict[str, Setup]:
    # In a dry run, tuning would only take time.
    tuned = partial(ours, layout={"zero": 3}, tune=not options.tiny, cuda_graph=False)
    chosen = {"fp8_include": "*_proj"} if options.tiny else {}
    setups: dict[str, Setup] = {TUNED: tuned} | {f"{TUNED}, {x}": partial(tuned, fp8=x, **chosen) for x in RECIPES}
    if importlib.util.find_spec("torchao"):
        setups[PEER] = partial(fsdp2, compile=True)
        setups |= {f"{PEER}, torchao {x}": partial(fsdp2, compile=True, fp8=x) for x in RECIPES.values()}
    else:
        report.notes = ["FSDP2 is left out: it needs the package torchao."]
    return options.choose({f"{size}: {name}": setup for name, setup in setups.items()})


def _compare(size: str, report: Report) -> None:
    for recipe, theirs in RECIPES.items():
        own, peer = f"{TUNED}, {recipe}", f"{PEER}, torchao {theirs}"
        for a, b in ((own, TUNED), (own, peer), (peer, PEER)):
            report.compare("tokens/s", f"{size}: {a}", f"{size}: {b}")


def on_a_gpu(options: Options) -> Report:
    report = Report("fp8: zero=3 as rank 0 of a fake group of 8 (no wire time)")
    for size in ("1b",) if options.tiny else ("1b", "8b"):
        time_rows(report, _setups(size, report, options), workload_for(size, options), place_for(options, 8), options)
        _compare(size, report)
    return report


def modelled(options: Options) -> Report:
    from benchmarks.modelled import model_step

    report = Report("fp8-modelled: MODELLED time and real memory, Llama 3 8B, zero=3 as rank 0 of 8")
    for name, setup in _setups("8b", report, options).items():
        report.rows[name] = model_step(setup, workload_for("8b", options), 8)
    _compare("8b", report)
    return report
