import json
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradloom
from gradloom import Layout, UsageError, diff, verify
from gradloom.audit.compare import measure
from gradloom.audit.dump.statistics import host_threads
from gradloom.audit.verify import memory
from gradloom.audit.verify.plain import PlainMuon
from gradloom.cli.main import main
from gradloom.optim.matrices.rule import MuonRule
from tests.expert_parallel.common import build
from tests.tiny import text, tiny

from .models import WIDTH, Net, batches, loss_fn


def own_model(layout, options):
    model = Net(seed=dist.get_rank())
    model.blocks[0].up = nn.Sequential(model.blocks[0].up, nn.Dropout(0.5))
    before = [param.clone() for param in model.parameters()]
    report = verify(model, loss_fn, batches(dist.get_rank(), sizes=(2, 1)), layout, **options)
    assert all(map(torch.equal, before, model.parameters())) and model.blocks[0].up[1].p == 0.5
    return report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.tiers(quick="bf16")
def test_a_users_model_passes_on_every_rank(ranks, tmp_path, dtype):
    for report in ranks.run(2, own_model, Layout(zero=3), {"dtype": dtype, "keep": tmp_path}):
        assert report.ok and len(report.steps) == 2, report
        assert {"loss", "gradient norm", "embed.weight", "blocks.0/input0", "norm.bias/update"} <= set(report.tensors)
    assert diff(tmp_path / "plain", tmp_path / "ours").ok


def with_two_threads(folder):
    seen = {"model": set(), "distances": set()}

    def counted(where, function):
        return lambda *args: (seen[where].add(torch.get_num_threads()), function(*args))[1]

    with host_threads(2), patch.object(measure, "tensor_distance", counted("distances", measure.tensor_distance)):
        assert verify(Net(), counted("model", loss_fn), batches(), keep=folder).ok
        assert diff(folder / "plain", folder / "ours").ok
        return seen, torch.get_num_threads()


def test_the_model_has_all_threads_and_comparing_takes_one(ranks, tmp_path):
    assert ranks.run(1, with_two_threads, tmp_path) == [({"model": {2}, "distances": {1}}, 2)]


def test_bf16_on_the_wire_is_allowed_only_its_own_rounding(ranks):
    report = ranks.run(2, own_model, Layout(zero=2), {"reduce_dtype": torch.bfloat16})[0]
    assert report.verdict == "equal" and report.tensors["embed.weight"].error > 1e-4, report
    assert report.tensors["blocks.0/input0"].tolerance < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_on_gpus(gpu_ranks, cuda_graph):
    options = {"dtype": torch.bfloat16, "cuda_graph": "auto" if cuda_graph else False}
    report = gpu_ranks.run(2, own_model, Layout(zero=3), options)[0]
    assert report.ok and len(report.steps) == (6 if cuda_graph else 2), report


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def with_fault(fault, dtype=None, **options):
    """The fault shows only on the engine's side."""

    class Unsteady(torch.optim.SGD):
        def step(self):
            for group in self.param_groups if fault == "optimizer" and type(self) is not Unsteady else ():
                group["lr"] = 0.11
            super().step()

    steps = []

    def faulty_loss(model, batch):
        steps.append(None)
        late = fault == "second step" and len(steps) > 4
        factor = 1.05 if fault == "backward" or late else 1.0
        with model.blocks[1].down.register_forward_pre_hook(lambda _, args: WrongGradient.apply(*args, factor)):
            loss, count = loss_fn(model, batch)
        return loss, count + (fault == "count")

    if fault == "optimizer":
        options |= {"optimizer": Unsteady, "lr": 0.1}
    return verify(Net(), faulty_loss, batches(), plain_loss_fn=loss_fn, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("fault", "dtype", "step", "first"),
    [
        ("backward", None, 1, "blocks.1.down/input0"),
        ("backward", torch.bfloat16, 1, "blocks.1.down/input0"),
        ("second step", None, 2, "blocks.1.down/input0"),
        ("count", torch.bfloat16, 1, "count"),
        ("optimizer", None, 1, "embed.weight/update"),
    ],
)
@pytest.mark.tiers(
    quick="backward-dtype1-1-blocks.1.down/input0",
    thorough=["second step-None-2-blocks.1.down/input0", "count-dtype3-1-count"],
)
def test_faults_are_located(ranks, fault, dtype, step, first):
    (report,) = ranks.run(1, with_fault, fault, dtype)
    assert (report.ok, report.step, report.first.name) == (False, step, first), report


def ill_conditioned(factor):
    """The loss is off by a large constant that it takes away again, which costs fp32 four digits."""

    def loss(model, batch, offset=16000.0, factor=1.0):
        logits = (WrongGradient.apply(model(batch["ids"]), factor).float() + offset) - offset
        return logits.square().sum()

    return verify(Net(), lambda model, batch: loss(model, batch, 0.0, factor), batches(), plain_loss_fn=loss)


def test_a_near_miss_in_fp32_is_measured_against_fp64(ranks):
    (report,) = ranks.run(1, ill_conditioned, 1.0)
    assert report.ok and max(t.error for t in report.tensors.values() if t.kind == "dgrad") > 2e-4, report
    assert not ranks.run(1, ill_conditioned, 1.007)[0].ok


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.factors = nn.Parameter(torch.ones(WIDTH)), {}

    def forward(self, x):
        return x * WrongGradient.apply(self.weight, self.factors.get(x.dtype, 1.0))


def coarse_in_bf16(factor, faulty_dtype):
    """bf16 keeps none of the logits' digits beside the offset. One wgrad is scaled, in one dtype of the engine's."""

    def loss(model, batch, factors):
        model.norm[1].factors = factors
        return ((model(batch["ids"]) + 1024.0) - 1024.0).float().sub(0.1).square().sum()

    model = Net()
    model.norm = nn.Sequential(model.norm, Gain())
    faulty, sound = partial(loss, factors={faulty_dtype: factor}), partial(loss, factors={})
    return verify(model, faulty, batches(), plain_loss_fn=sound, dtype=torch.bfloat16)


def test_what_bf16_leaves_unchecked_is_repeated_in_fp32(ranks):
    healthy = ranks.run(2, coarse_in_bf16, 1.0, torch.float32)[0]
    assert healthy.verdict == "equal" and healthy.steps[0].precision == "float32", healthy
    assert "In bf16 nothing differed" in str(healthy)
    (faulty,) = ranks.run(1, coarse_in_bf16, 1.2, torch.float32)
    assert not faulty.ok and faulty.first.name == "norm.1.weight", faulty


def test_no_tolerance_hides_a_zeroed_gradient(ranks):
    (report,) = ranks.run(1, coarse_in_bf16, 0.0, torch.bfloat16)
    assert (report.verdict, report.first.name, report.first.cause.kind) == ("different", "norm.1.weight", "zeros")


def healthy_seeds(seeds, dtype):
    reports = (verify(Net(seed), loss_fn, batches(seed), dtype=dtype) for seed in seeds)
    return [str(report) for report in reports if not report.ok]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_twenty_healthy_seeds_raise_no_alarm(ranks, dtype):
    assert ranks.run(2, healthy_seeds, range(20), dtype) == [[], []]


def language_model():
    model = tiny("qwen2")
    gradloom.add_mtp(model, 1)
    return verify(model, gradloom.causal_lm_loss, [text(0), text(1)], Layout(tp=2, sequence_parallel=True))


def test_a_language_model(ranks):
    report = ranks.run(2, language_model)[0]
    assert report.ok and "mtp.depths.0.block/input0" in report.tensors, report


def test_a_model_on_the_meta_device_is_refused():
    with pytest.raises(UsageError, match="Load its weights first"):
        verify(Net().to("meta"), loss_fn, batches())


@pytest.fixture
def flags(tmp_path):
    tiny(vocab_size=260).save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("All that is wanted of this text is its length. " * 40)
    flags = ["--model", tmp_path / "model", "--tokenizer", "bytes", "--data", tmp_path / "text.txt", "--seq-len", 16]
    flags += ["--cache-dir", tmp_path / "cache", "--nproc", 1, "--device", "cpu"]
    return list(map(str, flags))


def test_the_command_repeats_in_fp32(flags, capsys):
    with patch.object(measure, "TOO_WIDE", 1e-3):
        assert main(["verify", *flags, "--dtype", "bf16"]) == 0
    assert "within float32 rounding" in capsys.readouterr().out


def test_the_command_checks_muon(flags, capsys):
    assert main(["verify", *flags, "--optimizer", "muon"]) == 0
    with patch.object(MuonRule, "scale", lambda *_: 1.0):
        assert main(["verify", *flags, "--optimizer", "muon"]) == 1
    assert "_proj.weight/update (updated weight)" in capsys.readouterr().out


def with_muon(kind, layout):
    data = [text(dist.get_rank() // layout.tp)]
    model = build(kind, 16) if kind == "mixtral" else tiny(kind)
    return verify(model, gradloom.causal_lm_loss, data, layout, optimizer=torch.optim.Muon, lr=0.02)


@pytest.mark.parametrize(("kind", "layout"), [("mixtral", Layout(ep=2)), ("gpt2", Layout(zero=3))])
@pytest.mark.tiers(quick=1)
def test_muon_of_split_and_stacked_matrices(ranks, kind, layout):
    report = ranks.run(2, with_muon, kind, layout)[0]
    assert report.ok, report


def test_the_references_muon_is_torchs():
    generator = torch.Generator().manual_seed(0)
    weights = [torch.zeros(24, 8), torch.zeros(24, 8)]
    optimizers = PlainMuon(weights[:1], lr=0.1), torch.optim.Muon(weights[1:], lr=0.1)
    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn(24, 8, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert (weights[0] - weights[1]).norm() < 0.03 * weights[1].norm()  # torch's iterates in bf16.


def test_a_model_that_the_host_cannot_hold_is_refused(flags, capsys):
    with patch.object(memory, "host_memory", lambda: 1000), patch("gradloom.train.job.Job.launch") as launch:
        assert main(["verify", *flags]) == 2
        with pytest.raises(UsageError, match="GiB of host memory"):
            verify(Net(), loss_fn, batches())
    assert "fewer layers" in capsys.readouterr().err and not launch.called


def test_the_command(flags, tmp_path, capsys):
    flags += ["--mtp-num-layers", 1, "--out", tmp_path / "run", "--json", "--html", tmp_path / "page.html"]
    assert main(["verify", *map(str, flags)]) == 0
    output = capsys.readouterr()
    assert [step["ok"] for step in json.loads(output.out)["steps"]] == [True, True]
    assert "ignores --out" in output.err and not (tmp_path / "run").exists()
    assert "lm_head.weight/update" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["--nproc 2 --zero 3", "--nproc 3 --tp 3 --sequence-parallel --tp-comm-overlap", "--nproc 2 --cp 2"]
)
def test_a_real_model(layout):
    assert main(["verify", "--model", "HuggingFaceTB/SmolLM2-135M", "--seq-len", "64", *layout.split()]) == 0
