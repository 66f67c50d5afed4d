"""Reading full weights and optimizer state on one rank, without a collective.

Each rank serves its shards through a `PeerServer`. A reader must get the state that its own program has reached, so all
ranks count their *changes*, which are updates and loads:

- A rank that has made fewer changes than the reader answers once it has caught up.
- A rank starts no change while it is being read.
- A rank can't be a step ahead, since a step's gradient needs the reader. If it has begun a change that the reader has
  not, as when that reads between backward and the update, the read raises. If that read happens to come in time, the
  reader's update raises, so that such a script doesn't fail only now and then.
- An in-place edit outside of `engine.gathered()` is not counted. Where each rank has another part of the weights, no
  reader knows whether the others have made it yet, so a rank whose `EditWatch` finds one refuses the read.

On a GPU, a rank may be stuck in the next step's collective while it is read. So the server launches no kernel and
allocates no device memory: it copies flat shards to the host on a stream of its own, and does all else there.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradloom.comm.mesh import Mesh
from gradloom.comm.peer_server import Channel, PeerServer, introduce
from gradloom.core.boxes import Box
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.param_state import ParamState
from gradloom.sharding.edits import EditWatch

WEIGHT = "weight"
_POLL_SECONDS = 0.002
_CLOSE_SECONDS = 1.0
_WHEN_TO_READ = "Read them after the step's last optimizer.step(), or before backward."

States = dict[str, dict[str, Any]]
"""Values by the parameter's name and then by their own, such as `exp_avg`."""
ToHost = Callable[[Tensor], Tensor]


class _Part(NamedTuple):
    """A box of one of a parameter's tensors, or without a box, a value that is not sharded."""

    name: str
    key: str
    box: Box | None
    value: Any


class _Shards:
    """What the server's thread sees. It refers to no parameter, so that it keeps no engine alive."""

    def __init__(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        self.entries = {
            entry.spec.name: replace(entry, param=None, grad=None)  # type: ignore[arg-type]
            for entry in entries
        }
        self.exact_weight: Callable[[ParamState, ToHost], Tensor] = lambda entry, to_host: to_host(entry.master)
        self.optimizers: dict[int, States] = {}
        self.condition = threading.Condition()
        self.started = 0
        self.finished = 0
        self.readers = 0
        self.watch = EditWatch(())
        self.device = mesh.device
        self.ready: torch.cuda.Event | None = None
        """Follows the latest change on the device."""
        self._stream: torch.cuda.Stream | None = None

    def _to_host(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor.detach()
        with torch.cuda.device(self.device):
            self._stream = self._stream or torch.cuda.Stream(self.device)
            if self.ready is not None:
                self._stream.wait_event(self.ready)
            with torch.cuda.stream(self._stream):
                return tensor.detach().cpu()

    def parts(self, optimizer: int | None, names: Sequence[str], to_host: ToHost, blocks: int) -> Iterator[_Part]:
        """Yields what this rank has the first copy of: weights, or one optimizer's state.

        The reader has ended so many `engine.gathered()` blocks.
        """
        for name in names:
            entry = self.entries[name]
            if not entry.spec.primary or entry.spec.span[0] == entry.spec.span[1]:
                continue
            if optimizer is None:
                weight = self.exact_weight(self.watch.current(entry), to_host)
                # On a CPU that may be the live shard, which the main thread could edit while it is being sent.
                values = {WEIGHT: weight.clone() if weight.data_ptr() == entry.master.data_ptr() else weight}
                self.watch.check(name, to_host, blocks)
            else:
                values = self.optimizers.get(optimizer, {}).get(name, {})
            for key, value in values.items():
                if isinstance(value, Tensor):
                    value = to_host(value)
                if isinstance(value, Tensor) and value.shape == entry.master.shape:
                    yield from (_Part(name, key, piece.box, piece.tensor) for piece in entry.spec.owned(value))
                elif isinstance(value, int | float | None) or (isinstance(value, Tensor) and not value.ndim):
                    yield _Part(name, key, None, value)
                else:
                    raise GradloomError(f"The optimizer's {key} for {name} is not elementwise. Use engine.save.")

    async def answer(self, channel: Channel, request: Any) -> None:
        changes, blocks, optimizer, names = request
        while self.finished < changes or self.watch.blocks < blocks:
            await asyncio.sleep(_POLL_SECONDS)
        with self.condition:
            is_ahead = self.started > changes
            self.readers += 1
        try:
            if is_ahead:
                raise GradloomError(f"It has already changed its weights. {_WHEN_TO_READ}")
            for name, key, box, value in self.parts(optimizer, names, self._to_host, blocks):
                if isinstance(value, Tensor):
                    await channel.send([name, key, box, str(value.dtype).removeprefix("torch."), None])
                    await channel.send_bytes(_memory(value.contiguous()))
                else:
                    await channel.send([name, key, None, None, value])
            await channel.send(None)
        except (GradloomError, RuntimeError) as error:
            await channel.send(str(error))
        finally:
            with self.condition:
                self.readers -= 1
                self.condition.notify_all()


class ShardServer:
    """Serves this rank's shards, and reads the other ranks'. Making one is collective, and nothing else is."""

    def __init__(self, entries: Sequence[ParamState], mesh: Mesh) -> None:
        self._mesh = mesh
        self._shards = _Shards(entries, mesh)
        self._depth = 0
        self._is_closed = False
        self._was_read = False
        """Whether this rank has read the others since the last gradient was reduced."""
        self.optimizer_numbers = count()
        """All ranks make their optimizers in the same order."""
        self.optimizer_states: Callable[[], dict[int, States]] = dict
        self._server = None
        # Of a frozen weight that the compute dtype rounds, only the first replica keeps the exact values.
        is_needed = mesh.size > 1 and any(entry.is_sharded or not entry.trainable for entry in entries)
        if is_needed and not mesh.has_peers:  # A simulation still counts the messages.
            introduce(mesh, lambda host: (host, 0))
        elif is_needed:
            has_stages = mesh.layout.pp > 1
            self._shards.watch = EditWatch([entry for entry in entries if has_stages or entry.spec.is_model_parallel])
            self._server = PeerServer(mesh, self._shards.answer)
            self._server.before_exit = partial(_disconnect, weakref.ref(mesh))
            weakref.finalize(self, self._server.leave).atexit = False

    def start(self, exact_weight: Callable[[ParamState, ToHost], Tensor]) -> None:
        """`exact_weight` gives a flat shard on the host at full precision. It may not refer to the engine."""
        with self.changing():
            self._shards.exact_weight = exact_weight

    def close(self, *, at_once: bool = False) -> None:
        """Ends this rank's reads. Unless `at_once`, it still answers in the background until all ranks have closed."""
        self._is_closed = True
        self._shards.watch.close()
        if self._server is not None and at_once:
            self._server.stop()
        elif self._server is not None:
            self._server.leave(_CLOSE_SECONDS)
        self._server = None

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Surrounds a change of masters or of optimizer state that all ranks make."""
        if self._server is None or self._depth:
            yield
            return
        shards = self._shards
        with shards.condition:
            shards.started += 1
            if not shards.condition.wait_for(lambda: not shards.readers, self._mesh.timeout):
                raise RankError("A rank that reads this one's shards for a state dict has stalled.")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            shards.optimizers = self.optimizer_states()
            shards.watch.reset(self._mark_ready, after_block=False)
            shards.finished += 1

    def note_edits(self) -> None:
        """All ranks call this when the user's edits of gathered weights have reached the shards."""
        if self._server is not None:
            self._shards.watch.reset(self._mark_ready, after_block=True)

    def note_gradient(self) -> None:
        """The ranks have reduced a gradient, which none could do while another was still reading."""
        self._was_read = False

    def check_update(self) -> None:
        """Raises if this rank has read the others at a time when they could already start this update."""
        if self._was_read:
            self._was_read = False
            raise GradloomError(
                "Sharded weights or optimizer state were read between backward and optimizer.step(), when another rank "
                f"may have updated its shards already. {_WHEN_TO_READ}"
            )

    def _mark_ready(self) -> None:
        if self._mesh.device.type == "cuda" and not self._mesh.capturing:
            self._shards.ready = torch.cuda.current_stream(self._mesh.device).record_event()

    def read(self, entries: Sequence[ParamState], optimizer: int | None = None) -> States:
        """Returns full CPU tensors: these parameters' weights under `WEIGHT`, or their state in one optimizer."""
        if not entries:
            return {}
        if self._is_closed and self._mesh.size > 1:
            raise GradloomError(
                f"{entries[0].spec.name} is on other ranks, and can't be read after close() or stop_serving()."
            )
        names = [entry.spec.name for entry in entries]
        states: States = {name: {} for name in names}
        watch = self._shards.watch
        if optimizer is not None:
            self._shards.optimizers = self.optimizer_states()
        else:
            watch.check_versions()
            # An edit of this stage's weights may stand for one of all stages'.
            for name in self._shards.entries if self._mesh.layout.pp > 1 else names:
                watch.check(name, lambda tensor: tensor.to(self._mesh.device), watch.blocks)
        # The server's thread fills these tensors too, and it is not in inference mode.
        with torch.inference_mode(False):
            for part in self._shards.parts(optimizer, names, lambda tensor: tensor.detach().cpu(), watch.blocks):
                self._place(states, part)
        if self._server is not None:
            self._server.call(self._read_peers(self._server, states, optimizer))
            self._was_read = True
        return states

    def _place(self, states: States, part: _Part) -> None:
        state = states[part.name]
        if part.box is None:
            state.setdefault(part.key, part.value.clone() if isinstance(part.value, Tensor) else part.value)
            return
        if part.key not in state:
            state[part.key] = part.value.new_zeros(self._shards.entries[part.name].spec.shape)
        full = state[part.key] = state[part.key].to(torch.promote_types(state[part.key].dtype, part.value.dtype))
        full[part.box.slices] = part.value

    async def _read_peers(self, server: PeerServer, states: States, optimizer: int | None) -> None:
        request = [self._shards.finished, self._shards.watch.blocks, optimizer, list(states)]
        mesh = self._mesh
        # Each rank starts with its neighbour, so that ranks which all read don't all ask the same one.
        for rank in ((mesh.rank + step) % mesh.size for step in range(1, mesh.size)):
            try:
                async with server.request(rank, "read", request) as channel:
                    while part := await _receive_part(channel, mesh.timeout):
                        self._place(states, part)
            except (OSError, GradloomError) as error:
                reason = str(error) or "It didn't answer in time."
                raise RankError(f"Rank {mesh.rank} can't read the shards of rank {rank}: {reason}") from None


async def _receive_part(channel: Channel, seconds: float) -> _Part | None:
    async with asyncio.timeout(seconds):
        header = await channel.receive()
        if isinstance(header, str):
            raise GradloomError(header)
        if header is None:
            return None
        name, key, bounds, dtype, value = header
        box = Box(*map(tuple, bounds)) if bounds else None
        if dtype is not None:
            value = torch.empty(box.size if box else (), dtype=getattr(torch, dtype), device="cpu")
            await channel.receive_into(_memory(value))
        return _Part(name, key, box, value)


def _memory(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _disconnect(reference: "weakref.ref[Mesh]") -> None:
    """A rank that waits at its exit must not look alive to one that needs it for a step."""
    if (mesh := reference()) is not None:
        mesh.disconnect()
