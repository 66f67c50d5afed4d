"""The loss and multi-token prediction under each layout, against plain PyTorch in one process."""

import copy
import math
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from torch import nn

from gradloom import Layout, UsageError, add_mtp, causal_lm_loss, parallelize
from gradloom.testing import assert_gradients_equal, hostile, plain_gradients, recorded
from tests.loss.common import Watch, in_fours, with_mtp
from tests.tiny import VOCABULARY, loss_by_document, mtp_loss, mtp_sums, own_loss, packed, padded, text, tiny

LAYOUTS = {
    "one": (1, Layout()),
    **{f"zero{zero}": (2, Layout(zero=zero)) for zero in range(4)},
    "hybrid": (4, Layout(zero=3, replicas=2)),
    "shards2": (2, Layout(weight_shards=2)),
    "shards3": (3, Layout(weight_shards=3)),
    "shards2-zero0": (4, Layout(weight_shards=2, zero=0)),
    "shards2-zero1": (4, Layout(weight_shards=2, zero=1)),
    "tp": (2, Layout(tp=2)),
    "tp-sequence": (2, Layout(tp=2, sequence_parallel=True)),
    "tp-zero3": (4, Layout(tp=2, sequence_parallel=True, zero=3)),
    "tp-shards2": (4, Layout(tp=2, sequence_parallel=True, weight_shards=2)),
}
SOME = ["zero1", "zero3", "shards2", "tp-sequence"]


def layouts(names=LAYOUTS):
    return pytest.mark.parametrize(("size", "layout"), [LAYOUTS[name] for name in names], ids=list(names))


def train(plain, layout, oracle, kinds=(text, padded, packed), steps=2, **options):
    """Compare each step's loss and gradients. Returns the last result, and the batches of all ranks behind it."""
    with hostile():
        engine = parallelize(copy.deepcopy(plain), layout, **options)
        ours, theirs = engine.optimizer(torch.optim.SGD, lr=0.01), torch.optim.SGD(plain.parameters(), lr=0.01)
        for step in range(steps):
            if step:
                ours.step(), theirs.step(), ours.zero_grad()
            shares = [[kind(10 * step + rank) for kind in kinds] for rank in range(engine.data_size)]
            everything = [batch for share in shares for batch in share]
            mine = [{key: value.to(engine.device) for key, value in b.items()} for b in shares[engine.data_rank]]
            result = engine.forward_backward(in_fours, mine)
            loss, gradients = plain_gradients(plain, oracle, everything)
            assert_gradients_equal(engine.full_gradients(), gradients)
            torch.testing.assert_close(result.loss.double().cpu(), loss, rtol=1e-5, atol=0)
        torch.testing.assert_close(engine.evaluate(in_fours, mine).loss, result.loss)
        engine.close()
    return result, everything


def check_mtp(layout, cases, **options):
    for depth, tied in cases:
        plain = with_mtp(depth=depth, factor=0.7, tie_word_embeddings=tied)
        result, batches = train(plain, layout, partial(mtp_loss, factor=0.7), **options)
        found = [mtp_sums(plain, batch) for batch in batches]
        for k, name in enumerate(["lm_loss", "mtp_1_loss", "mtp_2_loss"][: depth + 1]):
            mean = sum(sums[k] for sums, _ in found) / sum(counts[k] for _, counts in found)
            torch.testing.assert_close(result.metrics[name].float().cpu(), mean)


@layouts()
@pytest.mark.parametrize(
    "cases", [[(1, False), (2, True)], pytest.param([(1, True), (2, False)], marks=pytest.mark.slow)]
)
@pytest.mark.tiers(quick="cases0-shards2-zero1", thorough="cases0-tp")
def test_mtp(ranks, size, layout, cases):
    ranks.run(size, check_mtp, layout, cases)


@layouts(SOME)
@pytest.mark.parametrize("options", [{"recompute": True}, {"fuse_wgrad": False}], ids=str)
@pytest.mark.tiers(
    quick="{'fuse_wgrad': False}-shards2", thorough=["{'recompute': True}-zero1", "{'fuse_wgrad': False}-zero3"]
)
def test_mtp_with_options(ranks, size, layout, options):
    ranks.run(size, check_mtp, layout, [(2, True)], steps=1, **options)


@pytest.mark.slow
@layouts(SOME)
def test_mtp_compiled(ranks, size, layout):
    ranks.run(size, check_mtp, layout, [(2, True)], kinds=[text, text], compile=True, recompute=True)


@pytest.mark.gpu
@layouts(SOME)
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"kernels": True}, {"cuda_graph": True}], ids=str)
@pytest.mark.tiers(
    thorough=["{}-zero1", "{'compile': True}-shards2", "{'kernels': True}-tp-sequence", "{'cuda_graph': True}-zero3"]
)
def test_mtp_on_gpus(gpu_ranks, size, layout, options):
    gpu_ranks.run(size, check_mtp, layout, [(2, True)], kinds=[text, text], steps=4, **options)


def check_heads(layout):
    biased, frozen, hooked = tiny("granite"), tiny(), with_mtp()
    biased.lm_head = nn.Linear(16, VOCABULARY)
    frozen.lm_head.requires_grad_(False)
    hooked.lm_head.register_forward_hook(lambda _, args, output: output.sin())
    for plain in (biased, frozen, tiny("gemma2"), tiny("gpt2")):
        train(plain, layout, loss_by_document, kinds=[text, packed], steps=1)
    for plain in (hooked, with_mtp("gpt2")):
        train(plain, layout, mtp_loss, kinds=[packed], steps=1)


@layouts(SOME)
@pytest.mark.tiers(quick="zero3", thorough="zero1")
def test_other_heads(ranks, size, layout):
    ranks.run(size, check_heads, layout)


def check_wrapped(layout):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    train(peft.get_peft_model(tiny(), config), layout, loss_by_document, steps=1)
    train(tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), layout, own_loss, [text], steps=1)


@layouts(["zero3", "shards2"])
@pytest.mark.tiers(quick=1)
def test_lora_and_a_router(ranks, size, layout):
    pytest.importorskip("peft")
    ranks.run(size, check_wrapped, layout)


def check_chunks(layout):
    engine = parallelize(with_mtp(tie_word_embeddings=False), layout)
    for _ in range(2):
        engine.model.zero_grad()
        with Watch() as watch, recorded() as events:
            engine.forward_backward(in_fours, [text()])
    engine.close()
    return watch.rows, Counter((event.kind, event.tag) for event in events if event.phase == "launch")


@layouts(SOME)
@pytest.mark.tiers(quick="shards2")
def test_the_engines_own_hooks_do_not_bring_back_whole_logits(ranks, size, layout):
    for rows, launched in ranks.run(size, check_chunks, layout):
        assert rows == (4 if layout.tp == 1 else 0)
        if layout.tp > 1:
            assert launched["all_reduce", "the gradient of the head's input"] == 1
        if layout.weight_shards > 1:  # once for all three depths, and not again in backward
            assert launched["all_gather", "lm_head"] == launched["reduce_scatter", "lm_head"] == 1


def check_small_vocabulary(size):
    plain = tiny(vocab_size=size)
    engine = parallelize(copy.deepcopy(plain), Layout(tp=4))
    batch = {"input_ids": text()["input_ids"] % size}
    engine.forward_backward(in_fours, [batch])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, [batch])[1])
    engine.close()
    nn.init.zeros_(plain.lm_head.weight)
    return float(parallelize(plain, Layout(tp=4)).evaluate(causal_lm_loss, [batch]).loss)


@pytest.mark.parametrize("size", [2, VOCABULARY])
@pytest.mark.tiers(quick=1)
def test_padded_and_empty_strips_of_the_vocabulary(ranks, size):
    assert ranks.run(4, check_small_vocabulary, size) == [pytest.approx(math.log(size))] * 4


@pytest.mark.parametrize("fuse_wgrad", [True, False])
def test_bf16_chunks_sum_in_fp32(fuse_wgrad):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding.from_pretrained(torch.tensor([[512.0], [2.0]]))
            self.lm_head = nn.Linear(1, 2, bias=False)
            nn.init.zeros_(self.lm_head.weight)

        def forward(self, input_ids):
            return self.lm_head(self.embed(input_ids))

    # Both tokens have probability 1/2, so the two chunks' gradients are 256 and 1.
    engine = parallelize(Lookup(), dtype=torch.bfloat16, fuse_wgrad=fuse_wgrad)
    result = engine.forward_backward(
        partial(causal_lm_loss, chunk_tokens=1), [{"input_ids": torch.tensor([[0, 1, 1]])}]
    )
    assert (engine.full_gradients()["lm_head.weight"] * result.count).tolist() == [[257.0], [-257.0]]


def test_two_calls_scaled_afterwards():
    def combined(loss_fn, model, batch):
        return loss_fn(model, batch)[0].sqrt() - 0.3 * loss_fn(model, text(5))[0]

    plain = tiny(tie_word_embeddings=True)
    engine = parallelize(copy.deepcopy(plain))
    engine.forward_backward(partial(combined, in_fours), [text()])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, partial(combined, own_loss), [text()])[1])


def check_export(layout, folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny(tie_word_embeddings=True).config)
    add_mtp(model, 2)
    engine = parallelize(model, layout)
    engine.export(folder)
    return engine.evaluate(causal_lm_loss, [text()]).loss


@layouts(["tp-zero3"])
def test_an_export_is_a_plain_model_with_the_depths_beside_it(ranks, size, layout, tmp_path):
    loss = ranks.run(size, check_export, layout, tmp_path / "model")[0]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not report["unexpected_keys"]
    assert not report["missing_keys"]
    add_mtp(model, 2, weights=tmp_path / "model")
    total, count = mtp_loss(model, text())
    torch.testing.assert_close(total / count, loss.float())


def test_mtp_comes_before_parallelize():
    engine = parallelize(tiny())
    with pytest.raises(UsageError, match="before parallelize"):
        add_mtp(engine.model)
