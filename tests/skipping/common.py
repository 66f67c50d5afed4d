"""Micro-batches with much to skip, and the comparison of a step that skips with plain PyTorch's."""

import copy

import torch
import torch.nn.functional as F

import gradloom
from gradloom.testing import hostile
from tests.tensor_parallel.common import check_step
from tests.tiny import VOCABULARY, loss_by_document, tiny

WINDOW = {"sliding_window": 5, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
MOE = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "experts_implementation": "eager"}
_LAYOUT = ("zero", "replicas", "tp", "sequence_parallel", "cp", "ep", "pp", "weight_shards")


def build(kind="llama", **changes):
    return tiny(kind, **{"initializer_range": 0.1, "max_position_embeddings": 256, **changes})


def conversations(seed=0):
    """A tree three deep. One sequence repeats another, one is the start of another, and one shares nothing."""
    generator = torch.Generator().manual_seed(seed)
    lengths = 17, 9, 6, 21, 3, 8, 19
    system, first, second, a, b, c, alone = (torch.randint(VOCABULARY, (n,), generator=generator) for n in lengths)
    paths = [(system, first, a), (alone,), (system, second, c), (system, first, b), (system, first, a), (system, first)]
    return [torch.cat(path) for path in paths]


def stacked(sequences, length=None, left=0):
    """Each sequence after `left` tokens of padding, and padded on the right. The first 10 tokens aren't scored."""
    length = length or left + max(map(len, sequences))
    ids = torch.stack([F.pad(x, (left, length - left - len(x)), value=3) for x in sequences])
    mask = torch.stack([F.pad(torch.ones_like(x), (left, length - left - len(x))) for x in sequences])
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, : left + 10] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(sequences):
    """Two rows, of which the shorter is padded."""
    rows = sequences[::2], sequences[1::2]
    batch = stacked([torch.cat(row) for row in rows])
    positions = [torch.cat([torch.arange(len(x)) for x in row]) for row in rows]
    return batch | {"position_ids": torch.nn.utils.rnn.pad_sequence(positions, batch_first=True)}


def left_padded(sequences):
    batch = stacked(sequences, left=4)
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def unshared(seed=0):
    """Only padding can be skipped."""
    generator = torch.Generator().manual_seed(seed)
    return stacked([torch.randint(VOCABULARY, (n,), generator=generator) for n in (50, 12, 23)])


def mixed(seed=0):
    forms = stacked, packed, left_padded
    return [*(form(conversations(4 * seed + i)) for i, form in enumerate(forms)), unshared(seed)]


def start(model, **options):
    layout = gradloom.Layout(**{key: options.pop(key) for key in _LAYOUT if key in options})
    return gradloom.parallelize(model, layout, **{"timeout": 120, **options})


def check_parity(model, loss_fn=gradloom.causal_lm_loss, oracle=loss_by_document, batches=mixed, **options):
    """Returns the engine, and the share of tokens that it skipped."""
    plain = copy.deepcopy(model)
    with hostile():
        engine = start(model, **options)
        check_step(engine, plain, loss_fn, [b for rank in range(engine.data_size) for b in batches(rank)], oracle)
    engine.zero_grad()
    return engine, engine.skipped_share()
