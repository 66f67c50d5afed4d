"""The picture of a run: loss, gradient norm and throughput by step."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.train.folder import read_metrics, writing

_MOST_POINTS = 2000


def draw_curves(metrics: Path, picture: Path) -> None:
    # No pyplot: it would choose a backend for the whole process.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

    series, skipped = _read(metrics)
    figure = Figure(figsize=(13, 3.8), dpi=110, layout="constrained")
    loss, norm, speed = figure.subplots(1, 3, sharex=True)
    _line(loss, series["loss"], label="training", color="#1f77b4")
    if series["eval_loss"]:
        loss.plot(*zip(*series["eval_loss"], strict=True), "o-", markersize=4, label="held-out", color="#ff7f0e")
    depths = sorted(key for key in series if key.startswith("mtp_"))
    for index, key in enumerate(depths):
        _line(loss, series[key], label=f"MTP depth {key.split('_')[1]}", color=f"C{index + 4}")
    if series["eval_loss"] or depths:
        loss.legend(frameon=False)
    _line(norm, series["grad_norm"], color="#2ca02c")
    _line(speed, series["tokens_per_s"], color="#555555")
    if skipped:
        where = norm.get_xaxis_transform()
        norm.plot(skipped, [0.96] * len(skipped), "x", color="#d62728", transform=where, label="skipped step")
        norm.legend(frameon=False)
    norm.set_ylim(bottom=0)
    speed.set_ylim(bottom=0)
    speed.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes, title in ((loss, "Loss"), (norm, "Gradient norm, before clipping"), (speed, "Tokens per second")):
        axes.set_title(title, loc="left")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    aside = picture.with_name(f".{picture.name}.partial")
    with writing(picture):
        figure.savefig(aside, format="png")
        aside.replace(picture)


def _read(metrics: Path) -> tuple[dict[str, list[tuple[int, float]]], list[int]]:
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    skipped = []
    for record, _ in read_metrics(metrics):
        if record.get("initial_eval_loss") is not None:
            series["eval_loss"].append((0, record["initial_eval_loss"]))
        for key, value in record.items():
            if value is not None and (key in ("loss", "eval_loss", "grad_norm", "tokens_per_s") or key[:4] == "mtp_"):
                series[key].append((record["step"], value))
        if record.get("skipped"):
            skipped.append(record["step"])
    return series, skipped


def _line(axes: Any, points: list[tuple[int, float]], *, color: str, label: str | None = None) -> None:
    """A long run is drawn as means, inside a band that keeps its spikes."""
    if not points:
        return
    steps, values = np.array(points, dtype=float).T
    if len(points) > _MOST_POINTS:
        starts = np.linspace(0, len(points), _MOST_POINTS, endpoint=False).astype(int)
        steps, low, high = steps[starts], np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        values = np.add.reduceat(values, starts) / np.diff(starts, append=len(points))
        axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
    axes.plot(steps, values, color=color, label=label, linewidth=1.2, marker="." if len(points) < 30 else None)
