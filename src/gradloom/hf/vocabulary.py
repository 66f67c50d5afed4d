"""Growing a model's embeddings for a tokenizer with added tokens."""

from dataclasses import replace
from typing import Any

from gradloom.core.errors import UsageError
from gradloom.hf.loading import ModelSource, load_tokenizer, tokenizer_of, with_vocabulary

_PLACEHOLDERS = ("image_token", "video_token", "audio_token")


def fit_tokenizer(source: ModelSource, tokenizer: Any) -> ModelSource:
    """Returns the source with a row for each of the tokenizer's tokens, and `new_tokens` set. It never shrinks."""
    if not source.build.grow_vocabulary:
        return source
    size = source.config.get_text_config().vocab_size
    tokens = tokenizer.get_vocab()
    # Gemma 3 and Llama 3.2 number their image placeholder beyond the vocabulary, and never predict it.
    placeholders = {str(getattr(tokenizer, name, None) or "") for name in _PLACEHOLDERS}
    needed = max(size, 1 + max(number for token, number in tokens.items() if token not in placeholders))
    if source.weights is None:
        return with_vocabulary(source, needed)
    try:
        known = load_tokenizer(tokenizer_of(source)).get_vocab()
    except UsageError:
        known = None
    # Many models have spare rows, and a token that was added within them is just as untrained.
    added = {number for token, number in tokenizer.get_added_vocab().items() if known and known.get(token) != number}
    new = sorted({*range(size, needed), *(number for number in added if number < needed)})
    return replace(with_vocabulary(source, needed), new_tokens=tuple(new))
