"""The same checks on NCCL ranks, with real streams and the compiled atomic GEMM."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from gradloom import Overlap, RankError
from gradloom.comm import links
from gradloom.testing import hostile
from tests.tensor_parallel.common import OFF, build, check_parity, check_step, start
from tests.tensor_parallel.test_mixtures import mixture
from tests.tensor_parallel.test_overlap import SWITCHES
from tests.tiny import own_loss, text

pytestmark = pytest.mark.gpu

EVERYTHING = Overlap(atomic_gemm_ag=True, atomic_gemm_rs=True)


def symmetric_link(mesh, axes):
    """Also for ranks that share a GPU, which `connect` leaves to NCCL."""
    link = links.SymmetricLink(mesh, axes)
    assert link.works()
    return link


def all_switches(symmetric):
    settings = [Overlap(**{**OFF, switch: True}) for switch in SWITCHES] + [None, Overlap(), EVERYTHING]
    with (
        hostile(),
        patch.object(
            links, "connect", symmetric_link if symmetric else lambda mesh, axes: links.Link(mesh.group(axes))
        ),
    ):
        for overlap in settings:
            check_parity(build("qwen3"), tp=dist.get_world_size(), sequence_parallel=True, tp_overlap=overlap).close()
        check_parity(build("gpt2"), tp=dist.get_world_size(), tp_overlap=True).close()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.tiers(thorough=["2-False", "4-True"])
def test_all_switches(gpu_ranks, size, symmetric):
    gpu_ranks.run(size, all_switches, symmetric)


def a_mixture(kind):
    with hostile():
        for sequence_parallel in (False, True):
            check_parity(mixture(kind), sequence_parallel=sequence_parallel, tp_overlap=True).close()


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3"])
def test_mixtures(gpu_ranks, kind):
    gpu_ranks.run(2, a_mixture, kind)


def steps(**options):
    model = build()
    plain, engine = copy.deepcopy(model), start(model, 2, True, tp_overlap=EVERYTHING, **options)
    for step in range(6):
        check_step(engine, plain, data=[text(step), text(step + 10)])
        model.zero_grad()


@pytest.mark.parametrize("options", [{"cuda_graph": True}, {"compile": True, "recompute": True}], ids=str)
def test_graphs_and_compile(gpu_ranks, options):
    gpu_ranks.run(2, steps, **options)


def late_difference():
    engine = start(build())
    for step in range(10):
        with pytest.raises(RankError, match="different values") if step == 9 else nullcontext():
            engine.forward_backward(own_loss, [{"input_ids": text(dist.get_rank() * (step == 9))["input_ids"].cuda()}])
            torch.cuda.synchronize()
            engine.tensor_parallel.before_step()
        engine.model.zero_grad()


def test_different_data_is_found_without_waiting_for_the_device(gpu_ranks):
    gpu_ranks.run(2, late_difference)
