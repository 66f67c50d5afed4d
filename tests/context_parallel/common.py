"""Batches whose documents cross the ranks' shares, and the comparison of a step under `cp` with plain PyTorch's."""

import copy
from itertools import count

import torch

import gradloom
from gradloom.testing import hostile
from tests.tensor_parallel.common import check_step
from tests.tiny import loss_by_document, text, tiny

WINDOW = {"sliding_window": 3, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
_LAYOUT = ("zero", "tp", "sequence_parallel", "weight_shards", "replicas")


def build(kind="llama", **changes):
    return tiny(kind, **{"initializer_range": 0.1, **changes})


def rows_of(*rows, seed=0):
    """A packed batch, from each row's documents' lengths."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return text(seed, *positions.shape) | {"position_ids": positions}


def mixed(seed=0):
    """Plain, packed, padded on both sides, and shorter than the ranks are many."""
    at, seeds = torch.arange(22), count(10 * seed)
    mask = torch.stack([at < 13, at >= 7]).long()
    return [
        text(next(seeds), 1, 29),
        rows_of([2, 1, 17, 11], [14, 14, 3], seed=next(seeds)),
        text(next(seeds), 2, 22) | {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)},
        text(next(seeds), 3, 2),
    ]


def start(model, cp=None, **options):
    layout = {key: options.pop(key) for key in _LAYOUT if key in options}
    layout = gradloom.Layout(cp=cp or torch.distributed.get_world_size(), **layout)
    return gradloom.parallelize(model, layout, **{"timeout": 120, **options})


def check_parity(model, loss_fn=gradloom.causal_lm_loss, oracle=loss_by_document, data=None, **options):
    plain = copy.deepcopy(model)
    with hostile():
        engine = start(model, **options)
        data = data or [batch for rank in range(engine.data_size) for batch in mixed(rank)]
        check_step(engine, plain, loss_fn, data, oracle)
    engine.model.zero_grad()
    return engine
