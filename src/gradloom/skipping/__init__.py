"""Computing each distinct real token of a micro-batch once: `unpad` and `share_prefixes`.

`tree` finds those tokens on the host. `plan` rounds their number and moves the indices to the device. `apply` runs the
decoder on them, and gives its outputs the caller's shape. `order` arranges a step's samples so that there is more to
share, and so that ranks are equally busy.
"""
