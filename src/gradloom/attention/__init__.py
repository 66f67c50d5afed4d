"""Attention over documents and windows, with no dense mask.

`interface` hands a model's attention layers the batch's `documents` in place of a mask, and `function` computes with
them, by the fastest of `cudnn`, `flash`, `flex` and `tiles`. `probe` finds out, on a `miniature`, for which models that
is right.
"""
