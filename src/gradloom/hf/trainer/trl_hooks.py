"""What TRL's trainers do around the accelerator: load models, gather from all processes, and send weights to vLLM."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor

from gradloom.core.errors import UsageError
from gradloom.core.overrides import overridden, replaced
from gradloom.engine.engine import Engine
from gradloom.hf.lazy import read_full


def _trl_namespaces(*classes: type) -> list[dict[str, Any]]:
    modules = {base.__module__ for cls in classes for base in cls.__mro__ if base.__module__.startswith("trl.")}
    return [vars(sys.modules[name]) for name in modules]


def _own_namespaces(cls: type) -> list[dict[str, Any]]:
    """Returns the modules of a user's subclasses that gather as TRL does, as after copying one of its methods."""
    from accelerate import utils

    modules = {base.__module__ for base in cls.__mro__ if not base.__module__.startswith("trl.")}
    namespaces = []
    for names in (vars(sys.modules[module]) for module in modules if module in sys.modules):
        gathers = names.keys() & {"gather", "gather_object"}
        if gathers and all(names[name] is getattr(utils, name) for name in gathers):
            namespaces.append(names)
    return namespaces


@contextmanager
def _replacing(namespaces: list[dict[str, Any]], **wrappers: Callable[[Any], Any]) -> Iterator[None]:
    """Wraps functions that TRL's modules have imported by name."""
    with ExitStack() as stack:
        for names in namespaces:
            for name in wrappers.keys() & names.keys():
                stack.enter_context(replaced(names, name, wrappers[name](names[name])))
        yield


def loading_on_meta(cls: type, weights: Any) -> Any:
    """Inside, a model that the trainer loads by its name, such as the reference, has no values yet."""

    def on_meta(create: Any) -> Any:
        return lambda *args, **kwargs: create(*args, **kwargs | {"device_map": "meta", "use_kernels": False})

    def by_weights(is_zero: Any) -> Any:
        return lambda model: _is_new(weights) if any(p.is_meta for p in model.parameters()) else is_zero(model)

    return _replacing(_trl_namespaces(cls), create_model_from_path=on_meta, is_adapter_zero_initialized=by_weights)


def _is_new(weights: Any) -> bool:
    """TRL's reference is the base model if the adapter is new. Otherwise it would copy one that has no values yet."""
    stored = weights if isinstance(weights, Mapping) else {}
    if any(read_full(stored[name]).any() for name in stored if "lora_B" in name or "lora_embedding_A" in name):
        raise UsageError("TRL can't copy a trained adapter on the meta device for its reference. Merge it first.")
    return True


def gathering_from_data_ranks(method: Any) -> Any:
    """Wraps a trainer's method, in which TRL then counts the ranks that are given the same batch as one process."""

    @wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator = self.accelerator
        namespaces = _trl_namespaces(type(self), type(getattr(self, "vllm_generation", None)))
        namespaces += _own_namespaces(type(self))
        with _replacing(
            namespaces, gather=lambda _: accelerator.gather, gather_object=lambda _: accelerator.gather_objects
        ):
            return method(self, *args, **kwargs)

    return wrapped


def count_data_ranks(args: Any, data_ranks: int) -> None:
    """GRPO's config has worked out its generation batch as if every rank had samples of its own."""
    size = args.per_device_train_batch_size * data_ranks * args.steps_per_generation
    if size % args.num_generations:
        raise UsageError(
            f"The {data_ranks} data ranks generate {size} completions at a time, which num_generations="
            f"{args.num_generations} doesn't divide. Change per_device_train_batch_size or steps_per_generation."
        )
    args.generation_batch_size = size


def connect_vllm(generation: Any, engine: Engine) -> None:
    """Has TRL's `VLLMGeneration` take its weights from the engine, unless the model itself holds them all."""
    layout = engine.layout
    is_quantised = any(entry.spec.packing for entry in engine.entries)
    is_gathered = layout.gathers_weights or engine.options.offload_weights
    if not (is_gathered or layout.tp > 1 or layout.ep > 1 or layout.cp > 1 or is_quantised):
        return
    if not hasattr(generation, "_iter_named_params"):
        raise UsageError("Under this layout, use_vllm needs TRL 1.21 or later.")
    if not generation.lora_sync:
        engine.check_export()
    generation._iter_named_params = partial(engine.iter_export, engine.dtype)
    sync = generation.sync_weights

    def adapters() -> dict[str, Tensor]:
        entries = [entry for entry in engine.entries if "lora_" in entry.spec.name]
        return dict(zip((entry.spec.name for entry in entries), engine.state_dicts.full_weights(entries), strict=True))

    @wraps(sync)
    def sync_weights() -> None:
        with ExitStack() as stack:
            # vLLM numbers the senders by process, where the trainer's accelerator counts data ranks.
            stack.enter_context(overridden(generation, "accelerator", generation.accelerator.state))
            if generation.lora_sync:  # TRL would take the adapter out of the full model's state dict.
                stack.enter_context(overridden(engine.model, "state_dict", adapters))
            sync()

    generation.sync_weights = sync_weights
