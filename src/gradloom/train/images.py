"""What a run needs for images: the model's processor, the tower's share of the work, and batches made ahead."""

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from gradloom.core.errors import UsageError
from gradloom.data.dataset import Dataset
from gradloom.data.processor import Processor
from gradloom.hf.loading import ModelSource
from gradloom.model.info import ModelInfo
from gradloom.model.towers import vision_tower
from gradloom.pipeline.stages import token_cost
from gradloom.train.config import TrainConfig

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
_MOST_WORKERS = 8


def find_processor(config: TrainConfig, source: ModelSource, tokenizer: Any) -> Processor | None:
    """Return the processor beside the model's weights, its base's, or its tokenizer, or beside its config.json."""
    folders = [source.companion_folder, source.base and source.base.companion_folder]
    folders += [Path(config.tokenizer).expanduser()] if config.tokenizer else []
    folders += [Path(source.name).expanduser().parent] if config.model and source.weights is None else []
    for folder in folders if tokenizer is not None and source.config.sub_configs else ():
        if folder and (processor := Processor.find(folder, source.config, tokenizer, config.image_settings)):
            return processor
    return None


def check_image_options(config: TrainConfig, data: Dataset, processor: Processor | None) -> None:
    """Refuse options that would have no effect, or that don't work with images."""
    if config.image_settings and processor is None:
        raise UsageError("--image-settings has no effect, since the model has no image processor. Remove it.")
    if config.image_dir and data.processor is None:
        raise UsageError("--image-dir has no effect, since the data has no images. Remove it.")
    if config.cuda_graph and data.processor is not None:
        raise UsageError("--cuda-graph can't replay steps with images, whose shapes vary. Remove it.")
    if (config.mtp_head or config.mtp_num_layers) and data.processor is not None:
        raise UsageError("Multi-token prediction can't embed images. Remove --mtp-head or --mtp-num-layers.")
    if config.train_towers and not any(source.has_images for source in data.sources):
        raise UsageError("--train-towers has no effect, since the training data has no images. Remove it.")


@dataclass(frozen=True)
class TowerLoad:
    """The vision tower's work, in tokens that would take the decoder as long."""

    per_pixel_value: float = 0.0
    per_token: float = 0.0
    """Its mean over the training data."""
    images_per_sample: float = 0.0
    patches_per_image: int = 0

    @property
    def note(self) -> str:
        if not self.images_per_sample:
            return ""
        return (
            f"The vision tower does {self.per_token:.2g} times the work of the decoder's blocks. For gradloom "
            f"plan: --images-per-sample {self.images_per_sample:.3g} --patches-per-image {self.patches_per_image}."
        )

    @classmethod
    def of(cls, model: Any, data: Dataset) -> "TowerLoad":
        if data.processor is None:
            return cls()
        info = ModelInfo.of(model)
        if (tower := vision_tower(info)) is None:
            return cls()
        per_value = tower.weights * tower.relative_passes / tower.values_per_patch / token_cost(info)
        train = data.stats["train"]
        sources = zip(train, data.weights, strict=True)
        density = sum(float(share) * stats.get("pixel_values", 0) / max(stats["tokens"], 1) for stats, share in sources)
        images = sum(stats.get("images", 0) for stats in train)
        patches = sum(stats.get("pixel_values", 0) for stats in train) / tower.values_per_patch
        return cls(
            per_value, per_value * density, images / max(data.samples_per_epoch, 1), round(patches / max(images, 1))
        )


class Prefetcher(Generic[K, T]):
    """Makes batches in worker threads, before they are needed. Decoding and resizing release the GIL.

    Without `threaded`, each batch is made when it is asked for.
    """

    def __init__(self, make: Callable[[K], T], device: torch.device, threaded: bool) -> None:
        self._make = make
        self._pool = None
        self._workers = 0
        self._started: dict[K, Future[T]] = {}
        self.waited = 0.0
        """The seconds for which `get` has kept its caller."""
        if threaded:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._workers = max(1, min((os.cpu_count() or 1) // local_ranks, _MOST_WORKERS))
            # A thread that pins memory would otherwise make a context on the first GPU.
            use_device = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
            self._pool = ThreadPoolExecutor(self._workers, "gradloom-images", use_device)

    def get(self, keys: Iterable[K], upcoming: Callable[[], Iterable[K]] = tuple) -> list[T]:
        """Return the batches for `keys`, and start on the `upcoming` ones."""
        start = time.perf_counter()
        if (pool := self._pool) is None:
            batches = [self._make(key) for key in keys]
        else:
            futures = [self._started.get(key) or pool.submit(self._make, key) for key in keys]
            self._started = {key: self._started.get(key) or pool.submit(self._make, key) for key in upcoming()}
            batches = [future.result() for future in futures]
        self.waited += time.perf_counter() - start
        return batches

    def in_chunks(self, keys: Iterable[K], size: int) -> Iterator[list[T]]:
        """Yield all the batches, `size` at a time, and then close."""
        left = deque(keys)

        def take() -> list[K]:
            return [left.popleft() for _ in range(min(size, len(left)))]

        try:
            upcoming = take()
            while current := upcoming:
                upcoming = take()
                yield self.get(current, upcoming.copy)
        finally:
            self.close()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None
        self._started = {}


def batches_at_once(data: Dataset) -> int:
    """How many micro-batches a pass without gradients holds on the host."""
    return 64 if data.processor is None else 8
