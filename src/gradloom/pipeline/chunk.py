"""One chunk's forward of one micro-batch, inside the user's own loss function.

Every chunk runs that function from its start, so masks, positions and labels are at hand on every stage. A chunk
*replays* the calls of modules that earlier chunks have made: it is told what they returned, and makes do with absent
tensors of those shapes. At the call where the chunk before it stopped, it takes the real arguments. It then computes,
until it comes to a later chunk's module. There it stops the function, and hands that call's arguments on.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.absent import Absent, absent, fill, first_absent, needed, origin_in_memory
from gradloom.core.errors import GradloomError
from gradloom.core.trees import tensors_by_path, tensors_in
from gradloom.pipeline import attributes, escapes, forms, randomness
from gradloom.pipeline.forms import Form, Splits
from gradloom.pipeline.inputs import InputCheck, Inputs
from gradloom.pipeline.stages import Part

Path = tuple[Any, ...]


class Call(NamedTuple):
    name: str
    result: Any
    random_state: list[Any]
    """After it, of the generators that it drew from."""


class Handover(NamedTuple):
    """What a chunk tells the next. The numbers are those of the tensors that come with it."""

    seed: int
    calls: list[Call]
    stopped_at: str
    arguments: dict[Path, int]
    results: dict[tuple[int, int], int]
    """By call and place: those that are just what a module returned."""
    collected: Any
    in_collected: list[int]
    trains: list[bool]
    splits: list[Any]
    left: dict[attributes.Place, Any]
    """What modules have kept in themselves so far."""
    input_origins: list[int | str]
    input_checksums: int | None = None
    """These two are the `Inputs` of the first call."""
    suspect_hooks: Sequence[str] = ()
    """The modules whose hooks can reach state that an earlier chunk has changed."""
    acting_hooks: Sequence[str] = ()
    """The earlier chunks' modules whose hooks have changed the model's result."""
    early_changes: Mapping[str, str] = {}
    """What the loss function has set for the model before calling it."""


class Stop(Exception):
    """Ends the loss function at the first call of a later chunk."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What all forwards of one chunk have in common."""

    model: nn.Module
    number: int
    is_last: bool
    device: torch.device
    splits: Splits | None
    modules: Collection[nn.Module]
    """Those that it may run."""
    snapshots: escapes.Snapshots
    changing: dict[str, set[attributes.Place]] = field(default_factory=dict)
    """By part, the attributes that it has been seen to change."""
    stale: dict[attributes.Place, Any] = field(default_factory=dict)
    """What the outer modules have changed after the point at which the chunk before stops."""
    leaves: dict[int, tuple[weakref.ref[Tensor], object]] = field(default_factory=dict)
    """See `escapes.check_trained`."""


class Chunk:
    def __init__(
        self, setting: Setting, early: escapes.EarlyChanges, input_check: InputCheck, careful: bool, stack: ExitStack
    ) -> None:
        """A `careful` one also makes the checks that are slow, or that read the device. `stack` closes at its end."""
        self._model, self._number, self._is_last = setting.model, setting.number, setting.is_last
        self._device, self._splits, self._modules = setting.device, setting.splits, setting.modules
        self._careful, self._stack, self._changing = careful, stack, setting.changing
        self._leaves = setting.leaves
        self._snapshots = setting.snapshots
        self._at_start = self._snapshots.all_current(self._snapshots.modules)
        self._early = early
        self._early_changes: dict[str, str] = {}
        self._early_values: dict[str, Any] = {}
        self._effects = escapes.Effects(self._snapshots, self._number)
        self._stale, self._replaying = setting.stale, stack.enter_context(ExitStack())
        self._late: escapes.LateChanges | None = None
        self._as_received: dict[int, Tensor] = {}
        self._suspect_hooks: list[str] = []
        self._seed = 0
        self.computed: set[str] = set()
        """The names of the parts that it has really run."""
        self._earlier: Handover | None = None
        """Until its calls have been replayed."""
        self._received: list[Tensor] = []
        self._count = 0
        self._arrived: dict[int, Tensor] = {}
        self._upstream: dict[int, Tensor] = {}
        """What went into the replayed calls, and has a gradient."""
        self._calls: list[Call] = []
        self._made: dict[int, list[tuple[weakref.ref[Tensor], int, tuple[int, int]]]] = defaultdict(list)
        self._left: dict[attributes.Place, Any] = {}
        self._input_check = input_check
        self._inputs = Inputs([], None)
        self._leaving: tuple[Handover, list[Tensor]] | None = None
        self._roots: list[Tensor | None] = []
        self._from_next: list[Tensor | None] = []
        self.gradients: list[Tensor | None] = []
        """Of the tensors that arrived, once the forward has ended."""

    def begin(self, seed: int) -> None:
        """Start the micro-batch's random stream."""
        self._seed = seed
        randomness.seed_all(seed, self._device)

    def receive(self, handover: Handover, tensors: Sequence[Tensor]) -> None:
        """In place of `begin`, for any chunk but the first."""
        self._earlier, self._left = handover, dict(handover.left)
        self._received, self._count = list(tensors), len(tensors)
        self._suspect_hooks += handover.suspect_hooks
        for name in handover.suspect_hooks:
            escapes.watch_hooks(self._model.get_submodule(name), partial(escapes.refuse_acting_hook, name), self._stack)
        self._effects.acting_hooks.update(handover.acting_hooks)
        attributes.forbid_reading(self._model, self._stale, self._replaying)
        self.begin(handover.seed)

    def _arrival(self, earlier: Handover, index: int) -> Tensor:
        if index not in self._arrived:
            tensor = self._received[index]
            if earlier.trains[index]:
                anchor = torch.empty(0, device=self._device, requires_grad=True)
                with torch.enable_grad():
                    tensor = _Arrival.apply(anchor, tensor, self.gradients, index, *self._upstream.values())
            if self._splits is not None:
                self._splits.arrived(tensor, earlier.splits[index])
            self._arrived[index] = tensor
        return self._arrived[index]

    def call(
        self, part: Part, name: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """In place of each outermost call of a module that has a place in the pipeline."""
        if self._leaving is not None:
            raise Stop
        if torch_compat.in_function_forward():
            raise GradloomError(
                f"{name} runs inside a custom autograd function, such as reentrant checkpointing, which pp can't cut. "
                "Pass use_reentrant=False, or use recompute=True."
            )
        given, compute = forms.arguments(args, kwargs), partial(run, *args, **kwargs)
        if not self._calls:
            self._check_start(name, given)
        if self._earlier is not None:
            if len(self._calls) < len(self._earlier.calls):
                return self._replay(self._earlier, part, name, compute, given)
            self._take_over(self._earlier, name, given)
        if origin := first_absent(given):
            raise needed(name, origin)
        if self._number in part.chunks:
            return self._compute(part, name, compute, given)
        if self._number > part.chunks[-1]:
            remedy = "Blocks must run once and in order" if part.is_block else "Name it in pp_shared="
            raise GradloomError(
                f"{name} is called after {self._calls[-1].name}, but is on an earlier stage of the pipeline. {remedy}, "
                "and the loss function must call the model only once. Otherwise use pp=1."
            )
        self._hand_over(name, given)
        raise Stop

    def end(self, result: Any) -> tuple[Handover, list[Tensor]] | None:
        """After the loss function has returned or been stopped. Returns what goes to the next chunk, if any."""
        if self._earlier is not None:
            raise _out_of_step("the loss function's end", self._earlier.stopped_at)
        if not self._is_last and self._leaving is None:
            raise GradloomError("The loss function ended before the last stage's blocks had run. Under pp, all must.")
        if origin := first_absent([result, getattr(result, "metrics", None)]):
            raise needed("the loss", origin)
        if self._late is not None:
            own_effects = set().union(*self._changing.values())
            self._stale |= attributes.values_at(self._model, self._late.check(own_effects, self._effects.acting_hooks))
        self._late = None
        self._at_start = {}
        self._early_values = self._early.values()
        if self._careful:
            for name, buffer in self._model.named_buffers():
                if (origin := origin_in_memory(buffer)) and tuple(name.rpartition(".")[::2]) not in self._left:
                    raise needed(name, origin)
            for root in tensors_in(result[0] if self._is_last else self._roots):
                escapes.check_trained(root, self._model, self._leaves, self._seed)
        self._made.clear()
        self.gradients += [None] * self._count
        leaving, self._leaving = self._leaving, None
        return leaving

    def _check_start(self, name: str, given: dict[Any, Any]) -> None:
        """At the first call, check that the loss function has done the same here as in the previous chunk."""
        self._early_changes = self._early.note(self._at_start)
        self._inputs = self._input_check.summarise(given)
        if (earlier := self._earlier) is not None:
            escapes.compare_early_changes(self._early_changes, dict(earlier.early_changes))
            checksums = None if earlier.input_checksums is None else self._received[earlier.input_checksums]
            self._input_check.compare(name, self._inputs, Inputs(earlier.input_origins, checksums), self._careful)

    def _replay(
        self, earlier: Handover, part: Part, name: str, compute: Callable[[], Any], given: dict[Any, Any]
    ) -> Any:
        number = len(self._calls)
        if (call := earlier.calls[number]).name != name:
            raise _out_of_step(name, call.name)

        def make(form: Form) -> Tensor:
            index = earlier.results.get((number, form.place))
            if index is None:
                return absent(form.shape, form.dtype, self._device, name)
            if index not in self._as_received:
                self._as_received[index] = self._received[index].clone()
            return self._arrival(earlier, index)

        again = part.shared and not first_absent(given)
        if not again:
            self._upstream |= {id(x): x for x in tensors_in(given) if x.requires_grad and not isinstance(x, Absent)}
        result = compute() if again else forms.put_together(call.result, given, make)
        if call.random_state:
            randomness.set_random_state(self._device, call.random_state)
        self._note(call, [] if again else forms.take_apart(result, given, self._device)[1])
        return result

    def _take_over(self, earlier: Handover, name: str, given: dict[Any, Any]) -> None:
        if name != earlier.stopped_at:
            raise _out_of_step(name, earlier.stopped_at)
        self._replaying.close()
        # A result arrives with all changes that the code between the calls has made to it, and that code has now run
        # again. Autograd's version shows most such changes to the sender, but not one through `.data`.
        while self._as_received:
            number, received = self._as_received.popitem()
            self._arrived[number].data = self._received[number].data.copy_(received)
        for path, tensor in tensors_by_path(given):
            if isinstance(tensor, Absent) and (index := earlier.arguments.get(path)) is not None:
                fill(tensor, self._arrival(earlier, index))
                if self._splits is not None:
                    self._splits.arrived(tensor, earlier.splits[index])
        found = forms.put_together(
            earlier.collected, {}, lambda form: self._arrival(earlier, earlier.in_collected[form.place])
        )
        for key, values in forms.collected().items():
            values[:] = found.get(key, ())
        for tensor in self._arrived.values():  # The chunk before has come as far, and has registered the same.
            torch_compat.drop_gradient_hooks(tensor)
        attributes.show_absent(self._model, self._left, self._modules, self._device, self._stack)
        self._earlier, self._received, self._arrived, self._upstream = None, [], {}, {}
        self._late = escapes.LateChanges(self._snapshots, self._number, self._at_start)

    def _compute(self, part: Part, name: str, compute: Callable[[], Any], given: dict[Any, Any]) -> Any:
        self.computed.add(part.name)
        before = [] if self._is_last else randomness.random_state(self._device)
        result = compute() if self._is_last and not part.shared else self._watched(part, name, compute, given)
        if getattr(result, "is_deferred", False) or (self._is_last and not part.is_block):
            self._calls.append(Call(name, None, []))
            return result
        if origin := first_absent(result):
            raise needed(name, origin)
        skeleton, tensors = forms.take_apart(result, given, self._device, returned_by=None if self._is_last else name)
        after = randomness.random_state(self._device) if before else []
        drawn = [None if old == new else new for old, new in zip(before, after, strict=True)]
        self._note(Call(name, skeleton, drawn if any(drawn) else []), tensors)
        return result

    def _watched(self, part: Part, name: str, compute: Callable[[], Any], given: dict[Any, Any]) -> Any:
        """Later chunks will not see what this call does besides returning."""
        result, places = self._effects.call(part, name, compute, given)
        # One that has ever changed counts, since it may have been given the value that it had.
        ever = self._changing.setdefault(part.name, set())
        ever |= places
        changed = attributes.values_at(self._model, ever)
        if part.shared and self._number and (kept := [at for at, value in changed.items() if tensors_in(value)]):
            raise GradloomError(f"{name} keeps state in {kept[0][1]}, and runs on several stages. Use pp=1.")
        self._left |= {at: forms.take_apart(value, {})[0] for at, value in changed.items()}
        return result

    def _note(self, call: Call, tensors: Sequence[Tensor]) -> None:
        for place, tensor in enumerate(tensors):
            if not isinstance(tensor, Absent):
                self._made[id(tensor)].append(
                    (weakref.ref(tensor), torch_compat.any_version(tensor), (len(self._calls), place))
                )
        self._calls.append(call)

    def _hand_over(self, name: str, given: dict[Any, Any]) -> None:
        suspect_hooks = sorted({*self._suspect_hooks, *self._effects.check(self._left)})
        tensors: dict[int, tuple[int, Tensor]] = {}

        def number(tensor: Tensor) -> int:
            return tensors.setdefault(id(tensor), (len(tensors), tensor))[0]

        arguments = {path: number(tensor) for path, tensor in self._needed(given)}
        results = {
            place: index
            for index, tensor in tensors.values()
            for alive, version, place in self._made.get(id(tensor), ())
            if alive() is tensor and version == torch_compat.any_version(tensor)
        }
        checksums = None if self._inputs.checksums is None else number(self._inputs.checksums)
        collected, inside = forms.take_apart(forms.collected(), {})
        in_collected, leaving = list(map(number, inside)), [tensor for _, tensor in tensors.values()]
        splits = [self._splits and self._splits.split_of(tensor) for tensor in leaving]
        trains = [tensor.requires_grad for tensor in leaving]
        with torch.enable_grad():
            for index, tensor in enumerate(leaving):
                self._roots.append(root := _Departure.apply(tensor, self._from_next, index) if trains[index] else None)
                if root is not None and self._splits is not None:
                    self._splits.leaves(root, splits[index])
        handover = Handover(
            self._seed,
            self._calls,
            name,
            arguments,
            results,
            collected,
            in_collected,
            trains,
            splits,
            self._left,
            self._inputs.origins,
            checksums,
            suspect_hooks,
            sorted(self._effects.acting_hooks),
            self._early_changes,
        )
        self._leaving = handover, leaving

    def _needed(self, given: dict[Any, Any]) -> Iterator[tuple[Path, Tensor]]:
        """Those that may be absent in the next chunk. It makes the rest, such as masks, for itself."""
        found = [(path, tensor) for path, tensor in tensors_by_path(given) if tensor.device == self._device]
        for path, tensor in found:
            (key, *_), first = found[0]
            is_state = path[0] == key or (tensor.shape, tensor.dtype) == (first.shape, first.dtype)
            is_result = any(alive() is tensor for alive, *_ in self._made.get(id(tensor), ()))
            if is_state or is_result or tensor.requires_grad:
                yield path, tensor

    def as_in_forward(self) -> AbstractContextManager[None]:
        """Return a context for backward, in which recomputed blocks read what the loss function had set for them."""
        return self._early.restored(self._early_values)

    def roots(self, present: Sequence[bool], gradients: Sequence[Tensor]) -> list[Tensor]:
        """Numbers from which backward starts, given the gradients that the next chunk has for the tensors that left."""
        arrived = iter(gradients)
        self._from_next += [next(arrived) if has else None for has in present]
        return [root for root, has in zip(self._roots, present, strict=True) if has and root is not None]


def _out_of_step(here: str, there: str) -> GradloomError:
    return GradloomError(
        f"One stage of the pipeline came to {here}, where the stage before it came to {there}. Give all stages the "
        "same micro-batches and loss function, and put the model in the same mode on all."
    )


class _Arrival(torch.autograd.Function):
    """Not a leaf, which a block could not change in place. It hangs on what went into the earlier chunks, so that
    `autograd.grad` can't miss it."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tensor: Tensor, gradients: list[Tensor | None], index: int, *upstream: Tensor
    ) -> Tensor:
        ctx.gradients, ctx.index = gradients, index
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if not ctx.gradients:
            raise GradloomError(
                "The loss function takes a gradient through the model, which under pp would end at the edge of this "
                "stage. Use pp=1."
            )
        ctx.gradients[ctx.index] = grad
        return (None,) * len(ctx.needs_input_grad)


class _Departure(torch.autograd.Function):
    """A number in place of a tensor that has left, so that its memory is free once it is sent."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradients: list[Tensor | None], index: int) -> Tensor:
        ctx.gradients, ctx.index = gradients, index
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradients[ctx.index] = ctx.gradients[ctx.index], None
        return gradient, None, None
