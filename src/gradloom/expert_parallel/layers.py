"""A mixture's layers: each experts module, with the router and the shared experts beside it."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradloom.model.experts import find_experts, projections
from gradloom.model.families import family_class
from gradloom.model.patches import foreign_forward

_ROUTERS, _SHARED = ("gate", "router"), ("shared_experts", "shared_expert", "shared_mlp")
# These compute what the module's flags say, whatever its own forward does.
_BY_FLAGS = ("grouped_mm", "batched_mm", "auto")


@dataclass(eq=False, kw_only=True)
class Layer:
    name: str
    experts: Any
    adapters: list[Any]
    """peft's wrappers around `experts`, outermost first."""
    block: nn.Module
    """The module that calls all of these."""
    count: int
    """Of all ranks' experts."""

    @property
    def called(self) -> nn.Module:
        return self.adapters[0] if self.adapters else self.experts

    @property
    def width(self) -> int:
        return self.experts.down_proj.shape[2 if self.experts.is_transposed else 1]

    @property
    def router(self) -> nn.Module | None:
        return self._beside(_ROUTERS)

    @property
    def shared(self) -> nn.Module | None:
        return self._beside(_SHARED)

    def _beside(self, names: tuple[str, ...]) -> nn.Module | None:
        return next((child for name, child in self.block.named_children() if name in names), None)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, the chosen experts and their weights, whatever this model calls them."""
        if kwargs:
            args = inspect.signature(type(self.experts).forward).bind(None, *args, **kwargs).args[1:]
        hidden, index, weights = args
        return hidden, index, weights

    def unknown_forward(self) -> str | None:
        """Why the module may compute something else than its flags say."""
        experts = self.experts
        if foreign_forward(experts):
            return "its forward was replaced"
        if getattr(type(experts).forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
            return "its class has a forward of its own"
        chosen = getattr(experts.config, "_experts_implementation", None)
        if chosen in _BY_FLAGS or (chosen in (None, "eager") and family_class(experts)):
            return None
        return f'it runs as {chosen!r}, not as after model.set_experts_implementation("grouped_mm")'


def find_layers(model: nn.Module) -> list[Layer]:
    layers = []
    for name, experts in find_experts(model).items():
        adapters: list[nn.Module] = []
        while name.endswith(".base_layer"):
            name = name.removesuffix(".base_layer")
            adapters.insert(0, model.get_submodule(name))
        block, count = model.get_submodule(name.rpartition(".")[0]), len(getattr(experts, projections(experts)[1]))
        layers.append(Layer(name=name, experts=experts, adapters=adapters, block=block, count=count))
    return layers
