"""Finding a model's MoE layers: each experts module, with the router and the shared experts beside it.

An experts module has transformers' experts interface, or looks the same. It is called as
`experts(hidden [tokens, width], index [tokens, k], weights [tokens, k])`, and holds each projection of all its experts
in one parameter.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradloom.model.adapters import outer_name, unwrap
from gradloom.model.families import BALANCING_BIASES, SHARED_EXPERTS, TOP_K_FIELDS, family_class
from gradloom.model.names import join
from gradloom.model.patches import foreign_forward
from gradloom.model.roles import annotated

_FLAGS = ("has_gate", "has_bias", "is_transposed")
# These implementations compute what the module's flags say, whatever its own forward does.
_BY_FLAGS = ("grouped_mm", "batched_mm", "auto")


@dataclass(eq=False, frozen=True, kw_only=True)
class MoELayer:
    name: str
    """The name of the experts module, or of the outermost wrapper around it."""
    experts: Any
    adapters: list[Any]
    """peft's wrappers around `experts`, outermost first."""
    block: nn.Module
    """The module that calls the router, the experts and the shared experts."""
    router: nn.Module | None
    shared: nn.Module | None
    count: int
    """The number of experts on all ranks together."""

    @property
    def called(self) -> nn.Module:
        """The module that `block` calls in order to run the experts."""
        return self.adapters[0] if self.adapters else self.experts

    @property
    def width(self) -> int:
        return self.experts.down_proj.shape[2 if self.experts.is_transposed else 1]

    @property
    def top_k(self) -> int | None:
        """The number of experts for each token, if the model says."""
        holders = (*self.block.modules(), getattr(self.experts, "config", None))
        values = (getattr(holder, field, None) for holder in holders for field in TOP_K_FIELDS)
        return next((value for value in values if type(value) is int), None)

    def balancing_bias(self) -> tuple[nn.Module, str] | None:
        """Return the module and the attribute that hold the bias which takes part only in choosing experts."""
        for module in self.block.modules():
            for name in BALANCING_BIASES:
                if isinstance(bias := getattr(module, name, None), Tensor) and bias.numel() == self.count:
                    return module, name
        return None

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden states, the chosen experts and their weights, whatever this model calls them."""
        if kwargs:
            args = inspect.signature(type(self.experts).forward).bind(None, *args, **kwargs).args[1:]
        hidden, index, weights = args
        return hidden, index, weights

    def unknown_forward(self) -> str | None:
        """Return why the experts may compute something else than their flags say, or None if they don't."""
        experts = self.experts
        if foreign_forward(experts):
            return "its forward was replaced"
        if getattr(type(experts).forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
            return "its class has a forward of its own"
        chosen = getattr(experts.config, "_experts_implementation", None)
        if chosen in _BY_FLAGS or (chosen in (None, "eager") and family_class(experts)):
            return None
        return f'it runs as {chosen!r}, not as after model.set_experts_implementation("grouped_mm")'


def find_moe_layers(model: nn.Module) -> list[MoELayer]:
    layers = []
    for inner_name, experts in find_experts(model).items():
        name = outer_name(inner_name)
        block = model.get_submodule(name.rpartition(".")[0])
        layer = MoELayer(
            name=name,
            experts=experts,
            adapters=unwrap(model.get_submodule(name))[:-1],
            block=block,
            router=next(iter(_routers_in(block).values()), None),
            shared=_shared_experts_in(block),
            count=len(getattr(experts, projections(experts)[1])),
        )
        layers.append(layer)
    return layers


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def is_experts(module: nn.Module) -> bool:
    if not all(isinstance(getattr(module, flag, None), bool) for flag in _FLAGS):
        return False
    own = dict(module.named_parameters(recurse=False))
    return all(name in own and own[name].ndim == 3 for name in projections(module))


def projections(experts: Any) -> tuple[str, str]:
    """Return the names of the two weights. With `has_bias`, each has a parameter of that name and `_bias` beside it."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the routers of all MoE layers, also of those whose experts have another interface."""
    return {
        join(prefix, name): router
        for prefix, module in model.named_modules()
        for name, router in _routers_in(module).items()
    }


def _routers_in(parent: nn.Module) -> dict[str, nn.Module]:
    """A router is named `router`, or is named `gate` and has experts beside it."""
    routers = {}
    for name, child in parent.named_children():
        is_router = annotated(child, "routers")
        if is_router is None:
            is_router = name == "router" or (name == "gate" and _has_experts(parent))
        if is_router:
            routers[name] = child
    return routers


def _has_experts(parent: nn.Module) -> bool:
    return hasattr(parent, "experts") or any(is_experts(unwrap(child)[-1]) for child in parent.children())


def _shared_experts_in(parent: nn.Module) -> nn.Module | None:
    for name, child in parent.named_children():
        marked = annotated(child, "shared_experts")
        if marked or (marked is None and name in SHARED_EXPERTS):
            return child
    return None
