"""Load balancing as its papers define it, in one process."""

import torch

import gradloom
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients
from tests.checkpoint.architectures import tiny_model
from tests.expert_parallel.common import FAMILIES, build, oracle_of, share, start
from tests.tiny import own_loss, text

SGD = {"lr": 0.1, "momentum": 0.9}


def step_batches(step):
    """Five micro-batches, in some of which a row ends in padding."""
    found = [text(10 * step + i, 2, 6 + i) for i in range(5)]
    for batch in found[::2]:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][0, 4:] = 0
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return found


class Textbook:
    def __init__(self, model, method, rate):
        self.model, self.method, self.rate = model, method, rate
        blocks = [module for module in model.modules() if hasattr(module, "experts")]
        self.routers = [getattr(block, "gate", None) or block.router for block in blocks]
        self.routed, self.shares, self.count_per_token = {}, {}, 0
        for router in self.routers:
            router.register_forward_hook(lambda router, _, out: self.routed.update({router: out}))

    def loss(self, model, batch):
        total, count = own_loss(model, batch)
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().bool()
        self.tokens, self.count = self.tokens + int(real.sum()), self.count + int(count)
        for router in self.routers:
            logits, _, index = self.routed[router]
            self.load[router] += index[real].flatten().bincount(minlength=logits.shape[1])
            if self.method == "global" and self.shares:
                switch = logits.shape[1] * (logits[real].softmax(1) * self.shares[router]).sum()
                total = total + self.rate * self.count_per_token * switch
        return total, count

    def gradients(self, data):
        self.load, self.tokens, self.count = dict.fromkeys(self.routers, 0), 0, 0
        return plain_gradients(self.model, self.loss, data)[1]

    def update(self):
        self.shares = {router: load / load.sum() for router, load in self.load.items()}
        self.count_per_token = self.count / self.tokens
        for router, load in self.load.items() if self.method == "bias" else ():
            bias = next(t for name, t in (*router.named_buffers(), *router.named_parameters()) if "correction" in name)
            bias.data += self.rate * (load.double().mean() - load).sign().float()


def check_against_textbook(kind, method, options):
    model = build(kind) if kind in FAMILIES else tiny_model(kind, moe_layer_start_index=0)
    book = Textbook(oracle_of(model), method, 0.5 if method == "global" else 0.02)
    with hostile():
        engine = start(model, balance=method, balance_rate=book.rate, **options)
        optimizers = engine.optimizer(torch.optim.SGD, **SGD), torch.optim.SGD(book.model.parameters(), **SGD)
        for step in range(3):
            expected = book.gradients(step_batches(step))
            engine.evaluate(gradloom.causal_lm_loss, share(engine, step_batches(9)))
            engine.forward_backward(gradloom.causal_lm_loss, share(engine, step_batches(step)))
            assert_gradients_equal(engine.full_gradients(), expected)
            assert [load.tolist() for load in engine.expert_load.values()] == [x.tolist() for x in book.load.values()]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            book.update()
            assert_gradients_equal(state := engine.full_state_dict(), book.model.state_dict())
            assert all(torch.equal(t, state[n]) for n, t in book.model.state_dict().items() if "correction" in n)
            book.model.load_state_dict(state)
