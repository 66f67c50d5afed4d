"""QLoRA on a real model and real text, beside peft with bitsandbytes."""

import pydoc_data.topics

import peft
import pytest
import torch
import transformers

import gradloom
from gradloom.hf.assembly import Lora, assemble
from gradloom.hf.loading import find_model
from gradloom.testing import assert_gradients_equal
from tests.quantization.sources import load

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS = 12


@pytest.mark.slow
def test_qlora_follows_peft_with_bitsandbytes(tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME).encode(pydoc_data.topics.topics["specialnames"][:12_000])
    batches = torch.tensor(tokens[: STEPS * 96]).view(STEPS, 1, -1)
    model, stored = assemble(find_model(NAME), lora=Lora(rank=8))
    engine = gradloom.parallelize(model, weights=stored.tensors, quantize="nf4", device="cpu")
    engine.export(tmp_path / "start", lora="adapter")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    base = load(NAME, quantization_config=config, device_map="cpu")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True).train()
    trained = {name: param for name, param in theirs.named_parameters() if param.requires_grad}
    their_optimizer = torch.optim.AdamW(trained.values(), lr=1e-3)
    optimizer = engine.optimizer(torch.optim.AdamW, lr=1e-3)
    losses = []
    for step, ids in enumerate(batches):
        ours = engine.forward_backward(gradloom.causal_lm_loss, [{"input_ids": ids}]).loss
        with torch.compiler.set_stance("force_eager"):
            loss = theirs(ids, labels=ids).loss
            loss.backward()
        if step == 0:
            assert_gradients_equal(engine.full_gradients(), {name: p.grad for name, p in trained.items()}, rtol=1e-3)
        for each in (optimizer, their_optimizer):
            each.step()
            each.zero_grad()
        losses.append((ours.item(), loss.item()))
    print(losses)
    assert max(abs(ours - loss) for ours, loss in losses) < 1e-3
    with torch.no_grad():
        assert engine.model(batches[0], labels=batches[0]).loss < losses[0][0] - 0.3
