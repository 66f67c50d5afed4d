"""Names of saved tensors, and the filters that choose among them.

A weight gradient has its parameter's name. An activation gradient is `<module>/input0` or `<module>/output0`, with
`#2` appended for the module's second call in a micro-batch. The activation itself is `<module>/forward_output0`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from gradloom.core.errors import UsageError

TensorKind = Literal["wgrad", "dgrad", "activation", "weight", "scalar"]
"""Dumps hold the first three. `verify` also compares updated weights, the loss and the norm."""
BY_SAMPLE: tuple[TensorKind, ...] = ("dgrad", "activation")

# Activations of an MoE layer's experts, as (tokens, experts): a 1 for each choice, and its weight.
ROUTING = "routing"
GATES = "gates"

Patterns = str | Iterable[str] | None


def dgrad_name(module: str, slot: str, call: int = 1) -> str:
    return f"{module}/{slot}" + (f"#{call}" if call > 1 else "")


def activation_name(module: str, slot: str, call: int = 1) -> str:
    return dgrad_name(module, f"forward_{slot}", call)


def slot_of(name: str) -> str:
    return name.rpartition("/")[2].partition("#")[0].removeprefix("forward_")


def is_routing(name: str) -> bool:
    return "/" in name and slot_of(name) == ROUTING


def module_of(name: str) -> str:
    """The module that a parameter or an activation belongs to."""
    return name.rpartition("/" if "/" in name else ".")[0]


def scopes(name: str) -> Iterator[str]:
    """A tensor's name, that name without its call number, and each module around it, innermost first."""
    yield name
    if "#" in name:
        yield name.rpartition("#")[0]
    module = module_of(name)
    while module:
        yield module
        module = module.rpartition(".")[0]


def layer_of(name: str) -> str:
    """The repeated block that holds a tensor (`model.layers.3`), or else its module."""
    parts = module_of(name).split(".")
    index = next((at for at, part in enumerate(parts) if part.isdigit()), len(parts))
    return ".".join(parts[: index + 1]) or "(root)"


def _patterns(value: Patterns) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"Name filters are glob patterns such as '*.mlp.*', not {value!r}.")
    return patterns


@dataclass(frozen=True, kw_only=True)
class NameFilter:
    """Glob patterns, each matched against a tensor's name and the names of the modules around it."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, include: Patterns, exclude: Patterns) -> "NameFilter":
        return cls(include=_patterns(include), exclude=_patterns(exclude))

    def keeps(self, *names: str) -> bool:
        """Whether to keep the tensor that has all these names."""
        around = [scope for name in names for scope in scopes(name)]

        def matches(patterns: tuple[str, ...]) -> bool:
            return any(fnmatchcase(scope, pattern) for pattern in patterns for scope in around)

        return (not self.include or matches(self.include)) and not matches(self.exclude)

    def __str__(self) -> str:
        parts = [f"{key}={list(value)}" for key, value in vars(self).items() if value]
        return " and ".join(parts) or "no filter"


EVERYTHING = NameFilter()
