"""The ways in which users call, checkpoint and adapt a hybrid, against each document alone in plain PyTorch."""

import copy
import re
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import gradloom
from gradloom.model.layers import find_decoder
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.context_parallel.common import rows_of
from tests.recurrent.families import build, skip_if_missing
from tests.skipping.common import conversations, left_padded, stacked, start
from tests.tensor_parallel.common import check_step
from tests.tiny import loss_by_document, own_loss, text

HYBRIDS = ["qwen3_5", "granite4", "nemotron_h", "lfm2", "jamba", "mamba", "qwen4_moe", "glm5", "llama4"]


def padding_free(bounds):
    """A micro-batch as TRL's and transformers' collators flatten it."""
    batch = rows_of([9, 1, 20, 4])
    is_start = batch["position_ids"] == 0
    batch["labels"] = batch["input_ids"].masked_fill(is_start, -100)
    if bounds:
        offsets = torch.tensor([0, 9, 10, 30, 34, 34, 34], dtype=torch.int32)
        batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        batch["seq_idx"] = is_start.cumsum(1).int() - 1
    return batch


def check(model, loss_fn, data, oracle=loss_by_document, **options):
    """Returns the share of the tokens that were skipped."""
    plain = copy.deepcopy(model)
    with closing(start(model, **options)) as engine:
        check_step(engine, plain, loss_fn, data * engine.data_size, oracle)
        return engine.skipped_share()


@pytest.mark.parametrize("way", ["positions", "bounds", "unskipped"])
@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.tiers(thorough=["granite4-bounds"])
def test_a_direct_packed_call(family, way):
    skip_if_missing(family)
    options = {"unpad": False, "share_prefixes": False} if way == "unskipped" else {}
    check(build(family), own_loss, [padding_free(way != "positions")], **options)


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner = inner
        self.reentrant = reentrant

    def forward(self, hidden, *args, **kwargs):
        return checkpoint(lambda x: self.inner(x, *args, **kwargs), hidden, use_reentrant=self.reentrant)


def checkpointing(kind, reentrant):
    def change(model):
        if kind == "transformers":
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            return
        for index, block in enumerate(layers := find_decoder(model).layers):
            impl = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
            layers[index] = checkpoint_wrapper(block, impl) if kind == "wrapper" else Checkpointed(block, reentrant)

    return change


def check_checkpointed(family, kind, reentrant, data, **options):
    model = build(family)
    _, expected = plain_gradients(copy.deepcopy(model), loss_by_document, data)
    checkpointing(kind, reentrant)(model)
    with closing(start(model, **options)) as engine:
        engine.forward_backward(gradloom.causal_lm_loss, data)
        actual = engine.full_gradients()
    wrappers = re.compile(r"(_checkpoint_wrapped_module|inner)\.")
    assert_gradients_equal({wrappers.sub("", name): gradient for name, gradient in actual.items()}, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["transformers", "wrapper"])
@pytest.mark.parametrize("family", ["qwen3_5", "mamba", "llama4", "glm5"])
@pytest.mark.slow
def test_checkpointed_blocks(family, kind, reentrant):
    skip_if_missing(family)
    check_checkpointed(family, kind, reentrant, [padding_free(False), stacked(conversations()[:3])])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "mamba", "llama4"])
@pytest.mark.tiers(thorough=["qwen3_5-True"])
def test_a_checkpoint_of_the_users_own_takes_only_unpacked_sequences(family, reentrant):
    check_checkpointed(family, "own", reentrant, [text(0, 2, 20)])
    model = build(family)
    checkpointing("own", reentrant)(model)
    with pytest.raises(gradloom.UsageError, match="a checkpoint that gradloom doesn't know"):
        gradloom.causal_lm_loss(model, padding_free(False))


def padded_loss(model, batch):
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    logits = model(**inputs, use_cache=False).logits[:, :-1]
    labels = batch["labels"][:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), (labels != -100).sum()


@pytest.mark.parametrize("unpad", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5", "granite4", "nemotron_h", "lfm2", "jamba", "mamba", "glm5", "llama4"])
@pytest.mark.slow
def test_left_padding(family, unpad):
    """Some layers see it in plain PyTorch. Only a loss's `position_ids` start a document after it."""
    skip_if_missing(family)
    sequences = conversations()[1:4]
    unnumbered = stacked(sequences, left=3)
    options = {"unpad": unpad, "share_prefixes": unpad}
    check(build(family), own_loss, [left_padded(sequences), unnumbered], padded_loss, **options)
    check(build(family), gradloom.causal_lm_loss, [unnumbered], padded_loss, **options)
    check(build(family), gradloom.causal_lm_loss, [left_padded(sequences)], **options)


def logprobs_loss(model, batch):
    logprobs = gradloom.token_logprobs(model, batch)
    return -logprobs.sum(), (batch["labels"][:, 1:] != -100).sum()


def lora(family, targets):
    import peft

    model = build(family)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def _adapted(family, targets, loss_fn, **options):
    check(lora(family, targets), loss_fn, [padding_free(False), stacked(conversations()[:3])], **options)


@pytest.mark.parametrize(
    "options", [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}], ids=["tp", "sp", "cp"]
)
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]),
        ("granite4", ["in_proj", "out_proj"]),
        ("nemotron_h", ["in_proj"]),
        ("lfm2", ["in_proj", "out_proj"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
@pytest.mark.slow
def test_lora(ranks, family, targets, options):
    ranks.run(2, _adapted, family, targets, logprobs_loss, **options)


def _generates(family, tables=(), **options):
    model = build(family)
    plain = copy.deepcopy(model).eval()
    if tables:
        gradloom.annotate(model, tables=tables)
    engine = start(model, **options)
    batch = stacked(conversations(engine.data_rank)[1:2], left=2)
    settings = {"attention_mask": batch["attention_mask"], "max_new_tokens": 3 + engine.data_rank, "do_sample": False}
    engine.forward_backward(gradloom.causal_lm_loss, [padding_free(False)])
    engine.zero_grad()
    loss = engine.evaluate(gradloom.causal_lm_loss, [padding_free(False)]).loss
    total, count = loss_by_document(plain, padding_free(False))
    torch.testing.assert_close(float(loss), float(total.detach() / count), rtol=1e-5, atol=0)
    with engine.gathered():
        generated = model.eval().generate(batch["input_ids"], **settings)
    assert torch.equal(generated, plain.generate(batch["input_ids"], **settings))
    engine.close()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {"tp": 2}),
        ("granite4", {"tp": 2}),
        ("nemotron_h", {"tp": 2}),
        ("lfm2", {"tp": 2}),
        ("qwen3_5", {"cp": 2}),
        ("mamba", {"zero": 3}),
        ("llama4", {"zero": 3}),
        ("glm5", {"zero": 3}),
        ("qwen4_moe", {"zero": 3, "tables": ["*.ngram_embedding"], "timeout": 15}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
@pytest.mark.slow
def test_evaluating_and_generating(ranks, family, options):
    skip_if_missing(family)
    ranks.run(2, _generates, family, **options)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "mamba", "granite4"])
@pytest.mark.slow
def test_bf16_is_as_close_to_fp32_as_plain_pytorchs(family, autocast):
    model = build(family, **{"num_local_experts": 0} if family == "granite4" else {})
    data = [padding_free(False), stacked(conversations()[:4])]

    def in_bf16(loss_fn):
        return torch.autocast("cpu", torch.bfloat16, enabled=autocast)(loss_fn)

    _, exact = plain_gradients(copy.deepcopy(model), loss_by_document, data)
    plain = copy.deepcopy(model) if autocast else copy.deepcopy(model).bfloat16()
    _, rounded = plain_gradients(plain, in_bf16(loss_by_document), data)
    with closing(start(model, dtype=None if autocast else torch.bfloat16)) as engine:
        engine.forward_backward(in_bf16(gradloom.causal_lm_loss), data)
        actual = engine.full_gradients()
    ours, theirs = (torch.cat([(x[name] - exact[name]).flatten() for name in exact]).norm() for x in (actual, rounded))
    assert ours < 2 * theirs
