"""Short convolutions, the delta rule and Mamba-2's scan, over packed documents and shared prefixes.

These carry a state from each token to the next, and treat each head by itself. `segments` works out on the host where
a state starts and forks. `scans` runs each kind over those segments, with the model's own function or with the kernels
in `fla`. `function` is the autograd function around them, which also exchanges heads under context parallelism.
"""
