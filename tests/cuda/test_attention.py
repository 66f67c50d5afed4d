"""Which attention kernel each kind of batch gets, and that new lengths and documents cost no compile, plan or graph."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters

import gradloom
from gradloom import Layout
from gradloom.attention import cudnn, flash, flash4, torch_ops
from gradloom.attention.checks import Case
from tests.cuda import costs, null
from tests.cuda.models import Run, batch, deep, distinct, kernels_of
from tests.cuda.steady import check_steady_steps

pytestmark = pytest.mark.usefixtures("job")

LENGTH = 1000
IDS = distinct(LENGTH)
RIGHT = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [400]])).long()
CUDNN, FLASH, FLEX = "cuDNN", "FlashAttention 2", "flex attention"


def positions(document, length=LENGTH):
    return (torch.arange(length) % document).repeat(2, 1)


def shallow(kind="llama", **changes):
    return deep(kind, num_hidden_layers=2, **changes)


BATCHES = {
    "plain": ({}, CUDNN),
    "ones": ({"attention_mask": torch.ones_like(RIGHT)}, CUDNN),
    "right": ({"attention_mask": RIGHT}, CUDNN),
    "right-labels": ({"attention_mask": RIGHT, "labels": RIGHT * 100 - 100}, CUDNN),
    "left": ({"attention_mask": RIGHT.flip(1)}, CUDNN),
    "left-positions": ({"attention_mask": RIGHT.flip(1), "position_ids": (RIGHT.flip(1).cumsum(1) - 1).relu()}, CUDNN),
    "one-document": ({"position_ids": positions(LENGTH)}, CUDNN),
    "padding-scored": ({"attention_mask": RIGHT, "labels": RIGHT}, FLASH),
    "packed": ({"position_ids": positions(100)}, FLASH),
}


@pytest.mark.parametrize("graph", [False, True], ids=["steps", "graph"])
@pytest.mark.parametrize("name", BATCHES)
def test_each_batch_gets_its_kernel(name, graph):
    keys, kernel = BATCHES[name]
    with Run(Layout(zero=1), shallow(), cuda_graph=graph, unpad=False, share_prefixes=False) as run:
        run.batches = [batch(input_ids=IDS, **keys)]
        assert kernels_of(run) == {kernel}
        check_steady_steps(run, graph)


@pytest.mark.parametrize("length", [64, 1024])
def test_a_plain_batch_of_a_common_length_keeps_the_models_own_attention(length):
    with Run(Layout(zero=1), shallow()) as run:
        run.batches = [batch(input_ids=distinct(length))]
        assert not kernels_of(run)


@pytest.mark.parametrize("cp", [2, 4], ids=["gathered-keys", "exchanged-heads"])
def test_one_document_under_cp_goes_to_cudnn(cp):
    with Run(Layout(zero=1, cp=cp), shallow()) as run:
        run.batches = [batch(input_ids=distinct(4096))]
        assert kernels_of(run) == {CUDNN}
        check_steady_steps(run, False)


def test_a_mask_on_the_device_is_read_once():
    with Run(Layout(zero=1), shallow()) as run:
        run.batches = [{"input_ids": IDS.cuda(), "attention_mask": torch.ones_like(IDS).cuda()}]
        run.steps(2)
        with null.counting() as counts:
            assert kernels_of(run) == {CUDNN}
    with null.counting() as one_read:
        run.batches[0]["attention_mask"].cpu()
    assert counts["host sync"] == one_read["host sync"]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(zero=1), {}),
        (Layout(zero=3), {"compile": True, "cuda_graph": True, "kernels": True}),
        (Layout(zero=3, cp=2), {"cuda_graph": True, "recompute": True}),
    ],
    ids=["steps", "compiled-graph", "cp-graph"],
)
def test_other_documents_need_no_other_graph(layout, options):
    def step_of(*documents):
        return [batch(position_ids=positions(document, 64)) for document in documents]

    counters.clear()
    with Run(layout, **options) as run:
        run.batches = step_of(20, 20)
        run.steps(2)
        run.batches = step_of(64, 9)
        check_steady_steps(run, "cuda_graph" in options)
        with null.counting() as counts:
            for documents in ((3, 64), (50, 50), (64, 7)):
                run.batches = step_of(*documents)
                run.steps(1)
    assert counts["capture"] == counts["host sync"] == 0 and counts["replay"] == 3 * ("cuda_graph" in options)
    assert counters["stats"]["unique_graphs"] == ("compile" in options)


def test_varying_lengths_share_compiled_blocks_and_cudnn_plans():
    shapes = set()

    def forward(q, *arguments, usual=torch_ops.cudnn_forward):
        if q.shape[2] == 8:  # The check before the first use has fewer heads.
            shapes.add(q.shape)
        return usual(q, *arguments)

    counters.clear()
    with (
        Run(Layout(zero=3), shallow(), compile=True, kernels=True) as run,
        patch.object(torch_ops, "cudnn_forward", forward),
    ):
        for length in range(1024, 100, -37):
            run.batches = [batch(input_ids=distinct(length))]
            run.steps(1)
    assert sorted(shape[1] for shape in shapes) == [768, 1024]
    assert counters["stats"]["unique_graphs"] == 2  # For the first length, and for any.


def test_soft_caps_get_flex_attention_in_every_mode():
    """One test, because the kernel takes long to compile."""
    for options in ({}, {"cuda_graph": True}, {"recompute": "selective"}, {"compile": True, "recompute": True}):
        model = shallow("gemma2", attention="eager", attn_logit_softcapping=5.0, sliding_window=16)
        with Run(Layout(zero=3), model, **options) as run:
            run.batches = [batch(position_ids=positions(20, 64))]
            assert kernels_of(run) == {FLEX}
            check_steady_steps(run, "cuda_graph" in options)
            run.engine.evaluate(gradloom.causal_lm_loss, run.batches)


def test_padding_that_looks_like_documents_takes_no_more_memory():
    peaks = []
    for padded in (False, True):
        with Run(Layout(zero=1), shallow()) as run:
            run.batches = [batch(input_ids=IDS, position_ids=positions(100) * (RIGHT if padded else 1))]
            assert kernels_of(run) == {FLEX if padded else FLASH}
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run.steps(1)
            peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 1.25 * peaks[0]


@pytest.mark.parametrize("fault", [None, "the output is off"])
def test_tuning_checks_flash4_and_then_uses_it(fault, recwarn):
    """The driver can't load its kernels, so torch's stand in."""
    with (
        patch.multiple(flash4, flash_forward=torch_ops.flash_forward, flash_backward=torch_ops.flash_backward),
        patch.multiple(flash4, unavailable=lambda device: None, takes=lambda device, width: True),
        patch("gradloom.engine.tuning.tuner.check_kernel", return_value=fault) as check,
        Run(Layout(zero=1), shallow(), tune=True, deterministic=True, compile=False, cuda_graph=False) as run,
    ):
        run.batches = [batch(input_ids=IDS, position_ids=positions(100))]
        run.steps(1)
        cases = [call.args[3] for call in check.call_args_list]
        assert [(case.width, case.shared_prefix) for case in cases] == [(32, 0), (32, 300)]
        assert kernels_of(run) == {FLASH if fault else "FlashAttention 4"}
    assert any("Tuning leaves attention_kernel off" in str(warning.message) for warning in recwarn) == bool(fault)


def test_the_cost_model_prices_each_kernel_by_its_own_rate():
    def milliseconds(kernel, case):
        q, k, v, dout = case.tensors(torch.device("cuda"), torch.bfloat16)
        arguments = case.documents(q.device), case.scores()
        with costs.modelled() as model:
            spent = model.measure(
                lambda: kernel.backward(dout, q, k, v, *kernel.forward(q, k, v, *arguments), *arguments)
            )
        return sum(time for name, time in spent.kernels.items() if "attention" in name)

    case = Case(heads=32, length=4096)
    flops = 7 * 2 * (2 * 4096 * 32 * 128) * 4096 / 2
    for kernel, kind in ((cudnn, "cudnn"), (flash, "flash 2")):
        assert milliseconds(kernel, case) == pytest.approx(flops / costs.FLOPS_PER_NS[kind] / 1e6)
    assert milliseconds(flash, replace(case, mean_document=256)) < milliseconds(flash, case) / 5
