"""SmolVLM-256M-Instruct, from drawn shapes through the command line to answers in transformers."""

import json
import random

import pytest
import transformers
from PIL import Image, ImageDraw

from gradloom.cli.main import main

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Name it."}]}]
# The model can't know these names, and only the image tells them apart.
NAMES = {3: "Dax.", 4: "Wug.", 60: "Fep."}


def drawn(corners, rng):
    size = rng.randint(160, 320), rng.randint(160, 320)
    image = Image.new("RGB", size, "white")
    circle = size[0] // 2 + rng.randint(-15, 15), size[1] // 2 + rng.randint(-15, 15), rng.randint(45, 62)
    ImageDraw.Draw(image).regular_polygon(circle, corners, fill=rng.choice(["red", "blue", "green", "black"]))
    return image


@pytest.mark.exhaustive
def test_it_learns_to_name_shapes(tmp_path):
    rng = random.Random(0)
    records = []
    for number, (corners, name) in enumerate([*NAMES.items()] * 4):
        drawn(corners, rng).save(tmp_path / f"{number}.png")
        records.append({"messages": [*QUESTION, {"role": "assistant", "content": name}], "image": f"{number}.png"})
    (tmp_path / "shapes.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = "--image-settings do_image_splitting=false --seq-len 288 --global-batch-size 2 --steps 28 --lr 6e-5"
    flags += f" --nproc 1 --save-interval 0 --sample-tokens 0 --model {MODEL} --data {tmp_path}/shapes.jsonl"
    assert main(["train", *flags.split(), "--out", f"{tmp_path}/run", "--cache-dir", f"{tmp_path}/cache"]) == 0

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "run" / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "run" / "model").float()
    prompt = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    answers = []
    for corners in [*NAMES] * 2:
        inputs = processor(text=prompt, images=[drawn(corners, rng)], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(tokens, skip_special_tokens=True).strip())
    assert answers == [*NAMES.values()] * 2
