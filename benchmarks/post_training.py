"""The data of the post-training workloads: random words, in prompts and answers of realistic lengths."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PAD, EOS = 0, 1
_SPECIAL = ["<pad>", "<|im_end|>", "<|im_start|>", "<think>", "</think>", "user", "assistant"]
_TURNS = 8
# The rule of Qwen3's template: only the answer to the latest question shows its reasoning.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|> {{ message.role }} "
    "{% if message.role == 'assistant' and loop.last %}<think> {{ message.reasoning_content }} </think> {% endif %}"
    "{{ message.content }} <|im_end|> {% endfor %}{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)


@dataclass
class Texts:
    """Lengths are log-normal with a sigma of 1.05, and kept between 8 and 512, as those of real preference data are."""

    vocabulary: int
    scale: float = 1.0
    """All lengths are multiplied by this."""
    seed: int = 0

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._words = range(len(_SPECIAL), min(self.vocabulary, 4096))

    def tokens(self, median: int = 176, sigma: float = 1.05, longest: int = 512) -> list[int]:
        length = min(max(median * self._random.lognormvariate(0, sigma), 8), longest)
        return self._random.choices(self._words, k=max(2, round(self.scale * length)))

    def long_prompt(self) -> list[int]:
        return self.tokens(median=800, sigma=0.1, longest=1024)

    def tokenizer(self) -> Any:
        names = [*_SPECIAL, *(f"w{word}" for word in self._words)]
        backend = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, unk_token="<pad>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token=_SPECIAL[PAD], eos_token=_SPECIAL[EOS], chat_template=_TEMPLATE
        )

    def write_chats(self, path: Path, count: int) -> None:
        """Each has 8 turns. Questions, reasoning and answers have a median of 44 tokens each."""
        with path.open("w") as file:
            for _ in range(count):
                messages = []
                for _ in range(_TURNS):
                    question, reasoning, answer = (spelt(self.tokens(median=44, longest=128)) for _ in range(3))
                    messages.append({"role": "user", "content": question})
                    messages.append({"role": "assistant", "reasoning_content": reasoning, "content": answer})
                file.write(json.dumps({"messages": messages}) + "\n")


def spelt(tokens: list[int]) -> str:
    return "".join(f"w{token} " for token in tokens)
