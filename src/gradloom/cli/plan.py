"""`gradloom plan`."""

import json
import sys
import textwrap
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import tyro

from gradloom.cli.flags import check_flags, complete
from gradloom.hf.locations import check_model_path
from gradloom.planner.config import PlanConfig

if TYPE_CHECKING:
    from gradloom.planner.estimate import Estimate
    from gradloom.planner.plan import Shortlist

_SHOWN = 24
_WIDTH = 118
_GROUPS = {
    "weights": ("weights", "fp8"),
    "grads": ("gradients",),
    "optim": ("masters", "moments"),
    "buffers": ("gathered", "staging", "wire_scratch"),
    "activ.": ("activations", "workspace"),
}


@dataclass(frozen=True, kw_only=True)
class _Flags(PlanConfig):
    def __post_init__(self) -> None:
        """Checked afterwards, so that its errors read like all others."""


def main(argv: list[str]) -> int:
    about = " ".join((PlanConfig.__doc__ or "").split())
    check_flags(argv, [field.name for field in fields(PlanConfig)], "gradloom plan")
    flags = tyro.cli(
        _Flags, args=complete(argv), prog="gradloom plan", description=about, config=(tyro.conf.DisallowNone,)
    )
    config = PlanConfig(**vars(flags))
    check_model_path(config.model)
    from gradloom.planner.plan import make_plan
    from gradloom.planner.remedies import why_nothing_fits

    plan = make_plan(config)
    print(json.dumps(as_json(plan), indent=1) if config.json else as_text(plan))
    if not plan.estimates[0].fits:
        print(why_nothing_fits(plan, config), file=sys.stderr)
        return 1
    return 0


def as_json(plan: "Shortlist") -> dict[str, Any]:
    best = plan.estimates[0]
    return {
        "version": 1,
        "settings": {name: value for name, value in asdict(plan.config).items() if name not in ("all", "json")},
        "parameters": plan.parameters,
        "trainable": plan.trainable,
        "active": plan.active,
        "best": plan.flags(best) if best.fits else None,
        "layouts": [
            asdict(estimate)
            | {"total_memory": estimate.total_memory, "mfu": plan.mfu(estimate), "flags": plan.flags(estimate)}
            for estimate in plan.estimates
        ],
        "left_out": plan.left_out,
        "assumptions": plan.assumptions,
    }


def as_text(plan: "Shortlist") -> str:
    config = plan.config
    best = plan.estimates[0]
    tokens = (config.global_batch_size or 0) * (config.seq_len or 0)
    parts = {"active": plan.active, "trained": plan.trainable}
    trained = "".join(f" ({_count(count)} {word})" for word, count in parts.items() if count != plan.parameters)
    shown = plan.estimates if config.all or len(plan.estimates) <= _SHOWN else _best_of_each_kind(plan.estimates)
    lines = [
        f"{config.model}: {_count(plan.parameters)} parameters{trained} in {config.dtype} on {config.gpus:,} x "
        f"{config.hardware.name}. A step is {config.global_batch_size:,} samples of {config.seq_len:,} tokens.",
        "",
        *_table(plan, shown),
        "",
    ]
    if len(shown) < len(plan.estimates) + plan.skipped:
        lines += [f"These are the most promising of {len(plan.estimates) + plan.skipped:,} layouts. --all shows all."]
    for title, items in (("Left out:", plan.left_out), ("Assumptions:", plan.assumptions)):
        if items:
            lines.append(title)
        lines += [textwrap.fill(item, _WIDTH, initial_indent="  - ", subsequent_indent="    ") for item in items]
    if best.fits:
        nodes = -(-config.gpus // config.gpus_per_node)
        memory = f"{_figure(best.total_memory / 2**30)} GiB"
        if best.host_memory:
            memory += f", with {_figure(best.host_memory / 2**30)} GiB a GPU pinned on the host"
        torchrun = f", and start it with torchrun on {nodes:,} nodes" if nodes > 1 else ""
        lines += [
            "",
            f"Best: about {_figure(best.step_seconds)} s a step, {tokens / best.step_seconds:,.0f} tokens/s, "
            f"{plan.mfu(best):.0%} MFU, in {memory}. Add your --data{torchrun}:",
            f"  gradloom train {plan.flags(best)}",
        ]
    return "\n".join(lines)


def _best_of_each_kind(estimates: list["Estimate"]) -> list["Estimate"]:
    best: dict[Any, Estimate] = {}
    for estimate in estimates:
        layout = estimate.layout
        axes = layout.cp > 1, layout.ep > 1, layout.pp > 1
        best.setdefault((layout.tp, axes, None if layout.weight_shards > 1 else layout.zero), estimate)
    return list(best.values())[:_SHOWN]


def _settings(estimate: "Estimate") -> dict[str, str]:
    layout = estimate.layout
    recompute = estimate.recompute if estimate.recompute_blocks is None else f"{estimate.recompute_blocks} blocks"
    schedule = {"interleaved": "+int", "zbv": "+zbv"}.get(estimate.pp_schedule, "")
    return {
        "zero": str(layout.zero),
        "repl.": str(layout.replicas),
        "tp": f"{layout.tp}+sp" if layout.sequence_parallel else str(layout.tp),
        "cp": str(layout.cp),
        "ep": str(layout.ep),
        "pp": f"{layout.pp}{schedule}",
        "w.sh.": str(layout.weight_shards),
        "micro": str(estimate.micro_batch_size),
        "recompute": recompute + ("+tiles" if estimate.tile_tokens else ""),
    }


def _table(plan: "Shortlist", estimates: list["Estimate"]) -> list[str]:
    """An axis that no row uses has no column."""
    settings = list(map(_settings, estimates))
    names = [name for name in settings[0] if name in ("zero", "micro") or any(row[name] != "1" for row in settings)]
    rows = [[*names, *_GROUPS, "total", "node", "network", "step s", "MFU"]]
    for estimate, chosen in zip(estimates, settings, strict=True):
        sizes = [sum(estimate.memory.get(kind, 0) for kind in kinds) for kinds in _GROUPS.values()]
        sizes += [estimate.total_memory, *estimate.sent_by_link.values()]
        speed = [_figure(estimate.step_seconds), f"{plan.mfu(estimate):.0%}"] if estimate.fits else ["no fit", ""]
        rows.append([*map(chosen.__getitem__, names), *(_figure(size / 2**30) for size in sizes), *speed])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def above(title: str, start: int, count: int) -> str:
        return title.center(sum(widths[start : start + count]) + 2 * (count - 1), "-" if title else " ")

    at = len(names)
    titles = [above("", 0, at), above(" GiB on each GPU ", at, 6), above(" GiB sent ", at + 6, 2)]
    return ["  ".join(titles), *("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)]


def _figure(value: float) -> str:
    """A number with about three significant digits."""
    if not value:
        return "0"
    decimals = next((decimals for least, decimals in ((100, 0), (10, 1), (0.1, 2)) if value >= least), 3)
    return f"{value:,.{decimals}f}"


def _count(number: int) -> str:
    unit = next(((size, name) for size, name in ((10**9, "B"), (10**6, "M")) if number >= size), None)
    return f"{number:,}" if unit is None else _figure(number / unit[0]) + unit[1]
