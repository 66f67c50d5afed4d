"""Saving a checkpoint.

1. Each rank lists the boxes that it owns. A background save copies them to host memory, and goes on in a thread.
2. Each rank writes and syncs its boxes in a hidden staging folder, and leaves a report of them there.
3. Rank 0 merges the reports into the index, adds the attachment, and writes the manifest last.
4. Rank 0 publishes the folder by renaming it, and only then prunes older checkpoints.

The ranks meet after each phase, so a failure on one is raised on all and nothing is published.
"""

import atexit
import ctypes
import hashlib
import json
import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradloom.checkpoint import contents, dcp, folders, index
from gradloom.checkpoint.contents import OptimizerArgument, SaveItem
from gradloom.checkpoint.folders import (
    DCP_INDEX_FILE,
    EXTRA_FILE,
    INDEX_FILE,
    TUNING_FILE,
    StrPath,
)
from gradloom.checkpoint.frozen import FROZEN_FILE, FrozenWeights, describe_frozen
from gradloom.checkpoint.index import StateKey
from gradloom.checkpoint.manifest import MANIFEST, Manifest
from gradloom.checkpoint.state import ModelState, OptimizerState
from gradloom.checkpoint.writer import (
    HostSnapshot,
    RankReport,
    divide_into_files,
    submit_report,
    write_file,
    write_parts,
)
from gradloom.comm.all_ranks import AllRanks
from gradloom.comm.watchdog import BACKGROUND_THREAD
from gradloom.core.axes import ALL
from gradloom.core.errors import GradloomError, UsageError

Attachment = Callable[[Path], dict[str, dict[str, Any]]]
"""Writes and syncs further files in a checkpoint's folder, and returns their manifest entries by name.

The checkpoint checksums these files and never reads them. They are what an export needs beyond the weights."""

_log = logging.getLogger("gradloom")
_THREADS = 4
_unraised: dict[threading.Thread, str] = {}
"""The failures of background saves that no call has raised yet."""


class SaveHandle:
    """A save that runs in the background.

    The process does not exit before the save ends. If it failed and no call raised that, the exit code is 1.
    """

    def __init__(self, path: Path, work: Callable[[], None]) -> None:
        self.path = path
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name=BACKGROUND_THREAD)
        self._waited = False
        self._thread.start()

    def done(self) -> bool:
        """Returns whether `wait` would return at once. Ranks may see the end at slightly different moments."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Returns once the checkpoint is durable. If any rank failed to write it, raises on every rank."""
        self._thread.join()
        self._waited = True
        _unraised.pop(self._thread, None)
        if self._failure is not None:
            raise self._failure

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._failure = error
            _unraised[self._thread] = str(error)
            _log.error("A background save has failed. %s", error)


@atexit.register
def _exit_with_failure() -> None:
    """Sets the exit code if a background save failed unnoticed. Python has joined the saving threads by now."""
    if _unraised:
        _log.error("Exiting with 1, because a background save failed. %s", next(iter(_unraised.values())))
        # An exit handler can't change the exit code, and os._exit would lose what other handlers and open files have
        # yet to write. So the C library is asked to call _exit(1), once Python has finished.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def finish(state: ModelState) -> None:
    """Waits for the engine's background save, and raises its failure unless that has been raised already."""
    if handle := state.scratch.get("save"):
        if not handle._waited:
            handle.wait()
        del state.scratch["save"]


def finish_together(state: ModelState) -> None:
    """Runs `finish`, and raises a failure on all ranks even if some have raised it already. Collective."""
    AllRanks(group=state.mesh.host, task="").each("the previous save", partial(finish, state))


@dataclass(kw_only=True)
class _SaveJob:
    """All that a save needs, with no reference to the live model."""

    path: Path
    keep: int | None
    items: list[SaveItem]
    partition: str
    optimizers: dict[str, dict[str, Any]]
    layout: dict[str, Any]
    ties: dict[str, str]
    tuning: dict[str, Any] | None
    frozen: FrozenWeights
    # Only rank 0 has these.
    extra: SaveItem | None = None
    write_attachment: Attachment | None = None


def save(
    state: ModelState,
    path: StrPath,
    optimizer: OptimizerArgument = None,
    extra: Any = None,
    background: bool = False,
    *,
    keep: int | None = None,
    attach: Callable[[FrozenWeights], Attachment] | None = None,
    store_frozen: bool = False,
) -> SaveHandle | None:
    """Saves weights, buffers, optimizer state and rank 0's `extra`. Collective.

    `keep` deletes older checkpoints with the same prefix once this one is published. `attach` runs on rank 0
    before this call returns, so it may read the live model. The function that it returns may run in the background.
    `store_frozen` also saves the frozen weights that their source still holds.
    """
    ranks = AllRanks(group=state.mesh.host, task=f"Saving {path}", aftermath="Earlier checkpoints are untouched.")
    finish_together(state)

    named = ranks.each("a save's optimizers", partial(contents.named_optimizers, state, optimizer))
    elementwise = state.mesh.host.combine(
        contents.elementwise_states(named), contents.merge_elementwise, "the optimizers' states"
    )
    source = None if store_frozen else state.originals.source
    frozen = describe_frozen(state.exact_entries() if source else state.entries, source, state.mesh)

    def prepare() -> _SaveJob:
        job = _collect(state, folders.local_folder(path), named, elementwise, keep, frozen)
        if ranks.rank == 0:
            job.write_attachment = attach(frozen) if attach else None
            job.extra = contents.value_item(("extra",), extra)
        if background:
            job.items = state.scratch.setdefault("snapshots", HostSnapshot(state.mesh.device)).take(job.items)
        elif state.mesh.device.type == "cuda":
            torch.cuda.current_stream(state.mesh.device).synchronize()  # The writers' threads use another stream.
        return job

    job = ranks.each("a save", prepare)
    target = job.path.resolve()
    staging = target.with_name(ranks.first("a save's folder", lambda: folders.begin(job.path).name))
    if not background:
        _write(ranks, job, staging, _THREADS)
        return None
    # One thread leaves the cores to training, and a pool can't start once the interpreter is exiting.
    work = partial(_write, replace(ranks, group=state.mesh.host_group(ALL, "background")), job, staging, 1)
    handle = SaveHandle(Path(path), work)
    state.scratch["save"] = handle
    return handle


def _collect(
    state: ModelState,
    path: Path,
    optimizers: dict[StateKey, OptimizerState],
    elementwise: contents.ElementwiseStates,
    keep: int | None,
    frozen: FrozenWeights,
) -> _SaveJob:
    if keep is not None:
        folders.series(path, keep)
    items = [*contents.model_items(state, frozen.left_out), *contents.engine_items(state)]
    described = {}
    for key, optimizer in optimizers.items():
        states, sharded_states = contents.optimizer_items(key, optimizer, elementwise)
        items += states
        described[".".join(key)] = {
            "class": optimizer.kind,
            "elementwise": sorted(sharded_states),
            "cut": any(entry.is_sharded for entry in optimizer.entries.values()),
        }
    return _SaveJob(
        path=path.absolute(),
        keep=keep,
        items=items,
        partition=contents.partition(state),
        optimizers=described,
        layout=asdict(state.mesh.layout),
        ties={name: entry.spec.name for entry in state.entries for name in entry.spec.names[1:]},
        tuning=state.tuning,
        frozen=frozen,
    )


def _write(ranks: AllRanks, job: _SaveJob, staging: Path, threads: int) -> None:
    target = job.path.resolve()
    try:
        ranks.first("clearing old saves", partial(folders.sweep, target, staging))
        items = _to_write(ranks, job, staging)
        files = [
            (folders.data_file(ranks.rank, number), parts) for number, parts in enumerate(divide_into_files(items))
        ]
        if job.extra:
            items.append(job.extra)
            files.append((EXTRA_FILE, divide_into_files([job.extra])[0]))
        written = ranks.rounds(
            "writing", [partial(write_parts, staging / name, parts) for name, parts in files], threads
        )
        report = partial(RankReport.of, items, written, job.partition, sorted(job.optimizers))
        collect = submit_report(ranks, staging, report)
        ranks.first("sealing a save", lambda: _seal(job, staging, collect()))
        ranks.first("publishing a save", partial(folders.publish, staging, target))
    except BaseException:
        if ranks.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    if job.keep is not None:
        ranks.first("pruning", partial(_prune, job.path, job.keep))


def _to_write(ranks: AllRanks, job: _SaveJob, staging: Path) -> list[SaveItem]:
    """Returns this rank's own shards, and its copies of replicated values where they differ from rank 0's."""
    digests: dict[StateKey, bytes] = {}

    def digests_of_rank0() -> dict[StateKey, bytes]:
        if not staging.is_dir():
            raise UsageError(
                f"Rank {ranks.rank} can't see the folder that rank 0 made in {staging.parent}. Every rank must save to "
                "the same path, on a file system that all machines share."
            )
        digests.update({item.key: item.digest() for item in job.items if item.replicated and ranks.size > 1})
        return digests if ranks.rank == 0 else {}

    of_rank0 = ranks.all_reduce("comparing replicated state", digests_of_rank0, lambda former, _: former)
    if ranks.rank == 0:
        return list(job.items)
    own = [item for item in job.items if item.parts and not item.replicated]
    differing = [item for item in job.items if item.key in digests and digests[item.key] != of_rank0.get(item.key)]
    return own + [item.of_rank(ranks.rank) for item in differing]


def _seal(job: _SaveJob, staging: Path, reports: list[RankReport]) -> None:
    """Adds the files that describe the checkpoint. Runs on rank 0."""
    for rank, report in enumerate(reports):
        if report.optimizers != reports[0].optimizers:
            raise UsageError(
                f"Rank {rank} saves {report.optimizers or 'no optimizer'}, and rank 0 "
                f"{reports[0].optimizers or 'no optimizer'}. Every rank must pass the same optimizers."
            )
    ties: dict[StateKey, StateKey] = {
        ("model", name): ("model", first) for name, first in job.ties.items() if first not in job.frozen.left_out
    }
    stored = index.merge([report.index for report in reports]).with_aliases(ties)
    files = {name: entry for report in reports for name, entry in report.files.items()}
    files[DCP_INDEX_FILE] = write_file(staging / DCP_INDEX_FILE, dcp.encode(stored))
    files[INDEX_FILE] = write_file(staging / INDEX_FILE, [stored.encode()])
    if job.write_attachment is not None:
        files |= job.write_attachment(staging)
    if job.frozen:
        files[FROZEN_FILE] = write_file(staging / FROZEN_FILE, [job.frozen.encode()])
    if job.tuning is not None:
        files[TUNING_FILE] = write_file(staging / TUNING_FILE, [json.dumps(job.tuning, indent=1).encode()])
    manifest = Manifest(
        layout=job.layout,
        world_size=len(reports),
        partition=joint_partition([report.partition for report in reports]),
        ties=job.ties,
        optimizers=job.optimizers,
        files=files,
    )
    for name, entry in files.items():
        if not (staging / name).is_file() or (staging / name).stat().st_size != entry["bytes"]:
            raise GradloomError(f"{staging / name} is not as it was written. Is another job saving to this folder?")
    write_file(staging / MANIFEST, [manifest.encode()])


def joint_partition(of_ranks: list[str]) -> str:
    """Returns one digest of every rank's `contents.partition`."""
    return hashlib.sha256("".join(of_ranks).encode()).hexdigest()


def _prune(path: Path, keep: int) -> None:
    try:
        folders.prune(path, keep)
    except OSError as error:
        _log.warning("%s is saved, but an older checkpoint could not be deleted: %s", path, error)
