"""An engine's tuned choices: made by the `Tuner` or loaded from a checkpoint, reported once, and saved."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from gradloom.comm.mesh import Mesh
from gradloom.core.fast_paths import FastPaths
from gradloom.engine.block_runner import BlockRunner
from gradloom.engine.cuda_graph.graphs import Graphs
from gradloom.engine.options import Options
from gradloom.engine.tuning.trials import Trials
from gradloom.engine.tuning.tuner import Choice, Tuner

VERSION = 1


class Tuning:
    def __init__(
        self,
        options: Options,
        fast: FastPaths,
        mesh: Mesh,
        dtype: torch.dtype,
        blocks: BlockRunner,
        graphs: Graphs | None,
        can_merge: bool,
    ) -> None:
        self._fast = fast
        self._mesh = mesh
        self._graphs = graphs
        self._tuner = partial(
            Tuner, options=options, fast=fast, blocks=blocks, graphs=graphs, dtype=dtype, can_merge=can_merge
        )
        fast.chooses_state_kernels = options.is_open("kernels")
        self._choices: dict[str, Choice] | None = None if options.tune else {}
        self.pending = options.tune
        """Whether the choices are still to be made, or to be reported."""
        self._conditions = _conditions(options, mesh, dtype) if options.tune else None

    @property
    def chosen(self) -> dict[str, bool] | None:
        return None if self._choices is None else {path: choice.on for path, choice in self._choices.items()}

    def run(self, trials: Trials, report: Callable[[str], object]) -> None:
        heading = "Tuned as in the checkpoint:"
        began = time.monotonic()
        if self._choices is None:
            with trials.dry_runs.keeping_weights():
                self._choices = self._tuner(trials).run()
            heading = f"Tuned in {time.monotonic() - began:.0f} s, on one micro-batch:"
        self.pending = False
        if self._mesh.rank == 0 and self._choices:
            lines = (f"  {path:<22}{'on' if on else 'off':<5}{why}" for path, (on, why) in self._choices.items())
            report("\n".join([heading, *lines]))

    def record(self) -> dict[str, Any] | None:
        if not self._choices:
            return None
        choices = {path: choice._asdict() for path, choice in self._choices.items()}
        return {"version": VERSION, "conditions": self._conditions, "choices": choices}

    def load_record(self, record: dict[str, Any] | None) -> None:
        """Takes a checkpoint's choices if its conditions hold, so that the run resumes with the same bits."""
        if record is None or record["version"] != VERSION or self._conditions is None:
            return
        # A record says nothing of an option that is newer than it is.
        if any(self._conditions.get(name) != value for name, value in record["conditions"].items()):
            return
        before = self.chosen
        self._choices = {path: Choice(**choice) for path, choice in record["choices"].items()}
        self._fast.chooses_state_kernels = "state_kernels" in self._choices
        if self.chosen != before:
            self.pending = True
            for path, choice in self._choices.items():
                self._fast.switch(path, choice.on)
            if self._graphs is not None:
                self._graphs.forget()


def _conditions(options: Options, mesh: Mesh, dtype: torch.dtype) -> dict[str, Any]:
    settings = {name: str(value) for name, value in vars(options).items() if name not in ("seed", "timeout")}
    device = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "cpu"
    first = mesh.host.broadcast_object({"device": device, "torch": str(torch.__version__)}, "parallelize")
    return settings | asdict(mesh.layout) | first | {"dtype": str(dtype), "ranks": mesh.size}
