"""Keeping ranks that run different modules from waiting for each other in different collectives."""

from typing import Any

from torch import nn

from gradloom.core import compiler_compat
from gradloom.engine.engine import Engine


class Turns:
    """A rank whose batch has no image skips the tower, and ends its forward while others still gather weights.

    It must go on serving those gathers before it enters a collective that the engine knows nothing of: one of the
    accelerator's, or of another model's engine.
    """

    def __init__(self) -> None:
        self._running: Engine | None = None

    def watch(self, engine: Engine) -> None:
        def before_forward(module: nn.Module, args: Any) -> None:
            self.begin(engine)

        engine.patches.before(engine.model, compiler_compat.never_compiled(before_forward))

    def begin(self, engine: Engine) -> None:
        """Call before `engine` runs. Collective if another one ran last."""
        if self._running is not engine:
            self.finish()
            self._running = engine

    def finish(self) -> None:
        """Returns once every rank has left the engine that ran last. Collective."""
        if self._running is not None:
            self._running.wait_for_ranks()
