"""What a real step holds and sends, measured without the planner."""

import json
from collections import Counter

import torch
import transformers
from torch.profiler import profile, record_function

import gradloom
from gradloom.testing import recorded

SEQ_LEN, MICRO_BATCH, MICRO_BATCHES = 32, 2, 2
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SIZES = {
    "model_type": "llama",
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def write_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(SIZES | changes))
    return str(path)


def measure(config, layout):
    """On each rank. `config` is a PlanConfig."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config.model))
    if config.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=config.lora_rank, target_modules="all-linear"))
    engine = gradloom.parallelize(
        model.train(),
        layout,
        dtype=DTYPES[config.dtype],
        reduce_dtype=DTYPES[config.reduce_dtype],
        recompute={"none": False, "full": True, "selective": "selective"}[config.recompute],
        compile=config.compile,
        bucket_mib=config.bucket_mib,
    )
    optimizer = engine.optimizer(torch.optim.AdamW, lr=1e-3)
    batch = {"input_ids": torch.randint(500, (MICRO_BATCH, SEQ_LEN))}

    def loss(model, batch):
        with record_function("the forward"):
            return gradloom.causal_lm_loss(model, batch)

    def step():
        engine.forward_backward(loss, [batch] * MICRO_BATCHES)
        optimizer.step()
        optimizer.zero_grad()

    step()
    with recorded() as events:
        step()
    # On some CPUs, oneDNN's bf16 GEMM packs a copy of its weight, which would count as the step's. A GPU's doesn't.
    with torch.backends.mkldnn.flags(enabled=config.compile), profile(profile_memory=True) as profiler:
        engine.forward_backward(loss, [batch] * MICRO_BATCHES)
    found = {"memory": engine.memory(), "sent": _sent(events, layout), **_allocated(profiler)}
    engine.close()
    return found


def _sent(events, layout):
    world = torch.distributed.get_world_size()
    sizes = {"tp": layout.tp, "cp": layout.cp, "weight": layout.weight_shards, "replica": layout.replicas}
    sizes["shard"] = layout.data_shards(world)
    totals = Counter()
    for event in events:
        axes = [axis for axis in event.group.split() if sizes.get(axis, 1) > 1]
        ways = torch.tensor([sizes[axis] for axis in axes]).prod().item()
        # The sums of the loss and the norm go over all ranks, and are a few hundred bytes.
        everyone = {"tp", "weight", "shard", "replica"} <= set(event.group.split())
        if event.phase == "launch" and axes and not everyone and not event.group.startswith("host"):
            share = {"send_recv": 1, "all_reduce": 2 * (ways - 1) / ways}.get(event.kind, (ways - 1) / ways)
            totals["+".join(axes)] += event.nbytes * share
    return dict(totals)


def _allocated(profiler):
    """From the allocator's log: what the first forward leaves allocated, and the peak until the second starts."""
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    first, second = (event for event in events if event.name() == "the forward")
    level = kept = peak = 0
    host_only = torch.get_rng_state().nbytes  # Recompute keeps this for each block, and never on a GPU.
    for event in events:
        if event.name() == "[memory]" and first.start_ns() <= event.start_ns() < second.start_ns():
            level += event.nbytes() * (abs(event.nbytes()) != host_only)
            peak = max(peak, level)
            kept = level if event.start_ns() <= first.end_ns() else kept
    return {"kept": kept, "peak": peak}
