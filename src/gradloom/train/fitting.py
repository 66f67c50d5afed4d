"""Choosing the layout, the micro-batch and the memory settings that the user has left unset, on GPUs.

The planner makes the choice. It is kept in the run's folder with the conditions under which it was made, so a run that
resumes under the same ones computes the same bits. `out_of_memory.py` marks it there if it turns out not to fit.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from gradloom.audit.verify.memory import host_memory
from gradloom.checkpoint.folders import list_checkpoints
from gradloom.core.config import Layout
from gradloom.core.errors import UsageError, flag, for_command_line
from gradloom.core.files import staging_for
from gradloom.hf.loading import quiet_transformers
from gradloom.launch.environment import under_torchrun
from gradloom.planner.config import PlanConfig
from gradloom.planner.estimate import Estimate
from gradloom.planner.hardware import GPUS, gpu_named
from gradloom.planner.model import in_compute_dtype
from gradloom.planner.plan import Planner
from gradloom.planner.remedies import SEARCHED, why_nothing_fits
from gradloom.train.config import TrainConfig
from gradloom.train.folder import RunFolder, writing
from gradloom.train.job import Job, plan_stages
from gradloom.train.model import assemble_model

_VERSION = 1
_AXES = tuple(entry.name for entry in fields(Layout) if entry.name != "zero")
_PASSED_ON = "global_batch_size dtype reduce_dtype fp8 lora_rank lora_targets quantize bucket_mib"
_ERROR = 1.15
"""A run is refused only if its estimate is this many times the GPU's memory, since an estimate may be too high."""
_STEP_DOWN = 0.85
"""After a choice has run out of memory, the next is to need at most this share of its estimate."""
_HOST_SHARE = 0.85
_WITHOUT_A_PLAN: tuple[dict[str, Any], ...] = (
    {"micro_batch_size": 1},
    {"recompute": "full"},
    {"zero": 3},
    {"recompute": "offload"},
    {"offload_optimizer": True},
)
"""The steps down for a model that the planner can't trace."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What `fit.json` holds."""

    conditions: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    estimated_bytes: int | None = None
    attempt: int = 0
    """How many earlier choices of this run have run out of memory."""
    ran_out: bool = False

    def save(self, file: Path) -> None:
        staging = staging_for(file)
        with writing(file):
            staging.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=1) + "\n")
            staging.replace(file)

    @classmethod
    def read(cls, file: Path) -> "Choice | None":
        """Returns None for a file that is missing or damaged, since the choice can be made again."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(file.read_text())
            if stored.pop("version") == _VERSION and stored["settings"].keys() <= set(SEARCHED):
                return cls(**stored)
        return None


def choice_file(job: Job) -> Path:
    assert job.config.out is not None
    return RunFolder(job.config.out).path / "fit.json"


def choose(job: Job, given: Collection[str]) -> tuple[Choice, str]:
    """Returns the choice, and a line that tells the user of it. `given` names the settings that the user has set."""
    unset = _unset(job, given)
    conditions = _conditions(job, unset)
    file = choice_file(job)
    stored = Choice.read(file)
    attempt = 0 if stored is None else stored.attempt + stored.ran_out
    if stored is not None and stored.conditions == conditions:
        if not stored.ran_out:
            return stored, _described("Kept from this run's start", stored)
        choice = _planned(job, unset, Choice(conditions=conditions, attempt=attempt), failed=stored)
        return choice, _described("Out of memory, so chose again", choice)
    choice = Choice(conditions=conditions, attempt=attempt)
    # A run that began before the trainer chose has no such file, and goes on with the defaults that it had.
    is_older_run = not file.exists() and list_checkpoints(RunFolder(str(file.parent)).checkpoints)
    if unset and not is_older_run:
        choice = _planned(job, unset, choice, failed=None)
        if choice.estimated_bytes is None:
            return choice, "Chose: the defaults, since gradloom plan can't estimate this run"
    return choice, _described("Chose", choice)


def choose_on_rank0(job: Job, given: Collection[str], store: Any, rank: int) -> tuple[Choice, str]:
    """Under torchrun, nodes may differ in their GPUs, their memory and what they have seen of the run's folder."""
    if rank == 0:
        try:
            choice, note = choose(job, given)
        except UsageError as error:
            store.set("choice", json.dumps([None, for_command_line(error)]))
            raise
        store.set("choice", json.dumps([asdict(choice), note]))
    stored, text = json.loads(store.get("choice"))
    if stored is None:
        raise UsageError(text)
    return Choice(**stored), text


def with_choice(job: Job, choice: Choice, note: str) -> Job:
    """The samples and all other defaults stay as they are, since those would change what is learnt."""
    config = replace(job.config, **choice.settings)
    if config.pp > job.config.pp:
        with quiet_transformers():
            pipeline, cuts = plan_stages(assemble_model(config, job.source)[0], config, job.tower_load)
        job = replace(job, pipeline=pipeline, tower_cuts=cuts)
    size = min(job.eval_micro_batch_size, config.micro_batch_size)
    return replace(job, config=config, eval_micro_batch_size=size, choice=note)


def _unset(job: Job, given: Collection[str]) -> list[str]:
    """A flag for any part of the layout leaves the other axes at 1, and --recompute applies to all blocks."""
    fixed = set(given)
    if not fixed.isdisjoint((*_AXES, "zero")):
        fixed.update((*_AXES, "pp_schedule"))
    if "recompute" in given:
        fixed.add("recompute_blocks")
    if job.micro_batch_matters:
        fixed.add("micro_batch_size")
    return [name for name in SEARCHED if name not in fixed]


def _conditions(job: Job, unset: list[str]) -> dict[str, Any]:
    names = [*(name for name in SEARCHED if name not in unset), *_PASSED_ON.split(), "seq_len", "loss", "compile"]
    conditions = {name: getattr(job.config, name) for name in (*names, "cuda_graph", "kernels", "keep_gathered")}
    conditions |= {"ranks": job.world_size, "gpu": torch.cuda.get_device_name(), "trainable": job.trainable}
    conditions["gpu_memory_gib"] = round(_gpu_memory_gib())
    return json.loads(json.dumps(conditions))


def _gpu_memory_gib() -> float:
    return torch.cuda.get_device_properties(0).total_memory / 2**30


def plan_config(job: Job, unset: Collection[str]) -> PlanConfig:
    config = job.config
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 8)) if under_torchrun() else job.world_size
    local_ranks = min(local_ranks, job.world_size)
    nearest = "h100" if torch.cuda.get_device_capability(0) == (9, 0) else "l40s"
    gpu = gpu_named(torch.cuda.get_device_name()) or nearest
    return PlanConfig(
        model=job.source.name,
        gpus=job.world_size,
        gpu=gpu if config.fp8 == "none" or GPUS[gpu].has_fp8 else nearest,
        gpus_per_node=local_ranks,
        gpu_memory_gib=_gpu_memory_gib(),
        host_memory_gib=_HOST_SHARE * host_memory() / local_ranks / 2**30,
        seq_len=config.sample_size,
        document_len=config.seq_len if job.data.pairs else None,
        compile=config.compile is not False,
        kernels=bool(config.kernels),
        **_images(job),
        **{name: getattr(config, name) for name in _PASSED_ON.split()},
        **{name: getattr(config, name) for name in SEARCHED if name not in unset},
    )


def _images(job: Job) -> dict[str, Any]:
    load = job.tower_load
    if not load.images_per_sample:
        return {}
    sizes = {"images_per_sample": load.images_per_sample, "patches_per_image": load.patches_per_image}
    return sizes | {"train_towers": job.config.train_towers}


def _planned(job: Job, unset: list[str], choice: Choice, failed: Choice | None) -> Choice:
    def accepts(estimate: Estimate) -> bool:
        """The user's other flags, such as --cuda-graph, rule out some choices."""
        try:
            replace(job.config, **_settings(job, estimate, unset))
        except UsageError:
            return False
        if failed is None:
            return True
        is_smaller = estimate.total_memory <= _STEP_DOWN * (failed.estimated_bytes or estimate.total_memory * 2)
        return is_smaller and _settings(job, estimate, unset) != failed.settings

    try:
        config = plan_config(job, unset)
        with quiet_transformers():
            planner = Planner(config, job.source, in_compute_dtype(assemble_model(job.config, job.source)[0], config))
        plan = planner.plan(config, accepts)
    except Exception:  # A model that the planner can't follow, in whatever way, may still train.
        return choice if failed is None else _next_without_a_plan(job, unset, choice, failed)
    best = plan.estimates[0]
    if _lacks_host_memory(job, best, config):  # One that offloads less may be near enough to fitting to be tried.
        with suppress(UsageError):
            plan_within_host = planner.plan(config, lambda e: not _lacks_host_memory(job, e, config) and accepts(e))
            best = plan_within_host.estimates[0]
    if _lacks_host_memory(job, best, config) or _lacks_gpu_memory(job, best, config):
        raise UsageError(why_nothing_fits(plan, config, sequences_per_sample=2 if job.data.pairs else 1))
    return replace(choice, settings=_settings(job, best, unset), estimated_bytes=best.total_memory)


def _lacks_gpu_memory(job: Job, estimate: Estimate, config: PlanConfig) -> bool:
    """Counts only what the run is sure to need. The planner assumes AdamW, and samples that have no padding."""
    memory = estimate.memory
    needed = estimate.total_memory
    if job.config.optimizer == "muon":
        needed -= memory["moments"] // 2
    if job.data.is_padded and not job.data.pack:
        needed -= memory["activations"] + memory["workspace"]
    return needed > _ERROR * config.hardware.memory_gib * 2**30


def _lacks_host_memory(job: Job, estimate: Estimate, config: PlanConfig) -> bool:
    """The planner offloads all of the masters and of both moments."""
    share = job.config.offload_share * (2 / 3 if job.config.optimizer == "muon" else 1)
    return share * estimate.host_memory > (config.host_memory_gib or 0) / _HOST_SHARE * 2**30


def _settings(job: Job, estimate: Estimate, unset: list[str]) -> dict[str, Any]:
    settings = {name: value for name, value in estimate.settings.items() if name in unset}
    if estimate.layout.data_shards(job.world_size) * estimate.layout.cp == 1:  # Then every stage of ZeRO is the same.
        settings.pop("zero", None)
    return settings


def _next_without_a_plan(job: Job, unset: list[str], choice: Choice, failed: Choice) -> Choice:
    """If the failed choice was the planner's, then the planner has found no smaller one."""

    def steps() -> Iterator[dict[str, Any]]:
        settings: dict[str, Any] = {}
        for step in _WITHOUT_A_PLAN:
            if step.keys() <= set(unset) and any(getattr(job.config, name) != value for name, value in step.items()):
                with suppress(UsageError):
                    replace(job.config, **settings | step)
                    yield (settings := settings | step)

    ladder = [{}, *steps()]
    if failed.estimated_bytes is not None or failed.settings not in ladder[:-1]:
        raise _nothing_left(job, failed)
    return replace(choice, settings=ladder[ladder.index(failed.settings) + 1])


def _nothing_left(job: Job, failed: Choice) -> UsageError:
    """The same command then starts from the first choice again, since another program may have had the memory."""
    with suppress(OSError):
        replace(failed, conditions={}).save(choice_file(job))
    smaller = "--quantize nf4" if job.config.lora_rank else "--lora-rank"
    return UsageError(
        "The GPUs ran out of memory, and no smaller choice is left. Use more GPUs, a shorter --seq-len or "
        f"{smaller}, and leave out any flags for the layout, the micro-batch, recompute and offload."
    )


def _described(verb: str, choice: Choice) -> str:
    usual = vars(TrainConfig()) | {"tile_tokens": 0}
    changed = {name: value for name, value in choice.settings.items() if value != usual[name] or name == "zero"}
    words = " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in changed.items())
    size = f", for about {choice.estimated_bytes / 2**30:.3g} GiB of each GPU" if choice.estimated_bytes else ""
    return f"{verb}: {words}{size}" if words else ""
