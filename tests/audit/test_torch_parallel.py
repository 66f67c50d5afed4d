"""Capture under torch's own DDP and FSDP2."""

import contextlib

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradloom import capture, diff, load_gradients

from .models import Net, batches, plain_step, save, scored

DATA = {"sizes": (2, 1, 3, 2) * 3, "lengths": (6, 4, 5)}


def wrapped(how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = Net()
    if how == "by hand":
        return model
    if how.startswith("ddp"):
        return DistributedDataParallel(model)
    shape, names = ((2, 2), ("replicate", "shard")) if how == "hsdp" else ((dist.get_world_size(),), ("shard",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def step(how, path, statistics_only=False):
    model, data, rank, size = wrapped(how), batches(**DATA), dist.get_rank(), dist.get_world_size()
    share = len(data) // size
    group = dist.group.WORLD if how == "by hand" else None
    with capture(model, path, group=group, statistics_only=statistics_only):
        with model.no_sync() if how == "ddp without sync" else contextlib.nullcontext():
            plain_step(model, data[rank * share : (rank + 1) * share], scored(data) / size)
        for param in model.parameters() if group else ():
            dist.all_reduce(param.grad.div_(size))


@pytest.mark.parametrize(("how", "size"), [("ddp", 2), ("by hand", 2), ("fsdp2", 2), ("fsdp2", 3), ("hsdp", 4)])
@pytest.mark.tiers(quick="ddp-2", thorough="hsdp-4")
def test_equals_one_process(ranks, tmp_path, how, size):
    reference = load_gradients(save(tmp_path / "plain", None, batches(**DATA)))
    for statistics_only in (False, True):
        ranks.run(size, step, how, tmp_path / "ours", statistics_only)
        report = diff(reference, tmp_path / "ours")
        assert report.ok and list(report.tensors) == [saved.name for saved in reference.saved]


def test_replicas_that_disagree_are_named(ranks, tmp_path):
    ranks.run(2, step, "ddp without sync", tmp_path / "ours")
    report = diff(save(tmp_path / "plain", None, batches(**DATA)), tmp_path / "ours")
    assert report.first.cause.kind == "replicas" and "ranks 0 and 1" in report.first.cause.text
    assert all(tensor.ok for tensor in report.tensors.values() if tensor.kind == "dgrad")
