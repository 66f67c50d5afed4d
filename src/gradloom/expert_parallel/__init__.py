"""MoE layers: grouped GEMMs, expert parallelism and load balancing.

`apply` gives each experts module a new forward. On one rank that is `local`: sort the tokens by expert, and multiply.
Under `ep`, a `layer` first dispatches each token to the ranks that hold its experts, and afterwards combines the
results, by the all-to-alls in `dispatch`. The `shared` experts run while the tokens travel. A rank that isn't in a call
that other ranks make still runs its experts for them, which is `serving`.

An expert's gradient is complete on the ranks that hold it, since all its tokens come there. So it is summed only over
the ranks with the same experts, and divided by the step's count like any other. `balancing` needs none of this.
"""
