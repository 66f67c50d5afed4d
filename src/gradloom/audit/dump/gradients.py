"""One step's gradients, whoever saved them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from gradloom.audit.dump.names import BY_SAMPLE, EVERYTHING, NameFilter, TensorKind, module_of
from gradloom.audit.dump.statistics import Statistics, sketch, summarise
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class OwnedBox:
    """The part of a tensor that one rank, or one micro-batch on one rank, contributed."""

    owner: str
    box: Box


@dataclass(frozen=True, kw_only=True)
class Saved:
    """A tensor that has not been read yet."""

    name: str
    kind: TensorKind
    shape: tuple[int, ...]
    read: Callable[[], Tensor] | None
    """None in a statistics-only dump."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied parameter."""
    regions: tuple[OwnedBox, ...] = ()
    batch_dim: int = 0
    microbatches: int = 1
    """How many micro-batches are joined along `batch_dim`."""
    stored_statistics: Statistics | None = None
    warning: str | None = None
    """Something wrong that the dump shows by itself, such as replicas that disagree."""

    def statistics(self, *, with_sketch: bool = False) -> Statistics:
        if self.stored_statistics is not None:
            return self.stored_statistics
        assert self.read is not None
        tensor = self.read()
        return replace(summarise(tensor), sketch=sketch(tensor) if with_sketch else ())


@dataclass(frozen=True, kw_only=True)
class Origin:
    """How a step was run and what was asked of the capture."""

    source: str
    """gradloom, torch, ddp, fsdp2 or megatron."""
    precision: str
    """The coarsest arithmetic of forward and backward: float64, float32, tf32, float16 or bfloat16."""
    wire: str | None = None
    """The dtype in which ranks sent their wgrads, if that is coarser."""
    sizes: Mapping[str, float] = field(default_factory=dict)
    """Group sizes and counts, by the words that a report uses for them."""
    kinds: tuple[TensorKind, ...] = ("wgrad", "dgrad")
    names: NameFilter = EVERYTHING
    parameters: Mapping[str, Sequence[int]] | None = None
    """The shape of every parameter, saved or not, under each of its names."""


class Tensors(Mapping[str, Tensor]):
    """Full CPU tensors by name, in the order in which the step made them. Each look-up reads one from disk."""

    def __init__(self, saved: Sequence[Saved], path: str) -> None:
        self._saved = {entry.name: entry for entry in saved}
        self._tied = {alias: entry for entry in saved for alias in entry.aliases}
        self._path = path

    def __getitem__(self, name: str) -> Tensor:
        read = self._entry(name).read
        if read is None:
            raise UsageError(
                f"{self._path} holds statistics only, so {name!r} can't be read. "
                "Call .statistics(name), or capture without statistics_only."
            )
        return read()

    def statistics(self, name: str) -> Statistics:
        return self._entry(name).statistics()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def _entry(self, name: str) -> Saved:
        return self._saved.get(name) or self._tied[name]

    def __contains__(self, name: object) -> bool:
        return name in self._saved or name in self._tied

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._path}>"


@dataclass(frozen=True, kw_only=True, repr=False)
class Gradients:
    """What `load_gradients` returns."""

    path: str
    step: int | None
    origin: Origin
    saved: Sequence[Saved]
    """Activations in forward order, and then gradients in backward order."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why a tensor, or all the activation gradients of a module, could not be saved or merged."""
    notes: tuple[str, ...] = ()

    @cached_property
    def wgrads(self) -> Tensors:
        """Weight gradients by parameter name. A tied parameter is listed once and found under any of its names."""
        return Tensors([entry for entry in self.saved if entry.kind == "wgrad"], self.path)

    @cached_property
    def dgrads(self) -> Tensors:
        """Activation gradients, as `<module>/output0` and `<module>/input0`."""
        return Tensors([entry for entry in self.saved if entry.kind == "dgrad"], self.path)

    @cached_property
    def activations(self) -> Tensors:
        """What modules took and gave, as `<module>/forward_input0` and `<module>/forward_output0`."""
        return Tensors([entry for entry in self.saved if entry.kind == "activation"], self.path)

    def why_absent(self, other: Saved) -> str | None:
        """Why this dump says nothing about a tensor. None if it would hold the tensor, had there been one."""
        if other.kind not in self.origin.kinds:
            return f"no {other.kind}s were saved"
        if not self.origin.names.keeps(other.name, *other.aliases):
            return "excluded by the capture's filter"
        keys = [other.name, other.name.partition("#")[0]]
        if other.kind in BY_SAMPLE:
            keys.append(module_of(other.name))
        # Fused code skips modules. One that is wrongly skipped shows in the next one's input.
        skipped = "no such call was seen" if other.kind == "activation" else None
        return next((self.left_out[key] for key in keys if key in self.left_out), skipped)

    def __repr__(self) -> str:
        more = f", {len(self.activations)} activations" if self.activations else ""
        return f"<Gradients of {self.path}: {len(self.wgrads)} wgrads, {len(self.dgrads)} dgrads{more}>"
