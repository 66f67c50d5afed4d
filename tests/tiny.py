"""Tiny models, batches, and losses written without gradloom."""

import torch
import torch.nn.functional as F
import transformers

from gradloom.testing import assert_gradients_equal, plain_gradients

VOCABULARY = 37

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SPECIAL = {
    "gpt2": _NO_DROPOUT,
    "gpt_bigcode": {**_NO_DROPOUT, "num_key_value_heads": 1},
    "gpt_neox": {"rotary_pct": 0.5},
    "stablelm": {"partial_rotary_factor": 0.5},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.0},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, **_EXPERTS},
    "olmoe": {"num_experts": 4, **_EXPERTS},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 8, **_EXPERTS},
    "qwen3_moe": {"num_experts": 4, **_EXPERTS},
    "deepseek_v3": {
        **_EXPERTS,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
}


def tiny(kind="llama", seed=0, attention=None, **changes):
    config = transformers.AutoConfig.for_model(kind, **{**_SIZES, **_SPECIAL.get(kind, {}), **changes})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return shake(model).train()


def shake(module):
    """Norm weights of one and biases of zero would hide mistakes."""
    with torch.no_grad():
        for param in module.parameters():
            if param.ndim == 1 and not param.is_meta:
                param.add_(0.2 * torch.randn_like(param))
    return module


def text(seed=0, rows=2, length=9):
    return {"input_ids": torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))}


def padded(seed=0):
    """One row padded on the right, and one on the left."""
    return {**text(seed), "attention_mask": torch.tensor([[1] * 6 + [0] * 3, [0] * 2 + [1] * 7])}


def packed(seed=0):
    """Documents of 5, 1 and 3 tokens, and of 2 and 7, with some labels ignored."""
    batch = text(seed)
    labels = batch["input_ids"].clone()
    labels[0, 2] = labels[1, 4] = -100
    return {**batch, "labels": labels, "position_ids": torch.tensor([[*range(5), 0, *range(3)], [0, 1, *range(7)]])}


def documents(batch):
    """Each document's tokens and labels, without padding."""
    for row, ids in enumerate(batch["input_ids"]):
        labels, positions = batch.get("labels", batch["input_ids"])[row], torch.arange(len(ids))
        if "position_ids" in batch:
            positions = batch["position_ids"][row]
        real = batch["attention_mask"][row].bool() if "attention_mask" in batch else torch.ones_like(ids).bool()
        cuts = [int(at) for at in (positions[real] == 0).nonzero() if at]
        yield from zip(ids[real].tensor_split(cuts), labels[real].tensor_split(cuts), strict=True)


def own_loss(model, batch):
    """The model's own mean loss, as a sum and a count."""
    labels = batch.get("labels", batch["input_ids"])
    count = (labels[:, 1:] != -100).sum()
    return model(**{**batch, "labels": labels}, use_cache=False).loss * count, count


def loss_by_document(model, batch):
    total, count = 0.0, 0
    for ids, labels in documents(batch):
        logits = model(ids[None], use_cache=False).logits[0]
        total = total + F.cross_entropy(logits[:-1], labels[1:], reduction="sum")
        count += int((labels[1:] != -100).sum())
    return total, count


def mtp_sums(model, batch, transform=lambda logits: logits):
    """Each depth's summed loss and count, the model's own first. It cuts each document short where gradloom shifts."""
    decoder, embed, head = model.base_model, model.get_input_embeddings(), model.get_output_embeddings()
    sums, counts = [0.0] * (len(model.mtp.depths) + 1), [0] * (len(model.mtp.depths) + 1)
    for ids, labels in documents(batch):
        state = decoder(ids[None], use_cache=False).last_hidden_state
        for k, depth in enumerate([None, *model.mtp.depths]):
            if depth is not None:
                joined = torch.cat([depth.enorm(embed(ids[None, k:])), depth.hnorm(state[:, :-1])], dim=-1)
                state = joined @ depth.eh_proj.weight.T
                state = depth.norm(depth.block(state, **_block_arguments(decoder, state)))
            logits = transform(head(state[0, :-1]))
            sums[k] = sums[k] + F.cross_entropy(logits, labels[k + 1 :], reduction="sum")
            counts[k] += int((labels[k + 1 :] != -100).sum())
            if state.shape[1] == 1:
                break
    return sums, counts


def _block_arguments(decoder, state):
    length = state.shape[1]
    hidden, config = state.new_full((1, 1, length, length), -torch.inf), decoder.config
    # A depth is like the last block, also in its window.
    slides = (getattr(config, "layer_types", None) or ["sliding_attention"])[-1] == "sliding_attention"
    window = (slides and getattr(config, "sliding_window", None)) or length
    arguments = {"attention_mask": hidden.triu(1) + hidden.tril(-window)}
    if hasattr(decoder, "rotary_emb"):
        arguments["position_embeddings"] = decoder.rotary_emb(state, torch.arange(length)[None])
    return arguments


def mtp_loss(model, batch, factor=0.1, transform=lambda logits: logits):
    sums, counts = mtp_sums(model, batch, transform)
    return sums[0] + factor / len(sums[1:]) * sum(sums[1:]), counts[0]


def assert_same(model, loss_fn, oracle, *batches):
    """Equal losses and gradients, on a model without an engine."""
    loss, gradients = plain_gradients(model, loss_fn, batches)
    expected_loss, expected = plain_gradients(model, oracle, batches)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-6, atol=0)
    assert_gradients_equal(gradients, expected)
