"""Random numbers: equal on all tensor-parallel ranks where activations are replicated, and different where
they are sharded.

Both streams live in the default generator, and each seed is a hash of the state before it. So recompute, which
restores only that generator, draws the same masks, and a checkpoint has nothing else to save.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradloom.comm.mesh import Mesh
from gradloom.core import compiler_compat, torch_compat
from gradloom.core.errors import GradloomError, RankError
from gradloom.core.seeds import default_generators, derive_seed
from gradloom.tensor_parallel.placements import TP

GRAPH_BLOCKER = (
    "the model draws random numbers (dropout) under tensor parallelism, which reseeds the generator from the host"
)


class RngTracker:
    """Switches the default generator between the stream that all ranks share and this rank's own."""

    def __init__(self, mesh: Mesh, expected: Callable[[], bool]) -> None:
        """`expected` says whether the model, as it is now, is known to draw."""
        self._mesh = mesh
        self._host = mesh.host_group(TP)
        self._expected = expected
        self.depth = 0
        """How many `shared` blocks are open."""
        self._rank = mesh.index(TP)
        self._generators = default_generators(mesh.device)[::-1]
        """The device's own generator is the first."""
        self.switching: bool | None = None
        """Whether `use` acts in the running block. It is None outside of all blocks."""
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
        """Return the seeds that this rank proposes for `shared`."""
        if self._mesh.capturing:
            if self.drew:
                raise GradloomError(f"Can't capture a CUDA graph: {GRAPH_BLOCKER}.")
            return []
        return [derive_seed(generator.get_state()) for generator in self._generators]

    @property
    def may_draw(self) -> bool:
        return self._drew_anywhere or self._expected()

    def agreed(self, seeds: list[int] | None) -> list[int]:
        """Return the seeds for `shared`. While the model draws nothing, the ranks exchange no `seeds`. If it starts
        to draw after all, it gets seeds that follow from the last exchange."""
        self._agreed = [derive_seed(seed, "later") for seed in self._agreed] if seeds is None else seeds
        return self._agreed

    @contextmanager
    def shared(self, seeds: Sequence[int]) -> Iterator[None]:
        """Run a model on the stream that its ranks agreed on. The user's generator moves only if the model draws."""
        generators = self._generators[: len(seeds)]
        before = [generator.get_state() for generator in generators]
        for generator, seed in zip(generators, seeds, strict=True):
            generator.manual_seed(derive_seed(seed, self._mesh.data_rank) if generator is generators[0] else seed)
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

    def enclose(self, draws: bool, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a block or a region, and then return to the stream of before.

        Reseeding breaks a compiled graph, so there `use` acts only if the outermost block or region `draws`.
        """
        # After a graph break, a function with `try` runs uncompiled. So this is decided in one that has none.
        return self._enclose(draws or not torch.compiler.is_compiling(), fn, args, kwargs)

    def _enclose(self, switching: bool, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer = self.switching
        own = self.own
        if outer is None:
            self.switching = switching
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
        generator = self._generators[0]
        self.own = own
        if own:
            self._shared = generator.get_state()
            self._since = torch_compat.autograd_clock()
            self._seeded = generator.manual_seed(derive_seed(self._shared, self._rank)).get_state()
        elif torch.equal(generator.get_state(), self._seeded):  # Nothing was drawn.
            generator.set_state(self._shared)
        else:
            generator.manual_seed(derive_seed(self._shared, "next"))
            if torch_compat.graph_task_id() < 0:
                self.private_draws.append(range(self._since, torch_compat.autograd_clock()))

    def _check_alike(self) -> None:
        if self._host.first_to_differ(str(self.seeds()[0]), "the check of random states") is not None:
            raise RankError(
                "A block with dropout was called outside the model's forward, and the tensor-parallel ranks' random "
                "states differ, so their masks would. Call the model itself, or seed those ranks alike."
            )


_switch = compiler_compat.never_compiled(RngTracker.switch)


class LoraDropoutForward:
    """LoRA's dropout acts on a layer's input, but runs after the base layer has chosen the stream for its output."""

    def __init__(self, module: nn.Module, rng: RngTracker, own: bool, restores: bool = False) -> None:
        """`restores` is for an adapter whose factors aren't sharded layers, and so choose no stream themselves."""
        self.inner = module.forward
        self.rng = rng
        self.own = own
        self.restores = restores

    def forward(self, input: Tensor) -> Tensor:
        before = self.rng.own
        self.rng.use(self.own)
        out = self.inner(input)
        if self.restores:
            self.rng.use(before)
        return out
