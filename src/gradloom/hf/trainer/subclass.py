"""parallel_trainer(): the one line that a Trainer script needs."""

import inspect
from contextlib import nullcontext
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any, TypeVar

from gradloom.core.config import Layout
from gradloom.core.errors import UsageError
from gradloom.engine.build import parallelize
from gradloom.hf.trainer.refusals import is_grpo
from gradloom.hf.trainer.regroup import regroup_completions, stock_kind
from gradloom.hf.trainer.trl_hooks import connect_vllm, gathering_from_data_ranks, loading_on_meta

T = TypeVar("T")


def parallel_trainer(cls: type[T], layout: Layout = Layout(), **options: Any) -> type[T]:  # noqa: B008 - it is frozen
    """A subclass of `cls`, which is `transformers.Trainer` or derives from it, that trains on an engine. `options` are
    those of `parallelize`. An instance has its engine as `.engine`."""
    if find_spec("accelerate") is None:
        raise UsageError("transformers' Trainer needs accelerate: pip install accelerate.")
    from transformers import Trainer

    from gradloom.hf.trainer.trainer import EngineTrainer

    if not (isinstance(cls, type) and issubclass(cls, Trainer)) or issubclass(cls, EngineTrainer):
        raise UsageError(f"parallel_trainer takes transformers.Trainer or a plain subclass of it, not {cls!r}.")
    if not isinstance(layout, Layout):
        raise UsageError(f"layout must be a gradloom.Layout, not {layout!r}.")
    if unknown := options.keys() - list(inspect.signature(parallelize).parameters)[2:]:
        raise UsageError(f"parallel_trainer takes the options of parallelize, and {min(unknown)!r} is none.")
    # Just ahead of Trainer, so that a subclass's own methods come first and their `super()` calls reach ours.
    bases = (EngineTrainer,) if cls is Trainer else (cls, EngineTrainer)
    settings = {"_gradloom_class": cls, "_gradloom_layout": layout, "_gradloom_options": options}
    made: Any = type(cls.__name__, bases, settings)

    @wraps(cls.__init__)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        with loading_on_meta(cls, options["weights"]) if options.get("weights") is not None else nullcontext():
            super(made, self).__init__(*args, **kwargs)
        engine = self._start_engine()
        if (generation := getattr(self, "vllm_generation", None)) is not None:
            connect_vllm(generation, engine)

    made.__init__ = init
    for name in ("_load_from_checkpoint", "_load_best_model"):
        if getattr(cls, name) is not getattr(Trainer, name):
            setattr(made, name, _on_plain_weights(getattr(cls, name), name))
    if is_grpo(cls):
        made._prepare_inputs = gathering_from_data_ranks(_with_groups_together(made._prepare_inputs))
    return made


def _with_groups_together(prepare: Any) -> Any:
    """GRPO's `_prepare_inputs` fills a buffer of micro-batches whenever it generates, and returns one of them."""

    @wraps(prepare)
    def wrapped(self: Any, inputs: Any) -> Any:
        before = self._buffered_inputs
        batch = prepare(self, inputs)
        buffer = self._buffered_inputs
        if buffer is before or batch is not buffer[0] or stock_kind(self) != "GRPOTrainer":
            return batch
        self._buffered_inputs = regroup_completions(self, buffer)
        return self._buffered_inputs[0]

    return wrapped


def _on_plain_weights(load: Any, name: str) -> Any:
    @wraps(load)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        self._run_own_loader(name, partial(load, self, *args, **kwargs), next(iter((*args, *kwargs.values())), None))

    return wrapped
