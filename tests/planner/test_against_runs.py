"""The planner's figures against those of real steps on real ranks."""

from dataclasses import asdict

import pytest

from gradloom import Layout
from gradloom.planner.config import PlanConfig
from gradloom.planner.plan import make_plan
from tests.planner.real import MICRO_BATCH, MICRO_BATCHES, SEQ_LEN, SIZES, measure, write_config

GPT2 = {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
TIED = {"tie_word_embeddings": True}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}


def case(world, layout, model=None, **settings):
    name = "-".join(f"{key}={value}" for key, value in {**layout, **settings, **(model or {})}.items() if value != 0.0)
    return pytest.param(world, layout, model or {}, settings, id=f"{world}:{name}")


CASES = [
    case(1, {"zero": 0}),
    case(2, {"zero": 0}, GPT2),
    case(3, {"zero": 1}, dtype="bf16"),
    case(2, {"zero": 1}, TIED, dtype="bf16", reduce_dtype="bf16", recompute="full"),
    case(2, {"zero": 1}, {"model_type": "qwen3"}, recompute="selective"),
    case(2, {"zero": 2}, TIED, dtype="bf16"),
    case(3, {"zero": 3}),
    case(2, {"zero": 3}, TIED, recompute="full", reduce_dtype="bf16"),
    case(4, {"zero": 1, "replicas": 2}),
    case(4, {"zero": 3, "replicas": 2}, dtype="bf16"),
    case(2, {"zero": 0, "weight_shards": 2}, TIED),
    case(4, {"zero": 1, "weight_shards": 2}, recompute="full"),
    case(2, {"zero": 0, "tp": 2}),
    case(2, {"zero": 0, "tp": 2}, GPT2, recompute="full"),
    case(4, {"zero": 0, "tp": 4, "sequence_parallel": True}, dtype="bf16"),
    case(2, {"zero": 0, "tp": 2, "sequence_parallel": True}, recompute="selective"),
    case(4, {"zero": 3, "tp": 2, "sequence_parallel": True}, {"model_type": "qwen3"}, recompute="full"),
    case(4, {"zero": 0, "tp": 2, "weight_shards": 2}),
    case(2, {"zero": 3, "cp": 2}),
    case(4, {"zero": 1, "cp": 4}, dtype="bf16", recompute="full"),
    case(4, {"zero": 1, "cp": 2}, GPT2),
    case(4, {"zero": 2, "cp": 2, "tp": 2, "sequence_parallel": True}),
    case(2, {"zero": 1}, lora_rank=4),
    case(2, {"zero": 3}, lora_rank=4, dtype="bf16"),
    case(2, {"zero": 1, "weight_shards": 2}, lora_rank=4),
    case(2, {"zero": 3}, MIXTRAL),
    case(2, {"zero": 2}, {"model_type": "gemma2", "sliding_window": 8}),
    case(2, {"zero": 0, "tp": 2}, {"model_type": "phi3"}),
    case(1, {"zero": 0}, compile=True, dtype="bf16"),
    case(1, {"zero": 0}, GPT2, compile=True),
]


@pytest.mark.parametrize(("world", "layout", "model", "settings"), CASES)
@pytest.mark.tiers(
    quick="4:zero=1-replicas=2",
    thorough=[
        "1:",
        "2:zero=1-dtype=bf16-reduce_dtype=bf16-recompute=full-tie_word_embeddings=True",
        "3:zero=3",
        "4:zero=1-weight_shards=2-recompute=full",
    ],
)
def test_the_plan_matches_a_real_step(ranks, tmp_path, world, layout, model, settings):
    layout = Layout(**layout)
    config = PlanConfig(
        model=write_config(tmp_path, **model),
        gpus=world,
        seq_len=SEQ_LEN,
        micro_batch_size=MICRO_BATCH,
        global_batch_size=MICRO_BATCH * MICRO_BATCHES * layout.data_size(world),
        bucket_mib=0.25,
        **asdict(layout),
        **{"dtype": "fp32", "compile": False, "recompute": "none", **settings},
    )
    (planned,) = make_plan(config).estimates
    real = ranks.run(world, measure, config, layout)

    memory = dict(planned.memory, optimizer=planned.memory["moments"])
    memory = {"fp8": 0, "host": 0} | memory
    ours = {kind: memory[kind] for kind in real[0]["memory"]} | planned.sent_by_axes
    theirs = {kind: max(rank["memory"][kind] for rank in real) for kind in real[0]["memory"]}
    theirs |= {axes: max(rank["sent"][axes] for rank in real) for axes in real[0]["sent"]}
    kept = max(rank["kept"] for rank in real)
    peak = max(rank["peak"] for rank in real)
    assert ours == pytest.approx(theirs, rel=0.02)
    assert memory["activations"] == pytest.approx(kept, rel=0.15)
    if config.compile and config.dtype == "bf16":
        peak -= 4 * MICRO_BATCH * SEQ_LEN * SIZES["vocab_size"]  # Only a CPU widens the logits for the head's GEMM.
    assert memory["activations"] + memory["workspace"] == pytest.approx(peak, rel=0.15)
