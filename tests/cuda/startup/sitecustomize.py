"""Runs at the start of every process on the null driver, and patches a few modules as they are imported."""

import itertools
import pickle
import sys
from importlib.machinery import PathFinder, SourceFileLoader


def _stop_by_a_count(module):
    """transformers' `generate` reads from the device whether to stop, and that flag is never set here."""
    goes_on = itertools.cycle([True, True, False])
    module.GenerationMixin._has_unfinished_sequences = lambda *args, **kwargs: next(goes_on)


def _stand_in_for_cudnn(module):
    import cudnn_stand_in

    cudnn_stand_in.install(module)


def _keep_varlen_on_flash(module):
    """The benchmarks' peer calls torch's `varlen_attn`, which newer versions give to cuDNN."""
    module._should_use_cudnn = lambda device_index: False


def _keep_one_configuration(module):
    """flash-linear-attention's autotuning would compile dozens of each kernel, to choose by made-up timings."""
    from tests.recurrent.autotuning import keep_one_configuration

    keep_one_configuration()


def _broadcast_through_the_store(module):
    """Under torchrun the trainer's ranks read rank 0's settings, and what NCCL delivers here is zeros."""

    def settings_of_rank0(values, world):
        store = module.dist.group.WORLD.get_group_store()
        if module.dist.get_rank() == 0:
            store.set("rank 0's settings", pickle.dumps(values))
        return pickle.loads(store.get("rank 0's settings"))

    module.settings_of_rank0 = settings_of_rank0


_PATCHES = {
    "gradloom.launch.rendezvous": _broadcast_through_the_store,
    "fla": _keep_one_configuration,
    "transformers.generation.utils": _stop_by_a_count,
    "gradloom.attention.torch_ops": _stand_in_for_cudnn,
    "torch.nn.attention.varlen": _keep_varlen_on_flash,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _PATCHES[self.name](module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
