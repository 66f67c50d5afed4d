"""`capture`: save one step's gradients, and its activations."""

import contextlib
import glob
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from gradloom.audit.capture.activations import ActivationRecorder
from gradloom.audit.capture.assemble import (
    RankIndex,
    WgradRecord,
    backward_order,
    join_activations,
    join_dgrads,
    join_wgrads,
)
from gradloom.audit.capture.engine_source import EngineSource
from gradloom.audit.capture.modules import clean_modules
from gradloom.audit.capture.recorder import COMPILED, SUMMED, DgradRecorder
from gradloom.audit.capture.sources import CaptureSource, Wgrad, torch_source
from gradloom.audit.dump.gradients import Origin
from gradloom.audit.dump.manifest import manifest_text
from gradloom.audit.dump.names import (
    EVERYTHING,
    NameFilter,
    Patterns,
    TensorKind,
    activation_name,
    dgrad_name,
    module_of,
)
from gradloom.audit.dump.statistics import finite_norm
from gradloom.audit.dump.writer import Writer, check_target
from gradloom.comm.all_ranks import AllRanks
from gradloom.core.errors import GradloomError, UsageError
from gradloom.engine.engine import Engine

NOT_CALLED = "the module was never called, though its weights may have been used"


@contextlib.contextmanager
def capture(
    target: Engine | nn.Module,
    path: str | os.PathLike[str],
    *,
    wgrads: bool = True,
    dgrads: bool = True,
    activations: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    statistics_only: bool = False,
    eager: bool = False,
    batch_dim: int = 0,
    interleaved: bool = False,
    group: dist.ProcessGroup | None = None,
    loss_scale: float = 1.0,
) -> Iterator[None]:
    """Save the gradients of the one step whose forward and backward passes run inside this block. Collective.

    Args:
        target: An engine, or a module that is plain, under DDP (pass the wrapper) or under FSDP2. Without an engine,
            weight gradients are each `.grad` at the end of the block, so clip and step after it.
        path: The step's folder, which all ranks share. It appears atomically, and replaces an older dump.
        wgrads: Save weight gradients.
        dgrads: Save the gradients of the inputs and outputs of linears, embeddings, norms and blocks.
        activations: Save what modules take and give in the forward pass, and an MoE model's routing.
        include: Keep only tensors whose name, or that of a module around them, matches one of these globs.
        exclude: Drop those that match one of these.
        statistics_only: Keep norms, counts and a small sketch of each tensor, which `show` and `diff` can use.
        eager: Run this step uncompiled and on every token, to see all gradients. Its last bits may change.
        batch_dim: The dimension of activations along which micro-batches are joined.
        interleaved: The data ranks took the micro-batches in turns, so join them in that order, and not rank by rank.
        group: Without an engine: the ranks that average their gradients, if you do that yourself.
        loss_scale: Without an engine: what the loss was multiplied by. All gradients are divided by it.
    """
    wanted: dict[TensorKind, bool] = {"wgrad": wgrads, "dgrad": dgrads, "activation": activations}
    if not (kinds := [kind for kind in wanted if wanted[kind]]):
        raise UsageError("This capture would save nothing: wgrads, dgrads and activations are all False.")
    if type(batch_dim) is not int or batch_dim < 0:
        raise UsageError(f"batch_dim must be a dimension counted from 0, not {batch_dim!r}.")
    if not 0 < loss_scale < math.inf:
        raise UsageError(f"loss_scale must be a positive number, not {loss_scale!r}.")
    source = _source(target, group, float(loss_scale))
    names = NameFilter.of(include, exclude)
    saving = _Capture(
        source, Path(path), names, tuple(kinds), statistics_only, eager, batch_dim, interleaved, durable=True
    )
    with saving.running():
        yield


def capture_all(
    target: Engine | nn.Module, path: Path, names: NameFilter, *, loss_scale: float = 1.0
) -> contextlib.AbstractContextManager[None]:
    """Saves every kind of tensor, for `verify`. Its dumps are seldom kept, so it doesn't wait for the disk."""
    return _Capture(_source(target, None, loss_scale), path, names).running()


def _source(target: Engine | nn.Module, group: dist.ProcessGroup | None, loss_scale: float) -> CaptureSource:
    if not isinstance(target, Engine | nn.Module):
        raise UsageError(f"capture takes an engine or an nn.Module, not a {type(target).__name__}.")
    engine = target if isinstance(target, Engine) else Engine.of(target)
    if engine is None:
        return torch_source(cast(nn.Module, target), group, loss_scale)
    if target not in (engine, engine.model):
        raise UsageError(
            "This module is a part of an engine's model, or holds one. Capture the engine, and choose with include=."
        )
    if group is not None or loss_scale != 1:
        raise UsageError("group and loss_scale are for models without an engine. An engine knows its ranks and scale.")
    return EngineSource(engine)


@dataclass
class _Capture:
    """One capture. Each rank writes its parts to a hidden staging folder while the step runs.

    Then the ranks exchange their lists of those parts. Rank 0 joins them into the manifest, and renames the folder.
    """

    source: CaptureSource
    path: Path
    names: NameFilter
    kinds: tuple[TensorKind, ...] = ("wgrad", "dgrad", "activation")
    statistics_only: bool = False
    eager: bool = False
    batch_dim: int = 0
    interleaved: bool = False
    durable: bool = False
    """Whether the files are synced."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.path = self.path.expanduser().resolve()
        self._wgrads: list[WgradRecord] = []
        self._parameters: list[Wgrad] = []
        ranks = AllRanks(group=self.source, task=f"Saving gradients in {self.path}")
        token = ranks.first("capture", self._prepare)
        staging = self.path.with_name(f".{self.path.name}.{token}.partial")
        self._writer = Writer(
            staging, token, self.source.rank, statistics_only=self.statistics_only, durable=self.durable
        )
        try:
            with contextlib.ExitStack() as stack:
                self._attach(stack)
                yield
                indexes = ranks.share("capture", self._index)
                ranks.first("capture", lambda: self._publish(indexes))
        except BaseException:
            self._writer.discard()
            raise

    def _attach(self, stack: contextlib.ExitStack) -> None:
        dgrad_names = self.names if "dgrad" in self.kinds else None
        self._recorder = DgradRecorder(self.source, self._writer, dgrad_names, self.batch_dim, self.eager)
        self._recorder.attach(stack)
        self._activations = None
        if "activation" in self.kinds:
            self._activations = ActivationRecorder(self.source, self._writer, self.names, self.batch_dim, self.eager)
            self._activations.attach(stack)
        self.source.attach(stack, self._recorder.end_microbatch, self._write_wgrads)
        if self.eager:
            stack.enter_context(self.source.eager())

    def _prepare(self) -> str:
        """Clears what killed captures left, and returns the random token that names this one."""
        check_target(self.path)
        for stale in self.path.parent.glob(f".{glob.escape(self.path.name)}.{'?' * 12}.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        return uuid.uuid4().hex[:12]

    def _write_wgrads(self) -> None:
        for wgrad in self.source.wgrads():
            self._parameters.append(wgrad._replace(parts=None if wgrad.parts is None else []))
            if "wgrad" not in self.kinds or wgrad.parts is None or not self.names.keeps(*wgrad.names):
                continue
            if any(part.tensor.is_complex() for part in wgrad.parts):
                raise UsageError(f"{wgrad.names[0]} has a complex gradient, which can't be saved. Use exclude=.")
            written = [self._writer.add(part.tensor, part.box.offset) for part in wgrad.parts if part.owned]
            norms = {part.box: finite_norm(part.tensor) for part in wgrad.parts} if self.source.has_copies else {}
            self._wgrads.append(WgradRecord(names=wgrad.names, shape=wgrad.shape, written=written, norms=norms))

    def _index(self) -> RankIndex:
        source = self.source
        recorder = self._recorder
        writer = self._writer
        source.finish()
        writer.flush()
        if writer.failure:
            raise GradloomError(f"{writer.failure}. The step's gradients were not saved.")
        records = recorder.records()
        passes = max((record.microbatch + 1 for record in records), default=recorder.forwards)
        left_out = {key: why for key, why in recorder.left_out.items() if "dgrad" in self.kinds}
        return RankIndex(
            rank=source.rank,
            data_rank=source.data_rank,
            files=writer.files,
            wgrads=self._wgrads,
            dgrads=records,
            activations=self._activations.records() if self._activations else [],
            spans=recorder.spans,
            left_out=left_out | (self._activations.left_out if self._activations else {}),
            microbatches=source.microbatches or passes,
            dtypes=source.dtypes,
        )

    def _publish(self, ranks: list[RankIndex]) -> None:
        spans = {name: calls for index in reversed(ranks) for name, calls in index.spans.items()}
        left_out = self._not_called(set(spans)) if "dgrad" in self.kinds else {}
        left_out |= {key: why for index in ranks for key, why in index.left_out.items()}
        left_out = {key: why for key, why in left_out.items() if self._asked_for(key)}
        tensors = join_wgrads(ranks, self.source.wgrad_scale)
        tensors += join_dgrads(ranks, self.source.dgrad_scale, left_out, self.interleaved)
        forward = join_activations(ranks, left_out, self.interleaved)
        self._check_not_empty(bool(forward or tensors), left_out)
        origin = Origin(
            source=self.source.name,
            precision=_precision({dtype for index in ranks for dtype in index.dtypes}, self.source.model),
            wire=str(self.source.wire).removeprefix("torch.") if self.source.wire else None,
            sizes=self.source.sizes() | _microbatch_counts(ranks),
            kinds=self.kinds,
            names=self.names,
            parameters={name: wgrad.shape for wgrad in self._parameters for name in wgrad.names},
        )
        ordered = forward + backward_order(tensors, [name for name, _ in clean_modules(self.source.model)], spans)
        files = {name: size for index in ranks for name, size in index.files.items()}
        manifest = manifest_text(self._writer.token, origin, ordered, files, left_out)
        self._writer.publish(self.path, manifest, files)

    def _asked_for(self, key: str) -> bool:
        by_kind = {"dgrad": dgrad_name, "activation": activation_name}
        namings = [naming for kind, naming in by_kind.items() if kind in self.kinds]
        names = [key] if "/" in key else [naming(key, slot) for naming in namings for slot in ("input0", "output0")]
        return any(map(self.names.keeps, names))

    def _not_called(self, called: set[str]) -> dict[str, str]:
        """Leaves out no module whose weights got no gradient: that one was skipped, and `diff` should say so."""
        unused = {
            module_of(name)
            for wgrad in self._parameters
            if wgrad.trainable and wgrad.parts is None
            for name in wgrad.names
        }
        skipped = {name.rsplit(".", depth)[0] for name in unused for depth in range(name.count(".") + 1)}
        return {name: NOT_CALLED for name in self._recorder.modules.values() if name not in called | skipped}

    def _check_not_empty(self, has_tensors: bool, left_out: dict[str, str]) -> None:
        trainable = [wgrad for wgrad in self._parameters if wgrad.trainable]
        if "wgrad" in self.kinds and trainable and all(wgrad.parts is None for wgrad in trainable):
            raise UsageError(
                "This capture matched nothing: no parameter has a gradient at the end of the block. "
                "Run the forward and backward passes inside it, and zero_grad() after it."
            )
        if has_tensors:
            return
        if COMPILED in left_out.values():
            remedy = "The modules that match are inside compiled code: pass eager=True."
        elif SUMMED in left_out.values():
            remedy = "The modules that match ran on shared prefixes: pass eager=True."
        elif self.names == EVERYTHING:
            remedy = "Run the forward and backward passes of linears, embeddings, norms or blocks inside the block."
        else:
            examples = [wgrad.names[0] for wgrad in self._parameters[-2:]]
            examples += [dgrad_name(name, "output0") for name in list(self._recorder.modules.values())[-1:]]
            remedy = f"Patterns are globs on names such as {', '.join(examples)}."
        raise UsageError(f"This capture, with {self.names}, matched nothing. {remedy}")


def _microbatch_counts(ranks: list[RankIndex]) -> dict[str, float]:
    counts = {index.data_rank: index.microbatches for index in ranks}
    return {"number of micro-batches per rank": counts[0], "number of micro-batches": sum(counts.values())}


def _precision(dtypes: set[torch.dtype], model: nn.Module) -> str:
    floating = [dtype for dtype in dtypes if dtype.is_floating_point]
    coarsest = max(floating, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    on_gpu = any(param.is_cuda for param in model.parameters())
    if coarsest == torch.float32 and on_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return str(coarsest).removeprefix("torch.")
