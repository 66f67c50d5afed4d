"""Choosing the fast paths that the user has left open.

They are tried one after another, each on top of those already chosen. One is chosen if it applies to this model and
device, gives the gradient that the engine gave before any of them up to the measured rounding noise, and makes a
micro-batch faster or leaner.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from gradloom.attention import flash, flash4
from gradloom.attention.checks import Case, check_kernel
from gradloom.attention.prefixes import WithPrefixes
from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat
from gradloom.core.clock import timed
from gradloom.core.fast_paths import KERNELS, FastPaths
from gradloom.engine.block_runner import BlockRunner
from gradloom.engine.cuda_graph.graphs import Graphs
from gradloom.engine.dry_runs import Reference
from gradloom.engine.install_kernels import kernel_checks
from gradloom.engine.options import Options, traces_whole_blocks
from gradloom.engine.tuning.trials import Cost, TrialFailed, Trials, attempt
from gradloom.kernels import adamw, checks, runtime
from gradloom.model.layers import find_decoder, language_model
from gradloom.model.mixing import sequence_layers
from gradloom.model.sequences import SequenceLayers
from gradloom.optim.optimizer import updater_of
from gradloom.recurrent import fla
from gradloom.recurrent.checks import check_recurrence, has_kernel
from gradloom.recurrent.function import uses

# A graph comes early, so that the rest are judged by the device's time where the host's no longer counts.
# The recurrences' kernels come first, since without them every later trial would be several times slower.
_ORDER = tuple(dict.fromkeys(("state_kernels", "compile", "cuda_graph", "merge_gemms", "tp_overlap", *KERNELS)))
_LEAST_GAIN = 1.002
# A path also pays if it saves this share of the memory for next to no time.
_LEAST_SAVING, _MOST_LOSS = 0.05, 1.01
# A device that is the limit ends at least a full launch queue behind the host, or else a good part of the step.
_MOST_LAG_SECONDS, _MOST_LAG_SHARE = 0.03, 0.25
_ADAMW_TURNS = 5
_FLASH4_CASES = (Case(mean_document=200, flash4=True), Case(shared_prefix=300, window=200, flash4=True))


class Choice(NamedTuple):
    on: bool
    why: str


def open_paths(options: Options, mesh: Mesh) -> list[str]:
    paths = [path for path in _ORDER if options.is_open("kernels" if path in KERNELS else path)]
    return [path for path in paths if path != "tp_overlap" or mesh.layout.tp > 1]


def _typical(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(median, zip(*costs, strict=True)))


def _gain(before: Sequence[float], after: Sequence[float]) -> float:
    """Each ratio is of two neighbouring turns, so a drift of the device's speed cancels."""
    return median(old / max(new, 1e-9) for old, new in zip(before, after, strict=True))


class Tuner:
    def __init__(
        self,
        trials: Trials,
        options: Options,
        fast: FastPaths,
        blocks: BlockRunner,
        graphs: Graphs | None,
        dtype: torch.dtype,
        can_merge: bool,
    ) -> None:
        self._trials = trials
        self._options = options
        self._fast = fast
        self._can_merge = can_merge
        self._blocks = blocks
        self._graphs = graphs
        self._dtype = dtype
        self._mesh = trials.mesh
        self._cost: Cost | None = None
        """The cost of a step with the paths chosen so far. None while that doesn't fit in memory."""
        self._references: dict[bool, Reference] = {}
        """The gradient before any fast path, by whether dropout was on."""
        self._is_random = False
        self._needs_recompute = False

    def run(self) -> dict[str, Choice]:
        """Sets the fast paths. Collective."""
        paths = open_paths(self._options, self._mesh)
        try:
            self._start()
        except TrialFailed as failure:
            self._warn(f"Nothing was tuned, because a plain step gave no gradient to compare with: {failure}.")
            choices = dict.fromkeys(paths, Choice(False, "not tried"))
        else:
            # Each setting of a block is a compiled variant of its own. Only the chosen one is of use afterwards.
            with compiler_compat.higher_recompile_limit() if self._options.may("compile") else nullcontext():
                choices = {path: self._choose(path) for path in paths}
            if self._fast.compile:
                compiler_compat.forget_compiled_code()
        self._start_afresh()
        if self._mesh.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._mesh.device)
        return choices

    def _start(self) -> None:
        try:
            self._references[True], self._is_random = self._trials.reference()
            self._cost = _typical(self._trials.costs([lambda: None])[0])
        except TrialFailed as failure:
            if not failure.out_of_memory or self._blocks.recomputing:
                raise
            # The step may well fit once it is compiled.
            self._needs_recompute = True
            self._start_afresh()
            with self._as_at_first():
                self._references[True], self._is_random = self._trials.reference()
        if self._trials.dry_runs.difference(self._references[True].sketch, self._references[True]):
            raise TrialFailed("it is not finite")

    def _choose(self, path: str) -> Choice:
        if reason := self._why_not(path):
            return Choice(False, reason)
        self._switch(path, True)
        try:
            choice = self._try_adamw() if path == "adamw_kernel" else self._try(path)
        except TrialFailed as failure:
            self._warn(f"Tuning leaves {path} off, because it failed its check: {failure}.")
            choice = Choice(False, f"failed its check: {failure}")
        self._switch(path, choice.on)
        return choice

    def _why_not(self, path: str) -> str | None:
        """Why a path doesn't apply. The same on all ranks."""
        reason = self._why_not_kernel(path) if path in KERNELS else None
        if path == "compile" and self._options.recompute == "selective" and not traces_whole_blocks(self._mesh.layout):
            reason = "selective recompute rules it out here"
        elif path == "merge_gemms" and not self._can_merge:
            reason = "no layers that can be merged here"
        elif path == "cuda_graph":
            reason = self._why_no_graph()
        return self._mesh.host.combine(reason, lambda a, b: a or b, f"the tuning of {path}")

    def _why_not_kernel(self, path: str) -> str | None:
        if lacking := runtime.unavailable(self._mesh.device):
            return f"needs {lacking}"
        if self._dtype not in runtime.DTYPES:
            return f"no kernel for {self._dtype}"
        if path == "attention_kernel" and (lacking := flash4.unavailable(self._mesh.device)):
            return f"needs {lacking}"
        if path == "state_kernels":
            if not self._state_layers().recurrent:
                return "nothing here uses it"
            if lacking := fla.unavailable(self._mesh.device):
                return f"needs {lacking}"
        if path == "adamw_kernel":
            fuses = any(updater_of(optimizer).kernel for optimizer in self._trials.step.optimizers)
            return None if fuses else "the optimizer is not torch's AdamW"
        # A rank without a micro-batch has met no head.
        applies = self._mesh.host.combine(bool(self._kernel_checks(path)), max, f"the uses of {path}")
        return None if applies else "nothing here uses it"

    def _why_no_graph(self) -> str | None:
        device = self._mesh.device
        if self._graphs is None or not self._graphs.available:
            return "needs a GPU"
        if blocker := self._graphs.blocker():
            return blocker
        if self._cost is None:
            return "too little memory is free"
        seconds, lag, _ = self._cost
        if lag > min(_MOST_LAG_SECONDS, _MOST_LAG_SHARE * seconds) and self._mesh.runs_ahead:
            return "the device is the limit, not the host"
        # A graph's memory is its own, and an evaluation needs as much again.
        if device.type == "cuda":
            needed = 2 * torch.cuda.memory_reserved(device) + self._optimizer_bytes_to_come()
            if needed > torch.cuda.mem_get_info(device)[1]:
                return "too little memory is free"
        return None

    def _optimizer_bytes_to_come(self) -> int:
        """Optimizers make their state in their first step. It is taken to be Adam's two moments."""
        step = self._trials.step
        if any(optimizer.state for optimizer in step.optimizers):
            return 0
        masters = (entry.master for entry in step.layout.entries if entry.trainable)
        return round(2 * sum(master.nbytes for master in masters) * (1 - self._options.offload_optimizer))

    def _kernel_checks(self, path: str) -> Sequence[Callable[[], str | None]]:
        device = self._mesh.device
        rows = self._trials.tokens
        if path == "attention_kernel":
            widths = [width for width in sorted(self._fast.head_dims) if flash4.takes(device, width)]
            if not flash.has_kernels(device, self._dtype):
                return []
            cases = [replace(case, width=width) for width in widths for case in _FLASH4_CASES]
            return [partial(check_kernel, WithPrefixes(flash), device, self._dtype, case) for case in cases]
        if path == "state_kernels":
            homes = self._state_layers().homes
            own = (use for use in sorted(uses, key=repr) if use.function.rpartition(".")[0] in homes)
            return [partial(check_recurrence, use, device) for use in own if has_kernel(use, device)]
        if path == "cross_entropy_kernel":
            return [partial(checks.check_cross_entropy, device, dtype, rows, size) for size, dtype in self._fast.heads]
        return kernel_checks(self._trials.model, device, self._dtype, rows) if path == "layer_kernels" else []

    def _state_layers(self) -> SequenceLayers:
        return sequence_layers(find_decoder(language_model(self._trials.model)))

    def _check_alone(self, kernel_checks: Sequence[Callable[[], str | None]]) -> None:
        faults: list[str | None] = []
        failure = attempt(lambda: faults.extend(check() for check in kernel_checks))
        self._trials.agree(failure or next((TrialFailed(fault) for fault in faults if fault), None))

    def _try(self, path: str) -> Choice:
        self._check_alone(self._kernel_checks(path))
        self._check_gradient()  # In an ordinary step. `Graphs` checks each graph's first replay against one.
        before = None
        if self._cost is None:
            (after,) = self._trials.costs([lambda: None])
        else:
            after, before = self._trials.costs([partial(self._fast.switch, path, on) for on in (True, False)])
        self._fast.switch(path, True)
        if path == "cuda_graph" and self._graphs is not None and self._graphs.given_up:
            return Choice(False, self._graphs.given_up)
        choice = self._by_cost(before, after) if before else Choice(True, "the step fits in memory only with it")
        if choice.on:
            self._cost = _typical(after)
        return choice

    def _by_cost(self, before: Sequence[Cost], after: Sequence[Cost]) -> Choice:
        gain = _gain([cost.seconds for cost in before], [cost.seconds for cost in after])
        choice = self._by_speed(gain)
        memory = _typical(after).memory / max(_typical(before).memory, 1)
        # A graph's memory is not counted as allocated.
        leaner = 0 < memory < 1 - _LEAST_SAVING and not self._fast.cuda_graph
        if not choice.on and leaner and gain > 1 / _MOST_LOSS:
            return Choice(True, f"{choice.why}, in {memory:.2f} of the memory")
        return choice

    def _check_gradient(self) -> None:
        difference = self._trials.dry_runs.difference
        fault = difference(self._trials.gradient()[0], self._references[True])
        if fault and self._is_random:
            # Compiled dropout draws other masks.
            if False not in self._references:
                with self._as_at_first():
                    self._references[False], _ = self._trials.reference(dropout=False)
            fault = difference(self._trials.gradient(dropout=False)[0], self._references[False])
        if fault:
            raise TrialFailed(fault)

    def _try_adamw(self) -> Choice:
        device = self._mesh.device
        entries = self._trials.step.layout.entries
        sizes = sorted({entry.master.numel() for entry in entries if entry.trainable} - {0}) or [1]
        sizes = sizes[:2] + sizes[2:][-6:]
        self._check_alone([partial(checks.check_adamw, device, self._dtype, sizes)])
        gains: list[float] = []
        self._trials.agree(attempt(lambda: gains.append(self._adamw_gain(sizes))))
        return self._by_speed(self._mesh.host.combine(gains[0], min, "AdamW's time"))

    def _adamw_gain(self, sizes: list[int]) -> float:
        device = self._mesh.device
        slots = checks.adamw_slots(device, self._dtype, sizes)
        settings = adamw.Settings(lr=1e-3, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
        scale = torch.ones((), device=device)
        skip = torch.zeros((), dtype=torch.bool, device=device)
        updates = [partial(update, slots, settings, scale, skip) for update in (adamw.unfused, adamw.AdamWPass())]
        turns = [[timed(device, update).seconds for update in updates] for _ in range(_ADAMW_TURNS)]
        return _gain(*zip(*turns, strict=True))

    def _by_speed(self, gain: float) -> Choice:
        if self._options.deterministic:
            return Choice(True, "passed its check; a deterministic run doesn't choose by speed")
        return Choice(gain >= _LEAST_GAIN, f"{gain:.3f} times as fast")

    def _switch(self, path: str, on: bool) -> None:
        self._fast.switch(path, on)
        self._start_afresh()

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        at_first = replace(self._options.fast_paths(), chooses_state_kernels=self._fast.chooses_state_kernels)
        with self._fast.as_in(at_first), self._blocks.running(recomputing=self._needs_recompute):
            yield

    def _start_afresh(self) -> None:
        if self._graphs is not None:
            self._graphs.forget()
        if self._mesh.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _warn(self, text: str) -> None:
        if self._mesh.rank == 0:
            warnings.warn(text, stacklevel=1)
