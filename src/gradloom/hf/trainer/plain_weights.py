"""Showing a model's full weights to code that saves or loads it as if it had no engine."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from gradloom.core import torch_compat
from gradloom.core.errors import GradloomError
from gradloom.core.overrides import replaced


@contextmanager
def plain_weights(model: nn.Module, values: Mapping[str, Tensor], method: str) -> Iterator[None]:
    """Inside, the model's parameters are ordinary CPU ones that share the memory of `values`. Not collective.

    The modules are still the engine's, so they can't be called meanwhile. `method` is the caller, for that error.
    """

    def refuse(*_: Any) -> NoReturn:
        raise GradloomError(
            f"The model can't run inside the trainer's {method}, where it holds CPU copies of its weights. "
            "Run it in a callback, on every rank."
        )

    plain = {id(param): nn.Parameter(values[name], param.requires_grad) for name, param in model.named_parameters()}
    with ExitStack() as stack:
        for module in list(model.modules()):
            parameters = torch_compat.tensor_tables(module)[0]
            for name, param in list(parameters.items()):
                if param is not None:
                    stack.enter_context(replaced(parameters, name, plain[id(param)]))
            stack.enter_context(module.register_forward_pre_hook(refuse, prepend=True))
        yield
