"""Context parallelism: each rank runs the blocks on a shard of every sequence.

`apply` shards a decoder's inputs into `chunks`, and gathers its outputs through `ends`. In between, only attention
needs other ranks' tokens. Its `route` gets them by an all-to-all of `heads` (Ulysses), or by an all-gather of `keys`.

Every rank ends up with the full loss, and the engine takes the mean of their gradients. So whatever runs on full
sequences, before or after the decoder, needs no care.
"""
