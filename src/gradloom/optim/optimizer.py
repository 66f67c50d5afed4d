"""Any torch optimizer, run on this rank's masters."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Protocol

import torch
from torch import Tensor, optim

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.param_state import ParamState
from gradloom.core.ranges import named_range
from gradloom.model.patches import is_ours
from gradloom.optim.fused_adamw import FusedAdamW
from gradloom.optim.grad_view import Gradients
from gradloom.optim.gradient import Gradient
from gradloom.optim.masters import Masters
from gradloom.optim.matrices.rule import MatrixOptimizer, MuonRule, check_group
from gradloom.optim.matrices.update import MatrixUpdate
from gradloom.optim.offloaded import update_in_windows
from gradloom.optim.tables import ParamReferences, find_references
from gradloom.sharding.sharder import Sharder

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
_UNSUPPORTED = {optim.LBFGS: "evaluates the loss again within a step", optim.SparseAdam: "needs sparse gradients"}
ADAMS = (optim.Adam, optim.AdamW)
_SHARD_KEY = "gradloom_shard"


class Step(Gradients, Protocol):
    """What an optimizer needs of the engine's step."""

    plain: bool

    def for_update(self) -> Gradient | None: ...
    def clear(self, entries: Iterable[ParamState], set_to_none: bool) -> None: ...


def _steps_as(cls: type[optim.Optimizer], *others: type[optim.Optimizer]) -> bool:
    return any(inspect.unwrap(cls.step) is inspect.unwrap(other.step) for other in others)


def _is_known(cls: type[optim.Optimizer]) -> bool:
    return _steps_as(cls, *_ELEMENTWISE, optim.Muon, MatrixOptimizer)


def check_optimizer(cls: type[optim.Optimizer], entries: Iterable[ParamState]) -> None:
    """Raise unless its update of these masters is that of the whole parameters."""
    for unsupported, reason in _UNSUPPORTED.items():
        if issubclass(cls, unsupported):
            raise UsageError(f"{cls.__name__} {reason}, which the engine can't give it. Use another optimizer.")
    if not _is_known(cls) and (cut := next((e for e in entries if e.trainable and e.is_sharded), None)):
        raise UsageError(
            f"{cls.__name__} is not known to treat each element by itself, and this layout cuts {cut.spec.name} into "
            "shards, on which its update would be wrong. Use zero=0 without tp, pp or weight_shards, or if it does, "
            "make it with engine.optimizer(..., elementwise=True). For whole matrices, see gradloom.MatrixOptimizer."
        )


class Updater:
    """Runs one optimizer's updates on its masters."""

    def __init__(
        self,
        base: type[optim.Optimizer],
        sharder: Sharder,
        step: Step,
        fast: FastPaths,
        references: ParamReferences,
        *,
        elementwise: bool = False,
        adopted: bool = False,
    ) -> None:
        self.base, self.step, self._tables = base, step, references.tables
        self.masters = Masters(step, keeps_params=references.exist, guards_shards=adopted)
        self.kernel = FusedAdamW(fast) if base is optim.AdamW else None
        self._matrices = MatrixUpdate(sharder.mesh) if _steps_as(base, optim.Muon, MatrixOptimizer) else None
        self._sharder = sharder
        sharder.watch(self.masters)
        self.known = _is_known(base)
        self._elementwise = elementwise

    def check_group(self, group: dict[str, Any], params: Iterable[Tensor]) -> None:
        given = set(map(id, params))
        for entry in self._sharder.entries if self._matrices is not None else ():
            if entry.trainable and id(entry.param) in given:
                check_group(group, entry.spec.name, entry.spec.shape)

    def masters_for(self, group: dict[str, Any]) -> list[Any]:
        chosen = self.trainable(group["params"])
        self.check_group(group, [entry.param for _, entry in chosen])
        return [self.masters.add(entry) if name is None else (name, self.masters.add(entry)) for name, entry in chosen]

    def trainable(self, params: Any) -> list[tuple[str | None, ParamState]]:
        """Those of a group's parameters that get a master. Raises for any that can't be in this optimizer."""
        if isinstance(params, set):
            raise UsageError("Give the optimizer its parameters in a list: a set's order differs between ranks.")
        by_param = {id(entry.param): entry for entry in self._sharder.entries}
        taken = set(self.masters.entries.values())
        chosen = []
        for item in [params] if isinstance(params, Tensor) else params:
            name, param = item if isinstance(item, tuple) else (None, item)
            if (entry := by_param.get(id(param))) is None:
                raise UsageError(
                    f"The optimizer was given a tensor of shape {tuple(getattr(param, 'shape', ()))} that is not a "
                    "parameter of this engine's model. Add it to the model before parallelize, or give it an optimizer "
                    "of its own."
                )
            if entry in taken:
                raise UsageError(f"The optimizer was given {entry.spec.name} twice.")
            if entry.trainable:
                taken.add(entry)
                chosen.append((name, entry))
        check_optimizer(self.base, [] if self._elementwise else [entry for _, entry in chosen])
        for _, entry in chosen:
            if id(entry.param) in self._tables and not self.masters.keeps(entry):
                raise UsageError(
                    f"{self._tables[id(entry.param)]} is a table of the model's parameters, and under this layout the "
                    f"optimizer gets a shard or a copy of {entry.spec.name} instead. Use zero=0 without tp, pp, "
                    "weight_shards or offload_optimizer, or put the table's values into parameter groups."
                )
        if self._sharder.offloads and not (self.known or self._elementwise):
            raise UsageError(
                f"offload_optimizer updates a part of a parameter at a time, and {self.base.__name__} is not known to "
                "treat each element by itself. If it does, make it with engine.optimizer(..., elementwise=True)."
            )
        return chosen

    @contextmanager
    def update(self, optimizer: optim.Optimizer) -> Iterator[bool]:
        """Yields whether the optimizer's own `step` is to run inside."""
        self._sharder.publish_edits()
        gradient, entries = self.step.for_update(), self.masters.entries
        if not all(master in entries for group in optimizer.param_groups for master in group["params"]):
            raise GradloomError("A tensor was put into the optimizer's param_groups by hand. Use add_param_group.")
        if gradient is None or not (active := {m: entry for m, entry in entries.items() if entry in gradient.used}):
            yield False
            return
        with named_range("optimizer"), ExitStack() as stack:
            gradient.judge(active.values() if self.step.plain else None)
            self._sharder.wait_weights()
            # torch's fused Adam can skip on the device. For any other, the host has to look.
            on_device = self.base in ADAMS and all(group["fused"] for group in optimizer.param_groups)
            kernel = self.kernel if self.kernel is not None and self.kernel.applies(optimizer, active) else None
            if self._matrices is not None or self._sharder.offloads:
                with self.masters.lent_to_params():
                    self._update_in_parts(optimizer, kernel, gradient, active)
            elif kernel is not None:
                with self._sharder.updating(active.values(), cast=False), self.masters.lent_to_params():
                    kernel.update(optimizer, gradient, active)
            elif on_device or not gradient.skipped:
                stack.enter_context(self._sharder.updating(active.values()))
                stack.enter_context(self.masters.stepping(gradient.used, self.known))
                self._sharder.adopt_edits(active.values())
                gradient.apply_scale()
                if on_device:
                    stack.enter_context(torch_compat.skipping(optimizer, gradient.skipped))
            yield self.masters.in_step

    def _update_in_parts(
        self, optimizer: Any, kernel: FusedAdamW | None, gradient: Gradient, active: Mapping[Tensor, ParamState]
    ) -> None:
        sharder, is_muon = self._sharder, _steps_as(self.base, optim.Muon)
        if (sharder.offloads or not is_muon) and gradient.skipped:
            return
        with sharder.updating(active.values(), cast=False):
            if self._matrices is not None:
                self._matrices.run(MuonRule() if is_muon else optimizer, optimizer, gradient, active)
            else:
                update_in_windows(optimizer, self.base, kernel, gradient, active, sharder.mesh.host_link)
        if sharder.offloads:  # Whoever reads masters or state on the host then needs no care.
            sharder.mesh.host_link.synchronize()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Around a method that may change the masters, so that it starts from the weights and they follow at once."""
        if self.masters.is_lent:
            yield
            return
        self._sharder.publish_edits()
        if self.masters.kept:
            self._sharder.wait_weights()
        self._sharder.adopt_edits(self.masters.entries.values())
        with self.masters.lent_to_params():
            yield
        for entry in self.masters.kept:
            entry.weight.copy_(entry.master)
        self._sharder.publish_edits()

    def shard_digest(self) -> int:
        specs = (entry.spec for entry in self.masters.entries.values() if entry.is_sharded)
        return zlib.crc32("".join(str(part) for spec in specs for part in (spec.span, *spec.slicings)).encode())


class ShardedOptimizer(optim.Optimizer):
    """Mixed in ahead of the user's class, to which it adds one attribute. Its `param_groups` hold masters."""

    _gradloom: Updater

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({**param_group, "params": self._gradloom.masters_for(self.defaults | param_group)})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Setting to None touches no memory: the next step's first write overwrites."""
        self._gradloom.step.clear(self._gradloom.masters.entries.values(), set_to_none)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise GradloomError("An engine's optimizer can't be pickled or copied. Pass it to engine.save.")


class _Made(ShardedOptimizer):
    """One that `engine.optimizer` made."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with self._gradloom.update(self) as wanted:
            if wanted:
                torch_compat.without_step_hooks(self._gradloom.base.step)(self)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's part only. `engine.save` writes a whole checkpoint."""
        return {**super().state_dict(), _SHARD_KEY: self._gradloom.shard_digest()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get(_SHARD_KEY, 0) != self._gradloom.shard_digest():
            raise GradloomError(
                "This optimizer state is for other shards than this rank holds: state_dict() has only one rank's part. "
                "Use engine.save and engine.load, which work under any layout."
            )
        with self._gradloom.masters.lent_to_params():
            super().load_state_dict({key: value for key, value in state_dict.items() if key != _SHARD_KEY})


def mixed_class(mixin: type[ShardedOptimizer], cls: type[optim.Optimizer]) -> type:
    # Python takes a class's memory layout from its first base, and lets an instance change its class only if the layout
    # stays. That of `(ABC, Optimizer)` is not the mixin's, so an empty subclass of `cls` goes first.
    same_layout = type(cls.__name__, (cls,), {})
    mixins = [base for base in mixin.__mro__ if issubclass(base, ShardedOptimizer)]
    return type(cls.__name__, (same_layout, *mixins, cls), _own_methods(cls))


def _own_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """Those that the user's class adds to torch's, such as a schedule-free optimizer's `eval`."""

    def editing(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: ShardedOptimizer, *args: Any, **kwargs: Any) -> Any:
            with self._gradloom.editing():
                return method(self, *args, **kwargs)

        return call

    root = MatrixOptimizer if issubclass(cls, MatrixOptimizer) else optim.Optimizer
    added = (name for name in dir(cls) if not name.startswith("_") and not hasattr(root, name))
    return {name: editing(found) for name in added if inspect.isfunction(found := inspect.getattr_static(cls, name))}


def updater_of(optimizer: ShardedOptimizer) -> Updater:
    return optimizer._gradloom


def only_updates(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` runs no code of the user's that might use the weights."""
    ours = map(is_ours, torch_compat.step_hooks(optimizer))
    return isinstance(optimizer, ShardedOptimizer) and optimizer._gradloom.known and all(ours)


def make_optimizer(
    cls: type[optim.Optimizer],
    params: Sequence[Any],
    sharder: Sharder,
    step: Step,
    elementwise: bool,
    fast: FastPaths,
    kwargs: dict[str, Any],
) -> ShardedOptimizer:
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise UsageError(f"engine.optimizer takes an optimizer class, such as torch.optim.AdamW, not {cls!r}.")
    check_optimizer(cls, ())
    choosers = {"fused", "foreach", "differentiable"}
    groups = [group for group in params if isinstance(group, dict)]
    if cls in ADAMS and all(choosers.isdisjoint(options) for options in (kwargs, *groups)):
        kwargs = {**kwargs, "fused": True}
    optimizer: ShardedOptimizer = object.__new__(mixed_class(_Made, cls))
    settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    roots = {cls.__name__: cls, "A group's setting": settings, **kwargs}
    references = find_references(roots, (), {id(entry.param) for entry in sharder.entries})
    optimizer._gradloom = updater = Updater(cls, sharder, step, fast, references, elementwise=elementwise)
    given = list(params) if groups else [{"params": params}]
    if _steps_as(cls, optim.Muon):
        # Its constructor would refuse flat shards, and the settings that only a group can have.
        more: dict[str, Any] = {name: kwargs[name] for name in ("ns_dtype", "split", "split_dim") if name in kwargs}
        cls.__init__(optimizer, [{"params": []}], **{name: kwargs[name] for name in kwargs.keys() - more})
        optimizer.param_groups.clear()
        optimizer.defaults |= more
        for group in given:
            optimizer.add_param_group(group)
    else:
        cls.__init__(optimizer, given, **kwargs)
    if not updater.masters.entries:
        raise UsageError("The optimizer got no trainable parameter.")
    return optimizer
