"""A multimodal model's own processor, which turns a text and its images into tokens and pixels.

It is built from the model's files when the first image needs it, and without its parts for video and audio, which need
libraries that images don't.
"""

import copy
import inspect
import json
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradloom.core.errors import UsageError, abridged, first_line
from gradloom.data.cache import digest_of
from gradloom.hf.companions import processor_template, read_companions

_IMAGE_CONFIG = "preprocessor_config.json"
_CONFIG = "processor_config.json"
_NESTED = "image_processor"
_TEMPLATES = ("chat_template.json", "chat_template.jinja", "tokenizer_config.json")
_LOCK = threading.Lock()


@dataclass(frozen=True, kw_only=True, eq=False)
class Processor:
    """It can be pickled, and called from several threads."""

    files: Mapping[str, bytes]
    """The model's files that describe it."""
    model_type: str
    tokenizer: Any
    image_token_id: int | None
    """The token whose embedding the model replaces with an image's features."""
    _built: list[Any] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def find(cls, folder: Path, config: Any, tokenizer: Any, settings: Sequence[str] = ()) -> "Processor | None":
        """Return the processor of the model with this config, or None if the folder has none that takes images.

        Each of `settings` is `NAME=VALUE`, and replaces that entry of the image processor's config.
        """
        companions = read_companions(folder)
        files = {name: companions[name] for name in (_IMAGE_CONFIG, _CONFIG, *_TEMPLATES) if name in companions}
        configs = {name: _parsed(files[name], folder / name) for name in (_IMAGE_CONFIG, _CONFIG) if name in files}
        flat = configs.get(_IMAGE_CONFIG, {})
        parts = [part for part in (configs.get(_CONFIG, {}).get(_NESTED), flat) if isinstance(part, dict) and part]
        if not parts or not any("vision" in name for name in config.sub_configs):
            return None
        processor = cls(
            files=files,
            model_type=config.model_type,
            tokenizer=tokenizer,
            image_token_id=getattr(config, "image_token_id", None),
        )
        if changes := _read_settings(settings):
            known = processor._image_processor().to_dict().keys() | parts[0].keys()
            if unknown := sorted(changes.keys() - known):
                raise UsageError(
                    f"--image-settings: the processor has no {unknown[0]!r}. It has {abridged(sorted(known), 40)}."
                )
            for part in parts:
                part.update(changes)
            files |= {name: json.dumps(values, indent=2).encode() for name, values in configs.items()}
            _check_applied(changes, processor._image_processor().to_dict(), known)
        return processor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": []}

    @property
    def digest(self) -> str:
        """Changes when the tokens or the pixels of any image might."""
        configs = [json.loads(self.files.get(name, "{}")) for name in (_IMAGE_CONFIG, _CONFIG)]
        return digest_of([configs, self.chat_template, self.image_token_id])

    @property
    def chat_template(self) -> str | None:
        return processor_template(self.files, self.tokenizer.chat_template)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image, and the processor expands."""
        return str(self._processor().image_token)

    def __call__(
        self, texts: Sequence[str], images: Sequence[Sequence[Any]], add_start: bool = False
    ) -> dict[str, Any]:
        """Return all that the processor returns for these texts, each of which has its own list of images."""
        options = {"padding": True, "add_special_tokens": add_start, "return_tensors": "pt"}
        try:
            return dict(self._processor()(text=list(texts), images=[list(some) for some in images], **options))
        except ImportError as error:  # It is no fault of these images, which must not be skipped as bad.
            raise self._cannot_build(error) from None

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the tokenizer and the processor's configs, as `tokenizer=` of an export or a checkpoint does."""
        self.tokenizer.save_pretrained(folder)
        self._write_configs(Path(folder))

    def _write_configs(self, folder: Path) -> None:
        for name in self.files.keys() & {_IMAGE_CONFIG, _CONFIG}:
            (folder / name).write_bytes(self.files[name])

    def _processor(self) -> Any:
        with _LOCK:
            if not self._built:
                try:
                    self._built.append(self._build())
                except UsageError:
                    raise
                except Exception as error:  # transformers passes on those of every config and missing library.
                    raise self._cannot_build(error) from None
        return self._built[0]

    def _image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        with tempfile.TemporaryDirectory() as folder:
            self._write_configs(Path(folder))
            try:
                return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                raise self._cannot_build(error) from None

    def _cannot_build(self, error: Exception) -> UsageError:
        if _is_for_lack_of_torchvision(error):
            return UsageError(
                f"The processor of this {self.model_type} needs torchvision, which is not installed. Install the build "
                "that matches your torch, as the extra gradloom[images] does."
            )
        return UsageError(f"Can't build the processor of this {self.model_type}: {first_line(error)}.")

    def _build(self) -> Any:
        import transformers
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        configs = [json.loads(self.files.get(name, "{}")) for name in (_CONFIG, _IMAGE_CONFIG)]
        names = [*(config.get("processor_class") for config in configs), PROCESSOR_MAPPING_NAMES.get(self.model_type)]
        kind = getattr(transformers, next(filter(None, names)))
        # Some processors add tokens to their tokenizer, and all change its padding.
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        parameters = inspect.signature(kind.__init__).parameters
        arguments = {name: value for name, value in configs[0].items() if name in parameters}
        arguments |= dict.fromkeys(kind.get_attributes())
        arguments |= {"image_processor": self._image_processor(), "tokenizer": tokenizer}
        for_images = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        processor = for_images(**arguments)
        if not getattr(processor, "image_token", None):
            raise UsageError(f"{kind.__name__} has no token that stands for an image, so the trainer can't use it.")
        tokenizer([" "], padding=True)  # Threads must not be the first to change its padding.
        return processor


def _parsed(data: bytes, file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{file} is not a JSON object: {first_line(error)}. Copy or download it again.") from None


def _check_applied(changes: Mapping[str, Any], applied: Mapping[str, Any], known: Iterable[str]) -> None:
    """Refuse a setting that loses to another, as Qwen2.5-VL's `size` does to its `max_pixels`."""
    for name, value in changes.items():
        kept = applied.get(name)
        if isinstance(value, dict) and isinstance(kept, dict) and not value.items() <= kept.items():
            raise UsageError(
                f"--image-settings: the processor's other settings override {name!r}, which stays {json.dumps(kept)}. "
                f"Change those instead. It has {abridged(sorted(known), 40)}."
            )


def _is_for_lack_of_torchvision(error: BaseException | None) -> bool:
    while error is not None and "torchvision" not in str(error).lower():
        error = error.__cause__ or error.__context__
    return error is not None and find_spec("torchvision") is None


def _read_settings(settings: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        try:
            changes[name] = json.loads(value)
        except ValueError:
            raise UsageError(
                f"--image-settings takes NAME=VALUE with the value in JSON, such as do_image_splitting=false, "
                f"not {setting!r}."
            ) from None
    return changes
