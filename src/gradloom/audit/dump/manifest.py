"""The dump format: a folder of safetensors files, and a manifest that says where each piece belongs.

A tensor is the sum of its pieces, each placed at its offset in zeros of the full shape, times its scale. That one
rule joins shards, samples and micro-batches of unequal length, and adds up partial gradients.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gradloom.audit.dump.gradients import Gradients, Origin, OwnedBox, Saved
from gradloom.audit.dump.names import BY_SAMPLE, NameFilter, TensorKind
from gradloom.audit.dump.statistics import Statistics
from gradloom.core.boxes import Box
from gradloom.core.errors import UsageError

MANIFEST = "manifest.json"
FORMAT = "gradloom-gradients"
VERSIONS = (1, 2)
"""The second adds activations. Dumps are written in the last."""
DTYPES = {"float32": torch.float32, "float64": torch.float64}
_MAPPED_BYTES = 16 << 20
_OPEN_FILES = 256


@dataclass(frozen=True, kw_only=True)
class StoredPiece:
    file: str
    key: str
    offset: tuple[int, ...]
    size: tuple[int, ...]
    owner: str


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    name: str
    kind: TensorKind
    shape: tuple[int, ...]
    dtype: str
    scale: float = 1.0
    aliases: tuple[str, ...] = ()
    batch_dim: int = 0
    microbatches: int = 1
    pieces: tuple[StoredPiece, ...] = ()
    statistics: Statistics | None = None
    warning: str | None = None


def manifest_text(
    token: str, origin: Origin, tensors: Sequence[StoredTensor], files: Mapping[str, int], left_out: Mapping[str, str]
) -> str:
    head = {"format": FORMAT, "version": VERSIONS[-1], "id": token, "origin": asdict(origin), "files": files}
    return json.dumps({**head, "left_out": left_out, "tensors": tensors}, default=vars)


def is_dump(folder: Path) -> bool:
    """Whether a folder holds a manifest of ours, of any version."""
    try:
        return json.loads((folder / MANIFEST).read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_dump(folder: Path, step: int | None) -> Gradients:
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} is truncated or damaged ({error}). Copy or capture the step again.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UsageError(f"{file} is not the manifest of a gradient dump. Name a folder that capture wrote.")
    if manifest.get("version") not in VERSIONS:
        raise UsageError(
            f"{file} has format version {manifest.get('version')!r}, and this gradloom reads versions 1 and 2. "
            "Read it with the gradloom that wrote it, or a newer one."
        )
    try:
        for name, size in manifest["files"].items():
            _check_file(folder, name, size)
        files = _OpenFiles(folder.absolute(), manifest["id"])
        saved = _saved(files, [_stored(entry, manifest["files"]) for entry in manifest["tensors"]])
        origin = _origin(manifest["origin"])
        left_out = dict(manifest["left_out"])
    except UsageError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{file} is damaged ({error!r}). Copy or capture the step again.") from None
    return Gradients(path=str(folder), step=step, origin=origin, saved=saved, left_out=left_out)


def _check_file(folder: Path, name: str, size: int) -> None:
    if Path(name).name != name:
        raise ValueError(f"{name} is outside the dump")
    file = folder / name
    if not file.is_file():
        raise UsageError(f"{file} is missing. Copy the files of every rank into the dump's folder.")
    if (actual := file.stat().st_size) != size:
        fault = "truncated" if actual < size else "damaged"
        raise UsageError(f"{file} is {fault}: it has {actual:,} bytes, not {size:,}. Copy or capture the step again.")


def _origin(record: dict[str, Any]) -> Origin:
    return Origin(
        source=str(record["source"]),
        precision=str(record["precision"]),
        wire=record["wire"] and str(record["wire"]),
        sizes={key: float(value) for key, value in record["sizes"].items()},
        kinds=tuple(record["kinds"]),
        names=NameFilter.of(**record["names"]),
        parameters={name: tuple(shape) for name, shape in record["parameters"].items()},
    )


def _stored(record: dict[str, Any], files: Mapping[str, int]) -> StoredTensor:
    def tuples(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}

    fields = tuples(record)
    fields["pieces"] = tuple(StoredPiece(**tuples(piece)) for piece in record["pieces"])
    fields["statistics"] = record["statistics"] and Statistics(**tuples(record["statistics"]))
    tensor = StoredTensor(**fields)
    if not isinstance(tensor.name, str) or tensor.kind not in ("wgrad", *BY_SAMPLE) or tensor.dtype not in DTYPES:
        raise ValueError(f"{tensor.name} has an unknown name, kind or dtype")
    for piece in tensor.pieces:
        spans = zip(piece.offset, piece.size, tensor.shape, strict=True)
        if piece.file not in files or any(not 0 <= start <= start + size <= length for start, size, length in spans):
            raise ValueError(f"a piece of {tensor.name} lies outside it")
    covered = sum(math.prod(piece.size) for piece in tensor.pieces)
    if tensor.kind == "wgrad" and tensor.statistics is None and covered < math.prod(tensor.shape):
        raise ValueError(f"a piece of {tensor.name} is missing")
    return tensor


class _OpenFiles:
    """Opening a file parses its whole index, so files stay open. But the pages that were read stay in memory until
    they close, so they all do once enough has been read."""

    def __init__(self, folder: Path, token: str) -> None:
        self.folder = folder
        self._token = token
        self._open: dict[tuple[str, int, int], safe_open] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenFiles, (self.folder, self._token)

    def read(self, piece: StoredPiece) -> Tensor:
        """A view of the file."""
        path = self.folder / piece.file
        status = path.stat()
        key = piece.file, status.st_size, status.st_mtime_ns
        file = self._open.get(key)
        if file is None:
            file = safe_open(path, "pt")
            if (file.metadata() or {}).get("id", self._token) != self._token:
                raise OSError("the file is from another capture than the manifest")
            self._open[key] = file
        tensor = file.get_tensor(piece.key).view(piece.size)
        self._bytes += tensor.nbytes
        if self._bytes > _MAPPED_BYTES or len(self._open) > _OPEN_FILES:
            self._open = {}
            self._bytes = 0
        return tensor


def _saved(files: _OpenFiles, tensors: Sequence[StoredTensor]) -> list[Saved]:
    """Tensors that differ only in their names get the same `read`, so that a comparison measures them once."""
    readers: dict[StoredTensor, Callable[[], Tensor]] = {}
    saved = []
    for tensor in tensors:
        read = readers.setdefault(replace(tensor, name=""), partial(_read, files, tensor))
        saved.append(
            Saved(
                name=tensor.name,
                kind=tensor.kind,
                shape=tensor.shape,
                read=None if tensor.statistics else read,
                aliases=tensor.aliases,
                regions=tuple(
                    OwnedBox(owner=piece.owner, box=Box(piece.offset, piece.size)) for piece in tensor.pieces
                ),
                batch_dim=tensor.batch_dim,
                microbatches=tensor.microbatches,
                stored_statistics=tensor.statistics,
                warning=tensor.warning,
            )
        )
    return saved


def _read(files: _OpenFiles, tensor: StoredTensor) -> Tensor:
    full = torch.zeros(tensor.shape, dtype=DTYPES[tensor.dtype], device="cpu")
    for piece in tensor.pieces:
        try:
            full[Box(piece.offset, piece.size).slices].add_(files.read(piece))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UsageError(
                f"{files.folder / piece.file} is damaged: reading {tensor.name} failed ({error}). "
                "Copy or capture the step again."
            ) from None
    return full if tensor.scale == 1 else full.mul_(tensor.scale)
