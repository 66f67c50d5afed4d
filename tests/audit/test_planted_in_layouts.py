"""Bugs of the forward pass and of each axis, planted on the engine's side and looked for with `verify`."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from transformers.models.llama import modeling_llama

import gradloom
from gradloom import Layout
from gradloom.attention.documents import Documents
from gradloom.context_parallel import heads
from gradloom.expert_parallel.layer import ShardedExperts
from gradloom.pipeline.chunk import ChunkForward
from gradloom.pipeline.shared import TiedGradients
from tests.expert_parallel.common import build
from tests.tiny import packed, text

FIRST = "model.layers.0"


def wrong_rotary_base(model, batch):
    rotary = model.model.rotary_emb
    return patch.object(rotary, "inv_freq", rotary.inv_freq**0.5)


def interleaved_rotary(model, batch):
    return patch.object(
        modeling_llama, "rotate_half", lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    )


def wrong_epsilon(model, batch):
    return patch.object(model.model.layers[1].post_attention_layernorm, "variance_epsilon", 0.5)


def documents_see_each_other(model, batch):
    return patch(
        "gradloom.loss.masks._MaskSetup._documents", lambda call, real: Documents.one_per_sequence(batch["input_ids"])
    )


def local_positions(model, batch):
    """Each cp rank counts its tokens from 0."""
    rotary = model.model.rotary_emb
    forward, rotary.gradloom_tokenwise = rotary.forward, True
    return patch.object(rotary, "forward", lambda x, position_ids: forward(x, torch.arange(x.shape[1])[None]))


def keys_gradient_averaged(model, batch):
    backward = heads.backward

    def averaged(group, *args):
        dq, dk, dv, dsinks = backward(group, *args)
        return dq, dk / group.size, dv, dsinks

    return patch.object(heads, "backward", averaged)


def tokens_over_capacity(model, batch):
    finish = ShardedExperts.combine

    def dropping(layer, started):
        out = finish(layer, started)
        return out * (torch.arange(len(out)) < len(out) - 3)[:, None]

    return patch.object(ShardedExperts, "combine", dropping)


def experts_gradient_times_ep(model, batch):
    return model.model.layers[1].mlp.experts.down_proj.register_hook(lambda gradient: 2 * gradient)


def bias_ignored(model, batch):
    router = model.model.layers[1].mlp.gate
    return patch.object(router, "e_score_correction_bias", torch.zeros_like(router.e_score_correction_bias))


def weights_not_normalised(model, batch):
    return patch.object(model.model.layers[1].mlp.gate, "norm_topk_prob", False)


def tied_copies_apart(model, batch):
    return patch.object(TiedGradients, "add_up", lambda tied: None)


def stale_activation(model, batch):
    """A stage takes each micro-batch's hidden state for the next one's."""
    receive, seen = ChunkForward.receive, []

    def late(chunk, handover, tensors):
        seen.append([tensor.clone() for tensor in tensors])
        receive(chunk, handover, seen[-2:][0])

    return patch.object(ChunkForward, "receive", late)


def gradient_scaled_between_stages(model, batch):
    roots = ChunkForward.roots
    return patch.object(
        ChunkForward, "roots", lambda chunk, present, found: roots(chunk, present, [x / 2 for x in found])
    )


def one_token_misrouted(model, batch):
    router = model.model.layers[0].mlp.gate

    def to_the_worst(_, args, output):
        logits, _, index = output
        index = index.clone()
        index[-1] = logits[-1].topk(2, largest=False).indices
        return logits, logits.float().gather(1, index).softmax(1), index

    return router.register_forward_hook(to_the_worst)


# The model, the layout, the first tensor that differs, and words of the report.
BUGS = {
    wrong_rotary_base: ("llama", {}, "model.rotary_emb/forward_output0", "look at model.rotary_emb:"),
    interleaved_rotary: (
        "llama",
        {"tp": 2},
        f"{FIRST}.self_attn.o_proj/forward_input0",
        f"what {FIRST}.self_attn does",
    ),
    wrong_epsilon: ("llama", {"zero": 3}, "model.layers.1.post_attention_layernorm/forward_output0", "its settings"),
    documents_see_each_other: ("llama", {}, f"{FIRST}.self_attn.o_proj/forward_input0", "positions 2:9"),
    local_positions: ("llama", {"cp": 2}, "model.rotary_emb/forward_output0", "positions"),
    keys_gradient_averaged: ("llama", {"cp": 2}, "model.layers.1.self_attn.k_proj/output0", "ours = 0.5"),
    tokens_over_capacity: ("mixtral", {"ep": 2}, f"{FIRST}.mlp.experts/forward_output0", "its code"),
    experts_gradient_times_ep: ("mixtral", {"ep": 2}, "model.layers.1.mlp.experts.down_proj", "ours = "),
    bias_ignored: ("deepseek_v3", {"ep": 2}, "model.layers.1.mlp.experts/forward_routing", "how the router chooses"),
    weights_not_normalised: ("deepseek_v3", {}, "model.layers.1.mlp.experts/forward_gates", "how the router weighs"),
    one_token_misrouted: ("mixtral", {}, f"{FIRST}.mlp.experts/forward_", ""),
    tied_copies_apart: ("llama", {"pp": 2}, "model.embed_tokens.weight", "different copies"),
    stale_activation: ("llama", {"pp": 2}, "model.layers.1/forward_input0", "micro-batch 1"),
    gradient_scaled_between_stages: ("llama", {"pp": 2}, f"{FIRST}/output0", "ours = 0.5"),
}


def _verify(plant, dtype):
    kind, layout, *_ = BUGS[plant]
    model, layout = build(kind, tie_word_embeddings=True, initializer_range=0.3), Layout(**layout)
    for name, bias in model.named_buffers():
        bias.normal_(std=0.5) if name.endswith("correction_bias") else None
    rank = torch.distributed.get_rank() % layout.data_size(2)
    data = [(packed if plant is documents_see_each_other else text)(10 * rank + i) for i in range(2)]
    forward_backward = gradloom.Engine.forward_backward

    def faulty(engine, *args):
        with plant(engine.model, data[0]):
            return forward_backward(engine, *args)

    with ExitStack() as stack:
        stack.enter_context(patch.object(gradloom.Engine, "forward_backward", faulty))
        if plant is tied_copies_apart:  # The engine takes this method when it is made.
            stack.enter_context(plant(model, None))
        return gradloom.verify(model, gradloom.causal_lm_loss, data, layout, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("plant", BUGS)
@pytest.mark.tiers(
    quick="experts_gradient_times_ep-fp32",
    thorough=["wrong_rotary_base-bf16", "keys_gradient_averaged-fp32", "weights_not_normalised-bf16"],
)
def test_is_caught_and_located(ranks, plant, dtype):
    report, (*_, first, words) = ranks.run(2, _verify, plant, dtype)[0], BUGS[plant]
    assert report.verdict == "different" and report.first.name.startswith(first), report
    assert words in str(report) or dtype == torch.bfloat16, report
