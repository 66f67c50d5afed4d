"""Random numbers: equal on all tensor-parallel ranks where activations are whole, and different where they are cut.

Both streams live in the default generator, and each seed is a hash of the state before it. So recompute, which
restores only that generator, draws the same masks, and a checkpoint has nothing else to save.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.seeds import derive_seed
from gradloom.model.layers import dropout_rates
from gradloom.tensor_parallel.cuts import TP

GRAPH_BLOCKER = (
    "the model draws random numbers (dropout) under tensor parallelism, which reseeds the generator from the host"
)


def has_dropout(module: nn.Module) -> bool:
    return any(dropout_rates(module))


class RngTracker:
    def __init__(self, mesh: Mesh, expected: Callable[[], bool]) -> None:
        """`expected` says whether the model, as it is now, is known to draw."""
        self._mesh, self._host, self._expected = mesh, mesh.host_group(TP), expected
        self.depth = 0
        """How many `shared` blocks are open."""
        self._rank, self._data_rank = mesh.index(TP), mesh.data_rank
        self._generators = [torch.default_generator]
        if mesh.device.type == "cuda":
            torch.cuda.init()
            self._generators.insert(0, torch.cuda.default_generators[mesh.device.index])
        self.switching: bool | None = None
        """Whether `use` acts in the running block. None outside of any."""
        self.own = False
        self.drew = False
        """Whether the model has ever drawn a number on the device."""
        self.private_draws: deque[range] = deque(maxlen=4096)
        """When, on autograd's clock, this rank drew from its own stream."""
        self._shared = self._seeded = torch.empty(0, device="cpu")
        self._since = 0
        self._agreed: list[int] = []
        self._drew_anywhere = False

    def seeds(self) -> list[int]:
        """What this rank proposes for `shared`."""
        if self._mesh.capturing:
            if self.drew:
                raise GradloomError(f"Can't capture a CUDA graph: {GRAPH_BLOCKER}.")
            return []
        return [derive_seed(generator.get_state()) for generator in self._generators]

    @property
    def may_draw(self) -> bool:
        return self._drew_anywhere or self._expected()

    def agreed(self, seeds: list[int] | None) -> list[int]:
        """The seeds for `shared`. The ranks don't ask each other while the model draws nothing, and should it start
        to, it has seeds that follow from the last that they agreed on."""
        self._agreed = [derive_seed(seed, "later") for seed in self._agreed] if seeds is None else seeds
        return self._agreed

    @contextmanager
    def shared(self, seeds: Sequence[int]) -> Iterator[None]:
        """Run a model on the stream that its ranks agreed on. The user's generator moves only if the model draws."""
        generators = self._generators[: len(seeds)]
        before = [generator.get_state() for generator in generators]
        for generator, seed in zip(generators, seeds, strict=True):
            generator.manual_seed(derive_seed(seed, self._data_rank) if generator is generators[0] else seed)
        seeded = [generator.get_state() for generator in generators]
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
            for generator, state, untouched in zip(generators, before, seeded, strict=True):
                drew = not torch.equal(generator.get_state(), untouched)
                generator.set_state(state)
                if drew:
                    torch.rand(1, device=generator.device, generator=generator)
                    self.drew |= generator is generators[0]
                    self._drew_anywhere = True

    def enclose(self, switching: bool, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a block or a region, and come back to the stream of before. The outermost decides whether `use` acts."""
        outer, own = self.switching, self.own
        self.switching = switching if outer is None else outer
        try:
            return fn(*args, **kwargs)
        finally:
            self.use(own)
            self.switching = outer

    def use(self, own: bool) -> None:
        """Draw from this rank's own stream from now on, or from the shared one."""
        if self.switching and own != self.own:
            _switch(self, own)

    def switch(self, own: bool) -> None:
        if self._mesh.capturing:
            return
        if own and not self.depth and torch_compat.graph_task_id() < 0 and self._expected():
            self._check_alike()
        generator, self.own = self._generators[0], own
        if own:
            self._shared, self._since = generator.get_state(), torch_compat.autograd_clock()
            self._seeded = generator.manual_seed(derive_seed(self._shared, self._rank)).get_state()
        elif torch.equal(generator.get_state(), self._seeded):
            generator.set_state(self._shared)
        else:
            generator.manual_seed(derive_seed(self._shared, "next"))
            if torch_compat.graph_task_id() < 0:
                self.private_draws.append(range(self._since, torch_compat.autograd_clock()))

    def _check_alike(self) -> None:
        if len(set(self._host.all_gather_object(self.seeds()[0], "the check of random states"))) > 1:
            raise RankError(
                "A block with dropout was called outside the model's forward, and the tensor-parallel ranks' random "
                "states differ, so their masks would. Call the model itself, or seed those ranks alike."
            )


_switch = compiler_compat.never_compiled(RngTracker.switch)
