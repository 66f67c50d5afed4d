"""Full weights that wait in files, since rank 0 already holds a plain model with its gradients and optimizer."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gradloom.core.errors import GradloomError


class OnDisk(Mapping[str, Tensor]):
    """`tensors` may come from a collective, so it is run to its end, and a failure to write is raised on reading."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._files: dict[str, Path] = {}
        self._failure: Exception | None = None
        for name, tensor in tensors:
            try:
                self._folder = self._folder or tempfile.TemporaryDirectory(prefix="gradloom-verify-")
                self._files[name] = Path(self._folder.name, str(len(self._files)))
                save_file({"tensor": tensor.detach().cpu().contiguous()}, self._files[name])
            except (OSError, SafetensorError) as error:
                self._failure = error

    def __getitem__(self, name: str) -> Tensor:
        if self._failure is not None:
            raise GradloomError(
                f"verify can't keep a copy of the weights in {tempfile.gettempdir()} ({self._failure}). "
                "Make room there, or set TMPDIR to another folder."
            )
        return load_file(self._files[name])["tensor"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
