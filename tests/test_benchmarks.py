"""The benchmarks run, and all that they compare does the same work. Nothing here looks at a time."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from benchmarks import check_gpu
from benchmarks.__main__ import main
from benchmarks.check_gpu import Part
from benchmarks.options import CPU_SUITES, GPU_SUITES
from benchmarks.report import Report
from benchmarks.setups import ddp, fsdp2, ours, plain_loss
from benchmarks.workloads import WORKLOADS
from gradloom.doctor.checks import all_checks, select
from tests.doctor.support import until


def losses_of_each_setup():
    workload, device = WORKLOADS["cpu"].tiny(), torch.device("cpu")
    setups = [ddp, fsdp2, partial(fsdp2, reduce_once=True), partial(ours, layout={"zero": 3})]
    batches = workload.batches(device, dist.get_rank())
    trainers = [setup(workload, device) for setup in setups]
    return torch.tensor([[trainer.step(batches).item() for _ in range(4)] for trainer in trainers])


def test_the_peers_train_the_same_model_the_same_way(ranks):
    reference, *others = sum(ranks.run(2, losses_of_each_setup)) / 2
    assert reference[-1] < reference[0] - 0.01
    for losses in others:
        torch.testing.assert_close(losses, reference)


def test_a_ratio_is_of_rows_that_ran(capsys):
    report = Report("title", rows={"ours": {"ms": 3.0}, "[peer]": {"ms": 2.0}})
    report.compare("ms", "ours", "[peer]")
    report.compare("ms", "ours", "absent")
    report.show()
    assert len(report.ratios) == 1 and "1.500  ms: ours / [peer]" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("suite", CPU_SUITES + GPU_SUITES)
def test_dry_run(tmp_path, suite):
    assert main([suite, "--tiny", "--steps", "1", "--warmup", "1", "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())["suites"][suite]
    assert len(report["rows"]) > 1 and report["ratios"]


def test_a_part_of_check_gpu_that_hangs_is_ended_and_keeps_its_log(tmp_path):
    part = Part("hang", ["-c", "import time; print('so far'); time.sleep(1e4)"], 1e4, tmp_path / "hang.log")
    assert until(part.log.read_text) and not part.has_ended()
    part._deadline = 0
    assert part.has_ended() and part.status == "timed out" and part._process.wait() < 0
    assert part.log.read_text() == "so far\n"


def _packed_losses():
    workload, device = WORKLOADS["1b-packed"].tiny(), torch.device("cpu")
    workload = replace(workload, dtype=torch.float32)
    trainers = [fsdp2(workload, device, attention="fa4"), ours(workload, device, layout={})]
    batch = workload.batches(device, 0)
    plain = workload.model(device)
    apart = [
        plain_loss(plain, ids, position_ids=positions)
        for ids, positions in zip(batch, workload.positions(), strict=True)
    ]
    total, count = 0, 0
    for loss, positions in zip(apart, workload.positions(), strict=True):
        total, count = total + loss * (positions != 0).sum(), count + (positions != 0).sum()
    torch.testing.assert_close(trainers[0].step(batch), torch.stack(apart).mean())
    torch.testing.assert_close(trainers[1].step(batch).float(), total / count)


def test_both_sides_keep_packed_documents_apart(ranks):
    ranks.run(1, _packed_losses)


def test_check_gpu_runs_each_of_doctors_checks_once():
    checks, groups = all_checks(2, 2), list(check_gpu._COMPILING_CHECKS.values())
    parts = [select(checks, [], [glob for globs in groups for glob in globs]), *(select(checks, x, []) for x in groups)]
    assert sorted(check.name for part in parts for check in part) == sorted(check.name for check in checks)
