"""The chunked language-model loss, per-token log-probabilities, and multi-token prediction.

Start with `causal_lm`. It reads the `batch`, sets up the decoder's attention `masks`, and patches the LM `head` to
return `deferred` logits, whose cross-entropy is computed in `chunks`.
"""
