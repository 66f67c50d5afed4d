"""One chunk's forward of one micro-batch, inside the user's own loss function.

Every chunk runs that function from its start, so masks, positions and labels are at hand on every stage. The model's
calls of its modules then fall into three periods.

1. The chunk *replays* the calls that earlier chunks have made. It is told what they returned, and returns remote
   tensors of those shapes.
2. At the call where the previous chunk stopped, it *resumes*: the remote arguments get the values that were sent. From
   there on it computes.
3. At the first call of a later chunk's module, it *hands over* that call's arguments, and stops the function.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.axis_runtime import AS_COMPUTED, AxisRuntime
from gradloom.core.errors import GradloomError
from gradloom.core.remote import (
    RemoteTensor,
    first_remote_origin,
    materialize,
    origin_in_memory,
    remote_tensor,
    remote_value_error,
)
from gradloom.core.transformers_compat import collected_outputs
from gradloom.core.trees import tensors_by_path, tensors_in
from gradloom.pipeline import attributes, escapes, hooks, placeholders, randomness
from gradloom.pipeline.attributes import Attribute
from gradloom.pipeline.handover import Handover, ReceivedActivation, RecordedCall, SentActivation
from gradloom.pipeline.inputs import InputCheck, Inputs
from gradloom.pipeline.placeholders import Additions, Arguments, TensorPlaceholder
from gradloom.pipeline.stages import ModelPart


class StopAtSplitPoint(Exception):
    """Ends the loss function at the first call of a later chunk's module."""


@dataclass(frozen=True, kw_only=True)
class ChunkContext:
    """What all forwards of one chunk have in common."""

    model: nn.Module
    number: int
    is_last: bool
    device: torch.device
    inner_axis: AxisRuntime
    """The axis that may shard the activations between blocks."""
    modules: Collection[nn.Module]
    """The modules that the chunk may run."""
    snapshots: escapes.Snapshots
    changing: dict[str, set[Attribute]] = field(default_factory=dict)
    """By part, the attributes that its calls have been seen to change."""
    stale: dict[Attribute, Any] = field(default_factory=dict)
    """What the outer modules have changed after the point at which the previous chunk stops."""
    leaves: dict[int, tuple[weakref.ref[Tensor], object]] = field(default_factory=dict)
    """The tensors that aren't the model's and that have needed a gradient, for `escapes.check_trained`."""


class _Returned(NamedTuple):
    """A real tensor in a module's result."""

    tensor: weakref.ref[Tensor]
    version: int
    place: tuple[int, int]
    """The call's number, and the tensor's index in its result."""


class _Inbox:
    """The handover from the previous chunk, and its tensors. Each joins the autograd graph when it is first used."""

    def __init__(
        self, handover: Handover, tensors: Sequence[Tensor], gradients: list[Tensor | None], context: ChunkContext
    ) -> None:
        self.handover = handover
        self.tensors = list(tensors)
        self.upstream: dict[int, Tensor] = {}
        """The tensors with a gradient that went into the replayed calls."""
        self._gradients = gradients
        self._context = context
        self._attached: dict[int, Tensor] = {}
        self._as_received: dict[int, Tensor] = {}

    def attach(self, index: int) -> Tensor:
        if index not in self._attached:
            tensor = self.tensors[index]
            if self.handover.requires_grad[index]:
                anchor = torch.empty(0, device=self._context.device, requires_grad=True)
                with torch.enable_grad():
                    tensor = ReceivedActivation.apply(anchor, tensor, self._gradients, index, *self.upstream.values())
            self._attached[index] = self._with_sharding(tensor, index)
        return self._attached[index]

    def result_tensor(self, call: int, name: str, placeholder: TensorPlaceholder) -> Tensor:
        """Return a tensor for a replayed call's result: the real one if it was sent, and else a remote one."""
        index = self.handover.results.get((call, placeholder.index))
        if index is None:
            return remote_tensor(placeholder.shape, placeholder.dtype, self._context.device, name)
        if index not in self._as_received:
            self._as_received[index] = self.tensors[index].clone()
        return self.attach(index)

    def deliver(self, arguments: Arguments) -> None:
        """Bring the model to the state in which the previous chunk stopped, at the call with these arguments."""
        handover = self.handover
        # A result arrives with all changes that the code between the calls has made to it, and that code has now run
        # again. Autograd's version shows most such changes to the sender, but not one through `.data`.
        while self._as_received:
            index, as_received = self._as_received.popitem()
            self._attached[index].data = self.tensors[index].data.copy_(as_received)
        for path, tensor in tensors_by_path(arguments):
            if isinstance(tensor, RemoteTensor) and path in handover.arguments:
                materialize(tensor, self.attach(handover.arguments[path]))
                self._with_sharding(tensor, handover.arguments[path])
        collected = placeholders.unflatten(
            handover.collected, {}, lambda placeholder: self.attach(handover.collected_indices[placeholder.index])
        )
        for key, values in collected_outputs().items():
            values[:] = collected.get(key, ())
        for tensor in self._attached.values():  # The previous chunk has come as far, and has registered the same hooks.
            torch_compat.drop_gradient_hooks(tensor)

    def _with_sharding(self, tensor: Tensor, index: int) -> Tensor:
        self._context.inner_axis.on_receive(tensor, self.handover.shardings[index])
        return tensor


class ChunkForward:
    """Call `begin` or `receive`, run the loss function, and call `end`. Keep the object for the backward.

    Args:
        careful: Also make the checks that are slow, or that wait for the device.
        stack: It closes at the end of the forward.
    """

    def __init__(
        self,
        context: ChunkContext,
        early: escapes.EarlyChanges,
        input_check: InputCheck,
        careful: bool,
        stack: ExitStack,
    ) -> None:
        self.computed: set[str] = set()
        """The names of the parts that have really run."""
        self.gradients: list[Tensor | None] = []
        """After the backward, the gradient of each tensor that was received."""
        self._context = context
        self._stack = stack
        self._seed = 0

        self._inbox: _Inbox | None = None
        """This is set for as long as calls are being replayed."""
        self._while_replaying = stack.enter_context(ExitStack())
        self._received_count = 0
        self._calls: list[RecordedCall] = []
        self._returned: dict[int, list[_Returned]] = defaultdict(list)
        self._added: dict[int, Tensor] = {}
        """The tensors among the calls' `Additions`, by their ids."""
        self._carried: list[Tensor] = []
        """The results that go to the next chunk, although the call at which it resumes may not have them."""
        self._kept_attributes: dict[Attribute, Any] = {}

        self._outgoing: tuple[Handover, list[Tensor]] | None = None
        self._roots: list[Tensor | None] = []
        self._gradients_from_next: list[Tensor | None] = []

        self._careful = careful
        self._input_check = input_check
        self._inputs = Inputs([], None)
        self._at_start: escapes.ModelSnapshots | None = context.snapshots.of_model()
        self._early = early
        self._early_changes: dict[str, str] = {}
        self._early_values: dict[str, Any] = {}
        self._effects = escapes.Effects(context.snapshots, context.number)
        self._suspect_hooks: Sequence[str] = ()
        self._late: escapes.LateChanges | None = None

    # Forward

    def begin(self, seed: int) -> None:
        """Start the micro-batch's random stream."""
        self._seed = seed
        randomness.seed_all(seed, self._context.device)

    def receive(self, handover: Handover, tensors: Sequence[Tensor]) -> None:
        """Any chunk but the first calls this in place of `begin`."""
        model = self._context.model
        self._inbox = _Inbox(handover, tensors, self.gradients, self._context)
        self._received_count = len(tensors)
        self._kept_attributes = dict(handover.kept_attributes)
        self._effects.acting_hooks.update(handover.acting_hooks)
        self._effects.cache_entries.update(handover.cache_entries)
        self._context.snapshots.note_cache_entries(handover.cache_entries)
        self._suspect_hooks = handover.suspect_hooks
        for name in handover.suspect_hooks:
            hooks.watch_hooks(model.get_submodule(name), partial(hooks.refuse_acting_hook, name), self._stack)
        attributes.forbid_reading(model, self._context.stale, self._while_replaying)
        self.begin(handover.seed)

    def call(
        self, part: ModelPart, name: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """This runs in place of each outermost call of a module that has a place in the pipeline."""
        if self._outgoing is not None:  # The model has caught the exception, and gone on.
            raise StopAtSplitPoint
        if torch_compat.in_function_forward():
            raise GradloomError(
                f"{name} runs inside a custom autograd function, such as reentrant checkpointing, which pp can't "
                "split. Pass use_reentrant=False, or use recompute=True."
            )
        arguments = placeholders.by_key(args, kwargs)
        compute = partial(run, *args, **kwargs)
        if not self._calls:
            self._check_start(name, arguments)
        if self._inbox is not None:
            if len(self._calls) < len(self._inbox.handover.calls):
                return self._replay(self._inbox, part, name, compute, arguments)
            self._resume(self._inbox, name, arguments)
        if origin := first_remote_origin(arguments):
            raise remote_value_error(name, origin)
        if self._context.number in part.chunks:
            return self._compute(part, name, compute, arguments)
        if self._context.number > part.chunks[-1]:
            remedy = "Blocks must run once and in order" if part.is_block else "Name it in pp_shared="
            raise GradloomError(
                f"{name} is called after {self._calls[-1].name}, but is on an earlier stage of the pipeline. {remedy}, "
                "and the loss function must call the model only once. Otherwise use pp=1."
            )
        self._outgoing = self._hand_over(name, arguments)
        raise StopAtSplitPoint

    def end(self, result: Any) -> tuple[Handover, list[Tensor]] | None:
        """Call this once the loss function has returned or been stopped. It returns what goes to the next chunk."""
        context = self._context
        if self._inbox is not None:
            raise _out_of_step("the loss function's end", self._inbox.handover.stopped_at)
        if not context.is_last and self._outgoing is None:
            raise GradloomError("The loss function ended before the last stage's blocks had run. Under pp, all must.")
        if origin := first_remote_origin([result, getattr(result, "metrics", None)]):
            raise remote_value_error("the loss", origin)
        if self._late is not None:
            stale = self._late.check(set().union(*context.changing.values()), self._effects.acting_hooks)
            context.stale.update(attributes.values_at(context.model, stale))
        if self._careful:
            for name, buffer in context.model.named_buffers():
                module, _, key = name.rpartition(".")
                if (origin := origin_in_memory(buffer)) and (module, key) not in self._kept_attributes:
                    raise remote_value_error(name, origin)
        roots = tensors_in(result[0] if context.is_last else self._roots)
        escapes.check_trained(roots, context.model, context.leaves, self._seed)
        self.gradients += [None] * self._received_count
        # This object lives until the backward, and must keep no activation.
        outgoing = self._outgoing
        self._outgoing = self._late = self._at_start = None
        self._returned.clear()
        self._added.clear()
        self._carried.clear()
        return outgoing

    def _check_start(self, name: str, arguments: Arguments) -> None:
        """At the first call, check that the loss function has done the same here as in the previous chunk."""
        assert self._at_start is not None
        self._early_changes = self._early.note(self._at_start)
        self._early_values = self._early.values()
        self._inputs = self._input_check.summarise(arguments)
        if self._inbox is not None:
            handover = self._inbox.handover
            escapes.compare_early_changes(self._early_changes, handover.early_changes)
            checksums = None if handover.input_checksums is None else self._inbox.tensors[handover.input_checksums]
            self._input_check.compare(name, self._inputs, Inputs(handover.input_origins, checksums), self._careful)

    def _replay(
        self, inbox: _Inbox, part: ModelPart, name: str, compute: Callable[[], Any], arguments: Arguments
    ) -> Any:
        number = len(self._calls)
        call = inbox.handover.calls[number]
        if call.name != name:
            raise _out_of_step(name, call.name)
        tensors: list[Tensor] = []
        if part.shared and not first_remote_origin(arguments):
            result = compute()
        else:
            inbox.upstream |= {
                id(x): x for x in tensors_in(arguments) if x.requires_grad and not isinstance(x, RemoteTensor)
            }
            result, added = placeholders.unflatten(call.result, arguments, partial(inbox.result_tensor, number, name))
            Additions(arguments).put_back(added)
            self._added |= {id(tensor): tensor for tensor in tensors_in(added)}
            _, tensors = placeholders.flatten((result, added), arguments, self._context.device)
        if call.random_state:
            randomness.set_random_state(self._context.device, call.random_state)
        self._record(part, call, tensors)
        return result

    def _resume(self, inbox: _Inbox, name: str, arguments: Arguments) -> None:
        context = self._context
        if name != inbox.handover.stopped_at:
            raise _out_of_step(name, inbox.handover.stopped_at)
        self._while_replaying.close()
        inbox.deliver(arguments)
        attributes.show_as_remote(context.model, self._kept_attributes, context.modules, context.device, self._stack)
        self._inbox = None
        assert self._at_start is not None
        self._late = escapes.LateChanges(context.snapshots, context.number, self._at_start)

    def _compute(self, part: ModelPart, name: str, compute: Callable[[], Any], arguments: Arguments) -> Any:
        """The last chunk has no one to tell, so it neither watches its calls nor records the generators."""
        is_last = self._context.is_last
        device = self._context.device
        self.computed.add(part.name)
        state_before = [] if is_last else randomness.random_state(device)
        additions = Additions(arguments)
        if is_last and not part.shared:
            result = compute()
        else:
            result = self._compute_watched(part, name, partial(additions.taken_from, compute), arguments)
            additions.put_back(additions.entries)
            self._added |= {id(tensor): tensor for tensor in tensors_in(additions.entries)}
        if getattr(result, "is_deferred", False) or (is_last and not part.is_block):
            self._calls.append(RecordedCall(name, (None, {}), []))
            return result
        if origin := first_remote_origin(result):
            raise remote_value_error(name, origin)
        returned_by = None if is_last else name
        structure, tensors = placeholders.flatten((result, additions.entries), arguments, device, returned_by)
        drawn = [] if is_last else randomness.changed_state(device, state_before)
        self._record(part, RecordedCall(name, structure, drawn), tensors)
        return result

    def _compute_watched(self, part: ModelPart, name: str, compute: Callable[[], Any], arguments: Arguments) -> Any:
        """Note what a call does besides returning, since later chunks will not see that."""
        context = self._context
        result, changed = self._effects.call(part, name, compute, arguments)
        # An attribute that has ever changed counts, since it may now have been given the value that it had.
        changing = context.changing.setdefault(part.name, set())
        changing |= changed
        for attribute, value in attributes.values_at(context.model, changing).items():
            if part.shared and context.number > 0 and tensors_in(value):
                raise GradloomError(f"{name} keeps state in {attribute[1]}, and runs on several stages. Use pp=1.")
            self._kept_attributes[attribute], _ = placeholders.flatten(value, {})
        return result

    def _record(self, part: ModelPart, call: RecordedCall, tensors: Sequence[Tensor]) -> None:
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, RemoteTensor):
                if self._context.number < part.carried_to:
                    self._carried.append(tensor)
                returned = _Returned(weakref.ref(tensor), torch_compat.any_version(tensor), (len(self._calls), index))
                self._returned[id(tensor)].append(returned)
        self._calls.append(call)

    def _as_returned(self, tensor: Tensor) -> list[_Returned]:
        """Return the places of this very tensor in the modules' results."""
        return [returned for returned in self._returned.get(id(tensor), ()) if returned.tensor() is tensor]

    def _hand_over(self, name: str, arguments: Arguments) -> tuple[Handover, list[Tensor]]:
        inner_axis = self._context.inner_axis
        suspect_hooks = sorted({*self._suspect_hooks, *self._effects.check(self._kept_attributes)})
        sent: list[Tensor] = []
        indices: dict[int, int] = {}

        def send(tensor: Tensor) -> int:
            if id(tensor) not in indices:
                indices[id(tensor)] = len(sent)
                sent.append(tensor)
            return indices[id(tensor)]

        argument_indices = {path: send(tensor) for path, tensor in self._arguments_to_send(arguments)}
        for tensor in self._carried:
            send(tensor)
        results = {
            returned.place: index
            for index, tensor in enumerate(sent)
            for returned in self._as_returned(tensor)
            if returned.version == torch_compat.any_version(tensor)
        }
        input_checksums = None if self._inputs.checksums is None else send(self._inputs.checksums)
        collected, collected_tensors = placeholders.flatten(collected_outputs(), {})
        collected_indices = [send(tensor) for tensor in collected_tensors]
        shardings = [inner_axis.sharding_of(x) or (AS_COMPUTED if id(x) in self._added else None) for x in sent]
        for index, tensor in enumerate(sent):
            root = None
            if tensor.requires_grad:
                with torch.enable_grad():
                    root = SentActivation.apply(tensor, self._gradients_from_next, index)
                    inner_axis.on_send(root, shardings[index])
            self._roots.append(root)
        handover = Handover(
            seed=self._seed,
            calls=self._calls,
            stopped_at=name,
            arguments=argument_indices,
            results=results,
            requires_grad=[tensor.requires_grad for tensor in sent],
            shardings=shardings,
            collected=collected,
            collected_indices=collected_indices,
            kept_attributes=self._kept_attributes,
            input_origins=self._inputs.origins,
            input_checksums=input_checksums,
            early_changes=self._early_changes,
            cache_entries=self._effects.cache_entries,
            suspect_hooks=suspect_hooks,
            acting_hooks=sorted(self._effects.acting_hooks),
        )
        return handover, sent

    def _arguments_to_send(self, arguments: Arguments) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
        """Yield the tensors that may be remote in the next chunk. It makes the rest, such as masks, for itself."""
        tensors = [(path, x) for path, x in tensors_by_path(arguments) if x.device == self._context.device]
        if not tensors:
            return
        first_path, first = tensors[0]
        for path, tensor in tensors:
            is_hidden_state = path[0] == first_path[0] or (tensor.shape, tensor.dtype) == (first.shape, first.dtype)
            if is_hidden_state or tensor.requires_grad or self._as_returned(tensor):
                yield path, tensor

    # Backward

    def roots(self, has_gradient: Sequence[bool], gradients: Sequence[Tensor]) -> list[Tensor]:
        """Take the next chunk's gradients for the sent tensors, and return the scalars from which backward starts."""
        remaining = iter(gradients)
        self._gradients_from_next += [next(remaining) if has else None for has in has_gradient]
        return [root for root, has in zip(self._roots, has_gradient, strict=True) if has and root is not None]

    def as_in_forward(self) -> AbstractContextManager[None]:
        """Return a context for backward, in which recomputed blocks read what the loss function had set for them."""
        return self._early.restored(self._early_values)


def _out_of_step(here: str, there: str) -> GradloomError:
    return GradloomError(
        f"One stage of the pipeline came to {here}, where the stage before it came to {there}. Give all stages the "
        "same micro-batches and loss function, and put the model in the same mode on all."
    )
