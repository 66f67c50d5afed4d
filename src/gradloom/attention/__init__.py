"""Causal attention over packed documents and sliding windows, with no dense mask.

`interface` hands a model's attention layers the batch's `documents` in place of a mask. `function` is the autograd
function that takes them, and picks the fastest kernel that applies: `cudnn`, `flash`, `flex`, `cpu` or
`tiles`. `prefixes` adapts any of them to documents that share their first tokens.

Each kernel's module has `forward` and `backward`. All but `tiles`, which takes any input, also have `serves`, which
says whether the kernel applies. "lse" is each query's log-sum-exp of its scores.
"""
