"""The RMSNorm and SwiGLU kernels, and the modules that get them."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradloom import UsageError, causal_lm_loss, parallelize
from gradloom.core.fast_paths import FastPaths
from gradloom.engine.install_kernels import install_kernels
from gradloom.kernels import checks, rms_norm, runtime, swiglu
from gradloom.model.patches import Patches
from gradloom.testing import assert_gradients_equal, plain_gradients
from tests.kernels.rounding import assert_rounded
from tests.tensor_parallel.common import compiled_with
from tests.tiny import own_loss, text, tiny

DTYPES = [torch.float32, torch.bfloat16]
ON = FastPaths(layer_kernels=True)


def results(function, inputs, upstream):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, upstream)]


def compare(function, oracle, inputs):
    upstream = torch.randn_like(inputs[0])
    exact = results(oracle, [x.double() for x in inputs], upstream.double())
    for found, expected in zip(results(function, inputs, upstream), exact, strict=True):
        assert found.dtype == upstream.dtype
        assert_rounded(found, expected, scale=max(1, expected.abs().max()))


def check_norm(device, shape, dtype, offset):
    torch.manual_seed(0)
    x = torch.randn(shape, device=device, dtype=dtype).transpose(0, 1)
    inputs = [x, torch.randn(shape[-1], device=device, dtype=dtype)]
    for function in (rms_norm.rms_norm, rms_norm.reference):
        compare(
            lambda x, w, function=function: function(x, w, 0.01, offset),
            lambda x, w: F.rms_norm(x, w.shape, w + offset, 0.01),
            inputs,
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "offset"), [((1, 1, 1), 0.0), ((7, 11, 130), 1.0), ((2, 3, 2049), 0.0)])
def test_rms_norm(on_kernels, shape, dtype, offset):
    on_kernels(check_norm, shape, dtype, offset)


def check_swiglu(device, shape, dtype):
    torch.manual_seed(0)
    both = 5 * torch.randn(*shape[:-1], 2 * shape[-1], device=device, dtype=dtype)
    for function in (swiglu.swiglu, swiglu.reference):
        for inputs in (both.chunk(2, dim=-1), (both[..., ::2], both[..., 1::2].contiguous())):
            compare(function, lambda gate, up: F.silu(gate) * up, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1,), (2, 3, 37), (3, 2049)])
def test_swiglu(on_kernels, shape, dtype):
    on_kernels(check_swiglu, shape, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "swiglu"])
def test_past_two_to_the_31_elements(name):
    x = torch.randn(2**19 + 3, 4099, device="cuda", dtype=torch.bfloat16)
    upstream = torch.zeros_like(x)
    upstream[-5:].normal_()  # so that the weight's gradient comes from the last rows alone
    if name == "swiglu":
        found = [y[-5:] for y in results(swiglu.swiglu, [x, x], upstream)]
        exact = results(swiglu.reference, [x[-5:].double()] * 2, upstream[-5:].double())
    else:
        y, dx, dw = results(lambda x, w: rms_norm.rms_norm(x, w, 1e-6), [x, x[0]], upstream)
        found, inputs = [y[-5:], dx[-5:], dw], [x[-5:].double(), x[0].double()]
        exact = results(lambda x, w: rms_norm.reference(x, w, 1e-6), inputs, upstream[-5:].double())
    for pair in zip(found, exact, strict=True):
        assert_rounded(*pair)


def check_model(device, kind, counts, compiled=False):
    plain = tiny(kind).to(device)
    model, batches = copy.deepcopy(plain), [{"input_ids": text(length=4)["input_ids"].to(device)}]
    installed = list(install_kernels(model, torch.device(device), ON, Patches()).values())
    assert (installed.count("rms_norm"), installed.count("swiglu")) == counts
    if compiled:
        for block in model.model.layers:
            block.forward = torch.compile(block.forward, fullgraph=True, backend=compiled)
    assert_gradients_equal(
        plain_gradients(model, causal_lm_loss, batches)[1], plain_gradients(plain, own_loss, batches)[1]
    )


@pytest.mark.parametrize(
    ("kind", "counts"),
    [("llama", (5, 2)), ("qwen3", (9, 2)), ("gemma2", (9, 0)), ("phi3", (5, 2)), ("olmo2", (9, 2)), ("gpt2", (0, 0))],
)
def test_a_model_with_the_kernels_installed(on_kernels, kind, counts):
    on_kernels(check_model, kind, counts)


def test_the_kernels_trace_without_a_break(on_kernels):
    on_kernels(check_model, "llama", (5, 2), "aot_eager")


@pytest.mark.gpu
def test_the_kernels_in_compiled_blocks():
    check_model("cuda", "qwen3", (9, 2), "inductor")


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.eps, self.function = nn.Parameter(torch.ones(8)), 1e-6, function

    def forward(self, x):
        return self.function(self, x)


class MLP(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4)
        self.act, self.function = nn.SiLU(), function

    def forward(self, x):
        return self.down_proj(self.function(self, self.gate_proj(x), self.up_proj(x)))


def rms(x, eps=1e-6):
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def hooked_activation():
    mlp = MLP(lambda m, gate, up: m.act(gate) * up)
    mlp.act.register_forward_hook(lambda *_: None)
    return mlp


@pytest.mark.parametrize(
    ("build", "kernel"),
    [
        (lambda: nn.RMSNorm(8, eps=1e-5), "rms_norm"),
        (lambda: nn.RMSNorm(8, eps=1e-5, device="meta"), "rms_norm"),
        (lambda: Norm(lambda m, x: x / rms(x) * m.weight), "rms_norm"),
        (lambda: nn.LayerNorm(8, bias=False), None),
        (lambda: Norm(lambda m, x: x / rms(x, 1e-5) * m.weight), None),
        (lambda: Norm(lambda m, x: x / (rms(x, 0) + m.eps) * m.weight), None),
        (lambda: Norm(lambda m, x: x / rms(x).detach() * m.weight), None),
        (lambda: Norm(lambda m, x: (x / rms(x) * m.weight).float()), None),
        (lambda: Norm(lambda m, x: F.dropout(x / rms(x) * m.weight, 0.1, m.training)), None),
        (lambda: MLP(lambda m, gate, up: m.act(gate) * up), "swiglu"),
        (lambda: MLP(lambda m, gate, up: m.act(up) * gate), None),
        (lambda: MLP(lambda m, gate, up: F.gelu(gate) * up), None),
        (lambda: MLP(lambda m, gate, up: m.act(gate.clamp(max=100)) * up), None),
        (hooked_activation, None),
    ],
)
def test_only_the_exact_function_is_replaced(build, kernel, monkeypatch):
    monkeypatch.setattr(runtime, "require", lambda device: None)
    module = build().eval()
    state = torch.get_rng_state()
    assert install_kernels(module, torch.device("cpu"), ON, Patches()).get("") == kernel
    assert ("forward" in vars(module)) == (kernel is not None)
    assert not module.training
    assert torch.equal(torch.get_rng_state(), state)


def test_a_cpu_is_refused():
    with pytest.raises(UsageError, match="kernels=True needs"):
        install_kernels(nn.RMSNorm(8), torch.device("cpu"), ON, Patches())


def check_the_checks(device):
    """Each passes, and fails once its kernel is wrong in one row."""
    where = torch.device(device)
    cases = {
        "rms_norm_backward": (partial(checks.check_rms_norm, where, torch.float32, 5, 24), 3),
        "swiglu_backward": (partial(checks.check_swiglu, where, torch.float32, 5, 24), 3),
        "cross_entropy": (partial(checks.check_cross_entropy, where, torch.float32, 5, 70), 0),
    }
    code = runtime.device_code()
    for name, (check, output) in cases.items():
        assert check() is None

        class Spoilt:
            def __getitem__(self, grid, kernel=getattr(code, name), output=output):  # noqa: B008
                return lambda *args, **options: (kernel[grid](*args, **options), args[output][-1].mul_(1.01))

        with patch.object(code, name, Spoilt()):
            assert "is off by" in (check() or "")
    for dtype in DTYPES:
        assert checks.check_adamw(where, dtype, [5, 3000]) is None


def test_the_checks_that_tuning_makes(on_kernels):
    on_kernels(check_the_checks)


def check_compiled_mlp(device):
    """The gate's and up's gradients reach the merged GEMM in one buffer, and SwiGLU's result is not saved."""
    plain = tiny(num_hidden_layers=1)
    with compiled_with("aot_eager"):
        engine = parallelize(copy.deepcopy(plain), compile=True, kernels=True, merge_gemms=True, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        engine.forward_backward(own_loss, [text()])
    assert_gradients_equal(engine.full_gradients(), plain_gradients(plain, own_loss, [text()])[1])
    wide = [x for x in saved if x.shape[-1:] in ((24,), (48,)) and x.numel() >= 18 * 24]
    assert len({x.untyped_storage().data_ptr() for x in wide}) == 1


def test_a_compiled_mlp_saves_only_its_gate_and_up(on_kernels):
    on_kernels(check_compiled_mlp)
