import io
from contextlib import nullcontext

import pytest
import torch
from rich.console import Console

from gradloom.data import preview_samples
from tests.data.helpers import chat, write_jsonl

SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1},
    "llama": {"max_position_embeddings": 48, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(("pack", "trim"), [(True, False), (True, True), (False, True)])
def test_padding_reaches_neither_a_routers_loss_nor_scaled_positions(load, tmp_path, tokenizer, family, pack, trim):
    import transformers

    from gradloom import UsageError, causal_lm_loss

    def gradients(loss_of):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, **MODELS[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
        loss_of(model).backward()
        return [parameter.grad for parameter in model.parameters()]

    def agrees(batch):
        ours = gradients(lambda model: causal_lm_loss(model, batch)[0])
        return all((a - b).norm() <= 1e-5 * b.norm() + 1e-7 for a, b in zip(ours, plain, strict=True))

    record = chat("Hi", "Hello.")
    ids = torch.tensor([tokenizer.apply_chat_template(record["messages"], return_dict=False)])
    labels = torch.full_like(ids, -100)
    labels[:, -8:-1] = ids[:, -8:-1]
    plain = gradients(lambda model: model(ids, labels=labels).loss * 7)
    data = load(write_jsonl(tmp_path / "a.jsonl", [record]), seq_len=256, pack=pack)
    assert agrees(data.batch([0], trim_padding=trim))
    # Unmasked and packed, the padding is a document long enough to change RoPE for the other.
    with pytest.raises(UsageError, match="changes RoPE") if family == "llama" and pack else nullcontext():
        assert not agrees(data.batch([0], mask_padding=False))


def test_a_stock_model_keeps_the_conversations_of_a_packed_batch_apart(load, tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **SIZES, **HEADS, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    path = write_jsonl(tmp_path / "a.jsonl", [chat("Hi", "Hello."), chat("Bye", "See you.")])

    def gradients(batches):
        loss = sum(model(**batch).loss * (batch["labels"] != -100).sum() for batch in batches)
        return torch.autograd.grad(loss, list(model.parameters()))

    alone = load(path, seq_len=80, pack=False)
    expected = gradients([alone.batch([number], trim_padding=True) for number in range(2)])
    torch.testing.assert_close(gradients([load(path, seq_len=80).batch([0])]), expected)


def test_trimmed_and_masked_held_out_rows(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("Q", "A")])
    data = load(path, eval_data=path, seq_len=64)
    batch = data.eval_batch([0, 1], trim_padding=True)
    assert batch["packed_mask"].tolist() == [[1] * 23, [0] * 23]
    assert batch["position_ids"].tolist() == [list(range(23)), [0] * 23]
    assert data.eval_batch([1], trim_padding=True)["labels"].tolist() == [[-100, -100]]


def test_a_preview_marks_what_is_scored_and_leaves_the_terminal_alone(load, tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("[/bold]:smile:\x1b[2J\u202e⟧", "[red]é\r\x9b")])
    screen = io.StringIO()
    for line in preview_samples(load(path, seq_len=128), tokenizer):
        Console(file=screen, width=200, color_system=None).print(line)
    assert screen.getvalue().splitlines() == [
        "Scored tokens are in ⟦ ⟧.",
        "Answers end with <|im_end|> (259).",
        "Sample 0: 55 tokens, 11 scored",
        r"  <|im_start|>user\n[/bold]:smile:\x1b[2J\u202e\u27e7<|im_end|>\n<|im_start|>assistant\n"
        r"⟦[red]é\r\x9b<|im_end|>⟧\n",
    ]


def test_a_preview_shortens_long_texts_and_full_samples(load, tmp_path, tokenizer):
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdefghijklmno"}]), seq_len=15, version=1)
    assert preview_samples(data, tokenizer, limit=6)[-1].plain == "  a⟦bcd ... 8 more characters ... mno⟧"
    data = load(write_jsonl(tmp_path / "a.jsonl", [chat("Q", "A")] * 5), seq_len=128)
    lines = [line.plain for line in preview_samples(data, tokenizer)]
    assert (lines[2], lines[-1]) == ("Sample 0: 115 tokens, 10 scored, in 5 conversations", "  and 2 more")
    assert sum("⟦A" in line.plain for line in preview_samples(data, tokenizer, limit=None)) == 5
