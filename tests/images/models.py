"""Tiny vision-language models with their real processors, and their loss on each conversation alone."""

import json
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from gradloom.core.errors import UsageError
from gradloom.data import byte_tokenizer
from gradloom.data.processor import Processor
from tests.tiny import shake

_TEXT = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 257,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_TOWER |= {"initializer_range": 0.1}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.1}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    "shown": "<|vision_start|><|image_pad|><|vision_end|>",
    "more": ["<|vision_start|>", "<|vision_end|>"],
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "images": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 1024},
    },
}
_DEEPSTACK = _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_GEMMA_TOKENS |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_GRIDS = [[12, 12], [12, 24], [24, 12], [24, 24]]

FAMILIES = {
    "qwen3_vl": _QWEN | {"text": {"rope_parameters": _MROPE}, "vision": _DEEPSTACK},
    "qwen3_vl_moe": _QWEN | {"text": {"rope_parameters": _MROPE, **_EXPERTS}, "vision": _DEEPSTACK},
    "qwen2_5_vl": _QWEN
    | {
        "text": {"rope_parameters": {key: value for key, value in _MROPE.items() if key != "mrope_interleaved"}},
        "vision": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
    },
    "qwen3_5": _QWEN
    | {
        "text": {
            "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
            "layer_types": ["linear_attention", "full_attention"] * 2,
            **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
            **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
            # Heads this narrow can have outputs next to zero. With the usual epsilon, their norm puts plain fp32
            # itself 1.5e-5 from fp64.
            "rms_norm_eps": 1e-3,
        },
        "vision": _QWEN_TOWER,
    },
    "gemma3": {
        "text": _WINDOWS | {"query_pre_attn_scalar": 8},
        "vision": _TOWER | {"image_size": 24, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 9},
        "tokens": _GEMMA_TOKENS,
        "shown": "<boi>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
    },
    "gemma4": {
        "text": _WINDOWS
        | {"use_bidirectional_attention": "vision", "global_head_dim": 8}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 320},
        "vision": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "pooling_kernel_size": 2},
        "tokens": _GEMMA_TOKENS,
        "shown": "<soft>",
        "processor": {"processor_class": "Gemma4Processor"},
        "images": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    },
    "mistral3": {
        "text": {"model_type": "mistral", "sliding_window": None},
        "vision": _TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 8},
        "tokens": {"image_token": "[IMG]"},
        "shown": "[IMG]",
        "more": ["[IMG_BREAK]", "[IMG_END]"],
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        "images": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
    },
    "llava": {
        "text": {"model_type": "llama"},
        "vision": _TOWER | {"model_type": "clip_vision_model", "image_size": 12},
        "tokens": {"image_token": "<image>"},
        "shown": "<image>\n",
        "processor": {
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "images": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 12},
            "crop_size": {"height": 12, "width": 12},
        },
    },
    "llava_onevision": {  # It tiles an image only if that is its conversation's only one.
        "text": {"model_type": "qwen2"},
        "vision": _TOWER | {"model_type": "siglip_vision_model", "image_size": 12, "vision_use_head": False},
        "config": {"image_grid_pinpoints": _GRIDS},
        "tokens": {"image_token": "<image>", "video_token": "<video>"},
        "shown": "<image>",
        "processor": {
            "processor_class": "LlavaOnevisionProcessor",
            "num_image_tokens": 9,
            "vision_feature_select_strategy": "full",
        },
        "images": {
            "image_processor_type": "LlavaOnevisionImageProcessor",
            "size": {"height": 12, "width": 12},
            "image_grid_pinpoints": _GRIDS,
        },
    },
    "idefics3": {  # SmolVLM.
        "text": {"model_type": "llama"},
        "vision": _TOWER | {"image_size": 16},
        "config": {"scale_factor": 2, "pad_token_id": 257},
        "tokens": {"image_token": "<image>"},
        "shown": "<image>",
        "more": ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))],
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    },
}

_NEED_TORCHVISION = ("gemma4", "idefics3") if transformers.__version__.startswith("5.17.") else ()

_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ SHOWN if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def _pixtral_without_torchvision():
    """Its processor imports one function from the torchvision image processor, which the PIL one has too."""
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules["transformers"].PixtralProcessor = import_module(f"{package}.processing_pixtral").PixtralProcessor


@cache
def tokenizer_of(family):
    if family == "mistral3" and not find_spec("torchvision"):
        _pixtral_without_torchvision()
    spec = FAMILIES[family]
    plain = byte_tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token=plain.eos_token,
        pad_token=plain.pad_token,
        extra_special_tokens=spec["tokens"],
        chat_template=_TEMPLATE.replace("SHOWN", json.dumps(spec["shown"])),
    )
    tokenizer.add_tokens(spec.get("more", []), special_tokens=True)
    return tokenizer


def build(family, attention=None, seed=0, **changes):
    spec = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        family,
        text_config=_TEXT | spec["text"] | changes,
        vision_config=dict(spec["vision"]),
        **spec.get("config", {}),
    )
    config.image_token_id = tokenizer_of(family).image_token_id
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for param in model.parameters():
        if param.ndim > 1 and not param.any():  # Gemma 3's projector, which would hide the images.
            torch.nn.init.normal_(param, std=0.1)
    for name, param in shake(model).named_parameters():
        if family == "gemma4" and "q_norm" in name:  # Its scores have no other scale, and sharp ones magnify rounding.
            param.data *= 8**-0.5
    return model.train()


def save(family, folder, **changes):
    """Writes the model as the hub has such models."""
    build(family, **changes).save_pretrained(folder)
    tokenizer_of(family).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(FAMILIES[family]["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(FAMILIES[family]["images"]))
    return folder


@cache
def processor_of(family):
    names = {"processor_config.json": "processor", "preprocessor_config.json": "images"}
    tokenizer = tokenizer_of(family)
    files = {name: json.dumps(FAMILIES[family][key]).encode() for name, key in names.items()}
    processor = Processor(files=files, model_type=family, tokenizer=tokenizer, image_token_id=tokenizer.image_token_id)
    try:
        processor._processor()
    except UsageError as error:
        if family not in _NEED_TORCHVISION or "needs torchvision" not in str(error):
            raise
        pytest.skip(f"On transformers {transformers.__version__}, the processor of {family} needs torchvision.")
    return processor


def picture(seed):
    height, width = [(16, 24), (32, 16), (8, 8), (24, 32), (9, 30)][seed % 5]
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def conversation(seed, count):
    """Returns a question about `count` images with its answer, and the images. The first two are side by side."""
    parts = [{"type": "image"}] * min(count, 2) + [{"type": "text", "text": "What?"[: 2 + seed % 4]}]
    parts += [{"type": "image"}] * (count - 2)
    answer = [{"type": "text", "text": f"It is {seed * 7919 % 1000}" + "!" * (seed % 6)}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
    return messages, [picture(3 * seed + number) for number in range(count)]


def alone(family, messages, images):
    """Returns what the stock processor makes of one conversation, with the labels of its last answer."""
    tokenizer = tokenizer_of(family)
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    stock = processor_of(family)._processor() if images else tokenizer
    inputs = dict(stock(text=[text], return_tensors="pt", padding=True, **{"images": [images]} if images else {}))
    content = messages[-1]["content"]
    scored = len((content if isinstance(content, str) else content[0]["text"]).encode()) + 1
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, -scored - 1 : -1] = inputs["input_ids"][:, -scored - 1 : -1]
    return inputs | {"labels": labels}


def loss_alone(model, sample):
    """The oracle: the stock model on one conversation, with no positions, padding or packing."""
    inputs = {key: value for key, value in sample.items() if key != "labels"}
    logits = model(**inputs, use_cache=False).logits[0, :-1]
    labels = sample["labels"][0, 1:]
    return F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()


def batch_of(family, rows, *, packed=True, padding=3):
    """Returns a micro-batch, and its conversations alone. A row is a list of (seed, number of images)."""
    chats = [[conversation(*item) for item in row] for row in rows]
    samples = [[alone(family, *chat) for chat in row] for row in chats]
    for sample in (sample for row in samples for sample in row):
        sample["position_ids"] = torch.arange(sample["input_ids"].shape[1])[None]
    fills = {"input_ids": 257, "labels": -100, "attention_mask": 0, "position_ids": 0}
    fills |= {key: 0 for row in samples for sample in row for key in sample if key.endswith("token_type_ids")}
    length = padding + max(sum(sample["input_ids"].shape[1] for sample in row) for row in samples)
    batch = {}
    for key, fill in fills.items():
        joined = [torch.cat([one.get(key, 0 * one["input_ids"])[0] for one in row]) for row in samples]
        batch[key] = torch.stack([F.pad(row, (0, length - len(row)), value=fill) for row in joined])
    if images := [images for row in chats for _, images in row if images]:
        processor = processor_of(family)
        processed = processor([processor.placeholder * len(some) for some in images], images)
        batch |= {key: value for key, value in processed.items() if key not in fills}
    if not packed:
        del batch["position_ids"]
    return batch, [{k: v for k, v in sample.items() if k != "position_ids"} for row in samples for sample in row]


def write_data(folder, counts, name="data.jsonl"):
    """Writes conversations with these numbers of images in TRL's format, and returns them with their images."""
    chats = [conversation(seed, count) for seed, count in enumerate(counts)]
    records = []
    for seed, (messages, images) in enumerate(chats):
        names = [f"{seed}-{number}.png" for number in range(len(images))]
        for image, file in zip(images, names, strict=True):
            image.save(folder / file)
        records.append({"messages": messages, "images": names})
    (folder / name).write_text("\n".join(map(json.dumps, records)))
    return chats
