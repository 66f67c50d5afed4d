"""Where each gradient goes, whether the next write overwrites or adds, and when it is complete.

A layer writes its weight gradient through the weight's *sink*, and returns None to autograd. Any other use of the
weight gives an ordinary gradient. Autograd's post-accumulate hook fires once, after all uses of either kind: it adds
in the ordinary gradient, and marks the weight complete. Nothing here communicates.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import count
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.param_records import record_of
from gradloom.core.ranges import named_range

_MAX_ORDINARY_BYTES = 32 << 20
FOREIGN_BACKWARD = (
    "A backward pass reached {} outside of its engine's step. For a loss that crosses several engines, call "
    "gradloom.backward(loss, engines) or loss.backward(). A loss function must only return its loss."
)


class Sink:
    """Where one weight's gradient goes.

    In a custom autograd function, get it with `gradient_sink(weight)` in forward. In backward, if it is `open`, write
    to it and return None for the weight. Otherwise return the gradient as usual.
    """

    def __init__(self, param: Tensor, name: str = "", unit: "UnitGrads | None" = None) -> None:
        self.param = param
        self.name = name
        self._unit = unit

    @property
    def running(self) -> "BackwardPass | None":
        """The backward pass of the engine that trains this weight."""
        return None if self._unit is None else self._unit.ledger.running

    @property
    def hooked(self) -> bool:
        """Whether a hook of the user's wants to see the gradient."""
        with torch_compat.no_torch_function():
            return torch_compat.gradient_hooks(self.param) != (0, 1)

    @property
    def open(self) -> bool:
        """Whether writing here is the same as returning the gradient to autograd."""
        if (running := self.running) is None:
            return False
        with torch_compat.no_torch_function():
            if not self.param.requires_grad or torch_compat.gradient_hooks(self.param) != (0, 1):
                return False
        return running.reaches_all() or torch_compat.gradient_destination(self.param) == "accumulated"

    def claim(self) -> tuple[Tensor, bool]:
        """Returns the weight-shaped buffer, and whether it holds garbage that must be overwritten, not added to."""
        if self._unit is None:
            raise RuntimeError("This gradient sink is not open. Check `sink.open`, and else return the gradient.")
        return self._unit.claim(self)

    def add(self, gradient: Tensor, scale: Tensor | float | None = None) -> None:
        """Add `gradient * scale`."""
        buffer, overwrite = self.claim()
        if overwrite and scale is not None and gradient.dtype == buffer.dtype:
            torch.mul(gradient, scale, out=buffer)
        elif overwrite:
            buffer.copy_(gradient)
            if scale is not None:
                buffer.mul_(scale)
        elif isinstance(scale, Tensor):
            buffer.addcmul_(gradient, scale)
        else:
            buffer.add_(gradient, alpha=1 if scale is None else scale)

    def borrow(self) -> Tensor | None:
        """Returns staging memory, if any is free, for a gradient that is computed in forward. See `add_borrowed`."""
        return None if self._unit is None else self._unit.borrow(self)

    def add_borrowed(self, gradient: Tensor, scale: Tensor) -> None:
        """Does `add`, without a copy if `gradient` came from `borrow`. It may change `gradient`."""
        if self._unit is None or not self._unit.take_back(self, gradient, scale):
            self.add(gradient, scale)

    def add_matmul(self, a: Tensor, b: Tensor) -> None:
        """Add `a @ b`, computed in the buffer's precision."""
        matmul_into(*self.claim(), a, b)

    def add_rows(self, indices: Tensor, rows: Tensor) -> None:
        """Add `rows[i]` to row `indices[i]`."""
        buffer, overwrite = self.claim()
        if overwrite:
            buffer.zero_()
        buffer.index_add_(0, indices.reshape(-1), rows.reshape(-1, *buffer.shape[1:]).to(buffer.dtype))


CLOSED = Sink(torch.empty(0, device="cpu"))


def gradient_sink(weight: Tensor) -> Sink:
    """Returns the sink for `weight`. That of a tensor which no engine trains is never open."""
    return record_of(weight).sink or getattr(weight, "_gradloom_sink", CLOSED)


def share_sink(placeholder: Tensor, sink: Sink) -> None:
    """Gives a weight's sink to a tensor whose gradient goes on to that weight as it is."""
    vars(placeholder)["_gradloom_sink"] = sink


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Even a `.to` that does nothing takes microseconds, and this runs several times for each layer.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Returns the dtype in which a GEMM runs on an operand of this dtype."""
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return dtype


def autocast(x: Tensor) -> Tensor:
    return cast(x, autocast_dtype(x.dtype, x.device))


def matmul_into(out: Tensor, overwrite: bool, a: Tensor, b: Tensor) -> None:
    """`out = a @ b` or `out += a @ b`, with no temporary of `out`'s size."""
    if not a.shape[1]:
        if overwrite:
            out.zero_()
        return
    beta = 0 if overwrite else 1
    if out.is_cuda and out.dtype == torch.float32 and a.dtype == b.dtype != out.dtype and _widens(out.device):
        torch.addmm(out, a, b, beta=beta, out_dtype=out.dtype, out=out)
    else:
        torch.addmm(out, cast(a, out.dtype), cast(b, out.dtype), beta=beta, out=out)


@cache
def _widens(device: torch.device) -> bool:
    """Whether a GEMM of bf16 operands can write fp32. torch refuses that before Ampere."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


class BackwardPass:
    """One micro-batch's backward. Sinks are open while it runs. `on_progress` hears of each unit that gets a gradient.

    With `defer`, weight-gradient GEMMs wait in `deferred` until the pass ends, and so do the reductions.
    """

    def __init__(self, last: bool, on_progress: Callable[["UnitGrads"], None], defer: bool = False) -> None:
        self.last = last
        self.on_progress = on_progress
        self.deferred: list[Callable[[], None]] | None = [] if defer else None
        self._task: int | None = None
        self._seed: Tensor | None = None
        self._selective = False

    def enter(self, seed: Tensor | None = None, selective: bool = False) -> None:
        """Must be the first thing that runs inside autograd, so that this pass can be told from nested ones.

        `seed` is the gradient of 1 that it starts from. A `selective` pass has `inputs=`.
        """
        self._task = torch_compat.graph_task_id()
        self._seed = seed
        self._selective = selective

    def take_deferred(self) -> list[Callable[[], None]]:
        """Hands the deferred GEMMs to the caller, who runs them at any time before the step's last pass."""
        if self.deferred is None:
            return []
        taken = self.deferred
        self.deferred = []
        return taken

    def reaches_all(self) -> bool:
        """Whether the running autograd call is known to accumulate into every weight that it meets."""
        return self._task == torch_compat.graph_task_id() and not self._selective

    def is_outermost(self) -> bool:
        return self._task == torch_compat.graph_task_id()

    def is_seed(self, gradient: Tensor) -> bool:
        """Whether a gradient is known to be 1, without reading the device."""
        return gradient is self._seed and not torch_compat.version(gradient)


class Staging(Protocol):
    """The memory into which a unit's gradients go."""

    def buffers(self) -> Sequence[Tensor]:
        """Returns each gradient's destination, which it may have to allocate."""

    def lend(self, member: int) -> Tensor | None:
        """Returns one gradient's place in memory that can become the destination, if there is none yet."""

    def adopt(self, lent: Tensor) -> bool:
        """Makes the memory of `lent` the destination, if there still is none."""


class UnitGrads:
    """The gradients of one unit, from the start of a pass until they are sealed for a reduction.

    A gradient reaches staging in one of three ways. A fused layer claims its buffer and writes there. An ordinary
    gradient is taken out of `.grad` when autograd has finished with it, and copied in together with the unit's others.
    One that a post-accumulate hook of the user's must see stays in `.grad`, as in plain PyTorch, until the last pass.
    """

    def __init__(self, ledger: "Ledger", name: str, params: Sequence[tuple[str, Tensor]], staging: Staging) -> None:
        self.ledger = ledger
        self.sinks = {Sink(param, param_name, self): i for i, (param_name, param) in enumerate(params)}
        self.finished_at = 0
        """When a gradient last arrived, on the ledger's clock."""
        self._staging = staging
        self._range = named_range(f"backward {name}")
        self._range_is_open = False
        self._sealed = False
        self._asked_autograd = False
        self._is_last_pass = False
        self._written: set[Sink] = set()
        """The sinks whose staging holds a gradient, to which the next write adds."""
        self._pending: set[Sink] = set()
        """The sinks that may still get a gradient in this pass."""
        self._ordinary: list[tuple[Sink, Tensor]] = []
        self._ordinary_bytes = 0
        self._in_grad: set[Sink] = set()

    def forget(self) -> None:
        for sink in self._in_grad:
            _take_grad(sink.param)
        self._in_grad = set()
        self._written = set()
        self._ordinary = []
        self._ordinary_bytes = 0
        self.finished_at = 0
        self._close_range()

    def resume(self) -> None:
        """Notes that staging holds sums, to which the next writes add."""
        self._written = set(self.sinks)

    def begin(self, last: bool) -> None:
        self._pending = set(self.sinks)
        self._is_last_pass = last
        self._sealed = False
        self._asked_autograd = False

    def claim(self, sink: Sink) -> tuple[Tensor, bool]:
        self._before_write(sink)
        overwrite = sink not in self._written
        self._written.add(sink)
        self.ledger.used.add(sink)
        return self._staging.buffers()[self.sinks[sink]], overwrite

    def borrow(self, sink: Sink) -> Tensor | None:
        return self._staging.lend(self.sinks[sink])

    def take_back(self, sink: Sink, gradient: Tensor, scale: Tensor) -> bool:
        """Makes borrowed memory the unit's staging, and scales the gradient in it. Returns whether that could be."""
        if self._sealed or torch_compat.keeps_graph() or not self._staging.adopt(gradient):
            return False
        buffer, _ = self.claim(sink)
        if not (sink.running and sink.running.is_seed(scale)):
            buffer.mul_(scale)
        return True

    def _before_write(self, sink: Sink) -> None:
        if self._sealed:
            raise GradloomError(
                f"A gradient for {sink.name} arrived after it had been sent for reduction. With activation "
                "checkpointing, pass use_reentrant=False; in a custom autograd function, pass the weight to apply()."
            )
        if not self._range_is_open:
            self._range_is_open = True
            self._range.start()

    def leave_in_grad(self, sink: Sink) -> None:
        self._in_grad.add(sink)

    def arrived(self, sink: Sink, hook: RemovableHandle, time: int) -> None:
        """Notes that autograd has finished with a weight. `hook` is the ledger's own post-accumulate hook on it."""
        self.finished_at = time
        is_only_hook = len(hook.hooks_dict_ref() or ()) == 1
        if is_only_hook:
            self._collect(sink)
        elif sink in self.ledger.used:
            raise GradloomError(
                f"The post-accumulate hook of {sink.name} would see only a part of its gradient. Register it between "
                "steps, and run every loss.backward() but a step's last inside engine.no_sync()."
            )
        else:
            self._before_write(sink)
            self.leave_in_grad(sink)
            if not torch_compat.run_hook_last(hook):
                return  # The user's hook is still to run, and ours then runs again.
        self._pending.discard(sink)
        if not self._pending or self._ordinary_bytes > _MAX_ORDINARY_BYTES or self.ledger.reentrant:
            self._move_to_staging()

    def _collect(self, sink: Sink) -> None:
        if (gradient := _take_grad(sink.param)) is not None:
            self._before_write(sink)
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            self._ordinary.append((sink, gradient))
            self._ordinary_bytes += gradient.nbytes

    def complete(self, overtaken: bool) -> bool:
        """Returns whether nothing more will arrive in this pass.

        A unit that a later one has `overtaken` may be waiting for an unused weight, so autograd is then asked, once.
        """
        if self._pending and overtaken and not self._asked_autograd:
            self._asked_autograd = True
            self._pending = {sink for sink in self._pending if torch_compat.gradient_destination(sink.param) != "none"}
        return not self._pending

    def _move_to_staging(self) -> None:
        """Moves the ordinary gradients that have arrived into staging, in at most two launches."""
        if self._ordinary:
            copies: list[tuple[Tensor, Tensor]] = []
            sums: list[tuple[Tensor, Tensor]] = []
            for sink, gradient in self._ordinary:
                buffer, overwrite = self.claim(sink)
                (copies if overwrite else sums).append((buffer, gradient))
            self._ordinary = []
            self._ordinary_bytes = 0
            with torch.no_grad():
                if copies:
                    torch._foreach_copy_([buffer for buffer, _ in copies], [gradient for _, gradient in copies])
                if sums:
                    torch._foreach_add_([buffer for buffer, _ in sums], [gradient for _, gradient in sums])
        if not self._pending:
            self._close_range()

    def end(self) -> None:
        """Notes that nothing more arrives in this pass."""
        self._pending = set()
        self._move_to_staging()
        while self._is_last_pass and self._in_grad:
            self._collect(self._in_grad.pop())
            self._move_to_staging()

    def _close_range(self) -> None:
        if self._range_is_open:
            self._range_is_open = False
            self._range.stop()

    def seal(self) -> None:
        """Makes all of staging valid for a reduction, by zeroing what was not written. The next write overwrites."""
        self.end()
        if len(self._written) < len(self.sinks):
            buffers = self._staging.buffers()
            torch._foreach_zero_([buffers[i] for sink, i in self.sinks.items() if sink not in self._written])
        self._written.clear()
        self._sealed = True


def _take_grad(param: Tensor) -> Tensor | None:
    with torch_compat.no_torch_function():
        if (gradient := param.grad) is not None:
            param.grad = None
    return gradient


class Ledger:
    """The gradients of all of an engine's units, and the pass that is running."""

    def __init__(self) -> None:
        self.running: BackwardPass | None = None
        self.used: set[Sink] = set()
        """The sinks written in this step."""
        self.reentrant = False
        """Reentrant checkpointing hides uses from autograd, so nothing is complete before the pass ends."""
        self._units: list[UnitGrads] = []
        self._hooks: dict[Sink, tuple[UnitGrads, RemovableHandle]] = {}
        self._clock = count(1)

    def add_unit(self, name: str, params: Sequence[tuple[str, nn.Parameter]], staging: Staging) -> UnitGrads:
        unit = UnitGrads(self, name, params, staging)
        self._units.append(unit)
        for sink in unit.sinks:
            record_of(sink.param).sink = sink
            # Weak references, because the garbage collector can't see a cycle that runs through a tensor's hook.
            notify = partial(_notify, weakref.ref(self), weakref.ref(sink))
            self._hooks[sink] = unit, sink.param.register_post_accumulate_grad_hook(notify)
        return unit

    def close(self) -> None:
        """Leaves the parameters to autograd."""
        for _, hook in self._hooks.values():
            hook.remove()

    def start_from_grad(self, param: Tensor) -> None:
        """Makes the step add to the `.grad` that the user has set."""
        sink = gradient_sink(param)
        unit, _ = self._hooks[sink]
        unit.leave_in_grad(sink)

    def begin_step(self) -> None:
        self.used.clear()
        for unit in self._units:
            unit.forget()

    def resume(self, params: Iterable[Tensor]) -> None:
        """Notes that these parameters already have a gradient in this step."""
        self.used.update(map(gradient_sink, params))

    def begin(self, backward: BackwardPass) -> None:
        self.running = backward
        for unit in self._units:
            unit.begin(backward.last)

    def stop(self) -> None:
        """Closes the sinks."""
        self.running = None

    def end(self) -> None:
        if self.running is not None:
            for write in self.running.deferred or ():
                write()
        self.stop()
        for unit in self._units:
            unit.end()

    def accumulated(self, sink: Sink) -> None:
        """Runs as autograd's post-accumulate hook, after the last use of a weight in a backward."""
        if (running := self.running) is None:
            _take_grad(sink.param)
            raise GradloomError(FOREIGN_BACKWARD.format(sink.name))
        if not self.reentrant and not running.is_outermost():
            self.reentrant = True
            warnings.warn(
                f"{sink.name} is under reentrant activation checkpointing, so gradients are reduced only when backward "
                "ends, which costs time and memory. Pass use_reentrant=False, or use recompute=True.",
                stacklevel=1,
            )
        unit, hook = self._hooks[sink]
        unit.arrived(sink, hook, next(self._clock))
        if self.reports_progress:
            running.on_progress(unit)

    @property
    def reports_progress(self) -> bool:
        """Whether a unit that looks complete can be reduced. With reentrant or deferred work, more may yet arrive."""
        return not self.reentrant and (self.running is None or self.running.deferred is None)


def _notify(ledger: Callable[[], Ledger | None], sink: Callable[[], Sink | None], _: Tensor) -> None:
    if (alive := ledger()) is not None and (living_sink := sink()) is not None:
        alive.accumulated(living_sink)
