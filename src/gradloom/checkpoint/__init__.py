"""Checkpoints: weights and optimizer state on disk, which load under any layout.

A checkpoint addresses data by *box*, a rectangular slice of the full tensor, so resharding is only reading the boxes
that overlap one's own. `contents` lists a rank's boxes, `writer` writes them, `index` records where they went, and
`reader` finds them again. `save` and `load` coordinate the ranks.
"""
