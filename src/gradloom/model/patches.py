"""Every lasting change that an engine makes to a model goes through its `Patches`, so that it can be undone."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from torch import nn

from gradloom.core import compiler_compat, torch_compat
from gradloom.core.packages import is_library, package_of
from gradloom.model.families import ALWAYS_TRUSTED, TRUSTED_LIBRARIES

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = object()
_KNOWN_PACKAGES = ALWAYS_TRUSTED | TRUSTED_LIBRARIES | {"trl"} | sys.stdlib_module_names
_ours: WeakValueDictionary[int, Callable[..., Any]] = WeakValueDictionary()
_around_foreign: WeakValueDictionary[int, Callable[..., Any]] = WeakValueDictionary()
"""Our forwards that wrap one of the user's, by their ids."""
# Their hooks only collect outputs, or make them require a gradient.
_HARMLESS = (
    "gradloom.",
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",
    "peft.peft_model",
    "peft.utils",
)


def ours(function: F) -> F:
    """Register a hook or a forward as gradloom's own, which never changes a weight or looks at a head's logits."""
    _ours[id(function)] = function
    return function


def is_ours(function: object) -> bool:
    return id(function) in _ours


def has_own_forward(module: nn.Module) -> bool:
    """Whether anyone has replaced the forward of this module's class."""
    return "forward" in vars(module)


def innermost(function: Any) -> Any:
    """Return the function behind partials, bound methods and the compiler's wrappers."""
    if isinstance(function, partial):
        return innermost(function.func)
    function = getattr(function, "__func__", function)
    if _home(function) in compiler_compat.COMPILER_WRAPPERS and hasattr(function, "__wrapped__"):
        return innermost(function.__wrapped__)
    return function


def _home(function: Any) -> str:
    # `__module__` won't do for a function, since functools.wraps copies it.
    return function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__


def foreign_forward(module: nn.Module) -> bool:
    """Whether anyone but gradloom has replaced the forward of this module's class."""
    if (forward := vars(module).get("forward")) is None:
        return False
    return id(forward) in _around_foreign if is_ours(forward) else innermost(forward) is not type(module).forward


def foreign_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the module's hooks, without gradloom's and those that only collect outputs."""
    tables = torch_compat.hook_tables(module)
    if not any(tables):  # As for most modules, each of which is asked in every call that skips tokens.
        return []
    hooks = (getattr(hook, "hook", hook) for table in tables for hook in table.values())
    return [hook for hook in hooks if not is_ours(hook) and not _home(innermost(hook)).startswith(_HARMLESS)]


def is_marked(thing: object) -> bool:
    """Return whether the user has promised that a module or a hook treats each token by itself."""
    return getattr(thing, "gradloom_tokenwise", False) is True


def is_custom(code: Any) -> bool:
    """Return whether a class, a callable or a callable that it wraps comes from outside the libraries that we know."""
    code = innermost(code)
    if is_marked(code):
        return False
    home = code.__module__ if isinstance(code, type) else _home(code)
    return package_of(home) not in _KNOWN_PACKAGES or (hasattr(code, "__wrapped__") and is_custom(code.__wrapped__))


def runs_users_code(model: nn.Module, loss_fn: Any) -> bool:
    """Whether a forward through this loss function runs any code but gradloom's and that of installed libraries."""
    return package_of(_home(innermost(loss_fn))) != "gradloom" or has_users_code(model)


def has_users_code(model: nn.Module) -> bool:
    """Whether a module's call runs any code but gradloom's and that of installed libraries."""
    if any(map(is_custom, torch_compat.global_forward_hooks())):
        return True
    for module in model.modules():
        package = package_of(type(module).__module__)
        if not (package == "gradloom" or is_library(package)) or foreign_forward(module) or foreign_hooks(module):
            return True
    return False


def around(inner: Callable[..., Any], outer: Callable[..., Any]) -> Callable[..., Any]:
    """Return a forward that looks like `inner`, and passes it to `outer` ahead of its arguments."""

    @wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return outer(inner, *args, **kwargs)

    return forward


class Patches:
    """The changes that one engine has made to a model.

    Each new forward wraps or replaces the one before, so `parallelize` fixes their order, innermost first: experts,
    kernels, tensor and context parallelism, FP8, fused layers, merged GEMMs, recompute and compile. They are undone in
    reverse.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def set(self, module: nn.Module, name: str, value: object) -> None:
        self._undo.callback(_restore, vars(module), name, value, vars(module).get(name, _ABSENT))
        vars(module)[name] = value

    def forward(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        if foreign_forward(module):
            _around_foreign[id(forward)] = forward
            if not is_ours(module.forward):  # Where a pipeline finds it, to follow the state that it can reach.
                self.set(module, "_foreign_forward", module.forward)
        self.set(module, "forward", ours(forward))

    def before(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        """Add a forward pre-hook, ahead of those that the module has."""
        self.on_undo(module.register_forward_pre_hook(ours(hook), prepend=True, **options).remove)

    def after(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        self.on_undo(module.register_forward_hook(ours(hook), **options).remove)

    def guard_conversions(self, module: nn.Module, check: Callable[..., None]) -> None:
        self.set(module, "_apply", partial(torch_compat.convert_buffers, module, check))

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.callback(callback)

    def undo(self) -> None:
        self._undo.close()


def _restore(attributes: dict[str, Any], name: str, value: object, before: object) -> None:
    # What the user has put there since stays.
    if attributes.get(name, _ABSENT) is value:
        del attributes[name]
        if before is not _ABSENT:
            attributes[name] = before
