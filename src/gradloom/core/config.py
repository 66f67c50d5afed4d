"""How a model is sharded over ranks. Imports no torch, so the command line can use it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradloom.core.errors import NoEffectError, Option, OptionError

OFFLOAD_ON_CPU = "On a CPU, offload saves no memory. It only makes its copies, for checking."
_GRID_AXES = ("tp", "cp", "weight_shards", "replicas", "pp")
"""The axes whose sizes a layout fixes. The data shards are what is left of the job."""


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A combination of options that can't work. Each is a row of the table in docs/limits.md."""

    applies: Callable[..., object]
    problem: tuple[str | Option, ...]
    remedy: tuple[str | Option, ...]
    error: type[OptionError] = OptionError


def check_refusals(refusals: Iterable[Refusal], *subjects: object) -> None:
    """Raises the error of the first refusal that applies to `subjects`."""
    for refusal in refusals:
        if refusal.applies(*subjects):
            raise refusal.error(*refusal.problem, ": ", *refusal.remedy, ".")


LAYOUT_REFUSALS = (
    Refusal(
        applies=lambda layout: layout.sequence_parallel and layout.tp == 1,
        problem=(Option("sequence_parallel"), " splits activations over tensor-parallel ranks, and there are none"),
        remedy=("set ", Option("tp"), " to 2 or more"),
        error=NoEffectError,
    ),
    Refusal(
        applies=lambda layout: layout.weight_shards > 1 and layout.zero > 1,
        problem=(Option("weight_shards"), " works with ", Option("zero"), " 0 or 1, and not with 2 or 3"),
        remedy=("use one of the two ways to shard weights",),
    ),
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Which state is sharded, and over which ranks.

    Rank order, innermost first: `tp`, `cp`, weight shards, data shards, replicas, `pp`. Each `ep` consecutive ranks
    hold all of a stage's experts between them.
    """

    zero: int = 1
    """0 replicates everything, 1 shards optimizer state, 2 also gradients, 3 also weights."""
    replicas: int = 1
    """Replicas of the sharded state (hybrid sharding)."""
    tp: int = 1
    """Tensor-parallel ranks."""
    sequence_parallel: bool = False
    """Split the activations between tensor-parallel layers along the sequence."""
    cp: int = 1
    """Context-parallel ranks, over which each sequence is sharded. `zero` shards over them too."""
    ep: int = 1
    """Ranks over which each layer's experts are sharded. They are among the other ranks, and add none."""
    pp: int = 1
    """Pipeline stages, each of which holds some of the blocks."""
    weight_shards: int = 1
    """Ranks over which each large weight is sharded by itself (GTP). Needs `zero` 0 or 1."""

    def __post_init__(self) -> None:
        if type(self.zero) is not int or self.zero not in range(4):
            raise OptionError(Option("zero"), f" must be 0, 1, 2 or 3, not {self.zero!r}.")
        for name in ("replicas", "tp", "cp", "ep", "pp", "weight_shards"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise OptionError(Option(name), f" must be a whole number of at least 1, not {value!r}.")
        check_refusals(LAYOUT_REFUSALS, self)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes along which ranks read different samples."""
        return ("weight", "shard", "replica")

    @property
    def loss_axes(self) -> tuple[str, ...]:
        """The axes along which gradients add up.

        Along those that aren't `batch_axes`, the ranks have the same loss, and its gradient is the mean of theirs.
        """
        return ("cp", *self.batch_axes)

    @property
    def gathers_weights(self) -> bool:
        """Whether weights are unsharded only while they are used."""
        return self.zero == 3 or self.weight_shards > 1

    @property
    def splits_gradients(self) -> bool:
        """Whether gradients are reduced in every micro-batch."""
        return self.zero > 1 or self.weight_shards > 1

    def data_size(self, world_size: int) -> int:
        """How many different batches a job of `world_size` ranks reads."""
        return world_size // (self.tp * self.cp * self.pp)

    @property
    def least_ranks(self) -> int:
        """A job has a multiple of this many."""
        return math.lcm(self._fixed_ranks, self.ep * self.pp)

    @property
    def _fixed_ranks(self) -> int:
        return math.prod(getattr(self, axis) for axis in _GRID_AXES)

    def data_shards(self, world_size: int) -> int:
        """The ranks that read different batches and over which `zero` shards, in a job of `world_size` ranks."""
        for axes in (_GRID_AXES, ("ep", "pp")):
            sizes = {axis: getattr(self, axis) for axis in axes}
            multiple = math.prod(sizes.values())
            if world_size < 1 or world_size % multiple:
                factors = [Option(axis, size) for axis, size in sizes.items() if size > 1] or [Option("tp", 1)]
                product = [part for factor in factors for part in (" x ", factor)][1:]
                raise OptionError(*product, f" needs a multiple of {multiple} ranks, but the job has {world_size}.")
        return world_size // self._fixed_ranks


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """Which tensor-parallel transfers hide behind which GEMMs."""

    split_ag: bool = True
    """Pipeline a ring all-gather with the GEMM (column forward, row backward)."""
    split_rs: bool = True
    """Pipeline the GEMM with its reduce-scatter (row forward)."""
    bulk_dgrad: bool = True
    """Gather the saved input behind the dgrad GEMM (column backward)."""
    bulk_wgrad: bool = True
    """Reduce dgrad behind the wgrad GEMM (column backward)."""
    atomic_gemm_ag: bool = False
    """Replace `split_ag` with one GEMM launch that waits for each chunk."""
    atomic_gemm_rs: bool = False
    """Replace `split_rs` with one GEMM launch that signals each chunk."""
