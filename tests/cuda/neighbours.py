"""The null driver has one rank. This stands in for the hosts of the other stages of a Llama's pipeline."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from gradloom.comm.group import HostGroup
from gradloom.pipeline.apply import Pipeline
from gradloom.pipeline.handover import Handover, RecordedCall
from gradloom.pipeline.links import Links
from gradloom.pipeline.placeholders import TensorPlaceholder


@contextmanager
def simulated_neighbours(rows=None, length=None):
    """For micro-batches of this shape, or with none for any first stage. The tensors still go through NCCL."""
    expect, send, run, now = Links.expect, Links.send, Pipeline.run, {}

    def sending(links, to, header, tensors):
        if rows is None:
            shapes = [
                (tuple(x.shape), x.dtype) for x, wanted in zip(tensors, header.requires_grad, strict=True) if wanted
            ]
            now[to.microbatch] = header.requires_grad, shapes
        return send(links, to, header, tensors)

    def running(pipeline, *args):
        now["pipeline"] = pipeline
        try:
            return run(pipeline, *args)
        finally:
            now.clear()

    def expecting(links, action):
        now["action"] = action
        return expect(links, action)

    def receive(tag):
        if "pipeline" not in now:
            return ("F", -1, 0), None, [((1,), None)]
        if rows is None:
            return now["action"], *now[now["action"].microbatch]
        return now["action"], *_message(now["pipeline"], now["action"], rows, length)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Pipeline, "run", running))
        stack.enter_context(patch.object(Links, "expect", expecting))
        stack.enter_context(patch.object(Links, "send", sending))
        stack.enter_context(patch.object(HostGroup, "receive", lambda *_: receive))
        stack.enter_context(patch.object(HostGroup, "send", lambda *_: lambda: None))
        yield


def _message(pipeline, action, rows, length):
    layout, weight = pipeline._mesh.layout, pipeline._model.model.embed_tokens.weight
    whole, split = (rows, length // layout.cp, weight.shape[1]), layout.sequence_parallel
    shape = (1, whole[0] * whole[1] // layout.tp, whole[2]) if split else whole
    if action.kind == "B":
        return [True], [(shape, weight.dtype)]
    blocks = pipeline.plan.split_points[action.chunk - 1]
    calls = [RecordedCall("model.embed_tokens", (TensorPlaceholder(0, whole, weight.dtype), {}), [])]
    calls += [
        RecordedCall(f"model.layers.{index}", (TensorPlaceholder(0, shape, weight.dtype), {}), [])
        for index in range(blocks)
    ]
    splits = [whole[:2] if split else None]
    handover = Handover(
        seed=0,
        calls=calls,
        stopped_at=f"model.layers.{blocks}",
        arguments={(0,): 0},
        results={(blocks, 0): 0},
        requires_grad=[True],
        shardings=splits,
        input_origins=[0],
    )
    return handover, [(shape, weight.dtype)]
