"""torch's deterministic mode, for only as long as one engine's model runs."""

from typing import Any

import torch
from torch import nn

from gradloom.model.patches import Patches


class Determinism:
    """A context manager that turns deterministic algorithms on, and restores the user's settings. It may nest."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._saved: list[tuple[int, bool]] = []

    def __enter__(self) -> None:
        if self._enabled:
            self._saved.append((torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark))
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False

    def __exit__(self, *_: Any) -> None:
        if self._saved:
            mode, benchmark = self._saved.pop()
            torch.backends.cudnn.benchmark = benchmark
            torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)

    def attach(self, model: nn.Module, patches: Patches) -> None:
        """Enter this context in every forward, also in a hand-written loop, since forward picks backward's kernels."""
        if self._enabled:
            patches.before(model, lambda *_: self.__enter__())
            patches.after(model, lambda *_: self.__exit__(), always_call=True)
