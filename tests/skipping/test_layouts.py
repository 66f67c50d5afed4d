"""Skipping under every axis and option gives plain PyTorch's gradient, and really skips."""

import copy

import peft
import pytest
import torch

import gradloom
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.engine.replay import taped
from tests.skipping.common import MOE, WINDOW, build, check_parity, conversations, mixed, stacked, start, unshared
from tests.tensor_parallel.common import check_step, compiled_with
from tests.tiny import loss_by_document, mtp_loss, own_loss, shake


def unpacked(seed):
    return [stacked(conversations(seed)), stacked(conversations(seed + 9), left=3), unshared(seed)]


def _losses_and_direct_calls(kind, changes, options):
    assert check_parity(build(kind, **changes), **options)[1] > 0.3
    assert check_parity(build(kind, **changes), own_loss, own_loss, unpacked, **options)[1] > 0.3


def case(size, kind="llama", changes=None, **options):
    return pytest.param(size, kind, changes or {}, options, id=f"{size}-{kind}-{options}")


CASES = [
    case(1),
    case(2, "qwen2", WINDOW, zero=3, recompute=True),
    case(2, cp=2),
    case(1, "gpt2", recompute="selective"),
    case(1, "gpt_oss", {"sliding_window": 5}),
    case(1, "gemma2", {"sliding_window": 5}, recompute="offload"),
    case(2, zero=2, merge_gemms=True),
    case(2, weight_shards=2),
    case(2, "qwen3", tp=2),
    case(2, "qwen3", tp=2, sequence_parallel=True, tp_overlap=True, recompute=True),
    case(3, "qwen2", WINDOW, cp=3, zero=3),
    case(3, cp=3),
    case(2, pp=2),
    case(2, "gpt2", {"num_hidden_layers": 4}, pp=2, pp_schedule="zbv"),
    case(4, tp=2, sequence_parallel=True, cp=2),
    case(4, tp=2, sequence_parallel=True, pp=2),
    case(4, cp=2, pp=2),
]


@pytest.mark.parametrize(("size", "kind", "changes", "options"), CASES)
@pytest.mark.tiers(quick=3)
def test_losses_and_direct_calls(ranks, size, kind, changes, options):
    ranks.run(size, _losses_and_direct_calls, kind, changes, options)


def _routers(options):
    """The model's own router loss, and then the engine's loads and global loss against those of a step that skips
    nothing."""
    assert check_parity(build("mixtral", **MOE), oracle=own_loss, batches=unpacked, **options)[1] > 0.3
    results = []
    for skips in (True, False):
        engine = start(build("qwen2_moe"), balance="global", unpad=skips, share_prefixes=skips, **options)
        optimizer = engine.optimizer(torch.optim.SGD, lr=0.0)
        engine.forward_backward(gradloom.causal_lm_loss, mixed(engine.data_rank))
        optimizer.step()  # The global loss has no gradient before the first update.
        engine.zero_grad()
        engine.forward_backward(gradloom.causal_lm_loss, mixed(engine.data_rank + 2))
        results.append((engine.full_gradients(), engine.expert_load))
        assert (engine.skipped_share() > 0.3) == skips
    assert_gradients_equal(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"ep": 2}),
        pytest.param(2, {"cp": 2, "recompute": True}, marks=pytest.mark.thorough),
        pytest.param(2, {"ep": 2, "tp": 2, "sequence_parallel": True}, marks=pytest.mark.thorough),
        pytest.param(2, {"pp": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_routers_count_a_shared_token_for_each_of_its_sequences(ranks, size, options):
    ranks.run(size, _routers, options)


def _logprobs(options):
    def weighted(logprobs, batch):
        return (logprobs * torch.arange(logprobs.numel()).view_as(logprobs).cos()).sum(), 100

    def ours(model, batch):
        return weighted(gradloom.token_logprobs(model, batch), batch)

    def plain(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")
        return weighted(torch.nn.functional.pad(-losses, (1, 0)), batch)

    assert check_parity(build(), ours, plain, unpacked, **options)[1] > 0.3


@pytest.mark.parametrize("options", [{"tp": 2}, {"cp": 2}], ids=str)
def test_token_logprobs(ranks, options):
    ranks.run(2, _logprobs, options)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_transformers_checkpointing(reentrant):
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    assert check_parity(copy.deepcopy(model))[1] > 0.3
    assert check_parity(model, own_loss, own_loss, unpacked)[1] > 0.3


@pytest.mark.parametrize(("unpad", "share_prefixes"), [(True, False), (False, True), (False, False)])
def test_each_option_alone(unpad, share_prefixes):
    options = {"unpad": unpad, "share_prefixes": share_prefixes}
    same_lengths = stacked([sequence[:26] for sequence in conversations() if len(sequence) > 25])
    assert (check_parity(build(), batches=lambda _: [unshared()], **options)[1] > 0) == unpad
    assert (check_parity(build(), batches=lambda _: [same_lengths], **options)[1] > 0) == share_prefixes
    check_parity(build(), **options)


def test_multi_token_prediction_computes_every_token():
    model = build()
    shake(gradloom.add_mtp(model, 1))
    assert check_parity(model, oracle=mtp_loss)[1] == 0


def test_fp8_gives_the_gradient_that_it_gives_without_skipping():
    """Within FP8's rounding, since a shared token's gradients are summed before they are rounded."""
    gradients = {}
    for name, options in {
        "exact": {},
        "all": {"fp8": True, "unpad": False, "share_prefixes": False},
        "skips": {"fp8": True},
    }.items():
        include = {"fp8_include": "*.mlp"} if options else {}
        engine = start(build(hidden_size=32, intermediate_size=64), **options, **include)
        engine.forward_backward(gradloom.causal_lm_loss, mixed())
        gradients[name] = torch.cat([gradient.flatten() for gradient in engine.full_gradients().values()])
    assert engine.skipped_share() > 0.3
    errors = {name: (gradients[name] - gradients["exact"]).norm() for name in ("all", "skips")}
    assert 0 < errors["skips"] < 1.2 * errors["all"]


@pytest.mark.thorough
def test_compiled_blocks_serve_every_count_of_tokens_with_few_graphs():
    model = build()
    plain = copy.deepcopy(model)
    with compiled_with("aot_eager") as compiled:
        engine = start(model, compile=True)
        for extra in (0, 20, 40, 70):
            batch = stacked([torch.cat([x, x.repeat(5)[:extra]]) for x in conversations(extra)])
            check_step(engine, plain, own_loss, [batch])
            assert engine.skipped_share() > 0.15
            engine.zero_grad()
        assert compiled() == (2, [])


def _replays():
    model = build()
    plain = copy.deepcopy(model)
    with taped() as recorder:
        engine = start(model, cuda_graph=True)
        for step in range(7):
            # The second rank's sequences need more room, and each step's have other lengths and branches.
            batches = [
                stacked([x[: 47 - step] for x in conversations(step)] + [conversations(50 + step)[0]] * rank, length=64)
                for rank in range(2)
            ]
            check_step(engine, plain, gradloom.causal_lm_loss, batches, loss_by_document)
            engine.zero_grad()
            skipped = engine.skipped_share()
        assert recorder.captures == 1 and recorder.replays >= 3
        assert skipped >= 0.45


def test_a_cuda_graph_replays_with_other_tokens_to_skip(ranks):
    ranks.run(2, _replays)


def _hook_on_one_rank(options):
    model = build()
    shapes = []
    if torch.distributed.get_rank() == 1:
        hook = lambda module, args, output: shapes.append(output.shape[:2])  # noqa: E731
        model.model.norm.register_forward_hook(hook)
    _, expected = plain_gradients(build(), loss_by_document, mixed())
    engine = start(model, **options)
    engine.forward_backward(gradloom.causal_lm_loss, mixed())
    assert_gradients_equal(engine.full_gradients(), expected)
    assert engine.skipped_share() == 0
    assert shapes in ([], [batch["input_ids"].shape for batch in mixed()])


@pytest.mark.parametrize("options", [{"tp": 2}, {"pp": 2}], ids=str)
def test_a_hook_on_one_rank_makes_all_that_share_its_batch_compute_every_token(ranks, options):
    ranks.run(2, _hook_on_one_rank, options)


def _on_gpus(kind, changes, options):
    """FlashAttention with a window, and flex attention for the soft cap. Each step has other tokens to skip."""
    model = build(kind, hidden_size=128, head_dim=64, initializer_range=0.02, **changes)
    plain = copy.deepcopy(model)
    engine = start(model, dtype=torch.bfloat16, **options)
    for step in range(4):
        batches = [stacked([x.repeat_interleave(4) for x in conversations(step)], length=256)]
        engine.zero_grad()
        # Every other batch must be read back from the device.
        given = [{key: value.to(engine.device if step % 2 else "cpu") for key, value in batches[0].items()}]
        engine.forward_backward(gradloom.causal_lm_loss, given)
        expected = plain_gradients(plain, loss_by_document, batches)[1]
        assert_gradients_equal(engine.full_gradients(), expected, rtol=5e-2, floor=1e-3)
        is_first_for_graph = step == 0 and options.get("cuda_graph")  # The loss hasn't yet said how it reads a batch.
        assert engine.skipped_share() >= 0.5 or is_first_for_graph
    engine.close()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "kind", "changes", "options"),
    [
        case(2, "qwen3", WINDOW, cp=2),
        case(1, "qwen3", WINDOW, zero=3, recompute=True, compile=True, cuda_graph=True),
        case(1, "gemma2", {"attn_logit_softcapping": 5.0}),
    ],
)
@pytest.mark.tiers(thorough=2)
def test_on_gpus(gpu_ranks, size, kind, changes, options):
    gpu_ranks.run(size, _on_gpus, kind, changes, options)


def _embedding_that_counts_its_tokens():
    model = build()
    model.model.embed_tokens.scale_grad_by_freq = True
    with pytest.raises(gradloom.UsageError, match="scale_grad_by_freq"):
        start(model, cp=2)


def test_cp_refuses_an_embedding_that_counts_its_tokens(ranks):
    ranks.run(2, _embedding_that_counts_its_tokens)
