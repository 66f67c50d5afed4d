"""What tensor parallelism finds out about a module from its class, its attributes' names and peft's wrappers."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from torch import nn

from gradloom.model.experts import is_experts
from gradloom.model.layers import is_conv1d
from gradloom.model.names import join
from gradloom.model.patches import has_own_forward

T = TypeVar("T")

ROUTER = re.compile("gate|.*router.*")
ROW_LAYER = re.compile(r"(o|out|c|down|output)_(proj|lin|linear)|dense|attention_out|Wo|w2")
LATENT_LAYER = re.compile(r"(q|kv)_a_\w+")
KEY_OR_VALUE = re.compile(r"[kv](_\w+)?|key|value")
# The attributes from which attention modules take their shapes.
HEAD_SIZE = re.compile(r"(attention_)?head_(dim|size)|(d|dim)_head|d_k|key_value_proj_dim")
HEADS = re.compile(r"((n|num)_?)?((attention|attn|q|query|local)_)?heads?|nh")
KV_HEADS = re.compile(r"((n|num)_?)?(local_)?((kv|key_value)_heads?|heads?_kv)")
QUERIES_PER_KV = re.compile(r"num_(key_value|kv)_groups|num_queries_per_kv|n_rep")
ALL_HEADS_SIZE = re.compile(r"split_size|all_head_size|inner_dim")


def size_attributes(module: nn.Module, pattern: re.Pattern[str]) -> dict[str, int]:
    return {k: v for k, v in vars(module).items() if type(v) is int and v > 0 and pattern.fullmatch(k)}


def head_numbers(module: nn.Module) -> tuple[int, int]:
    """Return the size and the number of a module's heads. Either is 0 if no attribute gives it."""
    size, count = (next(iter(size_attributes(module, pattern).values()), 0) for pattern in (HEAD_SIZE, HEADS))
    return size, count


def first_argument(module: nn.Module) -> str:
    return next(iter(inspect.signature(module.forward).parameters), "")


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or is_conv1d(module)


def is_plain_linear(module: nn.Module) -> bool:
    return is_linear(module) and _is_unmodified(module)


def is_plain_embedding(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding):
        return False
    return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq) and _is_unmodified(module)


def _is_unmodified(module: nn.Module) -> bool:
    names = {name for name, _ in module.named_parameters()}
    return not has_own_forward(module) and "weight" in names and names <= {"weight", "bias"}


def is_norm(module: nn.Module) -> bool:
    """Whether the module normalises the features of each token."""
    name = type(module).__name__
    vectors = all(param.dim() == 1 for param in module.parameters())
    return vectors and "norm" in name.lower() and not re.search("Batch|Group|Instance", name)


def holds_experts(module: nn.Module) -> bool:
    """Whether this is an experts module or peft's wrapper around one. Llama 4's dense experts count too: they take
    every token for every expert, already weighted."""
    inner = unwrap(module)
    own = {name: param.ndim for name, param in inner.named_parameters(recurse=False)}
    if own == {"gate_up_proj": 3, "down_proj": 3} and len(inspect.signature(type(inner).forward).parameters) == 2:
        return True
    return is_experts(inner)


def peft_wrappers(module: nn.Module) -> list[Any]:
    """Return `module` and the wrappers inside it, outermost first. There are none if `module` is no wrapper."""
    inner = getattr(module, "base_layer", None)
    return [module, *peft_wrappers(inner)] if isinstance(inner, nn.Module) else []


def unwrap(module: nn.Module) -> Any:
    wrappers = peft_wrappers(module)
    return wrappers[-1].base_layer if wrappers else module


def outer_name(name: str) -> str:
    """Return the name of the outermost wrapper around the module with this name."""
    return re.sub(r"(\.base_layer)+$", "", name)


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` does, but nothing inside peft's wrappers."""
    yield prefix, module
    if not peft_wrappers(module):
        for name, child in module.named_children():
            yield from walk(child, join(prefix, name))


class LoraParts(NamedTuple):
    """The modules of a peft LoRA layer. The factors A and B of its adapters go by their names within it."""

    base: Any
    a: dict[str, Any]
    b: dict[str, Any]
    dropouts: list[nn.Module]
    is_plain: bool
    """False for variants such as DoRA."""


def lora_parts(layer: Any) -> LoraParts | None:
    if not all(hasattr(layer, name) for name in ("base_layer", "lora_A", "lora_B", "lora_dropout")):
        return None
    a = dict(layer.lora_A.named_children())
    b = dict(layer.lora_B.named_children())
    factors = [*a.values(), *b.values()]
    known = {param for module in (layer.base_layer, *factors) for param in module.parameters()}
    is_variant = getattr(layer, "lora_variant", None) or set(layer.parameters()) - known
    return LoraParts(
        base=layer.base_layer,
        a={f"lora_A.{key}": factor for key, factor in a.items()},
        b={f"lora_B.{key}": factor for key, factor in b.items()},
        dropouts=list(layer.lora_dropout.values()),
        is_plain=not is_variant and all(map(is_plain_linear, factors)),
    )


def expert_lora_factors(wrapper: Any) -> tuple[str, dict[int, tuple[list[nn.Parameter], int]]] | None:
    """peft adds a product of two factors to one weight of the experts. Return that weight's name, and for each of its
    dimensions 1 and 2, the factors that span it and their own dimension. None for any other wrapper."""
    if not hasattr(wrapper, "lora_A") or not hasattr(wrapper, "parameter_name"):
        return None
    a = [factor.weight for factor in wrapper.lora_A.values()], 1
    b = [factor.weight for factor in wrapper.lora_B.values()], 0
    swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    return wrapper.parameter_name, {1: b, 2: a} if swapped else {1: a, 2: b}


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()})


def copy_with(module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    """Return a shallow copy, in which `attributes` hide parameters and attributes of the same names."""
    twin = copy.copy(module)
    vars(twin).update(attributes)
    return twin


def on_new_thread(function: Callable[[], T]) -> T:
    """A new thread has none of the caller's modes: no meta device, no autocast, no hooks on saved tensors."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
