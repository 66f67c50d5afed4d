"""Megatron-style tensor and sequence parallelism for unmodified models. Start reading at `placements`.

Planning needs no ranks and changes nothing. `plan` takes the user's `styles`, or derives some from the `ModelInfo`,
by `guesses` and a `trial`. From the styles, `build` gives each module and parameter its placements, as a `TpPlan`.

The rest only reads that plan. `apply` has `install` give the model the forwards of `layers`, `moe` and `sequence`.
Those call the GEMMs in `linear`, which `overlap` schedules, and `collectives.redistribute` for all other transfers.
"""
