"""Mixtures of experts: grouped GEMMs, expert parallelism and balancing.

`apply` gives each experts module a new forward. On one rank that is `local`: sort the tokens by expert, and multiply.
With `ep`, `dispatch` first sends each token to the ranks that hold its experts, and afterwards brings the results back.
`shared` experts run meanwhile. A rank that has no tokens for a call that others make is still `serving` them.

An expert's gradient is complete on the ranks that hold it, since all its tokens come there. So it is summed only over
the ranks with the same experts, and divided by the step's count like any other. `balancing` needs none of this.
"""
