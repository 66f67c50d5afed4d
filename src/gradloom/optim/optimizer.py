"""Running any torch optimizer on this rank's masters.

An engine's optimizer is an instance of the user's own class, with `ShardedOptimizer` mixed in. A scheduler or another
wrapper may already hold that class's own `step`, so the engine's work can't be in an override. It happens in a pair of
step hooks instead, which enter and leave `Updater.update`. `adoption` sets all this up.
"""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, optim

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError, UsageError
from gradloom.core.fast_paths import FastPaths
from gradloom.core.overrides import replaced
from gradloom.core.param_state import ParamState
from gradloom.core.ranges import named_range
from gradloom.model.patches import is_ours, ours
from gradloom.optim.fused_adamw import FusedAdamW
from gradloom.optim.grad_view import ParamGrads
from gradloom.optim.gradient import Gradient
from gradloom.optim.masters import Masters, StateByMaster
from gradloom.optim.matrices.rule import MatrixOptimizer, MuonRule, check_group
from gradloom.optim.matrices.update import MatrixUpdate
from gradloom.optim.offload import update_in_windows
from gradloom.optim.state_dicts import IMPLEMENTATION, check_shapes, saved_states, sharded_state
from gradloom.optim.tables import ParamReferences, attributes_of, find_in_attributes
from gradloom.sharding.serving import States
from gradloom.sharding.sharder import Sharder

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
_UNSUPPORTED = {optim.LBFGS: "evaluates the loss again within a step", optim.SparseAdam: "needs sparse gradients"}
ADAMS = (optim.Adam, optim.AdamW)
_SHARD_KEY = "gradloom_shard"


class GradientSource(Protocol):
    """What an optimizer needs of the engine's step."""

    plain: bool
    grads: ParamGrads

    def gradient_for_update(self) -> Gradient | None: ...


def steps_as(cls: type[optim.Optimizer], *others: type[optim.Optimizer]) -> bool:
    """Whether `cls` inherits its `step` unchanged from one of `others`."""
    return any(inspect.unwrap(cls.step) is inspect.unwrap(other.step) for other in others)


def _is_known(cls: type[optim.Optimizer]) -> bool:
    return steps_as(cls, *_ELEMENTWISE, optim.Muon, MatrixOptimizer)


def check_optimizer(cls: type[optim.Optimizer], entries: Iterable[ParamState]) -> None:
    """Raises unless updating the masters of these parameters is the same as updating the full parameters."""
    for unsupported, reason in _UNSUPPORTED.items():
        if issubclass(cls, unsupported):
            raise UsageError(f"{cls.__name__} {reason}, which the engine can't give it. Use another optimizer.")
    if not _is_known(cls) and (sharded := next((e for e in entries if e.trainable and e.is_sharded), None)):
        raise UsageError(
            f"{cls.__name__} is not known to treat each element by itself, and this layout shards {sharded.spec.name}, "
            "so its update would be wrong. Use zero=0 without tp, pp or weight_shards, or if it does, make it with "
            "engine.optimizer(..., elementwise=True). For full matrices, see gradloom.MatrixOptimizer."
        )


class Updater:
    """Checks one optimizer's parameters, and runs its updates.

    `elementwise` is the user's promise about a class that we don't know. An optimizer that is `built_by_engine` is
    known by its user to hold shards. Any other was written for full parameters.
    """

    def __init__(
        self,
        base: type[optim.Optimizer],
        sharder: Sharder,
        step: GradientSource,
        fast: FastPaths,
        references: ParamReferences,
        *,
        elementwise: bool,
        built_by_engine: bool,
    ) -> None:
        self.base = base
        self.step = step
        self.known = _is_known(base)
        self.built_by_engine = built_by_engine
        self.masters = Masters(step.grads, keeps_params=references.exist, guards_shards=not built_by_engine)
        self.kernel = FusedAdamW(fast) if base is optim.AdamW else None
        self._matrices = MatrixUpdate(sharder.mesh) if steps_as(base, optim.Muon, MatrixOptimizer) else None
        self._sharder = sharder
        self._tables = references.tables
        self._may_have_late_tables = built_by_engine
        self._elementwise = elementwise
        self._entry_of = {id(entry.param): entry for entry in sharder.entries}
        self.number = next(sharder.server.optimizer_numbers)
        sharder.watch(self.masters)

    def checked_entries(self, groups: Iterable[dict[str, Any]]) -> list[ParamState]:
        """Returns the trainable parameters of these new groups. Raises for any that can't be in this optimizer."""
        taken = set(self.masters.entries.values())
        entries = []
        for group in groups:
            for param in group["params"]:
                entry = self._entry_of.get(id(param))
                if entry is None:
                    raise UsageError(
                        f"The optimizer was given a tensor of shape {tuple(getattr(param, 'shape', ()))} that is not a "
                        "parameter of this engine's model. Add it to the model before parallelize, or give it an "
                        "optimizer of its own."
                    )
                if entry in taken:
                    raise UsageError(f"The optimizer was given {entry.spec.name} twice.")
                if entry.trainable:
                    self._check_entry(entry, group)
                    taken.add(entry)
                    entries.append(entry)
        check_optimizer(self.base, [] if self._elementwise else entries)
        if self._sharder.offloads and not (self.known or self._elementwise):
            raise UsageError(
                f"offload_optimizer updates a part of a parameter at a time, and {self.base.__name__} is not known to "
                "treat each element by itself. If it does, make it with engine.optimizer(..., elementwise=True)."
            )
        return entries

    def _check_entry(self, entry: ParamState, group: dict[str, Any]) -> None:
        if self._matrices is not None:
            check_group(group, entry.spec.name, entry.spec.shape)
        if id(entry.param) in self._tables and not self.masters.keeps(entry):
            raise UsageError(
                f"{self._tables[id(entry.param)]} is a table of the model's parameters, and under this layout the "
                f"optimizer gets a shard or a copy of {entry.spec.name} instead. Use zero=0 without tp, pp, "
                "weight_shards or offload_optimizer, or put the table's values into parameter groups."
            )

    def _check_late_tables(self, optimizer: optim.Optimizer) -> None:
        """An optimizer that the engine builds has its masters before the user can give it attributes or hooks."""
        ignored = [optimizer, optimizer.state, *(group["params"] for group in optimizer.param_groups)]
        tables = find_in_attributes(attributes_of([optimizer]), ignored, self._entry_of).tables
        for key, entry in self.masters.entries.items():
            if id(entry.param) in tables and key is not entry.param:
                raise UsageError(
                    f"{tables[id(entry.param)]} is a table of the model's parameters, but this optimizer holds a "
                    f"master in place of {entry.spec.name}. Key the table by the tensors in its param_groups."
                )
        self._may_have_late_tables = False

    def with_masters(self, group: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """Returns a group as the user gave it, with masters for its trainable parameters and without the others."""
        items = group["params"]
        if isinstance(items, set):
            raise UsageError("Give the optimizer its parameters in a list: a set's order differs between ranks.")
        items = [items] if isinstance(items, Tensor) else items
        named = [item if isinstance(item, tuple) else (None, item) for item in items]
        for entry in self.checked_entries([defaults | group | {"params": [param for _, param in named]}]):
            self.masters.add(entry)
        masters = self.masters.by_param_id
        trained = [(name, masters[id(param)]) for name, param in named if id(param) in masters]
        return group | {"params": [master if name is None else (name, master) for name, master in trained]}

    @contextmanager
    def update(self, optimizer: optim.Optimizer) -> Iterator[None]:
        """Surrounds a call of the optimizer's `step`. If `masters.in_step` is true inside, the class's own `step` must
        run there. Otherwise there is nothing to update, or this has already done it in a faster way."""
        if self._may_have_late_tables:
            self._check_late_tables(optimizer)
        gradient = self.step.gradient_for_update()
        self._sharder.synchronize()
        entries = self.masters.entries
        if not all(master in entries for group in optimizer.param_groups for master in group["params"]):
            raise GradloomError("A tensor was put into the optimizer's param_groups by hand. Use add_param_group.")
        used = gradient.used if gradient is not None else ()
        active = {master: entry for master, entry in entries.items() if entry in used}
        if gradient is None or not active:
            yield
            return
        with named_range("optimizer"), ExitStack() as stack:
            self._sharder.server.check_update()
            gradient.check_finite(active.values() if self.step.plain else None)
            stack.enter_context(self._sharder.server.changing())
            # torch's fused Adam can skip a step on the device. For any other optimizer, the host has to look.
            skips_on_device = self.base in ADAMS and all(group["fused"] for group in optimizer.param_groups)
            kernel = self.kernel if self.kernel is not None and self.kernel.applies(optimizer, active) else None
            if self._matrices is not None or self._sharder.offloads:
                self._update_in_parts(optimizer, kernel, gradient, active)
            elif kernel is not None:
                with self._sharder.updating(active.values(), cast=False), self.masters.lent_to_params():
                    kernel.update(optimizer, gradient, active)
            elif skips_on_device or not gradient.skipped:
                stack.enter_context(self._sharder.updating(active.values()))
                self._sharder.copy_edits_to_masters(active.values())
                stack.enter_context(self.masters.stepping(gradient.used, by_torch=self.known))
                gradient.apply_scale()
                if skips_on_device:
                    stack.enter_context(torch_compat.skipping(optimizer, gradient.skipped))
            yield

    def _update_in_parts(
        self, optimizer: Any, kernel: FusedAdamW | None, gradient: Gradient, active: Mapping[Tensor, ParamState]
    ) -> None:
        """Runs an update that takes a few matrices, or a window of offloaded state, at a time."""
        sharder = self._sharder
        is_muon = steps_as(self.base, optim.Muon)
        skips_on_device = is_muon and not sharder.offloads
        if not skips_on_device and gradient.skipped:
            return
        with sharder.updating(active.values(), cast=False), self.masters.lent_to_params():
            if self._matrices is not None:
                self._matrices.run(MuonRule() if is_muon else optimizer, optimizer, gradient, active)
            else:
                update_in_windows(optimizer, self.base, kernel, gradient, active, sharder.mesh.host_link)
        if sharder.offloads:  # Whoever reads masters or state on the host then needs no care.
            sharder.mesh.host_link.synchronize()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Surrounds a method that may change the masters, so that it starts from the weights and they follow it."""
        if self.masters.is_lent:  # The method is a part of an update, or of another such method.
            yield
            return
        self._sharder.synchronize(keep_assigned=not self.masters.kept)
        self._sharder.copy_edits_to_masters(self.masters.entries.values())
        with self._sharder.server.changing() if self.has_shards else nullcontext():
            with self.masters.lent_to_params():
                yield
            for entry in self.masters.kept:
                entry.weight.copy_(entry.master)
            self._sharder.apply_master_edits()

    @property
    def has_shards(self) -> bool:
        return any(entry.is_sharded for entry in self.masters.entries.values())

    def local_states(self, optimizer: optim.Optimizer) -> States:
        """Returns this rank's state by the parameters' names, for other ranks to read."""
        entries = self.masters.entries
        return {entries[master].spec.name: state for master, state in optimizer.state.items() if master in entries}

    def full_states(self, optimizer: optim.Optimizer) -> dict[Tensor, dict[str, Any]]:
        """Returns the full state of each sharded master that has one, on the CPU. Not collective."""
        sharded = {master: entry for master, entry in self.masters.entries.items() if entry.is_sharded}
        states = self._sharder.server.read(list(sharded.values()), self.number)
        full = {master: states[entry.spec.name] for master, entry in sharded.items()}
        return {master: state for master, state in full.items() if state or master in optimizer.state}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds a load of the state. Collective if that is sharded, since another rank may still be reading it."""
        with ExitStack() as stack:
            if self.has_shards and not self.built_by_engine:
                self._sharder.schedule.drain()
                self._sharder.mesh.host.barrier("optimizer.load_state_dict")
                stack.enter_context(self._sharder.server.changing())
            stack.enter_context(self.masters.lent_to_params())  # torch casts the state to the parameters' dtype.
            yield

    def shard_digest(self) -> int:
        """Returns a checksum of which elements this rank holds."""
        specs = (entry.spec for entry in self.masters.entries.values() if entry.is_sharded)
        return zlib.crc32("".join(str(part) for spec in specs for part in (spec.span, *spec.slicings)).encode())


class StepHooks:
    """The hooks between which an optimizer's `step` runs inside `Updater.update`."""

    def __init__(self, optimizer: optim.Optimizer, updater: Updater) -> None:
        self._updater = updater
        self._update = ExitStack()
        self._depth = 0
        """A subclass's `step` may call its base's, which runs the hooks again."""
        self._pre_hook = optimizer.register_step_pre_hook(ours(self._enter))
        self._post_hook = optimizer.register_step_post_hook(ours(self._exit))
        self.has_update = False
        """Whether the running call has anything for the class's own `step` to do."""

    def move_innermost(self) -> None:
        """Puts the user's hooks outside of these, so that they can't take a shard of a gradient for the full one."""
        torch_compat.run_hook_last(self._pre_hook)
        torch_compat.run_hook_first(self._post_hook)

    def _enter(self, optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._depth:
            self._depth += 1
        else:
            # A closure makes the gradient, so it must run first. `args[0]` is the optimizer.
            if len(args) > 1 and callable(args[1]):
                args = (args[0], _evaluated(args[1]), *args[2:])
            elif callable(kwargs.get("closure")):
                kwargs = kwargs | {"closure": _evaluated(kwargs["closure"])}
            self._depth = 1  # An update in windows calls `step` while it is being entered.
            try:
                self._update.enter_context(self._updater.update(optimizer))
            except BaseException:
                self._depth = 0
                raise
            self.has_update = self._updater.masters.in_step
            if not self.has_update:  # Whoever holds the class's own `step` will call it anyway.
                self._update.enter_context(self._nothing_to_update(optimizer))
        return args, kwargs

    @contextmanager
    def _nothing_to_update(self, optimizer: optim.Optimizer) -> Iterator[None]:
        if not self._updater.known:
            with self._updater.masters.stepping((), by_torch=False):
                yield
            return
        # For the classes that we know, empty groups do the same at less cost.
        members = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = []
        try:
            yield
        finally:
            for group, params in zip(optimizer.param_groups, members, strict=True):
                group["params"] = params

    def _exit(self, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)  # A `step` that calls `zero_grad` has already left the update.
        if not self._depth:
            self._update.close()

    def recover(self, error: BaseException | None = None) -> None:
        """Leaves the update of a `step` that raised, after which torch runs no hook."""
        self._depth = 0
        if error is None:
            self._update.close()
        else:
            self._update.__exit__(type(error), error, error.__traceback__)


def _evaluated(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Runs a closure, and returns one that gives its loss, once."""
    with torch.enable_grad():
        losses = [closure()]

    def give_loss() -> Any:
        if not losses:
            raise GradloomError("This optimizer evaluates the loss again within a step, which the engine can't do.")
        return losses.pop()

    return give_loss


GroupMembers = tuple[list[Tensor], list[str] | None]
"""A group's `params` and `param_names`."""


def members_of(group: dict[str, Any]) -> GroupMembers:
    return group["params"], group.get("param_names")


def set_members(group: dict[str, Any], members: GroupMembers) -> None:
    group["params"], names = members
    if names is not None:
        group["param_names"] = names


class ShardedOptimizer(optim.Optimizer):
    """Mixed in ahead of the user's class. Its attributes have names that the class can't have chosen too."""

    _gradloom: Updater
    _gradloom_hooks: StepHooks
    _gradloom_original_members: list[GroupMembers]
    """The groups before frozen parameters were taken out. A plain state dict numbers the parameters by these."""
    _gradloom_frozen_state: dict[Tensor, Any]
    """The state of frozen parameters. Only a state dict shows it, as all else expects masters in `state`."""

    def step(self, *args: Any, **kwargs: Any) -> Any:
        hooks = self._gradloom_hooks
        if not hooks.has_update:
            closure = args[0] if args else kwargs.get("closure")
            return closure() if callable(closure) else None
        if args == (None,) or kwargs == {"closure": None}:  # Wrappers pass this even to a `step` that has no closure.
            args, kwargs = (), {}
        try:
            return torch_compat.without_step_hooks(self._gradloom.base.step)(self, *args, **kwargs)
        except BaseException as error:
            hooks.recover(error)
            raise

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(self._gradloom.with_masters(param_group, self.defaults))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Setting to None touches no memory: the next step's first write overwrites."""
        self._gradloom_hooks.recover()
        self._gradloom.step.grads.clear(self._gradloom.masters.entries.values(), set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Returns what the optimizer would in one process, on any rank that calls it. One that the engine built returns
        this rank's part."""
        if self._gradloom.built_by_engine:
            return {**super().state_dict(), _SHARD_KEY: self._gradloom.shard_digest()}
        with _original_groups(self), ExitStack() as stack:
            for master, state in self._gradloom.full_states(self).items():
                stack.enter_context(replaced(self.state, master, state))  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        updater = self._gradloom
        with ExitStack() as stack:
            if not updater.built_by_engine:
                stack.enter_context(_original_groups(self))
                state_dict = _for_masters(self, state_dict)
            elif state_dict.get(_SHARD_KEY, 0) != updater.shard_digest():
                raise GradloomError(
                    "This optimizer state is for other shards than this rank holds: state_dict() has only one rank's "
                    "part. Use engine.save and engine.load, which work under any layout."
                )
            stack.enter_context(updater.loading())
            super().load_state_dict({key: value for key, value in state_dict.items() if key != _SHARD_KEY})

    def __reduce_ex__(self, protocol: object) -> Any:
        raise GradloomError("An engine's optimizer can't be pickled or copied. Pass it to engine.save.")


def before_step(optimizer: ShardedOptimizer) -> None:
    """Runs ahead of all of an optimizer's own step hooks."""
    optimizer._gradloom_hooks.move_innermost()
    # Loading replaces the state. A wrapper's may be a property that returns the inner optimizer's.
    if "state" in vars(optimizer) and not isinstance(optimizer.state, StateByMaster):
        optimizer.state = StateByMaster(optimizer._gradloom.masters.by_param_id, optimizer.state)


@contextmanager
def _original_groups(optimizer: ShardedOptimizer) -> Iterator[None]:
    """Puts the frozen parameters back, so that a state dict is that of the same optimizer in plain PyTorch."""
    trained = [members_of(group) for group in optimizer.param_groups]
    for group, members in zip(optimizer.param_groups, optimizer._gradloom_original_members, strict=False):
        set_members(group, members)
    optimizer.state.update(optimizer._gradloom_frozen_state)
    try:
        yield
    finally:
        for group, members in zip(optimizer.param_groups, trained, strict=False):
            set_members(group, members)
        set_frozen_state_aside(optimizer)


def set_frozen_state_aside(optimizer: ShardedOptimizer) -> None:
    masters = optimizer._gradloom.masters.entries
    frozen = [param for params, _ in optimizer._gradloom_original_members for param in params if param not in masters]
    optimizer._gradloom_frozen_state = {
        param: optimizer.state.pop(param) for param in frozen if param in optimizer.state
    }


def _for_masters(optimizer: ShardedOptimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Returns a plain state dict with this rank's shards, and with the optimizer's own choice of kernels."""
    states = dict(state_dict["state"])
    for number, master, group in saved_states(optimizer, state_dict):
        if entry := optimizer._gradloom.masters.entries.get(master):
            check_shapes(entry, states[number])
            states[number] = {key: sharded_state(key, value, entry, group) for key, value in states[number].items()}
    groups = list(state_dict["param_groups"])
    for index, group in enumerate(optimizer.param_groups[: len(groups)]):
        groups[index] = groups[index] | {name: group[name] for name in IMPLEMENTATION if name in group}
    return {**state_dict, "state": states, "param_groups": groups}


def updater_of(optimizer: ShardedOptimizer) -> Updater:
    return optimizer._gradloom


def only_updates(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` runs no code of the user's that might use the weights."""
    only_our_hooks = all(map(is_ours, torch_compat.step_hooks(optimizer)))
    return isinstance(optimizer, ShardedOptimizer) and optimizer._gradloom.known and only_our_hooks
