"""What start-up, a step, a save, a load and an export cost the host, as the job grows. Simulated.

    python -m benchmarks.scale --ranks 8 64 1024 16384

One process plays two ranks of a `zero=3` job in turn, on torch's fake process group: rank 0, and the rank in the
middle, which has the most neighbours after it. Both run the real engine and the real tree of host messages. Only their
peers are made up. A child in the tree says what the rank itself says, once for each rank below it, and a parent says
what rank 0 concluded. The other ranks' boxes are the real ones, but their data files are empty.

The model is a narrow Llama. Shards begin and end inside rows, so it has about as many boxes as a wide one.
"""

import argparse
import hashlib
import pickle
import tempfile
import time
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import gradloom
from gradloom.checkpoint import folders, save, writer
from gradloom.checkpoint.index import Index, IndexEntry, StoredChunk
from gradloom.checkpoint.reader import CheckpointReader
from gradloom.checkpoint.writer import RankReport
from gradloom.comm import group
from gradloom.comm.group import Group, HostGroup, SimulatedHostGroup
from gradloom.comm.mesh import Mesh
from gradloom.core.boxes import Box, flat_boxes
from gradloom.sharding.placement import locate

Costs = dict[str, Counter[str]]
"""By phase."""
_CHUNK_BYTES = 2000
_EMPTY = {"sha256": hashlib.sha256().hexdigest(), "bytes": 0}


class Meter:
    """Counts a rank's host messages, collectives and CPU time, whether its peers are real or not."""

    def __init__(self) -> None:
        self.costs: Costs = defaultdict(Counter)
        self.now: Counter[str] = Counter()
        self.peers: set[int] = set()
        self._unpaid = 0.0

    def clock(self) -> float:
        return time.process_time() - self._unpaid

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = self.clock()
        yield
        self.now[name] += self.clock() - start  # type: ignore[assignment]

    @contextmanager
    def for_peers(self) -> Iterator[None]:
        """Work that other ranks would do."""
        start = time.process_time()
        yield
        self._unpaid += time.process_time() - start

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.now = self.costs[name]
        with self.timing("seconds"):
            yield
        self.now["sockets"], self.now = len(self.peers), Counter()

    @contextmanager
    def attached(self) -> Iterator[None]:
        swap, gather, launch = HostGroup._swap, HostGroup.gather, Group._launch

        def swapping(host: HostGroup, value: Any, to: list[int], sources: list[int], leg: int) -> list[Any]:
            heard = swap(host, value, to, sources, leg)
            self.peers.update(host.ranks[peer] for peer in (*to, *sources))
            self._count([value] * len(to) + heard, group._FRAME)
            return heard

        def gathering(host: HostGroup, value: Any, tag: str) -> list[Any]:
            found = gather(host, value, tag)
            if host.size > group._GATHER_IN_TREE:
                self._count([value] if host.rank else found[1:], 0)
            return found

        def launching(which: Group, *args: Any, **kwargs: Any) -> Any:
            self.now["collectives"] += which.size > 1
            return launch(which, *args, **kwargs)

        def timed(work: Callable[..., Any]) -> Callable[..., Any]:
            return self.timing("index seconds")(work)

        with (
            patch.multiple(HostGroup, _swap=swapping, gather=gathering),
            patch.object(Group, "_launch", launching),
            patch.object(writer, "collect", timed(writer.collect)),
            patch.object(save, "_seal", timed(save._seal)),
            patch.object(CheckpointReader, "__init__", timed(CheckpointReader.__init__)),
        ):
            yield

    def _count(self, values: list[Any], least: int) -> None:
        with self.for_peers():
            self.now["messages"] += len(values)
            self.now["bytes"] += sum(max(least, 8 + len(pickle.dumps(value))) for value in values)


def measure(folder: Path, layers: int, width: int, meter: Meter | None = None, built: Any = None) -> Costs:
    """This rank's costs, in the default process group. `built` is shown the engine."""
    meter = meter or Meter()
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "vocab_size": 4 * width}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, **sizes))
    batches = [{"input_ids": torch.zeros(1, 4, dtype=torch.long)}]
    with meter.attached():
        with meter.phase("start-up"):
            engine = gradloom.parallelize(model, gradloom.Layout(zero=3), device="cpu", negotiate=False)
            optimizer = engine.optimizer(torch.optim.AdamW)
        if built:
            built(engine)
        for name in ("first step", "step"):
            with meter.phase(name):
                engine.forward_backward(gradloom.causal_lm_loss, batches)
                optimizer.step()
                optimizer.zero_grad()
        with meter.phase("save"):
            engine.save(folder / "step_1", optimizer)
        with meter.phase("load"):
            engine.load(folder / "step_1", optimizer)
        with meter.phase("export"):
            engine.export(folder / "model")
    engine.close()
    del meter.costs["first step"]
    return dict(meter.costs)


class Peers:
    """The ranks that aren't there."""

    def __init__(self, size: int) -> None:
        self.size, self.meter = size, Meter()
        self._concluded: deque[Any] = deque()
        self._engine: Any = None

    @contextmanager
    def around(self, rank: int) -> Iterator[Meter]:
        self.meter = Meter()
        store = SimpleNamespace(get=self._stored, set=lambda *_: None, delete_key=lambda _: None)
        connection = SimpleNamespace(store=store, reach=lambda _: None, close=lambda: None)
        gather = HostGroup.gather
        with ExitStack() as stack:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=self.size)
            stack.callback(dist.destroy_process_group)
            stack.enter_context(patch.object(Mesh, "_connect", lambda _: connection))
            stack.enter_context(
                patch.object(SimulatedHostGroup, "_all_reduce_object", lambda *args: self._all_reduce_object(*args))
            )
            stack.enter_context(patch.object(HostGroup, "_swap", lambda *args: self._swap(*args)))
            stack.enter_context(patch.object(HostGroup, "gather", lambda *args: self._gather(gather, *args)))
            stack.enter_context(patch.object(save, "_to_write", partial(self._to_write, save._to_write)))
            stack.enter_context(patch.object(writer, "collect", partial(self._collect, writer.collect)))
            yield self.meter

    def built(self, engine: gradloom.Engine) -> None:
        self._engine = engine

    def _all_reduce_object(self, host: HostGroup, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        @cache
        def of_many(count: int) -> Any:
            return value if count == 1 else merge(of_many(count // 2), of_many(count - count // 2))

        self._said = of_many
        result = HostGroup._all_reduce_object(host, value, merge)
        if host.rank == 0:
            self._concluded.append(result)
        return result

    def _swap(self, host: HostGroup, value: Any, to: list[int], sources: list[int], leg: int) -> list[Any]:
        pickle.dumps(value)
        with self.meter.for_peers():
            if leg:
                said = [self._concluded.popleft() for _ in sources]
            else:
                said = [self._said(min(child & -child, host.size - child)) for child in sources]
            frames = [*map(pickle.dumps, said)]
        return [*map(pickle.loads, frames)]

    def _gather(self, gather: Callable[..., list[Any]], host: HostGroup, value: Any, tag: str) -> list[Any]:
        self._of_rank = self._boxes if "boxes" in tag else lambda _: value
        found = gather(host, value, tag)
        with self.meter.for_peers():
            return found if host.size > group._GATHER_IN_TREE else [*map(self._of_rank, range(len(found)))]

    def _stored(self, key: str) -> bytes:
        with self.meter.for_peers():
            return b"." + pickle.dumps(self._of_rank(int(key.split("/")[-2])))

    def _boxes(self, rank: int) -> dict[str, list[Box]]:
        found = {}
        for bucket in self._engine._sharder.buckets:
            for at, unit in enumerate(bucket.plan.units):
                for member, number in enumerate(unit.params):
                    spec = self._engine.entries[number].spec
                    start, stop, _ = locate(bucket.plan, at, member, Box.full(spec.shape).numel, rank, 0)
                    if start < stop:
                        found[spec.name] = flat_boxes(spec.shape, start, stop)
        return found

    def _to_write(self, real: Callable[..., Any], ranks: Any, job: Any, staging: Path) -> Any:
        staging.mkdir(exist_ok=True)  # Rank 0 has published it by the time that the other rank is played.
        self._job = job
        return real(ranks, job, staging)

    def _collect(self, real: Callable[..., list[RankReport]], staging: Path, size: int, _: int) -> list[RankReport]:
        with self.meter.for_peers():
            checksum = sum(self._leave_report(staging, rank) for rank in range(1, size))
        return real(staging, size, checksum)

    def _leave_report(self, staging: Path, rank: int) -> int:
        job, file, boxes, chunks = self._job, folders.data_file(rank, 0), self._boxes(rank), {}
        for item in job.items:
            name = item.key[1] if item.key[0] == "model" else item.key[-2]
            if not item.replicated and name in boxes:
                entry, at = IndexEntry(item.key, item.shape, item.dtype), _CHUNK_BYTES * len(chunks)
                chunks[entry] = [StoredChunk(box, file, at, _CHUNK_BYTES) for box in boxes[name]]
        (staging / file).touch()
        data = RankReport(Index.of(chunks), {file: _EMPTY}, job.partition, sorted(job.optimizers)).encode()
        writer.report_file(staging, rank).write_bytes(data)
        return zlib.crc32(data)


def simulate(size: int, layers: int, width: int) -> dict[int, Costs]:
    """By rank."""
    peers, found = Peers(size), {}
    middle = max(range(1, size), key=lambda rank: len(group.neighbours(rank, size)))
    with tempfile.TemporaryDirectory() as folder:
        with peers.around(0) as meter:
            found[0] = measure(Path(folder), layers, width, meter, peers.built)
        # Its own file is empty in rank 0's checkpoint.
        with (
            peers.around(middle) as meter,
            patch.object(CheckpointReader, "_load", _zeros_for(middle, CheckpointReader._load)),
        ):
            found[middle] = measure(Path(folder), layers, width, meter, peers.built)
    return found


def _zeros_for(rank: int, load: Callable[..., Any]) -> Callable[..., Any]:
    own = folders.data_file(rank, 0)
    return lambda reader, chunk: torch.zeros(chunk.box.size) if chunk.file == own else load(reader, chunk)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024, 16384], help="each at least 5")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args(argv)
    if min(options.ranks) <= group.ALL_PAIRS:
        parser.error(f"jobs of up to {group.ALL_PAIRS} ranks have no tree to simulate")
    torch.set_num_threads(1)
    counts, times = ("sockets", "messages", "bytes", "collectives"), ("seconds", "index seconds")
    print(f"Simulated. zero=3, {options.layers} layers of width {options.width}. Seconds are the host's CPU time.")
    print("".join(f"{name:>14}" for name in ("ranks", "rank", "phase", *counts, *times)))
    for size in options.ranks:
        for rank, costs in simulate(size, options.layers, options.width).items():
            for phase, cost in costs.items():
                cells = (size, rank, phase, *(f"{cost[n]:,}" for n in counts), *(f"{cost[n]:.2f}" for n in times))
                print("".join(f"{cell:>14}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
