"""Checks with a fault planted in them. `python -m tests.doctor.planted FLAGS` is the command with only these."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

from gradloom import Engine, Layout
from gradloom.cli.main import main
from gradloom.doctor import gradients, run, speed
from gradloom.doctor.checks import Check
from gradloom.doctor.report import Answer
from tests.engine.replay import taped


def is_last(rank):
    return rank.index == rank.size - 1


def on_last(rank, patched):
    return patched if is_last(rank) else nullcontext()


def pids(rank):
    return Answer("passed", "", {"pids": rank.gather(os.getpid())})


def sleep_for_ever():
    time.sleep(3600)


def hang(rank):
    if is_last(rank):
        sleep_for_ever()
    return pids(rank)


def die(rank):
    if is_last(rank):
        os.kill(os.getpid(), signal.SIGKILL)
    return pids(rank)


def throw(rank):
    if is_last(rank):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSecond line.")
    return pids(rank)


def lose_node(rank):
    """Freezes the last rank's supervisor."""
    if is_last(rank):
        os.kill(multiprocessing.parent_process().pid, signal.SIGSTOP)
    return pids(rank)


def wrong_gradient(rank, dtype, factor):
    """One rank scales the gradient that flows out of one MLP."""

    def faulty(model, *args, original=gradients.parallelize, **kwargs):
        def scale(module, inputs, output):
            output.register_hook(lambda gradient: gradient * factor)

        model.model.layers[1].mlp.register_forward_hook(scale)
        return original(model, *args, **kwargs)

    with on_last(rank, patch.object(gradients, "parallelize", faulty)):
        return gradients.steps(rank, Layout(zero=3), dtype)


def wrong_update(rank):
    def faulty(engine, cls, params, original=Engine.optimizer, **options):
        return original(engine, cls, params, **options | {"weight_decay": 0.0})

    with on_last(rank, patch.object(Engine, "optimizer", faulty)):
        return gradients.steps(rank, Layout(zero=1), torch.float32)


def wrong_link(rank):
    def faulty(whole, original=dist.all_reduce):
        original(whole)
        whole[12345] += 1

    with on_last(rank, patch.object(dist, "all_reduce", faulty)):
        return speed.link(rank, "all-reduce")


def slow_gemm(rank, seconds):
    """For the first `seconds`, the last rank does each GEMM six times."""
    end = time.monotonic() + seconds

    def slow(*args, original=torch.mm, **kwargs):
        for _ in range(6 if time.monotonic() < end else 1):
            original(*args, **kwargs)

    with on_last(rank, patch.object(torch, "mm", slow)), patch.object(speed, "_ROUND_SECONDS", 0.3):
        return speed.gemm(rank)


def graphed(rank, replayed):
    with taped() if replayed else nullcontext():
        return gradients.steps(rank, Layout(zero=3), torch.float32, cuda_graph=True)


def plan(size, per_node):
    return [
        Check("first", pids),
        Check("wrong-gradient", partial(wrong_gradient, dtype=torch.float32, factor=1.001)),
        Check("wrong-bf16", partial(wrong_gradient, dtype=torch.bfloat16, factor=2.0)),
        Check("right-bf16", partial(gradients.steps, layout=Layout(zero=3), dtype=torch.bfloat16)),
        Check("wrong-update", wrong_update),
        Check("wrong-link", wrong_link),
        Check("slow-rank", partial(slow_gemm, seconds=3600)),
        Check("slow-moment", partial(slow_gemm, seconds=0.5)),
        Check("replayed", partial(graphed, replayed=True)),
        Check("not-replayed", partial(graphed, replayed=False)),
        Check("after-wrong", pids),
        Check("hang", hang, seconds=2),
        Check("after-hang", pids),
        Check("die", die),
        Check("after-die", pids),
        Check("throw", throw),
        Check("long-hang", hang, seconds=3600),
        Check("lose-node", lose_node, seconds=2),
        Check("last", pids),
    ]


if __name__ == "__main__":
    with patch.object(run, "examine", partial(run.examine, plan=plan)):
        sys.exit(main(["doctor", *sys.argv[1:]]))
