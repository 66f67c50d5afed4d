"""flash-linear-attention without a GPU, which its autotuning would need."""

import functools


@functools.cache
def keep_one_configuration():
    """Call this before the library's kernels are imported."""
    from triton.runtime.autotuner import Autotuner

    original = Autotuner.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if self.base_fn.__module__.startswith("fla."):
            self.configs = self.configs[:1]

    Autotuner.__init__ = init


@functools.cache
def for_the_interpreter():
    """The library casts its loops' indices, which in Triton's interpreter are Python's integers."""
    import importlib
    import sys

    class Index(int):
        def to(self, dtype):
            return self

    keep_one_configuration()
    for name in ("ops.gated_delta_rule", "ops.simple_gla", "modules.causal_conv1d"):
        importlib.import_module(f"fla.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.") and hasattr(module, "tl"):
            module.range = lambda *bounds: list(map(Index, range(*bounds)))
