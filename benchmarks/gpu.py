"""The GPU suites: tokens per second and reserved memory, and a loss curve on real text."""

import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch

from benchmarks.cpu import add_timings, workload_for
from benchmarks.measure import Place, Setup, Timing, on_ranks, slowest, time_steps
from benchmarks.options import Options
from benchmarks.report import Report
from benchmarks.setups import fsdp2, megatron_fsdp, ours, single
from benchmarks.workloads import Workload
from gradloom.attention import flash4

OURS, TUNED, COMMAND = "gradloom + compile", "gradloom, tuned", "gradloom train"
EVERYTHING = "gradloom + compile, merged GEMMs, kernels, graph"
PEER, GRAPHED = "FSDP2 + compile", "FSDP2 + compile, graphed by hand"
FLEX, FLASH4 = "FSDP2 + compile, flex attention", "FSDP2 + compile, FlashAttention 4"
_EVERYTHING = {"compile": True, "merge_gemms": True, "kernels": True, "cuda_graph": True}
_OPTIONAL = {"FSDP2 + Liger": "liger_kernel", "Megatron-FSDP + compile": "megatron_fsdp"}
# Steps that the host may queue ahead of the device.
_BURST = 2


def place_for(options: Options, fake: int = 0) -> Place:
    gpu = torch.cuda.is_available()
    return Place(device="cuda" if gpu else "cpu", ranks=1 if fake else options.nproc, fake=fake, compiler=gpu)


def _setups(name: str, place: Place) -> dict[str, Setup]:
    layout = {"zero": 3 if place.fake else 1}
    if name == "1b-packed":
        return _packed_setups(layout, place)
    setups: dict[str, Setup] = {
        PEER: partial(fsdp2, compile=True),
        OURS: partial(ours, layout=layout, compile=True),
        TUNED: partial(ours, layout=layout, tune=True),
        f"{TUNED}, no graph": partial(ours, layout=layout, tune=True, cuda_graph=False),
        EVERYTHING: partial(ours, layout=layout, **_EVERYTHING),
        "Megatron-FSDP + compile": megatron_fsdp,
    }
    if name == "135m":
        setups[GRAPHED] = partial(fsdp2, compile=True, graph=True)
    if not place.fake:
        setups |= {"FSDP2": fsdp2, "FSDP2 + Liger": partial(fsdp2, liger=True)}
    if not place.fake and place.ranks == 1:
        setups |= {"autocast": single, "autocast + compile": partial(single, compile=True)}
        if name == "135m":
            setups["autocast + compile, graphed by hand"] = partial(single, compile=True, graph=True)
            setups["autocast + reduce-overhead"] = partial(single, compile="reduce-overhead")
    return setups


def _packed_setups(layout: dict[str, int], place: Place) -> dict[str, Setup]:
    setups: dict[str, Setup] = {
        TUNED: partial(ours, layout=layout, tune=True),
        OURS: partial(ours, layout=layout, compile=True),
    }
    if place.device == "cuda":
        setups[PEER] = partial(fsdp2, compile=True, attention="varlen")
        setups[FLEX] = partial(fsdp2, compile=True, attention="flex_attention")
    # On a CPU this row runs gradloom's plain attention, and stands in for the peers in a dry run.
    if place.device == "cpu" or flash4.unavailable(torch.device("cuda", 0)) is None:
        setups[FLASH4] = partial(fsdp2, compile=True, attention="fa4")
    return setups


def time_rows(report: Report, setups: dict[str, Setup], workload: Workload, place: Place, options: Options) -> None:
    timings: dict[str, Timing] = {}
    for _ in range(options.rounds):
        for row in (row for row in setups if row not in report.failures):
            print(f"  running {row}", file=sys.stderr)
            try:
                args = workload, {row: setups[row]}, options.warmup, options.steps, _BURST
                found = slowest(on_ranks(place, time_steps, *args))[row]
            except Exception as error:  # One row that runs out of memory must not cost the others.
                report.failures[row] = f"{error!r}\n{error.__cause__ or ''}"
                continue
            print(f"    {workload.tokens * place.ranks / found.median:,.0f} tokens/s", file=sys.stderr)
            timings[row] = replace(found, seconds=found.seconds + (timings[row].seconds if row in timings else []))
    add_timings(report, timings, workload.tokens * place.ranks, real_values=not place.fake)


def throughput(name: str, fake: int, options: Options) -> Report:
    place, workload = place_for(options, fake), workload_for(name, options)
    where = f"rank 0 of a fake group of {fake} (no wire time), zero=3" if fake else f"{place.ranks} rank(s)"
    report = Report(f"{name}: {where}")
    setups = options.choose(_setups(name, place))
    for row, package in _OPTIONAL.items():
        if row in setups and not (place.device == "cuda" and importlib.util.find_spec(package)):
            report.notes.append(f"{row} is left out: it needs a GPU and the package {package}.")
            del setups[row]
    time_rows(report, setups, workload, place, options)
    if not fake and not workload.document and options.choose({COMMAND: None}):
        _through_the_command(report, workload, place, options)
    for column, own, peer in (
        *(("tokens/s", own, PEER) for own in (OURS, TUNED, f"{TUNED}, no graph")),
        ("reserved GiB", TUNED, PEER),
        *(("tokens/s", TUNED, peer) for peer in (GRAPHED, FLEX, FLASH4)),
        ("tokens/s", COMMAND, TUNED),
    ):
        report.compare(column, own, peer)
    return report


def _through_the_command(report: Report, workload: Workload, place: Place, options: Options) -> None:
    """The same model and batch on Python's help text, by the trainer's own count."""
    print(f"  running {COMMAND}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch)
        workload.config().save_pretrained(folder)
        flags = {
            "model": folder / "config.json",
            "out": folder / "run",
            "nproc": place.ranks,
            "steps": options.warmup + 3 * options.steps,
            "seq-len": workload.sequence,
            "micro-batch-size": workload.micro_batch,
            "global-batch-size": workload.micro_batch * workload.count * place.ranks,
            "dtype": "bf16",
            "export-dtype": "bf16",
            "save-interval": 0,
            "sample-tokens": 0,
        }
        words = [str(word) for flag, value in flags.items() for word in (f"--{flag}", value)]
        ran = subprocess.run([sys.executable, "-m", "gradloom", "train", *words], capture_output=True, text=True)
        if ran.returncode:
            report.failures[COMMAND] = ran.stderr[-2000:]
            return
        lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(line["tokens_per_s"] for line in lines if line["step"] > options.warmup)
    report.rows[COMMAND] = {"tokens/s": speed}


def curve(options: Options) -> Report:
    steps, window = (4, 2) if options.tiny else (200, 20)
    report = Report(f"curve: {steps} bf16 steps of 135m's blocks on Python's help text, as means of {window} steps")
    workload = replace(workload_for("135m", options), vocabulary=256, count=1)
    setups = {f"autocast, seed {seed}": partial(single, seed=seed) for seed in range(3)}
    setups[EVERYTHING] = partial(ours, layout={}, **_EVERYTHING)
    curves = {}
    for row, setup in setups.items():
        (losses,) = on_ranks(replace(place_for(options), ranks=1), _losses, workload, setup, steps)
        curves[row] = [statistics.mean(losses[at : at + window]) for at in range(0, steps, window)]
        gaps = [abs(a - b) for a, b in zip(curves[row], curves["autocast, seed 0"], strict=True)]
        report.rows[row] = {"first": curves[row][0], "last": curves[row][-1], "gap to seed 0": statistics.mean(gaps)}
    *seeds, own = (row["gap to seed 0"] for row in report.rows.values())
    if max(seeds):
        report.ratios["gap to seed 0: gradloom with seed 0 / the widest of the other seeds"] = own / max(seeds)
    return report


def _losses(device: torch.device, workload: Workload, setup: Setup, steps: int) -> list[float]:
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    windows, generator = text.unfold(0, workload.sequence, 1), torch.Generator().manual_seed(0)
    trainer = setup(workload, device)
    starts = torch.randint(len(windows), (steps, workload.micro_batch), generator=generator).to(device)
    return [trainer.step([windows[rows]]).item() for rows in starts]
