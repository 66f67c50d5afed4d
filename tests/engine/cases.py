"""Models and batches on which training libraries have given wrong gradients. Each case compares with plain."""

import copy
import dataclasses
from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.utils import ModelOutput

from gradloom.testing import plain_gradients
from tests.engine.zoo import (
    LAYOUTS,
    WIDTH,
    Block,
    Net,
    batch,
    build,
    check,
    loss_fn,
)


def tied_weight_also_in_the_loss(layout, **options):
    def penalised(model, batch):
        loss, count = loss_fn(model, batch)
        return loss + 0.1 * model.embed.weight.pow(2).sum() + model.blocks[2].up.weight.sin().sum(), count

    check(build(), layout, penalised, **options)


def block_called_twice(layout, **options):
    check(build(), layout, batches=lambda r, s: [batch(r, i, s, order=(0, 1, 1, 2, 0)) for i in range(2)], **options)


class Checkpointed(Net):
    def forward(self, ids):
        x = self.embed(ids)
        x = checkpoint(self.blocks[0], x, use_reentrant=False)
        x = checkpoint(lambda x: self.blocks[0](self.blocks[1](x)), x, use_reentrant=False)
        kept = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return self.head(checkpoint(self.blocks[2], x, use_reentrant=False, context_fn=kept))


class CheckpointedInside(Block):
    def __init__(self, width):
        super().__init__(width)
        self.gain = nn.Parameter(torch.randn(width), requires_grad=False)

    def forward(self, x):
        return x + checkpoint(lambda x: self.down(self.up(self.norm(x) * self.gain).tanh()), x, use_reentrant=False)


def users_own_checkpointing(layout, **options):
    check(build(Checkpointed, block=CheckpointedInside), layout, **options)


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x, name):
        return getattr(self, name)(x).tanh()


class Routed(Net):
    def forward(self, ids, expert):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, expert)
        return self.head(x)


def ranks_use_different_experts(layout, **options):
    model = build(Routed, 2, block=Experts)
    engine = check(model, layout, batches=lambda r, s: [batch(r, 0, s, expert="ab"[(r + s) % 2])], **options)
    assert torch.equal(
        engine.full_state_dict()["blocks.0.c.weight"], build(Routed, 2, block=Experts).blocks[0].c.weight
    )


def ranks_skip_blocks(layout, **options):
    def batches(rank, step):
        skipped = (None if rank == 0 else 1) if step == 0 else (rank + step) % 3
        return [batch(rank, i, step, order=[b for b in range(3) if b != skipped]) for i in range(2)]

    check(build(), layout, batches=batches, steps=3, **options)


class Branches(Net):
    def forward(self, ids, order):
        x = self.embed(ids)
        return self.head(sum(self.blocks[i](x) for i in order))


def branches_in_opposite_orders(layout, **options):
    orders = list(range(6)), list(range(6))[::-1]
    check(build(Branches, 6), layout, batches=lambda r, s: [batch(r, 0, s, order=orders[r % 2])], **options)


def unequal_numbers_of_microbatches(layout, **options):
    def batches(rank, step):
        return [batch(rank, i, step) for i in range((3, 2, 0, 1)[(rank + 2 * step) % 4] or layout == LAYOUTS["one"][1])]

    engine = check(build(), layout, batches=batches, **options)
    plain = build()
    plain.load_state_dict(engine.full_state_dict())
    result = engine.evaluate(loss_fn, batches(engine.data_rank, 0))
    everyone = [b for rank in range(engine.data_size) for b in batches(rank, 0)]
    torch.testing.assert_close(result.loss.cpu(), plain_gradients(plain, loss_fn, everyone)[0].float())
    assert result.count == 10 * len(everyone)


def uneven_counts(layout, **options):
    def scored(model, batch):
        logits = model(batch["ids"]).flatten(0, 1)
        labels = batch["ids"].flatten().masked_fill(torch.arange(10, device=logits.device) >= batch["scored"], -100)
        return F.cross_entropy(logits, labels, reduction="sum"), (labels >= 0).sum()

    def batches(rank, step):
        return [batch(rank, i, step, scored=(1, 7, 0, 4)[(2 * rank + i) % 4] * (step != 1)) for i in range(2)]

    check(build(), layout, scored, batches, steps=3, **options)


@dataclasses.dataclass
class Carried:
    x: torch.Tensor


@dataclasses.dataclass
class Output(ModelOutput):
    x: torch.Tensor


Pair = namedtuple("Pair", "x note")


class Wrapping(Block):
    def forward(self, carried):
        result = super().forward(carried.x)
        # A result that leaves by the back door, and is computed after the one that is returned.
        self.aside = (result * self.norm.weight).sum()
        return Pair(result, "kept") if isinstance(carried, Pair) else type(carried)(x=result)


class Wrapped(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block, carried in zip(self.blocks, (Carried, lambda x: Pair(x, "kept"), Output), strict=True):
            given = carried(x=x)
            result = block(given)
            assert type(result) is type(given)
            x = result.x + 0.01 * block.aside
        return self.head(x)


def blocks_pass_containers(layout, **options):
    check(build(Wrapped, block=Wrapping), layout, **options)


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


class Borrowing(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        x = x + F.linear(x, self.blocks[0].attention.out_proj.weight)
        return F.linear(x, self.head.weight)


def weights_used_outside_their_modules(layout, **options):
    check(build(Borrowing, tied=False, block=Attending), layout, **options)


class Adapted(Block):
    def __init__(self, width):
        super().__init__(width)
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return super().forward(x) + self.b(self.a(x))


def frozen_base_with_adapters(layout, **options):
    model = build(block=Adapted)
    model.embed.requires_grad_(False)
    before = copy.deepcopy(model)
    engine = check(model, layout, **options)
    after = engine.full_state_dict()
    assert all(torch.equal(after[name], p) for name, p in before.named_parameters() if not p.requires_grad)
    assert not any(entry.grad.numel() for entry in engine.entries if not entry.trainable)


def weight_tied_across_blocks(layout, **options):
    model = build()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    check(model, layout, **options)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *weights):
        ctx.save_for_backward(*weights)
        return x @ torch.stack(weights).prod(0)

    @staticmethod
    def backward(ctx, dy):
        return dy @ torch.stack(ctx.saved_tensors).prod(0).t(), *(None for _ in ctx.saved_tensors)


class Multiplying(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(Product.apply(x, *(block.extra.weight for block in self.blocks)))


def one_function_saves_the_frozen_weights_of_many_units(layout, **options):
    model = build(Multiplying, 5)
    for block in model.blocks:
        block.extra = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        block.extra.weight.add_(1.0)
    check(model, layout, **options)


CASES = [
    tied_weight_also_in_the_loss,
    block_called_twice,
    users_own_checkpointing,
    ranks_use_different_experts,
    ranks_skip_blocks,
    branches_in_opposite_orders,
    unequal_numbers_of_microbatches,
    uneven_counts,
    blocks_pass_containers,
    weights_used_outside_their_modules,
    frozen_base_with_adapters,
    weight_tied_across_blocks,
    one_function_saves_the_frozen_weights_of_many_units,
]
