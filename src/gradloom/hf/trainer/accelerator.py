"""The Trainer's accelerator, as it must be around an engine.

The model runs a plain loop, so `backward` and `no_sync` do what they always do. Its processes are the engine's data
ranks: ranks that are given the same batch count as one in sharding data, in scaling a loss and in gathering.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor, nn

from gradloom.core import compiler_compat
from gradloom.core.axes import Grid
from gradloom.core.config import Layout
from gradloom.engine.engine import Engine


class Turns:
    """Keeps ranks that run different modules from waiting for each other in different collectives.

    A rank whose batch has no image skips the tower, and ends its forward while others still gather weights.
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


class EngineAccelerator(Accelerator):
    _grid: Grid
    turns: Turns
    _start_engine: Callable[[], Engine]
    _start_frozen: Callable[[nn.Module, bool], None]

    @classmethod
    def convert(
        cls, accelerator: Any, layout: Layout, start: Callable[[], Engine], frozen: Callable[[nn.Module, bool], None]
    ) -> None:
        """Changes the accelerator's class in place, because the Trainer makes it in the middle of its own set-up."""
        accelerator._grid = Grid(layout, accelerator.num_processes)
        accelerator._start_engine = start
        accelerator._start_frozen = frozen
        accelerator.turns = Turns()
        accelerator.__class__ = cls
        if accelerator._copies > 1:
            accelerator.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return self._grid.ways(self._grid.layout.batch_axes)

    @property
    def process_index(self) -> int:
        return self._grid.index(self._grid.layout.batch_axes, self.state.process_index)

    @property
    def _copies(self) -> int:
        """The number of ranks that are given the same batch."""
        return self.state.num_processes // self.num_processes

    def _of_data_ranks(self, gathered: Any) -> Any:
        """Takes a tensor or a list that was gathered from all ranks, and keeps one copy of each data rank's share."""
        share = len(gathered) // self.state.num_processes
        parts = [gathered[rank * share : (rank + 1) * share] for rank in self._first_copies()]
        return torch.cat(parts) if isinstance(gathered, Tensor) else [item for part in parts for item in part]

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.turns.begin(self._start_engine())
        super().backward(loss, **kwargs)

    def wait_for_everyone(self) -> None:
        self.turns.finish()
        super().wait_for_everyone()

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self.turns.finish()
        return super().pad_across_processes(tensor, *args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        self.turns.finish()
        gathered = super().gather(tensor)
        return gathered if self._copies == 1 else recursively_apply(self._of_data_ranks, gathered)

    def gather_objects(self, items: list[Any]) -> list[Any]:
        """Joins the data ranks' lists."""
        self.turns.finish()
        return [item for part in self._of_data_ranks(gather_object([items])) for item in part]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            self.turns.finish()
        if self._copies == 1 or not use_gather_object:
            return super().gather_for_metrics(input_data, use_gather_object)
        items = self.gather_objects(input_data)
        state = self.gradient_state
        return items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        self.turns.finish()
        if self._copies > 1 and reduction == "sum" and self.state.process_index not in self._first_copies():
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def _first_copies(self) -> tuple[int, ...]:
        return self._grid.peers(self._grid.layout.batch_axes, 0)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._start_engine()  # A trainer may run its model while it is still being made.
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:
            data_loader.worker_init_fn = partial(seeding, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        self._start_frozen(model, evaluation_mode)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> Any:
        self._start_engine().own_optimizers(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        engine = self._start_engine()
        chosen = list(parameters)
        if set(map(id, chosen)) == {id(entry.param) for entry in engine.entries}:
            return engine.clip_grad_norm_(max_norm, norm_type)
        return super().clip_grad_norm_(chosen, max_norm, norm_type)
