"""Ways to watch and to change how a model's logits are computed."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradloom import add_mtp, causal_lm_loss
from tests.tiny import VOCABULARY, shake, tiny

in_fours = partial(causal_lm_loss, chunk_tokens=4)


class Watch(TorchDispatchMode):
    """The operators that run, and the most rows of logits that one of them computes."""

    def __init__(self):
        super().__init__()
        self.operators, self.rows = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(func.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,) and "mm" in func.__name__:
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


def rows_of_logits(model, batch):
    with Watch() as watch:
        in_fours(model, batch)
    return watch.rows


def with_logits(model, change):
    """Make a Llama's forward do `change` to its logits."""

    class Changed(type(model)):
        def forward(self, input_ids, labels=None, **kwargs):
            logits = change(self.lm_head(self.model(input_ids, **kwargs).last_hidden_state))
            return Output(loss=self.loss_function(logits, labels, VOCABULARY), logits=logits)

    from transformers.modeling_outputs import CausalLMOutput as Output

    model.__class__ = Changed
    return model


def with_mtp(kind="llama", depth=2, factor=0.1, **changes):
    model = tiny(kind, **changes)
    shake(add_mtp(model, depth, loss_scaling_factor=factor))
    return model
