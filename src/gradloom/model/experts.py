"""Finding a model's MoE layers: each experts module, with the router and the shared experts beside it.

An experts module has transformers' experts interface, or looks the same. It is called as
`experts(hidden [tokens, width], index [tokens, k], weights [tokens, k])`, and holds each projection of all its experts
in one parameter. Llama 4's counts too, since `route_tokens` gives it that interface.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.model.adapters import outer_name, own_modules, unwrap, wrappers
from gradloom.model.families import BALANCING_BIASES, SHARED_EXPERTS, TOP_K_FIELDS, family_class, is_basic_layer
from gradloom.model.names import join
from gradloom.model.patches import Patches, foreign_forward, foreign_hooks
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
        return self.experts.down_proj.shape[2 if self.transposed else 1]

    @property
    def transposed(self) -> bool:
        """Whether the weights are [experts, inputs, outputs]."""
        return self.is_dense or self.experts.is_transposed

    @property
    def is_dense(self) -> bool:
        """Whether the model's own code runs every expert on every token. See `route_tokens`."""
        return family_class(self.experts) == "Llama4TextExperts"

    @property
    def top_k(self) -> int | None:
        """The number of experts for each token, if the model says."""
        return _top_k((*self.block.modules(), getattr(self.experts, "config", None)))

    @property
    def number(self) -> int:
        """The index of the model's block that has this layer."""
        return next((int(word) for word in reversed(self.name.split(".")) if word.isdigit()), 0)

    def router_logits(self, output: Any) -> Tensor:
        """Return the logits among what the router has returned."""
        return output[1 if self.is_dense else 0] if isinstance(output, tuple) else output

    def watch_choices(self, receive: Callable[[Tensor, Tensor], None]) -> RemovableHandle:
        """Pass each call's chosen experts and their weights to `receive`, in a model that has no engine."""

        def before_experts(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            receive(*self.arguments(args, kwargs)[1:])

        def after_router(router: nn.Module, args: Any, output: tuple[Tensor, Tensor]) -> None:
            scores = output[0]  # Those of the experts that weren't chosen are 0.
            receive(torch.arange(self.count, device=scores.device).expand_as(scores), scores)

        if self.is_dense:
            return self.block.get_submodule("router").register_forward_hook(after_router)
        return self.called.register_forward_pre_hook(before_experts, with_kwargs=True)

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
        if self.is_dense:
            return None
        if getattr(type(experts).forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
            return "its class has a forward of its own"
        chosen = getattr(experts.config, "_experts_implementation", None)
        if chosen in _BY_FLAGS or (chosen in (None, "eager") and family_class(experts)):
            return None
        return f'it runs as {chosen!r}, not as after model.set_experts_implementation("grouped_mm")'


def route_tokens(layers: Sequence[MoELayer], patches: Patches) -> None:
    """Have each dense layer call its experts through the interface. The caller gives those a forward that takes it.

    Llama 4 scales a copy of each token for each expert by its routing weight, which is 0 unless the expert was chosen.
    The experts have no bias, so the other copies add nothing.
    """
    for layer in layers:
        if layer.is_dense:
            flags = {"has_gate": True, "has_bias": False, "is_transposed": True, "weighs_inputs": True}
            for name, value in flags.items():
                patches.set(layer.experts, name, value)
            patches.set(layer.experts, "_apply_gate", partial(_gated, layer.experts.act_fn))
            patches.forward(layer.block, partial(_routed_forward, layer.block))


def _gated(activation: nn.Module, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return up * activation(gate)


def _routed_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    if torch_compat.in_functorch():  # There the experts run their own forward.
        return type(block).forward(block, hidden_states)
    hidden = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    weights, index = scores.topk(block.top_k)
    return block.experts(hidden, index, weights) + block.shared_expert(hidden), logits


class ExpertWeights:
    """How a module for which `holds_experts` is true stores its weights, and how it is called."""

    down = "down_proj"
    down_bias = "down_proj_bias"

    def __init__(self, module: Any) -> None:
        self.module = module
        self.routed = is_experts(module)
        """False for dense experts, which take every token for every expert, and no routing arguments."""
        self.has_gate: bool = not self.routed or module.has_gate
        self.has_bias: bool = self.routed and module.has_bias
        self.transposed: bool = not self.routed or module.is_transposed
        """Whether the weights are [experts, inputs, outputs], and not [experts, outputs, inputs]."""
        self.interleaved = not getattr(module, "is_concatenated", True)
        """Whether the features of gate and up alternate."""
        self.up = "gate_up_proj" if self.has_gate else "up_proj"
        self.up_bias = f"{self.up}_bias"
        down = getattr(module, self.down)
        self.count, self.hidden, self.width = (down.mT if self.transposed else down).shape
        self.argument_names = list(inspect.signature(type(module).forward).parameters)[1:4]
        """The names in the forward of the module's class, which has only one for dense experts."""

    def take_arguments(self, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> list[Tensor]:
        """Return the hidden state, the experts' indices and the routing weights. Those that were passed by keyword are
        taken out of `kwargs`, by the class's names for them or else by what they hold."""
        values = list(args)
        for position in range(len(args), len(self.argument_names)):
            wanted = self.argument_names[position]
            fitting = [wanted] if wanted in kwargs else [key for key in kwargs if _may_be(position, key, kwargs[key])]
            if len(fitting) != 1:
                raise GradloomError(
                    f"{name} was called without {wanted!r}. Under tensor parallelism, pass it "
                    f"{', '.join(self.argument_names)}, by position or by these names."
                )
            values.append(kwargs.pop(fitting[0]))
        return values


def _may_be(position: int, name: str, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    if position == 1:
        return not value.is_floating_point()
    return value.is_floating_point() and ("weight" in name or "score" in name) == (position == 2)


@dataclass(eq=False, frozen=True, kw_only=True)
class ExpertStack:
    """A weight with a matrix for each expert, in a module that lacks the interface and runs its own code."""

    name: str
    """The weight's name in a model without adapters."""
    module: nn.Module
    attribute: str
    adapters: list[Any]
    """peft's wrappers around `module`."""
    block: nn.Module
    """The module that has the router."""
    is_shared: bool
    """Whether every token meets all of its matrices."""

    @property
    def param(self) -> nn.Parameter:
        return torch_compat.tensor_tables(self.module)[0][self.attribute]

    @property
    def top_k(self) -> int:
        """The number of its matrices that a token meets."""
        return len(self.param) if self.is_shared else _top_k(self.block.modules()) or 1


def find_expert_stacks(model: nn.Module) -> list[ExpertStack]:
    """Return such weights, as JetMoE and DBRX have them. DBRX's matrices lie one after the other in a single one."""
    stacks = []
    for prefix, block in own_modules(model):
        shared = shared_experts_in(block)
        for name, module in own_modules(block, prefix) if routers_in(block) else ():
            if "Expert" not in family_class(module) or is_basic_layer(module) or holds_experts(module):
                continue
            stacks += [
                ExpertStack(
                    name=join(name, attribute),
                    module=module,
                    attribute=attribute,
                    adapters=wrappers(model.get_submodule(name)),
                    block=block,
                    is_shared=shared is not None and module is unwrap(shared),
                )
                for attribute, param in module.named_parameters(recurse=False)
                if param.ndim in (2, 3)
            ]
    return stacks


def _top_k(holders: Iterable[Any]) -> int | None:
    values = (getattr(holder, field, None) for holder in holders for field in TOP_K_FIELDS)
    return next((value for value in values if type(value) is int), None)


def find_moe_layers(model: nn.Module) -> list[MoELayer]:
    layers = []
    for inner_name, experts in find_experts(model).items():
        name = outer_name(inner_name)
        block = model.get_submodule(name.rpartition(".")[0])
        layer = MoELayer(
            name=name,
            experts=experts,
            adapters=wrappers(model.get_submodule(name)),
            block=block,
            router=next(iter(routers_in(block).values()), None),
            shared=shared_experts_in(block),
            count=len(getattr(experts, projections(experts)[1])),
        )
        layers.append(layer)
    return layers


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    dense = {unwrap(block.experts) for block in modules.values() if _is_plain_llama4(block)}
    return {name: module for name, module in modules.items() if is_experts(module) or module in dense}


def _is_plain_llama4(block: Any) -> bool:
    """Whether this is an MoE layer of Llama 4 in which no code of the user's would notice `route_tokens`."""
    if family_class(block) != "Llama4TextMoe" or family_class(unwrap(block.experts)) != "Llama4TextExperts":
        return False
    return not (foreign_forward(block) or foreign_forward(unwrap(block.experts)) or foreign_hooks(block.experts))


def is_experts(module: nn.Module) -> bool:
    if not all(isinstance(getattr(module, flag, None), bool) for flag in _FLAGS):
        return False
    own = dict(module.named_parameters(recurse=False))
    return all(name in own and own[name].ndim == 3 for name in projections(module))


def holds_experts(module: nn.Module) -> bool:
    """Whether this is an experts module or peft's wrapper around one. Llama 4's dense experts count too: they take
    every token for every expert, already weighted."""
    inner = unwrap(module)
    own = {name: param.ndim for name, param in inner.named_parameters(recurse=False)}
    if own == {"gate_up_proj": 3, "down_proj": 3} and len(inspect.signature(type(inner).forward).parameters) == 2:
        return True
    return is_experts(inner)


def projections(experts: Any) -> tuple[str, str]:
    """Return the names of the two weights. With `has_bias`, each has a parameter of that name and `_bias` beside it."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def with_fp64_experts(model: nn.Module) -> None:
    """Have the experts run one by one, since torch's grouped GEMM has no fp64."""
    for experts in find_experts(model).values():
        config: Any = getattr(experts, "config", None)
        if getattr(config, "_experts_implementation", None) in ("grouped_mm", "auto"):
            config._experts_implementation = "eager"


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the routers of all MoE layers, also of those whose experts have another interface."""
    return {
        join(prefix, name): router
        for prefix, module in model.named_modules()
        for name, router in routers_in(module).items()
    }


def routers_in(parent: nn.Module) -> dict[str, nn.Module]:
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
    return hasattr(parent, "experts") or any(map(holds_experts, parent.children()))


def shared_experts_in(parent: nn.Module) -> nn.Module | None:
    for name, child in parent.named_children():
        marked = annotated(child, "shared_experts")
        if marked or (marked is None and name in SHARED_EXPERTS):
            return child
    return None
