"""What `DistributedDataParallel(model)` gives once the model has an engine: a wrapper that leaves all work to that.

accelerate and Lightning wrap the model themselves, and so they too need nothing but the call of `parallelize`.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, NoReturn, cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradloom.core.errors import GradloomError
from gradloom.core.param_records import record_of


class EngineDDP(DistributedDataParallel):
    """Has DDP's interface, and reduces nothing."""

    def _wrap(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self._loops = list(dict.fromkeys(filter(None, (record_of(param).plain_loop for param in module.parameters()))))
        # Lightning reads these.
        self.static_graph = False
        self.find_unused_parameters = False
        self.reducer = SimpleNamespace(_rebuild_buckets=lambda: False, prepare_for_backward=lambda outputs: None)
        engine = record_of(next(module.parameters())).engine
        if engine is not None and engine.device.type != "cpu":
            engine.patches.set(module, "cpu", partial(_stay_on_device, module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @property
    def require_backward_grad_sync(self) -> bool:
        return all(loop.syncs for loop in self._loops)

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        for loop in self._loops:
            loop.syncs = syncs

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for loop in self._loops:
                stack.enter_context(loop.no_sync())
            yield

    def train(self, mode: bool = True) -> "EngineDDP":
        nn.Module.train(self, mode)
        return self

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise GradloomError("The engine reduces the gradients, so no hook can. For bf16, pass reduce_dtype=.")

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise GradloomError("The engine has no join(). Give all ranks the same number of steps.")


def _stay_on_device(module: nn.Module) -> nn.Module:
    """Lightning ends every run with `model.cpu()`."""
    warnings.warn("The model's weights are its engine's, so model.cpu() leaves them on the GPU.", stacklevel=2)
    return module


@cache
def install() -> None:
    """Changes DDP's constructor, for the whole process. Any model without an engine gets the real DDP."""
    construct = DistributedDataParallel.__init__

    @wraps(construct)
    def init(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        trained = [name for name, param in module.named_parameters() if param.requires_grad]
        unmanaged = [name for name in trained if record_of(module.get_parameter(name)).engine is None]
        if len(unmanaged) == len(trained):
            construct(self, module, *args, **kwargs)
        elif unmanaged or type(self) is not DistributedDataParallel:
            raise GradloomError(
                f"An engine already sums gradients of this model, so {type(self).__name__} can't wrap it. Pass the "
                "whole model to parallelize, and wrap it in torch's own DistributedDataParallel or in nothing."
            )
        else:
            self.__class__ = EngineDDP
            cast(EngineDDP, self)._wrap(module)

    DistributedDataParallel.__init__ = init  # type: ignore[method-assign]
