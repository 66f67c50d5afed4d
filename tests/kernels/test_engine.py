"""`parallelize(kernels=True)` from the loss to the update."""

import copy
from unittest.mock import patch

import pytest
import torch

from gradloom import Layout, UsageError, causal_lm_loss, parallelize
from gradloom.kernels import runtime
from gradloom.optim.optimizer import updater_of
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.loss.common import with_mtp
from tests.tiny import mtp_loss, text, tiny


def groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0, "betas": (0.8, 0.9)},
    ]


def check_gradients(device, layout):
    plain = with_mtp(depth=1, num_hidden_layers=1, tie_word_embeddings=True)
    engine = parallelize(copy.deepcopy(plain), layout, kernels=True, device=device)
    batches = [text(rank, rows=1, length=5) for rank in range(engine.data_size)]
    launched, code = set(), runtime.device_code()

    class Spy:
        def __getattr__(self, name):
            launched.add(name)
            return getattr(code, name)

    with patch.object(runtime, "device_code", Spy):
        engine.forward_backward(causal_lm_loss, [{"input_ids": batches[engine.data_rank]["input_ids"].to(device)}])
        assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, mtp_loss, batches)[1])
        engine.optimizer(torch.optim.AdamW).step()
    engine.close()
    layers = {f"{name}_{way}" for name in ("rms_norm", "swiglu") for way in ("forward", "backward")}
    assert launched == {"cross_entropy", "adamw", *layers}


def check_updates(device, layout, dtype, settings):
    """Against torch.optim.AdamW on the same gradients. The third step is non-finite, and `unused` never gets one."""
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(7, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 3))
    plain.unused = torch.nn.Parameter(torch.ones(2, 2))
    engine = parallelize(copy.deepcopy(plain), layout, dtype=dtype, kernels=True, device=device, bucket_mib=0.004)
    ours = engine.optimizer(torch.optim.AdamW, groups(engine.model), lr=0.01, weight_decay=0.2, **settings)
    theirs = torch.optim.AdamW(groups(plain), lr=0.01, weight_decay=0.2, **settings)
    for step in range(4):
        x = torch.randn(engine.data_size, 5, 7)[engine.data_rank].to(device) * (torch.nan if step == 2 else 1)
        engine.forward_backward(lambda model, x: (model(x).float().square().sum(), 5), [x])
        engine.clip_grad_norm_(0.5)
        gradients = engine.full_gradients()
        for name, param in plain.named_parameters():
            param.grad = gradients.get(name)
        for group in (*ours.param_groups, *theirs.param_groups):
            group["lr"] *= 0.9
        ours.step()
        ours.zero_grad()
        if step != 2:
            theirs.step()
        masters = engine.full_state_dict()
        with engine.gathered():
            for (name, param), expected in zip(engine.model.named_parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(masters[name].float(), expected.detach(), rtol=1e-6, atol=1e-7)
                assert torch.equal(param.detach().cpu(), masters[name].to(param.dtype))
    for master, entry in updater_of(ours).masters.entries.items():
        expected = theirs.state[plain.get_parameter(entry.spec.name)]
        assert ours.state[master].keys() == expected.keys()
        for key, value in ours.state[master].items():
            whole = expected[key].view(-1)
            part = whole if key == "step" else whole[slice(*entry.spec.span)]
            torch.testing.assert_close(
                value.view(-1).cpu().float(), part, rtol=1e-5, atol=1e-6 * float(whole.abs().max())
            )
    engine.close()


def check_resume(device, folder):
    """Three steps, each in a new engine that loads the last one's checkpoint."""

    def run(*choices):
        for step, kernels in enumerate(choices):
            torch.manual_seed(0)
            engine = parallelize(torch.nn.Linear(5, 3), kernels=kernels, device=device)
            optimizer = engine.optimizer(torch.optim.AdamW, lr=0.1)
            if step:
                engine.load(folder, optimizer)
            engine.forward_backward(lambda model, x: model(x).square().sum(), [torch.randn(4, 5).to(device)])
            optimizer.step()
            optimizer.zero_grad()
            engine.save(folder, optimizer)
        return engine.full_state_dict()

    torch.testing.assert_close(run(True, False, True), run(False, False, False), rtol=1e-6, atol=1e-7)


def test_checkpoints_pass_between_kernels_on_and_off(on_kernels, tmp_path):
    on_kernels(check_resume, tmp_path / "checkpoint")


def test_gradients(on_kernels):
    on_kernels(check_gradients, Layout())


@pytest.mark.parametrize(
    ("dtype", "settings"), [(torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, {"amsgrad": True})], ids=str
)
@pytest.mark.tiers(quick=1)
def test_updates(on_kernels, dtype, settings):
    on_kernels(check_updates, Layout(), dtype, settings)


LAYOUTS = [
    Layout(zero=1),
    Layout(zero=2),
    Layout(zero=3),
    Layout(weight_shards=2),
    Layout(tp=2, sequence_parallel=True),
]


def check_layout(device, layout):
    check_gradients(device, layout)
    if layout.tp == 1:
        check_updates(device, layout, torch.bfloat16, {})


@pytest.mark.parametrize("layout", LAYOUTS, ids=["zero1", "zero2", "zero3", "shards2", "tp"])
@pytest.mark.tiers(thorough=["interpreter-tp", "gpu-shards2"])
def test_two_ranks(on_kernel_ranks, layout):
    on_kernel_ranks(check_layout, layout)


def test_a_cpu_is_refused():
    with pytest.raises(UsageError, match="kernels=True needs"):
        parallelize(tiny(), kernels=True, device="cpu")
