"""Frozen weights that stay quantised.

| To | See |
|---|---|
| Put codes and scales into blocks, and quantise to NF4 | `encode` |
| Choose the weights, shard them by blocks, and give their layers the GEMMs that decode | `apply` |

`core/packing.py` has the layout, `grads/packed.py` the GEMMs, and `hf/formats.py` the published formats.
"""
